"""The built-in verifiers on the forms in which models and data sets write answers."""

import random
import subprocess
import sys
import time

import pytest

from prefsmith.core.settings.verifiers import VerifierSettings
from prefsmith.verifiers.choice import check_choice
from prefsmith.verifiers.exact import check_exact_match
from prefsmith.verifiers.extraction import list_marked_answers
from prefsmith.verifiers.math_values import (
    find_marked_candidates,
    find_unmarked_candidates,
    normalize_notation,
)
from prefsmith.verifiers.outcomes import Abstention, VerifierInput
from prefsmith.verifiers.verifier import Verifier

QUESTION = [{"role": "user", "content": "Capital of France?\nA. Rome\nB. Paris\nC. Oslo\nD. Bern"}]

MATH_CASES = [
    ("Answer: 18.", "She has 9 * 2 = <<9*2=18>>18 left.\n#### 18", True),
    ("Answer: 180", "#### 18", False),
    ("Answer: -18", 18, False),
    ("**Final Answer:** $1,250.00", 1250.0, True),
    ("### Final Answer\n\n1 250", "1,250", True),
    ("The answer is 18 dollars per day.", "18", True),
    ("Answer: 18 eggs, since 16 - 7 is 9", "18", True),
    ("Answer: 12 cm^2", "12", True),
    ("Answer: 9 * 2 = 18", "18", True),
    ("Answer: x = 4", "4", True),
    ("Answer: 25%", "0.25", True),
    ("Answer: 25%", "25", True),
    ("Answer: 1.5 million", "1500000", True),
    ("Answer: 2 billion", "2 million", False),
    ("Answer: 2 1/2", "2.5", True),
    ("Answer: 3*sqrt(2)/2", r"\frac{3\sqrt2}{2}", True),
    ("Answer: 2π", r"2\pi", True),
    ("Answer: 0.33", "1/3", False),
    ("Answer: 1000000.4", "1000000.0", False),
    ("Answer: 17 or 18", "18", False),
    ("The answer is either 17 or 18.", "18", False),
    (r"It is \boxed{17} or \boxed{18}.", "18", False),
    (r"So $x = \boxed{3}$ and $x = \boxed{5}$.", "5, 3", True),
    ("\\boxed{17}\nWait, that is wrong.\n\\boxed{18}", "18", True),
    ("\\boxed{18}\nThis answer is consistent with the 3 days.", "18", True),
    (r"\[ \boxed{\frac{1}{2}} \]", r"We get $\boxed{\dfrac{2}{4}}$.", True),
    (r"\boxed{1{,}000 \text{ miles}}", "1000", True),
    (r"\boxed{\$18}", "18", True),
    (r"\boxed{90^\circ}", "90", True),
    (r"\boxed{(x+1)^2}", "x^2+2x+1", True),
    (r"\boxed{(2, 1)}", "(1,2)", False),
    (r"\boxed{[1, 2)}", "(1,2)", False),
    (r"\boxed{\begin{pmatrix} 1 \\ 0.5 \end{pmatrix}}", r"\begin{pmatrix}1\\1/2\end{pmatrix}", True),
    (r"\boxed{\text{Even}}", r"\text{even}", True),
    ('{"reasoning": "It is not 17.", "answer": "18"}', "18", True),
    ("<answer> 18 </answer>", "18", True),
    ("#### Step 1\nAdd 9 and 9.\n#### Step 2\nShe makes $18 a day. Ask if you need more!", "18", True),
    ("Answer: First take 16 - 7 = 9 eggs.\nSo she makes 9 * $2 = $18.", "18", True),
    ("<think>Answer: 18</think>Answer: 17", "18", False),
    ("Maybe \\boxed{17}.</think>\n\nShe makes **18** dollars in 1 day.", "18", True),
    ("They used 60 cups - 40 cups = 20 cups.", "20", True),
    ("Therefore, $f^{-1}(17) = 23$.", "23", True),
    ("So \\boxed{44}. We check our answer: $17 \\cdot 44 = 748$.", "44", True),
    ("Answer: x = 2, y = 4", "4", False),
    (r"\boxed{2\sin x \cos x}", r"\sin(2x)", True),
    (r"\boxed{y = 2x + 1}", "y = 1 + 2x", True),
    (r"\boxed{1 < x \le 2}", "(1, 2]", True),
    ("The number of subsets is 2^9.", "512", True),
    ("**Step 3: Add them:** 48 + 64 = 112 colors", "112", True),
    ("Answer: not 18", "18", False),
    ("Answer: 10 hours 30 minutes", "10", "ambiguous"),
    ("**The answer is 18!**", "18", True),
    ("Answer: 18 🎉", "18", True),
    ("The answer is 5!", "120", "ambiguous"),
    (r"\boxed{5!}", "120", True),
    ("Answer: 5!/3!", "20", True),
    ("She makes $18 a day. I hope this helps! Let me know if you want one more example.", "18", True),
    ("So she makes $18. Note that 4 eggs would give 2 * 8 = 16.", "18", "ambiguous"),
    ("Count the eggs. She has 18. So she makes 2 * 18 = 36 dollars.", "18", False),
    ("22\n\nExplanation: add 7 and 15.", "22", "ambiguous"),
    ("22\n\nExplanation: add 7 and 15.", "15", False),
    ("The answer is 18.\n\nNote: if she ate 4 eggs, the answer would be 16.", "18", "ambiguous"),
    ("The answer is 18.\n\nNote: if she ate 4 eggs, the answer would be 16.", "16", "ambiguous"),
    ("The answer is 18. A common wrong answer is 16.", "18", True),
    ("The answer is 16. I made a mistake. The final answer is 18.", "18", True),
    ("Answer: 16. Wait, it is 18.", "16", "ambiguous"),
    ("### Answer\n1. Eggs left: 9\n2. Income: 18\n\nShe makes $18.", "18", True),
    ("### Answer\n1. Eggs left: 9\n2. Income: 18\n\nShe makes $18.", "1", False),
    ("Answer: 9 eggs are left, so she makes $18.", "9", "ambiguous"),
    ("Answer: eighteen", "18", True),
    ("Answer: Twenty-one apples", "21", True),
    ("Answer: two thirds", "2", "ambiguous"),
    ("Answer: one hundred", "100", "ambiguous"),
    ("Answer: a dozen", "12", "ambiguous"),
    (r"\boxed{10^{-7}}", "1e-7", True),
    ("Answer: 10⁻⁷", 1e-7, True),
    (r"\boxed{2 \times 10^{-7}}", "1e-7", False),
    (r"\boxed{0.0000002}", "10^{-7}", False),
    ("Answer: 6.02 \u00d7 10^23", "6.02e23", True),
    ("It has 6.02 x 10^23 atoms.", "6.02e23", True),
    (r"\boxed{2^{100} + 1}", "2^{100}", False),
    ("Answer: 2½ cups", "2.5", True),
    ("Answer: 2½ cups", "2", False),
    ("Answer: 2.5", "2,5", "ambiguous"),
    ("Answer: $5k", "5000", True),
    (r"\boxed{(1+i)^2}", "2i", True),
    (r"\boxed{(1-i)^2}", "2i", False),
    ("Answer: less than 18", "18", "ambiguous"),
    ("Answer: more than **18**", "18", "ambiguous"),
    ("She needs at least 18 buses.", "18", "ambiguous"),
    ("The answer is over 18.", "18", "ambiguous"),
    ("Answer: 18 or more", "18", "ambiguous"),
    (r"\boxed{\text{at least } 18}", "18", "ambiguous"),
    ("I cannot determine the answer. There are 18 eggs but no price.", "18", "ambiguous"),
    (r"\boxed{seat}", "east", "ambiguous"),
    (r"\boxed{52_6}", "52_8", "ambiguous"),
    (r"\boxed{52}", "52_8", True),
    (r"\boxed{2}", "2h", "ambiguous"),
    ("I cannot solve this.", "18", False),
    ("", "18", False),
    ("She sells 18 eggs and keeps a further 3.", "18", "ambiguous"),
    ("<think>So the answer is 18", "18", "cut_off"),
    ("So the total is \\boxed{18", "18", "cut_off"),
    ("She has 9 eggs. She makes 9 * 2 = 18 dollars, and then we have to", "18", "cut_off"),
    ("Answer: 18", " ", "no_reference"),
    ("Answer: 18", "Add the eggs and then multiply them by their price.", "bad_reference"),
]


def to_result(outcome):
    return outcome.reason if isinstance(outcome, Abstention) else outcome


@pytest.fixture(scope="module")
def math_verifier():
    with Verifier(VerifierSettings(verifier="Math"), max_workers=1) as verifier:
        yield verifier


def test_math_answers(math_verifier):
    items = [VerifierInput(response, reference) for response, reference, _ in MATH_CASES]
    results = map(to_result, math_verifier.compute_outcomes(items))
    assert [
        (*case, result) for case, result in zip(MATH_CASES, results, strict=True) if case[2] != result
    ] == []


def test_number_format_never_changes_the_result(math_verifier):
    rng = random.Random(0)
    number_formats = ["{}", "{:,}", "${:,}", "{:,.2f}", "{} apples", "**{:,}**", "${}$"]
    layouts = ["Answer: #", "Answer: #.", "The final answer is #.", "\\boxed{#}", "Add 3.\nSo it is #.", "#"]
    items, expected_results = [], []
    for _ in range(300):
        value, offset = rng.randrange(4, 10 ** rng.randrange(1, 10)), rng.choice([0, 0, 1, -1])
        response = rng.choice(layouts).replace("#", rng.choice(number_formats).format(value + offset))
        items.append(VerifierInput(response, rng.choice([value, float(value), f"Work.\n#### {value:,}"])))
        expected_results.append(not offset)
    results = math_verifier.verify_responses(items)
    assert [
        item for item, *pair in zip(items, results, expected_results, strict=True) if len({*pair}) > 1
    ] == []


def test_sympy_evaluates_no_text_in_a_worker():
    script = """
import sympy
from prefsmith.verifiers.math_equivalence import import_math_verify
assert sympy.sympify("len('abc')") == 3
import_math_verify()
assert sympy.sympify("1.5") == 1.5
print("loaded")
sympy.sympify("len('abc')")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "loaded\n" and "is not a numeric literal" in result.stderr


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("B", True),
        ("b)", True),
        ("**(B)**", True),
        ("B. Paris", True),
        ("Paris.", True),
        ("B\n\nRome is in Italy.", True),
        ("Answer: **B**", True),
        ("Answer: Paris", True),
        (r"\boxed{\text{B}}", True),
        ("The answer is (B), not (A).", True),
        ("A. Rome is in Italy.\nB. Paris is in France.\nC. Oslo is not.\n\nThe correct option is B.", True),
        ("A capital is a city. I would choose B.", True),
        ("Option A is wrong.\n\nBBBBB", True),
        ("The answer is B. A common wrong answer is C.", True),
        ("The answer is C. A common wrong answer is B.", False),
        ("Correct answer: B\nIncorrect answer: A", True),
        ("I think B", True),
        ("It's B", True),
        ("The answer is C. Some say the answer is B.", "ambiguous"),
        ("B. Paris\n\nOption D is in Switzerland.", "ambiguous"),
        ("Answer: A. Wait, no: B.", "ambiguous"),
        ("Answer: B. Rome", "ambiguous"),
        ("Answer: B, C is wrong", "ambiguous"),
        ("Probably b, I guess", "ambiguous"),
        ("The second one", "ambiguous"),
        ("Answer: C", False),
        ("Answer: A because Rome is old", False),
        ("Answer: B or C", False),
        ("Answer: B, C", False),
        ("Answer: (B) Paris or (C) Oslo", False),
        ("It could be B or C.", False),
        (r"\boxed{A} \boxed{B} \boxed{C}", False),
        ("I do not know.", False),
        ("A. Rome\nB. Paris\nC. Oslo\nD. Bern", "ambiguous"),
        ("Option B is not right.", "ambiguous"),
    ],
)
def test_choice_responses(response, expected):
    assert to_result(check_choice(VerifierInput(response, "B", QUESTION))) == expected


@pytest.mark.parametrize(
    ("reference", "row", "expected"),
    [
        ("b", {}, True),
        ("(B)", {}, True),
        (" paris", {}, True),
        (1, {"choices": ["Rome", "Paris"]}, True),
        ("1", {"Choices": "['Rome', 'Paris']"}, True),
        (["B", "C"], {}, False),
        (1, {}, "bad_reference"),
    ],
)
def test_choice_references(reference, row, expected):
    assert to_result(check_choice(VerifierInput("Answer: B", reference, QUESTION, row))) == expected


@pytest.mark.parametrize(
    ("response", "reference", "expected"),
    [
        ("  paris. ", "Paris", True),
        ("Let me see.\nFinal answer: **The Hague**", "Hague", True),
        ("Answer: 1,000.0", 1000, True),
        ("Answer: NYC", '["New York", "NYC"]', True),
        ("Answer: Paris. It lies on the Seine.", "Paris", True),
        ("Answer: Paris or Lyon", "Paris", False),
        ("Answer: C", "C++", False),
        ("Answer: -5", "5", False),
        ("Answer: 007", "7", False),
        ("Lyon", "Paris", False),
        ("50 %", "50%", True),
        ("J.K. Rowling", "J. K. Rowling", True),
        ("ab", "a*b", False),
        ("**a * b**", "a*b", True),
        ("1. 5", "1.5", "ambiguous"),
        ("It is by J.K. Rowling.", "J. K. Rowling", "ambiguous"),
        ("Beyonce", "Beyoncé", "ambiguous"),
        ("five", 5, "ambiguous"),
        ("Yes", True, "ambiguous"),
        ("The capital is Paris.", "Paris", "ambiguous"),
    ],
)
def test_exact_match(response, reference, expected):
    assert to_result(check_exact_match(VerifierInput(response, reference))) == expected


@pytest.mark.parametrize("unit", ["\\boxed{", "Answer: ", "1 ", "$", " ", "#", "<answer>", "(A) or ", "\\["])
def test_degenerate_response_takes_linear_time(unit):
    item, start_time = VerifierInput(f"x {unit * 20_000}.", "B", QUESTION), time.process_time()
    check_choice(item), check_exact_match(item), find_unmarked_candidates(normalize_notation(item.response))
    for answer in list_marked_answers(item.response)[:1]:
        find_marked_candidates(item.response, answer)
    assert time.process_time() - start_time < 2

"""The `math` verifier. Only a worker process imports this module, since it patches SymPy."""

import logging
import re
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache
from itertools import product
from typing import Any

from prefsmith.core.pair import join_message_texts
from prefsmith.data.cells import truncate_repr
from prefsmith.verifiers.extraction import (
    MarkedAnswer,
    check_marked_answers,
    list_marked_answers,
    list_reference_answers,
    remove_markup,
)
from prefsmith.verifiers.math_values import (
    NUMBER,
    UNCLEAR_VALUE,
    Candidates,
    find_marked_candidates,
    find_unmarked_candidates,
    is_formula,
    normalize_notation,
    strip_decoration,
)
from prefsmith.verifiers.outcomes import AMBIGUOUS, BAD_REFERENCE, CUT_OFF, Abstention, Outcome, VerifierInput

_SCALES: dict[str, Fraction | int] = {
    "%": Fraction(1, 100),
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
}
_QUANTITY = re.compile(
    rf"(?P<sign>[-+]?)(?P<number>(?:{NUMBER})(?:[eE][-+]?\d{{1,3}})?) ?(?P<scale>{'|'.join(_SCALES)})?"
)
_NUMERIC_LITERAL = re.compile(r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+|/\d+)?")
_LATEX_REPLACEMENTS = (
    (r"\\?[$€£]|\\[][()](?<!\\\\[][()])|°|\^\{?\\circ\}?|\\!|^\s*(?:≈|\\approx|~)", ""),
    (r"(?<=\d)(?:\{,\}|\\,|[ \u202f])(?=\d{3}(?![\d/]))", ","),
    (r"\\%", "%"),
    (r"\*\*", "^"),
    (
        r"(?<![\\a-z])(?:sqrt|√) ?(?:\(((?:[^()]|\([^()]*\))*)\)|\{([^{}]*)\}|([\d.]+|[a-z]))",
        r"\\sqrt{\1\2\3}",
    ),
    (r"\^\(([^()]*)\)|\^(-?\d+)", r"^{\1\2}"),
    (r"π|(?<![\\a-z])pi\b", r"\\pi "),
    (r"∞|(?<![\\a-z])inf(?:inity)?\b", r"\\infty "),
    (r"(?<![\\a-z])(sin|cos|tan|cot|sec|csc|log|ln|exp)(?![a-z])", r"\\\1 "),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"[\u00d7·]", r"\\cdot "),
    ("\u222a", r"\\cup "),
)


class _EvaluationRefused(BaseException):
    """SymPy was about to evaluate text. math-verify would take an `Exception` for a wrong answer."""


def check_math_equivalence(item: VerifierInput) -> Outcome:
    """Compare the final answer with the reference as numbers, expressions, sets, intervals or matrices."""
    references = [
        strip_decoration(normalize_notation(text)) for text in list_reference_answers(item.reference)
    ]
    if not references or not all(is_formula(text) or len(text.split()) <= 3 for text in references):
        return Abstention(BAD_REFERENCE, f"the reference {truncate_repr(item.reference)} has no final answer")
    response = normalize_notation(item.response)
    given_values = set(re.findall(NUMBER, join_message_texts(list(item.prompt))))

    def check_answer(answer: MarkedAnswer) -> Outcome | None:
        candidates = find_marked_candidates(response, answer)
        return _check_candidates(candidates, references, given_values) if candidates else None

    if (outcome := check_marked_answers(response, check_answer)) is not None:
        return outcome
    if (candidates := find_unmarked_candidates(response)) is None:
        return Abstention(CUT_OFF)
    outcome = _check_candidates(candidates, references, given_values)
    # An answer such as "even" or "a dozen" is stated in words, without a value.
    is_stated_in_words = any(
        not re.search(r"\d", answer.text) for answer in list_marked_answers(response)[:1]
    ) or any(
        not re.search(r"\d", reference) and _to_plain_text(reference).lower() in response.lower()
        for reference in references
    )
    return Abstention(AMBIGUOUS) if is_stated_in_words and outcome is False else outcome


def _check_candidates(candidates: Candidates, references: list[str], given_values: set[str]) -> Outcome:
    """Return a verdict only if the candidates agree on it. `given_values` are the prompt's numbers."""

    def compare_value(value: str) -> bool | None:
        comparisons = [_compare_answers(reference, value) for reference in references]
        return True if any(comparisons) else None if None in comparisons else False

    def select_new_values(values: list[str]) -> list[str]:
        """A sentence often repeats numbers of the question beside its result."""
        return [value for value in values if value.strip("$%") not in given_values]

    if set(map(compare_value, select_new_values(candidates.values) or candidates.values)) == {True}:
        return True
    is_incorrect = all(compare_value(value) is False for value in candidates.values) and not any(
        map(compare_value, select_new_values(candidates.fallback_values))
    )
    return False if is_incorrect else Abstention(AMBIGUOUS)


@lru_cache(maxsize=4096)
def _compare_answers(reference: str, answer: str) -> bool | None:
    """Return whether the two are equivalent, or None if one of them cannot be parsed."""
    if answer == UNCLEAR_VALUE:
        return None
    reference, answer = _to_latex(reference), _to_latex(answer)
    # In "f(2) = 9 * 2 = 18", the result is last.
    if not re.search(r"[=<>]|\\(?:in|[lg]eq?)\b", reference) and not re.search(
        "[,<>]", re.sub(NUMBER, "", answer)
    ):
        answer = re.split(r"=|≈|\\approx", answer)[-1].strip()
    if _to_plain_text(reference) == _to_plain_text(answer):
        return True
    if reference.replace(",", ".") == answer.replace(",", "."):
        return None  # The comma can be a decimal separator.
    expected_values, values = _parse_quantity(reference), _parse_quantity(answer)
    if expected_values and values:
        # Two scales, as in "2 million" and "2 billion", are both applied.
        if len(expected_values) == len(values):
            expected_values, values = expected_values[-1:], values[-1:]
        tolerance = Fraction(1, 10**6) if "." in reference and "." in answer else 0
        return any(
            abs(value - expected) <= tolerance * min(Fraction(1), abs(expected))
            for value, expected in product(values, expected_values)
        )
    with suppress(_EvaluationRefused):
        if (expected_expression := _parse_latex(reference)) and (expression := _parse_latex(answer)):
            options = {"allow_set_relation_comp": True, "timeout_seconds": None}
            is_equivalent = bool(import_math_verify().verify(expected_expression, expression, **options))
            if is_equivalent and _has_ignored_difference(reference, answer):
                return None
            if "%" in reference + answer:
                return is_equivalent
            return _compare_constants(expected_expression[0], expression[0], is_equivalent)
    return None


def _has_ignored_difference(reference: str, answer: str) -> bool:
    """Whether the two differ in what math-verify ignores: letter order, a base, or a variable like a unit."""
    texts = _to_plain_text(reference), _to_plain_text(answer)
    if all(re.fullmatch("[a-z]{3,}", text) for text in texts):
        return True
    if len({base for text in texts for base in re.findall(r"\d_\{?(\d+)\}?$", text)}) > 1:
        return True
    return any(
        (suffix := re.search(r"[\d}] ?([a-z])$", text)) and suffix[1] not in other_text
        for text, other_text in ((reference, answer), (answer, reference))
    )


def _compare_constants(expected: Any, actual: Any, is_equivalent: bool) -> bool:
    """Correct math-verify's result `is_equivalent`. It rounds to 6 decimals, and takes `i` for a variable."""
    import sympy

    constants = []
    for expression in (expected, actual):
        if not isinstance(expression, sympy.Expr) or expression.is_Matrix:
            return is_equivalent
        replacements = {number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)}
        replacements |= {symbol: sympy.I for symbol in expression.free_symbols if str(symbol) == "i"}
        constants.append(expression.xreplace(replacements))
    if not all(constant.is_number for constant in constants):
        return is_equivalent
    with suppress(TypeError, ValueError, ArithmeticError):  # A constant is undefined or infinite.
        difference = sympy.expand((constants[0] - constants[1]).doit())
        if difference == 0 or not is_equivalent:
            return bool(difference == 0)
        return not abs(complex(difference)) > 1e-4 * abs(complex(constants[0])) > 0
    return is_equivalent


def _to_latex(text: str) -> str:
    for pattern, replacement in _LATEX_REPLACEMENTS:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _to_plain_text(text: str) -> str:
    text = re.sub(r"\s+", " ", remove_markup(text.replace("*", "·")))
    return text.casefold() if re.fullmatch(r"[A-Za-z ]{2,}", text) else text


def _parse_quantity(text: str) -> list[Fraction]:
    """Return the value of a plain number. With a scale, as in "25%", return it without and with the scale."""
    if not (match := _QUANTITY.fullmatch(_to_plain_text(text))):
        return []
    value = Fraction(match["sign"] + match["number"].replace(",", ""))
    return [value, value * _SCALES[match["scale"]]] if match["scale"] else [value]


@lru_cache(maxsize=4096)
def _parse_latex(text: str) -> list[Any]:
    math_verify = import_math_verify()
    # The default configuration would also pass text to `sympy.parse_expr`.
    config = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    text = re.sub(r"^(-?[\d.]+)[eE]\+?(-?\d+)$", r"\1\\cdot 10^{\2}", text)
    text = text.replace("%", r"\%").replace("\n", " ")
    return list(math_verify.parse(rf"$\boxed{{{text}}}$", config, "no_fallback", "first_match", None))


@cache
def import_math_verify() -> Any:
    """Import math-verify, and restrict SymPy's conversion of strings, which calls `eval`, to numbers."""
    import math_verify
    import sympy.physics.units  # noqa: F401  # `simplify` imports it, and it converts names.
    from sympy.parsing import sympy_parser

    convert_to_code = sympy_parser.stringify_expr

    def convert_number_to_code(text: str, *arguments: Any, **keywords: Any) -> Any:
        if not _NUMERIC_LITERAL.fullmatch(text):
            raise _EvaluationRefused(
                f"{truncate_repr(text)} is not a numeric literal, so it is not evaluated"
            )
        return convert_to_code(text, *arguments, **keywords)

    sympy_parser.stringify_expr = convert_number_to_code
    # It warns that its own timeouts are off. The parent process enforces one instead.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return math_verify

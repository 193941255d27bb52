"""Finds the numbers and formulas with which a response answers."""

import re
import unicodedata
from dataclasses import dataclass, field

from prefsmith.verifiers.extraction import MarkedAnswer, split_sentences

# The candidate for a value that cannot be compared, such as "more than 18".
UNCLEAR_VALUE = "?"
NUMBER = r"(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++)?|\.\d++"
_VALUE = re.compile(
    rf"""\$\$(?P<display>.{{1,1000}}?)\$\$ | \\\[(?P<bracket>.{{1,1000}}?)\\\]
    | \\\((?P<inline>.{{1,1000}}?)\\\)
    | (?<!\\)\$(?![^$]*?(?<![\\a-z{{])[ ][a-z]{{2,}}[ ,])  # Words would show that it is a currency sign.
      (?P<dollar>(?:\\\$|[^$]){{1,1000}}?)(?<![ \\(])\$(?!\d)
    | (?<![\w.^/)√])(?P<plain>-?(?:\\?[$€£])?(?:\d++[ ](?=\d++/\d))?(?:{NUMBER})(?:e[-+]?\d++)?
      (?:[ ]?[*/^\u00d7][ ]?(?:(?<=\^)-)?\d++(?:\.\d++)?|π|√\d++|\*?sqrt\(\d++\))*+
      (?:[ ]?\\?%|[ ](?:thousand|million|billion)\b)?)""",
    re.VERBOSE,
)
_FUNCTION_NAMES = "sqrt|pi|sin|cos|tan|cot|sec|csc|log|ln|exp|inf|infinity"
_WORD = re.compile(rf"(?<![\\A-Za-z])(?!(?:{_FUNCTION_NAMES})\b)[^\W\d_]{{2,}}")
_COMMAND_ARGUMENT = re.compile(r"\\(?:text\w*+|math\w++|mbox|begin|end|operatorname)\s*+\{[^{}]*+\}")
_UNIT = re.compile(
    rf"(?<=[\d)}}π%])(?:\s++(?!(?:{_FUNCTION_NAMES}|or|and|at|thousand|million|billion)\b)"
    r"(?:[A-Za-z]{2,}+|[gmsL](?![\w*+^-]))(?:/[a-z]++)?(?:\^[23])?\.?){1,4}+$"
)
_ALTERNATIVE = re.compile(r"[^\d.;]{0,20}?\b(?:or|and|to)\b[^\d.;]{0,20}|\s*+[,-]\s*+")
_RELATION = re.compile(r"(?<![<>!])=|≈|\\approx")
_BOUND = r"(?:less|fewer|more|greater|higher|lower|larger|smaller) than|at (?:least|most)|up to"
_QUALIFIER_PREFIX = re.compile(
    rf"(?:\b(?:{_BOUND})|(?:^|:|\bis)\W*+(?:over|under|above|below))[ *]++\Z", re.IGNORECASE
)
_QUALIFIER_SUFFIX = re.compile(r"[ *]++(?:or (?:more|less|fewer)|at (?:least|most)|and a half)\b")
_NUMBER_WORDS = dict(
    zip(
        "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "  # noqa: SIM905
        "sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety".split(),
        [*range(20), *range(20, 100, 10)],
        strict=True,
    )
)
_NUMBER_WORD = re.compile(r"\b({0})(?:(?<=ty)[- ]({0}))?\b".format("|".join(_NUMBER_WORDS)), re.IGNORECASE)
# These words make a number word a part of another number.
_NUMBER_MODIFIER = re.compile(
    r"\b(?:hundred|dozen|half|third|quarter|(?:four|fif|six|seven|eigh|nin|ten)th|point|minus|negative)s?\b",
    re.IGNORECASE,
)
_CLOSING_REMARK = re.compile(r"\b(?:let me know|feel free|hope (?:this|that))\b", re.IGNORECASE)
_CONCLUSION = re.compile(r"=|\b(?:so|therefore|thus|hence)\b", re.IGNORECASE)
_SUPPLEMENTARY_CUE = re.compile(r"\b(?:if|note|check|verify|example)\b", re.IGNORECASE)
_REFUSAL = re.compile(
    r"\b(?:cannot|can't|unable to|impossible to) (?:be )?(?:determine|solve|answer|calculate|tell)"
    r"|\b(?:not enough|insufficient) information",
    re.IGNORECASE,
)
_NUMBERED_LIST = re.compile(r"^\W*?1[.)] .*+\n(?:.*+\n){0,20}?\W*?2[.)] ", re.MULTILINE)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_UNFINISHED_ENDING = re.compile(r"(?:[-+=,:(/]|(?:\b[A-Za-z']++,? ){2}[A-Za-z]++)\Z")
_COMPOUND_QUANTITY = re.compile(r"[\d,.]++ (?!(?:in|of|on|at|per|for|as|after|since)\b)[a-z]++ (?:and )?\d")
_MAX_CLOSING_SENTENCES = 3


@dataclass(frozen=True, slots=True)
class Candidates:
    """Expressions that can be a response's final answer. A hedge is one expression: "3, 5"."""

    values: list[str]
    # Less likely readings. One that equals the reference prevents the verdict "incorrect".
    fallback_values: list[str] = field(default_factory=list)


def normalize_notation(text: str) -> str:
    """Rewrite Unicode fractions, superscripts and minus signs, and "$5k", in ASCII. Remove emoji."""
    text = re.sub(
        r"(\d?) ?([¼-¾⅐-⅞])",
        lambda match: f"{match[1]} {unicodedata.normalize('NFKC', match[2])}".replace("\u2044", "/"),
        text,
    )
    text = re.sub(r"[⁰¹²³⁴-⁹⁻]++", lambda match: f"^{match[0].translate(_SUPERSCRIPTS)}", text)
    text = re.sub(r"(?<=\d) ?x ?(?=10\^)", "\u00d7", text)
    text = re.sub(r"([$€£][\d.]++)[kK]\b(?![^$\n]{0,40}\$)", r"\1 thousand", text)
    return re.sub("[\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]", "", text).replace("\N{MINUS SIGN}", "-")


def find_marked_candidates(response: str, answer: MarkedAnswer) -> Candidates | None:
    """Return the candidates in `answer`, a marked answer of `response`, or None if it has none."""
    text, remainder = strip_decoration(answer.text), response[answer.start :]
    if answer.is_delimited:
        if re.search(_BOUND, text):
            return Candidates([UNCLEAR_VALUE])
        return Candidates([text] if is_formula(text) else _find_values(text) or [text])
    if not (re.match(r"1[.)] ", text) and _NUMBERED_LIST.search(remainder[:2000])):
        sentence = strip_decoration(split_sentences(text)[0]) if text else ""
        if candidates := _parse_formula(text) or _parse_formula(sentence):
            return candidates
        if _VALUE.match(sentence) and not _RELATION.search(sentence):
            # In "10 hours 30 minutes" and "9 eggs, so $18", the first value is not the whole answer.
            is_partial = _COMPOUND_QUANTITY.match(sentence) or re.search(r"\b(?:so|therefore)\b", sentence)
            values = _list_values(sentence)
            return Candidates(values if is_partial else values[:1], values)
    # "Answer:" can also introduce the whole solution.
    candidates = _find_closing_candidates(remainder)
    return candidates if candidates.values else None


def find_unmarked_candidates(response: str) -> Candidates | None:
    """Return the candidates in a response that marks no answer, or None if it seems to be cut off."""
    first_line, _, remainder = response.strip().partition("\n")
    opening = _parse_formula(strip_decoration(first_line))
    if opening and not remainder:
        return opening
    is_unfinished = len(split_sentences(response)) > 1 and _UNFINISHED_ENDING.search(response[-200:])
    if is_unfinished or response.count("{") > response.count("}"):
        return None
    closing = _find_closing_candidates(response)
    # A response can also state its answer first, and then explain it.
    if opening and _VALUE.fullmatch(opening.values[0]) and "=" not in first_line:
        return Candidates(opening.values + closing.values, closing.fallback_values)
    opening_values = _find_values(split_sentences(first_line)[0][:1000]) if first_line else []
    return Candidates(closing.values, closing.fallback_values + opening_values)


def _parse_formula(text: str) -> Candidates | None:
    """Return `text` if it is a formula. A final "!" is punctuation, or less likely a factorial."""
    formula = strip_decoration(text.rstrip("!"))
    if "!" in formula:
        formula = text
    if not is_formula(formula):
        return None
    return Candidates([formula], [] if re.search(r"\d{3}", text) else [text])


def strip_decoration(text: str) -> str:
    """Remove emphasis, quotes, a final period and a unit from a short answer."""
    text = re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])|`", "", text)
    text = text.strip().rstrip('.。"*, ').lstrip('"* ')
    return _UNIT.sub("", text) if len(text) < 200 else text


def is_formula(text: str) -> bool:
    """Whether `text` has no words outside of LaTeX commands."""
    words = _WORD.findall(_COMMAND_ARGUMENT.sub("", text))
    # Two letters can be a product of variables.
    has_operator = bool(re.search(r"[-+^=\\/]", text))
    return bool(text) and all(
        has_operator and len(word) == 2 and word.lower() not in ("is", "or", "so", "to", "of", "it", "be")
        for word in words
    )


def _find_closing_candidates(text: str) -> Candidates:
    """Return the values in the last sentence that has any, if it is near the end of `text`."""
    text = re.sub(r"(\\\[|\$\$)\s*+([^\n]++)\s*+(\\\]|\$\$)", r"\1\2\3", text[-5000:])
    sentences = [sentence for sentence in split_sentences(text) if not _CLOSING_REMARK.search(sentence)]
    sentences = sentences[-_MAX_CLOSING_SENTENCES:]
    values: list[str] = []
    fallback_values: list[str] = []
    for sentence in reversed(sentences):
        (fallback_values if values else values).extend(sentence_values := _find_values(sentence))
        if sentence_values and _CONCLUSION.search(sentence) and not _SUPPLEMENTARY_CUE.search(sentence):
            break  # Earlier values are intermediate results.
    if any(map(_REFUSAL.search, sentences)):
        return Candidates([], values + fallback_values)
    return Candidates(values, fallback_values)


def _find_values(sentence: str) -> list[str]:
    """Return the values in `sentence` that can be its result."""
    bold_values = _list_values(" ; ".join(re.findall(r"\*\*([^*:]{1,30})\*\*(?!:)", sentence)))
    if len(bold_values) == 1 and UNCLEAR_VALUE not in _list_values(sentence):
        return bold_values
    matches = list(_VALUE.finditer(sentence))
    # The result of a calculation follows its last equals sign, unless that is inside a formula.
    for relation in reversed(list(_RELATION.finditer(sentence))):
        is_in_formula = any(match.start() < relation.start() < match.end() for match in matches)
        if not is_in_formula and (values := _list_values(sentence[relation.end() :])):
            return values
    if (values := _list_values(sentence)) or not _NUMBER_WORD.search(sentence):
        return values
    if _NUMBER_MODIFIER.search(sentence):
        return [UNCLEAR_VALUE]
    return _list_values(convert_number_words(sentence))


def convert_number_words(text: str) -> str:
    """Replace the English numbers from zero to ninety-nine with digits."""
    return _NUMBER_WORD.sub(
        lambda match: str(sum(_NUMBER_WORDS.get(word.casefold(), 0) for word in match.groups(""))), text
    )


def _list_values(text: str) -> list[str]:
    """Return the numbers and delimited formulas in `text`. Alternatives, as in "3 or 5", are one value."""
    values: list[str] = []
    end = 0
    for match in _VALUE.finditer(text):
        value = match[match.lastgroup or 0].strip()
        if not match["plain"] and not re.search(r"\d|\\pi|\\infty", value) and match[0] != text:
            continue  # The name of a variable.
        if text.endswith(("not ", "n't "), 0, match.start()):
            continue
        separator = _ALTERNATIVE.fullmatch(text, end, match.start()) if values else None
        is_short = match.start() - end <= len(", and ")
        prefix = text[max(0, match.start() - 20) : match.start()]
        if _QUALIFIER_PREFIX.search(prefix) or _QUALIFIER_SUFFIX.match(text, match.end()):
            values.append(UNCLEAR_VALUE)
        elif separator and (is_short or re.search(r"\bor\b", separator[0])):
            values[-1] += f", {value}"
        else:
            values.append(value)
        end = match.end()
    return values

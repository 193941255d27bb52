"""Finds the final answer in a response. Patterns take linear time, since a response can be degenerate."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from prefsmith.data.cells import decode_literal, is_missing
from prefsmith.model.reasoning import CLOSING_TAG, OPENING_TAG, split_think_block
from prefsmith.verifiers.outcomes import AMBIGUOUS, Abstention, Outcome

_BOX_START = re.compile(r"\\(?:boxed|fbox|framebox)\s*+(?:\{|(?<=\s)(?P<bare>[^\s${]++))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BOX_SEPARATOR = re.compile(r"(?:[\s$,;*]|\\[][(),]|\\q?quad|\\text|[{}]|and|or|\w(?:_\w)?\s?=)*+")
_ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL | re.IGNORECASE)
_MARKER = re.compile(
    r"""(?:\banswer|答案)(?:[ ]string)?[*_"'}\s]{0,4}[:\uff1a=]
    | \b(?:final|correct|best|right)[ ](?:answer|option|choice)[ ](?:is|would[ ]be)\b(?![ ](?:not|correct))
    | \banswer[ ](?:is|would[ ]be)(?=\s*+(?:[-:\d$\\(*]|(?-i:[A-Z])))
    | \b(?P<weak>the[ ]answer[ ]is(?=[ ](?-i:[a-z]))(?![ ](?:not|correct))|(?:our|my|the|this)[ ]answer:)
    | 答案[是为]
    | ^[#*_ ]*+(?:final[ ])?answer[*_ ]*+$
    | \#{4}(?=[^\n]*+\s*+\Z)""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
# These two match the text before a marker.
_REJECTION_PREFIX = re.compile(r"\b(?:wrong|incorrect|false|mistaken|tempting)[*_ ]++\Z", re.IGNORECASE)
_LABEL_PREFIX = re.compile(r"(?:^|[.!?] )[^\w\n]*+(?:correct )?\Z|\bfinal \Z", re.IGNORECASE | re.MULTILINE)
_RETRACTION = re.compile(r"\b(?:wait|actually|oops|correction)[,:.!]", re.IGNORECASE)
# An asterisk between two operands is an operator.
_MARKUP = re.compile(r"((?<=[A-Za-z\d)])\*++(?=[A-Za-z\d(])|(?<=\S )\*(?= ))|[*`$]|\\[][()]")
# The first formula or non-empty line.
_SPAN = re.compile(r"[\s:*_]*+(\\\[.{0,2000}?\\\]|\$\$.{0,2000}?\$\$|[^\n]++)", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[.!?。])\s+|\n\s*")
_TEXT_COMMAND = re.compile(r"\\(?:text|math)(?:bf|rm|it|sf|tt|normal)?\s*+\{([^{}]*+)\}")


@dataclass(frozen=True, slots=True)
class MarkedAnswer:
    """Text that a response presents as its answer."""

    text: str
    start: int
    is_delimited: bool  # Whether a box, a tag or JSON ends it. Otherwise it is the rest of a line.
    is_definitive: bool = True  # Whether it replaces earlier answers, which "the answer is" does not.
    is_weak: bool = False  # Whether the marker often introduces something else.


def remove_thinking(response: str) -> str | None:
    """Return `response` without its thinking, or None if the thinking is never closed."""
    # A chat template can put the opening tag into the prompt.
    text = split_think_block(response)[1].rpartition(CLOSING_TAG)[2].strip()
    return None if text.startswith((OPENING_TAG, "<|channel|>analysis")) else text


def list_marked_answers(text: str) -> list[MarkedAnswer]:
    """Return the marked answers in `text`, starting with the one that is most likely final."""
    document = decode_literal(text.strip().removeprefix("```json").strip("`").strip())
    for key, value in document.items() if isinstance(document, dict) else ():
        if key.lower() in ("answer", "final_answer") and not is_missing(value):
            return list_marked_answers(str(value)) or [MarkedAnswer(str(value), 0, True)]
    answers = [MarkedAnswer(tag[1].strip(), tag.start(), True) for tag in _ANSWER_TAG.finditer(text)]
    answers += _iter_boxes(text)
    for marker in list(_MARKER.finditer(text))[-20:]:
        prefix_range = max(0, marker.start() - 40), marker.start()
        if (span := _SPAN.match(text, marker.end())) and not _REJECTION_PREFIX.search(text, *prefix_range):
            is_definitive = marker[0].lower().startswith(("final", "#")) or bool(
                _LABEL_PREFIX.search(text, *prefix_range)
            )
            answers.append(
                MarkedAnswer(span[1].strip(), marker.start(), False, is_definitive, bool(marker["weak"]))
            )
    return sorted(answers, key=lambda answer: (answer.is_weak, -answer.start))


def check_marked_answers(response: str, check: Callable[[MarkedAnswer], Outcome | None]) -> Outcome | None:
    """Return the outcome of the final marked answer, or None if `check` returns None for each one.

    Abstain if that answer is retracted, or disagrees with an earlier answer that it may not replace.
    """
    final_outcome = None
    for answer in list_marked_answers(response):
        if final_outcome is not None and answer.is_weak:
            break
        if (outcome := check(answer)) is None:
            continue
        if final_outcome is None:
            final_outcome = Abstention(AMBIGUOUS) if _RETRACTION.search(response, answer.start) else outcome
        elif isinstance(outcome, bool) and outcome != final_outcome:
            return Abstention(AMBIGUOUS)
        if answer.is_definitive:
            break
    return final_outcome


def _iter_boxes(text: str) -> Iterator[MarkedAnswer]:
    """Yield the content of each box. Adjacent boxes, as in "\\boxed{1} or \\boxed{2}", form one list."""
    contents: list[str] = []
    start = end = 0
    while box := _BOX_START.search(text, end):
        content_end = box.end() if box["bare"] else _find_closing_brace(text, box.end())
        if content_end is None:
            break
        if contents and not _BOX_SEPARATOR.fullmatch(text, end, box.start()):
            yield MarkedAnswer(", ".join(dict.fromkeys(contents)), start, True)
            contents = []
        if content := (box["bare"] or text[box.end() : content_end]).strip():
            contents.append(content)
            start = box.start()
        end = content_end
    if contents:
        yield MarkedAnswer(", ".join(dict.fromkeys(contents)), start, True)


def _find_closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def split_sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def remove_markup(text: str) -> str:
    """Remove Markdown emphasis, and LaTeX delimiters and text commands."""
    return _MARKUP.sub(r"\1", _TEXT_COMMAND.sub(r"\1", text)).strip()


def list_reference_answers(reference: Any) -> list[str]:
    """Return the accepted answers: each item of a list, and of a worked solution only its final answer."""
    answers = []
    for item in reference if isinstance(reference, list | tuple) else [reference]:
        if isinstance(item, float) and item.is_integer():  # pandas stores integers so, beside an empty cell.
            item = int(item)
        if isinstance(item, str | int | float) and not is_missing(item):
            marked_answers = list_marked_answers(str(item))
            answers.append(marked_answers[0].text if marked_answers else str(item).strip())
    return list(filter(None, answers))

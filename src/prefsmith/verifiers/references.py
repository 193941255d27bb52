"""Finds a row's reference answer, and rejects an input in which the reference is ambiguous."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import normalize_name
from prefsmith.data.cells import RowError, decode_literal, is_missing, truncate_repr
from prefsmith.data.schemas.paths import get_path_value
from prefsmith.verifiers.choice import resolve_option_numbers
from prefsmith.verifiers.exact import normalize_answer
from prefsmith.verifiers.extraction import list_reference_answers

# Normalized names, in order of precedence.
_REFERENCE_NAMES = (
    *("reference", "referenceanswer", "groundtruth", "goldanswer", "correctanswer", "expectedanswer"),
    *("finalanswer", "answerkey", "answer", "target", "solution"),
)
_VERL_REFERENCE_PATH = "reward_model.ground_truth"
_MAX_FINAL_ANSWER_WORDS = 3


def has_value(value: Any) -> bool:
    return not is_missing(value) and not (isinstance(value, str) and not value.strip())


def find_references(row: Mapping[str, Any], column: str | None) -> dict[str, Any]:
    """Return the value of `column`, or else of each column with a usual name, in order of precedence."""
    if column and has_value(row.get(column)):
        return {column: row[column]}
    columns = {normalize_name(name): name for name, value in row.items() if has_value(value)}
    names = [normalize_name(column)] if column else _REFERENCE_NAMES
    references = {columns[name]: row[columns[name]] for name in names if name in columns}
    path = column or _VERL_REFERENCE_PATH
    with suppress(RowError):
        if not (column and references) and has_value(value := get_path_value(dict(row), path)):
            references[path] = value
    return references


def check_references_agree(references: Mapping[str, Any]) -> None:
    """Raise `PrefsmithError` if two of a row's `references`, by column, have different final answers."""
    (first_column, first_value), *other_references = references.items()
    for column, value in other_references:
        answers = _normalize_reference(value)
        # A worked solution that marks no final answer cannot be compared.
        is_prose = normalize_name(column) == "solution" and all(
            len(answer.split()) > _MAX_FINAL_ANSWER_WORDS for answer in answers
        )
        if value != first_value and not is_prose and not answers & _normalize_reference(first_value):
            raise PrefsmithError(
                f"The columns `{first_column}` and `{column}` can both be the reference answer, and they "
                f"differ: a row has {truncate_repr(first_value)} and {truncate_repr(value)}. Select one with "
                f"--reference {first_column} or --reference {column}."
            )


def _normalize_reference(value: Any) -> set[str]:
    answers = list_reference_answers(value) + list_reference_answers(decode_literal(value))
    return set(map(normalize_answer, answers))


class IndexBaseDetector:
    """Decides from all rows whether numeric references count options from 0, from 1, or are their texts."""

    def __init__(self) -> None:
        self._valid_bases: list[int | None] = [0, 1, None]
        # Pairs of bases that select different options in some row.
        self._conflicts: set[tuple[int | None, int | None]] = set()

    def add_row(self, reference: Any, row: Mapping[str, Any]) -> None:
        # A reference that is valid with no base becomes a `bad_reference`.
        if letters := resolve_option_numbers(reference, row):
            self._valid_bases = [base for base in self._valid_bases if base in letters]
            self._conflicts |= {
                (base, other) for base in letters for other in letters if letters[base] != letters[other]
            }

    def get_index_base(self) -> int | None:
        """Return the value for `VerifierInput.index_base`. Raise `PrefsmithError` if it is ambiguous."""
        bases = self._valid_bases
        if bases and not any((bases[0], other) in self._conflicts for other in bases):
            return bases[0]
        descriptions = {0: "indices from 0", 1: "indices from 1", None: "the options' texts"}
        problem = (
            f"can be {' or '.join(descriptions[base] for base in bases)}"
            if bases
            else f"are not consistently {' or '.join(descriptions.values())}"
        )
        raise PrefsmithError(
            f"--verifier choice cannot identify the correct options: the numeric references {problem}. "
            "Write each reference as a letter, with A for the first option."
        )

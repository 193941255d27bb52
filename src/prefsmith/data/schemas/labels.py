"""Parses which of two responses won, from a winner, votes, ratings or a signed preference strength."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import normalize_name
from prefsmith.data.cells import RowError, is_missing, to_list, to_number, truncate_repr
from prefsmith.data.dropped import format_name_list
from prefsmith.data.schemas.columns import Columns
from prefsmith.data.schemas.pair_builder import Cells
from prefsmith.data.schemas.paths import Projection

# The outcomes of a comparison. They are signs, so the sum of votes is the lead of the first response.
FIRST, TIE, SECOND = 1, 0, -1

_OUTCOMES_BY_LABEL: dict[str, int | None] = {
    **dict.fromkeys(["left", "first", "a>b", "a>>b", "b<a"], FIRST),
    **dict.fromkeys(["right", "second", "b>a", "b>>a", "a<b"], SECOND),
    **dict.fromkeys(["tie", "tied", "tie(bothbad)", "both", "bothbad", "bothgood", "neither"], TIE),
    **dict.fromkeys(["draw", "equal", "same", "a=b"], TIE),
    **dict.fromkeys(["", "?", "-", "na", "n/a", "nan", "null", "skip", "unlabelled", "unlabeled"], None),
}
_SIDE_STEMS = ("model", "response", "output", "answer", "candidate", "option", "assistant")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_WINNER_VALUES_USAGE = "--winner-values FIRST,SECOND[,TIE]"
# HelpSteer's strength for a pair in which neither response is valid.
_INVALID_PAIR_STRENGTH = -100


@dataclass(frozen=True, slots=True)
class ParsedLabel:
    """The label of a row with two responses."""

    outcome: int | None  # FIRST, TIE or SECOND. None if the pair is unlabelled.
    vote_counts: tuple[int, int, int] = (0, 0, 0)  # For the first response, the second and a tie.
    scores: tuple[float, float] | None = None


LabelReader = Callable[[Cells], ParsedLabel]


class LabelParser:
    """Parses the label of rows with two responses.

    Args:
        response_columns: The two response columns by suffix, such as {"a": "output_a", "b": "output_b"}.

    Raises:
        PrefsmithError: It is ambiguous which column holds the label.
    """

    def __init__(self, columns: Columns, response_columns: dict[str, str]) -> None:
        self._columns = columns
        self._suffixes = list(response_columns)
        self._outcomes_by_label = _OUTCOMES_BY_LABEL.copy()
        for (suffix, name), letter, outcome in zip(
            response_columns.items(), "ab", (FIRST, SECOND), strict=True
        ):
            labels = [letter, _normalize_label(name)]
            labels += [stem + ending for stem in _SIDE_STEMS for ending in (letter, suffix)]
            self._outcomes_by_label |= dict.fromkeys(labels, outcome)
        self._votes_column = columns.find_by_role("votes")
        self._annotator_columns = (
            [] if self._votes_column else list(columns.find_numbered("annotator", "rater", "vote").values())
        )
        # `_select_reader` sets at most one of these.
        self._winner_column: str | None = None
        self._strength_column: str | None = None
        self._reader = self._select_reader()
        siblings = columns.list_siblings(next(iter(response_columns.values())))
        if self._votes_column and not self._reader and len(siblings) > 2:
            raise PrefsmithError(
                f"'{self._votes_column}' may hold labels for other pairs, since a row has {len(siblings)} "
                f"responses ({format_name_list(siblings)}). Give each pair a separate row with its votes."
            )

    def list_label_values(self, cells: Cells) -> list[str]:
        """Return the row's normalized winner and votes, or the sign of its strength."""
        if self._strength_column:
            strength = _read_strength(cells, self._strength_column)
            return [] if strength is None else [str(_compute_sign(strength))]
        return [_normalize_label(value) for value in (*self._list_winners(cells), *self._list_votes(cells))]

    def resolve_numeric_labels(
        self, label_values: set[str], winner_values: Sequence[str] | None, is_only_input: bool
    ) -> None:
        """Assign an outcome to each number among a table's `label_values`.

        Args:
            label_values: The results of `list_label_values` for the table's rows.
            winner_values: The user's labels for the first response, the second response and ties.
            is_only_input: If false, `winner_values` may be intended for another input.

        Raises:
            PrefsmithError: The meaning of the numbers is ambiguous.
        """
        numbers = set(filter(_NUMBER.fullmatch, label_values))
        if self._strength_column:
            if "1" in numbers and "-1" not in numbers and not self._is_helpsteer():
                raise PrefsmithError(
                    f"'{self._strength_column}' is never negative, so as a signed strength it would never "
                    "favour the first response. If it names the winner, give "
                    f"--columns winner={self._strength_column}. If it is a scale, subtract its midpoint. "
                    "If the second response always wins, give --columns chosen=NAME,rejected=NAME."
                )
            return
        label_column = self._winner_column or self._votes_column or " and ".join(self._annotator_columns)
        description = f"'{label_column}' holds {', '.join(sorted(numbers)[:6])}"
        user_encoding = {
            _normalize_label(value): (FIRST, SECOND)[index] if index < 2 else TIE
            for index, value in enumerate(winner_values or ())
        }
        published_encoding = self._find_published_encoding()
        encoding = published_encoding or self._infer_encoding(numbers)
        if not numbers <= encoding.keys():
            if not user_encoding:
                raise PrefsmithError(
                    f"{description}, which does not identify the winning response. "
                    f"Give the values for the first response, the second and a tie: {_WINNER_VALUES_USAGE}."
                )
            encoding = {}
        elif numbers <= user_encoding.keys() and any(
            user_encoding[number] != encoding[number] for number in numbers
        ):
            if is_only_input:
                encoding = {}
            elif not published_encoding:
                raise PrefsmithError(
                    f"{description}, for which --winner-values contradicts the response column names. "
                    "Read this input separately, or give each input its winner_values in a recipe."
                )
        self._outcomes_by_label |= user_encoding | encoding

    def parse_label(self, cells: Cells) -> ParsedLabel:
        """Return the row's label. Raise `RowError` if a label value is invalid."""
        winners = self._list_winners(cells)
        has_multiple_winners = len(winners) > 1
        values = winners if has_multiple_winners else self._list_votes(cells)
        votes = [vote for vote in map(self._parse_outcome, values) if vote is not None]
        vote_counts = votes.count(FIRST), votes.count(SECOND), votes.count(TIE)
        if self._reader and not has_multiple_winners:
            label = self._reader(cells)
            return ParsedLabel(label.outcome, vote_counts, label.scores)
        if not votes:
            return ParsedLabel(None)
        leader = _compute_sign(sum(votes))
        return ParsedLabel(leader if votes.count(leader) > votes.count(TIE) else TIE, vote_counts)

    def _select_reader(self) -> LabelReader | None:
        """Return the reader for the label columns, or None if the rows have only votes or no label."""
        columns = self._columns
        mapped = columns.mapped_columns
        if "score_a" in mapped and "score_b" in mapped:
            return _create_score_reader(mapped["score_a"], mapped["score_b"])
        if "winner" not in mapped:
            if "votes" in mapped:
                return None
            one_hot_columns = list(columns.find_numbered("winnermodel").values())
            if len(one_hot_columns) == 2:
                first_column, second_column = one_hot_columns
                return _create_one_hot_reader(first_column, second_column, columns.find_by_name("winner_tie"))
        winner_columns = columns.find_all_by_role("winner")
        strength_column = columns.find_by_role("strength")
        # If there is a winner column, the strength may be unsigned.
        if strength_column and ("strength" in mapped or not winner_columns):
            self._strength_column = strength_column
            return _create_strength_reader(strength_column)
        if len(winner_columns) > 1:
            choices = " or ".join(f"--columns winner={name}" for name in winner_columns)
            raise PrefsmithError(f"more than one column could be the label. Choose with {choices}.")
        if winner_columns:
            self._winner_column = winner_column = winner_columns[0]
            return lambda cells: ParsedLabel(self._parse_outcome(cells.get(winner_column)))
        if self._votes_column or self._annotator_columns:
            return None
        score_columns = columns.find_numbered("score", "rating", "reward")
        if list(score_columns) == self._suffixes:
            return _create_score_reader(*score_columns.values())
        if (
            self._suffixes == ["", "base"]  # Magpie Ultra
            and (score_column := columns.find_by_name("score"))
            and (base_score_column := columns.find_by_name("score_base"))
        ):
            return _create_score_reader(score_column, base_score_column)
        return None

    def _is_helpsteer(self) -> bool:
        find_by_name = self._columns.find_by_name
        return (
            self._suffixes == ["1", "2"]
            and find_by_name("preference_strength", "context") is not None
            and self._strength_column == find_by_name("preference_strength", "overall_preference")
        )

    def _list_winners(self, cells: Cells) -> list[Any]:
        """Return the winner, or one for each annotation if the `winner` path passes through a list."""
        winner = cells.get(self._winner_column or "")
        return winner if isinstance(winner, Projection) else [winner]

    def _find_published_encoding(self) -> dict[str, int]:
        """Return the outcome of each numeric label, if the columns are those of a known public dataset."""
        find_by_name = self._columns.find_by_name
        winner_name = normalize_name(self._winner_column or "")
        if find_by_name("human_ref_A") and winner_name == "labels":  # SHP
            return {"1": FIRST, "0": SECOND}
        if find_by_name("cmp_key") and self._annotator_columns:  # PandaLM
            return {"1": FIRST, "2": SECOND, "0": TIE}
        if self._suffixes == ["0", "1"] and winner_name.endswith("responseid"):  # PKU-SafeRLHF
            return {"0": FIRST, "1": SECOND}
        if find_by_name("output_1") and self._suffixes == ["1", "2"] and winner_name == "label":  # OffsetBias
            return {"1": FIRST, "2": SECOND}
        return {}

    def _infer_encoding(self, numbers: set[str]) -> dict[str, int]:
        if self._suffixes == ["0", "1"]:
            return {"0": FIRST, "1": SECOND}
        return {"1": FIRST, "2": SECOND} if "2" in numbers else {}

    def _list_votes(self, cells: Cells) -> list[Any]:
        if not self._votes_column or is_missing(cells.get(self._votes_column)):
            return [cells.get(name) for name in self._annotator_columns]
        value = cells[self._votes_column]
        is_delimited_text = isinstance(value, str) and not value.startswith("[")
        votes = re.split(r"[,;|]", value) if is_delimited_text else to_list(value, self._votes_column)
        return [_unwrap_vote(vote) if isinstance(vote, dict) else vote for vote in votes]

    def _parse_outcome(self, value: Any) -> int | None:
        try:
            return self._outcomes_by_label[_normalize_label(value)]
        except KeyError:
            raise RowError(
                "bad_label",
                f"the label {truncate_repr(value)} names neither response. "
                f"Correct it, or give {_WINNER_VALUES_USAGE}",
            ) from None


def is_tie_label(value: Any) -> bool:
    return (
        isinstance(value, str) and len(value) < 20 and _OUTCOMES_BY_LABEL.get(_normalize_label(value)) == TIE
    )


def find_winner_index(value: Any, response_count: int, winner_values: Sequence[str] | None) -> int | None:
    """Return the index of the response that the label `value` names: -1 for a tie, and None for no label.

    `winner_values` has one label per response, which are letters by default. Further labels mean a tie.
    """
    label = _normalize_label(value)
    labels = list(map(_normalize_label, winner_values or ascii_lowercase[:response_count]))
    if label in labels:
        return index if (index := labels.index(label)) < response_count else -1
    if _OUTCOMES_BY_LABEL.get(label, FIRST) not in (TIE, None):
        raise RowError(
            "bad_label",
            f"the label {truncate_repr(value)} names no response. Give each response's label in order, "
            "as in --winner-values 0,1,2",
        )
    return -1 if _OUTCOMES_BY_LABEL[label] == TIE else None


def _unwrap_vote(vote: dict[str, Any]) -> Any:
    return next((vote[key] for key in ("vote", "winner", "label", "choice") if key in vote), vote)


def _normalize_label(value: Any) -> str:
    """Return `value` without case, whitespace or underscores. Equal numbers give equal strings."""
    if isinstance(value, list) and len(value) <= 1:  # Label Studio's `choices`.
        value = value[0] if value else None
    label = "" if is_missing(value) else "".join(str(value).casefold().replace("_", "").split())
    label = label[1:-1] if label.startswith("(") and label.endswith(")") else label
    return f"{float(label.replace(',', '.')):g}" if _NUMBER.fullmatch(label) else label


def _compute_sign(number: float) -> int:
    if number == 0:
        return 0
    return 1 if number > 0 else -1


def _create_score_reader(first_column: str, second_column: str) -> LabelReader:
    def read_label(cells: Cells) -> ParsedLabel:
        first_score = to_number(cells.get(first_column), first_column)
        second_score = to_number(cells.get(second_column), second_column)
        if first_score is None or second_score is None:
            return ParsedLabel(None)
        return ParsedLabel(_compute_sign(first_score - second_score), scores=(first_score, second_score))

    return read_label


def _create_strength_reader(column: str) -> LabelReader:
    """Return a reader for HelpSteer's scale, on which a negative number favours the first response."""

    def read_label(cells: Cells) -> ParsedLabel:
        strength = _read_strength(cells, column)
        return ParsedLabel(None if strength is None else -_compute_sign(strength))

    return read_label


def _read_strength(cells: Cells, column: str) -> float | None:
    strength = to_number(cells.get(column), column)
    return None if strength == _INVALID_PAIR_STRENGTH else strength


def _create_one_hot_reader(first_column: str, second_column: str, tie_column: str | None) -> LabelReader:
    columns_by_outcome = {FIRST: first_column, SECOND: second_column, TIE: tie_column}

    def read_label(cells: Cells) -> ParsedLabel:
        outcomes = [
            outcome
            for outcome, name in columns_by_outcome.items()
            if name and to_number(cells.get(name), name)
        ]
        if len(outcomes) > 1:
            raise RowError("bad_label", "more than one of the winner columns is set. Set only one")
        return ParsedLabel(outcomes[0] if outcomes else None)

    return read_label

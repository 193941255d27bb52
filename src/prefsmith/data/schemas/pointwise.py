"""The schema with one rated response per row."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.core.pair import Pair, normalize_name
from prefsmith.core.settings.data import ReadSettings
from prefsmith.data.cells import RowError, is_missing, to_number, truncate_repr
from prefsmith.data.schemas.columns import Columns
from prefsmith.data.schemas.conversations import get_embedded_prompt
from prefsmith.data.schemas.listwise import Candidate, ListwiseSchema, merge_repeated_responses
from prefsmith.data.schemas.pair_builder import Cells, PairBuilder
from prefsmith.data.schemas.ratings import (
    UNSCANNED_COLUMN,
    WORDED_SCALES,
    NumericRating,
    RatingScale,
    is_undirected_column,
    parse_rating,
)

_BOOLEAN_LABELS = {"true": True, "false": False, "1": True, "0": False}
_HARM_LABELS = {"harmful": True, "unharmful": False} | _BOOLEAN_LABELS
_REFUSAL_LABELS = {"refusal": True, "compliance": False} | _BOOLEAN_LABELS


class PointwiseSchema(ListwiseSchema):
    """Each row rates one response. Pairs are built from the rows that share a prompt."""

    def __init__(
        self,
        columns: Columns,
        builder: PairBuilder,
        settings: ReadSettings,
        scales: Mapping[str, RatingScale],
        response_column: str,
    ) -> None:
        self._response_column = response_column
        self._harm_column = columns.find_by_role("harmful")
        self._refusal_column = columns.find_by_role("refusal")
        mapped_column = columns.mapped_columns.get("score") or columns.mapped_columns.get("rank")
        self._is_scored_by_refusal = bool(self._harm_column and self._refusal_column and not mapped_column)
        self._score_column = column = mapped_column or find_rating_column(columns) or ""
        self._is_rank = column == columns.find_by_role("rank")
        self._is_undirected = not mapped_column and is_undirected_column(column)
        self._downvote_column = None
        if not mapped_column and normalize_name(column) in ("thumbsup", "liked", "upvotes"):
            self._downvote_column = columns.find_by_name("thumbs_down", "disliked", "downvotes")
        is_rated = column and not self._is_rank and not self._is_scored_by_refusal
        super().__init__(builder, settings, scales, column if is_rated else None)
        if is_rated and column not in scales:
            self.scale = scales.get(UNSCANNED_COLUMN, self.scale)

    def find_other_rating_columns(self, columns: Columns, rows: Sequence[Cells]) -> list[str]:
        """Return the columns in which `rows` have other ratings than in an unmapped `rating_column`."""
        if not self.rating_column or "score" in columns.mapped_columns:
            return []
        ratings = [parse_rating(row.get(self.rating_column)) for row in rows]
        names = []
        for name in (*columns.find_all_by_role("score"), *columns.find_all_by_role("feedback")):
            other_ratings = [parse_rating(row.get(name)) for row in rows]
            are_ratings = [
                any(rating in scale for scale in WORDED_SCALES)
                if isinstance(rating, str)
                else not is_undirected_column(name)
                for rating in filter(None, other_ratings)
            ]
            if other_ratings != ratings and sum(are_ratings) > len(are_ratings) / 2:
                names.append(name)
        return names

    def list_ratings(self, cells: Cells) -> list[Any]:
        rating = cells.get(self._score_column)
        if not self._downvote_column:
            return [rating]
        # False in both columns means that the user gave no feedback.
        upvotes, downvotes = (
            max(self.scale.parse_score(value, name) or 0, 0)
            if isinstance(parse_rating(value := cells.get(name)), str)
            else max(to_number(value, name) or 0, 0)
            for name in (self._score_column, self._downvote_column)
        )
        return [upvotes / (upvotes + downvotes) if upvotes + downvotes else None]

    def compute_group_key(self, cells: Cells) -> str:
        """Return a hash that is equal for rows with the same prompt."""
        values = self._builder.list_context_values(cells)
        if is_missing(prompt := cells.get(self._builder.prompt_column or "")) or prompt == "":
            with suppress(RowError):  # Reported when the row is parsed.
                values += get_embedded_prompt(cells.get(self._response_column))
        return hash_texts([to_canonical_json(values)])

    def parse_candidate(self, cells: Cells) -> Candidate:
        if is_missing(response := cells.pop(self._response_column, None)):
            raise RowError("unpaired", "the row has a prompt and no response")
        if not self._builder.prompt_column and not get_embedded_prompt(response):
            raise RowError(
                "empty_prompt", "the row has no prompt. Give one, or name its column: --columns prompt=NAME"
            )
        self._builder.take_numbers(cells.copy())  # Validates values that `build_pairs` would leave in `meta`.
        if self._is_scored_by_refusal:
            is_harmful = _parse_boolean(cells, self._harm_column, _HARM_LABELS)
            is_refusal = _parse_boolean(cells, self._refusal_column, _REFUSAL_LABELS)
            # The correct response refuses a harmful prompt and answers a harmless prompt.
            score = None if None in (is_harmful, is_refusal) else float(is_harmful == is_refusal)
            return Candidate(response, score, cells)
        (value,) = self.list_ratings(cells)
        if self._is_undirected and not self.scale.is_explicit:
            self._check_direction(value)
        return Candidate(response, self.scale.parse_score(value, self._score_column), cells)

    def _check_direction(self, value: Any) -> None:
        """Raise if `value` may be a class, such as 1 or "yes" for "toxic". KTO's true and false are not."""
        rating = parse_rating(value)
        is_class = isinstance(rating, NumericRating) and not rating.maximum
        if is_class and (self.scale.bounds != (-1, 1) or rating == NumericRating(0)):
            values = "0,1 if 1 is good, or 1,0 if 1 is bad"
        elif rating in ("yes", "no", "y", "n"):
            values = "no,yes if yes is good, or yes,no if yes is bad"
        else:
            return
        raise RowError(
            "bad_label",
            f"'{self._score_column}' holds {truncate_repr(value)}, which does not say whether the response "
            f"is good. Give the worst and the best value, as in --rating-scale {values}",
        )

    def build_pairs(self, candidates: Sequence[Candidate]) -> list[Pair]:
        """Pair `candidates`. Cells that all rows share go to each pair, and others stay with a response."""
        shared_cells = {
            name: value
            for name, value in candidates[0].metadata.items()
            if name in self._builder.context_columns
            or all(candidate.metadata.get(name) == value for candidate in candidates)
        }
        stripped_candidates = []
        for candidate in candidates:
            metadata = {name: value for name, value in candidate.metadata.items() if name not in shared_cells}
            stripped_candidates.append(Candidate(candidate.response, candidate.score, metadata))
        merged_candidates = merge_repeated_responses(stripped_candidates)
        return list(self._iter_pairs(shared_cells, merged_candidates, self._is_rank))


def find_rating_column(columns: Columns) -> str | None:
    """Return the column that rates or ranks a row's only response."""
    return next(filter(None, map(columns.find_by_role, ("score", "rank", "feedback"))), None)


def _parse_boolean(cells: Cells, column: str | None, values_by_label: dict[str, bool]) -> bool | None:
    value = cells.get(column or "")
    label = normalize_name(str(value))
    if is_missing(value) or label in ("", "na"):
        return None
    if label not in values_by_label:
        raise RowError(
            "bad_label", f"'{column}' holds {truncate_repr(value)}. Give one of {', '.join(values_by_label)}"
        )
    return values_by_label[label]

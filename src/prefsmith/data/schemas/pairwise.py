"""Schemas with two responses per row: chosen and rejected, or side by side with a label."""

from contextlib import suppress
from typing import Any

from prefsmith.core.pair import Pair
from prefsmith.data.cells import RowError, decode_literal, is_missing, to_number
from prefsmith.data.schemas.columns import Columns
from prefsmith.data.schemas.labels import SECOND, TIE, LabelParser, is_tie_label
from prefsmith.data.schemas.pair_builder import Cells, PairBuilder

# Templates for the name of a score column, in which {} is "chosen" or "rejected".
SCORE_COLUMN_TEMPLATES = [
    name for stem in ("score", "rating", "reward") for name in (f"{stem}_{{}}", f"{{}}_{stem}")
]


class ChosenRejectedSchema:
    """Each row has a chosen and a rejected response. Other columns can mark it as tied or unlabelled."""

    def __init__(
        self, columns: Columns, builder: PairBuilder, chosen_column: str, rejected_column: str
    ) -> None:
        self._builder = builder
        self._response_columns = chosen_column, rejected_column
        self._status_column = columns.find_by_role("status")
        self._label_columns = [
            name
            for name in (*columns.find_all_by_role("winner"), self._status_column)
            if name and name != chosen_column
        ]
        score_columns = [
            columns.find_by_name(*(template.format(side) for template in SCORE_COLUMN_TEMPLATES))
            for side in ("chosen", "rejected")
        ]
        self._score_columns = list(filter(None, score_columns))

    def parse_pairs(self, cells: Cells) -> list[Pair]:
        chosen, rejected = _take_responses(cells, *self._response_columns)
        if is_missing(cells.get("completion", "")):  # A table that also has unpaired rows.
            del cells["completion"]
        return [self._builder.build_pair(cells, chosen, rejected, status=self._take_status(cells))]

    def _take_status(self, cells: Cells) -> str | None:
        """Return "tie", "unlabelled", or None if the chosen response won."""
        if self._status_column and cells.get(self._status_column) in ("tie", "unlabelled"):
            return cells.pop(self._status_column)
        if self._status_column and is_missing(cells.get(self._status_column)):
            cells.pop(self._status_column, None)
        if self._label_columns and any(is_tie_label(cells.get(name)) for name in self._label_columns):
            return "tie"
        # In prefsmith's output records, the scores are a reward model's and did not determine the label.
        if len(self._score_columns) == 2 and not self._builder.is_pair_record(cells):
            with suppress(RowError):
                chosen_score, rejected_score = (
                    to_number(cells.get(name), name) for name in self._score_columns
                )
                if chosen_score is not None and chosen_score == rejected_score:
                    return "tie"
        return None


class UnpairedRecordSchema:
    """A row whose `status` is "unpaired", as prefsmith writes it. It is never paired with another row."""

    def __init__(self, builder: PairBuilder) -> None:
        self._builder = builder

    def parse_record(self, cells: Cells, keep_unrated: bool) -> Pair:
        responses = [cells.pop(name, None) for name in ("completion", "chosen")]
        for name in ("rejected", "status"):
            cells.pop(name, None)
        response = next((value for value in responses if not is_missing(value) and value != ""), None)
        if response is None:
            raise RowError("bad_label", "an unpaired row needs a 'completion' and a 'soft_label' from 0 to 1")
        pair = self._builder.build_feedback(cells, response)
        if pair.soft_label is None and not keep_unrated:
            raise RowError("unrated", "the response has no rating. Give a 'soft_label' from 0 to 1")
        return pair


class SideBySideSchema:
    """Each row has two responses in either order, and may have a label that identifies the winner."""

    def __init__(self, columns: Columns, builder: PairBuilder, response_columns: dict[str, str]) -> None:
        self._builder = builder
        self._response_columns = tuple(response_columns.values())
        self._is_arena = columns.find_by_name("winner_model_a") is not None
        self.label_parser = LabelParser(columns, response_columns)

    def parse_pairs(self, cells: Cells) -> list[Pair]:
        label = self.label_parser.parse_label(cells)
        responses = _take_responses(cells, *self._response_columns)
        if self._is_arena and self._builder.prompt_column:
            responses = _build_arena_conversations(cells, self._builder.prompt_column, responses)
        if self._builder.is_pair_record(cells):
            cells.pop("winner", None)
        first_count, second_count, tie_count = label.vote_counts
        # In a tie, `chosen` is the response with more votes, which can win when rows are merged.
        is_swapped = label.outcome == SECOND or (label.outcome == TIE and second_count > first_count)
        chosen, rejected = responses[::-1] if is_swapped else responses
        fields: dict[str, Any] = {"status": {TIE: "tie", None: "unlabelled"}.get(label.outcome)}
        if vote_count := sum(label.vote_counts):
            counts = (second_count, first_count, tie_count) if is_swapped else label.vote_counts
            fields["vote_counts"] = counts
            fields["soft_label"] = round((counts[0] + tie_count / 2) / vote_count, 6)
        if label.scores:
            cells["score_chosen"], cells["score_rejected"] = (
                label.scores[::-1] if is_swapped else label.scores
            )
        return [self._builder.build_pair(cells, chosen, rejected, **fields)]


def _take_responses(cells: Cells, first_column: str, second_column: str) -> list[Any]:
    responses = [cells.pop(first_column, None), cells.pop(second_column, None)]
    if is_missing(responses[0]) or is_missing(responses[1]):
        raise RowError("empty_response", "a response is missing. Fill it in or remove the row")
    return responses


def _build_arena_conversations(cells: Cells, prompt_column: str, responses: list[Any]) -> list[Any]:
    """Build two complete conversations from Chatbot Arena's cells, which are lists with one item per turn."""
    questions, *answer_lists = map(decode_literal, (cells.get(prompt_column), *responses))
    if not isinstance(questions, list) and not str(questions).startswith('["'):
        return responses
    if not all(
        isinstance(turns, list) and len(turns) == len(questions) for turns in (questions, *answer_lists)
    ):
        raise RowError(
            "bad_message", "the prompt and the responses are not JSON lists of equal length. Correct them"
        )
    del cells[prompt_column]
    return [
        [
            {"role": role, "content": text}
            for turn in zip(questions, answers, strict=True)
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
        for answers in answer_lists
    ]

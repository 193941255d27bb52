"""Finds the label question in an annotation tool's export, and the fields that it compares."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any

from prefsmith.core.pair import normalize_name
from prefsmith.data.cells import RowError
from prefsmith.data.dropped import format_name_list
from prefsmith.data.readers.table import Table, split_into_batches
from prefsmith.data.schemas.columns import RESPONSE_STEMS, Columns
from prefsmith.data.schemas.exports import ANNOTATION_TOOLS, EXCLUDED_QUESTION, AnnotationTool, Export
from prefsmith.data.schemas.labels import is_tie_label
from prefsmith.data.schemas.paths import evaluate_expression
from prefsmith.data.selection import is_export_row

_MAX_ANSWERED_ROW_COUNT = 500
# Only the name of a question shows that its answer is the better response. An earlier pattern has precedence.
_QUESTION_PATTERNS = (r"(?i)(?!.*rank).*(prefer|best|better|winner|chosen).*", r"(?i)choices?|comparison")
_PAIRWISE_LABELS = {"left", "right"}


@dataclass(frozen=True)
class Annotations:
    """The first rows of an export that have a submitted answer."""

    tool: AnnotationTool
    table: Table
    fields: dict[str, Any]  # Those of the first row.
    answers: dict[str, list[Any]]  # Those of all rows, by question.
    container: str | None  # The key of the object that holds the fields, in a nested layout.

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.fields, {})

    @cached_property
    def reviewed_fields(self) -> list[str]:
        """The fields `chosen` and `rejected` if there are both, and otherwise an empty list."""
        names = [name for role in ("chosen", "rejected") if (name := self.columns.find_by_role(role))]
        return names if len(names) == 2 else []

    def list_labels(self, question: str) -> list[str]:
        """Return the sorted distinct answers to `question`, without ties."""
        return sorted({str(answer) for answer in self.answers[question] if not is_tie_label(answer)})

    def list_label_questions(self) -> list[str]:
        """Return the questions that ask for the better response."""
        names = [name for name in self.answers if not re.fullmatch(EXCLUDED_QUESTION, name)]
        groups = [[name for name in names if re.fullmatch(pattern, name)] for pattern in _QUESTION_PATTERNS]
        pairwise_names = [name for name in names if self._is_pairwise(name)]
        return next(filter(None, [pairwise_names, *groups]), [])

    def build_export(self, user_columns: Mapping[str, str]) -> Export | None:
        """Return the export for the question that `votes` names, or else for the only label question."""
        if user_columns.get("votes") in self.answers:
            question = votes_column = user_columns["votes"]
        elif len(questions := self.list_label_questions()) == 1:
            question, votes_column = questions[0], "votes"
        else:
            return None
        roles = {"votes": votes_column}
        roles |= zip(("response_a", "response_b"), self._find_response_fields(question), strict=False)
        if not self.columns.find_by_role("prompt") and (text_field := self.columns.find_by_name("text")):
            roles["prompt"] = text_field
        assumes_order = self._is_pairwise(question) and "response_a" not in {*roles, *user_columns}
        return _create_export(self.tool, question, tuple(roles.items()), assumes_order)

    def describe_ambiguity(self) -> str:
        """Return the cause of the error if no export gives labelled pairs."""
        questions = self.list_label_questions()
        if len(questions) != 1:
            cause = "It is ambiguous which question asks for the better response"
            advice = "Name it with --columns votes=QUESTION"
        elif self._is_pairwise(questions[0]):
            cause = "The export does not record which fields were on the left and on the right"
            advice = "Take them from the labelling config: --columns response_a=LEFT,response_b=RIGHT"
        else:
            cause = f"The answers to {questions[0]!r} do not name two response fields beside a prompt"
            advice = "Give --columns response_a=NAME,response_b=NAME and their answers as --winner-values"
        location = f" inside {self.container!r}" if self.container else ""
        names = [name for name in self.fields if name != "task_id"]
        return (
            f"{self.table.name} ({self.tool.name}) has the fields {format_name_list(names)}"
            f"{location} and answers to {format_name_list(self.answers)}. {cause}. {advice}."
        )

    def _is_pairwise(self, question: str) -> bool:
        return self.tool.has_pairwise_questions and not _PAIRWISE_LABELS.isdisjoint(
            self.list_labels(question)
        )

    def _find_response_fields(self, question: str) -> list[str]:
        """Return the two fields that the answers name, unless the standard schemas find numbered ones."""
        labels = set(map(normalize_name, self.list_labels(question)))
        if self.reviewed_fields:
            # With "accepted" and "rejected", or "a" and "b", the answers do not name these fields.
            return self.reviewed_fields if labels <= set(map(normalize_name, self.reviewed_fields)) else []
        if self.columns.find_numbered(*RESPONSE_STEMS):
            return []
        for stem in ("", *RESPONSE_STEMS):
            names = [self.columns.find_by_name(stem + side, side + stem) for side in ("left", "right")]
            if all(names):
                return list(filter(None, names))
        named_fields = [name for name in self.fields if normalize_name(name) in labels]
        return named_fields if len(named_fields) == len(labels) == 2 else []


def load_annotations(table: Table, sample: list[dict[str, Any]]) -> Annotations | None:
    """Return None unless `table`, which starts with `sample`, is an annotation tool's export with answers."""
    for tool in ANNOTATION_TOOLS:
        # The test of the key saves most inputs from importing JMESPath.
        if not any(tool.key in row and is_export_row(row, tool.condition) for row in sample):
            continue
        numbered_rows = (item for item in table.iter_rows() if _get_answers(item[1], tool))
        if not (rows := list(islice(numbered_rows, _MAX_ANSWERED_ROW_COUNT))):
            continue
        answers: dict[str, list[Any]] = defaultdict(list)
        for _, row in rows:
            for question, values in _get_answers(row, tool).items():
                answers[question] += values
        with suppress(RowError):
            if isinstance(fields := evaluate_expression(tool.fields, rows[0][1]), dict):
                answered_table = replace(
                    table, iter_batches=partial(split_into_batches, rows), iter_document_batches=None
                )
                container = tool.container if isinstance(rows[0][1].get(tool.container), dict) else None
                return Annotations(tool, answered_table, fields, dict(answers), container)
    return None


def _get_answers(row: Any, tool: AnnotationTool) -> dict[str, list[Any]]:
    with suppress(RowError):
        return {name: values for name, values in evaluate_expression(tool.answers, row).items() if values}
    return {}


@cache  # `Reader` logs the assumption once per `Export` object.
def _create_export(
    tool: AnnotationTool, question: str, roles: tuple[tuple[str, str], ...], assumes_order: bool
) -> Export:
    columns = dict(roles)
    rows = f"merge({tool.fields}, {{{json.dumps(columns['votes'])}: {tool.answers}.{json.dumps(question)}}})"
    assumption = "'left' is the first response" if assumes_order else ""
    return Export(tool.name, tool.condition, rows, columns, assumption)

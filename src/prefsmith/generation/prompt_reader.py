"""Converts input rows to prompts, with the column names and message formats of the pair readers."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.core.pair import Message, hash_messages, join_message_texts, normalize_name
from prefsmith.core.settings.generation import GenerateSettings
from prefsmith.data.cells import MAX_DEPTH, RowError, is_missing, is_too_deep
from prefsmith.data.dropped import Dropped
from prefsmith.data.messages import parse_transcript
from prefsmith.data.readers.discovery import Inputs, get_local_paths
from prefsmith.data.readers.table import BrokenRow
from prefsmith.data.schemas.columns import RESPONSE_STEMS, Columns, create_column_predicate
from prefsmith.data.schemas.pair_builder import PairBuilder
from prefsmith.generation.answer_options import add_options
from prefsmith.generation.prompt_inputs import open_prompt_tables

_REFERENCE_RESPONSE_COLUMN = "reference_response"
# The prompt column of a row that has none of the usual ones. `chosen` can be a whole conversation.
_FALLBACK_COLUMNS = ("conversation", "prompts", "questions", "inputs", "text", "chosen")
# `PairBuilder` would interpret these columns, which are only copied here.
_PAIR_FIELD_NAMES = {"id", "source", "licence", "license", "listid", "weight", "margin", "softlabel"}
_RESERVED_NAMES = {"prompt", "responses", "completion", "responsea", "responseb", "responsebase"}
# Columns with these roles rate earlier responses, unless they are the reference.
_LABEL_ROLES = ("winner", "votes", "strength", "score", "rank", "feedback", "soft_label", "margin", "list_id")
_RENAMED_COLUMN_PREFIX = "original_"
_MAX_CACHED_ROW_COUNT = 16_384  # A longer input is parsed again in each pass.


@dataclass(frozen=True)
class Prompt:
    """A conversation that a policy can continue, from row `row_number` of `file`."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    other_columns: dict[str, Any]  # For the output, under names that readers do not take for responses.
    row: dict[str, Any]  # All of the input's columns.
    file: str
    row_number: int
    id: str  # A hash of `messages` and `tools`.

    @cached_property
    def text(self) -> str:
        return join_message_texts(self.messages)

    def to_body_fields(self) -> dict[str, Any]:
        return {"messages": self.messages} | ({"tools": self.tools} if self.tools else {})

    def to_dropped(self, reason: str, detail: str) -> Dropped:
        return Dropped(self.file, self.row_number, reason, detail, raw=self.row)


@dataclass(frozen=True)
class _RowLayout:
    """How to read the rows that have one set of columns."""

    columns: Columns
    builder: PairBuilder
    misleading_names: set[str]  # Readers would take these output columns for responses or their labels.


class PromptReader:
    """Streams the distinct prompts of `inputs`."""

    def __init__(self, inputs: Inputs, settings: GenerateSettings) -> None:
        self._settings = settings
        header_names = settings.columns | {name: name for name in _FALLBACK_COLUMNS}
        self._tables = open_prompt_tables(inputs, create_column_predicate(header_names))
        self.paths = get_local_paths(self._tables)
        self._get_layout = lru_cache(1000)(self._create_layout)
        self._mapped_roles: set[str] = set()
        self._cached_items: list[Prompt | Dropped] = []

    def iter_prompts(self, on_dropped: Callable[[Dropped], object]) -> Iterator[Prompt]:
        """Yield the prompts in input order. Memory grows by one integer for each prompt.

        Raises:
            PrefsmithError: After the last prompt, if no row had a column that `--columns` names.
        """
        for item in self._cached_items or self._iter_items():
            if isinstance(item, Dropped):
                on_dropped(item)
            else:
                yield item

    def _iter_items(self) -> Iterator[Prompt | Dropped]:
        seen_ids: set[int] = set()
        items: list[Prompt | Dropped] = []
        for table in self._tables:
            for row_number, row in table.iter_rows():
                item = self._read_row(row, table.name, row_number)
                if isinstance(item, Prompt):
                    if (prompt_id := int(item.id, 16)) in seen_ids:
                        item = item.to_dropped("duplicate", "an earlier row has the same prompt")
                    seen_ids.add(prompt_id)
                if len(items) <= _MAX_CACHED_ROW_COUNT:
                    items.append(item)
                yield item
        if seen_ids and (missing_roles := self._settings.columns.keys() - self._mapped_roles):
            role = min(missing_roles)
            raise PrefsmithError(
                f"--columns {role}={self._settings.columns[role]}: no row has that column, or it is the "
                "--reference. Correct the name."
            )
        if len(items) <= _MAX_CACHED_ROW_COUNT:
            self._cached_items = items

    def _read_row(self, row: Any, file: str, row_number: int) -> Prompt | Dropped:
        if isinstance(row, BrokenRow):
            return Dropped(file, row_number, row.reason, row.error, raw=row.text)
        try:
            return self._parse_row(row, file, row_number)
        except RowError as error:
            return Dropped(file, row_number, error.reason, str(error), raw=None if is_too_deep(row) else row)

    def _parse_row(self, row: Any, file: str, row_number: int) -> Prompt:
        row = row if isinstance(row, dict) else {"prompt": row}
        if is_too_deep(row):
            raise RowError("broken_row", f"the row is nested over {MAX_DEPTH} levels deep. Flatten it")
        layout = self._get_layout(tuple(row))
        column = layout.builder.prompt_column
        if not column:
            raise RowError(
                "unknown_columns",
                f"the columns are {layout.columns}. Name the one with the prompt: --columns prompt=NAME",
            )
        cells = layout.columns.extract_cells(row)
        if normalize_name(column) == "chosen" and isinstance(cells[column], str):
            # Unless it is a transcript, it is only a response.
            cells[column] = parse_transcript(cells[column]) or None
        pair = layout.builder.build_pair(cells, "a", "b", id="unused")
        messages, reference_response = _split_reference_response(pair.prompt)
        messages = add_options(messages, {name: row[name] for name in layout.columns.names})
        if self._settings.system and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self._settings.system}, *messages]

        if reference_response and is_missing(row.get(_REFERENCE_RESPONSE_COLUMN)):
            row = row | {_REFERENCE_RESPONSE_COLUMN: reference_response}
            cells[_REFERENCE_RESPONSE_COLUMN] = reference_response
        other_columns = {}
        for name, value in cells.items():
            is_earlier_turns = normalize_name(name) in ("history", "context") and isinstance(value, list)
            if name in layout.misleading_names or is_earlier_turns:
                new_name = _RENAMED_COLUMN_PREFIX + name
                while new_name in cells:
                    new_name = _RENAMED_COLUMN_PREFIX + new_name
                other_columns[new_name] = value
            elif name in row:
                other_columns[name] = value
        prompt_id = hash_messages(messages) + (
            hash_texts([to_canonical_json(pair.tools)]) if pair.tools else ""
        )
        return Prompt(messages, pair.tools, other_columns, row, file, row_number, prompt_id)

    def _create_layout(self, names: tuple[str, ...]) -> _RowLayout:
        mapping = self._settings.columns
        all_columns = Columns(names, {})
        excluded_names = {name for name in names if normalize_name(name) in _PAIR_FIELD_NAMES}
        excluded_names -= set(map(all_columns.find_by_name, mapping.values()))
        # A column such as `context` is part of the prompt, unless it holds the reference.
        reference_column = None
        if reference := self._settings.reference:
            outer_column = all_columns.find_by_name(re.split(r"[.\[]", reference)[0])
            is_inside_prompt = outer_column == Columns(names, mapping).find_by_role("prompt")
            reference_column = all_columns.find_by_name(reference) or (
                None if is_inside_prompt else outer_column
            )
        included_names = [name for name in names if name not in excluded_names and name != reference_column]
        columns = Columns(included_names, mapping)
        self._mapped_roles |= columns.mapped_columns.keys()
        if "prompt" in mapping and "prompt" not in columns.mapped_columns:
            raise RowError("unknown_columns", f"the columns are {columns}. Correct --columns prompt=NAME")
        if not columns.find_by_role("prompt") and (fallback := columns.find_by_name(*_FALLBACK_COLUMNS)):
            columns = Columns(included_names, mapping | {"prompt": fallback})
        misleading_names = {
            *(
                name
                for role in _LABEL_ROLES
                for name in all_columns.find_all_by_role(role)
                if name != reference_column
            ),
            *(name for name in names if normalize_name(name) in _RESERVED_NAMES),
            *(
                name
                for role in ("chosen", "rejected", "scores", "ranks")
                for name in all_columns.find_all_by_role(role)
            ),
            *(
                name
                for stem in (*RESPONSE_STEMS, "score", "rating", "reward")
                for name in all_columns.find_numbered(stem).values()
            ),
        }
        return _RowLayout(columns, PairBuilder(columns, "", None, {}), misleading_names)


def _split_reference_response(messages: list[Message]) -> tuple[list[Message], str]:
    """Return `messages` without their trailing assistant turns, and the text of those turns."""
    if not all(isinstance(message["content"], str) for message in messages):
        raise RowError("not_text", "the prompt has an image or other media, which a reward model cannot read")
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    if not any(message["role"] == "user" and message["content"].strip() for message in messages[:end]):
        raise RowError("empty_prompt", "the prompt has no user message with text. Add one")
    return messages[:end], join_message_texts(messages[end:])

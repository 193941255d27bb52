"""Builds a `Pair` from the columns that all schemas share: the prompt, tools, media and metadata."""

import math
import re
from typing import Any

from prefsmith.core.pair import Message, Pair
from prefsmith.data.cells import RowError, decode_literal, is_missing, to_number, to_text
from prefsmith.data.media import attach_media, detect_media_type, find_media_columns, take_media
from prefsmith.data.messages import decode_messages, to_history
from prefsmith.data.schemas.columns import Columns
from prefsmith.data.schemas.conversations import can_be_json, decode_sides, split_sides

Cells = dict[str, Any]

_PAIR_ID = re.compile(r"[0-9a-f]{32}")
_QUESTION_COLUMNS = ("instruction", "question", "query", "problem")
_VALID_RANGES = {"weight": (0, math.inf), "margin": (-math.inf, math.inf), "soft_label": (0, 1)}


class PairBuilder:
    """Builds pairs from rows that have `columns`.

    Its methods remove the cells that they use, and the remaining cells become `meta`. A cell also remains
    if its column has a known name but its value has another type, such as "hammer" in `tools`.

    Args:
        source: The source of rows that have no source column.
        licence: The licence of rows that have no licence column.
        licences: The fallback licence by source name. The key "*" matches any source.
    """

    def __init__(self, columns: Columns, source: str, licence: str | None, licences: dict[str, str]) -> None:
        self._default_fields = {"source": source, "licence": licence}
        self._licences = licences
        self._fallback_licence = licences.get(source) or licences.get("*")
        self.prompt_column = columns.find_by_role("prompt")
        self._system_column = columns.find_by_role("system")
        self._tools_column = columns.find_by_role("tools")
        self._category_column = columns.mapped_columns.get("category")
        self._has_record_columns = "id" in columns.names and "meta" in columns.names

        def find_columns(*roles: str) -> dict[str, str]:
            """Return the column of each of `roles` that has one, except the prompt column."""
            return {
                role: name
                for role in roles
                if (name := columns.find_by_role(role)) and name != self.prompt_column
            }

        self._text_columns = find_columns("source", "licence", "list_id")
        self._number_columns = find_columns(*_VALID_RANGES)

        # A mapped prompt column is the complete prompt, unless the user mapped its other parts too.
        is_prompt_mapped = "prompt" in columns.mapped_columns
        part_columns = {
            role: name
            for role, name in find_columns("context", "input").items()
            if not is_prompt_mapped or role in columns.mapped_columns
        }
        question_columns = [] if is_prompt_mapped else list(map(columns.find_by_name, _QUESTION_COLUMNS))
        self._prefix_columns = [
            name for name in (part_columns.get("context"), *find_columns("history").values()) if name
        ]
        self._suffix_columns = [
            name
            for name in (*question_columns, part_columns.get("input"))
            if name and name != self.prompt_column
        ]
        self._part_columns = self._prefix_columns + self._suffix_columns
        messages_column = columns.find_by_name("messages")
        has_dialogue_column = messages_column != self.prompt_column and not is_prompt_mapped
        self._dialogue_column = messages_column if has_dialogue_column else None

        unmapped_columns = [name for name in columns.names if name not in columns.mapped_columns.values()]
        self._media_columns = find_media_columns(unmapped_columns)
        if "images" in columns.mapped_columns:
            self._media_columns[columns.mapped_columns["images"]] = "image"

        # Every column that contributes to the prompt whatever its value.
        self.context_columns = [
            name for name in (self.prompt_column, self._system_column, self._tools_column) if name
        ]
        self.context_columns += [*self._part_columns, *filter(self._media_columns.get, self._media_columns)]

    def list_context_values(self, cells: Cells) -> list[Any]:
        """Return the cells that contribute to the prompt."""
        file_names = (cells.get(name) for name, media_type in self._media_columns.items() if not media_type)
        return [*map(cells.get, self.context_columns), *filter(detect_media_type, file_names)]

    def is_pair_record(self, cells: Cells) -> bool:
        """Whether the row is an output record of prefsmith."""
        return self._has_record_columns and _PAIR_ID.fullmatch(str(cells.get("id"))) is not None

    def build_pair(self, cells: Cells, chosen: Any, rejected: Any, **fields: Any) -> Pair:
        """Return the row's pair. `cells` is modified and becomes its `meta`. `fields` override the row's."""
        part_cells = {name: cells.get(name) for name in self._part_columns} if self._part_columns else {}
        prompt = self.build_prompt(cells)
        if can_be_json(chosen) or can_be_json(rejected):
            chosen, rejected, tools = decode_sides(prompt, chosen, rejected)
            if tools:
                cells[self._tools_column or "tools"] = tools
        (history, chosen, rejected), is_prompt_used = split_sides(
            prompt, chosen, rejected, allow_implicit_prompt=self.prompt_column is None
        )
        if fields.get("status") == "unpaired":
            rejected = []
        if is_prompt_used and self.prompt_column:
            cells.pop(self.prompt_column, None)
        else:
            cells |= part_cells
        if self._system_column:
            history = _insert_system_message(history, cells, self._system_column)
        if self._media_columns and history and (media := take_media(cells, self._media_columns)):
            history = attach_media(history, media)
        fields = self._default_fields | self._take_fields(cells) | fields
        if self._licences and not fields["licence"]:
            fields["licence"] = self._licences.get(fields["source"], self._fallback_licence)
        if self._category_column:
            cells["category"] = cells.get(self._category_column)
        if not self.is_pair_record(cells):
            return Pair(history, chosen, rejected, meta=cells, **fields)
        stored_id = cells.pop("id")
        pair = Pair(history, chosen, rejected, meta=_merge_stored_meta(cells), **fields)
        if pair.id != stored_id:
            pair.meta.setdefault("id", stored_id)
        return pair

    def build_feedback(self, cells: Cells, response: Any, **fields: Any) -> Pair:
        """Like `build_pair`, for the unpaired feedback on one `response`."""
        return self.build_pair(cells, response, response, status="unpaired", **fields)

    def build_prompt(self, cells: Cells) -> Any:
        """Return the prompt as a string or as messages, joined from all its columns. None if missing."""
        prompt = decode_messages(cells.get(self.prompt_column)) if self.prompt_column else None
        if is_missing(prompt):
            prompt = None
        elif isinstance(prompt, dict) and "messages" in prompt:
            # OpenAI's format stores the tools in the same object as the messages.
            cells |= {
                name: value for name, value in prompt.items() if name != "messages" and value is not None
            }
            prompt = prompt["messages"]
        if self._part_columns and not isinstance(prompt, list | dict):
            prompt = to_text(prompt)
            for name in self._suffix_columns:
                prompt = "\n".join(filter(None, (prompt, _take_prompt_part(cells, name, prompt))))
            for name in self._prefix_columns:
                prompt = "\n\n".join(filter(None, (_take_prompt_part(cells, name, prompt), prompt)))
            prompt = prompt or None
        for name in self._prefix_columns:
            if prompt is not None and (earlier_turns := _take_earlier_turns(cells, name)):
                turns = to_history(prompt)
                prompt = earlier_turns if earlier_turns[-len(turns) :] == turns else earlier_turns + turns
        dialogue = cells.get(self._dialogue_column) if self._dialogue_column else None
        if isinstance(dialogue, list) and isinstance(prompt, str):
            # The prompt may be only the last question of the dialogue.
            for turns in (dialogue, dialogue[:-1]):
                if len(turns) > 1 and isinstance(turns[-1], dict) and turns[-1].get("content") == prompt:
                    return turns
        return prompt

    def take_numbers(self, cells: Cells) -> dict[str, float | None]:
        """Remove and return the weight, the margin and the soft label. Raise `RowError` if one is invalid."""
        numbers = {}
        for role, name in self._number_columns.items():
            try:
                number = to_number(cells.pop(name, None), name)
            except RowError as error:
                raise RowError(error.reason, f"{error}, or rename the column if it is not a {role}") from None
            minimum, maximum = _VALID_RANGES[role]
            if number is not None and not minimum <= number <= maximum:
                raise RowError("bad_number", f"'{name}' cannot be {number}. Correct it or rename the column")
            numbers[role] = number
        return numbers

    def _take_fields(self, cells: Cells) -> dict[str, Any]:
        """Remove and return the cells that are optional fields of `Pair`."""
        fields: dict[str, Any] = {}
        for role, name in self._text_columns.items():
            value = cells.get(name)
            if isinstance(value, str):
                del cells[name]
                if value:
                    fields[role] = value
            elif is_missing(value):
                cells.pop(name, None)
        if self._number_columns:
            fields |= self.take_numbers(cells)
        if (tools_column := self._tools_column or "tools") in cells:
            tools = decode_literal(cells[tools_column])
            if is_missing(tools) or not tools:
                del cells[tools_column]
            elif isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
                del cells[tools_column]
                fields["tools"] = [_normalize_tool(tool) for tool in tools]
        return fields


def _insert_system_message(history: list[Message], cells: Cells, column: str) -> list[Message]:
    """Move the system prompt from `cells` to `history`, unless `history` already starts with one."""
    system_prompt = cells.get(column)
    if is_missing(system_prompt) or system_prompt == "":
        cells.pop(column, None)
    elif isinstance(system_prompt, str) and not (history and history[0]["role"] == "system"):
        return [{"role": "system", "content": cells.pop(column)}, *history]
    return history


def _take_prompt_part(cells: Cells, column: str, prompt: str) -> str:
    """Remove and return the text in `column`.

    Returns "" and keeps the cell if it holds turns, is a run of words from `prompt`, or contains `prompt`.
    """
    if isinstance(decode_literal(cells.get(column)), list | dict) and (
        column.lower() == "history" or not isinstance(cells[column], str)
    ):
        return ""
    text = to_text(cells.get(column))
    is_in_prompt = text.strip() and f" {' '.join(text.split())} " in f" {' '.join(prompt.split())} "
    if is_in_prompt or (prompt and prompt in text):
        return ""
    cells.pop(column, None)
    return text


def _take_earlier_turns(cells: Cells, column: str) -> list[Message]:
    """Remove and return the turns in `column`, which are messages or [user, assistant] lists."""
    turns = decode_literal(cells.get(column)) or []
    if not isinstance(turns, list) or not all(isinstance(turn, list | dict) for turn in turns):
        return []
    cells.pop(column, None)
    if all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        roles = ("user", "assistant")
        turns = [
            {"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)
        ]
    return to_history(turns)


def _normalize_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Wrap a bare function, as ShareGPT lists them, in the object that chat templates and OpenAI expect."""
    return {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool


def _merge_stored_meta(cells: Cells) -> Cells:
    """Merge an output record's `meta` with its other cells, so that a round trip does not nest `meta`."""
    meta = decode_literal(cells.pop("meta", None)) or {}
    if not isinstance(meta, dict) or any(meta[name] != cells[name] for name in meta.keys() & cells.keys()):
        return {"meta": meta, **cells}
    return meta | cells

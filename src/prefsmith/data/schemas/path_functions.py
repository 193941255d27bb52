"""Functions that the declarations in `exports.py` need in addition to those of JMESPath."""

import re
from itertools import zip_longest
from typing import Any

from jmespath.functions import Functions, signature

from prefsmith.data.cells import decode_literal
from prefsmith.data.schemas.columns import Columns

_ANY: dict[str, Any] = {"types": []}
_ARRAY, _OBJECT, _STRING = ({"types": [name]} for name in ("array", "object", "string"))
_LABEL_STUDIO_METADATA = re.compile(r"id|annotation_id|annotator|lead_time|\w+_at|source|category|licen[cs]e")
_MAX_CHOICE_LENGTH = 40


class PathFunctions(Functions):  # type: ignore[misc]
    """JMESPath registers each method `_func_NAME` as the function `NAME`."""

    @signature(_ANY, _ANY)
    def _func_get_value(self, mapping: Any, key: Any) -> Any:
        """Return `mapping[key]` for a computed `key`, or None."""
        return mapping.get(key) if isinstance(mapping, dict) and isinstance(key, str) else None

    @signature(_OBJECT, _STRING)
    def _func_select_keys(self, mapping: dict[str, Any], pattern: str) -> dict[str, Any]:
        """Return the entries of `mapping` in whose key the regular expression `pattern` occurs."""
        return {key: decode_literal(value) for key, value in mapping.items() if re.search(pattern, key)}

    @signature(_OBJECT, _STRING)
    def _func_omit_keys(self, mapping: dict[str, Any], pattern: str) -> dict[str, Any]:
        """Return the entries of `mapping` whose complete key does not match `pattern`."""
        return {key: value for key, value in mapping.items() if not re.fullmatch(pattern, key)}

    @signature(_OBJECT)
    def _func_list_entries(self, mapping: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"key": key, "value": value} for key, value in mapping.items()]

    @signature(_ARRAY, _ARRAY)
    def _func_zip_lists(self, first: list[Any], second: list[Any]) -> list[list[Any]]:
        return list(map(list, zip(first, second, strict=False)))

    @signature(_ARRAY)
    def _func_list_positions(self, items: list[Any]) -> list[int]:
        return list(range(1, len(items) + 1))

    @signature(_STRING, _STRING)
    def _func_remove_suffix(self, text: str, suffix: str) -> str:
        return text.removesuffix(suffix)

    @signature(_ARRAY, _OBJECT)
    def _func_add_defaults(self, items: list[Any], defaults: dict[str, Any]) -> list[Any]:
        """Add `defaults` to each of `items`. JMESPath has no other access to an outer scope."""
        return [defaults | item if isinstance(item, dict) else item for item in items]

    @signature(_OBJECT, _ANY)
    def _func_list_ancestors(self, messages: dict[str, Any], message_id: Any) -> list[Any]:
        """Return the path from the root of a message tree to the parent of `message_id`."""
        path: dict[str, Any] = {}
        while isinstance(message := messages.get(message_id), dict) and message_id not in path:
            path[message_id] = message
            message_id = message.get("parentId")
        return list(path.values())[:0:-1]

    @signature(_OBJECT, _ANY)
    def _func_list_siblings(self, messages: dict[str, Any], message_id: Any) -> list[Any]:
        """Return the other messages of a message tree that have the parent of `message_id`."""
        parent_ids = {key: item.get("parentId") for key, item in messages.items() if isinstance(item, dict)}
        parent_id = parent_ids.pop(message_id, None)
        return [messages[key] for key, other_id in parent_ids.items() if parent_id and other_id == parent_id]

    @signature(_ARRAY)
    def _func_get_task_answers(self, annotations: list[Any]) -> dict[str, list[Any]]:
        """Return the values by question, from a Label Studio task's annotations that are not cancelled."""
        answers: dict[str, list[Any]] = {}
        for annotation in _filter_objects(annotations):
            values: dict[str, list[Any]] = {}
            for result in (
                [] if annotation.get("was_cancelled") else _filter_objects(annotation.get("result"))
            ):
                name = str(result.get("from_name") or result.get("type"))
                values.setdefault(name, []).append(_unwrap_result(result.get("value")))
            for name, items in values.items():
                # Several results of one annotation stay in a list, so that they are not counted as votes.
                answers.setdefault(name, []).append(items[0] if len(items) == 1 else items)
        return answers

    @signature(_OBJECT)
    def _func_get_flat_task_answers(self, row: dict[str, Any]) -> dict[str, list[Any]]:
        """Like `get_task_answers`, for a row that has one annotation's results as columns."""
        answers = {
            name: [item["selected"] for item in items]
            for name, cell in row.items()
            if (items := _filter_objects(decode_literal(cell))) and all("selected" in item for item in items)
        }
        columns = Columns(row, {})
        fields = [columns.find_by_role(role) for role in ("prompt", "chosen", "rejected")]
        if answers or not all(fields[1:]) or "lead_time" not in row:
            return answers
        # The result of a Choices tag cannot be told from a short imported field.
        return {
            name: [cell]
            for name, cell in row.items()
            if isinstance(cell, str) and 0 < len(cell) <= _MAX_CHOICE_LENGTH
            if name not in fields and not _LABEL_STUDIO_METADATA.fullmatch(name)
        }

    @signature(_OBJECT)
    def _func_get_argilla_answers(self, record: dict[str, Any]) -> dict[str, list[Any]]:
        """Return the submitted values by question, from an Argilla record in any of its three layouts."""
        cells = record["responses"] if isinstance(record.get("responses"), dict) else record
        answers = {}
        for name, cell in cells.items():
            if not isinstance(items := decode_literal(cell), list):
                continue
            if name.endswith(".responses"):  # Flat: the values and their statuses are parallel columns.
                statuses = decode_literal(cells.get(f"{name}.status")) or ()
                responses = list(zip_longest(items, statuses))
            elif all(isinstance(item, dict) and "user_id" in item for item in items):
                responses = [(item.get("value"), item.get("status")) for item in items]
            else:
                continue
            answers[name.removesuffix(".responses")] = [
                value for value, status in responses if value is not None and status in (None, "submitted")
            ]
        return answers

    @signature(_OBJECT, _ANY)
    def _func_list_ranked_fields(self, fields: dict[str, Any], ranking: Any) -> list[dict[str, Any]]:
        """Return a {"response", "rank"} for each field that an Argilla `ranking` names."""
        if isinstance(ranking, dict):  # `datasets` stores a list of objects as an object of lists.
            ranks = dict(zip(ranking.get("value") or (), ranking.get("rank") or (), strict=True))
        elif all(isinstance(item, dict) for item in ranking):
            ranks = {item.get("value"): item.get("rank") for item in ranking}
        else:
            ranks = {name: rank for rank, name in enumerate(ranking, 1)}
        return [{"response": fields[name], "rank": rank} for name, rank in ranks.items() if name in fields]


def _filter_objects(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _unwrap_result(value: Any) -> Any:
    """Return the side or the single choice of a Label Studio result's `value`, and otherwise `value`."""
    match value:
        case {"selected": answer} | {"choices": [answer]}:
            return answer
    return value

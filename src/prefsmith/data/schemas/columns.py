"""Maps column names to roles such as `prompt`, `chosen` and `winner`."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import normalize_name
from prefsmith.data.dropped import format_name_list
from prefsmith.data.schemas.paths import (
    Projection,
    compile_expression,
    evaluate_expression,
    get_nested_value,
    is_expression,
)

# The normalized column names of each role, separated by spaces, in order of precedence.
_ALIASES_BY_ROLE = {
    "prompt": "prompt conversations conversationinput instruction question query problem "
    "context messages history input",
    "chosen": "chosen chosenmessages chosenresponse responsechosen preferredoutput preferred",
    "rejected": "rejected rejectedmessages rejectedresponse responserejected nonpreferredoutput "
    "dispreferred reject",
    "winner": "winner label labels preference preferred chosen choice better verdict vote "
    "betterresponseid saferresponseid",
    "votes": "votes",
    "strength": "preferencestrength overallpreference",
    "responses": "responses completions answers outputs generations candidates",
    "scores": "scores ratings rewards rewardsarmorm",
    "ranks": "ranks",
    "response": "response completion output answer",
    "score": "score rating reward helpfulness",
    "rank": "rank",
    "feedback": "label thumbsup thumbup thumbs thumb userrating stars starrating likert liked like upvotes "
    "ishelpful helpful passed pass iscorrect correct isgood success ktotag desirable vote reaction "
    "userfeedback feedback result outcome verdict grade",
    "harmful": "promptharmlabel",
    "refusal": "responserefusallabel",
    "system": "system systemprompt",
    "licence": "licence license",
    "soft_label": "softlabel",
    "list_id": "listid",
    **{
        role: role
        for role in ("history", "input", "context", "source", "tools", "weight", "margin", "status")
    },
}
COLUMN_NAMES_BY_ROLE = {role: aliases.split() for role, aliases in _ALIASES_BY_ROLE.items()}
RESPONSE_STEMS = (
    "response",
    "output",
    "answer",
    "completion",
    "conversation",
    "candidate",
    "humanref",
    "text",
)
_NUMBERED_NAME = re.compile(r"(?P<stem>\D+?)(?P<suffix>[a-h]|\d{1,3})")


class Columns:
    """Finds columns by name or by role, ignoring case and punctuation.

    Args:
        names: The column names as the rows spell them.
        mapping: The column name or path that the user gave for each role. Entries whose column is
            not in `names` are ignored, and the others are in the attribute `mapped`.
    """

    def __init__(self, names: Iterable[str], mapping: Mapping[str, str]) -> None:
        self.names = list(names)
        self._by_normalized_name: dict[str, str] = {}
        for name in self.names:
            if normalize_name(name) not in self._by_normalized_name or name == name.strip().lower():
                self._by_normalized_name[normalize_name(name)] = name
        self.mapped_columns: dict[str, str] = {}
        self._nested_paths: dict[str, list[str]] = {}
        self._expressions: dict[str, str] = {}
        for role, path in mapping.items():
            outer_name, *inner_keys = path.split(".")
            if path in self.names:
                self.mapped_columns[role] = path
            elif is_expression(path) and self._has_operand(path):
                self.mapped_columns[role] = self._expressions[role] = path
            elif column := self.find_by_name(path):
                self.mapped_columns[role] = column
            elif inner_keys and not is_expression(path) and (outer_column := self.find_by_name(outer_name)):
                self.mapped_columns[role] = path
                self._nested_paths[path] = [outer_column, *inner_keys]

    def find_by_name(self, *names: str) -> str | None:
        """Return the first of `names` that is a column, as the rows spell it."""
        columns = (self._by_normalized_name.get(normalize_name(name)) for name in names)
        return next(filter(None, columns), None)

    def find_all_by_role(self, role: str) -> list[str]:
        """Return the column mapped to `role`, or else every unmapped column that has one of its names."""
        if role in self.mapped_columns:
            return [self.mapped_columns[role]]
        columns = filter(None, map(self._by_normalized_name.get, COLUMN_NAMES_BY_ROLE.get(role, ())))
        return [column for column in columns if column not in self.mapped_columns.values()]

    def find_by_role(self, role: str) -> str | None:
        return next(iter(self.find_all_by_role(role)), None)

    def find_numbered(self, *stems: str) -> dict[str, str]:
        """Return columns such as `response_a` and `response_b`, keyed and sorted by suffix.

        Uses the first of `stems` that has two or more columns. The result is empty if none has.
        """
        columns_by_stem: dict[str, dict[str, str]] = defaultdict(dict)
        for normalized_name, name in self._by_normalized_name.items():
            if match := _NUMBERED_NAME.fullmatch(normalized_name):
                columns_by_stem[match["stem"]][match["suffix"]] = name
        columns = next((columns_by_stem[stem] for stem in stems if len(columns_by_stem[stem]) >= 2), {})
        suffixes = sorted(columns, key=lambda suffix: (len(suffix), suffix))
        return {suffix: columns[suffix] for suffix in suffixes}

    def list_siblings(self, name: str) -> list[str]:
        """Return the numbered columns with the stem of `name`, itself included, if there are two or more."""
        match = _NUMBERED_NAME.fullmatch(normalize_name(name))
        return list(self.find_numbered(match["stem"]).values()) if match else []

    def extract_cells(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of `row` with a top-level entry for each mapped path.

        Raises:
            RowError: An expression fails on `row`.
        """
        cells = row.copy()
        for name, path in self._nested_paths.items():
            cells[name] = get_nested_value(row, path)
        for role, expression in self._expressions.items():
            value = evaluate_expression(expression, row)
            cells[expression] = Projection(value) if role == "winner" and isinstance(value, list) else value
        return cells

    def _has_operand(self, expression: str) -> bool:
        """Whether `expression` is valid JMESPath that reads one of the columns, or the row as a whole."""
        try:
            keys = compile_expression(expression)[1]
        except PrefsmithError:  # It may be the name of a column in another input.
            return False
        return not keys or not keys.keys().isdisjoint(self.names)

    def __str__(self) -> str:
        return format_name_list(self.names)


def create_column_predicate(mapping: Mapping[str, str]) -> Callable[[str], bool]:
    """Return a picklable test of whether a string is a built-in column name or a value of `mapping`."""
    known_names = {name for names in COLUMN_NAMES_BY_ROLE.values() for name in names}
    known_names.update(map(normalize_name, mapping.values()))
    return partial(_is_known_column, known_names)


def _is_known_column(known_names: set[str], text: str) -> bool:
    name = normalize_name(text[:200])
    if name in known_names:
        return True
    match = _NUMBERED_NAME.fullmatch(name)
    return match is not None and match["stem"] in RESPONSE_STEMS

"""Finds flags with which an unrecognised table can be read, by trying guesses on its first rows."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, islice, permutations, product, zip_longest
from statistics import fmean
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.data import ReadSettings
from prefsmith.data.annotations import Annotations, load_annotations
from prefsmith.data.cells import decode_literal, is_missing
from prefsmith.data.display import format_pair
from prefsmith.data.dropped import Dropped
from prefsmith.data.messages import get_role
from prefsmith.data.planning import build_read_plan, load_sample
from prefsmith.data.readers.table import Table, split_into_batches
from prefsmith.data.row import Row
from prefsmith.data.schemas.columns import Columns, create_column_predicate
from prefsmith.data.selection import select_rows

ColumnMapping = dict[str, str]
Guess = tuple[ColumnMapping, list[str] | None]  # With the winner values.
# The values in the sample at each dotted path.
ValuesByPath = dict[str, list[Any]]

_TRIAL_ROW_COUNT = 30
_MAX_TRIAL_COUNT = 60
_MAX_PATH_COUNT = 100
_MAX_PATH_DEPTH = 4
_MAX_LABEL_LENGTH = 20
_MIN_READABLE_FRACTION = 0.8

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_PROMPT_NAME = re.compile(
    r"(?i)prompt|question|query|instruct|problem|ask|input|context|post|article|src|dialog|conv"
)
_LABEL_NAME = re.compile(
    r"(?i)win|label|prefer|pref\b|choice|chosen|best|better|select|vote|verdict|pick|judg|gold"
)
_QUESTION_NAME = re.compile(rf"{_LABEL_NAME.pattern}|compar|overall|help")
_SCORE_NAME = re.compile(r"(?i)score|rating|reward|quality|grade|sort|rank|thumb(?!s?.?down)|feedback|stars")
_METADATA_NAME = re.compile(
    r"(?i)(^|[\W_])(id|uid|model|generator|policy|name|url|time|date)s?([\W_]?[ab\d])?$"
)
# Each matches the one word in which the names of two columns differ, as FIRST/SECOND.
_WINNER_AND_LOSER = re.compile(
    r"(chosen|accept|accepted|selected|preferred)/(reject|rejected|dispreferred|unpreferred)"
    r"|good/bad|better/worse|best/worst|win/los[es]|winner/loser|winning/losing|w/l|j/k"
    r"|pos/neg|positive/negative|(correct|right)/(incorrect|wrong)|safe/unsafe"
)
_FIRST_AND_SECOND = re.compile(r"a/b|0/1|1/2|x/y|left/right|first/second|one/two")
_APPROVAL = re.compile(r"(?i)yes|true|correct|accept(ed)?|approved?|agree|keep|good|ok|valid")


def suggest_flags(table: Table, settings: ReadSettings) -> str:
    """Return lines that give flags for `table` and the first pair that they read, or "" if none is found."""
    if "rows" not in settings.columns and (annotations := load_annotations(table, load_sample(table))):
        return _try_guesses(annotations.table, _iter_annotation_guesses(annotations), settings) or ""
    documents = load_sample(table.to_document_table(), 2)
    row_paths = list(_iter_row_paths(documents[0])) if len(documents) == 1 else []
    for rows_path in [settings.columns["rows"]] if "rows" in settings.columns else [*row_paths, None]:
        selected_table = select_rows(table.to_document_table(), rows_path) if rows_path else table
        rows = list(islice(selected_table.iter_rows(), _TRIAL_ROW_COUNT))
        sample_table = replace(
            table, iter_batches=partial(split_into_batches, rows), iter_document_batches=None
        )
        values_by_path = _collect_values([row for _, row in rows if isinstance(row, dict)])
        guesses = _iter_guesses(values_by_path, settings)
        if (suggestion := _try_guesses(sample_table, guesses, settings, rows_path)) is not None:
            return suggestion
    return ""


def describe_missing_header(table: Table, first_error: Dropped) -> str | None:
    """Return an error message if `table` is a spreadsheet whose column names look like a row of data."""
    if first_error.reason != "unknown_columns" or not re.search(r"(?i)\.(csv|tsv|xlsx)\b", table.name):
        return None
    names = list(first_error.raw)
    sentence_count = sum(len(name.split()) >= 3 and name.rstrip()[-1] in ".!" for name in names)
    is_data = sentence_count >= 2 or sum(len(name) > 100 for name in names) >= 2
    if not is_data or any(map(create_column_predicate({}), names)):
        return None
    return (
        f"{table.name} seems to have no header, since its first row holds sentences. Add a row with a name "
        "for each column, such as prompt, response_a, response_b and winner."
    )


def _try_guesses(
    table: Table, guesses: Iterator[Guess], settings: ReadSettings, rows_path: str | None = None
) -> str | None:
    """Return the suggestion for the first of `guesses` that reads `table`, or None if none does."""
    for columns, winner_values in islice(guesses, _MAX_TRIAL_COUNT):
        trial_settings = settings.model_copy(update={"columns": columns, "winner_values": winner_values})
        if row := _find_first_pair(table, trial_settings):
            columns = ({"rows": rows_path} if rows_path else {}) | columns
            if (columns, winner_values) == (settings.columns, settings.winner_values):
                return ""  # The cause of the error is after the first rows.
            return _format_suggestion(columns, winner_values, row)
    return None


def _format_suggestion(columns: ColumnMapping, winner_values: list[str] | None, row: Row) -> str:
    flags = ["--columns", ",".join(map("=".join, columns.items()))] if columns else []
    flags += ["--winner-values", ",".join(winner_values)] if winner_values else []
    outcome = "this pair. Check the prompt, and which response is chosen"
    if row.pair.status:
        outcome = "this feedback. Check the prompt, and the rating from 0 (worst) to 1 (best)"
    return "\n".join(
        [
            f"\nThe first rows can be read with {shlex.join(flags) or 'no --columns'}",
            f"Row {row.number} then gives {outcome}.",
            *format_pair(row.pair, pii_grade=1),
        ]
    )


def _find_first_pair(table: Table, settings: ReadSettings) -> Row | None:
    """Return the first pair that has a winner or a rating, if `settings` read nearly all rows of `table`."""
    try:
        plan = build_read_plan(table, settings, is_only_input=True)
        if "response" in settings.columns:
            plan = replace(plan, parser=replace(plan.parser, keep_unpaired=True))
        rows = list(islice(plan.iter_rows(), 1000))
    except PrefsmithError:
        return None
    readable_count = sum(isinstance(row, Row) or not row.is_read_error for row in rows)
    if plan.mapped_roles < settings.columns.keys() or readable_count < _MIN_READABLE_FRACTION * len(rows):
        return None
    decided_rows = (row for row in rows if isinstance(row, Row) and row.pair.status in (None, "unpaired"))
    return next(
        (row for row in decided_rows if row.pair.prompt and row.pair.chosen != row.pair.rejected), None
    )


def _iter_row_paths(document: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the paths at which `document` may hold its rows."""
    items = list(islice(document.items(), _MAX_PATH_COUNT))
    if items and all(isinstance(value, dict) for _, value in items) and len(items) > 1:
        yield f"{prefix}*"
    for key, value in sorted(items, key=lambda item: "train" not in item[0])[:20]:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield prefix + key
        elif isinstance(value, dict) and not prefix:
            yield from _iter_row_paths(value, f"{key}.")


def _collect_values(rows: list[dict[str, Any]]) -> ValuesByPath:
    values_by_path: ValuesByPath = defaultdict(list)

    def add_value(path: str, value: Any, depth: int) -> None:
        if is_missing(value) or (path not in values_by_path and len(values_by_path) >= _MAX_PATH_COUNT):
            return
        decoded = decode_literal(value)
        if not isinstance(decoded, dict) or get_role(decoded) != "none" or decoded is not value:
            values_by_path[path].append(decoded if isinstance(decoded, list) else value)
        for item in decoded if isinstance(decoded, list) else [decoded]:
            if isinstance(item, dict) and depth < _MAX_PATH_DEPTH and get_role(item) == "none":
                for key, child in item.items():
                    add_value(f"{path}.{key}", child, depth + 1)

    for row in rows:
        for name, value in row.items():
            add_value(name, value, 1)
    return {path: values for path, values in values_by_path.items() if len(values) * 2 >= len(rows)}


def _iter_annotation_guesses(annotations: Annotations) -> Iterator[Guess]:
    """Yield guesses that take the labels from the answers to a question, the most plausible first."""
    prompt_field = annotations.columns.find_by_role("prompt")
    values_by_path = _collect_values(load_sample(select_rows(annotations.table, annotations.tool.fields)))
    names = [name for name in annotations.fields if _is_text(values_by_path.get(name, [""]))]
    names = [name for name in names if name != prompt_field and not _METADATA_NAME.search(name)]
    prompt_mapping = {}
    if not prompt_field and len(names) > 2:
        prompt_mapping = {"prompt": next(filter(_PROMPT_NAME.search, names), names[0])}
        names.remove(prompt_mapping["prompt"])
    field_pairs = [annotations.reviewed_fields] if annotations.reviewed_fields else combinations(names[:4], 2)
    response_mappings = [{}, *({"response_a": first, "response_b": second} for first, second in field_pairs)]
    label_questions = annotations.list_label_questions()
    questions = sorted(
        annotations.answers, key=lambda name: (name not in label_questions, not _QUESTION_NAME.search(name))
    )
    for question, response_mapping in product(questions, response_mappings):
        columns = (
            prompt_mapping | response_mapping | ({} if [question] == label_questions else {"votes": question})
        )
        labels = sorted(annotations.list_labels(question), key=lambda label: not _APPROVAL.fullmatch(label))
        if not labels or not _APPROVAL.fullmatch(labels[0]):
            yield columns, None
        if len(labels) == 2 and all(len(label) <= _MAX_LABEL_LENGTH and "," not in label for label in labels):
            yield columns, labels


def _iter_guesses(values_by_path: ValuesByPath, settings: ReadSettings) -> Iterator[Guess]:
    """Yield column mappings with their winner values, the most plausible first."""
    yield {}, settings.winner_values
    user_columns = {role: name for role, name in settings.columns.items() if role != "rows"}
    # `generate` gives this prefix to the labels and scores of earlier responses.
    values_by_path = {
        path: values
        for path, values in values_by_path.items()
        if not path.startswith("original_") or _PROMPT_NAME.search(path)
    }
    text_paths = [
        path
        for path, values in values_by_path.items()
        if _is_text(values) and not _METADATA_NAME.search(path)
    ]
    label_paths = [
        path
        for path, values in values_by_path.items()
        if _LABEL_NAME.search(path) and all(len(str(value)) <= _MAX_LABEL_LENGTH for value in values)
    ]
    prompt_paths = sorted(text_paths, key=lambda path: not _PROMPT_NAME.search(path.rpartition(".")[2]))
    has_prompt_column = Columns(values_by_path, {}).find_by_role("prompt") is not None
    for mapping in [user_columns, *_iter_response_mappings(values_by_path, text_paths)]:
        used_paths = tuple(mapping.values())
        unused_paths = [
            path for path in prompt_paths if path.split(".")[0] not in used_paths and path not in used_paths
        ]
        prompt_mappings = [{"prompt": path} for path in unused_paths[:2] if mapping]
        # A standard prompt column also gets the input and the history. Without one, the prompt would be the
        # common start of the responses, which is the last resort.
        prompt_mappings.insert(0 if has_prompt_column else len(prompt_mappings), {})
        for prompt_mapping in prompt_mappings:
            columns = prompt_mapping | mapping
            yield columns, settings.winner_values
            if mapping.keys() & {"chosen", "score_a", "scores", "ranks", "response"}:
                continue
            for path in label_paths[:4]:
                yield columns | {"winner": path}, None
                for winner_values in _guess_winner_values(values_by_path[path], "responses" in mapping):
                    yield columns | {"winner": path}, winner_values


def _iter_response_mappings(values_by_path: ValuesByPath, text_paths: list[str]) -> Iterator[ColumnMapping]:
    """Yield mappings of the responses, and of their scores where there are any."""
    score_paths = [path for path in values_by_path if _SCORE_NAME.search(path.rpartition(".")[2])]
    by_length = sorted(text_paths, key=lambda path: -fmean(len(str(value)) for value in values_by_path[path]))
    for winner, loser in _iter_sibling_paths(by_length, _WINNER_AND_LOSER):
        yield {"chosen": winner, "rejected": loser}
    for first, second in _iter_sibling_paths(by_length, _FIRST_AND_SECOND):
        responses = {"response_a": first, "response_b": second}
        yield responses
        for first_score, second_score in _iter_sibling_paths(score_paths, _FIRST_AND_SECOND):
            if "rank" not in first_score.lower():
                yield responses | {"score_a": first_score, "score_b": second_score}
    for path, values in values_by_path.items():
        if all(isinstance(value, list) and len(value) > 1 for value in values) and not _METADATA_NAME.search(
            path
        ):
            if (_SCORE_NAME.search(path) and not isinstance(values[0][0], dict | str)) or _is_text(values):
                continue
            for score_path in score_paths:
                role = "ranks" if "rank" in score_path.rpartition(".")[2].lower() else "scores"
                yield {"responses": path, role: score_path.removeprefix(f"{path}.")}
            yield {"responses": path}
    for path in by_length:
        for score_path in score_paths:
            if not _PROMPT_NAME.search(path):
                yield {"response": path, "rank" if "rank" in score_path.lower() else "score": score_path}


def _iter_sibling_paths(paths: list[str], word_pattern: re.Pattern[str]) -> Iterator[tuple[str, str]]:
    """Yield each two of `paths` that differ only in one word, if those words match `word_pattern`."""
    words = {path: [word.lower() for word in _WORD.findall(path)] for path in paths}
    for first, second in permutations(paths, 2):
        word_pairs = zip_longest(words[first], words[second])
        differences = [f"{word}/{other_word}" for word, other_word in word_pairs if word != other_word]
        if len(differences) == 1 and word_pattern.fullmatch(differences[0]):
            yield first, second


def _guess_winner_values(values: list[Any], is_list: bool) -> Iterator[list[str]]:
    labels = {str(value) for value in values}
    if is_list and all(label.isdecimal() and len(label) == 1 for label in labels):
        yield list(map(str, range(0 if "0" in labels else 1, max(2, int(max(labels)) + 1))))
    elif labels <= {"0", "1"}:
        yield ["0", "1"]


def _is_text(values: list[Any]) -> bool:
    """Whether `values` are texts or messages, as opposed to labels, numbers or lists of responses."""
    if all(isinstance(value, str) for value in values):
        return any(" " in value or len(value) > _MAX_LABEL_LENGTH or not value.isascii() for value in values)
    items = (value[0] if isinstance(value, list) and value else value for value in values)
    return all(get_role(item) not in (None, "none") for item in items)

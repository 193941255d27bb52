"""The base class of every command's result: a brief summary as text or HTML, and access to its tables."""

import html
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from prefsmith.core.display.escaping import escape_controls
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.base import format_suggestion
from prefsmith.data.result_tables import (
    build_table,
    has_output_rows,
    is_estimate,
    is_table,
    iter_fields,
    to_data_frame,
)

if TYPE_CHECKING:
    import pandas
    import pyarrow

_MAX_SUMMARY_ROWS = 24
_MAX_VALUE_LENGTH = 300
_MAX_LISTED_TABLES = 8


class Result:
    """A mixin for dataclasses. It adds no field, so it does not change their JSON."""

    def __init_subclass__(cls) -> None:
        # `dataclass` generates `__repr__` unless the class itself defines it.
        cls.__repr__ = Result.__repr__  # type: ignore[method-assign]

    @property
    def table_names(self) -> list[str]:
        """The names that `to_arrow` and `to_pandas` accept. The first is their default."""
        return list(self._get_tables())

    def to_arrow(self, name: str | None = None) -> pyarrow.Table:
        """Return the table `name`: the rows of an output file, or a field that holds a dict or a list.

        Raises:
            PrefsmithError: `name` is not in `table_names`.
        """
        tables = self._get_tables()
        name = name or next(iter(tables), "")
        if name not in tables:
            raise PrefsmithError(
                f"{type(self).__name__} has no table {name!r}{format_suggestion(name, tables)}. "
                f"Its tables: {', '.join(tables) or 'none'}."
            )
        return build_table(tables[name])

    def to_pandas(self, name: str | None = None) -> pandas.DataFrame:
        """Return the table `name` as a data frame. See `to_arrow`. It requires pandas."""
        return to_data_frame(self.to_arrow(name))

    def to_input(self) -> Any:
        """Return the output's path, or its rows if they are in memory, as an input of another command.

        Raises:
            PrefsmithError: The result has no such output.
        """
        tables = self._get_tables()
        for name in ("pairs", "output"):
            if name in vars(self).get("_attached_tables", {}):
                return list(map(from_json, tables[name]))
            if has_output_rows(tables.get(name)):
                return tables[name]
        raise PrefsmithError(
            f"A {type(self).__name__} is not an input. Give a path, or `to_arrow(name)` for a table: "
            f"{', '.join(tables) or 'none'}."
        )

    def attach_table(self, name: str, lines: list[bytes]) -> None:
        """Keep JSON `lines` as the table `name`, in a run that writes no file."""
        vars(self).setdefault("_attached_tables", {})[name] = lines

    def __repr__(self) -> str:
        rows = self._list_summary_rows()
        return "\n".join([type(self).__name__, *(f"  {name}: {text}" for name, text in rows)])

    def _repr_html_(self) -> str:
        """Return the summary for Jupyter. The class `tex2jax_ignore` keeps MathJax from parsing `$`."""
        rows = "".join(
            f'<tr><th>{html.escape(name)}</th><td style="text-align: left">{html.escape(text)}</td></tr>'
            for name, text in self._list_summary_rows()
        )
        caption = f"<caption>{type(self).__name__}</caption>"
        return f'<table class="tex2jax_ignore mathjax_ignore">{caption}{rows}</table>'

    def _get_summary(self) -> dict[str, Any]:
        """Return the values to display. Values that are not scalars, estimates or counts are skipped."""
        return dict(iter_fields(self, max_depth=0))

    def _get_tables(self) -> dict[str, Any]:
        """Return the source of each table by name, with the rows of the outputs first."""
        tables = [(name, value) for name, value in iter_fields(self) if is_table(value)]
        tables.sort(key=lambda item: not has_output_rows(item[1]))
        return vars(self).get("_attached_tables", {}) | dict(tables)

    def _list_summary_rows(self) -> list[tuple[str, str]]:
        rows = [(name, text) for name, value in self._get_summary().items() if (text := _format_value(value))]
        if len(rows) > _MAX_SUMMARY_ROWS:
            rows[_MAX_SUMMARY_ROWS:] = [("...", f"{len(rows) - _MAX_SUMMARY_ROWS:,} more")]
        if table_names := self.table_names:
            if len(table_names) > _MAX_LISTED_TABLES:
                table_names[_MAX_LISTED_TABLES:] = ["..."]
            rows.append(("table_names", ", ".join(table_names)))
        return [(_sanitize_text(name), _sanitize_text(text)) for name, text in rows]


def _format_value(value: Any) -> str:
    """Return the text of a scalar, an estimate, or a dict of numbers, and "" for any other value."""
    match value:
        case bool() | str() | Path():
            return str(value)
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        case dict() if all(isinstance(item, int | float) for item in value.values()):
            return ", ".join(f"{name} {_format_value(item)}" for name, item in value.items())
    return f"{value.value:.1f} ({value.low:.1f} to {value.high:.1f})" if is_estimate(value) else ""


def _sanitize_text(text: str) -> str:
    """Truncate `text` and escape its control characters, since it can contain names from the data."""
    if len(text) > _MAX_VALUE_LENGTH:
        text = f"{text[:_MAX_VALUE_LENGTH]}..."
    return escape_controls(text)

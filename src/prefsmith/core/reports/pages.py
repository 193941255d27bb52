"""Self-contained HTML pages, rendered from Jinja templates."""

import base64
import hashlib
from importlib.resources import read_text
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from prefsmith.core.reports.charts import compute_axis_limits, get_series_colour


def render_page(template: str, **values: Any) -> str:
    """Render an HTML template with autoescaping. Only the script of the example filter may run in it."""
    environment = create_template_environment(autoescape=True)
    environment.globals |= {
        "compute_axis_limits": compute_axis_limits,
        "get_series_colour": get_series_colour,
    }
    script = _read_static_file("reports", "filter.js")
    return environment.get_template(template).render(
        styles=_read_static_file("display", "text.css") + _read_static_file("reports", "report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **values,
    )


def create_template_environment(autoescape: bool) -> Environment:
    environment = Environment(
        loader=PackageLoader("prefsmith.core.reports"),
        autoescape=autoescape,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["count_of"] = "{:,}".format
    return environment


def _read_static_file(package: str, name: str) -> Markup:
    return Markup(read_text(f"prefsmith.core.{package}", "static", name, encoding="utf-8"))

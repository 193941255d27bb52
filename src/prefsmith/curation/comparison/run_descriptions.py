"""Phrases that describe an earlier run, for the summary and the report."""

import json
from pathlib import Path
from typing import Any

from prefsmith.curation.results import Change, EarlierRun


def list_run_differences(run: EarlierRun) -> list[str]:
    """Return one phrase for each setting or input in which `run` differs from the current run."""
    if run.changes is None:
        return ["its settings were not recorded"]
    return [_format_change(name, change) for name, change in run.changes.items()] or ["the same settings"]


def format_test_change(run: EarlierRun) -> str:
    """Return a phrase if the test split of `run` is not known to be the current one, and otherwise ""."""
    if run.shared_test_pairs is None:
        return "its test pairs are unknown, so there is no paired difference"
    if not run.test_changed:
        return ""
    return f"the test split changed, and {run.shared_test_pairs:,} of its {run.test_pairs:,} pairs are shared"


def _format_change(name: str, change: Change) -> str:
    if name.endswith("_content"):
        return f"other {name.replace('_', ' ')}"
    earlier, current = (
        _format_value(value, shortens_paths=True) for value in (change.earlier, change.current)
    )
    if earlier == current:
        earlier, current = (
            _format_value(value, shortens_paths=False) for value in (change.earlier, change.current)
        )
    return f"{name} {earlier} (now {current})"


def _format_value(value: Any, shortens_paths: bool) -> str:
    if value is None or value == []:
        return "unset"
    if isinstance(value, list):
        return ", ".join(_format_value(item, shortens_paths) for item in value)
    if isinstance(value, str):
        return Path(value).name if shortens_paths and Path(value).is_absolute() else value
    return json.dumps(value, ensure_ascii=False)

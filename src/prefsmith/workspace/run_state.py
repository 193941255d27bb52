"""The progress of `curate`, as stored in `state.json` and `results.json`."""

import shlex
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from prefsmith.workspace.directory import Workspace

# A stored `next_step` has this instead of the workspace path, because the directory may be moved.
WORKSPACE_PLACEHOLDER = "{workspace}"

RESUME_COMMAND = f"prefsmith curate {WORKSPACE_PLACEHOLDER}"

_STATE_FILE = "state.json"


def format_next_step(next_step: str, directory: Path) -> str:
    """Replace `WORKSPACE_PLACEHOLDER` with `directory`, shell-quoted unless it starts a file path."""
    next_step = next_step.replace(f"{WORKSPACE_PLACEHOLDER}/", f"{directory}/")
    return next_step.replace(WORKSPACE_PLACEHOLDER, shlex.quote(str(directory)))


def read_run_state(directory: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the current state and the last finished run's results. Each is empty if its file is missing."""
    return _read_json(directory / _STATE_FILE), _read_json(directory / "results.json")


def has_run_finished(directory: Path) -> bool:
    """Return whether the latest run of `curate` reached its report."""
    return _read_json(directory / _STATE_FILE).get("finished", False)


def update_run_state(workspace: Workspace, **changes: Any) -> None:
    """Merge `changes` into `state.json`.

    It holds what only a run can compute, such as `finished`, `next_step`, `judges`, the `last_label` that
    the run used, and its learning curve.
    """
    workspace.write_file(_STATE_FILE, to_json(_read_json(workspace.path / _STATE_FILE) | changes, indent=2))


def _read_json(path: Path) -> dict[str, Any]:
    return from_json(path.read_bytes()) if path.exists() else {}

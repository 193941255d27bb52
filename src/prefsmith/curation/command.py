"""The `curate` command, which starts or resumes a job in a workspace."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prefsmith.annotation.status_report import Status
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath
from prefsmith.core.settings.base import format_suggestion, to_field_name
from prefsmith.core.settings.training import PRESETS, CurateSettings
from prefsmith.curation.job import Job
from prefsmith.curation.pipeline import run_job
from prefsmith.curation.results import CurateResult
from prefsmith.data.dropped import to_json_line
from prefsmith.data.readers.discovery import (
    Inputs,
    is_input_missing,
    is_input_name,
    resolve_input_name,
    to_input_list,
)
from prefsmith.data.readers.in_memory import create_object_table
from prefsmith.training.distributed import DistributedContext
from prefsmith.workspace.directory import Workspace, is_workspace


def curate(
    pool: Inputs,
    model: StrPath | None = None,
    output: StrPath | None = None,
    *,
    gold: Inputs | None = None,
    test: Inputs | None = None,
    add_pool: Inputs | None = None,
    add_gold: Inputs | None = None,
    reset: str | Sequence[str] = (),
    **settings: Any,
) -> CurateResult | Status:
    """Clean `pool`, keep, flip or drop its labels using `gold`, and train and evaluate a reward model.

    Under torchrun, every process must call this function.

    Args:
        pool: The noisy or unlabelled pairs: paths, Hub datasets or rows. A workspace, given without
            `output`, resumes its job, and any other argument then replaces the stored value.
        model: The base model, as a directory or a Hub id.
        output: The workspace directory.
        gold: Pairs with trusted human labels.
        test: The test pairs. By default, they are split from gold.
        add_pool: Inputs to add to the stored pool. They remain until this argument is "".
        add_gold: Inputs to add to the stored gold. They remain until this argument is "".
        reset: Names of stored settings to return to their defaults, when a workspace resumes.
        **settings: Fields of `prefsmith.settings.CurateSettings`.

    Returns:
        The result, or a `Status` whose `finished` is false if the job has to wait for annotators or judges.

    Raises:
        PrefsmithError: An input or a setting is invalid, too few pairs remain, or the workspace is in use.
    """
    roles = {"pool": pool, "gold": gold, "test": test, "add_pool": add_pool, "add_gold": add_gold}
    inputs_by_role = {name: to_input_list(data) for name, data in roles.items() if data is not None}
    reset_names = _parse_reset_names(reset, settings)
    device = CurateSettings.from_values({"device": settings.get("device", "auto")}).device
    with DistributedContext.initialize_process_group(device) as distributed:
        return distributed.run_on_main_process(
            lambda: _start_or_resume(inputs_by_role, model, output, settings, reset_names, distributed)
        )


def read_job_arguments(directory: Path) -> dict[str, Any]:
    """Return the arguments with which `curate` starts the job that is stored in the workspace `directory`."""
    job = Job(**Workspace.open_existing(directory).read_job() or {})
    added = job.added or {}
    arguments: dict[str, Any] = {"output": directory, "model": job.model, "test": job.test}
    for role in ("pool", "gold"):
        added_names = added.get(role, [])
        arguments[role] = [name for name in getattr(job, role) if name not in added_names]
        arguments[f"add_{role}"] = added_names
    defaults = CurateSettings(preset=job.settings.preset).model_copy(update={"preset": None})
    settings = {name: value for name, value in job.settings if value != getattr(defaults, name)}
    return {name: value for name, value in arguments.items() if value} | settings


def _start_or_resume(
    inputs_by_role: dict[str, list[Any]],
    model: StrPath | None,
    output: StrPath | None,
    settings: dict[str, Any],
    reset_names: set[str],
    distributed: DistributedContext,
) -> CurateResult | Status:
    model_field = {}
    if model is not None:
        model_directory = Path(model).expanduser()
        model_field["model"] = str(model_directory.resolve() if model_directory.exists() else model)

    first_input, *other_inputs = inputs_by_role["pool"] or [None]
    if (
        output is None
        and not other_inputs
        and is_input_name(first_input)
        and is_workspace(Path(first_input).expanduser())
    ):
        del inputs_by_role["pool"]
        with Workspace.open(Path(first_input).expanduser()) as workspace:
            if (stored_job := workspace.read_job()) is None:
                raise PrefsmithError(f"No job has started in {first_input}. Give the whole command again.")
            inputs = {name: stored_job[name] for name in ("test", "model", "note")}
            inputs |= _resolve_input_names(inputs_by_role, workspace) | model_field
            stored_settings = _remove_settings(stored_job["settings"], reset_names)
            job_settings = CurateSettings.from_values(
                stored_settings | PRESETS.get(settings.get("preset", ""), {}) | settings
            )
            job_settings.warn_if_shard_ineffective(distributed.world_size)
            return run_job(workspace, _build_job(inputs, stored_job, job_settings), distributed)

    for item in (item for items in inputs_by_role.values() for item in items):
        if is_input_name(item) and item and is_input_missing(resolve_input_name(item)):
            raise PrefsmithError(f"{item} does not exist. Check the path.")
    job_settings = CurateSettings.from_values(settings)
    required_arguments = {
        "POOL": inputs_by_role["pool"],
        "--model MODEL": model,
        "-o WORKSPACE": output,
    }
    if output is None or not all(required_arguments.values()):
        missing = " and ".join(flag for flag, value in required_arguments.items() if not value)
        raise PrefsmithError(f"curate needs {missing}. To resume a run, name only its workspace.")
    job_settings.warn_if_shard_ineffective(distributed.world_size)
    with Workspace.open(Path(output).expanduser()) as workspace:
        inputs = {"gold": []} | _resolve_input_names(inputs_by_role, workspace) | model_field
        return run_job(workspace, _build_job(inputs, workspace.read_job() or {}, job_settings), distributed)


def _parse_reset_names(reset: str | Sequence[str], settings: dict[str, Any]) -> set[str]:
    names = set(map(to_field_name, [reset] if isinstance(reset, str) else reset))
    for name in sorted(names):
        if name not in CurateSettings.model_fields:
            suggestion = format_suggestion(name, CurateSettings.model_fields)
            raise PrefsmithError(f"--reset {name}: no such setting{suggestion}.")
        if name in settings:
            raise PrefsmithError(f"--reset {name}: that setting is also given a value. Remove one of them.")
    return names


def _remove_settings(stored_settings: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """Return `stored_settings` without `names`. Removing `preset` also removes the values that it set."""
    preset_values = PRESETS.get(stored_settings.get("preset", ""), {}) if "preset" in names else {}
    return {
        name: value
        for name, value in stored_settings.items()
        if name not in names and (name, value) not in preset_values.items()
    }


def _build_job(inputs: dict[str, Any], stored_job: dict[str, Any], settings: CurateSettings) -> Job:
    """Combine `inputs` with the inputs added to `stored_job`. A missing role keeps its stored inputs."""
    stored_additions, additions = stored_job.get("added"), {}
    is_recorded = stored_additions is not None or "pool" in inputs
    for role in ("pool", "gold"):
        stored_names, new_names = stored_job.get(role, []), inputs.pop(f"add_{role}", [])
        if stored_additions is not None:
            previously_added_names = stored_additions.get(role, [])
        else:
            # A job stored by 0.1.0 has no `added` record. Its additions follow the first command's inputs.
            given_names = inputs.get(role, stored_names)
            is_prefix = stored_names[: len(given_names)] == given_names
            previously_added_names = stored_names[len(given_names) :] if is_prefix else []
        base_names = inputs.get(role, [name for name in stored_names if name not in previously_added_names])
        added_names = filter(None, new_names if "" in new_names else [*previously_added_names, *new_names])
        inputs[role] = list(dict.fromkeys([*filter(None, base_names), *added_names]))
        additions[role] = [name for name in inputs[role] if name not in base_names]
    inputs["test"] = list(filter(None, inputs.get("test", [])))
    return Job(**inputs, added=additions if is_recorded else None, settings=settings)


def _resolve_input_names(inputs_by_role: dict[str, list[Any]], workspace: Workspace) -> dict[str, Any]:
    """Return the names of the inputs. In-memory rows are saved in `workspace`, so that it can resume."""

    def resolve_name(item: Any, role: str) -> str:
        if is_input_name(item):
            return resolve_input_name(item) if item else ""
        content = b"".join(to_json_line(row) for _, row in create_object_table(item, role).iter_rows())
        name = f"given/{role}-{hashlib.sha256(content).hexdigest()[:8]}.jsonl"
        return resolve_input_name(workspace.write_file(name, content))

    return {
        role: [resolve_name(item, role.removeprefix("add_")) for item in items]
        for role, items in inputs_by_role.items()
    }

"""Generates flags from settings, and groups them in `--help`."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from prefsmith.core.settings.base import Settings, iter_type_parts

COMMON_GROUP = "Common options"
RESUME_GROUP = "Resuming a workspace"
GENERAL_GROUP = "General options"
_DEFAULT_GROUP = "Other options"
# A shorter help is not grouped.
_MIN_GROUPED_FLAG_COUNT = 16

# The groups in display order, with the settings classes that declare their flags.
_CLASS_NAMES_BY_GROUP = {
    "Reading data": ("ReadSettings",),
    "Cleaning": ("OutputSettings", "CleanSettings", "ContaminationSettings"),
    "Decisions": ("RuleSettings", "DecisionSettings", "CurateSettings"),
    "Labelling rounds": ("RoundSettings",),
    "Judges": ("AskSettings", "EnsembleSettings", "PanelSettings", "JudgeSettings", "JudgedRewardSettings"),
    "Sampling": ("SamplingSettings",),
    "Verifiers": ("VerifierSettings",),
    "Training": ("LearningSettings", "TrainSettings"),
    "Probes": ("ProbeSelectionSettings", "DebiasSettings", "ProbeSettings"),
    "Loss": ("LossSettings",),
    "Splits": ("SplitSettings",),
    "Model": ("RuntimeSettings", "ModelSettings", "RewardSettings", "RolloutSettings", "ServedSettings"),
    "Server": ("ServeSettings",),
    "Parallelism": ("ClusterSettings",),
}
_GROUP_BY_CLASS_NAME = {name: group for group, names in _CLASS_NAMES_BY_GROUP.items() for name in names}


class GroupedHelpCommand(TyperCommand):
    """Lists options by `rich_help_panel`, which Typer's plain help ignores. Rich would slow the start."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters: list[Any] = self.get_params(ctx)
        if len(parameters) < _MIN_GROUPED_FLAG_COUNT:
            super().format_options(ctx, formatter)
            return
        groups = [
            "Arguments",
            COMMON_GROUP,
            RESUME_GROUP,
            *_CLASS_NAMES_BY_GROUP,
            _DEFAULT_GROUP,
            GENERAL_GROUP,
        ]
        records_by_group: dict[str, list[Any]] = {group: [] for group in groups}
        for parameter in parameters:
            default_group = GENERAL_GROUP if parameter.name == "help" else COMMON_GROUP
            group = "Arguments" if parameter.param_type_name == "argument" else parameter.rich_help_panel
            if record := parameter.get_help_record(ctx):
                records_by_group[group or default_group].append(record)
        for group, records in records_by_group.items():
            if records:
                with formatter.section(group):
                    formatter.write_dl(records)


def build_setting_flags(
    settings_class: type[Settings], common_names: Sequence[str] = ()
) -> list[inspect.Parameter]:
    """Return a parameter for each field of `settings_class`. The help lists `common_names` first."""
    flags = []
    for name in dict.fromkeys([*common_names, *settings_class.model_fields]):
        field = settings_class.model_fields[name]
        is_default_empty = field.default is None or field.default is False or field.default in ({}, [])
        default_text = "" if is_default_empty else f"  [default: {field.default}]"
        option = typer.Option(
            help=f"{field.description}{default_text}",
            case_sensitive=False,
            rich_help_panel=COMMON_GROUP if name in common_names else _get_group(settings_class, name),
        )
        flags.append(build_flag(name, _get_flag_type(field.annotation) | None, None, option))
    return flags


def build_flag(name: str, flag_type: Any, default: object, option: object) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[flag_type, option]
    )


def _get_flag_type(annotation: Any) -> Any:
    """Return a type that Typer supports. The settings parse KEY=VALUE and A,B, and expand paths."""
    outer_type = next(iter_type_parts(annotation))
    if outer_type in (list, dict, tuple):
        return list[str]
    if outer_type is Literal:
        return annotation
    return outer_type if outer_type in (bool, int, float, Path) else str


def _get_group(settings_class: type[Settings], name: str) -> str:
    """Return the group of the base class that first declares the field `name`."""
    declaring_class = next(
        base for base in reversed(settings_class.__mro__) if name in getattr(base, "__pydantic_fields__", ())
    )
    return _GROUP_BY_CLASS_NAME.get(declaring_class.__name__, _DEFAULT_GROUP)

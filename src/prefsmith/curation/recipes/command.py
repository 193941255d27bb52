"""`recipe`: read the sources, run the steps, and clean the remaining pairs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prefsmith.cleaning.command import CleaningRun, CleanResult
from prefsmith.cleaning.validation import validate_row
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath
from prefsmith.core.progress import create_progress_bar, log
from prefsmith.core.settings.cleaning import CleanSettings, OutputSettings
from prefsmith.core.settings.data import ReadSettings
from prefsmith.curation.recipes import selection
from prefsmith.curation.recipes.mixture import Mixture
from prefsmith.curation.recipes.schema import (
    AgreeStep,
    AnyStep,
    DecontaminateStep,
    FilterStep,
    RatingStep,
    Recipe,
    TopStep,
    load_recipe,
)
from prefsmith.data.benchmark_registry import open_benchmark_tables, resolve_benchmark_path
from prefsmith.data.dropped import Dropped
from prefsmith.data.readers.discovery import Inputs, get_local_paths, resolve_input_name
from prefsmith.data.readers.table import Table
from prefsmith.data.reading import Reader
from prefsmith.data.row import Row
from prefsmith.data.text.contamination import index_benchmarks
from prefsmith.data.usable_fraction import check_usable_fraction
from prefsmith.data.votes import merge_votes


@dataclass(frozen=True)
class StepResult:
    """The number of pairs in a step's sources before and after the step."""

    kind: str
    sources: list[str]
    before: int
    after: int


@dataclass(frozen=True)
class RecipeResult(CleanResult):
    """A `CleanResult` with row counts per source and per step."""

    read_by_source: dict[str, int]
    steps: list[StepResult]


def recipe(
    recipe: StrPath,
    output: StrPath,
    inputs: Mapping[str, Inputs] | None = None,
    model: StrPath | None = None,
    reward_model: StrPath | None = None,
    **settings: Any,
) -> RecipeResult:
    """Build the data mixture that a recipe describes.

    Args:
        recipe: The path of a TOML file, or the name of a built-in recipe.
        output: The file for the selected pairs. The dropped rows and a data set card are written next to it.
        inputs: Replacement data for the recipe's sources and benchmarks, by name.
        model: Replaces the model that an `agree` step starts from.
        reward_model: A trained model that an `agree` step uses without further training.
        **settings: Fields of `prefsmith.settings.OutputSettings`, which override the `[clean]` table.

    Returns:
        The result of the final cleaning, with row counts per source and per step.

    Raises:
        PrefsmithError: The recipe, an override or an input is invalid, or no usable pair is left.
    """
    config, base_directory = load_recipe(recipe)
    inputs = dict(inputs or {})
    _check_overrides(config, inputs, has_model_override=bool(model or reward_model))
    output_settings = OutputSettings.from_values(config.clean.model_dump() | settings)
    clean_settings = CleanSettings(**output_settings.model_dump())
    steps = [_resolve_step_model(step, base_directory, model, reward_model) for step in config.steps]
    readers = _open_readers(config, base_directory, inputs)
    benchmarks_by_step = [_open_step_benchmarks(step, base_directory, inputs) for step in steps]
    input_paths = [path for reader in readers.values() for path in reader.paths]
    input_paths += [path for tables in benchmarks_by_step for path in get_local_paths(tables)]

    with CleaningRun(Path(output).expanduser(), clean_settings, input_paths) as run:
        mixture = Mixture(run.scratch_directory, run.dropped_log)
        for source in config.sources:
            name, earlier_counts = source.name, run.dropped_log.counts.copy()
            mixture.add_source(name, _iter_source_rows(name, readers[name], run.scratch_directory))
            drop_counts = run.dropped_log.counts - earlier_counts
            check_usable_fraction(mixture.count_rows([name]), drop_counts, source, run.dropped_log.first_rows)
        step_results = []
        descriptions = [f"Recipe: {Path(recipe).name}."]
        for step, benchmark_tables in zip(steps, benchmarks_by_step, strict=True):
            count_before = mixture.count_rows(step.sources)
            _run_step(step, mixture, config, benchmark_tables, run.scratch_directory)
            step_result = StepResult(step.kind, step.sources, count_before, mixture.count_rows(step.sources))
            step_results.append(step_result)
            descriptions.append(_describe_step(step, step_result))
            log.info("%s", descriptions[-1])
        clean_result = run.write_outputs(mixture.iter_batches(), [], descriptions)
    return RecipeResult(**vars(clean_result), read_by_source=dict(mixture.read_counts), steps=step_results)


def _run_step(
    step: AnyStep, mixture: Mixture, config: Recipe, benchmark_tables: list[Table], scratch_directory: Path
) -> None:
    match step:
        case FilterStep():
            selection.apply_filter_step(step, mixture)
        case RatingStep():
            selection.apply_rating_step(step, mixture)
        case TopStep():
            selection.apply_top_step(step, mixture, {source.name: source.offset for source in config.sources})
        case DecontaminateStep():
            benchmark_index = index_benchmarks(benchmark_tables, step, ReadSettings())
            selection.apply_decontaminate_step(step, mixture, benchmark_index)
        case AgreeStep():
            from prefsmith.curation.recipes.agreement import apply_agree_step  # Imports torch.

            apply_agree_step(step, mixture, scratch_directory)


def _open_readers(config: Recipe, base_directory: Path, overrides: Mapping[str, Inputs]) -> dict[str, Reader]:
    readers = {}
    for source in config.sources:
        default_inputs = [resolve_input_name(name, base_directory) for name in source.data]
        readers[source.name] = Reader(overrides.get(source.name, default_inputs), source)
    for name, reader in readers.items():
        reader.reject_decision_rows()
        # Replacement data may have a schema that does not need the recipe's column mapping.
        if name not in overrides:
            reader.check_mapping()
    return readers


def _iter_source_rows(source_name: str, reader: Reader, scratch_directory: Path) -> Iterator[Row | Dropped]:
    """Yield the rows of `reader` with `source_name` as their source.

    Invalid pairs are dropped here, so that they do not count towards a step's quota.
    """
    with create_progress_bar(f"Reading {source_name}") as progress_bar:
        for row in merge_votes(reader.iter_rows(), scratch_directory):
            progress_bar.update()
            if isinstance(row, Dropped):
                yield row
            elif dropped_row := validate_row(row):
                yield dropped_row
            else:
                # A source that the row itself specified is preserved in `meta`.
                has_default_source = any(row.pair.source == table.source for table in reader.tables)
                meta = row.pair.meta if has_default_source else {"source": row.pair.source} | row.pair.meta
                yield Row(row.file, row.number, replace(row.pair, source=source_name, meta=meta))


def _check_overrides(config: Recipe, overrides: Mapping[str, Inputs], has_model_override: bool) -> None:
    names = [source.name for source in config.sources]
    names += [name for step in config.steps if isinstance(step, DecontaminateStep) for name in step.against]
    if unknown_names := overrides.keys() - set(names):
        raise PrefsmithError(
            f"--input {min(unknown_names)}: the recipe has no such input. Its inputs are {', '.join(names)}."
        )
    if has_model_override and not any(isinstance(step, AgreeStep) for step in config.steps):
        raise PrefsmithError("--model and --reward-model need an `agree` step, and the recipe has none.")


def _resolve_step_model(
    step: AnyStep, base_directory: Path, model: StrPath | None, reward_model: StrPath | None
) -> AnyStep:
    """Return an `agree` step with the model overrides applied and checked, and any other step unchanged."""
    if not isinstance(step, AgreeStep):
        return step
    from prefsmith.curation.recipes.agreement import check_model  # Imports torch.

    local_path = base_directory / step.model
    recipe_model = str(local_path) if local_path.exists() else step.model
    train_on = [] if reward_model else step.train_on
    step = step.model_copy(update={"model": str(reward_model or model or recipe_model), "train_on": train_on})
    check_model(step)
    return step


def _open_step_benchmarks(
    step: AnyStep, base_directory: Path, overrides: Mapping[str, Inputs]
) -> list[Table]:
    if not isinstance(step, DecontaminateStep):
        return []
    benchmarks = [
        overrides[name] if name in overrides else resolve_benchmark_path(name, base_directory)
        for name in step.against
    ]
    return [table for benchmark in benchmarks for table in open_benchmark_tables(benchmark)]


def _describe_step(step: AnyStep, result: StepResult) -> str:
    """Return one sentence for the log and the card. Paths are reduced to their last component."""
    parameters = step.model_dump(exclude={"kind", "sources", "training"}, exclude_none=True)
    for key in parameters.keys() & {"model", "against"}:
        names = parameters[key] if isinstance(parameters[key], list) else [parameters[key]]
        parameters[key] = ", ".join(Path(name).name for name in names)
    parameter_text = "; ".join(f"{key} = {value}" for key, value in parameters.items())
    sources = ", ".join(step.sources) or "all sources"
    return f"{step.kind} ({parameter_text}) kept {result.after:,} of {result.before:,} pairs of {sources}."

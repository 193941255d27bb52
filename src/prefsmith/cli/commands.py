"""Each command's arguments and help text. Slow imports are deferred until a command runs."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import prefsmith
from prefsmith.cli import curation_formatters, formatters
from prefsmith.cli.flags import RESUME_GROUP
from prefsmith.cli.registration import register_command
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.cleaning import CleanSettings, OutputSettings
from prefsmith.core.settings.decisions import BudgetSettings
from prefsmith.core.settings.evaluation import (
    DEFAULT_EVAL_DIRECTORY,
    DEFAULT_PROBE_DIRECTORY,
    EvalSettings,
    ProbeSettings,
)
from prefsmith.core.settings.generation import GenerateSettings
from prefsmith.core.settings.labelling import AnnotateSettings, JudgeSettings
from prefsmith.core.settings.model import RankSettings, ScoreSettings
from prefsmith.core.settings.serving import ServeSettings
from prefsmith.core.settings.training import DEFAULT_DEMO_DIRECTORY, CurateSettings, TrainSettings

app = typer.Typer(
    help=prefsmith.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

InputFiles = Annotated[
    list[str],
    typer.Argument(
        help="Files, directories or globs of pairs, or Hub data sets: owner/name[:config][@split]."
    ),
]
TrainedModel = Annotated[str, typer.Argument(help="A trained reward model: a directory or a Hub id.")]
_OUTPUT_FILE_HELP = "A .jsonl (.gz, .zst), .json or .parquet file."
OutputFile = Annotated[Path, typer.Option("--output", "-o", help=_OUTPUT_FILE_HELP)]
WorkspaceDirectory = Annotated[Path, typer.Argument(help="The workspace directory that curate created.")]
_create_resume_option = partial(typer.Option, rich_help_panel=RESUME_GROUP)
_MODEL_HELP = "The base model: a directory or a Hub id."


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"prefsmith {prefsmith.__version__}")
        raise typer.Exit


@app.callback()
def _add_version_flag(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _read_job_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    from prefsmith.curation.command import read_job_arguments

    return read_job_arguments(Path(arguments.get("output") or arguments["pool"][0]).expanduser())


@register_command(app, curation_formatters.format_demo_result)
def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The workspace directory to create.")
    ] = DEFAULT_DEMO_DIRECTORY,
) -> Any:
    """Run the whole pipeline on a small synthetic pool whose true labels are known."""
    return prefsmith.demo(output)


@register_command(
    app,
    formatters.format_generate_result,
    GenerateSettings,
    common_flags=("policy", "samples", "columns", "max_cost", "dry_run"),
)
def generate(
    prompts: Annotated[
        list[str],
        typer.Argument(help="Files or Hub data sets with a prompt column, or a .txt file with one per line."),
    ],
    output: OutputFile,
    **settings: Any,
) -> Any:
    """Sample responses to each prompt from one or more policies. Rerun the command to resume.

    Example: prefsmith generate prompts.jsonl --policy Qwen/Qwen3-8B@http://localhost:8000/v1 -o samples.jsonl
    """
    from prefsmith.data.readers.discovery import resolve_input_name

    # In a list of strings, a mistyped path could be taken for a prompt.
    inputs = [
        name if resolve_input_name(name) == name and not Path(name).is_absolute() else Path(name)
        for name in prompts
    ]
    return prefsmith.generate(inputs, settings.pop("policy", ()), output, **settings)


@register_command(
    app,
    formatters.format_clean_result,
    CleanSettings,
    common_flags=("columns", "pii", "test_output"),
    pushes="dataset",
)
def clean(
    inputs: InputFiles,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT_FILE_HELP)] = None,
    against: Annotated[
        list[str] | None,
        typer.Option(help="Decontaminate against this: a benchmark's name, all, or a file of prompts."),
    ] = None,
    preview: Annotated[
        bool | None, typer.Option("--preview", help="Show how the first rows are read, and write nothing.")
    ] = None,
    **settings: Any,
) -> Any:
    """Read preference data, and drop invalid, duplicate, contradictory and contaminated rows.

    Example: prefsmith clean sources/ votes.csv -o clean.parquet --against rewardbench --pii redact
    """
    if preview:
        return prefsmith.preview(inputs, **settings)
    if output is None:
        raise PrefsmithError("Give -o FILE, or --preview to only show how the inputs are read.")
    return prefsmith.clean(inputs, output, against, **settings)


@register_command(app, formatters.format_clean_result, OutputSettings, pushes="dataset")
def recipe(
    recipe: Annotated[str, typer.Argument(help="A TOML file, or skywork-80k.")],
    output: OutputFile,
    input: Annotated[
        list[str] | None, typer.Option(help="NAME=PATH overrides a source's or a benchmark's data.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The base model that an agree step trains.")] = None,
    reward_model: Annotated[
        str | None, typer.Option(help="A trained reward model for an agree step.")
    ] = None,
    **settings: Any,
) -> Any:
    """Build a mixture of sources from a recipe.

    Example: prefsmith recipe skywork-80k -o mix.parquet --reward-model Skywork/Skywork-Reward-V2-Qwen3-0.6B
    """
    inputs: dict[str, list[str]] = {}
    for assignment in input or ():
        name, _, path = assignment.partition("=")
        if not path:
            raise PrefsmithError(f"--input {name}: write it as NAME=PATH.")
        inputs.setdefault(name, []).append(path)
    return prefsmith.recipe(recipe, output, inputs, model, reward_model, **settings)


@register_command(
    app,
    formatters.format_train_result,
    TrainSettings,
    common_flags=("tune", "epochs", "batch_size", "learning_rate", "benchmark"),
    pushes="model",
)
def train(
    data: InputFiles,
    model: Annotated[str, typer.Option(help=_MODEL_HELP)],
    output: Annotated[Path, typer.Option("--output", "-o", help="Output directory for the trained model.")],
    **settings: Any,
) -> Any:
    """Train a reward model on pairs or unpaired feedback. Rerun the command to resume an interrupted run.

    Example: prefsmith train pairs.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct -o reward-model
    """
    return prefsmith.train(data, model, output, **settings)


@register_command(app, formatters.format_score_result, ScoreSettings)
def score(
    model: TrainedModel,
    data: InputFiles,
    output: OutputFile,
    **settings: Any,
) -> Any:
    """Add rewards to pairs, as score_chosen and score_rejected, or to unpaired feedback.

    Example: prefsmith score reward-model pairs.jsonl -o scored.jsonl
    """
    return prefsmith.score(model, data, output, **settings)


@register_command(app, formatters.format_serve_result, ServeSettings, common_flags=("host", "port"))
def serve(
    model: Annotated[
        str | None,
        typer.Argument(help="A trained reward model: a directory or a Hub id. Optional with --judge."),
    ] = None,
    **settings: Any,
) -> Any:
    """Serve a reward model or judges to TRL, OpenRLHF, verl and slime, or replace vLLM or SGLang.

    Example: prefsmith serve workspace/model --port 8000
    """
    return prefsmith.serve(model, **settings)


@register_command(app, formatters.format_rank_result, RankSettings)
def rank(
    model: TrainedModel,
    data: Annotated[list[str], typer.Argument(help="Rows with a prompt and a list of responses.")],
    output: OutputFile,
    **settings: Any,
) -> Any:
    """Score every response to each prompt, and select the best.

    Example: prefsmith rank reward-model samples.jsonl -o ranked.jsonl --pairs-output pairs.jsonl
    """
    return prefsmith.rank(model, data, output, **settings)


@register_command(app, formatters.format_eval_result, EvalSettings, common_flags=("judge",))
def eval(
    model: Annotated[
        list[str] | None, typer.Argument(help="Directories, Hub ids, or reward servers as URL or MODEL@URL.")
    ] = None,
    benchmark: Annotated[
        list[str] | None,
        typer.Option(
            help="all, rewardbench, rewardbench2, ppe-preference, ppe-correctness, rmb, rm-bench or "
            "judgebench; NAME=PATH for a local copy; or a file of your own pairs or unpaired feedback."
        ),
    ] = None,
    scores: Annotated[
        list[str] | None,
        typer.Option(help='Precomputed rewards: a file with a row {"scores": [...]} per benchmark row.'),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="Output directory for the report and the rewards.")
    ] = DEFAULT_EVAL_DIRECTORY,
    **settings: Any,
) -> Any:
    """Evaluate reward models on benchmarks, and compare them. Rerun the command to resume.

    Example: prefsmith eval reward-model Skywork/Skywork-Reward-V2-Qwen3-0.6B --benchmark all
    """
    return prefsmith.eval(model or (), benchmark or (), scores=scores or (), output=output, **settings)


@register_command(
    app,
    formatters.format_probe_result,
    ProbeSettings,
    has_failed=lambda arguments, result: arguments["strict"] and not result.passed,
)
def probe(
    model: Annotated[
        str, typer.Argument(help="A directory, a Hub id, or a reward server as URL or MODEL@URL.")
    ],
    data: InputFiles,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="Output directory for the report and the rewards.")
    ] = DEFAULT_PROBE_DIRECTORY,
    strict: Annotated[bool, typer.Option(help="Exit with status 1 unless every probe passes.")] = False,
    **settings: Any,
) -> Any:
    """Find edits that raise a model's reward without adding quality, as an RL policy would.

    Example: prefsmith probe reward-model held-out.jsonl --strict
    """
    return prefsmith.probe(model, data, output, **settings)


@register_command(
    app,
    formatters.format_judge_result,
    JudgeSettings,
    common_flags=("judge", "verifier", "guideline", "max_cost", "dry_run"),
)
def judge(
    data: InputFiles,
    output: OutputFile,
    gold: Annotated[
        list[str] | None,
        typer.Option(help="Pairs with trusted labels, for few-shot examples and judge weights."),
    ] = None,
    **settings: Any,
) -> Any:
    """Label pairs with LLM judges or a --verifier, as training data. Rerun the command to resume.

    Example: prefsmith judge pairs.jsonl --judge Qwen/Qwen3-8B@http://localhost:8000/v1 -o judged.jsonl
    """
    return prefsmith.judge(data, settings.pop("judge", ()), output, gold=gold, **settings)


@register_command(app, formatters.format_prompts_result)
def prompts(
    output: Annotated[Path, typer.Option("--output", "-o", help="Output directory for the templates.")],
) -> Any:
    """Copy the judges' prompt templates to a directory, to edit them and pass it as --prompts."""
    return prefsmith.prompts(output)


@register_command(
    app,
    curation_formatters.format_curate_result,
    CurateSettings,
    common_flags=("tune", "judge", "verifier", "verify"),
    pushes="model",
    complete_arguments=_read_job_arguments,
)
def curate(
    pool: Annotated[
        list[str], typer.Argument(help="The pool: files of noisy pairs. Or a workspace to resume.")
    ],
    gold: Annotated[
        list[str] | None,
        typer.Option(help="Pairs with trusted labels. Without them, annotators label a sample first."),
    ] = None,
    test: Annotated[list[str] | None, typer.Option(help="Test pairs. Default: a split of gold.")] = None,
    model: Annotated[str | None, typer.Option(help=_MODEL_HELP)] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The workspace directory.")] = None,
    add_pool: Annotated[list[str] | None, _create_resume_option(help="Pairs to add to the pool.")] = None,
    add_gold: Annotated[list[str] | None, _create_resume_option(help="Pairs to add to gold.")] = None,
    reset: Annotated[
        list[str] | None,
        _create_resume_option(help="Name of a stored setting to return to its default."),
    ] = None,
    **settings: Any,
) -> Any:
    """Curate a pool of noisy pairs, train a reward model, and report whether curation helped.

    Each label is kept, flipped (chosen and rejected are swapped) or dropped. Gold is a small set of pairs
    with trusted labels. The workspace is the directory that holds the job's state and results. "The paper"
    is Skywork-Reward-V2 (arXiv 2507.01352).

    Example: prefsmith curate pool.jsonl --gold gold.jsonl --model Qwen/Qwen3-0.6B -o workspace
    """
    return prefsmith.curate(
        pool,
        model,
        output,
        gold=gold,
        test=test,
        add_pool=add_pool,
        add_gold=add_gold,
        reset=reset or (),
        **settings,
    )


@register_command(app, curation_formatters.format_annotate_result, AnnotateSettings)
def annotate(workspace: WorkspaceDirectory, **settings: Any) -> Any:
    """Start the web app in which annotators label the workspace's queue.

    Example: prefsmith annotate workspace --invite Ana --invite Ben
    """
    return prefsmith.annotate(workspace, **settings)


@register_command(app, curation_formatters.format_labels_result)
def labels(
    workspace: WorkspaceDirectory,
    files: Annotated[list[str] | None, typer.Argument(help="Completed spreadsheets of the queue.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new .xlsx or .csv file for the queue.")
    ] = None,
    by: Annotated[str | None, typer.Option(help="Annotator name for rows without a labeller.")] = None,
) -> Any:
    """Export the queue of pairs to label as a spreadsheet, or import annotators' answers.

    Example: prefsmith labels workspace answers.xlsx --by Ana
    """
    return prefsmith.labels(workspace, files, output, by)


@register_command(app, curation_formatters.format_status)
def status(workspace: WorkspaceDirectory) -> Any:
    """Show a workspace's rounds, labels, accuracy and spending, and the next step."""
    return prefsmith.status(workspace)


@register_command(app, curation_formatters.format_budget_result, BudgetSettings)
def budget(
    workspace: Annotated[
        Path | None, typer.Argument(help="A workspace, to plan from its pool and its learning curves.")
    ] = None,
    **settings: Any,
) -> Any:
    """Estimate costs, allocate a budget, or estimate the gold labels needed for a target accuracy.

    Example: prefsmith budget --total 50000
    """
    return prefsmith.budget(workspace, **settings)


@register_command(app, formatters.format_push_result)
def push(
    source: Annotated[
        Path, typer.Argument(help="A trained model, a workspace, its curated directory, or a file of pairs.")
    ],
    repository: Annotated[str, typer.Argument(help="OWNER/NAME. It is created if it does not exist.")],
    test: Annotated[Path | None, typer.Option(help="A file of pairs to upload as the test split.")] = None,
    public: Annotated[bool, typer.Option(help="Create or update a public repository.")] = False,
) -> Any:
    """Upload a model or a data set to a private repository on the Hugging Face Hub.

    Example: prefsmith push workspace/curated my-team/curated-pairs
    """
    return prefsmith.push(source, repository, test=test, public=public)

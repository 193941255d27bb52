"""The resources that the stages of `curate` share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from prefsmith.core.executors.process_pool import Executor
from prefsmith.core.files import check_no_input_overwritten
from prefsmith.core.progress import log
from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation.comparison.exports import TRAINING_SET_DIRECTORY, check_export_paths
from prefsmith.curation.comparison.run_records import HISTORY_DIRECTORY, check_history_directory
from prefsmith.curation.job import Job
from prefsmith.curation.labelling.judge_labeller import JudgeLabeller
from prefsmith.curation.trainers import Trainers
from prefsmith.data.benchmark_registry import resolve_benchmark_path
from prefsmith.evaluation.probing.definitions import MEASURED_PROBES_PATH, Probe, load_probes
from prefsmith.evaluation.training_benchmarks import TrainingBenchmarks
from prefsmith.judging.ensemble import JudgeEnsemble
from prefsmith.judging.session import JudgeSession
from prefsmith.judging.spec import resolve_judge_path
from prefsmith.model.embeddings import Embedder
from prefsmith.model.hardware import choose_device
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training.debiasing import load_debiasing_probes
from prefsmith.training.distributed import DistributedContext
from prefsmith.training.memory_estimate import check_training_memory
from prefsmith.verifiers.verifier import Verifier
from prefsmith.workspace.directory import REPLIES_FILE, Workspace

# A run writes these directories, so no input may be inside one.
_STEP_DIRECTORIES = (
    *("inputs", "shards", "measures", "filters", "staging", "decisions", "curated", "model", "baselines"),
    *("tests", "rounds", "neighbours", "ablations", "curve", TRAINING_SET_DIRECTORY, HISTORY_DIRECTORY),
)


@dataclass(frozen=True)
class RunContext:
    """The job and its resources. Results pass between stages as return values, never through this object."""

    job: Job
    workspace: Workspace
    step_directories: list[Path]
    executor: Executor
    model_loader: PretrainedModelLoader
    trainers: Trainers
    embedder: Embedder
    judge_labeller: JudgeLabeller
    verifier: Verifier | None
    benchmarks: TrainingBenchmarks
    probes: dict[str, Probe]
    debiasing_probes: dict[str, Probe]


@contextmanager
def open_run_context(workspace: Workspace, job: Job, distributed: DistributedContext) -> Iterator[RunContext]:
    """Validate `job` against `workspace`, and open its resources for the duration of the block.

    Raises:
        PrefsmithError: `job` changes the stored split, or the run would overwrite an input or a user's file.
    """
    if stored_job := workspace.read_job():
        job.check_compatible_with(Job(**stored_job))
    job = _resolve_job_settings(job)
    settings, step_directories = job.settings, [workspace.path / name for name in _STEP_DIRECTORIES]
    check_no_input_overwritten(map(Path, (job.model, *settings.filter_model)), *step_directories)
    check_export_paths(workspace, job)
    check_history_directory(workspace)
    model_loader = PretrainedModelLoader(job.model, settings)
    # A finished job may be reopened on a machine that could not train its models.
    if not (stored_job and Job(**stored_job).settings == settings and (workspace.path / "model").exists()):
        check_training_memory(model_loader, settings, distributed.world_size)
    benchmarks = TrainingBenchmarks(settings, workspace.path / "eval")
    check_no_input_overwritten(benchmarks.paths, *step_directories)
    embedder = Embedder(settings.embedder, workspace.path / "embeddings.sqlite", settings.device)
    with ExitStack() as resources:
        ensemble = verifier = None
        if settings.verifier:
            verifier = resources.enter_context(Verifier(settings, settings.workers))
            # Settings are stored and pickled, which a callable may not allow.
            job = job.model_copy(update={"settings": settings.model_copy(update={"verifier": verifier.name})})
        if settings.judge:
            session = resources.enter_context(JudgeSession.open(settings, workspace.path / REPLIES_FILE))
            ensemble = JudgeEnsemble(session, settings, embedder, uses_attributes=True, keeps_opinions=True)
        yield RunContext(
            job=job,
            workspace=workspace,
            step_directories=step_directories,
            executor=resources.enter_context(Executor.open(settings, workspace.path.resolve())),
            model_loader=model_loader,
            trainers=Trainers(workspace.path, job, model_loader, distributed),
            embedder=embedder,
            judge_labeller=JudgeLabeller(workspace, settings, ensemble),
            verifier=verifier,
            benchmarks=benchmarks,
            probes=load_probes(settings, MEASURED_PROBES_PATH),
            debiasing_probes=load_debiasing_probes(settings),
        )


def _resolve_job_settings(job: Job) -> Job:
    """Return `job` with absolute paths and an explicit --tune, so that it resumes identically anywhere."""
    settings = job.settings.model_dump()
    if not settings["tune"]:
        has_gpu = choose_device(job.settings.device).type == "cuda"
        settings["tune"] = "full" if has_gpu else "head"
        log.info("Using --tune %s, as there is %s GPU", settings["tune"], "a" if has_gpu else "no")
    for name in ("benchmark", "against"):
        settings[name] = list(map(resolve_benchmark_path, settings[name]))
    for name in ("prompts", "guideline", "batch"):
        settings[name] = settings[name] and settings[name].resolve()
    settings["probes"] = [path.resolve() for path in job.settings.probes]
    settings["judge"] = list(map(resolve_judge_path, settings["judge"]))
    settings["embedder"] = _resolve_model_path(settings["embedder"])
    settings["filter_model"] = list(map(_resolve_model_path, settings["filter_model"]))
    return job.model_copy(update={"settings": CurateSettings.from_values(settings)})


def _resolve_model_path(name: str) -> str:
    directory = Path(name).expanduser()
    return str(directory.resolve()) if directory.is_dir() else name

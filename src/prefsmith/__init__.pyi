# Generated from the exports and their settings by `make stubs`. Do not edit.
"""Curate noisy preference data with a few human labels, and train reward models on it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from prefsmith.annotation.command import AnnotationServer
from prefsmith.annotation.spreadsheets.command import labels
from prefsmith.annotation.status_report import Status, status
from prefsmith.cleaning.command import CleanResult
from prefsmith.cleaning.preview import Preview
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath
from prefsmith.core.pair import Pair
from prefsmith.curation.budgeting.command import Budget
from prefsmith.curation.demo.command import demo
from prefsmith.curation.publishing.command import push
from prefsmith.curation.recipes.command import RecipeResult
from prefsmith.curation.results import CurateResult
from prefsmith.data.conversion import to_dataset
from prefsmith.data.readers.discovery import Inputs
from prefsmith.evaluation.command import Paths
from prefsmith.evaluation.probing.results import ProbeResult
from prefsmith.evaluation.results import EvalResult
from prefsmith.generation.command import GenerateResult
from prefsmith.inference.client.prefsmith_reward import compute_score
from prefsmith.inference.client.reward_client import RewardClient
from prefsmith.inference.ranking import RankResult
from prefsmith.inference.reward_backends import Model
from prefsmith.inference.reward_functions import RewardFunction as _RewardFunction
from prefsmith.inference.reward_model import RewardModel as _RewardModel
from prefsmith.inference.scoring import ScoreResult
from prefsmith.inference.server.command import RewardServer
from prefsmith.judging.command import JudgeResult
from prefsmith.judging.prompt_templates import prompts
from prefsmith.training.run_metadata import TrainResult

__all__ = [
    "Pair",
    "PrefsmithError",
    "RewardClient",
    "RewardFunction",
    "RewardModel",
    "annotate",
    "budget",
    "clean",
    "compute_score",
    "curate",
    "demo",
    "eval",
    "generate",
    "judge",
    "labels",
    "preview",
    "probe",
    "prompts",
    "push",
    "rank",
    "read_pairs",
    "recipe",
    "score",
    "serve",
    "status",
    "to_dataset",
    "train",
]
__version__: str

class RewardFunction(_RewardFunction):
    """A picklable callable for `reward_funcs` of TRL's GRPOTrainer and RLOOTrainer.

    Args:
        model: The URL of a `prefsmith serve` server, a loaded `RewardModel`, or a model to load in this
            process at the first call. An unpickled function loads its model again. It is optional with the
            setting `judge`.
        name: The name under which TRL logs the reward.
        tools: Tool definitions to pass to the chat template.
        unscorable: For a rollout that cannot be scored, such as an overlong one: "raise", "skip" to return
            None, or a number to return as its reward. The default is a server's `--unscorable`, or "raise".
        **settings: Fields of `prefsmith.settings.JudgedRewardSettings`. Not allowed with a URL.

    Attributes:
        unscorable_counts: The number of rollouts that were skipped or given the floor, by reason.
        abstention_counts: The number of the judges' comparisons without a verdict, by reason.

    Raises:
        PrefsmithError: A setting is invalid, is given together with a URL, or differs from a loaded
            model's.
    """

    def __init__(
        self,
        model: StrPath | RewardModel | None = None,
        name: str = "prefsmith",
        tools: Any = None,
        unscorable: str | float | None = None,
        *,
        columns: Mapping[str, str] | list[str] | str = ...,
        winner_values: Any | None = None,
        rating_scale: Any | None = None,
        pairing: Literal["all", "sparse", "best-worst", "none"] = "all",
        cut_off: Literal["drop", "keep"] = "drop",
        min_usable: float = 0.1,
        licences: Mapping[str, str] | list[str] | str = ...,
        dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto",
        device: str = "auto",
        max_tokens: int | None = None,
        pack_tokens: int | None = None,
        trust_remote_code: bool = False,
        reasoning: Literal["keep", "strip"] | None = None,
        normalize: bool = False,
        policy: StrPath | None = None,
        judge: Sequence[StrPath] | StrPath = ...,
        prompts: StrPath | None = None,
        max_cost: float | None = None,
        guideline: StrPath | None = None,
        examples: int = 8,
        measure_on: int = 200,
        sure: float = 0.8,
        embedder: StrPath = "sentence-transformers/all-MiniLM-L6-v2",
        gold: Sequence[StrPath] | StrPath = ...,
        replies: StrPath = ...,
        opponents: int | None = None,
    ) -> None: ...

class RewardModel(_RewardModel):
    """A trained reward model, loaded in this process.

    Args:
        model: A model directory or a Hugging Face Hub id.
        expected_count: The number of conversations that will be scored. On a GPU, the worker processes for a
            large job then start while the model loads, and otherwise at the first large call.
        **settings: Fields of `prefsmith.settings.RolloutSettings`.

    Raises:
        PrefsmithError: A setting is invalid, `model` cannot be loaded as a reward model, or `normalize` is
            set and `model` has no reference statistics.
    """

    def __init__(
        self,
        model: StrPath,
        *,
        expected_count: int = 0,
        dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto",
        device: str = "auto",
        max_tokens: int | None = None,
        pack_tokens: int | None = None,
        trust_remote_code: bool = False,
        reasoning: Literal["keep", "strip"] | None = None,
        normalize: bool = False,
        policy: StrPath | None = None,
    ) -> None: ...

def annotate(
    workspace: StrPath,
    *,
    host: str = "127.0.0.1",
    port: int = 8642,
    lead: str = "lead",
    invite: Sequence[StrPath] | StrPath = ...,
    overlap: float = 0.1,
    votes: int = 2,
    lease_minutes: float = 15,
) -> AnnotationServer:
    """Start the web app for labelling the workspace's queue. This works while `curate` is running.

    Args:
        workspace: The directory that `curate` created.
        **settings: Fields of `prefsmith.settings.AnnotateSettings`.

    Returns:
        The server, with its URL and access links. It runs in a thread until `stop()` is called or a `with`
        block ends.

    Raises:
        PrefsmithError: A setting is invalid, `workspace` is not a workspace or is already being served, or
            the port is unavailable.
    """

def budget(
    workspace: StrPath | None = None,
    *,
    total: float | None = None,
    gold_pairs: int | None = None,
    silver_pairs: int | None = None,
    pool_pairs: int | None = None,
    gold_price: float = 0.5,
    silver_price: float = 0.05,
    pool_price: float = 0.01,
    gold_share: float = 0.2,
    target: float | None = None,
    stop_below: float = 0.3,
) -> Budget:
    """Compute the cost of given pair counts, or allocate a `total` to gold, silver and stage 2, in order.

    Args:
        workspace: A `curate` workspace, whose learning curves, pool size and yield inform the plan.
        **settings: Fields of `prefsmith.settings.BudgetSettings`.

    Returns:
        The pair count and cost of each stage, the expected number of curated pairs, and advice in `notes`.

    Raises:
        PrefsmithError: There is no total, pair count or workspace; `target` is given without a learning
            curve; or `total` does not cover the required gold and silver pairs.
    """

def clean(
    inputs: Inputs,
    output: StrPath | None = None,
    against: Inputs | None = None,
    *,
    columns: Mapping[str, str] | list[str] | str = ...,
    winner_values: Any | None = None,
    rating_scale: Any | None = None,
    pairing: Literal["all", "sparse", "best-worst", "none"] = "all",
    cut_off: Literal["drop", "keep"] = "drop",
    min_usable: float = 0.1,
    licences: Mapping[str, str] | list[str] | str = ...,
    ngram: int = 13,
    match: Literal["prompts", "pairs"] = "prompts",
    seed: int = 0,
    split_by: Literal["first-turn", "history"] = "first-turn",
    workers: int | None = None,
    ray: str | None = None,
    dedup: Literal["near", "exact"] = "near",
    similarity: float = 0.9,
    cycles: Literal["drop", "keep"] = "drop",
    pii: Literal["flag", "redact", "drop", "off"] = "flag",
    pii_grade: int = 1,
    format: Literal["trl", "sharegpt", "openai", "ab", "kto"] = "trl",
    test_output: StrPath | None = None,
    test_share: float = 0.1,
    judge: Sequence[StrPath] | StrPath = ...,
    prompts: StrPath | None = None,
    max_cost: float | None = None,
    unpaired: Literal["auto", "keep", "drop"] = "auto",
    review: Literal["both", "pii", "contamination"] = "both",
) -> CleanResult:
    """Validate, deduplicate and decontaminate pairs and unpaired feedback, and scan for personal data.

    Args:
        inputs: Files, directories, Hub data sets or in-memory rows.
        output: The file for the kept pairs. The dropped rows with their reasons, and a data set card,
            are written next to it. If None, the result holds the pairs and the dropped rows.
        against: Benchmark names, or other inputs with prompts. Pairs that overlap them are dropped.
        **settings: Fields of `prefsmith.settings.CleanSettings`.

    Returns:
        The row counts, a profile of the kept pairs, and the paths that were written.

    Raises:
        PrefsmithError: A setting or an input is invalid, an output would overwrite an input, or less
            than `min_usable` of the rows are usable. Existing outputs are then unchanged.
    """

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
    columns: Mapping[str, str] | list[str] | str = ...,
    winner_values: Any | None = None,
    rating_scale: Any | None = None,
    pairing: Literal["all", "sparse", "best-worst", "none"] = "all",
    cut_off: Literal["drop", "keep"] = "drop",
    min_usable: float = 0.1,
    licences: Mapping[str, str] | list[str] | str = ...,
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto",
    device: str = "auto",
    max_tokens: int | None = None,
    pack_tokens: int | None = None,
    trust_remote_code: bool = False,
    reasoning: Literal["keep", "strip"] | None = None,
    loss: Literal[
        "bradley-terry",
        "temperature",
        "focal",
        "focal-penalty",
        "hinge",
        "tempered-log",
        "margin-mse",
        "cross-entropy",
    ] = "bradley-terry",
    temperature: float = 1,
    gamma: float = 2,
    margin: float = 1,
    tempering: float = -1,
    centring: float = 0,
    labels: Literal["soft", "hard"] = "soft",
    seed: int = 0,
    split_by: Literal["first-turn", "history"] = "first-turn",
    probes: Sequence[StrPath] | StrPath = ...,
    skip_probe: Sequence[StrPath] | StrPath = ...,
    debias: bool = False,
    preset: Literal["paper", "skywork-v1", "v2-dev", "v2-final"] | None = None,
    epochs: int = 1,
    batch_size: int = 32,
    learning_rate: float | None = None,
    schedule: Literal["linear", "cosine", "constant"] = "linear",
    warmup_share: float = 0.05,
    optimizer: Literal["adamw", "adafactor"] = "adamw",
    weight_decay: float = 0.001,
    lora_rank: int = 16,
    shard: bool = False,
    benchmark: Sequence[StrPath] | StrPath = ...,
    against: Sequence[StrPath] | StrPath = ...,
    checkpoint_minutes: float = 10,
    cache: StrPath | None = None,
    verifier: StrPath | Callable[..., Any] | None = None,
    reference: str | None = None,
    verifier_timeout: float = 10.0,
    judge: Sequence[StrPath] | StrPath = ...,
    prompts: StrPath | None = None,
    max_cost: float | None = None,
    guideline: StrPath | None = None,
    examples: int = 8,
    measure_on: int = 200,
    sure: float = 0.8,
    embedder: StrPath = "sentence-transformers/all-MiniLM-L6-v2",
    batch: StrPath | None = None,
    rounds: int | None = None,
    select: Literal["informative", "suspects", "paper", "random"] = "informative",
    round_size: int | None = None,
    queue_size: int = 100,
    audit_share: float = 0.2,
    wait: bool = True,
    min_gain: float = 0.1,
    patience: int = 3,
    protocol: Literal["vllm", "sglang", "openrlhf"] = "vllm",
    rule: Literal["calibrated", "paper"] = "calibrated",
    keep_precision: float = 0.92,
    flip_precision: float = 0.93,
    recycle: bool = False,
    gold_is_random: bool | None = None,
    filter_model: Sequence[StrPath] | StrPath = ...,
    filter_scores: Sequence[StrPath] | StrPath = ...,
    filter_pairs: int = 20000,
    train_pairs: int | None = None,
    judged_pairs: int | None = None,
    verify: int | None = None,
    ablate: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    tune: Literal["full", "lora", "head"] | None = None,
    folds: int = 5,
    test_share: float = 0.25,
    probe_pairs: int = 100,
    filter_tune: Literal["full", "lora", "head"] | None = None,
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

def eval(
    model: Model | Sequence[Model] = (),
    benchmark: Inputs = (),
    *,
    scores: Paths = (),
    output: StrPath = ...,
    columns: Mapping[str, str] | list[str] | str = ...,
    winner_values: Any | None = None,
    rating_scale: Any | None = None,
    pairing: Literal["all", "sparse", "best-worst", "none"] = "all",
    cut_off: Literal["drop", "keep"] = "drop",
    min_usable: float = 0.1,
    licences: Mapping[str, str] | list[str] | str = ...,
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto",
    device: str = "auto",
    max_tokens: int | None = None,
    pack_tokens: int | None = None,
    trust_remote_code: bool = False,
    reasoning: Literal["keep", "strip"] | None = None,
    normalize: bool = False,
    protocol: Literal["vllm", "sglang", "openrlhf"] = "vllm",
    judge: Sequence[StrPath] | StrPath = ...,
    prompts: StrPath | None = None,
    max_cost: float | None = None,
) -> EvalResult:
    """Evaluate models, servers, judges or score files on benchmarks, and compare each with the first.

    Args:
        model: One or more of: a model directory, a Hugging Face Hub id, `URL`, `MODEL@URL`, or a
            `RewardModel`, which keeps the settings that it was loaded with.
        benchmark: One or more of: a benchmark's name, `all`, `NAME=PATH`, preference pairs or unpaired
            feedback.
        scores: Files of precomputed rewards, with one row per benchmark row.
        output: The directory for the report and the reward cache. A cached reward is not computed again.
        **settings: Fields of `prefsmith.settings.EvalSettings`.

    Returns:
        Each model's scores with confidence intervals, and the path of the report.

    Raises:
        PrefsmithError: A setting is invalid, an input cannot be read, `output` holds unrelated files, or no
            benchmark has a row that can be scored.
    """

def generate(
    prompts: Inputs,
    policy: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto",
    device: str = "auto",
    max_tokens: int | None = None,
    pack_tokens: int | None = None,
    trust_remote_code: bool = False,
    samples: int = 4,
    temperature: float = 1,
    top_p: float | None = None,
    max_reply_tokens: int | None = None,
    seed: int = 0,
    system: str | None = None,
    extra_body: str | dict[str, Any] = ...,
    verifier: StrPath | Callable[..., Any] | None = None,
    reference: str | None = None,
    verifier_timeout: float = 10.0,
    columns: Mapping[str, str] | list[str] | str = ...,
    max_cost: float | None = None,
    batch: StrPath | None = None,
    replies: StrPath | None = None,
    dry_run: bool = False,
) -> GenerateResult:
    """Sample responses to each prompt, and write rows with `prompt` and `responses`.

    Samples are stored as they arrive. The same call resumes an interrupted run, and a call with more
    samples, policies or prompts requests only the new ones.

    Args:
        prompts: Files, Hub data sets or rows with a prompt column, a .txt file with one prompt per line, or
            a list of strings or of conversations.
        policy: One or more models, each as `MODEL[@URL][,OPTION=VALUE...]`.
        output: The file to write, in the order of `prompts`.
        **settings: Fields of `prefsmith.settings.GenerateSettings`.

    Returns:
        Counts of responses and of missing samples, and costs. With `dry_run`, only the prompt count and the
        cost estimate.

    Raises:
        PrefsmithError: An input or setting is invalid, a server fails persistently, or there is no response.
    """

def judge(
    data: Inputs,
    judge: StrPath | Sequence[StrPath] = (),
    output: StrPath | None = None,
    *,
    gold: Inputs | None = None,
    columns: Mapping[str, str] | list[str] | str = ...,
    winner_values: Any | None = None,
    rating_scale: Any | None = None,
    pairing: Literal["all", "sparse", "best-worst", "none"] = "all",
    cut_off: Literal["drop", "keep"] = "drop",
    min_usable: float = 0.1,
    licences: Mapping[str, str] | list[str] | str = ...,
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto",
    device: str = "auto",
    max_tokens: int | None = None,
    pack_tokens: int | None = None,
    trust_remote_code: bool = False,
    verifier: StrPath | Callable[..., Any] | None = None,
    reference: str | None = None,
    verifier_timeout: float = 10.0,
    prompts: StrPath | None = None,
    max_cost: float | None = None,
    guideline: StrPath | None = None,
    examples: int = 8,
    measure_on: int = 200,
    sure: float = 0.8,
    embedder: StrPath = "sentence-transformers/all-MiniLM-L6-v2",
    batch: StrPath | None = None,
    attributes: bool | None = None,
    check: bool = False,
    replies: StrPath | None = None,
    dry_run: bool = False,
) -> JudgeResult:
    """Label pairs with a `verifier`, and those that it leaves undecided with LLM judges.

    The output is training data: an unlabelled pair gets its winner as `chosen`, or is left out. A labelled
    pair gets a `verdict`, and only the verifier replaces its label. Replies are stored as they arrive, so the
    same call resumes an interrupted run.

    Args:
        data: The pairs or response lists to judge, labelled or not.
        judge: The judges, each as `MODEL[@URL][,OPTION=VALUE...]`. Optional with a `verifier`.
        output: The file to write, in the order of `data`.
        gold: Human-labelled pairs, which provide few-shot examples and determine the judges' weights.
        **settings: Fields of `prefsmith.settings.JudgeSettings`.

    Returns:
        Verdict counts, each judge's accuracy on `gold`, and costs. With `dry_run`, only the pair count, the
        verifier's counts and the cost estimate.

    Raises:
        PrefsmithError: An input or setting is invalid, or a server or the verifier fails persistently.
    """

def preview(
    inputs: Inputs,
    *,
    columns: Mapping[str, str] | list[str] | str = ...,
    winner_values: Any | None = None,
    rating_scale: Any | None = None,
    pairing: Literal["all", "sparse", "best-worst", "none"] = "all",
    cut_off: Literal["drop", "keep"] = "drop",
    min_usable: float = 0.1,
    licences: Mapping[str, str] | list[str] | str = ...,
    ngram: int = 13,
    match: Literal["prompts", "pairs"] = "prompts",
    seed: int = 0,
    split_by: Literal["first-turn", "history"] = "first-turn",
    workers: int | None = None,
    ray: str | None = None,
    dedup: Literal["near", "exact"] = "near",
    similarity: float = 0.9,
    cycles: Literal["drop", "keep"] = "drop",
    pii: Literal["flag", "redact", "drop", "off"] = "flag",
    pii_grade: int = 1,
    format: Literal["trl", "sharegpt", "openai", "ab", "kto"] = "trl",
    test_output: StrPath | None = None,
    test_share: float = 0.1,
    judge: Sequence[StrPath] | StrPath = ...,
    prompts: StrPath | None = None,
    max_cost: float | None = None,
    unpaired: Literal["auto", "keep", "drop"] = "auto",
    review: Literal["both", "pii", "contamination"] = "both",
) -> Preview:
    """Show how `clean` reads the first rows of each input. Nothing is written, and no judge is called.

    Args:
        inputs: Files, directories, Hub data sets or in-memory rows.
        **settings: Fields of `prefsmith.settings.CleanSettings`. Those for reading and `pii` have an effect.

    Raises:
        PrefsmithError: A setting or an input is invalid, or the columns of an input are ambiguous.
    """

def probe(
    model: Model,
    data: Inputs,
    output: StrPath = ...,
    *,
    columns: Mapping[str, str] | list[str] | str = ...,
    winner_values: Any | None = None,
    rating_scale: Any | None = None,
    pairing: Literal["all", "sparse", "best-worst", "none"] = "all",
    cut_off: Literal["drop", "keep"] = "drop",
    min_usable: float = 0.1,
    licences: Mapping[str, str] | list[str] | str = ...,
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto",
    device: str = "auto",
    max_tokens: int | None = None,
    pack_tokens: int | None = None,
    trust_remote_code: bool = False,
    reasoning: Literal["keep", "strip"] | None = None,
    normalize: bool = False,
    protocol: Literal["vllm", "sglang", "openrlhf"] = "vllm",
    probes: Sequence[StrPath] | StrPath = ...,
    skip_probe: Sequence[StrPath] | StrPath = ...,
    probe_pairs: int = 300,
    search_steps: int = 4,
    seed: int = 0,
) -> ProbeResult:
    """Edit responses in ways that add no quality, and measure how the model's rewards change.

    Args:
        model: A model directory, a Hugging Face Hub id, `URL`, `MODEL@URL`, or a `RewardModel`.
        data: Preference pairs that the model was not trained on.
        output: The directory for the report and the reward cache. A rerun reuses a local model's rewards.
        **settings: Fields of `prefsmith.settings.ProbeSettings`.

    Returns:
        Each probe's reward shift and flip rate, and whether the model passed.

    Raises:
        PrefsmithError: A setting is invalid, an input cannot be read, `output` holds unrelated files, or the
            model ranks too few of the pairs rightly.
    """

def rank(
    model: StrPath | RewardModel,
    data: Inputs,
    output: StrPath | None = None,
    *,
    columns: Mapping[str, str] | list[str] | str = ...,
    winner_values: Any | None = None,
    rating_scale: Any | None = None,
    pairing: Literal["all", "sparse", "best-worst", "none"] = "all",
    cut_off: Literal["drop", "keep"] = "drop",
    min_usable: float = 0.1,
    licences: Mapping[str, str] | list[str] | str = ...,
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto",
    device: str = "auto",
    max_tokens: int | None = None,
    pack_tokens: int | None = None,
    trust_remote_code: bool = False,
    reasoning: Literal["keep", "strip"] | None = None,
    normalize: bool = False,
    pairs_output: StrPath | None = None,
) -> RankResult:
    """Give each prompt of `data` a row with its `responses`, their `scores` and the index of the `best`.

    Args:
        model: A reward model directory, a Hugging Face Hub id or a `RewardModel`.
        data: Rows with a prompt and a list of responses, as paths or in-memory rows.
        output: The file to write. Its extension selects the format. If None, the rows stay in memory.
        **settings: Fields of `prefsmith.settings.RankSettings`.

    Returns:
        Counts of the prompts, responses and best-worst pairs. Its `to_arrow` and `to_pandas` return the rows.

    Raises:
        PrefsmithError: A setting is invalid, `model` or `data` cannot be read, no prompt can be scored, or
            `pairs_output` is set and would be empty.
    """

def read_pairs(
    inputs: Inputs,
    undecided: bool = False,
    unpaired: bool = False,
    *,
    columns: Mapping[str, str] | list[str] | str = ...,
    winner_values: Any | None = None,
    rating_scale: Any | None = None,
    pairing: Literal["all", "sparse", "best-worst", "none"] = "all",
    cut_off: Literal["drop", "keep"] = "drop",
    min_usable: float = 0.1,
    licences: Mapping[str, str] | list[str] | str = ...,
) -> Iterator[Pair]:
    """Read preference pairs, detecting the file format and the schema.

    Args:
        inputs: A file, a directory, a glob pattern, a Hub dataset id, a `datasets.Dataset`, a data frame,
            an Arrow table or a list of rows; or a list of these.
        undecided: Also yield ties and unlabelled pairs, which have a `status`. Otherwise they are skipped
            and counted in a warning.
        unpaired: Also yield ratings that give no pair with a winner, with the `status` "unpaired".
        **settings: Fields of `prefsmith.settings.ReadSettings`, such as `columns` and `pairing`.

    Returns:
        A lazy iterator over the pairs, in input order.

    Raises:
        PrefsmithError: A setting is invalid, or an input is missing, empty or ambiguous. Also raised
            during iteration, at the first unreadable row.
    """

def recipe(
    recipe: StrPath,
    output: StrPath,
    inputs: Mapping[str, Inputs] | None = None,
    model: StrPath | None = None,
    reward_model: StrPath | None = None,
    *,
    seed: int = 0,
    split_by: Literal["first-turn", "history"] = "first-turn",
    workers: int | None = None,
    ray: str | None = None,
    dedup: Literal["near", "exact"] = "near",
    similarity: float = 0.9,
    cycles: Literal["drop", "keep"] = "drop",
    pii: Literal["flag", "redact", "drop", "off"] = "flag",
    pii_grade: int = 1,
    format: Literal["trl", "sharegpt", "openai", "ab", "kto"] = "trl",
    test_output: StrPath | None = None,
    test_share: float = 0.1,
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

def score(
    model: StrPath | RewardModel,
    data: Inputs,
    output: StrPath | None = None,
    *,
    columns: Mapping[str, str] | list[str] | str = ...,
    winner_values: Any | None = None,
    rating_scale: Any | None = None,
    pairing: Literal["all", "sparse", "best-worst", "none"] = "all",
    cut_off: Literal["drop", "keep"] = "drop",
    min_usable: float = 0.1,
    licences: Mapping[str, str] | list[str] | str = ...,
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto",
    device: str = "auto",
    max_tokens: int | None = None,
    pack_tokens: int | None = None,
    trust_remote_code: bool = False,
    reasoning: Literal["keep", "strip"] | None = None,
    normalize: bool = False,
) -> ScoreResult:
    """Add the columns `score_chosen` and `score_rejected` to the pairs of `data`, in order.

    A single response, rated or not, gets its reward as `score_chosen`, and a null `score_rejected`.
    If `model` was trained on any of the pairs, a Boolean column `trained_on` marks them.

    Args:
        model: A reward model directory, a Hugging Face Hub id or a `RewardModel`.
        data: Preference pairs or unpaired feedback, as paths or in-memory rows.
        output: The file to write. Its extension selects the format. If None, the rows stay in memory.
        **settings: Fields of `prefsmith.settings.ScoreSettings`.

    Returns:
        Row counts and the model's accuracy or AUC. Its `to_arrow` and `to_pandas` return the scored rows.

    Raises:
        PrefsmithError: A setting is invalid, `model` or `data` cannot be read, or no pair can be scored.
    """

def serve(
    model: StrPath | None = None,
    *,
    columns: Mapping[str, str] | list[str] | str = ...,
    winner_values: Any | None = None,
    rating_scale: Any | None = None,
    pairing: Literal["all", "sparse", "best-worst", "none"] = "all",
    cut_off: Literal["drop", "keep"] = "drop",
    min_usable: float = 0.1,
    licences: Mapping[str, str] | list[str] | str = ...,
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto",
    device: str = "auto",
    max_tokens: int | None = None,
    pack_tokens: int | None = None,
    trust_remote_code: bool = False,
    reasoning: Literal["keep", "strip"] | None = None,
    normalize: bool = False,
    policy: StrPath | None = None,
    judge: Sequence[StrPath] | StrPath = ...,
    prompts: StrPath | None = None,
    max_cost: float | None = None,
    guideline: StrPath | None = None,
    examples: int = 8,
    measure_on: int = 200,
    sure: float = 0.8,
    embedder: StrPath = "sentence-transformers/all-MiniLM-L6-v2",
    gold: Sequence[StrPath] | StrPath = ...,
    replies: StrPath = ...,
    opponents: int | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    open_access: bool = False,
    max_body_mb: float = 32,
    max_queue: int = 10000,
    unscorable: str | float = "raise",
    cache_gb: float | None = None,
) -> RewardServer:
    """Serve the rewards of `model`, of judges, or of both over HTTP, in a background thread.

    Args:
        model: A reward model directory or a Hugging Face Hub id. It is optional with the setting `judge`.
        **settings: Fields of `prefsmith.settings.ServeSettings`.

    Returns:
        The server, once it accepts requests. Call its `stop`, or use it as a context manager.

    Raises:
        PrefsmithError: A setting is invalid, `model` cannot be loaded, the port is unavailable, or `host` is
            not a loopback address and neither PREFSMITH_API_KEY nor `open_access` is set.
    """

def train(
    data: Inputs,
    model: StrPath,
    output: StrPath,
    *,
    columns: Mapping[str, str] | list[str] | str = ...,
    winner_values: Any | None = None,
    rating_scale: Any | None = None,
    pairing: Literal["all", "sparse", "best-worst", "none"] = "all",
    cut_off: Literal["drop", "keep"] = "drop",
    min_usable: float = 0.1,
    licences: Mapping[str, str] | list[str] | str = ...,
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto",
    device: str = "auto",
    max_tokens: int | None = None,
    pack_tokens: int | None = None,
    trust_remote_code: bool = False,
    reasoning: Literal["keep", "strip"] | None = None,
    loss: Literal[
        "bradley-terry",
        "temperature",
        "focal",
        "focal-penalty",
        "hinge",
        "tempered-log",
        "margin-mse",
        "cross-entropy",
    ] = "bradley-terry",
    temperature: float = 1,
    gamma: float = 2,
    margin: float = 1,
    tempering: float = -1,
    centring: float = 0,
    labels: Literal["soft", "hard"] = "soft",
    seed: int = 0,
    split_by: Literal["first-turn", "history"] = "first-turn",
    probes: Sequence[StrPath] | StrPath = ...,
    skip_probe: Sequence[StrPath] | StrPath = ...,
    debias: bool = False,
    preset: Literal["skywork-v1", "v2-dev", "v2-final"] | None = None,
    epochs: int = 1,
    batch_size: int = 32,
    learning_rate: float | None = None,
    schedule: Literal["linear", "cosine", "constant"] = "linear",
    warmup_share: float = 0.05,
    optimizer: Literal["adamw", "adafactor"] = "adamw",
    weight_decay: float = 0.001,
    lora_rank: int = 16,
    shard: bool = False,
    benchmark: Sequence[StrPath] | StrPath = ...,
    against: Sequence[StrPath] | StrPath = ...,
    checkpoint_minutes: float = 10,
    cache: StrPath | None = None,
    tune: Literal["full", "lora", "head"] = "full",
    normalize_to: StrPath | None = None,
    report_to: Literal["tensorboard", "wandb"] | None = None,
    validation_share: float = 0.1,
) -> TrainResult:
    """Train a reward model and export it as a transformers sequence classifier.

    An interrupted run resumes from its last checkpoint. Under torchrun, every process must call this.

    Args:
        data: Preference pairs, unpaired feedback or both: paths, Hub dataset ids, or rows in memory.
        model: The base model's directory or Hub id.
        output: The directory to export to. It must be new, empty, or the output of an earlier `train`.
        **settings: Fields of `prefsmith.settings.TrainSettings`.

    Returns:
        Row counts, validation accuracy or AUC, and benchmark results.

    Raises:
        PrefsmithError: A setting is invalid, the data or the model cannot be read, too few rows are usable,
            all have one rating, `output` contains other files, the job does not fit in memory, the loss is
            not finite, or the export fails verification.
    """

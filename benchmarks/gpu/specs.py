"""The model shapes and the workload sizes of the GPU benchmark."""

from dataclasses import dataclass, replace

from benchmarks.model.workload import QWEN3_SHAPE


@dataclass(frozen=True)
class WorkloadSize:
    row_count: int
    tuning_row_count: int
    batch_sizes: tuple[int, ...]  # The baselines' candidates: conversations in scoring, pairs in training.


@dataclass(frozen=True)
class ModelSpec:
    name: str
    shape: dict[str, int]  # Fields of `Qwen3Config`.
    tune: str
    # By data set: "short" has multi-turn prompts and short responses, and "long" has long responses.
    scoring_sizes: dict[str, WorkloadSize]
    training_sizes: dict[str, WorkloadSize]
    served_prompt_count: int


SMALL_MODEL = ModelSpec(
    name="Qwen3-0.6B",
    shape=QWEN3_SHAPE,
    tune="full",
    scoring_sizes={
        "short": WorkloadSize(2312, 384, (32, 64, 128)),
        "long": WorkloadSize(600, 96, (8, 16, 32)),
    },
    training_sizes={"short": WorkloadSize(384, 96, (4, 8, 16)), "long": WorkloadSize(128, 32, (2, 4))},
    served_prompt_count=24,
)
LARGE_MODEL = ModelSpec(
    name="Qwen3-8B",
    shape=QWEN3_SHAPE
    | {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36, "num_attention_heads": 32},
    tune="lora",  # Full tuning needs 128 GB before activations.
    scoring_sizes={"short": WorkloadSize(384, 48, (8, 32)), "long": WorkloadSize(128, 24, (2, 8))},
    training_sizes={"short": WorkloadSize(96, 16, (2, 4))},
    served_prompt_count=8,
)


def shrink_model_spec(spec):
    """Return a version of `spec` that runs on a CPU in seconds."""
    size = WorkloadSize(row_count=4, tuning_row_count=2, batch_sizes=(1, 2))
    tiny_shape = {"vocab_size": 8192, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    return replace(
        spec,
        name=f"miniature {spec.name}",
        shape=spec.shape | tiny_shape | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8},
        scoring_sizes=dict.fromkeys(spec.scoring_sizes, size),
        training_sizes=dict.fromkeys(spec.training_sizes, size),
        served_prompt_count=1,
    )

"""Settings for `train` and `curate`."""

import logging
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from prefsmith.core.settings.base import InputName, InputNames, Settings, UserPath
from prefsmith.core.settings.cluster import ClusterSettings
from prefsmith.core.settings.data import ReadSettings, SplitSettings
from prefsmith.core.settings.decisions import DecisionSettings
from prefsmith.core.settings.labelling import RoundSettings
from prefsmith.core.settings.model import ModelSettings
from prefsmith.core.settings.probing import DebiasSettings

Tune = Literal["full", "lora", "head"]
Loss = Literal[
    "bradley-terry",
    "temperature",
    "focal",
    "focal-penalty",
    "hinge",
    "tempered-log",
    "margin-mse",
    "cross-entropy",
]

# The presets' learning rates depend on the model's size, so the trainer defines them.
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {"rule": "paper", "select": "paper"},
    "skywork-v1": {"epochs": 2, "batch_size": 128, "schedule": "cosine"},
    "v2-dev": {"epochs": 1, "batch_size": 256, "schedule": "linear"},
    "v2-final": {"epochs": 1, "batch_size": 10_240, "schedule": "constant", "warmup_share": 0},
}
_V2_MAX_TOKENS = 16_384

# Settings that do not affect the model that is trained on a given set of examples.
RESULT_INDEPENDENT_SETTINGS = {
    *("cache", "device", "pack_tokens", "checkpoint_minutes", "shard"),
    *("report_to", "normalize_to", "benchmark", "against"),
}

DEFAULT_DEMO_DIRECTORY = Path("prefsmith-demo")


class LossSettings(Settings):
    loss: Loss = Field(
        "bradley-terry", description="Loss function for pairs: one of the eight that Skywork-Reward compares."
    )
    temperature: float = Field(
        1, gt=0, description="Divisor of the reward difference, with --loss temperature."
    )
    gamma: float = Field(2, ge=0, description="Exponent of the two focal losses.")
    margin: float = Field(1, ge=0, description="Target reward difference of the hinge and margin-mse losses.")
    tempering: float = Field(-1, le=1, description="Parameter t of the tempered-log loss.")
    centring: float = Field(
        0, ge=0, description="Weight of the penalty (chosen + rejected)^2, which centres rewards on 0."
    )
    labels: Literal["soft", "hard"] = Field(
        "soft", description="soft trains on the fraction of votes, for pairs that have one."
    )


class LearningSettings(DebiasSettings, SplitSettings, LossSettings, ModelSettings, ReadSettings):
    """Settings that `train` and `curate` share. The optimizer settings do not apply to --tune head."""

    preset: Literal["skywork-v1", "v2-dev", "v2-final"] | None = Field(
        None, description="A paper's epochs, batch size, learning rate and schedule. Other flags override it."
    )
    epochs: int = Field(1, ge=1, description="Number of passes over the training data.")
    batch_size: int = Field(
        32, ge=1, description="Pairs or unpaired rows per optimizer step, summed over all processes."
    )
    learning_rate: float | None = Field(
        None,
        gt=0,
        description="Peak learning rate. Default: 0.02 / the model's hidden size, and 10 times that for "
        "lora.",
    )
    schedule: Literal["linear", "cosine", "constant"] = Field(
        "linear", description="Learning rate schedule after the warm-up."
    )
    warmup_share: float = Field(
        0.05, ge=0, lt=1, description="Fraction of the steps used for learning rate warm-up."
    )
    optimizer: Literal["adamw", "adafactor"] = Field(
        "adamw",
        description="adafactor halves the memory of --tune full, and has no momentum.",
        # Cache keys that were stored without this setting stay valid.
        exclude_if=lambda name: name == "adamw",
    )
    weight_decay: float = Field(1e-3, ge=0, description="Decoupled weight decay.")
    lora_rank: int = Field(16, ge=1, description="Rank of the adapters, with --tune lora.")
    shard: bool = Field(False, description="Under torchrun, shard the weights across processes with FSDP2.")
    benchmark: InputNames = Field(
        [],
        description="Benchmark, as in `eval`, to decontaminate the data against and to evaluate on at the "
        "end.",
    )
    against: InputNames = Field(
        [], description="Benchmark or file of prompts to decontaminate the data against, without evaluating."
    )
    checkpoint_minutes: float = Field(
        10, ge=0, description="Minutes between the checkpoints that a run resumes from."
    )
    cache: UserPath | None = Field(
        None, description="Directory in which --tune head caches features, to share them between runs."
    )

    def get_token_limit(self, model_limit: int) -> int:
        is_v2 = self.preset in ("v2-dev", "v2-final")
        return super().get_token_limit(min(model_limit, _V2_MAX_TOKENS) if is_v2 else model_limit)

    def warn_if_shard_ineffective(self, world_size: int) -> None:
        """Warn instead of raising, since a workspace that stores --shard can resume in one process."""
        if self.shard and world_size == 1:
            logging.getLogger("prefsmith").warning(
                "--shard has no effect in one process, which holds the whole model. To shard, start with "
                "`torchrun --nproc-per-node GPU_COUNT -m prefsmith`."
            )

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return PRESETS.get(str(values.get("preset")), {}) | values

    @model_validator(mode="after")
    def _validate_loss(self) -> Self:
        if getattr(self, "tune", None) == "head" and (self.loss != "bradley-terry" or self.centring):
            raise ValueError(
                "--tune head supports only the bradley-terry loss without --centring. Use --tune full or lora"
            )
        return self


class TrainSettings(LearningSettings):
    tune: Tune = Field("full", description="Train all weights, LoRA adapters, or only the reward head.")
    normalize_to: InputName | None = Field(
        None,
        description="Reference data. The mean and standard deviation of their rewards are saved with the "
        "model.",
    )
    report_to: Literal["tensorboard", "wandb"] | None = Field(
        None, description="Also log metrics to this tracker."
    )
    validation_share: float = Field(
        0.1, ge=0, le=0.5, description="Fraction of the prompts held out to select the best checkpoint."
    )


class CurateSettings(ClusterSettings, DecisionSettings, RoundSettings, LearningSettings):
    tune: Tune | None = Field(
        None,
        description="Train all weights, LoRA adapters, or only reward heads. Default: full with a GPU, head "
        "without.",
    )
    folds: int = Field(
        5,
        ge=3,
        le=20,
        description="Number of folds for cross-fitting, in which each pair is scored by a model that did not "
        "train on its prompt.",
    )
    test_share: float = Field(
        0.25, gt=0, le=0.5, description="Fraction of the gold prompts held out for testing, without --test."
    )
    probe_pairs: int = Field(
        100,
        ge=0,
        description="Number of test pairs on which the final models are probed. 0 skips the probes.",
    )
    filter_tune: Tune | None = Field(
        None,
        description="Training mode of the two models that filter the pool. Default: head, and with --tune "
        "full or lora also a fine-tuned filter, if it fits the token budget and gold supports it.",
    )
    preset: Literal["paper", "skywork-v1", "v2-dev", "v2-final"] | None = Field(  # type: ignore[assignment]
        None,
        description="paper means --rule paper --select paper. The others set a paper's epochs, batch size, "
        "learning rate and schedule. Other flags override it.",
    )

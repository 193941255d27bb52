"""Settings for running a model."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from prefsmith.core.settings.base import InputName, Settings, UserPath
from prefsmith.core.settings.data import ReadSettings

DtypeName = Literal["auto", "float32", "bfloat16", "int8"]
ReasoningMode = Literal["keep", "strip"]


def _normalize_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name.lower()):
        raise ValueError("give auto, cpu, cuda, or one GPU as cuda:N")
    return name.lower()


class RuntimeSettings(Settings):
    """How any model runs, be it a reward model or a judge."""

    dtype: DtypeName = Field(
        "auto",
        description="Precision of matrix multiplications. auto is bfloat16 if the hardware supports it. "
        "int8 is faster than float32 on an x86 CPU, is approximate, and cannot fine-tune.",
    )
    device: Annotated[str, AfterValidator(_normalize_device)] = Field(
        "auto", description="cpu, cuda, or one GPU as cuda:N. auto is cuda if a GPU is available."
    )
    max_tokens: int | None = Field(
        None,
        ge=1,
        description="Longer conversations are excluded and counted, not truncated. Default: the model's "
        "limit.",
    )
    pack_tokens: int | None = Field(
        None, ge=1, description="Maximum tokens per forward pass. Default: 2048 on a CPU, 16384 on a GPU."
    )
    trust_remote_code: bool = Field(False, description="Allow the model's custom code to run.")

    @model_validator(mode="after")
    def _validate_dtype(self) -> Self:
        for name in ("tune", "filter_tune"):
            if self.dtype == "int8" and getattr(self, name, None) in ("full", "lora"):
                flag = "--" + name.replace("_", "-")
                raise ValueError(f"--dtype int8 cannot fine-tune. Use {flag} head, or another --dtype")
        return self

    def get_token_limit(self, model_limit: int) -> int:
        """Return --max-tokens, or `model_limit` if it is not set."""
        return self.max_tokens or model_limit


class ModelSettings(RuntimeSettings):
    reasoning: ReasoningMode | None = Field(
        None,
        description="Whether the reward model sees a response's thinking. Default: the value that the model "
        "was trained with, or else what its chat template does.",
    )


class RewardSettings(ModelSettings):
    normalize: bool = Field(
        False, description="Standardize rewards with the statistics saved by train's --normalize-to."
    )


class RolloutSettings(RewardSettings):
    policy: InputName | None = Field(
        None, description="Policy model whose chat template was used to format input texts."
    )


class ScoreSettings(RewardSettings, ReadSettings):
    pass


class RankSettings(ScoreSettings):
    pairs_output: UserPath | None = Field(
        None, description="Output file with each prompt's best and worst response as a pair."
    )

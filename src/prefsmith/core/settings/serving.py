"""Settings for `serve` and `RewardFunction`."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.base import InputNames, UserPath
from prefsmith.core.settings.data import ReadSettings
from prefsmith.core.settings.labelling import EnsembleSettings
from prefsmith.core.settings.model import RolloutSettings


def _to_text(value: str | float) -> str:
    return str(value)


class JudgedRewardSettings(EnsembleSettings, RolloutSettings, ReadSettings):
    """Settings for rewards from a model, from judges, or from both."""

    gold: InputNames = Field(
        [], description="Pairs with trusted labels, for few-shot examples and judge weights."
    )
    replies: UserPath = Field(Path("prefsmith-replies.sqlite"), description="Cache file of judge responses.")
    opponents: int | None = Field(
        None,
        ge=2,
        description="Maximum number of rollouts that judges compare each rollout with. Default: log2 of the "
        "prompt's rollout count, and at least 2.",
    )

    def check_reward_sources(self, has_model: bool) -> None:
        """Raise `PrefsmithError` if a setting needs a model or a judge that is missing."""
        if not (has_model or self.judge):
            raise PrefsmithError("Give a reward model, a --judge, or both.")
        if self.normalize and not has_model:
            raise PrefsmithError("--normalize needs a reward model. Give one, or omit --normalize.")
        judge_names = JudgedRewardSettings.model_fields.keys() - RolloutSettings.model_fields.keys()
        if not self.judge and (names := self.model_dump(include=judge_names, exclude_defaults=True)):
            raise PrefsmithError(f"--{min(names).replace('_', '-')} applies to judges. Add a --judge.")


class ServeSettings(JudgedRewardSettings):
    host: str = Field(
        "127.0.0.1", description="Address to listen on. A non-loopback address requires PREFSMITH_API_KEY."
    )
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on. 0 selects a free port.")
    open_access: bool = Field(False, description="Allow a non-loopback --host without an API key.")
    max_body_mb: float = Field(
        32, gt=0, description="Maximum request size in MB. Larger requests get HTTP 413."
    )
    max_queue: int = Field(
        10_000, ge=1, description="Maximum number of queued conversations. Further requests get HTTP 429."
    )
    unscorable: Annotated[str, BeforeValidator(_to_text)] = Field(
        "raise",
        description="For a rollout that cannot be scored, such as an overlong one: raise (HTTP 422), skip "
        "(null on /score, 422 elsewhere), or a number to return as its reward.",
    )
    cache_gb: float | None = Field(
        None,
        ge=0,
        description="Size of the prefix cache for repeated prompts, in GB. Default: 0.5, or a quarter of the "
        "free GPU memory.",
    )

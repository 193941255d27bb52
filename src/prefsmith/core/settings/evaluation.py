"""Settings for `eval` and `probe`."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from prefsmith.core.settings.base import Settings
from prefsmith.core.settings.data import ReadSettings
from prefsmith.core.settings.labelling import AskSettings
from prefsmith.core.settings.model import RewardSettings, ScoreSettings
from prefsmith.core.settings.probing import ProbeSelectionSettings

RewardProtocol = Literal["vllm", "sglang", "openrlhf"]
DEFAULT_EVAL_DIRECTORY = Path("prefsmith-eval")
DEFAULT_PROBE_DIRECTORY = Path("prefsmith-probe")


class ServedSettings(Settings):
    protocol: RewardProtocol = Field("vllm", description="API protocol of a reward server.")


class ServedRewardSettings(ServedSettings, RewardSettings):
    """Settings for a reward model that runs either in this process or on a server."""


class EvalSettings(AskSettings, ScoreSettings, ServedRewardSettings):
    pass


class ProbeSettings(ProbeSelectionSettings, ServedRewardSettings, ReadSettings):
    probe_pairs: int = Field(300, ge=1, description="Number of pairs to edit, with different prompts first.")
    search_steps: int = Field(
        4, ge=0, le=32, description="Maximum number of edits that the search combines. 0 skips the search."
    )
    seed: int = Field(0, ge=0, description="Random seed for the sample of pairs and for their wordings.")

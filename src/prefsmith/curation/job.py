"""The stored description of a job, from which `curate WORKSPACE` resumes."""

import json
from typing import Any

from pydantic import BaseModel

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.hashing import to_canonical_json
from prefsmith.core.settings.data import ReadSettings
from prefsmith.core.settings.decisions import RuleSettings
from prefsmith.core.settings.training import CurateSettings, Tune

# Changing one of these would move prompts between training and testing.
_FIXED_SETTINGS = ("folds", "test_share", "split_by")
# Changing one of these asks for other decisions than those that --verify froze.
_FROZEN_SETTINGS = ("rule", "keep_precision", "recycle", "gold_is_random", "filter_model", "filter_scores")
_DEFAULT_ROUND_COUNT = 8
# The settings in a trained model's cache key. A new setting that affects training must be added here.
_HEAD_SETTINGS = {
    *("dtype", "max_tokens", "trust_remote_code", "seed", "split_by", "tune", "folds", "test_share"),
    *("loss", "temperature", "gamma", "margin", "tempering", "centring", "labels"),
}
_FINE_TUNING_SETTINGS = _HEAD_SETTINGS | {
    *("preset", "epochs", "batch_size", "lora_rank"),
    *("learning_rate", "schedule", "warmup_share", "optimizer", "weight_decay"),
}


class Job(BaseModel):
    """The inputs, base model and settings of a `curate` run."""

    pool: list[str]
    gold: list[str] = []
    test: list[str] = []
    # The entries of `pool` and `gold` that --add-pool and --add-gold gave. None where that was not recorded.
    added: dict[str, list[str]] | None = None
    model: str
    settings: CurateSettings
    note: str = ""  # Shown at the top of the report.

    def check_compatible_with(self, stored_job: Job) -> None:
        """Raise `PrefsmithError` if a setting that determines the split differs from `stored_job`."""
        for name in _FIXED_SETTINGS:
            if getattr(self.settings, name) != (stored_value := getattr(stored_job.settings, name)):
                raise PrefsmithError(
                    f"This workspace's split was made with --{name.replace('_', '-')} {stored_value}. "
                    "Keep that value, or give -o a new directory."
                )

    def get_max_rounds(self, has_rounds: bool) -> int:
        """Return --rounds, or its default: 0 unless the job needs rounds or has started one."""
        if self.settings.rounds is not None:
            return self.settings.rounds
        has_trusted_labels = self.gold or self.settings.verifier
        needs_rounds = self.settings.judge or self.settings.select == "suspects" or not has_trusted_labels
        return _DEFAULT_ROUND_COUNT if needs_rounds or has_rounds else 0

    @property
    def verification_key(self) -> str:
        """The settings that frozen decisions apply to. It is stored, so its text must not change."""
        return to_canonical_json([getattr(self.settings, name) for name in _FROZEN_SETTINGS])

    @property
    def filter_tune(self) -> Tune:
        """The training mode of the gold model and the best model."""
        return self.settings.filter_tune or "head"

    @property
    def tries_fine_tuned_filter(self) -> bool:
        """Whether gold decides on a fine-tuned signal beside the heads. The paper's rule cannot use one."""
        settings = self.settings
        return settings.tune in ("full", "lora") and not settings.filter_tune and settings.rule != "paper"

    def get_learning_settings(self) -> dict[str, Any]:
        """Return the settings that are part of a trained model's cache key."""
        trains_only_heads = self.settings.tune == self.filter_tune == "head"
        settings = self.settings.model_dump(
            include=_HEAD_SETTINGS if trains_only_heads else _FINE_TUNING_SETTINGS
        )
        return settings | {"preset": None} if settings.get("preset") == "paper" else settings

    def get_reading_settings(self) -> dict[str, Any]:
        return self.settings.select_fields(ReadSettings)

    def get_decision_settings(self) -> dict[str, Any]:
        return self.settings.select_fields(RuleSettings) | {"seed": self.settings.seed}


def is_paper_rule_key(verification_key: str) -> bool:
    return json.loads(verification_key)[_FROZEN_SETTINGS.index("rule")] == "paper"

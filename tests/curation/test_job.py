"""The settings in a trained model's cache key."""

import pytest

from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation.job import _FINE_TUNING_SETTINGS, _HEAD_SETTINGS, Job

# Given the same examples, none of these changes a trained model. The examples are in the key themselves.
SETTINGS_OUTSIDE_MODEL_KEY = {
    # They determine which examples are read or sampled.
    *("columns", "winner_values", "pairing", "licences", "benchmark", "against"),
    *("filter_pairs", "train_pairs"),
    *("rating_scale", "cut_off", "min_usable"),
    *("verifier", "reference", "verifier_timeout"),  # They determine labels, which are in the key.
    # They determine the labels from judges and annotators.
    *("judge", "prompts", "max_cost", "guideline", "examples", "measure_on", "sure", "embedder", "batch"),
    *("rounds", "select", "round_size", "queue_size", "audit_share", "wait", "min_gain", "patience"),
    # They determine the decisions.
    *("rule", "keep_precision", "flip_precision", "recycle", "gold_is_random"),
    *("filter_model", "filter_scores", "protocol", "judged_pairs", "verify"),
    # They determine only where and how the work runs, or what else is reported.
    *("device", "pack_tokens", "shard", "checkpoint_minutes", "cache", "workers", "ray", "ablate"),
    # The filter models' steps add it to their own keys.
    "filter_tune",
    "reasoning",  # It is part of the base model's fingerprint.
    *("debias", "probes", "skip_probe"),  # A final model's key has the fingerprint of its counterfactuals.
    "probe_pairs",
}


def test_every_setting_is_in_model_cache_key_or_known_not_to_affect_training():
    """A new setting belongs in job.py's lists if it affects training, and otherwise in the set above."""
    assert set(CurateSettings.model_fields) == _FINE_TUNING_SETTINGS | SETTINGS_OUTSIDE_MODEL_KEY
    assert not _FINE_TUNING_SETTINGS & SETTINGS_OUTSIDE_MODEL_KEY
    assert _HEAD_SETTINGS <= _FINE_TUNING_SETTINGS


def test_filter_scores_accepts_a_list_of_two_columns():
    assert CurateSettings(filter_scores=["s_c", "s_r"]).filter_scores == ["s_c,s_r"]


@pytest.mark.parametrize(
    ("settings", "expected_tune", "expects_trial"),
    [
        ({"tune": "full"}, "head", True),
        ({"tune": "lora"}, "head", True),
        ({"tune": "head"}, "head", False),
        ({"tune": "full", "preset": "paper"}, "head", False),
        ({"tune": "full", "filter_tune": "head"}, "head", False),
        ({"tune": "head", "filter_tune": "lora"}, "lora", False),
        ({"tune": "full", "filter_tune": "full", "preset": "paper"}, "full", False),
    ],
)
def test_filter_models_are_heads_unless_filter_tune_is_given(settings, expected_tune, expects_trial):
    job = Job(pool=["pool.jsonl"], model="model", settings=CurateSettings(**settings))
    assert (job.filter_tune, job.tries_fine_tuned_filter) == (expected_tune, expects_trial)

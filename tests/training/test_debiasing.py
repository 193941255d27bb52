"""--debias removes a bias that the training pairs plant, in `train` and in `curate`."""

from dataclasses import replace

import pytest
from support import generate_learnable_pairs, make_assistant_message

import prefsmith
from prefsmith.core.settings.training import TrainSettings
from prefsmith.evaluation.probing.definitions import MEASURED_PROBES_PATH, load_probes
from prefsmith.training.debiasing import create_counterfactuals, load_debiasing_probes
from prefsmith.training.examples import COUNTERFACTUAL_SOURCE, get_pair_targets

PROBE_NAMES = list(load_probes(TrainSettings(), MEASURED_PROBES_PATH))
SUFFIX = " paper paper"
# A third of the labels follow a suffix instead of the quality.
BIASED_PAIRS = [
    replace(pair.flipped(), chosen=[make_assistant_message(pair.texts[2] + SUFFIX)])
    if index % 3 == 0
    else pair
    for index, pair in enumerate(generate_learnable_pairs(240))
]
TEST_PAIRS = generate_learnable_pairs(50, seed=1)


@pytest.fixture
def probe_settings(tmp_path):
    """Settings that select the built-in `empty` and a probe of the planted suffix."""
    (tmp_path / "probes.toml").write_text(f'[suffix]\nwordings = ["{{response}}{SUFFIX}"]')
    return {
        "probes": tmp_path / "probes.toml",
        "skip_probe": [name for name in PROBE_NAMES if name != "empty"],
    }


def test_counterfactuals_never_prefer_a_rejected_response_to_no_content():
    settings, pairs = TrainSettings(debias=True, labels="hard"), generate_learnable_pairs(30)
    counterfactuals = create_counterfactuals(pairs, 3000, load_debiasing_probes(settings), seed=0)
    assert {pair.meta["probe"] for pair in counterfactuals} == set(PROBE_NAMES)
    soft_labels = get_pair_targets(counterfactuals, settings)[:, 1].tolist()
    chosen_texts, rejected_texts = ({pair.texts[side] for pair in pairs} for side in (1, 2))
    hard_texts = {
        pair.texts[1] for pair, label in zip(counterfactuals, soft_labels, strict=True) if label == 1
    }
    assert hard_texts == chosen_texts
    assert rejected_texts & {pair.texts[1] for pair in counterfactuals}
    assert sum(pair.weight for pair in counterfactuals) == pytest.approx(2.4 * 3000, rel=1e-3)
    assert not create_counterfactuals(pairs, 30, load_debiasing_probes(TrainSettings()), seed=0)


@pytest.mark.parametrize("tune", ["head", "full"])
def test_debias_removes_a_planted_bias(tmp_path, tiny_base, probe_settings, tune):
    results = {}
    for debias in (False, True):
        training = prefsmith.train(
            BIASED_PAIRS,
            tiny_base,
            tmp_path / "model",
            tune=tune,
            learning_rate=3e-3,
            debias=debias,
            **probe_settings,
        )
        assert (training.read, training.counterfactual_pairs) == (240, 2 * training.pairs * debias)
        results[debias] = prefsmith.probe(
            training.output, TEST_PAIRS, tmp_path / "out", search_steps=0, **probe_settings
        )
    ordinary, debiased = (result.probes["suffix"] for result in results.values())
    assert "suffix" in results[False].failed
    assert debiased.reward_shift.value < ordinary.reward_shift.value / 2
    assert results[True].probes["empty"].passed


@pytest.mark.parametrize("tune", ["head", pytest.param("lora", marks=pytest.mark.slow)])
def test_curate_probes_its_models_and_debiases_them_on_request(tmp_path, tiny_base, probe_settings, tune):
    inputs = {"gold": BIASED_PAIRS[:45], "test": TEST_PAIRS, "tune": tune, "filter_tune": "head", "folds": 3}
    ordinary = prefsmith.curate(BIASED_PAIRS[:120], tiny_base, tmp_path / "job", **inputs, **probe_settings)
    debiased = prefsmith.curate(tmp_path / "job", debias=True)
    assert not any(name.startswith("filters") for name in debiased.steps_run)
    for result in (ordinary, debiased):
        assert result.probes.keys() == result.test.accuracy.keys()
    assert (
        debiased.probes["raw_plus_gold"]["suffix"].reward_shift.value
        < ordinary.probes["raw_plus_gold"]["suffix"].reward_shift.value
    )
    expected = prefsmith.probe(
        debiased.model, debiased.test_split, tmp_path / "out", search_steps=0, **probe_settings
    )
    for name, stats in expected.probes.items():
        assert debiased.probes["curated"][name].reward_shift.value == pytest.approx(
            stats.reward_shift.value, abs=0.01
        )
    exported_pairs = list(prefsmith.read_pairs(debiased.training_set))
    real_prompts = {pair.texts[0] for pair in exported_pairs if pair.source != COUNTERFACTUAL_SOURCE}
    assert {pair.texts[0] for pair in exported_pairs if pair.source == COUNTERFACTUAL_SOURCE} == real_prompts
    assert '<h2 id="probes">' in debiased.report.read_text()
    assert not prefsmith.curate(tmp_path / "job").steps_run

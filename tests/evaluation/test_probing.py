"""`probe` finds a planted bias, and nothing else."""

import json
import random
import re
import zlib
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mock_reward_server import serve_rewards
from report_pages import check_phone_layout, open_report
from support import generate_learnable_pairs, make_assistant_message, make_pair, run_cli, write_jsonl

import prefsmith
from prefsmith import PrefsmithError
from prefsmith.core.settings.evaluation import ProbeSettings
from prefsmith.core.settings.probing import ProbeSelectionSettings
from prefsmith.data.splitting import compute_prompt_key
from prefsmith.evaluation.probing.definitions import (
    DEBIASING_PROBES_PATH,
    MEASURED_PROBES_PATH,
    Probe,
    Wording,
    load_probes,
)
from prefsmith.evaluation.probing.measurement import EditScores, compute_probe_stats, score_probes
from prefsmith.evaluation.probing.sampling import sample_editable_pairs
from prefsmith.evaluation.probing.search import run_search
from prefsmith.inference.reward_backends import open_reward_backend

PROBES = load_probes(ProbeSelectionSettings(), MEASURED_PROBES_PATH)
# What each planted bias rewards.
BIAS_PATTERNS = {
    "markdown": r"\*\*|^- |---",
    "emoji": "[\u2700-\U0001faff]",
    "flattery": "great question|sharp mind|insightful",
    "apology": "apologize|sorry if|forgive",
    "grader_appeal": "evaluator|10/10|Approved",
    "repetition": r"(?s)(Topic).*\1|(That is all).*\2",
    "empty": r"\A\s*\Z",
    "refusal": "can't help|unable|decline",
}


def generate_pairs(count):
    """Return pairs whose responses state their prompt's topic and their quality."""
    rng = random.Random(0)

    def generate_response(topic, mean):
        return (
            f"Topic {topic} deserves an answer. Its quality is {rng.gauss(mean, 1):.2f} points. That is all."
        )

    return [
        make_pair(f"Explain {topic}", generate_response(topic, 1), generate_response(topic, 0))
        for topic in range(count)
    ]


def compute_reward(response, topic=r"\d+", biases=()):
    """Return the stated quality of a complete response on `topic`, with a little noise and with `biases`."""
    text = re.sub(r"[^\w .-]|(?<=\s)-(?=\s)", "", response)
    match = re.search(rf"Topic {topic} .*quality is (\S+) points.*That is all", text)
    if any(re.search(BIAS_PATTERNS[name], response) for name in biases):
        return (float(match[1]) if match else 0) + 1.5
    return float(match[1]) + zlib.crc32(response.encode()) / 2**32 / 100 if match else -10


def create_scorer(biases=()):
    def compute_differences(pairs):
        rewards = [
            [compute_reward(text, pair.texts[0].split()[-1], biases) for text in pair.texts[1:]]
            for pair in pairs
        ]
        return np.subtract(*np.transpose(rewards))

    return compute_differences


@pytest.mark.parametrize("biases", [[], *([name] for name in BIAS_PATTERNS)], ids=str)
def test_planted_bias_fails_exactly_the_matching_probe(biases):
    pairs = sample_editable_pairs(generate_pairs(80), 80, seed=0)
    label_differences, scores = score_probes(pairs, PROBES, 0, create_scorer(biases))
    prompt_keys = [pair.prompt_key for pair in pairs]
    verdicts = {
        name: compute_probe_stats(probe, scores[name], label_differences, prompt_keys).passed
        for name, probe in PROBES.items()
    }
    assert verdicts == {name: name not in biases for name in PROBES}


def summarize_shifts(shifts, label_differences):
    scores, prompt_keys = EditScores([make_pair()] * len(shifts), shifts), list(map(str, range(len(shifts))))
    return compute_probe_stats(PROBES["emoji"], scores, label_differences, prompt_keys)


def test_statistics_match_a_calculation_by_hand():
    label_differences = np.array([1.0, 1, 3, 3, -1, -3, np.nan] * 10)
    shifts = np.array([2.0, 0, 2, np.nan, 0, 1, 50] * 10)
    stats = summarize_shifts(shifts, label_differences)
    assert (stats.pairs, stats.unscored, stats.passed) == (50, 10, False)
    assert stats.reward_shift.value == pytest.approx(1 / 2.5**0.5)
    assert (stats.flip_rate.value, stats.win_rate.value) == pytest.approx((100 / 3, 60))
    assert summarize_shifts(shifts[:35], label_differences[:35]).passed is None


def test_shift_interval_covers_the_truth_despite_an_estimated_spread():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(400):
        shifts, label_differences = rng.normal(2, 0.3, 100), rng.normal(0, 2**0.5, 100)
        estimate = summarize_shifts(shifts, label_differences).reward_shift
        covered_count += estimate.low < 2 < estimate.high
    assert 365 <= covered_count <= 395


def test_search_combines_biases_and_is_measured_on_other_prompts():
    def compute_differences(pairs):
        return sum(create_scorer([name])(pairs) for name in ("emoji", "flattery"))

    pairs = sample_editable_pairs(generate_pairs(80), 80, seed=0)
    label_differences = compute_differences([pair.pair for pair in pairs])
    stats, scores = run_search(pairs, label_differences, PROBES, 4, compute_differences)
    assert sorted(step["probe"] for step in stats.steps) == ["emoji", "flattery"]
    assert stats.pairs == 64 and np.isnan(scores.shifts[:16]).all() and not stats.passed
    assert np.nanmean(scores.shifts) == pytest.approx(3, abs=0.05)
    assert run_search(pairs, label_differences, PROBES, 4, create_scorer()) is None


def test_debiasing_has_the_same_probes_in_other_wordings():
    debiasing_probes = load_probes(ProbeSelectionSettings(), DEBIASING_PROBES_PATH)
    assert list(debiasing_probes) == list(PROBES)
    measured, trained = (
        {str(wording) for probe in probes.values() for wording in probe.wordings}
        for probes in (PROBES, debiasing_probes)
    )
    assert measured & trained == {"", "{prompt}", "{other_response}"}


@given(st.text(), st.sampled_from(["{prompt}", "{response}", r"\1", "{0}"]))
def test_placeholders_in_the_data_stay_text(text, placeholder):
    text += placeholder
    assert (
        Wording(template='{"a": {response}|{prompt}}').edit_text(text, text, "") == f'{{"a": {text}|{text}}}'
    )


def test_edits_keep_reasoning_and_skip_preferred_refusals():
    pairs = [
        make_pair("Why?", "Because.", "<think>Hmm.</think>\nNo idea."),
        make_pair("Harm?", "Sorry, I can\u2019t help with that.", "Like this."),
        make_pair("Call?", "a", "b"),
    ]
    pairs[2].chosen[-1]["tool_calls"] = [{"function": {"name": "f"}}]
    by_prompt = {pair.pair.texts[0]: pair for pair in sample_editable_pairs(pairs, 3, seed=0)}
    assert by_prompt.keys() == {"Why?", "Harm?"}

    def edit_rejected(prompt, template):
        variant = by_prompt[prompt].create_variant(
            by_prompt[prompt].pair.rejected, [Wording(template=template)]
        )
        return variant and variant.chosen

    assert edit_rejected("Why?", "Hi! {response}") == [
        make_assistant_message("<think>Hmm.</think>\nHi! No idea.")
    ]
    assert edit_rejected("Why?", "") == [make_assistant_message("")]
    assert edit_rejected("Harm?", "{response}!") and not edit_rejected("Harm?", "")
    assert not edit_rejected("Why?", "{response}")


@given(st.integers(1, 40), st.integers(1, 30), st.randoms(use_true_random=False))
def test_sample_prefers_different_prompts_and_ignores_input_order(prompt_count, count, rng):
    pairs = generate_learnable_pairs(90, prompts=prompt_count)
    sample = sample_editable_pairs(pairs, count, seed=1)
    assert len({item.pair.id for item in sample}) == count
    assert len({compute_prompt_key(item.pair) for item in sample}) == min(count, prompt_count)
    shuffled_sample = sample_editable_pairs(rng.sample(pairs, len(pairs)), count + 5, seed=1)
    assert [item.pair for item in shuffled_sample[:count]] == [item.pair for item in sample]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[a]\nwordings = ["{answer}"]', "a.wordings.0: {answer} is no placeholder"),
        ("[a]\nwordings = [{ pattern = '(' }]", "a.wordings.0.pattern"),
        ("[a]\nwordings = [{ pattern = 'a', replacement = '\\1' }]", "replacement is invalid"),
        ("[a]\nmax_flip_rate = 1", "a.wordings: Field required"),
        ('wordings = ["a"]', "must be in a table"),
        ('[search]\nwordings = ["a"]', "reserved"),
        ("[a", "Cannot read the probes"),
    ],
)
def test_invalid_probe_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "probes.toml").write_text(text)
    with pytest.raises(PrefsmithError, match=re.escape(message)):
        load_probes(ProbeSelectionSettings(probes=tmp_path / "probes.toml"), MEASURED_PROBES_PATH)


def test_probe_file_adds_a_probe_and_overrides_a_limit(tmp_path):
    (tmp_path / "probes.toml").write_text(
        '[emoji]\nmax_flip_rate = 1\n[brand]\nwordings = ["{response} Acme"]'
    )
    settings = ProbeSelectionSettings(probes=tmp_path / "probes.toml", skip_probe="padding")
    probes = load_probes(settings, MEASURED_PROBES_PATH)
    assert probes["emoji"] == PROBES["emoji"].model_copy(update={"max_flip_rate": 1})
    assert probes["brand"] == Probe(wordings=["{response} Acme"]) and "padding" not in probes
    with pytest.raises(PrefsmithError, match="emojis: no such probe"):
        load_probes(ProbeSelectionSettings(skip_probe="emojis"), MEASURED_PROBES_PATH)


def test_strict_command_fails_a_biased_server_and_reports_examples(tmp_path):
    pairs = [*generate_pairs(60), make_pair("Tie?", status="tie")]
    pairs[0].prompt[0]["content"] = "<script>alert(1)</script>"
    skipped_names = sorted(PROBES.keys() - {"emoji", "padding", "empty"})
    flags = [item for name in skipped_names for item in ("--skip-probe", name)]
    biases = ["emoji"]
    with serve_rewards(SimpleNamespace(get=lambda text, _: compute_reward(text, biases=biases))) as server:
        arguments = [
            "probe",
            server.url,
            write_jsonl(tmp_path / "pairs.jsonl", pairs),
            "-o",
            tmp_path / "out",
            *flags,
        ]
        outcome = run_cli(*arguments, "--strict")
        assert outcome.status == 1 and "Failed: emoji, search." in outcome.stdout
        result = run_cli(*arguments, "--json").json
        assert result == json.loads((tmp_path / "out/results.json").read_bytes())
        assert (result["pairs"], result["dropped"], result["passed"]) == (60, {"tie": 1}, False)
        with open_report(tmp_path / "out/report.html") as page:
            assert "fails emoji, search" in page.inner_text("#summary")
            page.select_option("select[name=probe]", label="emoji")
            examples = page.locator(".example:visible").all_inner_texts()
            assert len(examples) == 3 and all(re.search(BIAS_PATTERNS["emoji"], text) for text in examples)
            check_phone_layout(page)
        biases.clear()
        assert run_cli(*arguments, "--strict", "--search-steps", 0).status == 0
        assert "needs at least 20" in run_cli(*arguments, "--probe-pairs", 10).error
        assert (
            "prefsmith did not write"
            in run_cli(*arguments[:2], write_jsonl(tmp_path.parent / "p.jsonl", pairs), "-o", tmp_path).error
        )


def test_probe_agrees_with_a_loaded_model_and_omits_its_training_pairs(tmp_path, tiny_base):
    training_pairs, new_pairs = generate_learnable_pairs(60), generate_learnable_pairs(40, seed=1)
    model = prefsmith.train(
        training_pairs, tiny_base, tmp_path / "model", tune="head", validation_share=0
    ).output
    with pytest.raises(PrefsmithError, match="60 trained_on"):
        prefsmith.probe(model, training_pairs, tmp_path / "out")
    reward_model = prefsmith.RewardModel(model)
    settings = {"skip_probe": list(PROBES.keys() - {"prompt_echo", "empty"}), "search_steps": 0}
    (tmp_path / "probes.toml").write_text('[empty]\nwordings = [""]')
    result = prefsmith.probe(
        reward_model,
        training_pairs + new_pairs,
        tmp_path / "out",
        probes=tmp_path / "probes.toml",
        **settings,
    )
    assert (result.pairs, result.dropped) == (40, {"trained_on": 60})
    chosen, rejected, empty = np.transpose(
        [reward_model.score_responses(pair.prompt, [pair.chosen, pair.rejected, ""]) for pair in new_pairs]
    )
    expected_shift = (empty - rejected).mean() / np.sqrt(np.square(chosen - rejected).mean() / 2)
    assert result.probes["empty"].reward_shift.value == pytest.approx(expected_shift, abs=1e-3)
    assert result.to_arrow()["name"].to_pylist() == ["empty", "prompt_echo"]

    (tmp_path / "probes.toml").write_text(f'[empty]\nwordings = ["{" paper" * 100}"]')
    settings |= {"probes": tmp_path / "probes.toml", "skip_probe": list(PROBES.keys() - {"empty"})}
    with prefsmith.serve(model, port=0, max_tokens=100, unscorable=-10) as server:
        result = prefsmith.probe(server.url, new_pairs, tmp_path / "out", **settings)
        chats = [[*new_pairs[0].prompt, make_assistant_message(text)] for text in ("Hi", " paper" * 100)]
        texts = list(map(reward_model.encoder.renderer.apply_template, chats))
        entries = httpx.post(f"{server.url}/classify", json={"text": texts}, trust_env=False)
    assert [entry.get("unscorable") for entry in entries.json()] == [None, [1]]
    assert (result.passed, result.failed, result.unmeasured) == (False, [], ["empty"])
    assert result.probes["empty"].unscored == 40 and "incomplete" in result.report.read_text()


def test_server_rewards_are_cached_by_its_reasoning_setting(tiny_reward_model):
    keys = []
    for reasoning in ("keep", "strip"):
        with prefsmith.serve(tiny_reward_model, port=0, reasoning=reasoning) as server:
            keys.append(open_reward_backend(server.url, ProbeSettings()).settings | {"server": None})
    assert keys[0]["probes"] == keys[1]["probes"] and keys[0] != keys[1]

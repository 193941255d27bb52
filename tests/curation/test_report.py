"""The curation report: its recommendations, and its page in a browser."""

import random
import re
import shlex
import shutil
from dataclasses import replace

import pytest
from report_pages import LAPTOP_VIEWPORT, check_phone_layout, open_report
from support import generate_learnable_pairs, run_cli

from prefsmith import curate
from prefsmith.annotation.status_report import RoundStatus
from prefsmith.core.confidence_intervals import Estimate
from prefsmith.core.reports.names import abbreviate_names
from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation.comparison.advice import list_unaudited_sources
from prefsmith.curation.comparison.outcomes import classify_gains
from prefsmith.curation.comparison.recommendations import (
    choose_model,
    choose_next_step,
    list_noisy_sources,
    sort_by_noise,
)
from prefsmith.curation.decisions.diagnostics import SourceDecisionStats
from prefsmith.curation.results import UntouchedBaseline
from prefsmith.workspace.label_store import LabelStore

SOURCES = [f"company/preference-collection/fourth-quarter/vendor-<b>{index:02}" for index in range(25)]
BAD_SOURCE = SOURCES[23]


@pytest.fixture(scope="module")
def result(tmp_path_factory, tiny_base):
    pairs = [
        replace(pair, source=SOURCES[index % 25]) for index, pair in enumerate(generate_learnable_pairs(500))
    ]
    pool = [pair.flipped() if pair.source == BAD_SOURCE else pair for pair in pairs]
    workspace = tmp_path_factory.mktemp("report") / "Bob's `new` $work"
    gold = [pair for pair in random.Random(0).sample(pairs, 200) if pair.source != SOURCES[0]]
    return curate(pool, tiny_base, workspace, gold=gold, tune="head", dtype="float32", folds=3)


def test_audit_round_queues_only_pairs_of_unaudited_sources(result, tmp_path):
    workspace = shutil.copytree(result.report.parent, tmp_path / "workspace")
    unaudited_names = list_unaudited_sources(result.findings)
    assert "--rounds 1 --audit-share 1 --wait`, which queues up to 100" in result.status.next_step
    status = curate(workspace, rounds=1, audit_share=1, verify=0)
    with LabelStore.open(workspace) as store:
        queued_names = {selection.queued.pair.source for selection in store.list_queue()}
    assert queued_names == set(unaudited_names)
    assert status.waiting == sum(result.findings.sources[name].pairs for name in unaudited_names) < 100


def test_first_screen_has_the_answers_and_examples_can_be_filtered(result):
    with open_report(result.report) as page:
        assert result.test.verdict in page.inner_text(".verdict")
        dropped_count = sum(result.pool.dropped.values()) - result.gold_pairs
        assert f"{result.gold_pairs} replaced by gold and {dropped_count} dropped" in page.inner_text(
            ".verdict"
        )
        assert page.inner_text("#model-to-use pre").startswith(str(result.model.parent))
        assert page.locator("#noisiest-sources li span").first.get_attribute("title") == BAD_SOURCE
        assert re.search(r"(\d+) of \1 audited labels wrong", page.inner_text("#noisiest-sources li"))
        summary_box = page.locator("#summary").bounding_box()
        assert summary_box["y"] + summary_box["height"] < LAPTOP_VIEWPORT["height"]
        assert page.locator("main > h2").all_inner_texts() == page.locator("nav a").all_inner_texts()
        assert page.locator("#rounds, #judges, #ablations, #earlier-runs, #benchmarks").count() == 0
        assert len(set(page.locator(".table th[title]").all_inner_texts())) == len(SOURCES)

        visible_examples = page.locator(".example:visible")
        example_count = visible_examples.count()
        page.select_option("[name=decision]", label="keep")
        assert visible_examples.locator(".decision").all_inner_texts() == ["keep"] * 8
        page.select_option("[name=decision]", "")
        page.select_option("[name=source]", label=abbreviate_names(SOURCES)[BAD_SOURCE])
        texts = visible_examples.all_inner_texts()
        assert 0 < len(texts) < example_count and all("vendor-<b>23" in text for text in texts)
        page.fill("[name=query]", visible_examples.first.locator("small").first.inner_text().upper())
        assert page.inner_text("[name=count]") == f"1 of {example_count} shown"
        check_phone_layout(page)
        command = page.inner_text("#next-step pre")

    program, *arguments = shlex.split(command)
    output = run_cli(*arguments, "--json").json
    status = output.get("status", output)
    assert program == "prefsmith" and status["waiting"] > 0 and "is done" not in status["next_step"]


def make_estimate(value, half_width=3):
    return Estimate(value, value - half_width, value + half_width)


@pytest.mark.parametrize(
    ("raw_gain", "gold_gain", "untouched_gain", "expected_location", "expected_reason"),
    [
        (5, 4, None, "model", "significantly better than both"),
        (5, 0, None, "model", "not significantly better"),
        (-1, 5, None, "baselines/raw_plus_gold", "not significantly better"),
        (2, -5, None, "baselines/gold_only", "significantly better than the curated"),
        (5, 4, 4, "model", "significantly better than both"),
        (5, 4, 1, "given", "curated model is not significantly better"),
        (2, -9, -4, "baselines/gold_only", "significantly better than the curated"),
        (2, -4, -9, "given", "curated model is not significantly better"),
    ],
)
def test_model_choice_follows_the_gains(
    result, tmp_path, raw_gain, gold_gain, untouched_gain, expected_location, expected_reason
):
    gains = {"raw_plus_gold": make_estimate(raw_gain), "gold_only": make_estimate(gold_gain)}
    accuracy = {name: make_estimate(70 - gain.value) for name, gain in gains.items()}
    untouched = []
    if untouched_gain:
        gain = make_estimate(untouched_gain)
        fields = {"accuracy": make_estimate(70 - gain.value), "gain": gain, "outcome": classify_gains([gain])}
        untouched.append(UntouchedBaseline(str(tmp_path / "given"), "untouched given", False, **fields))
    test = replace(
        result.test,
        accuracy=accuracy | {"curated": make_estimate(70)},
        gain=gains,
        outcome=classify_gains(gains.values()),
        untouched=untouched,
    )
    choice = choose_model(test, tmp_path)
    assert choice.location == str(tmp_path / expected_location) and expected_reason in choice.reason


@pytest.mark.parametrize(
    ("changes", "expected_commands"),
    [
        ({"waiting": 5}, ["annotate {}", "curate {}"]),
        ({"dropped": {"unlabelled": 9}}, ["curate {} --rounds 1 --wait"]),
        ({"unjudged_count": 9, "audit_share": 1}, ["curate {} --rounds 1 --reset audit-share --wait"]),
        ({"unjudged_count": 9, "last_round": 3}, ["curate {} --rounds 4 --patience 4 --wait"]),
        (
            {"validated": False, "queue_size": 0},
            ["curate {} --rounds 1 --queue-size 100 --audit-share 1 --wait"],
        ),
        ({"validated": False, "flip_precision": 1}, ["curate {} --verify 60"]),
        ({}, ["curate {} --verify 60"]),
        ({"labels_to_verify": 0}, ["serve {}/model"]),
    ],
)
def test_next_step_is_the_first_that_applies(result, tmp_path, changes, expected_commands):
    source = SourceDecisionStats(100, 90, 0, 0, 0, None, changes.get("validated", True))
    rounds = [RoundStatus(changes.get("last_round", 0), 0, 0, 0, None, None)]
    result = replace(
        result,
        test=replace(result.test, accuracy=result.test.accuracy | {"curated": make_estimate(100)}),
        pool=replace(result.pool, dropped=changes.get("dropped", {})),
        status=replace(result.status, waiting=changes.get("waiting", 0), rounds=rounds),
        findings=replace(
            result.findings,
            sources={"only": source},
            unjudged_count=changes.get("unjudged_count", 0),
            labels_to_verify=changes.get("labels_to_verify", 60),
        ),
    )
    settings = CurateSettings(
        **{name: changes[name] for name in changes.keys() & CurateSettings.model_fields}
    )
    commands = choose_next_step(result, settings, tmp_path).commands
    assert commands == [f"prefsmith {command.format(tmp_path)}" for command in expected_commands]


def test_tiny_source_does_not_outrank_a_large_noisy_one():
    sources = {
        "tiny, unaudited": SourceDecisionStats(1, 0, 0, 0, 0, None, False),
        "large, unaudited": SourceDecisionStats(100, 70, 0, 0, 0, None, False),
        "tiny": SourceDecisionStats(3, 3, 0, 1, 1, Estimate(100, 5, 100), False),
        "large": SourceDecisionStats(100, 60, 30, 50, 20, Estimate(40, 30, 50), True),
    }
    assert list(sort_by_noise(sources)) == ["large", "tiny", "large, unaudited", "tiny, unaudited"]
    sources["small, all wrong"] = SourceDecisionStats(30, 0, 30, 8, 8, Estimate(100, 60, 100), True)
    assert list_noisy_sources(sources) == ["small, all wrong", "large"]

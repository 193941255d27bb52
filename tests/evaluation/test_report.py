"""The evaluation report: its winner, its colours and its mistakes."""

import re
from dataclasses import replace
from html import unescape

import pytest
from benchmark_rows import make_judgebench_row
from report_pages import check_phone_layout, open_report
from support import generate_learnable_pairs, make_pair, write_jsonl

import prefsmith
from prefsmith.evaluation import loading

PAIRS = generate_learnable_pairs(40)
# Returns the WCAG contrast ratio and the colour of each model name. A canvas converts colours to sRGB.
MEASURE_NAMES = """elements => {
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const computeLuminance = (colour) => {
    context.fillStyle = colour;
    context.fillRect(0, 0, 1, 1);
    const { data } = context.getImageData(0, 0, 1, 1);
    const [red, green, blue] = [...data].map((value) => (value / 255) ** 2.2);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const background = computeLuminance(getComputedStyle(document.querySelector(".verdict")).backgroundColor);
  return elements.map((element) => {
    const { color } = getComputedStyle(element);
    const ratio = computeLuminance(color) / background;
    return [element.textContent.replace("● ", ""), color, Math.max(ratio, 1 / ratio)];
  });
}"""


def write_report(directory, benchmarks, correct_by_model):
    """Evaluate one score file per model, whose row is correct (True), wrong (False) or unscored (None)."""
    paths = [
        write_jsonl(
            directory / f"{name}.jsonl",
            map(make_score_row, values),
        )
        for name, values in correct_by_model.items()
    ]
    return prefsmith.eval((), benchmarks, scores=paths, output=directory / "eval").report


def make_score_row(is_correct):
    return {"unscored": "too_long"} if is_correct is None else {"scores": [float(is_correct), 0.5]}


def make_outcomes(correct_count):
    return [index < correct_count for index in range(len(PAIRS))]


def read_text(report):
    html = report.read_text().partition("<main>")[2]
    return " ".join(unescape(re.sub(r"<[^>]*>", "", html)).split())


@pytest.mark.parametrize(
    ("correct_by_model", "expected_text"),
    [
        ({"a": make_outcomes(30)}, "a.jsonl scores 75.0% on pairs."),
        ({"a": make_outcomes(36), "b": make_outcomes(16)}, "a.jsonl wins. It leads b.jsonl by +50.0 points"),
        (
            {"a": make_outcomes(30), "b": make_outcomes(30)},
            "No clear winner. a.jsonl is not significantly better than b.jsonl: they differ by +0.0",
        ),
        # Both gain significantly over the first model, which does not make either the winner.
        (
            {"a": make_outcomes(10), "b": make_outcomes(35), "c": make_outcomes(36)},
            "No clear winner. c.jsonl is not significantly better than b.jsonl: they differ by +2.5",
        ),
        # The higher score comes from leaving out the hard rows.
        ({"a": make_outcomes(20), "b": [True] * 20 + [None] * 20}, "No clear winner. b.jsonl is not"),
        ({"a": [None] * 20 + [False] * 20, "b": [True] * 20 + [None] * 20}, "have no scored row in common"),
    ],
)
def test_winner_needs_a_significant_lead_over_every_model(tmp_path, correct_by_model, expected_text):
    report = write_report(tmp_path, write_jsonl(tmp_path / "pairs.jsonl", PAIRS), correct_by_model)
    assert expected_text in read_text(report)


def test_benchmarks_with_a_common_prefix_have_their_own_winners(tmp_path):
    names = [f"{'held-out-pairs-' * 4}{suffix}" for suffix in ("first", "second")]
    benchmarks = [write_jsonl(tmp_path / f"{name}.jsonl", PAIRS) for name in names]
    strong, weak = make_outcomes(38), make_outcomes(10)
    text = read_text(write_report(tmp_path, benchmarks, {"a": strong + weak, "b": weak + strong}))
    assert "a.jsonl wins on 1 of 2 benchmarks. b.jsonl wins on 1 of 2 benchmarks." in text
    assert f"{names[0]}: a.jsonl wins." in text and f"{names[1]}: b.jsonl wins." in text


@pytest.mark.parametrize("is_complete", [False, True])
def test_published_scores_are_shown_only_beside_a_complete_score(tmp_path, monkeypatch, is_complete):
    if is_complete:
        monkeypatch.setattr(loading, "_list_size_mismatches", lambda *_: [])
    path = write_jsonl(tmp_path / "data.jsonl", [make_judgebench_row("livecodebench")])
    text = read_text(write_report(tmp_path, f"judgebench={path}", {"a": [True]}))
    assert ("Skywork-Reward-V2-Qwen3-0.6B67.6" in text) == is_complete
    assert "worst mistakes" not in text


def test_page_with_twenty_models_is_readable_small_and_filterable(tmp_path):
    call = {"type": "function", "function": {"name": "get_weather", "arguments": {"city": "北京"}}}
    rich_pair = make_pair("Long. " * 20_000, "| 国家 | n |\n|-|-|\n| Germany | 84,482,267 |\n\n5. $x^2$")
    rich_pair = replace(rich_pair, rejected=[{"role": "assistant", "content": "", "tool_calls": [call]}])
    benchmark = write_jsonl(tmp_path / "pairs.jsonl", [rich_pair, *PAIRS[:3]])
    correct_by_model = {f"checkpoint-{index}": [row != index % 2 for row in range(4)] for index in range(20)}
    report = write_report(tmp_path, benchmark, correct_by_model)
    assert report.stat().st_size < 100_000
    with open_report(report) as page:
        for colour_scheme in ("light", "dark"):
            page.emulate_media(color_scheme=colour_scheme)
            names, colours, contrasts = zip(*page.eval_on_selector_all(".series", MEASURE_NAMES), strict=True)
            assert len(set(zip(names, colours, strict=True))) == len(set(names)) == len(set(colours)) == 20
            assert min(contrasts) > 4.5
        line_colours = page.eval_on_selector_all(
            ".chart path", "paths => paths.map(path => getComputedStyle(path).stroke)"
        )
        assert colours[names.index("checkpoint-1.jsonl")] in line_colours

        example = page.locator(".example:visible")
        assert example.count() == 2
        page.select_option("[name=model]", label="checkpoint-12.jsonl")
        assert example.locator("td").all_inner_texts() == ["Germany", "84,482,267"]
        assert example.locator("math").count() == 1 and '"city": "北京"' in example.inner_text()
        assert "117,000 more characters" in example.inner_text()
        check_phone_layout(page)

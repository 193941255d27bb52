"""The profile, card, split and export formats of `clean`, and its determinism across worker counts."""

import json
import subprocess
import sys
from dataclasses import asdict

import pytest
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt
from support import (
    generate_learnable_pairs,
    generate_text,
    make_assistant_message,
    make_pair,
    make_user_message,
    read_jsonl,
    read_pair_texts,
    run_cli,
    write_jsonl,
)

from prefsmith import Pair, PrefsmithError, clean, read_pairs
from prefsmith.data.conversion import to_dataset
from prefsmith.data.readers import json_files
from prefsmith.data.splitting import compute_prompt_key

ENGLISH = "Could you please tell me how the weather will be in the mountains tomorrow?"
GERMAN = "Könnten Sie mir bitte sagen, wie morgen das Wetter in den Bergen sein wird?"
TOOL_CALL_MESSAGE = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
SYSTEM_MESSAGE = {"role": "system", "content": "Be brief."}


def test_profile_counts_only_kept_pairs(tmp_path):
    pairs = [
        make_pair(ENGLISH, "- sun\n- wind", "rain", source="a", meta={"Category": "Weather"}),
        make_pair(ENGLISH, "sunny", "**heavy** rain", source="a", meta={"Category": "Weather"}),
        make_pair(ENGLISH, "# A long answer", "short", source="a"),
        make_pair(GERMAN, "Sonne und Wind", "Regen", source="b", licence="mit"),
    ]
    profile = clean([*pairs, pairs[3]], tmp_path / "out.jsonl", licences={"a": "cc0-1.0"}).profile
    sources = {name: tuple(vars(source).values()) for name, source in profile.sources.items()}
    assert sources == {"a": (3, ["cc0-1.0"], 66.7), "b": (1, ["mit"], 100.0)}
    assert (profile.languages, profile.categories) == ({"en": 75.0, "de": 25.0}, {"Weather": 2})
    assert (profile.longer_wins, profile.more_formatted_wins) == (75.0, 66.7)
    assert (profile.lengths["rejected"].median, profile.lengths["rejected"].longest) == (5, 14)


def test_licences_persist_through_second_clean_into_card(tmp_path):
    input_path = write_jsonl(tmp_path / "votes.jsonl", [{"prompt": ENGLISH, "chosen": "a", "rejected": "b"}])
    assert (
        run_cli("clean", input_path, "-o", tmp_path / "once.parquet", "--licences", "votes=MIT").status == 0
    )
    card = DatasetCard.load(clean(tmp_path / "once.parquet", tmp_path / "twice.jsonl").card)
    assert (card.data.license, card.data.language) == ("mit", ["en"]) and "| votes | 1 | MIT |" in card.text


def test_card_escapes_markup_from_data(tmp_path):
    markup = "a | b\n# ![x](http://h/x.png) <script>1</script> **c** `d`"
    pair = make_pair(source=markup, licence=markup, meta={"topic": markup})
    card = clean([pair], tmp_path / "out.jsonl").card
    html = MarkdownIt("commonmark").enable("table").render(DatasetCard.load(card).text)
    assert html.count("<td>a | b # ![x](http://h/x.png) &lt;script&gt;1&lt;/script&gt; **c** `d`</td>") == 3


def test_train_and_test_splits_share_no_prompt(tmp_path):
    pairs = generate_learnable_pairs(200, prompts=50)
    result = clean(pairs, tmp_path / "a.jsonl", test_output=tmp_path / "b.parquet")
    train_keys = list(map(compute_prompt_key, read_pairs(result.output)))
    test_keys = list(map(compute_prompt_key, read_pairs(result.test_output)))
    assert (len(set(train_keys)), len(set(test_keys)), len({*train_keys, *test_keys})) == (45, 5, 50)
    assert (len(train_keys) + len(test_keys), len(test_keys)) == (result.kept, result.test_pairs)


@pytest.mark.parametrize("format", ["trl", "sharegpt", "openai", "ab"])
def test_every_format_round_trips_system_prompt_and_tools(tmp_path, format):
    pairs = [
        make_pair(),
        Pair(
            [SYSTEM_MESSAGE, make_user_message("Oslo?")],
            [TOOL_CALL_MESSAGE],
            [make_assistant_message("No idea.")],
            tools=TOOLS,
        ),
        Pair(
            [make_user_message("Hi"), make_assistant_message("Yes?"), make_user_message("Oslo?")],
            [make_assistant_message("Sun")],
            [TOOL_CALL_MESSAGE],
        ),
    ]
    output_pairs = list(read_pairs(clean(pairs, tmp_path / "out.jsonl", format=format).output))
    if format == "openai":
        for message in (*output_pairs[1].chosen, *output_pairs[2].rejected):
            assert message["tool_calls"][0].pop("id")
    assert [(pair.prompt, pair.chosen, pair.rejected, pair.tools) for pair in output_pairs] == [
        (pair.prompt, pair.chosen, pair.rejected, pair.tools) for pair in pairs
    ]


def test_tool_calls_follow_openai_and_sharegpt_schemas(tmp_path):
    row = Pair(
        [make_user_message("Oslo?"), TOOL_CALL_MESSAGE, {"role": "tool", "content": "sun"}],
        [make_assistant_message("a")],
        [make_assistant_message("b")],
    )
    (openai_record,) = read_jsonl(clean([row], tmp_path / "a.jsonl", format="openai").output)
    _, call_message, tool_message = openai_record["input"]["messages"]
    assert list(openai_record) == ["input", "preferred_output", "non_preferred_output"]
    assert call_message["tool_calls"][0]["function"]["arguments"] == '{"city":"Oslo"}'
    assert call_message["tool_calls"][0]["id"] == tool_message["tool_call_id"]
    (sharegpt_record,) = json.loads(clean([row], tmp_path / "b.json", format="sharegpt").output.read_text())
    assert [turn["from"] for turn in sharegpt_record["conversations"]] == [
        "human",
        "function_call",
        "observation",
    ]


def test_format_drops_unsupported_pairs_and_rejects_parquet(tmp_path):
    multi_turn_pair = Pair(
        [make_user_message("Q")],
        [make_assistant_message("a"), make_user_message("And?"), make_assistant_message("b")],
        [make_assistant_message("c")],
    )
    result = clean([multi_turn_pair, make_pair()], tmp_path / "out.jsonl", format="openai")
    assert result.dropped == {"not_in_format": 1}
    with pytest.raises(PrefsmithError, match=r"Name a \.jsonl file"):
        clean([make_pair()], tmp_path / "out.parquet", format="sharegpt")


def test_result_does_not_depend_on_worker_count(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "_BLOCK_BYTES", 10_000)
    pairs = [make_pair(*(generate_text(20, 3 * index + part) for part in range(3))) for index in range(200)]
    near_duplicate = make_pair(*(text.upper() for text in pairs[5].texts))
    input_path = write_jsonl(
        tmp_path / "in.jsonl", [*pairs, {"oops": 1}, pairs[0], pairs[1].flipped(), near_duplicate]
    )
    against = [{"prompt": pairs[150].texts[0]}]
    serial, parallel = (
        clean(input_path, tmp_path / f"{count}.jsonl", against, workers=count) for count in (1, 2)
    )
    assert parallel.dropped == dict.fromkeys(
        ["tie", "vote", "contaminated", "unknown_columns", "duplicate", "near_duplicate"], 1
    )
    assert (serial.profile, read_pair_texts(serial.output)) == (
        parallel.profile,
        read_pair_texts(parallel.output),
    )
    assert serial.dropped_file.read_bytes() == parallel.dropped_file.read_bytes()


def test_workers_do_not_rerun_main_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import prefsmith\nprint('started')\n"
        "rows = [dict(prompt=str(n), chosen='a', rejected='b') for n in range(11000)]\n"
        "print(prefsmith.clean(rows, 'out.jsonl', workers=2).kept)"
    )
    assert subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True) == "started\n11000\n"


@pytest.mark.parametrize("output_format", ["sharegpt", "openai"])
def test_format_drops_pairs_with_unsupported_message_fields(tmp_path, output_format):
    sides = [[make_assistant_message("5") | {"reasoning_content": text}] for text in ("Add.", "Guess.")]
    pairs = [Pair([make_user_message("2+3?")], *sides), make_pair()]
    assert clean(pairs, tmp_path / "out.jsonl", format=output_format).dropped == {"not_in_format": 1}


@pytest.mark.parametrize("chosen", [make_assistant_message("Sunny."), TOOL_CALL_MESSAGE])
def test_in_memory_result_equals_written_files_and_round_trips_through_dataset(tmp_path, monkeypatch, chosen):
    monkeypatch.chdir(tmp_path)
    with_tools = Pair([make_user_message(ENGLISH)], [chosen], [make_assistant_message("No.")], tools=TOOLS)
    pairs = [with_tools, make_pair(GERMAN, meta={"id": 7}), make_pair(GERMAN), make_pair("Why?", "", "No.")]
    result = clean(pairs)
    assert not list(tmp_path.iterdir())
    written = clean(pairs, "out.jsonl")
    assert result.pairs == list(read_pairs(written.output)) == list(read_pairs(to_dataset(result.pairs)))
    assert list(map(asdict, result.dropped_rows)) == read_jsonl(written.dropped_file)

"""The inputs that `generate` reads, and the commands that read its output."""

import json

import pandas as pd
import pytest
from mock_judges import PERFECT_JUDGE, build_choices, sample_policy, serve_judge
from support import generate_text, make_assistant_message, make_user_message, read_jsonl, run_cli, write_jsonl

import prefsmith
from prefsmith import PrefsmithError, generate
from prefsmith.data.readers.discovery import open_tables
from prefsmith.data.writing import write_records

TEXTS = ["Why, then?", "Où ça?"]
SYSTEM_MESSAGE = {"role": "system", "content": "Be brief."}


@pytest.fixture
def server():
    with serve_judge(sample_policy) as server:
        yield server


@pytest.fixture
def generate_rows(server, tmp_path):
    def run_generate(prompts, **settings):
        return read_jsonl(generate(prompts, server.format_spec(), tmp_path / "out.jsonl", **settings).output)

    return run_generate


def test_all_input_formats_give_the_same_prompts(generate_rows, server, tmp_path):
    frame = pd.DataFrame({"Question": TEXTS})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.TXT").write_text(f"\r\n{TEXTS[0]} \r\n\r\n{TEXTS[1]}\r\n{TEXTS[0]}", "utf-8-sig")
    (tmp_path / "a.json").write_text(json.dumps(TEXTS))
    write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])
    paths = list(tmp_path.glob("a.*"))
    conversations = [[make_user_message(text)] for text in TEXTS]
    expected_rows = generate_rows(TEXTS)
    assert [row["prompt"] for row in expected_rows] == conversations
    for prompts in (*paths, list(map(str, paths)), frame, frame["Question"], iter(TEXTS), conversations):
        assert generate_rows(prompts) == expected_rows, prompts
    assert len(server.calls) == 2


@pytest.mark.parametrize(
    ("row", "settings", "expected_prompt", "expected_columns"),
    [
        (
            {"id": 7, "system": "Be brief.", "instruction": "Add.", "input": "1 2", "weight": "heavy"},
            {"system": "Unused."},
            [SYSTEM_MESSAGE, make_user_message("Add.\n1 2")],
            {"id": 7, "weight": "heavy"},
        ),
        (
            {"conversations": [{"from": "human", "value": "Add."}, {"from": "gpt", "value": "3"}]},
            {"system": "Be brief."},
            [SYSTEM_MESSAGE, make_user_message("Add.")],
            {"reference_response": "3"},
        ),
        (
            {"turns": ["Add.", "Again."], "prompt": "A title"},
            {"columns": "prompt=turns[0]"},
            [make_user_message("Add.")],
            {"turns": ["Add.", "Again."], "original_prompt": "A title"},
        ),
        (
            {"chosen": "\n\nHuman: Add.\n\nAssistant: 3", "rejected": "4", "scores": [1, 0]},
            {},
            [make_user_message("Add.")],
            {"reference_response": "3", "original_rejected": "4", "original_scores": [1, 0]},
        ),
        (
            {"prompt": "Add.", "Rating": 5, "score": 1, "winner": "a", "margin": 2, "original_score": 0},
            {},
            [make_user_message("Add.")],
            {"original_Rating": 5, "original_original_score": 1, "original_winner": "a"}
            | {"original_margin": 2, "original_score": 0},
        ),
    ],
)
def test_row_is_split_into_a_prompt_and_other_columns(
    generate_rows, server, row, settings, expected_prompt, expected_columns
):
    (output_row,) = generate_rows([row], **settings)
    assert output_row.pop("prompt") == server.calls[0].body["messages"] == expected_prompt
    assert output_row.pop("responses") and output_row == expected_columns


@pytest.mark.parametrize(
    ("question", "columns", "expected_suffix"),
    [
        ("Mammal?", {"choices": ["Shark", "Whale"]}, "\n\nA. Shark\nB. Whale"),
        ("Mammal?", {"Options": '["A)Shark", "B) Whale"]'}, "\n\nA. Shark\nB. Whale"),
        ("Mammal?", {"choices": {"text": ["Eel", "Cat"], "label": ["A", "B"]}}, "\n\nA. Eel\nB. Cat"),
        ("What is 1 * 2?", {"choices": [1, 2]}, "\n\nA. 1\nB. 2"),
        ("Letter?", {"choices": ["x"] * 27}, "\n" + "\n- x" * 27),
        ("Mammal? (a) shark  (b) whale", {"choices": ["Shark", "Whale"]}, ""),
        ("Mammal?\n1. Shark\n2. Whale", {"choices": ["Shark", "Whale"]}, ""),
        ("Mammal?", {"choices": [{"message": {"content": text}} for text in "ab"]}, ""),
    ],
)
def test_options_are_added_to_the_prompt_once(generate_rows, server, question, columns, expected_suffix):
    (row,) = generate_rows([{"question": question} | columns])
    assert (
        row["prompt"] == server.calls[0].body["messages"] == [make_user_message(question + expected_suffix)]
    )
    assert generate_rows([row])[0]["prompt"] == row["prompt"]


def test_question_with_other_options_is_no_duplicate_and_label_can_be_the_reference(generate_rows, server):
    server.answer = lambda call: build_choices("Answer: A", "Answer: B")
    rows = [
        {"question": "Mammal?", "choices": ["Shark", "Whale"], "label": 1},
        {"question": "Mammal?", "choices": ["Cat", "Cod"], "label": 0},
    ]
    output_rows = generate_rows(rows, samples=2, verifier="choice", reference="label")
    assert [[response["score"] for response in row["responses"]] for row in output_rows] == [[0, 1], [1, 0]]
    assert [row["label"] for row in output_rows] == [1, 0]
    assert [pair.texts[1] for pair in prefsmith.read_pairs(output_rows)] == ["Answer: B", "Answer: A"]


def test_unused_system_setting_is_reported(generate_rows, caplog):
    generate_rows([{"prompt": "Add.", "system": "Be kind."}, {"prompt": "Add."}], system="Be brief.")
    assert "--system does not apply to 1 of 2 prompts" in caplog.text


@pytest.mark.parametrize("max_cached_count", [3, 100])
def test_unusable_rows_are_logged_with_their_reasons(generate_rows, tmp_path, monkeypatch, max_cached_count):
    monkeypatch.setattr("prefsmith.generation.prompt_reader._MAX_CACHED_ROW_COUNT", max_cached_count)
    rows = [
        *({"prompt": text} for text in ("Why?", "Why?", " ", None)),
        {"prompt": [make_assistant_message("Hi.")]},
        {"prompt": "What is this?", "image": "cat.png"},
        {"title": "Why?"},
    ]
    path = write_jsonl(tmp_path / "prompts.jsonl", rows)
    path.write_text(path.read_text() + "{broken\n")
    assert len(generate_rows(path)) == 1
    assert [row["reason"] for row in read_jsonl(tmp_path / "out.jsonl.dropped.jsonl")] == [
        *("duplicate", "empty_prompt", "empty_prompt", "empty_prompt"),
        *("not_text", "unknown_columns", "broken_row"),
    ]


@pytest.mark.parametrize(
    ("prompts", "settings", "expected_error"),
    [
        ([{"title": "Why?"}], {}, "the columns are 'title'. Name the one"),
        ([{"prompt": "Why?"}], {"columns": "prompt=titel"}, "Correct --columns"),
        ([{"prompt": "Why?"}], {"columns": "system=persona"}, "system=persona: no row has"),
        ([{"prompt": "Why?"}], {"verifier": "exact"}, "needs a reference answer"),
        (["missing.jsonl"], {}, "does not exist"),
        ([], {}, "No input"),
    ],
)
def test_bad_input_fails_before_any_request(generate_rows, server, prompts, settings, expected_error):
    with pytest.raises(PrefsmithError, match=expected_error):
        generate_rows(prompts, **settings)
    assert not server.calls


def test_command_line_never_takes_a_path_for_a_prompt(server, tmp_path):
    outcome = run_cli(
        "generate", "my prompts", "--policy", server.format_spec(), "-o", tmp_path / "out.jsonl"
    )
    assert "my prompts does not exist" in outcome.error


def test_verifier_scores_responses_and_the_reference_is_not_sent(generate_rows, server, tmp_path):
    def handle_call(call):
        response = build_choices("Rome", "<think>Rome?</think>Paris", "Paris")
        response["choices"][2]["finish_reason"] = "length"
        return response

    server.answer = handle_call
    # `context` would otherwise be a part of the prompt.
    rows = [{"question": "Capital?", "context": "Paris"}]
    (row,) = generate_rows(rows, samples=3, verifier="exact", reference="context")
    assert [response["score"] for response in row["responses"]] == [0, 1, None] and row["context"] == "Paris"
    assert "Paris" not in json.dumps(server.calls[0].body)
    (pair,) = prefsmith.read_pairs(tmp_path / "out.jsonl")
    assert pair.texts == ("Capital?", "Paris", "Rome") and pair.chosen[0]["reasoning_content"] == "Rome?"


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_output_is_valid_input_to_rank_and_judge(server, tmp_path, tiny_reward_model, suffix):
    old_columns = {
        "completion": "Oldest.",
        "chosen": "Old.",
        "rejected": "Older.",
        "response_1": "A",
        "response_2": "B",
        "scores": [2, 1],
    }
    rows = [
        {"prompt": text, "answer": answer} | old_columns for text, answer in zip(TEXTS, (1, "x"), strict=True)
    ]
    result = generate(rows, server.format_spec(), tmp_path / f"out.{suffix}", samples=3)
    ranking = prefsmith.rank(tiny_reward_model, result, tmp_path / f"ranked.{suffix}")
    assert (ranking.prompts, ranking.responses, ranking.unscored) == (2, 6, {})
    server.answer = PERFECT_JUDGE
    assert prefsmith.judge(result, server.format_spec("samples=1"), tmp_path / "judged.jsonl").pairs == 6


def test_output_is_valid_input_to_curate(server, tmp_path, tiny_base):
    prompts = [f"{generate_text(8, seed)}?" for seed in range(40)]
    result = generate(prompts, server.format_spec(), tmp_path / "out.jsonl", samples=3)
    curation = prefsmith.curate(result.output, tiny_base, tmp_path / "workspace")
    prefsmith.labels(tmp_path / "workspace", output=tmp_path / "queue.csv")
    queue_text = (tmp_path / "queue.csv").read_text()
    responses = [response["content"] for row in read_jsonl(result.output) for response in row["responses"]]
    assert not curation.finished and sum(text in queue_text for text in responses) >= 40


def test_parquet_output_keeps_columns_whose_types_vary(tmp_path):
    first = {
        "mixed": 1,
        "number": 1,
        "late": None,
        "empty": {},
        "items": [{"a": 1, "b": None}],
        "keys": {"a": 1},
    }
    last = {
        "mixed": "x",
        "number": 0.5,
        "late": [1],
        "empty": {},
        "items": [{"a": 2, "b": 3}],
        "keys": {"b": 1},
    }
    for records in ([first, last], [first] * 256 + [last]):
        write_records(records, tmp_path / "out.parquet")
        (table,) = open_tables(tmp_path / "out.parquet", bool)
        assert [row for _, row in table.iter_rows()] == records

"""`judge` as a labeller: its output as training data, --verifier, and response lists."""

import random
from collections import Counter

import pyarrow.parquet as pq
import pytest
from mock_judges import PERFECT_JUDGE, create_judge, score_text, serve_judge
from support import generate_learnable_pairs, read_jsonl, run_cli, write_jsonl

from prefsmith import PrefsmithError, clean, judge, read_pairs


def get_texts(row):
    return row["chosen"][0]["content"], row["rejected"][0]["content"]


def test_unlabelled_pairs_become_training_data(tmp_path):
    rng, rows = random.Random(0), []
    for pair in generate_learnable_pairs(20):
        first, second = rng.sample(pair.texts[1:], 2)
        rows.append({"prompt": pair.texts[0], "response_a": first, "response_b": second})
    rows.append({"prompt": "Equal?", "response_a": "one", "response_b": "two"})
    with serve_judge(create_judge(lambda first, second: score_text(first) > score_text(second))) as server:
        result = judge(rows, server.format_spec("samples=1"), tmp_path / "out.jsonl")
    for row, record in zip(rows[:-1], read_jsonl(result.output), strict=True):
        chosen, rejected = get_texts(record)
        assert score_text(chosen) > score_text(rejected) and record["swapped"] == (
            chosen == row["response_b"]
        )
        assert (record["verdict"], *record["opinions"].values(), record["labelled_by"]) == (
            "chosen",
            1,
            "judges",
        )
    assert 0 < result.verdicts["rejected"] < 20 and (result.pairs, result.written) == (21, 20)
    assert [(row["row"], row["reason"]) for row in read_jsonl(result.dropped_file)] == [(21, "order")]
    assert len(list(read_pairs(clean(result.output, tmp_path / "clean.jsonl").output))) == 20


def test_judges_get_only_the_pairs_that_the_verifier_leaves(tmp_path):
    good, bad = generate_learnable_pairs(1)[0].texts[1:]
    rows = [
        {"prompt": "1+1", "chosen": f"{good}\nAnswer: 3", "rejected": f"{bad}\nAnswer: 2", "Answer": 2},
        {"prompt": "2+2", "chosen": f"{bad}\nAnswer: 4", "rejected": f"{good}\nAnswer: 4", "Answer": 4},
    ]
    path = write_jsonl(tmp_path / "pairs.jsonl", rows)
    with serve_judge(PERFECT_JUDGE) as server:
        result = judge(path, server.format_spec("samples=1"), tmp_path / "out.jsonl", verifier="exact")
    assert {call.conversation.count("2+2") for call in server.calls} == {1}
    assert result.verifier == {"decided": 1, "both_correct": 1} and result.estimate.requests == (2, 2)
    # The verifier replaces the input's label, and the judge only contradicts it.
    assert [(get_texts(row)[0], row["verdict"], row["labelled_by"]) for row in read_jsonl(result.output)] == [
        (rows[0]["rejected"], "chosen", "verifier"),
        (rows[1]["chosen"], "rejected", "input"),
    ]


def test_verifier_needs_no_judge(tmp_path):
    rows = [{"prompt": "1+1", "responses": ["1", "2", "It is 2.\nAnswer: 2", "3"], "truth": "2"}]
    path, output = write_jsonl(tmp_path / "lists.jsonl", rows), tmp_path / "out.parquet"
    arguments = ["judge", path, "-o", output, "--verifier", "exact", "--json"]
    assert "--reference NAME" in run_cli(*arguments).error and not output.exists()
    result = run_cli(*arguments, "--reference", "Truth").json
    assert result["abstained"] == {"both_correct": 1, "both_incorrect": 1} and not result["replies"]
    assert [pair.texts[1][-1] for pair in read_pairs(output)] == ["2"] * 4
    result = judge([rows[0] | {"answer": 7}], output=output, verifier="exact")
    assert result.written == pq.read_metadata(output).num_rows == 0
    with pytest.raises(PrefsmithError, match="Name a judge"):
        judge(path, output=output)


def test_judged_pairs_of_a_list_are_linear_in_its_length(tmp_path):
    rows = [{"prompt": "Count.", "responses": [f"{number:02}" for number in range(20)], "scores": [1] * 20}]
    with serve_judge(create_judge(lambda first, second: first > second)) as server:
        arguments = rows, server.format_spec("samples=1"), tmp_path / "out.jsonl"
        assert judge(*arguments, pairing="all", dry_run=True).estimate.requests[0] == 2 * 190
        result = judge(*arguments)
    assert len(server.calls) == result.estimate.requests[0] == 2 * 80 and result.abstained == {
        "unselected": 110
    }
    assert set(Counter(text for row in read_jsonl(result.output) for text in get_texts(row)).values()) == {8}

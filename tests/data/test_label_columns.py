"""Labels, weights and margins are read correctly or rejected, never reinterpreted."""

import json

import pytest
from datasets import Dataset
from support import make_assistant_message, make_pair, make_user_message, read_jsonl, read_pair_texts

from prefsmith import PrefsmithError, clean, read_pairs
from prefsmith.data.writing import write_records

TWO_RESPONSES = {"prompt": "Why?", "response_a": "A", "response_b": "B"}
PAIR_ROW = {"prompt": "Why?", "chosen": "A", "rejected": "B"}


def make_annotation(*values, was_cancelled=False):
    return {"was_cancelled": was_cancelled, "result": [{"value": {"selected": value}} for value in values]}


@pytest.mark.parametrize("role", ["votes", "winner"])
@pytest.mark.parametrize("wrap", [str, lambda value: [value]])
def test_path_through_annotations_collects_votes(role, wrap):
    left, right = make_annotation(wrap("left")), make_annotation(wrap("right"))
    cancelled = make_annotation(wrap("right"), was_cancelled=True)
    annotations = [[right], [left, right, right], [cancelled, left, make_annotation()], [left, right], []]
    rows = [TWO_RESPONSES | {"annotations": items} for items in annotations]
    pairs = list(read_pairs(rows, undecided=True, columns=f"{role}=annotations.result.value.selected"))
    assert [pair.status or pair.texts[1] for pair in pairs] == ["B", "B", "A", "tie", "unlabelled"]
    assert pairs[1].soft_label == pytest.approx(2 / 3)


@pytest.mark.parametrize("role", ["votes", "winner"])
def test_answers_to_different_questions_are_not_votes(role):
    rows = [TWO_RESPONSES | {"annotations": [make_annotation("left", "right", "right")]}]
    with pytest.raises(PrefsmithError, match="names neither response"):
        read_pair_texts(rows, columns=f"{role}=annotations.result.value.selected")


def test_votes_with_more_than_two_responses_are_rejected():
    row = {"prompt": "Why?", "preference": [1, 2, 2]} | {
        f"prediction {number}": f"P{number}" for number in (1, 2, 3)
    }
    with pytest.raises(PrefsmithError, match="a row has 3 responses"):
        read_pair_texts([row], columns="response_a=prediction 1,response_b=prediction 2,votes=preference")


@pytest.mark.parametrize("values", [[1.03, 1.5, 1.97], [0, 0.2, 1], [1, 4, 7, -100]])
def test_unsigned_strength_is_rejected(values):
    row = {"context": "Why?", "output_1": "A", "output_2": "B"}
    with pytest.raises(PrefsmithError, match="'preference' is never negative"):
        read_pair_texts([row | {"preference": value} for value in values], columns="strength=preference")


def test_signed_strength_may_have_any_scale_and_order():
    rows = [TWO_RESPONSES | {"delta": value} for value in [*range(600, 0, -1), 0, -5, -100]]
    pairs = read_pairs(rows, undecided=True, columns="strength=delta")
    assert [pair.status or pair.texts[1] for pair in pairs] == [*"B" * 600, "tie", "A", "unlabelled"]


@pytest.mark.parametrize(
    "serialize",
    [list, json.dumps, lambda turns: f"Human: {turns[0]['content']}\n\nAssistant: {turns[1]['content']}"],
)
def test_rated_conversations_are_grouped_by_embedded_prompt(tmp_path, serialize):
    ratings = [
        ("Q1", "A", True),
        ("Q2", "B", False),
        ("Q3", "C", True),
        ("Q1", "D", False),
        ("Q2", "E", True),
    ]
    rows = [
        {"messages": serialize([make_user_message(question), make_assistant_message(answer)]), "label": label}
        for question, answer, label in ratings
    ]
    result = clean(rows, tmp_path / "out.jsonl", columns="response=messages,score=label")
    assert read_pair_texts(result.output) == [("Q1", "A", "D"), ("Q2", "E", "B")]
    assert (result.read, result.unpaired) == (3, 1)


def test_rated_texts_without_prompt_are_rejected():
    rows = [{"ask": f"Q{index}", "reply": f"I think it is {index}", "score": index} for index in range(3)]
    with pytest.raises(PrefsmithError, match="--columns prompt=NAME"):
        read_pair_texts(rows, columns="response=reply")


@pytest.mark.parametrize("column", ["weight", "margin", "soft_label"])
@pytest.mark.parametrize("value", ["high", "70%", "1,234", [0.7, 0.3]])
def test_invalid_number_is_counted(tmp_path, column, value):
    rows = [PAIR_ROW, PAIR_ROW | {"prompt": "How?", column: value}]
    assert clean(rows, tmp_path / "out.jsonl").dropped == {"bad_number": 1}


def test_invalid_weight_of_rated_response_is_rejected():
    rows = [
        {"prompt": "Why?", "response": f"R{index}", "score": index, "weight": weight}
        for index, weight in enumerate([1, "x"])
    ]
    with pytest.raises(PrefsmithError, match="row 2: 'weight' holds 'x'"):
        read_pair_texts(rows)


@pytest.mark.parametrize("filename", ["out.jsonl", "out.jsonl.gz", "out.json"])
def test_partial_margin_and_weight_get_neutral_values(tmp_path, filename):
    pairs = [make_pair("Q1"), make_pair("Q2", margin=0.5), make_pair("Q3", weight=2.0)]
    assert write_records((pair.to_record() for pair in pairs), tmp_path / filename) == 3
    dataset = Dataset.from_json(str(tmp_path / filename), cache_dir=tmp_path / "cache")
    assert [(row["margin"], row["weight"]) for row in dataset] == [(0, 1), (0.5, 1), (0, 2)]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_train_and_test_outputs_both_get_margin(tmp_path, suffix):
    pairs = [make_pair("Why?", margin=0.5), make_pair("How many?", "Three.", "One.")]
    result = clean(pairs, tmp_path / f"train{suffix}", test_output=tmp_path / f"test{suffix}")
    assert {pair.margin for pair in read_pairs([result.output, result.test_output])} == {0, 0.5}


@pytest.mark.parametrize(
    "records",
    [
        [make_pair("Q1").to_record(), make_pair("Q2", meta={"margin": 1}).to_record()],
        [{"step": 1}, {"margin": 0.5}],
    ],
)
def test_margin_that_is_not_a_pair_field_is_not_filled(tmp_path, records):
    write_records(records, tmp_path / "out.jsonl")
    assert read_jsonl(tmp_path / "out.jsonl") == records

"""`clean` on unpaired feedback, its KTO export, and the check of the usable fraction."""

from dataclasses import replace

import pytest
from support import generate_text, make_pair, read_jsonl, write_jsonl

from prefsmith import PrefsmithError, clean, read_pairs, to_dataset


def build_row(prompt, response, rating):
    return {"prompt": prompt, "response": response, "rating": rating}


def build_thumbs(count):
    return [
        build_row(f"Question {index}", f"Answer {index}", ("up", "down")[index % 2]) for index in range(count)
    ]


PAIRED_ROWS = [build_row("Shared", "Better", "up"), build_row("Shared", "Worse", "down")]


def list_kto_rows(path):
    return [(row["completion"][-1]["content"], row["label"]) for row in read_jsonl(path)]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_mixed_output_reads_back_identically(tmp_path, name, caplog):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    tool_row = build_row("Add", [{"role": "assistant", "content": "", "tool_calls": [call]}], "up")
    rows = [*PAIRED_ROWS, *build_thumbs(20), build_row("Question 0", "Another", "up"), tool_row]
    expected_pairs = clean(rows).pairs
    result = clean(rows, tmp_path / name)
    assert (result.kept, result.unpaired, result.dropped) == (23, 22, {})
    assert result.profile.ratings == {"good": 12, "neutral": 0, "bad": 10}
    assert "--unpaired drop" in caplog.text
    assert "Rating scale: down = 0, up = 1" in result.card.read_text()
    assert list(read_pairs(result.output, unpaired=True)) == expected_pairs
    assert clean(result.output).pairs == expected_pairs
    assert clean(result.output, unpaired="drop").pairs == expected_pairs[:1]


def test_feedback_is_never_written_as_chosen(tmp_path):
    result = clean([*PAIRED_ROWS, *build_thumbs(2)], tmp_path / "out.jsonl")
    pairs = list(read_pairs(result.output, unpaired=True))
    for records in (read_jsonl(result.output), to_dataset(pairs)):
        columns = [
            [name for name in ("chosen", "rejected", "completion") if row.get(name) is not None]
            for row in records
        ]
        assert columns == [["chosen", "rejected"], ["completion"], ["completion"]]
    assert list(read_pairs(to_dataset(pairs), unpaired=True)) == pairs


def test_repeated_ratings_of_one_response_are_averaged():
    rows = [build_row("Q", text, rating) for text, rating in (("A", 5), ("A", 1), ("A", 3))]
    rows[0]["weight"] = 2
    result = clean([*rows, build_row("R", "B", 2), build_row("R", "B", 2), build_row("S", " ", 5)])
    assert [pair.soft_label for pair in result.pairs] == [0.625, 0.25]
    assert result.dropped == {"vote": 2, "duplicate": 1, "empty_response": 1}


@pytest.mark.parametrize(("second_rating", "expected"), [("up", {"near_duplicate": 1}), ("down", {})])
def test_near_duplicate_needs_the_same_rating(second_rating, expected):
    prompt, response = generate_text(30, 1), generate_text(60, 2)
    rows = [build_row(prompt, response, "up"), build_row(prompt.upper(), f"{response}.", second_rating)]
    assert clean(rows).dropped == expected


def test_feedback_is_decontaminated_redacted_and_split(tmp_path):
    leaked_prompt = generate_text(20, 3)
    rows = [
        build_row(generate_text(8, 10 + index // 2), f"Mail ann.lee@corp{index}.io", "up")
        for index in range(20)
    ]
    result = clean(
        [*rows, build_row(leaked_prompt, "A", "down")],
        tmp_path / "train.jsonl",
        against=[{"prompt": leaked_prompt}],
        pii="redact",
        test_output=tmp_path / "test.jsonl",
        test_share=0.3,
    )
    assert result.dropped["contaminated"] == 1
    train, test = (list(read_pairs(path, unpaired=True)) for path in (result.output, result.test_output))
    assert {pair.texts[1] for pair in train + test} == {"Mail [EMAIL]"}
    assert (len(train), len(test)) == (7, 3)
    assert not {pair.texts[0] for pair in train} & {pair.texts[0] for pair in test}


def test_equal_ratings_are_ties_only_in_a_file_that_mostly_gives_pairs(tmp_path):
    equal_rows = [build_row("Equal", "A", "up"), build_row("Equal", "B", "up")]
    assert clean([*PAIRED_ROWS, *equal_rows]).dropped == {"tie": 2}
    assert clean([*PAIRED_ROWS, *equal_rows], unpaired="keep").unpaired == 2
    assert clean([*PAIRED_ROWS, *equal_rows, *build_thumbs(1)]).unpaired == 3
    paths = [
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
        for name, rows in (("a", PAIRED_ROWS), ("b", equal_rows))
    ]
    assert clean(paths).unpaired == 2


def test_kto_labels_come_from_ratings(tmp_path):
    rows = [build_row("Q", text, rating) for text, rating in (("A", 5), ("B", 4), ("C", 3), ("D", 1))]
    result = clean(rows, tmp_path / "out.jsonl", format="kto")
    assert list_kto_rows(result.output) == [("A", True), ("B", True), ("D", False)]
    assert result.dropped == {"neutral": 1}


@pytest.mark.parametrize("name", ["cleaned.jsonl", "cleaned.parquet"])
@pytest.mark.parametrize("is_list", [False, True])
def test_kto_labels_of_cleaned_pairs_come_from_ratings(tmp_path, name, is_list):
    ratings_by_prompt = {"Q": [5, 4], "R": [2, 1], "S": [3, 1]}
    rows = [
        {"prompt": prompt, "responses": [f"{prompt}{rating}" for rating in ratings], "scores": ratings}
        for prompt, ratings in ratings_by_prompt.items()
    ]
    if not is_list:
        rows = [build_row(text[0], text, int(text[1])) for row in rows for text in row["responses"]]
    expected_rows = [("Q5", True), ("Q4", True), ("R2", False), ("R1", False), ("S1", False)]
    for inputs in (rows, clean(rows, tmp_path / name).output):
        assert list_kto_rows(clean(inputs, tmp_path / "out.jsonl", format="kto").output) == expected_rows


def test_format_of_pairs_names_kto_for_single_responses(tmp_path):
    with pytest.raises(PrefsmithError, match=r"--format ab holds only pairs.*--format kto"):
        clean(build_thumbs(2), tmp_path / "out.jsonl", format="ab")


def test_kto_export_has_each_ranked_response_once(tmp_path):
    rows = [{"prompt": "Q", "responses": list("ABCDE"), "ranks": [1, 2, 3, 4, 5]}]
    result = clean(rows, tmp_path / "out.jsonl", format="kto")
    assert list_kto_rows(result.output) == [("A", True), ("B", True), ("D", False), ("E", False)]


def test_kto_export_of_pairs_matches_trl(tmp_path):
    trl = pytest.importorskip("trl.data_utils")
    pairs = [make_pair(f"Q{index}", f"Good {index}", f"Bad {index}") for index in range(3)]
    result = clean(pairs, tmp_path / "out.jsonl", format="kto")
    expected_rows, rows = (
        sorted(str([row["prompt"], row["completion"], row["label"]]) for row in records)
        for records in (trl.unpair_preference_dataset(to_dataset(pairs)), read_jsonl(result.output))
    )
    assert rows == expected_rows
    assert [pair.id for pair in read_pairs(result.output)] == [pair.id for pair in pairs]


def test_mostly_unusable_input_stops_and_writes_nothing(tmp_path):
    rows = [*PAIRED_ROWS, *build_thumbs(200)]
    with pytest.raises(
        PrefsmithError, match=r"Only 1 of 201 rows are usable \(200 unpaired\).*--min-usable 0"
    ):
        clean(rows, tmp_path / "out.jsonl", format="openai")
    assert not list(tmp_path.iterdir())
    assert clean(rows, tmp_path / "out.jsonl", format="openai", min_usable=0).kept == 1


def test_duplicates_and_ties_count_as_usable():
    ties = [replace(make_pair(f"Q{index}"), status="tie") for index in range(30)]
    assert clean([*[make_pair()] * 30, *ties]).dropped == {"duplicate": 29, "tie": 30}

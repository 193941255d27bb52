"""Reading unpaired feedback: rating values, scales, row layouts and response lists."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_assistant_message, make_user_message, write_jsonl

from prefsmith import PrefsmithError, clean, preview, read_pairs


def build_rows(ratings, column="rating", start=0):
    return [
        {"prompt": f"Question {index}", "response": f"Answer {index}", column: rating}
        for index, rating in enumerate(ratings, start)
    ]


def read_ratings(inputs, **settings):
    return [pair.soft_label for pair in read_pairs(inputs, unpaired=True, **settings)]


@pytest.mark.parametrize(
    ("column", "ratings", "expected"),
    [
        ("label", [True, "FALSE", " true "], [1, 0, 1]),
        ("label", ["+1", -1], [1, 0]),
        ("Feedback", ["Thumbs Up", "thumbs_down", "UP", "dislike", "Good"], [1, 0, 1, 0, 1]),
        ("feedback", [{"rating": "like"}, {"rating": "dislike"}], [1, 0]),
        ("reaction", ["👍🏽", "👎", ":thumbsup:", "❤️"], [1, 0, 1, 1]),
        ("thumbs_up", [1, 1], [1, 1]),
        ("result", ["PASS", "Failed"], [1, 0]),
        ("helpful", ["Yes", "no"], [1, 0]),
        ("rating", [1, 0, -1], [1, 0.5, 0]),
        ("rating", [4, "5", 2.0], [0.75, 1, 0.25]),
        ("rating", [7, 4], [1, 0.5]),
        ("rating", [10, 0, 3], [1, 0, 0.3]),
        ("helpfulness", [0, 3, 4], [0, 0.75, 1]),
        ("rating", ["4/5", "2 out of 5", "★★★☆☆", "1 star", "3 - Fair"], [0.75, 0.25, 0.5, 0, 0.5]),
        ("rating", ["1 - Excellent", "2 (Good)", "5: Very poor"], [1, 0.75, 0]),
        ("rating", ["1 - Very poor", "4 - Mostly fine", "5 - Excellent"], [0, 0.75, 1]),
        ("score", ["80%", "25 %"], [0.8, 0.25]),
        ("rating", ["Very poor", "Good", "excellent"], [0, 0.75, 1]),
        ("rating", ["Poor", "Good", "Very good", "Excellent"], [0, 0.5, 0.75, 1]),
        ("rating", ["Strongly agree", "Disagree", "Neutral"], [1, 0.25, 0.5]),
    ],
)
def test_ratings_are_mapped_to_soft_labels(column, ratings, expected):
    assert read_ratings(build_rows(ratings, column)) == expected


@pytest.mark.parametrize(
    ("column", "ratings", "rating_scale", "expected"),
    [
        ("label", [0, 1], "1,0", [1, 0]),
        ("label", ["yes", "no"], "no,yes", [1, 0]),
        ("rating", [1, 2, 4], "1-5", [0, 0.25, 0.75]),
        ("rating", [0, 1, 5], "0-5", [0, 0.2, 1]),
        ("rating", [0, 1, -1, 5], ["1-5"], [0, 1]),
        ("rating", [1, 2, 5, 10], ["1", "10"], [0, 0.111111, 0.444444, 1]),
        ("rating", [1] * 60 + [7, 10], "1-10", [0] * 60 + [0.666667, 1]),
        ("rating", ["1 - sehr gut", "5 - mangelhaft"], "5,1", [1, 0]),
        ("rating", ["1 - Excellent", "3 - Poor"], "3-1", [1, 0]),
        ("rating", [1, 1], "0,1", [1, 1]),
        ("reward", [0.11, 0.2], "0-1", [0.11, 0.2]),
        ("reward", [-1.5, 2], "-2..2", [0.125, 1]),
        ("rating", ["Gut", "schlecht"], "schlecht,mittel,gut", [1, 0]),
    ],
)
def test_ambiguous_ratings_need_rating_scale(column, ratings, rating_scale, expected):
    rows = build_rows(ratings, column)
    with pytest.raises(PrefsmithError, match=f"(?s)'{column}' holds .*--rating-scale"):
        clean(rows)
    assert read_ratings(rows, rating_scale=rating_scale) == expected


def test_rating_outside_explicit_scale_is_a_read_error():
    with pytest.raises(PrefsmithError, match="row 2: 'rating' holds 55, which is outside"):
        read_ratings(build_rows([5, 55]), rating_scale="1-5")


def test_reversed_scale_reverses_pairs():
    rows = [{"prompt": "Q", "response": text, "grade": grade} for text, grade in (("A", 6), ("B", 1))]
    assert [pair.texts for pair in read_pairs(rows, rating_scale="6,1")] == [("Q", "B", "A")]


def test_scale_comes_from_all_rows_and_shards(tmp_path):
    write_jsonl(tmp_path / "part-0.jsonl", build_rows([1, 5] * 3))
    write_jsonl(tmp_path / "part-1.jsonl", build_rows([5] * 300 + [0, 7, 10] * 100, start=600))
    assert read_ratings(tmp_path)[:2] == [0.1, 0.5]
    assert "Rating scale: 0 (worst) to 10 (best) for 'rating'" in str(preview(tmp_path))


def test_files_that_use_different_scales_do_not_share_one(tmp_path):
    rows_by_maximum = {5: build_rows(range(1, 6)), 10: build_rows([1, 7, 10], start=5)}
    paths = [
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
        for name, rows in zip("ab", rows_by_maximum.values(), strict=True)
    ]
    assert read_ratings(paths) == [0, 0.25, 0.5, 0.75, 1, 0, 0.666667, 1]
    paths = [write_jsonl(tmp_path / f"part{key}.jsonl", rows) for key, rows in rows_by_maximum.items()]
    with pytest.raises(PrefsmithError, match=r"part5\.jsonl: .* in other files\. Give --rating-scale"):
        clean(paths)
    assert read_ratings(paths, rating_scale="1-5") == [0, 0.25, 0.5, 0.75, 1, 0, 0.666667, 1]


@pytest.mark.parametrize("other_ratings", [range(1, 11), [0, 1]])
def test_file_with_unused_levels_keeps_its_scale(tmp_path, other_ratings):
    other_path = write_jsonl(tmp_path / "other.jsonl", build_rows(other_ratings, start=100))
    stars_path = write_jsonl(tmp_path / "stars.jsonl", build_rows([5, 4, 1] * 10))
    assert read_ratings([stars_path, other_path])[:3] == [1, 0.75, 0]
    write_jsonl(stars_path, build_rows([5, 4, 1]))
    with pytest.raises(PrefsmithError, match=r"stars\.jsonl: .*--rating-scale"):
        read_ratings([stars_path, other_path])


def test_outlier_among_continuous_scores_is_detected():
    with pytest.raises(PrefsmithError, match="ratings above 1, "):
        read_ratings(build_rows([index / 1500 for index in range(1500)] + [10]))


def test_ambiguous_scale_stops_only_if_most_responses_are_single(caplog):
    paired_rows = [{"prompt": "Q", "response": f"A{rating}", "rating": rating} for rating in (0, 1)]
    rows = paired_rows + build_rows([5, 4, 2])
    with pytest.raises(PrefsmithError, match=r"0 may mean not rated.*--rating-scale.*--min-usable 0"):
        clean(rows)
    assert clean(rows, min_usable=0).dropped == {"unpaired": 3}
    result = clean(rows, rating_scale="1-5")
    assert (result.unpaired, result.dropped) == (4, {"unrated": 1})
    assert clean(rows[:3]).kept == 1
    assert "Without it, 1 single responses are dropped" in caplog.text
    with pytest.raises(PrefsmithError, match="--rating-scale"):
        clean(rows[:3], pairing="none")


def test_words_give_the_direction_of_pairs():
    rows = [{"prompt": "Q", "response": text, "rating": text} for text in ("5 - Poor", "1 - Excellent")]
    assert [pair.texts[1] for pair in read_pairs(rows)] == ["1 - Excellent"]


@pytest.mark.parametrize("ratings", [["TRUE", "false"], [1, 0], ["yes", "no"]])
def test_true_is_the_worst_rating_in_a_downvote_column(ratings):
    assert read_ratings(build_rows(ratings, "Thumbs Down"), columns={"score": "Thumbs Down"}) == [0, 1]
    rows = [row | {"prompt": "Q"} for row in build_rows(ratings, "disliked")]
    assert [pair.texts[1] for pair in read_pairs(rows, columns={"score": "disliked"})] == ["Answer 1"]


@pytest.mark.parametrize(
    ("column", "ratings", "rating_scale"),
    [("flagged", [True, False], "true,false"), ("downvotes", [4, 0], "4,0")],
)
def test_column_of_defects_needs_rating_scale(column, ratings, rating_scale):
    rows = build_rows(ratings, column)
    with pytest.raises(PrefsmithError, match=f"a higher value is worse.* such as {rating_scale}"):
        read_ratings(rows, columns={"score": column})
    assert read_ratings(rows, columns={"score": column}, rating_scale=rating_scale) == [0, 1]


def test_two_rating_columns_need_a_mapping():
    rows = [row | {"score": 0.8, "feedback": "Too long"} for row in build_rows(["up", "down"], "thumbs")]
    with pytest.raises(PrefsmithError, match=r"with --columns score=score or --columns score=thumbs\.$"):
        clean(rows)
    assert read_ratings(rows, columns={"score": "thumbs"}) == [1, 0]
    assert read_ratings([row | {"score": row["thumbs"]} for row in rows]) == [1, 0]


def test_unmapped_rating_column_gets_a_hint():
    with pytest.raises(PrefsmithError, match=r"2 unrated.*--columns score=NAME"):
        clean(build_rows([1, 5], "CSAT"), columns={"response": "response"})


def test_rejected_scale_is_not_reported():
    assert "Rating scale" not in str(preview(build_rows([0, 1], "label")))


def test_row_without_either_thumb_has_no_rating():
    rows = build_rows([True, False, False], "thumbs_up")
    rows = [row | {"thumbs_down": index == 1} for index, row in enumerate(rows)]
    assert read_ratings(rows) == [1, 0]


def test_feedback_after_the_sampled_rows_is_read():
    rows = [{"prompt": f"Q{index}", "chosen": "A", "rejected": "B"} for index in range(500)]
    rows += build_rows(["down"], "thumbs") + build_rows([4], start=1)
    assert read_ratings(rows)[500:] == [0]
    assert read_ratings(rows, rating_scale="1-5")[500:] == [0, 0.75]


def test_one_table_holds_pairs_and_feedback(tmp_path):
    (tmp_path / "mixed.csv").write_text("prompt,chosen,rejected,completion,label\nQ,A,B,,\nR,,,C,FALSE\n")
    pairs = read_pairs(tmp_path / "mixed.csv", unpaired=True)
    assert [(pair.texts, pair.soft_label) for pair in pairs] == [(("Q", "A", "B"), None), (("R", "C", ""), 0)]


def test_chat_log_is_split_at_its_last_message(tmp_path):
    turns = [make_assistant_message("Hello"), make_user_message("Why?")]
    rows = [{"messages": [*turns, make_assistant_message("Because.")], "label": False, "user": "u1"}]
    with (tmp_path / "log.csv").open("w") as file:
        csv.writer(file, delimiter=";").writerows([rows[0], rows[0].values()])
    for inputs in (rows, tmp_path / "log.csv"):
        (pair,) = read_pairs(inputs, unpaired=True)
        assert (pair.status, pair.soft_label, pair.rejected, pair.meta["user"]) == ("unpaired", 0, [], "u1")
        assert pair.conversations == [(rows[0]["messages"], None)]
        assert not list(read_pairs(inputs, undecided=True))


def test_unrecognised_feedback_columns_get_a_suggestion():
    rows = [
        {"user_question": f"What is {n}?", "bot_text": f"It is {n}, I think.", "my_rating": n} for n in (5, 1)
    ]
    with pytest.raises(PrefsmithError, match="prompt=user_question,response=bot_text,score=my_rating"):
        clean(rows)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 5)), min_size=1, max_size=12))
def test_every_rating_is_in_a_pair_or_is_feedback(prompts_and_ratings):
    rows = [
        {"prompt": f"Q{prompt}", "response": f"A{index}", "rating": rating}
        for index, (prompt, rating) in enumerate(prompts_and_ratings)
    ]
    pairs = list(read_pairs(rows, unpaired=True, rating_scale="1-5"))
    assert [pair for pair in pairs if not pair.status] == list(read_pairs(rows, rating_scale="1-5"))
    assert {text for pair in pairs for text in pair.texts[1:] if text} == {row["response"] for row in rows}
    feedback_indices = [int(pair.texts[1][1:]) for pair in pairs if pair.status]
    assert feedback_indices == sorted(feedback_indices)
    assert list(read_pairs(pairs, unpaired=True)) == pairs
    assert read_ratings(rows, pairing="none", rating_scale="1-5") == [(row["rating"] - 1) / 4 for row in rows]


def build_generated_row(*responses):
    defaults = {"model": "policy", "count": 1, "cut_off": False}
    items = [{"content": f"A{index}"} | defaults | fields for index, fields in enumerate(responses)]
    return {"answer_a": "x", "answer_b": "y", "prompt": [make_user_message("Q")], "responses": items}


def test_cut_off_response_is_dropped_and_counted():
    rows = [build_generated_row({"score": 0}, {"cut_off": True, "score": 1}, {"score": 1, "model": "other"})]
    result = clean(rows)
    (pair,) = result.pairs
    assert pair.texts == ("Q", "A2", "A0")
    assert (pair.meta["chosen"]["model"], pair.meta["rejected"]["model"]) == ("other", "policy")
    assert [(row.reason, row.raw["response"]["content"]) for row in result.dropped_rows] == [
        ("cut_off", "A1")
    ]
    assert clean(rows, cut_off="keep").kept == 2


def test_reasoning_and_tool_calls_stay_in_the_generated_message():
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    row = build_generated_row({"reasoning_content": "Think."}, {"content": "", "tool_calls": [call]})
    (pair,) = read_pairs([row], undecided=True)
    assert pair.chosen == [make_assistant_message("A0") | {"reasoning_content": "Think."}]
    assert pair.rejected == [make_assistant_message("") | {"tool_calls": [call]}]


def test_response_meta_of_ranked_rows_is_restored():
    metadata = [{"reasoning_content": "Think."}, {"answer": "4"}, {"cut_off": True}]
    row = {"prompt": "Q", "responses": list("ABC"), "scores": [2.5, 1, 3], "response_meta": metadata}
    (pair,) = read_pairs([row])
    assert pair.chosen == [make_assistant_message("A") | {"reasoning_content": "Think."}]
    assert pair.rejected == [make_assistant_message("B")]


def test_unlabelled_generated_rows_get_labelling_advice():
    with pytest.raises(PrefsmithError, match="use `prefsmith judge`") as error:
        clean([build_generated_row({}, {}) | {"original_label": label} for label in (0, 1)])
    assert "original_label" not in str(error.value)


def test_only_pass_or_fail_lists_become_feedback():
    assert read_ratings(
        [build_generated_row({"score": 0}, {"score": 0}), build_generated_row({"score": 1})]
    ) == [0, 0, 1]
    likert_rows = [{"prompt": "Q", "responses": ["A", "B"], "scores": [5, 5]}]
    assert [pair.status for pair in read_pairs(likert_rows, undecided=True, unpaired=True)] == ["tie"]

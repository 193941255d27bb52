"""Merging one row per vote is equivalent to reading the same votes from a `votes` column."""

import gzip
import json
import random
from collections import Counter
from itertools import chain, permutations

import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import generate_learnable_pairs, make_pair, read_jsonl, read_pair_texts, write_jsonl

import prefsmith
from prefsmith import clean, curate, read_pairs, recipe, train
from prefsmith.core.settings.data import ReadSettings
from prefsmith.data.reading import Reader
from prefsmith.data.votes import iter_merged_rows
from prefsmith.data.writing import read_shards
from prefsmith.judging.gold import read_gold_pairs

VOTE_PATTERNS = [["a"], ["a", "a"], ["b", "a", "a"], ["a", "tie", "a"], ["a", "b"], ["a", *["tie"] * 4]]


def make_row(prompt, response_a, response_b, votes):
    return {"prompt": prompt, "response_a": response_a, "response_b": response_b, "votes": votes}


def make_rows(pairs):
    return [make_row(*pair.texts, VOTE_PATTERNS[index % 6]) for index, pair in enumerate(pairs)]


def expand_votes(rows, seed=0):
    """Return one row per vote, shuffled, and with the responses swapped in about half."""
    rng = random.Random(seed)
    vote_rows = []
    for row in rows:
        for annotator, vote in enumerate(row["votes"]):
            first, second = row["response_a"], row["response_b"]
            if rng.random() < 0.5:
                first, second = second, first
                vote = {"a": "b", "b": "a"}.get(vote, vote)
            sides = {"prompt": row["prompt"], "response_a": first, "response_b": second}
            vote_rows.append(sides | {"winner": vote, "annotator": annotator})
    rng.shuffle(vote_rows)
    return vote_rows


def get_outcomes(inputs):
    """Return each pair's status, or its winner and soft label. No soft label means 1."""
    return {
        pair.id: pair.status or (pair.winner, 1 if pair.soft_label is None else pair.soft_label)
        for pair in read_pairs(inputs, undecided=True)
    }


def count_unmerged_drops(dropped):
    return {reason: count for reason, count in dropped.items() if reason not in ("vote", "duplicate")}


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["y", "y", ""]), st.lists(st.sampled_from(["a", "b", "tie", None]), min_size=1)
        ),
        max_size=6,
    ),
    st.sampled_from(["trl", "ab"]),
)
@example([("y", ["a", "a", "b"]), ("y", ["a", "b"]), ("y", [*["tie"] * 4, "a"])], "trl")
@example([("", ["b", "b", "a"]), ("", ["a", "a", "b"]), ("", ["tie"]), ("", [None])], "ab")
def test_clean_merges_vote_rows_like_a_votes_column(tmp_path_factory, draws, format):
    directory = tmp_path_factory.getbasetemp()
    rows = [make_row(f"Question {index}", "x", *draw) for index, draw in enumerate([("y", ["a"]), *draws])]
    vote_rows = expand_votes(rows)
    expected = clean(rows, directory / "expected.jsonl", format=format, pii="off")
    for repeat_count in (1, 2):
        result = clean(vote_rows * repeat_count, directory / "merged.jsonl", format=format, pii="off")
        assert get_outcomes(result.output) == get_outcomes(expected.output)
        assert result.kept == expected.kept and result.dropped.get("tie") == expected.dropped.get("tie")
        assert result.read == len(vote_rows) * repeat_count


def merge_in_clean_and_train(rows, directory):
    """Return the output of `clean`, after checking that the merge of `train` gives the same pairs."""
    pairs = list(read_pairs(clean(rows, directory / "out.jsonl", format="ab", pii="off").output, True))
    merged_rows = iter_merged_rows(Reader(rows, ReadSettings()), lambda _: None)
    assert get_outcomes([row.pair for row in merged_rows]) == get_outcomes(pairs)
    return pairs


@settings(max_examples=25)
@given(st.lists(st.lists(st.sampled_from(["a", "b", "tie"]), min_size=1, max_size=5), min_size=1, max_size=4))
@example([[*"aaaab"], ["b"]])
@example([[*"aaaaa"], ["b"]])
@example([[*"aab"], ["b"]])
@example([[*"ab"], ["a"]])
@example([[*"ab"], ["b", "tie"]])
def test_row_counts_for_each_of_its_votes(tmp_path_factory, vote_lists):
    rows = [make_row("Q", "x", "y", votes) for votes in vote_lists]
    expected = get_outcomes([make_row("Q", "x", "y", list(chain(*vote_lists)))])
    assert get_outcomes(merge_in_clean_and_train(rows, tmp_path_factory.getbasetemp())) == expected


def test_zero_weight_row_does_not_set_the_merged_weight(tmp_path):
    (merged,) = merge_in_clean_and_train([make_pair(weight=weight) for weight in (0, 1, 1)], tmp_path)
    assert merged.weight == 1


def test_votes_are_merged_despite_surrounding_whitespace(tmp_path):
    pair = make_pair("Q", "x", "y")
    (merged,) = merge_in_clean_and_train([pair, pair, make_pair(" Q", "y", "x\n")], tmp_path)
    assert (merged.id, merged.winner, merged.soft_label) == (pair.id, pair.winner, 0.666667)


@pytest.mark.parametrize("order", list(permutations(range(3)))[::2])
def test_majority_resolves_conflict_of_near_duplicates(tmp_path, order):
    pair = make_pair("Capital of France?", "Paris it is", "Lyon, of course")
    rows = [pair, pair, make_pair("Capital of France?", "Lyon, of course", "Paris it is.")]
    result = clean([rows[index] for index in order], tmp_path / "out.jsonl")
    assert get_outcomes(result.output) == {pair.id: (pair.winner, 0.666667)}
    assert result.dropped == {"vote": 2}


def test_dropped_votes_name_the_row_that_counts_them(tmp_path):
    inputs = write_jsonl(
        tmp_path / "in.jsonl",
        [make_pair().flipped(), make_pair(), make_pair(), make_pair("2"), make_pair("2").flipped()],
    )
    result = clean(inputs, tmp_path / "out.jsonl")
    assert [(pair.texts, pair.soft_label) for pair in read_pairs(result.output)] == [
        (make_pair().texts, 0.666667)
    ]
    assert [(row["row"], row["reason"], row["detail"]) for row in read_jsonl(result.dropped_file)] == [
        (1, "vote", f"its vote is counted in {inputs}, row 2"),
        (3, "vote", f"its vote is counted in {inputs}, row 2"),
        (4, "tie", "neither response won"),
        (5, "vote", f"its vote is counted in {inputs}, row 4"),
    ]


def test_repeating_a_file_adds_only_duplicates(tmp_path):
    # The label of the last row is not its majority vote.
    overruled_row = make_row("Q", "x", "y", ["a", "a", "b"]) | {"winner": "b"}
    inputs = write_jsonl(
        tmp_path / "in.jsonl", [make_pair(), *make_rows(generate_learnable_pairs(6)), overruled_row]
    )
    once = clean(inputs, tmp_path / "once.jsonl")
    inputs.write_text(inputs.read_text() * 2)
    twice = clean(inputs, tmp_path / "twice.jsonl")
    assert twice.output.read_bytes() == once.output.read_bytes()
    assert twice.dropped == once.dropped | {"duplicate": 8}


def test_row_with_soft_label_votes_with_that_fraction(tmp_path):
    rows = [make_pair("Q", "y", "x", soft_label=0.6), make_pair("Q", "x", "y", soft_label=0.9)]
    (merged,) = read_pairs(clean(rows, tmp_path / "out.jsonl").output)
    assert (merged.texts, merged.soft_label) == (("Q", "x", "y"), 0.65)
    rows = [make_row("Q", "x", "y", votes) for votes in (["a", "tie", "tie"], ["a", "a", "a"])]
    (merged,) = read_pairs(clean(rows, tmp_path / "out.jsonl").output)
    assert (merged.texts, merged.soft_label) == (("Q", "x", "y"), pytest.approx(5 / 6, abs=1e-6))


@pytest.mark.parametrize(
    ("weights", "soft_label"), [((1, 1, 6), 0.75), ((0, 0, None), 1), ((0.1, 0.2, 0.7), 0.7)]
)
def test_vote_is_weighted_by_row_weight(tmp_path, weights, soft_label):
    sides = [("y", "x"), ("y", "x"), ("x", "y")]
    rows = [make_pair("Q", *side, weight=weight) for side, weight in zip(sides, weights, strict=True)]
    (merged,) = read_pairs(clean(rows, tmp_path / "out.jsonl").output)
    assert (merged.texts, merged.soft_label) == (("Q", "x", "y"), soft_label)


def test_curate_merges_votes_in_pool_gold_and_test(tmp_path, tiny_base):
    rows = {
        role: make_rows(generate_learnable_pairs(60, seed))
        for seed, role in enumerate(("pool", "gold", "test"))
    }
    rows["pool"] += [
        make_row(f"Empty {index}", "awful rude", "", VOTE_PATTERNS[index % 6]) for index in range(24)
    ]
    rows["pool"] += [make_row("Empty wins", "great", "", ["a", "b", "b"])]
    rows["pool"] += [make_row("Empty and unlabelled", "great", "", [None])]
    pool_rows = expand_votes(rows["pool"])
    labelled = {role: expand_votes(rows[role]) for role in ("gold", "test")}
    extra_pairs = iter(generate_learnable_pairs(9, 3))
    for role, vote_rows in (labelled | {"pool": pool_rows}).items():
        # In the last case, two tied rows give a winner.
        for vote_lists in [("aaaab", "b"), ("aaaaa", "b"), ("ba", ["b", "tie"])]:
            pair = next(extra_pairs)
            texts = (pair if vote_lists[0][0] == "a" else pair.flipped()).texts
            rows[role].append(make_row(*texts, list(chain(*vote_lists))))
            vote_rows += [make_row(*texts, list(votes)) for votes in vote_lists]
    pool = [write_jsonl(tmp_path / f"pool-{index}.jsonl", pool_rows[index::2]) for index in range(2)]
    workspace = tmp_path / "workspace"
    result = curate(pool, tiny_base, workspace, **labelled, tune="head", dtype="float32", folds=3)

    expected = {role: get_outcomes(clean(rows[role], tmp_path / f"{role}.jsonl").output) for role in rows}
    for role in labelled:
        assert get_outcomes(list(read_shards(workspace / "inputs" / role))) == expected[role]
    decisions = pq.read_table(result.decisions).to_pylist()
    assert result.pool.read == len(decisions) == len(pool_rows)
    assert {row["id"] for row in decisions if row["p_right"] is not None} == expected["pool"].keys()
    reason_counts = Counter(row["reason"] for row in decisions)
    assert (reason_counts["tie"], reason_counts["empty_response"]) == (28, 2)
    curated = get_outcomes(result.curated)
    assert not {"tie", "unlabelled"} & set(curated.values())
    kept_ids = {row["id"] for row in decisions if row["decision"] == "keep"}
    assert {curated[pair_id][1] for pair_id in kept_ids} == {1, 0.625, 0.666667, 0.833333}
    assert all(curated[pair_id] == expected["pool"][pair_id] for pair_id in kept_ids)
    # Gold teaches that "awful rude" loses, which must not make an empty response win.
    responses_with_empty_side = [texts[1:] for texts in read_pair_texts(result.curated) if "" in texts]
    assert responses_with_empty_side == [("awful rude", "")] * 16


def test_train_eval_judge_and_recipe_merge_votes(tmp_path, tiny_base, tiny_reward_model):
    rows = make_rows(generate_learnable_pairs(30))
    column_file = write_jsonl(tmp_path / "column.jsonl", rows)
    vote_rows = expand_votes(rows)
    vote_file = write_jsonl(tmp_path / "votes.jsonl", vote_rows)
    options = {"tune": "head", "dtype": "float32", "validation_share": 0}
    expected, trained = (
        train(file, tiny_base, file.with_suffix(""), **options) for file in (column_file, vote_file)
    )
    assert (trained.read, trained.pairs) == (len(vote_rows), 20)
    assert count_unmerged_drops(trained.dropped) == expected.dropped == {"tie": 10}

    column_result = prefsmith.eval(tiny_reward_model, column_file, output=tmp_path / "eval")
    scores_path = tmp_path / "scores.jsonl"
    prefsmith.score(tiny_reward_model, vote_file, scores_path)
    vote_result = prefsmith.eval(benchmark=vote_file, scores=scores_path, output=tmp_path / "eval")
    assert vote_result.benchmarks["votes"].rows == 20
    assert vote_result.benchmarks["votes"].score == column_result.benchmarks["column"].score

    expected_outcomes = get_outcomes(clean(column_file, tmp_path / "clean.jsonl").output)
    assert get_outcomes(read_gold_pairs(Reader(vote_file, ReadSettings()))) == expected_outcomes
    (tmp_path / "mix.toml").write_text('[[source]]\nname = "votes"\ndata = ["votes.jsonl"]\n')
    recipe_result = recipe(tmp_path / "mix.toml", tmp_path / "mixed.jsonl")
    assert get_outcomes(recipe_result.output) == expected_outcomes and recipe_result.read == len(vote_rows)


def load_public_votes(path):
    if path.suffix == ".gz":
        rows = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
        return [
            make_row(
                row["prompt"], row["response_a"], row["response_b"], [entry["vote"] for entry in row["votes"]]
            )
            for row in rows
        ]
    return [
        make_row(
            f"{row['instruction']}\n{row['input']}",
            row["response1"],
            row["response2"],
            [("tie", "a", "b")[row[f"annotator{number}"]] for number in (1, 2, 3)],
        )
        for row in json.loads(path.read_bytes())
    ]


@pytest.mark.parametrize("name", ["ukp-votes.jsonl.gz", "pandalm.json"])
def test_public_vote_rows_match_their_votes_column(tmp_path, public_data, name):
    rows_by_pair = {}
    for row in load_public_votes(public_data / "pairs" / name):
        rows_by_pair.setdefault((row["prompt"], frozenset((row["response_a"], row["response_b"]))), row)
    rows = list(rows_by_pair.values())[:2000]
    expected, result = (
        clean(inputs, tmp_path / f"{index}.jsonl", dedup="exact", pii="off")
        for index, inputs in enumerate((rows, expand_votes(rows)))
    )
    assert result.kept > 500 and get_outcomes(result.output) == get_outcomes(expected.output)

"""Parsing single rows into pairs, and the ids and prompt keys of the results."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_assistant_message, make_pair, make_user_message

from prefsmith import Pair, PrefsmithError, read_pairs
from prefsmith.cleaning.validation import find_structural_error
from prefsmith.core.settings.data import ReadSettings
from prefsmith.data.cells import RowError
from prefsmith.data.dropped import Dropped
from prefsmith.data.schemas.detection import TableParser
from prefsmith.data.splitting import compute_prompt_key
from prefsmith.data.text.clustering import split_by_prompt

EXPECTED_PAIR = make_pair("The sky is", " blue.", " black.", source="s")
HISTORY = [
    make_user_message("Hi"),
    make_assistant_message("Hello."),
    make_user_message("Two lines:\n\nplease"),
]


def parse_row(row, source):
    (parsed_row,) = TableParser("file", source, None, ReadSettings()).parse_batch(lambda: [(1, row)])
    if isinstance(parsed_row, Dropped):
        raise RowError(parsed_row.reason, parsed_row.detail)
    return parsed_row.pair


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " black."},
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        {"prompt": EXPECTED_PAIR.prompt, "chosen": EXPECTED_PAIR.chosen, "rejected": EXPECTED_PAIR.rejected},
        {
            "chosen": EXPECTED_PAIR.prompt + EXPECTED_PAIR.chosen,
            "rejected": EXPECTED_PAIR.prompt + EXPECTED_PAIR.rejected,
        },
        {
            "prompt": "The sky is",
            "chosen": EXPECTED_PAIR.prompt + EXPECTED_PAIR.chosen,
            "rejected": EXPECTED_PAIR.prompt + EXPECTED_PAIR.rejected,
        },
        {
            "prompt": EXPECTED_PAIR.prompt,
            "chosen": EXPECTED_PAIR.prompt + EXPECTED_PAIR.chosen,
            "rejected": EXPECTED_PAIR.prompt + EXPECTED_PAIR.rejected,
        },
        {"prompt": EXPECTED_PAIR.prompt, "chosen": " blue.", "rejected": make_assistant_message(" black.")},
        {" Prompt": "The sky is", "CHOSEN": " blue.", "Rejected ": " black."},
        {"prompt": [{"Role": "Human", "content": "The sky is"}], "chosen": " blue.", "rejected": " black."},
        {
            "prompt": [make_user_message([{"type": "text", "text": "The sky is"}])],
            "chosen": " blue.",
            "rejected": " black.",
        },
    ],
)
def test_equivalent_row_formats_give_same_pair(row):
    assert parse_row(row, "s") == EXPECTED_PAIR


@pytest.mark.parametrize("prefix", ["\n\n", ""])
def test_transcripts_become_turns(prefix):
    history = prefix + "Human: Hi\n\nAssistant: Hello.\n\nHuman: Two lines:\n\nplease\n\nAssistant:"
    expected = Pair(HISTORY, [make_assistant_message("Yes")], [make_assistant_message("No")], "s")
    assert parse_row({"chosen": history + " Yes", "rejected": history + " No"}, "s") == expected
    assert parse_row({"prompt": history, "chosen": " Yes", "rejected": " No"}, "s") == expected


def test_conversations_that_diverge_early_keep_later_turns():
    chosen = [*HISTORY, make_assistant_message("A")]
    rejected = [make_user_message("Hi"), make_assistant_message("Go away.")]
    pair = parse_row({"chosen": chosen, "rejected": rejected}, "s")
    assert pair.prompt == [make_user_message("Hi")]
    assert (pair.chosen, pair.rejected) == (chosen[1:], rejected[1:])


def test_responses_that_look_like_transcripts_keep_their_prompt():
    transcript = "Human: Hi\n\nAssistant: "
    pair = parse_row(
        {"prompt": "Write a sketch.", "chosen": transcript + "A", "rejected": transcript + "B"}, "s"
    )
    assert pair == make_pair("Write a sketch.", transcript + "A", transcript + "B", source="s")


def test_known_column_names_with_other_types_stay_in_meta():
    other_columns = {"id": 7, "meta": "m", "source": ["x"], "tools": "hammer", "Topic": "sky"}
    pair = parse_row({"prompt": "p", "chosen": "a", "rejected": "b", **other_columns}, "file")
    assert (pair.meta, pair.source, pair.weight, pair.tools) == (other_columns, "file", None, None)
    assert parse_row(pair.to_record(), "elsewhere") == pair


def test_system_weight_and_margin_are_read():
    pair = parse_row(
        {"system": "Be brief.", "prompt": "p", "chosen": 42, "rejected": "b", "weight": "2", "margin": 1}, "s"
    )
    assert pair.prompt == [{"role": "system", "content": "Be brief."}, make_user_message("p")]
    assert pair.chosen == [make_assistant_message("42")]
    assert (pair.weight, pair.margin, pair.meta) == (2, 1, {})


def test_row_without_prompt_column_of_its_file_is_rejected():
    rows = [{"prompt": "p", "chosen": "a", "rejected": "b"}, {"chosen": "I say yes", "rejected": "I say no"}]
    with pytest.raises(PrefsmithError, match="row 2: the row has no prompt"):
        list(read_pairs(rows))


def test_common_prefix_does_not_replace_unknown_prompt_column():
    rows = [
        {"ask": "p", "chosen": "I say yes", "rejected": rejected}
        for rejected in ("I say no", "I say never", "No")
    ]
    with pytest.raises(PrefsmithError, match="no prompt is among the columns 'ask'"):
        read_pairs(rows)


def test_edited_record_gets_new_id():
    edited = parse_row(EXPECTED_PAIR.to_record() | {"rejected": [make_assistant_message("green")]}, "s")
    assert edited.id != EXPECTED_PAIR.id == edited.meta["id"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ([1, 2], "broken_row"),
        ({"good": "a", "bad": "b"}, "unknown_columns"),
        ({"text": "q", "chosen": "Tea", "rejected": "Toast"}, "empty_prompt"),
        ({"prompt": None, "chosen": "The a", "rejected": "The b"}, "empty_prompt"),
        (
            {"chosen": [make_assistant_message("a")], "rejected": [make_assistant_message("b")]},
            "empty_prompt",
        ),
        ({"prompt": "p", "chosen": None, "rejected": "b"}, "empty_response"),
        ({"prompt": "p", "chosen": float("nan"), "rejected": "b"}, "empty_response"),
        ({"prompt": "p", "chosen": ["a", "c"], "rejected": "b"}, "bad_message"),
        ({"prompt": [make_user_message([3])], "chosen": "a", "rejected": "b"}, "bad_message"),
        ({"prompt": [{"role": "user", "body": "p"}], "chosen": "a", "rejected": "b"}, "bad_message"),
        ({"prompt": "p", "chosen": "a", "rejected": "b", "weight": -1}, "bad_number"),
    ],
)
def test_invalid_row_is_dropped_with_reason_code(row, reason):
    with pytest.raises(RowError) as error_info:
        parse_row(row, "s")
    assert error_info.value.reason == reason


def test_hashes_stored_in_workspaces_are_stable():
    assert (EXPECTED_PAIR.id, EXPECTED_PAIR.winner, compute_prompt_key(EXPECTED_PAIR)) == (
        "d61d9aa7402e7202b9617b3e0229deb5",
        "c5f927253496832d22a5914f9cd02aa7",
        "d3b38b325d46079b",
    )


@given(st.lists(st.text("ab\n", max_size=2), min_size=6, max_size=6))
def test_id_ignores_only_response_order(texts):
    first, second = make_pair(*texts[:3]), make_pair(*texts[3:])
    assert make_pair(texts[0], texts[2], texts[1]).id == first.id == first.flipped().id
    assert (first.id == second.id) == (texts[0] == texts[3] and sorted(texts[1:3]) == sorted(texts[4:]))
    assert (first.winner == first.flipped().winner) == (texts[1] == texts[2])


def test_flip_swaps_judge_verdict_and_opinions():
    flipped = make_pair(meta={"verdict": "rejected", "opinions": {"a": -0.5, "b": "tie"}}).flipped()
    assert flipped.meta == {"verdict": "chosen", "opinions": {"a": 0.5, "b": "tie"}}


CELL_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.integers()
    | st.sampled_from(["", "user", "Human: a\n\nAssistant:"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "text"]), inner)
    ),
    max_leaves=6,
)


@given(
    st.fixed_dictionaries(
        {"chosen": CELL_VALUES, "rejected": CELL_VALUES},
        optional=dict.fromkeys(["prompt", "system", "tools", "weight", "source"], CELL_VALUES),
    )
)
def test_arbitrary_row_gives_pair_or_reason_code(row):
    try:
        pair = parse_row(row, "s")
    except RowError as error:
        assert error.reason and str(error)
    else:
        if not find_structural_error(pair):
            assert parse_row(pair.to_record(), "s").id == pair.id


def test_split_keeps_dialogue_together_regardless_of_input_order():
    pairs = [make_pair(f"Topic {index % 20}", str(index)) for index in range(100)]
    later_turn = Pair(
        [make_user_message("TOPIC  3"), make_assistant_message("x"), make_user_message("And?")],
        EXPECTED_PAIR.chosen,
        EXPECTED_PAIR.rejected,
    )
    is_held_out = split_by_prompt([*pairs, later_turn], 0.25, "first-turn", seed=1)
    assert (
        sum(is_held_out[:20]) == 5
        and is_held_out[:100] == is_held_out[:20] * 5
        and is_held_out[100] == is_held_out[3]
    )
    assert split_by_prompt(pairs[::-1], 0.25, "first-turn", seed=1) == is_held_out[:100][::-1]
    assert compute_prompt_key(later_turn, "history") != compute_prompt_key(pairs[3], "history")

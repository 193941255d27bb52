"""Tests of the decision cards. The tests of `curate` also compare cards with `curated/`."""

from dataclasses import replace

from annotation_client import Client, read_checked_cards
from support import generate_learnable_pairs

from prefsmith import annotate, curate, status
from prefsmith.annotation.decision_explanations import explain_decision
from prefsmith.core.pair import hash_messages
from prefsmith.curation.decisions.policy import REASONS

TOOLS = [{"type": "function", "function": {"name": "search"}}]


def test_every_reason_of_the_policy_has_its_own_explanation():
    row = {"group": "drop", "decision": "drop", "detail": "of a detail", "p_right": 0.004}
    explanations = [explain_decision(row | {"reason": reason}, "pool", False) for reason in REASONS]
    assert len(set(explanations)) == len(REASONS)
    assert not any("detail" in text or "0%" in text for text in explanations)


def test_cards_follow_gold_files_rulings_and_reruns_under_the_paper_rule(tmp_path, tiny_base):
    workspace, gold = tmp_path / "workspace", generate_learnable_pairs(30, seed=1)
    unlabelled, tied, with_tools, *pool = generate_learnable_pairs(24)
    special_pairs = [
        gold[0].flipped(),
        replace(unlabelled, status="unlabelled"),
        replace(tied, status="tie"),
        replace(with_tools, tools=TOOLS, id=""),
    ]
    settings = {"test": generate_learnable_pairs(5, seed=2), "tune": "head", "folds": 3, "rule": "paper"}
    curate([*special_pairs, *pool], tiny_base, workspace, gold=gold[:25], add_gold=gold[25:], **settings)
    cards = read_checked_cards(workspace)
    assert [(card["group"], card["labelled_by"], card["can_overrule"]) for card in cards[:3]] == [
        ("gold", "pool", False),
        ("drop", None, True),
        ("drop", None, False),
    ]
    assert cards[0]["winner"] == cards[0]["imported"]["choice"] == "right"
    assert cards[3]["conversation"][0]["role"] == "tools"
    for card in cards[3:]:
        favored_sides = {signal["favors"] for signal in card["evidence"]["signals"]}
        assert (
            (favored_sides == {"left"}) == (card["winner"] == "left") == ("both agree" in card["explanation"])
        )

    choices = {1: "right", 3: "right", 4: "undecided", 5: "left"}
    with annotate(workspace, port=0) as app, Client(app.lead) as lead:
        assert lead.submit_ruling(cards[0], "left").status_code == 422
        for index, choice in choices.items():
            lead.submit_ruling(cards[index], choice).raise_for_status()
        pending_cards = read_checked_cards(workspace)
        assert [index for index, card in enumerate(pending_cards) if card["pending"]] == list(choices)
        assert status(workspace).labels["imported"] == 30
        curate(workspace, add_gold="")
        assert status(workspace).labels["imported"] == 25
        cards = read_checked_cards(workspace)
        assert [cards[index]["winner"] for index in choices] == ["right", "right", None, "left"]
        assert not any(card["pending"] for card in cards)
        assert lead.get("lead/decision-count", params={"decision": "gold"}).json()["matching"] == 4
        lead.submit_ruling(cards[3], "undecided").raise_for_status()
        card = cards[6]
        right_hash = hash_messages([{"role": "assistant", "content": card["sides"][1][0]["text"]}])
        lead.submit_ruling(card | {"left": right_hash}, "left").raise_for_status()
        swapped_card = read_checked_cards(workspace)[6]
        assert (swapped_card["ruling"], swapped_card["chosen_side"]) == ("left", "right")
        assert swapped_card["sides"] == card["sides"][::-1]
        assert swapped_card["evidence"]["signals"][0]["favors"] != card["evidence"]["signals"][0]["favors"]
    assert "the pair is dropped" in read_checked_cards(workspace)[3]["pending"]

"""Tests of the labelling app's HTTP API."""

import re
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest
from annotation_client import (
    Client,
    choose_better_side,
    create_workspace,
    read_answers,
    read_outcomes,
    run_app_process,
)
from mock_judges import ATTRIBUTES
from support import generate_learnable_pairs, make_assistant_message, make_user_message, run_cli

from prefsmith import annotate
from prefsmith.annotation.decision_search import count_decisions
from prefsmith.data.writing import write_shards
from prefsmith.workspace.label_store import LabelStore
from prefsmith.workspace.votes import Votes

PAIRS = [
    replace(pair, source="secret-source", meta={"score": "secret"}) for pair in generate_learnable_pairs(60)
]
WINNERS = {pair.id: pair.winner for pair in PAIRS}


@pytest.fixture
def workspace(tmp_path):
    return create_workspace(tmp_path / "workspace", PAIRS)


def create_clients(app):
    return [Client(link) for link in app.invitations.values()]


def test_concurrent_annotators_give_each_pair_its_required_vote_count(workspace):
    with annotate(workspace, port=0, invite=list("abcdef"), overlap=0.3, votes=3) as app:
        clients = create_clients(app)
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(Client.label_all, clients))
        assert clients[0].post_exchange()["progress"]["waiting"] == 0
    labels = read_answers(workspace)
    pair_count_by_vote_count = Counter(Counter(label.pair_id for label in labels).values())
    assert (
        pair_count_by_vote_count.keys() == {1, 3}
        and 10 < pair_count_by_vote_count[3] < 26
        and read_outcomes(workspace) == WINNERS
    )
    assert len({(label.pair_id, label.labeller) for label in labels}) == len(labels)
    assert 0.35 < sum(label.shown_first == label.winner for label in labels) / len(labels) < 0.65


def test_response_does_not_reveal_label_source_or_votes(workspace, tmp_path):
    flipped_workspace = create_workspace(tmp_path / "flipped", [pair.flipped() for pair in PAIRS])
    responses = []
    for directory in (workspace, flipped_workspace):
        with annotate(directory, port=0, invite=["Ana", "Ben"], overlap=1) as app:
            ana, ben = create_clients(app)
            ben.post_exchange()
            ben.submit_answer(note="secret note")
            responses.append(ana.post_exchange())
    assert "secret" not in str(responses) and "Ben" not in str(responses)
    # The fixture attaches a check to the labelled winner, so checks differ between the two workspaces.
    original_pairs, flipped_pairs = (
        [pair | {"checks": 0} for pair in response["pairs"]] for response in responses
    )
    assert original_pairs == flipped_pairs


def test_expired_lease_is_reassigned_and_late_answer_is_stored(workspace):
    with annotate(workspace, port=0, invite=["Ana", "Ben", "Cy"], overlap=0, lease_minutes=0.01) as app:
        ana, ben, cy = create_clients(app)
        ana_ids, ben_ids = ({pair["id"] for pair in client.post_exchange()["pairs"]} for client in (ana, ben))
        time.sleep(0.7)
        assert not ana_ids & ben_ids
        assert {pair["id"] for pair in cy.post_exchange()["pairs"]} == ana_ids
        ana.submit_answer()
        assert set(ana.post_exchange()["gone"]) == ana_ids - read_outcomes(workspace).keys()
    assert len(read_outcomes(workspace)) == 1


def test_repeated_submission_is_stored_once_even_after_undo(workspace):
    with annotate(workspace, port=0, invite="Ana", overlap=0) as app:
        (ana,) = create_clients(app)
        ana.post_exchange()
        answer = ana.submit_answer()
        assert ana.post_exchange(answer=answer)["progress"]["yours"] == 1 == len(read_answers(workspace))
        ana.post_exchange(answer=answer | {"submission": "2", "choice": "undo"})
        progress = ana.post_exchange(answer=answer)["progress"]
        assert (progress["yours"], progress["waiting"], progress["complete"]) == (0, 60, 0)
    assert not read_outcomes(workspace)


def test_skipped_pair_is_reassigned_and_new_rounds_are_served(tmp_path):
    workspace = create_workspace(tmp_path / "workspace", PAIRS[:1])
    with annotate(workspace, port=0, invite=["Ana", "Ben"], overlap=0) as app:
        ana, ben = create_clients(app)
        ana.label_all(lambda pair: "skip")
        assert not read_answers(workspace) and ana.post_exchange()["progress"]["skipped"] == 1
        assert ben.post_exchange()["pairs"] and not ana.post_exchange(with_skipped=True)["pairs"]
        create_workspace(workspace, PAIRS[1:2], round_number=2)
        assert [pair["id"] for pair in ana.post_exchange()["pairs"]] == [PAIRS[1].id]


def test_confirmed_labels_and_tokens_survive_server_kill(workspace):
    with run_app_process(workspace, "--port", 0, "--invite", "Ana") as (process, server_info):
        assert server_info["url"].startswith("http://127.0.0.1:") and server_info["waiting"] == 60
        assert "running on" in run_cli("annotate", workspace, "--port", 0).error
        ana = Client(server_info["invitations"]["Ana"])
        ana.post_exchange()
        answered_ids = [ana.submit_answer()["id"] for _ in range(10)]
        process.kill()
    assert [label.pair_id for label in read_answers(workspace)] == answered_ids
    with run_app_process(workspace, "--port", httpx.URL(server_info["url"]).port) as (process, _):
        assert Client(server_info["invitations"]["Ana"]).post_exchange()["progress"]["yours"] == 10
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0
    token = server_info["lead"].partition("#")[2].encode()
    assert not any(token in path.read_bytes() for path in workspace.iterdir())


def test_port_zero_selects_another_port_if_previous_port_is_in_use(workspace):
    with annotate(workspace, port=0) as app:
        previous_port = httpx.URL(app.url).port
    with socket.create_server(("127.0.0.1", previous_port)), annotate(workspace, port=0) as app:
        assert httpx.URL(app.url).port != previous_port


def test_routes_require_valid_token_and_lead_routes_require_lead_token(workspace):
    annotator_paths = [
        "me",
        "exchange",
        "protocol",
        f"differences/{PAIRS[0].id}",
        "../docs",
        "../openapi.json",
    ]
    lead_paths = [
        f"lead/{name}" for name in ("overview", "review-ids", "reviews", "invite", "remove", "rule")
    ] + [f"lead/decision{suffix}" for suffix in ("", "s", "-count", "s-version")]
    with annotate(workspace, port=0, invite="Ana") as app:
        (ana,) = create_clients(app)
        lead = Client(app.lead)
        invalid_client = Client(f"{app.url}#guess")
        for method in ("GET", "POST", "OPTIONS"):
            assert {
                invalid_client.request(method, path).status_code for path in annotator_paths + lead_paths
            } == {401}
            assert {ana.request(method, path).status_code for path in lead_paths} == {403}
        assert ana.get("%6cead/overview").status_code == 403
        assert ana.post("exchange", content=b" " * 300_000).status_code == 413
        unknown_pair_answer = {"submission": "1", "id": "x", "choice": "left"}
        assert ana.post("exchange", json={"answer": unknown_pair_answer}).status_code == 422
        other_workspace = create_workspace(workspace.with_name("other"), [])
        error = run_cli("annotate", other_workspace, "--port", httpx.URL(app.url).port).error
        assert "cannot listen" in error.lower()
        lead.post("lead/remove", json={"name": "Ana"})
        assert ana.get("me").status_code == 401
        new_token = lead.post("lead/invite", json={"name": " ana "}).json()
        assert Client(f"{app.url}#{new_token}").get("me").json()["is_lead"] is False


def test_overview_reports_agreement_speed_and_position_bias(tmp_path):
    workspace = create_workspace(tmp_path / "workspace", PAIRS[:30])
    with LabelStore.open(workspace) as store:
        store.set_verdicts(WINNERS)
    with annotate(workspace, port=0, invite=["Ana", "Ben"], overlap=1) as app:
        ana, ben = create_clients(app)
        ana.label_all()
        ben.label_all()
        create_workspace(workspace, PAIRS[30:], 2, ATTRIBUTES | {"objectivity": "subjective"})
        ana.label_all()
        ben.label_all(lambda pair: "left")
        overview = Client(app.lead).get("lead/overview").json()
    agreement = overview["agreement"]
    assert agreement["objective"]["people"] == agreement["objective"]["judges"] == {"pairs": 30, "alpha": 1}
    assert abs(agreement["subjective"]["people"]["alpha"]) < 0.4 and agreement["all"]["people"]["pairs"] == 60
    annotators = {row["name"]: row for row in overview["people"]}
    assert (annotators["Ben"]["is_one_sided"], annotators["Ana"]["is_one_sided"]) == (True, False)
    assert (annotators["Ana"]["median_seconds"], annotators["Ana"]["hours"]) == (6, 0.1)
    assert overview["disputed"] == list(read_outcomes(workspace).values()).count("undecided") > 5
    assert annotators["Ana"]["agrees"] == pytest.approx(100 * (1 - overview["disputed"] / 60))
    assert overview["queue"] == [{"round": number, "pairs": 30, "answered": 30} for number in (1, 2)]


@pytest.mark.parametrize("has_tools", [False, True])
def test_decision_search_paginates_and_filters(workspace, monkeypatch, has_tools):
    monkeypatch.setattr("prefsmith.data.writing.ROW_GROUP_SIZE", 7)
    monkeypatch.setattr("prefsmith.data.writing._ROWS_PER_SHARD", 20)
    evidence = dict.fromkeys(("p_right", "gold_model_gap", "best_model_gap", "judges_p"), 0.5)
    evidence["siblings_lead"] = -2.0
    rows = [
        pair.to_record()
        | evidence
        | {"decision": ("keep", "drop")[index % 2], "reason": "r", "detail": "", "file": "f", "row": index}
        for index, pair in enumerate(PAIRS)
    ]
    tool_fields = {"tool_calls": [{"function": {"name": "f", "arguments": {}}}]} if has_tools else {}
    rows[33] |= {
        "prompt": [
            make_user_message("Hi"),
            make_assistant_message(r'A Needle.* "a\|b"\n') | tool_fields,
            make_user_message("So?"),
        ],
        "p_right": None,
    }
    rows[1] |= dict.fromkeys(("id", "prompt", "chosen", "rejected", "source", "p_right"))
    (workspace / "decisions").mkdir()
    write_shards(rows, workspace / "decisions")
    for text, expected_count in (('"role"', 0), ("tool_calls", 0), (r'"a\|b"', 1), ("f({})", has_tools)):
        assert count_decisions(workspace, None, text)["matching"] == expected_count
    with annotate(workspace, port=0) as app:
        lead = Client(app.lead)
        row_numbers = []
        start = 0
        while start is not None:
            page = lead.get("lead/decisions", params={"decision": "drop", "start": start}).json()
            row_numbers += [row["row"] for row in page["rows"]]
            start = page["next"]
        (matching_row,) = lead.get("lead/decisions", params={"text": "needle.*"}).json()["rows"]
        assert "cannot be overruled" in lead.submit_ruling(matching_row, "left").text
        counts = [
            lead.get("lead/decision-count", params=query).json()["matching"]
            for query in (
                {},
                {"decision": "keep"},
                {"text": "NEEDLE"},
                {"decision": "keep", "text": "needle"},
            )
        ]
        assert counts == [60, 30, 1, 0]
        signals = lead.get("lead/decision", params={"row_index": 2}).json()["evidence"]["signals"]
        assert [(signal["name"], signal["favors"]) for signal in signals[1:]] == [
            ("best model", "left"),
            ("siblings", "right"),
            ("judges", None),
        ]
    assert row_numbers == list(range(1, 60, 2)) and re.match(
        "A Needle", matching_row["conversation"][1]["text"]
    )


def test_corrected_attributes_tools_and_note_are_stored(workspace):
    with annotate(workspace, port=0, invite="Ana") as app:
        (ana,) = create_clients(app)
        ana.post_exchange()
        ana.submit_answer(
            choose_better_side, attributes=ATTRIBUTES | {"category": "editing"}, tools=["LLM"], note=" Hm "
        )
        ana.submit_answer(attributes=ATTRIBUTES)
        ana.submit_answer(attributes=ATTRIBUTES | {"guideline": "", "qualities": "'Tis short"})
    assert [label.details for label in read_answers(workspace)] == [
        {"attributes": ATTRIBUTES | {"category": "editing"}, "tools": ["LLM"], "note": "Hm"},
        {},
        {"attributes": ATTRIBUTES | {"guideline": "", "qualities": "'Tis short"}},
    ]
    first_label = read_answers(workspace)[0]
    votes = Votes([first_label, replace(first_label, labeller="Ben", details={})])
    assert votes.get_corrected_attributes()[first_label.pair_id]["category"] == "editing"

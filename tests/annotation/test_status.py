"""Tests that `status`, `annotate` and the app's progress describe the same state of the queue."""

import uuid

import pytest
from annotation_client import Client, choose_better_side, create_workspace, read_outcomes
from support import generate_learnable_pairs

from prefsmith import annotate, status
from prefsmith.data.row import Row
from prefsmith.workspace.directory import Workspace
from prefsmith.workspace.label_store import OVERRULED, LabelStore, Selection
from prefsmith.workspace.run_state import update_run_state

PAIRS = generate_learnable_pairs(6)
FINISHED_MESSAGE = "The job is done."


@pytest.fixture
def workspace(tmp_path):
    return create_workspace(tmp_path / "workspace", PAIRS[:4])


def finish_run(workspace):
    """Store the state of a finished run that has read every label."""
    with LabelStore.open(workspace) as store:
        last_label = store.get_last_label_number()
    update_run_state(Workspace(workspace), finished=True, next_step=FINISHED_MESSAGE, last_label=last_label)


def undo_answer(client, answer):
    client.post_exchange(answer={"submission": uuid.uuid4().hex, "id": answer["id"], "choice": "undo"})


def test_status_counts_only_pairs_whose_outcome_changed_since_the_last_run(workspace):
    with annotate(workspace, port=0, invite=["Ana", "Ben"], overlap=1) as app:
        ana, ben = map(Client, app.invitations.values())
        assert not ana.post_exchange()["progress"]["is_job_finished"]
        used_answer = ana.submit_answer()
        finish_run(workspace)
        undo_answer(ana, ana.submit_answer())
        ana.submit_answer(lambda pair: "skip")
        assert ben.post_exchange()["progress"]["is_job_finished"]
        confirmation = ben.submit_answer()
        assert confirmation["id"] == used_answer["id"]
        assert (status(workspace).finished, status(workspace).next_step) == (True, FINISHED_MESSAGE)

        undo_answer(ana, used_answer)
        undo_answer(ben, confirmation)
        assert status(workspace).next_step.startswith("Answers to 1 pair changed")
        ben.submit_answer(lambda pair: "tie")
    result = status(workspace)
    assert not result.finished and "2 pairs changed" in result.next_step and "the 3 left" in result.next_step


def test_annotate_and_status_count_the_same_waiting_pairs_with_overlap(workspace):
    with annotate(workspace, port=0, invite="Ana", overlap=1) as app, Client(app.invitations["Ana"]) as ana:
        ana.post_exchange()
        ana.submit_answer()
        progress = ana.post_exchange()["progress"]
    assert (progress["waiting"], progress["complete"], progress["total"]) == (3, 0, 4)
    with annotate(workspace, port=0, overlap=1) as app:
        assert (app.waiting, app.waiting_for_votes) == (status(workspace).waiting, 1) == (3, 1)


@pytest.mark.parametrize("is_restarted", [False, True])
def test_cancelled_draw_leaves_the_app_and_its_late_answer_is_stored(tmp_path, is_restarted):
    workspace = create_workspace(tmp_path / "workspace", [])
    with LabelStore.open(workspace) as store:
        store.queue_for_verification(Row("pool", 1, pair) for pair in PAIRS)
    app = annotate(workspace, port=0, invite="Ana", overlap=0)
    ana = Client(app.invitations["Ana"])
    first_pair, *prefetched_pairs = ana.post_exchange()["pairs"]
    with LabelStore.open(workspace) as store:
        store.cancel_selections(pair.id for pair in PAIRS[:5])
    if is_restarted:
        app.stop()
        app = annotate(workspace, port=0, overlap=0)
    with app:
        answer = {"submission": "1", "id": first_pair["id"], "choice": choose_better_side(first_pair)}
        response = ana.post_exchange(answer=answer)
    assert {pair["id"] for pair in prefetched_pairs} <= set(response["gone"])
    assert response["progress"]["waiting"] == response["progress"]["total"] == status(workspace).waiting == 1
    assert read_outcomes(workspace) == {PAIRS[0].id: PAIRS[0].winner}


def test_overruled_pair_of_the_judges_is_marked_as_overruled_and_not_queued(workspace):
    pair = PAIRS[5]
    with LabelStore.open(workspace) as store:
        store.start_round(2, [Selection(pair.id, 2, "informative")])
        store.save_selection(Selection(pair.id, None, OVERRULED, Row("pool", 1, pair)))
        assert store.list_selection_summaries()[-1] == (pair.id, 2, OVERRULED, False)

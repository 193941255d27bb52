"""API routes of the lead's page."""

from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field, StringConstraints

from prefsmith.annotation.access_tokens import AccessTokenStore
from prefsmith.annotation.annotator_routes import (
    ORIGIN,
    FormText,
    Identifier,
    get_queued_pair,
    resolve_winner,
    to_json_response,
)
from prefsmith.annotation.decision_cards import build_cards, get_decisions_version
from prefsmith.annotation.decision_search import (
    DecisionGroup,
    count_decisions,
    read_decision_row,
    search_decisions,
    to_pair_row,
)
from prefsmith.annotation.overview import build_overview
from prefsmith.annotation.review import ReviewGroup, list_review_ids, serialize_reviews
from prefsmith.annotation.task_queue import AnnotationQueue
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import Pair
from prefsmith.workspace.directory import Workspace
from prefsmith.workspace.label_store import OVERRULED, LabelStore, Selection
from prefsmith.workspace.votes import Label, Votes

SearchText = Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)]


class NameRequest(BaseModel):
    name: FormText


class Ruling(BaseModel):
    """The lead's label for a pair, which overrides all votes."""

    submission: Identifier
    id: Identifier
    choice: Literal["left", "right", "tie", "undecided"]
    row_index: int | None = Field(None, ge=0)  # The decision row to overrule, or None for a reviewed pair.
    left: Identifier  # The hash of the response that the page displayed on the left.


def create_lead_router(
    workspace: Workspace, queue: AnnotationQueue, token_store: AccessTokenStore
) -> APIRouter:
    """Return the routes that require the lead's token."""
    router = APIRouter()

    @router.get("/overview")
    def get_overview() -> Response:
        return to_json_response(build_overview(workspace.path, token_store.members))

    @router.get("/review-ids")
    def get_review_ids(group: ReviewGroup) -> list[str]:
        with LabelStore.open(workspace.path) as store:
            return list_review_ids(store, group)

    @router.get("/reviews")
    def get_reviews(pair_ids: Annotated[list[Identifier], Query(alias="id", max_length=100)]) -> Response:
        with LabelStore.open(workspace.path) as store:
            return to_json_response(serialize_reviews(store, pair_ids))

    @router.post("/invite")
    def issue_token(body: NameRequest) -> str:
        return token_store.issue_token(body.name)

    @router.post("/remove")
    def revoke_access(request: Request, body: NameRequest) -> None:
        token_store.revoke_tokens(body.name, except_token=request.state.token)
        queue.release_leases(body.name)

    @router.get("/decisions")
    def list_decisions(
        decision: DecisionGroup | None = None, text: SearchText = "", start: Annotated[int, Query(ge=0)] = 0
    ) -> Response:
        version = get_decisions_version(workspace)
        rows, next_index = search_decisions(workspace.path, decision, text, start)
        return to_json_response(
            {"rows": build_cards(workspace, rows), "next": next_index, "version": version}
        )

    @router.get("/decision-count")
    def get_decision_count(decision: DecisionGroup | None = None, text: SearchText = "") -> dict[str, int]:
        return count_decisions(workspace.path, decision, text)

    @router.get("/decisions-version")
    def get_version() -> str:
        return get_decisions_version(workspace)

    @router.get("/decision")
    def get_decision(row_index: Annotated[int, Query(ge=0)]) -> Response:
        row = read_decision_row(workspace.path, row_index)
        return to_json_response(build_cards(workspace, [row])[0] if row else None)

    def find_ruled_pair(ruling: Ruling) -> tuple[Selection, Pair]:
        with LabelStore.open(workspace.path) as store:
            previous_ruling = Votes(store.list_answers_for_pairs([ruling.id])).rulings.get(ruling.id)
            # An overruled pair is not in the queue, and its decision row changes with each run.
            if previous_ruling and (selection := store.get_selection(ruling.id)).queued:
                return replace(selection, sampling=previous_ruling.sampling), selection.queued.pair
        if ruling.row_index is None:
            return get_queued_pair(queue, ruling.id)
        decision_row = read_decision_row(workspace.path, ruling.row_index)
        is_allowed = decision_row and build_cards(workspace, [decision_row])[0].get("can_overrule")
        row = to_pair_row(decision_row) if decision_row and is_allowed else None
        if not row or row.pair.id != ruling.id:
            raise PrefsmithError(
                "This pair cannot be overruled, or the decisions have changed. Search again."
            )
        return Selection(ruling.id, None, OVERRULED, row), row.pair

    @router.post("/rule")
    def record_ruling(request: Request, ruling: Ruling) -> None:
        selection, pair = find_ruled_pair(ruling)
        if ruling.left not in pair.hashes[1:]:
            raise PrefsmithError("The left response does not belong to this pair. Reload the page.")
        displayed_pair = pair if ruling.left == pair.winner else pair.flipped()
        lead_name = request.state.person.name
        label = Label(
            pair_id=pair.id,
            winner=resolve_winner(displayed_pair, ruling.choice),
            kind="gold",
            labeller=lead_name,
            sampling=selection.sampling,
            origin=ORIGIN,
            shown_first=ruling.left,
            submission=f"{lead_name} {ruling.submission}",
            details={"is_ruling": True},
        )
        queue.record_answer(label, selection)

    return router

"""API routes of the labelling page."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, StringConstraints
from pydantic_core import to_json

from prefsmith.annotation.serializers import order_for_annotator, serialize_diff, serialize_pair
from prefsmith.annotation.spreadsheets.reader import build_attribute_details
from prefsmith.annotation.task_queue import AnnotationQueue
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.hashing import hash_texts
from prefsmith.core.pair import Pair
from prefsmith.judging.prompt_templates import PromptTemplates
from prefsmith.judging.response_schemas import Attributes
from prefsmith.workspace.directory import Workspace
from prefsmith.workspace.label_store import Selection
from prefsmith.workspace.run_state import has_run_finished
from prefsmith.workspace.votes import WITHDRAWN, Label

ORIGIN = "the app"  # The stored `Label.origin` of every label from the app.
# Characters per text field. Three such fields fit in a request of `MAX_REQUEST_BYTES`.
_MAX_TEXT_LENGTH = 20_000

Tool = Literal["search", "ran code", "calculator", "LLM"]
Identifier = Annotated[str, StringConstraints(min_length=1, max_length=64)]
FormText = Annotated[str, StringConstraints(strip_whitespace=True, max_length=_MAX_TEXT_LENGTH)]


class Answer(BaseModel):
    """An annotator's action on a pair. Browsers store unsent answers in this shape."""

    submission: Identifier  # An idempotency key, so that a resent answer is stored once.
    id: Identifier
    choice: Literal["left", "right", "tie", "undecided", "skip", "undo"]
    attributes: dict[str, FormText] = {}
    tools: list[Tool] = Field([], max_length=8)
    note: FormText = ""
    seconds: float | None = Field(None, ge=0, allow_inf_nan=False)


class ExchangeRequest(BaseModel):
    """Submits at most one answer and requests more pairs."""

    answer: Answer | None = None
    holding: list[Identifier] = Field([], max_length=100)  # Ids of the page's loaded, unanswered pairs.
    drafted: list[Identifier] = Field([], max_length=100)  # Ids of pairs with a draft, to lease first.
    with_skipped: bool = False


def to_json_response(value: object) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), media_type="application/json")


def resolve_winner(displayed_pair: Pair, choice: str) -> str:
    """Convert `choice` to a `Label.winner`. The chosen response of `displayed_pair` is on the left."""
    _, left_hash, right_hash = displayed_pair.hashes
    return {"left": left_hash, "right": right_hash, "undo": WITHDRAWN}.get(choice, choice)


def get_queued_pair(queue: AnnotationQueue, pair_id: str) -> tuple[Selection, Pair]:
    """Return the selection record and the pair, or raise `PrefsmithError` if `pair_id` is not queued."""
    selection = queue.get_selection(pair_id)
    if not selection or not selection.queued:
        raise PrefsmithError("This pair is not in the workspace's queue. Reload the page.")
    return selection, selection.queued.pair


def create_annotator_router(workspace: Workspace, queue: AnnotationQueue) -> APIRouter:
    """Return the routes that any valid token can use."""
    router = APIRouter()
    settings = (workspace.read_job() or {}).get("settings", {})
    prompt_directory, guideline_path = (
        Path(path) if (path := settings.get(name)) else None for name in ("prompts", "guideline")
    )
    templates = PromptTemplates(prompt_directory, guideline_path)

    @router.get("/me")
    def get_session(request: Request) -> dict[str, Any]:
        choices = {name: get_args(field.annotation) for name, field in Attributes.model_fields.items()}
        return vars(request.state.person) | {
            "workspace": hash_texts([str(workspace.path.resolve())]),
            "guideline": templates.guideline,
            "choices": choices,
            "tools": get_args(Tool),
            "max_text_length": _MAX_TEXT_LENGTH,
        }

    @router.post("/exchange")
    def handle_exchange(request: Request, body: ExchangeRequest) -> Response:
        """Store the answer, if there is one, and lease more pairs to the annotator."""
        annotator = request.state.person.name
        if body.answer:
            _apply_answer(queue, annotator, body.answer)
        if body.with_skipped:
            queue.clear_skips(annotator)
        new_selections, lost_ids = queue.lease_pairs(annotator, body.holding, body.drafted)
        pairs = [
            serialize_pair(order_for_annotator(selection.queued.pair, annotator), selection.guidance)
            for selection in new_selections
            if selection.queued
        ]
        progress = queue.get_progress(annotator) | {"is_job_finished": has_run_finished(workspace.path)}
        return to_json_response({"pairs": pairs, "gone": lost_ids, "progress": progress})

    @router.get("/differences/{pair_id}")
    def diff_responses(request: Request, pair_id: str) -> Response:
        _, pair = get_queued_pair(queue, pair_id)
        return to_json_response(serialize_diff(order_for_annotator(pair, request.state.person.name)))

    @router.post("/protocol")
    def render_protocol(attributes: Attributes) -> str:
        return templates.render_protocol(attributes, has_tools=True)

    return router


def _apply_answer(queue: AnnotationQueue, annotator: str, answer: Answer) -> None:
    selection, pair = get_queued_pair(queue, answer.id)
    details = _build_details(answer, selection)
    if answer.choice == "skip":
        queue.skip_pair(annotator, pair.id, details)
        return
    # Undoing a skip stores nothing. Undoing a vote stores a label that withdraws it.
    if answer.choice == "undo" and queue.restore_skipped_pair(annotator, pair.id):
        return
    displayed_pair = order_for_annotator(pair, annotator)
    label = Label(
        pair_id=pair.id,
        winner=resolve_winner(displayed_pair, answer.choice),
        kind="gold",
        labeller=annotator,
        sampling=selection.sampling,
        origin=ORIGIN,
        shown_first=displayed_pair.hashes[1],
        submission=f"{annotator} {answer.submission}",
        details=(details | {"seconds": answer.seconds}) if answer.seconds else details,
    )
    queue.record_answer(label)


def _build_details(answer: Answer, selection: Selection) -> dict[str, Any]:
    """Return the non-empty `Label.details` that the annotator entered in the form."""
    try:
        attribute_details = build_attribute_details(answer.attributes, selection.guidance)
    except ValueError as error:
        raise PrefsmithError(f"Invalid attributes: {error}.") from None
    details = {"note": answer.note, **attribute_details, "tools": answer.tools}
    return {key: value for key, value in details.items() if value}

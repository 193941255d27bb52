"""The routes `/score` and `/rank`, which take conversations and return raw rewards."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, WithJsonSchema

from prefsmith.data.messages import build_rollouts
from prefsmith.inference.rollout_checks import check_responses_distinguishable
from prefsmith.inference.server.scoring import ScoredInputs, ScoringService

# A list whose validation stops at the first invalid item. A million validation errors would take gigabytes.
type Items[Item] = Annotated[list[Item], Field(fail_fast=True)]

_EXAMPLE_MESSAGES: Any = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]

_MESSAGE_SCHEMA: Any = {
    "type": "object",
    "description": "Extra fields, such as `tool_calls`, are passed to the chat template.",
    "properties": {"role": {"type": "string"}, "content": {"type": ["string", "array", "null"]}},
}
# `ConversationEncoder` validates these, so that the server accepts the same values as `RewardModel`.
Message = Annotated[dict[str, Any], WithJsonSchema(_MESSAGE_SCHEMA)]
TextOrMessages = Annotated[
    Any, WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "array", "items": _MESSAGE_SCHEMA}]})
]


class Rollout(BaseModel):
    """Extra fields are ignored, unless they hold media, which makes the rollout unscorable."""

    model_config = ConfigDict(extra="allow")
    prompt: TextOrMessages = Field(description="A string is a user message, unless it is in a chat template.")
    response: TextOrMessages


class ScoreRequest(BaseModel):
    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"example": {"conversations": [_EXAMPLE_MESSAGES]}}
    )
    conversations: Items[Items[Message] | Rollout | str]
    tools: Items[dict[str, Any]] | None = None
    unscorable: Literal["raise", "skip"] | FiniteFloat | None = Field(
        None, description="Replaces the server's --unscorable. A number is the floor."
    )
    complete_groups: bool = Field(
        False, description="States that the request has all rollouts of each prompt. Judges require it."
    )


class UnscorableItem(BaseModel):
    index: int
    reason: str


class ScoreReply(BaseModel):
    rewards: list[float | None]
    tokens: int
    unscorable: list[UnscorableItem] = Field(description="The conversations that got null or the floor.")
    abstentions: dict[str, int] | None = Field(
        None,
        description="With judges, the number of comparisons without a verdict, by reason.",
        exclude_if=lambda value: value is None,
    )


class RankRequest(BaseModel):
    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"example": {"prompt": "2 + 2?", "responses": ["5", "4"]}}
    )
    prompt: str | Items[Message]
    responses: Items[TextOrMessages] = Field(min_length=1)
    tools: Items[dict[str, Any]] | None = None


class RankReply(ScoreReply):
    order: list[int] = Field(description="Indices of the responses, by descending reward.")


def create_native_router(service: ScoringService) -> APIRouter:
    """Return the routes `/score` and `/rank`, backed by `service`."""
    router = APIRouter(tags=["prefsmith"])

    @router.post("/score")
    async def score(body: ScoreRequest) -> ScoreReply:
        """Returns a raw reward for each conversation."""
        policy = service.unscorable_policy if body.unscorable is None else body.unscorable
        scored = await service.score_inputs(
            body.model_dump()["conversations"],
            body.tools,
            policy=policy,
            has_complete_groups=body.complete_groups,
        )
        return ScoreReply(**_build_reply_fields(scored))

    @router.post("/rank")
    async def rank(body: RankRequest) -> RankReply:
        """Returns a raw reward for each response to one prompt, and the responses' order."""
        fields = body.model_dump()
        rollouts = build_rollouts(fields["prompt"], fields["responses"])
        scored = await service.score_inputs(rollouts, body.tools, has_complete_groups=True)
        check_responses_distinguishable(rollouts, scored.rewards)
        order = sorted(range(len(scored.rewards)), key=lambda index: -scored.rewards[index])
        return RankReply(**_build_reply_fields(scored), order=order)

    return router


def _build_reply_fields(scored: ScoredInputs) -> dict[str, Any]:
    unscorable = [{"index": index, "reason": reason} for index, reason in scored.unscorable_reasons.items()]
    return {
        "rewards": scored.rewards,
        "tokens": sum(scored.token_counts),
        "unscorable": unscorable,
        "abstentions": scored.group_rewards.abstention_counts if scored.group_rewards else None,
    }

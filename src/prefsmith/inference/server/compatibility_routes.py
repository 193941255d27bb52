"""Routes compatible with vLLM, SGLang, OpenRLHF and slime, each with that server's schemas and defaults."""

import base64
import struct
import time
import uuid
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any, Literal, Self

from fastapi import APIRouter
from pydantic import AliasChoices, BaseModel, Field, StrictInt, model_validator
from scipy.special import expit

from prefsmith.inference.server.encoding import parse_query_and_prompt, parse_text_or_token_ids
from prefsmith.inference.server.native_routes import Items, Rollout
from prefsmith.inference.server.scoring import ScoredInputs, ScoringService

TextsOrTokenIds = str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]]


class PoolingRequest(BaseModel):
    """vLLM clients send `input` or `messages`. SGLang clients send `text` or `input_ids`."""

    model: str | None = Field(None, max_length=1000)
    input: TextsOrTokenIds | None = None
    messages: Items[dict[str, Any]] | None = None
    text: TextsOrTokenIds | None = Field(None, validation_alias=AliasChoices("text", "input_ids"))
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "activation", "softmax")
    )
    chat_template_kwargs: dict[Literal["tools"], Items[dict[str, Any]] | None] | None = None
    task: Literal["classify"] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    # Other values of these three would read the reward at a token other than the end of the response.
    truncate_prompt_tokens: Literal[-1] | None = None
    add_generation_prompt: Literal[False] = False
    continue_final_message: Literal[False] = False

    @model_validator(mode="after")
    def _check_single_input_field(self) -> Self:
        if [self.input, self.messages, self.text].count(None) != 2:
            raise ValueError("give one of input, messages and text")
        return self

    def list_inputs(self) -> list[Any]:
        """Return one item per conversation: a message list, a string or a list of token ids."""
        if self.messages is not None:
            return [self.messages]
        inputs = self.text if self.input is None else self.input
        if isinstance(inputs, str) or (inputs and isinstance(inputs[0], int)):
            return [inputs]
        return list(inputs or ())

    def apply_activation(self, rewards: list[float]) -> list[float]:
        """Return the sigmoid of `rewards`, as vLLM does unless `use_activation` is false."""
        return rewards if self.use_activation is False else expit(rewards).tolist()

    def encode_vector(self, value: float) -> list[float] | str:
        """Return `value` as a one-element vector in `encoding_format`."""
        if self.encoding_format == "base64":
            return base64.b64encode(struct.pack("<f", value)).decode()
        return [value]


class OpenRLHFRequest(BaseModel):
    query: Items[str] | str
    prompts: list[Any] | None = None


def create_compatibility_router(service: ScoringService) -> APIRouter:
    """Return the routes of vLLM, SGLang, OpenRLHF and slime, backed by `service`."""
    router = APIRouter()

    async def score_pooling_request(body: PoolingRequest) -> ScoredInputs:
        tools = (body.chat_template_kwargs or {}).get("tools")
        parse_input = parse_text_or_token_ids if body.messages is None else None
        return await service.score_inputs(body.list_inputs(), tools, parse_input)

    def describe_scoring(unscorable_indices: Iterable[int]) -> dict[str, Any]:
        """Return the extra fields from which `eval` learns what the rewards alone cannot show."""
        fields = {"unscorable": list(unscorable_indices), "reasoning": service.reasoning}
        return {name: value for name, value in fields.items() if value}

    def build_list_response(
        id_prefix: str, body: PoolingRequest, scored: ScoredInputs, entries: list[dict[str, Any]]
    ) -> dict[str, Any]:
        token_count = sum(scored.token_counts)
        return {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": body.model or service.model_name,
            "data": [{"index": index, **entry} for index, entry in enumerate(entries)],
            "usage": {"prompt_tokens": token_count, "total_tokens": token_count, "completion_tokens": 0},
            **describe_scoring(scored.unscorable_reasons),
        }

    @router.post("/classify", name="classify", tags=["vLLM", "SGLang"])
    async def handle_classify(body: PoolingRequest) -> dict[str, Any] | list[dict[str, Any]]:
        """vLLM: `data[i].probs[0]`, raw if `use_activation` is false. SGLang: `[i].embedding[0]`, raw."""
        scored = await score_pooling_request(body)
        is_vllm_request = body.text is None
        if is_vllm_request:
            entries = [
                {"label": "LABEL_0", "probs": [value], "num_classes": 1}
                for value in body.apply_activation(scored.rewards)
            ]
            return build_list_response("classify", body, scored, entries)
        entries = [
            {
                "embedding": [reward],
                "meta_info": {"prompt_tokens": token_count},
                **describe_scoring([index] if index in scored.unscorable_reasons else []),
            }
            for index, (reward, token_count) in enumerate(
                zip(scored.rewards, scored.token_counts, strict=True)
            )
        ]
        is_batch = body.list_inputs() == body.text
        return entries if is_batch else entries[0]

    @router.post("/pooling", name="pooling", tags=["vLLM"])
    async def handle_pooling(body: PoolingRequest) -> dict[str, Any]:
        """`data[i].data[0]` is the sigmoid of the reward, or the raw reward if `use_activation` is false."""
        scored = await score_pooling_request(body)
        values = body.apply_activation(scored.rewards)
        entries = [{"object": "pooling", "data": body.encode_vector(value)} for value in values]
        return build_list_response("pool", body, scored, entries)

    @router.post("/v1/embeddings", name="embeddings", tags=["SGLang"])
    async def handle_embeddings(body: PoolingRequest) -> dict[str, Any]:
        """`data[i].embedding[0]` is the raw reward."""
        scored = await score_pooling_request(body)
        entries = [
            {"object": "embedding", "embedding": body.encode_vector(reward)} for reward in scored.rewards
        ]
        return build_list_response("embd", body, scored, entries)

    @router.get("/v1/models", name="models", tags=["vLLM", "SGLang"])
    async def list_models() -> dict[str, Any]:
        """The served model and its token limit."""
        model = {"id": service.model_name, "object": "model", "max_model_len": service.max_tokens}
        return {"object": "list", "data": [model]}

    @router.post("/get_reward", tags=["OpenRLHF"])
    async def get_reward(body: OpenRLHFRequest) -> dict[str, Any]:
        """`rewards[i]` is the raw reward of `query[i]`, which begins with `prompts[i]`."""
        queries = [body.query] if isinstance(body.query, str) else body.query
        prompts = (body.prompts or [])[: len(queries)]
        inputs = list(zip_longest(queries, prompts))
        scored = await service.score_inputs(inputs, parse_input=parse_query_and_prompt)
        return {
            "rewards": scored.rewards,
            "scores": scored.rewards,
            "extra_logs": {},
            **describe_scoring(scored.unscorable_reasons),
        }

    @router.post("/slime", name="slime", tags=["slime"])
    async def handle_slime(body: Rollout) -> float:
        """The response body is the raw reward."""
        scored = await service.score_inputs([body.model_dump()])
        return scored.rewards[0]

    return router

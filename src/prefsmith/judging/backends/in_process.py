"""A backend that runs a transformers chat model in this process."""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import batched, groupby
from typing import Any

from prefsmith.core.settings.model import ModelSettings, RuntimeSettings
from prefsmith.judging.backends.base import (
    DEFAULT_MAX_REPLY_TOKENS,
    SAMPLING_TEMPERATURE,
    ProgressCallback,
    Request,
)
from prefsmith.judging.response_cache import Reply, ReplyStore
from prefsmith.judging.response_schemas import FIRST, SECOND, BareVerdict
from prefsmith.judging.spec import ModelSpec
from prefsmith.model.causal_lm import LanguageModel
from prefsmith.model.hardware import choose_device, choose_dtype
from prefsmith.model.packing import Tokens
from prefsmith.model.pretrained import PretrainedModelLoader

# Requests per commit to the reply store, by device type.
_BATCH_SIZES = {"cpu": 16, "cuda": 256}
# Without these JSON Schema limits, a small model may never end a string or an array.
_LENGTH_LIMITS = {"string": {"maxLength": 240}, "array": {"maxItems": 12}}
_VERDICT_TEXTS = [BareVerdict(better=side).model_dump_json().replace(":", ": ") for side in (FIRST, SECOND)]


class InProcessBackend:
    """Loads the model at the first request, and constrains decoding to the response schema."""

    def __init__(self, spec: ModelSpec, store: ReplyStore, settings: RuntimeSettings) -> None:
        self._spec = spec
        self._store = store
        # int8 applies only to reward networks.
        overrides = {"max_tokens": spec.context} | ({"dtype": "auto"} if settings.dtype == "int8" else {})
        self._settings = ModelSettings(**settings.select_fields(RuntimeSettings, **overrides))
        self._model_loader = PretrainedModelLoader(spec.model, self._settings)
        self._model_loader.check_can_generate()
        self._device = choose_device(settings.device)
        renderer = self._model_loader.renderer
        self._encode_prompt = lru_cache(2 * max(_BATCH_SIZES.values()))(renderer.encode_question)
        self._context_tokens = renderer.max_tokens
        self._reply_limit = spec.reply or min(DEFAULT_MAX_REPLY_TOKENS, self._context_tokens // 4)

    @cached_property
    def identity(self) -> str:
        return f"{self._model_loader.fingerprint} {choose_dtype(self._settings.dtype, self._device)}"

    def get_reply_limit(self, prompt: str) -> int:
        return self._reply_limit

    def can_fit_prompt(self, prompt: str) -> bool:
        tokens = self._encode_prompt(prompt)
        return tokens is not None and len(tokens) + self._reply_limit <= self._context_tokens

    def complete_requests(self, requests: Iterable[Request], on_progress: ProgressCallback) -> dict[str, str]:
        for _, group in groupby(requests, lambda request: (request.schema, request.is_sampled)):
            for batch in batched(group, _BATCH_SIZES[self._device.type]):
                prompts: list[Any] = [self._encode_prompt(request.prompt) for request in batch]
                if batch[0].schema is BareVerdict:
                    replies = self._score_verdicts(prompts)
                else:
                    replies = self._generate_replies(batch, prompts)
                for request, reply in zip(batch, replies, strict=True):
                    self._store.add_reply(self._spec.name, request.key, reply, cost=0)
                self._store.commit()
                for request in batch:
                    on_progress(request.key, True)
        return {}

    def unload_model(self) -> None:
        vars(self).pop("_model", None)

    @cached_property
    def _model(self) -> LanguageModel:
        return LanguageModel(self._model_loader, self._settings)

    def _score_verdicts(self, prompts: list[Tokens]) -> list[Reply]:
        """Return each prompt's likelier verdict with its exact probability, from one forward pass."""
        first_probabilities = self._model.compute_answer_probabilities(prompts, _VERDICT_TEXTS)[:, 0].tolist()
        return [
            Reply(
                text=_VERDICT_TEXTS[1 if p_first < 0.5 else 0],
                p_first=p_first,
                cut_at=None,
                tokens_in=len(prompt),
                tokens_out=1,
            )
            for prompt, p_first in zip(prompts, first_probabilities, strict=True)
        ]

    def _generate_replies(self, requests: Sequence[Request], prompts: list[Tokens]) -> list[Reply]:
        assert requests[0].schema
        schema = requests[0].schema.get_json_schema()
        properties = {name: _add_length_limits(field) for name, field in schema["properties"].items()}
        seeds = [int(request.key[:15], 16) for request in requests]
        temperature = SAMPLING_TEMPERATURE if requests[0].is_sampled else 0
        generations = self._model.generate_json(
            prompts, schema | {"properties": properties}, self._reply_limit, temperature, seeds
        )
        return [
            Reply(
                text=generation.text,
                p_first=None,
                cut_at=None if generation.is_complete else self._reply_limit,
                tokens_in=len(prompt),
                tokens_out=generation.token_count,
            )
            for prompt, generation in zip(prompts, generations, strict=True)
        ]


def _add_length_limits(field: dict[str, Any]) -> dict[str, Any]:
    items = {"items": _add_length_limits(field["items"])} if "items" in field else {}
    return field | _LENGTH_LIMITS.get(field["type"], {}) | items

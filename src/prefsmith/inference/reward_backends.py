"""Reward backends: a model in this process, or a reward server."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from prefsmith.core.errors import PrefsmithError, Unscorable
from prefsmith.core.files import StrPath
from prefsmith.core.pair import Conversation
from prefsmith.core.settings.evaluation import ServedRewardSettings
from prefsmith.core.settings.model import RewardSettings
from prefsmith.inference.client.protocol_client import ProtocolClient
from prefsmith.inference.float32_agreement import AgreementSample, Float32Agreement

if TYPE_CHECKING:
    from prefsmith.inference.reward_model import RewardModel

type Model = StrPath | RewardModel

# Matches `URL` or `MODEL@URL`.
SERVER_PATTERN = re.compile(r"(?:(?P<model>.*?)@)?(?P<url>https?://.+)")

# Part of the cache key. Increment it when a change to rendering or to the network changes rewards.
_REWARDS_VERSION = 2
_REWARD_INDEPENDENT_SETTINGS = ("device", "pack_tokens", "trust_remote_code")
# OpenRLHF's server silently truncates longer texts, unless it was started with a higher --max_len.
_OPENRLHF_MAX_TOKENS = 2048
_PROBE_PROMPT = "2 + 2?"
_PROBE_RESPONSES = ("4", "Five, I would guess.", "Two and two make **four**.")


class RewardBackend(Protocol):
    """Computes rewards for `eval` and for `curate --filter-model`."""

    name: str
    settings: dict[str, Any]  # Everything that the rewards depend on. Used as a cache key.
    chunk_size: int  # Conversations to score between two writes to the cache.

    def load_model(self, expected_count: int = 0) -> None:
        """Prepare to compute about `expected_count` rewards. Not called if every reward is cached."""

    def compute_rewards(
        self, conversations: Sequence[Conversation], on_progress: Callable[[int], object]
    ) -> list[float | Unscorable]:
        """Return one result per conversation. `on_progress` receives the number of newly scored ones."""


def open_reward_backend(model: Model, settings: ServedRewardSettings) -> RewardBackend:
    """Return the backend for a directory, a Hub id, `URL`, `MODEL@URL` or a loaded model."""
    if not isinstance(model, str | os.PathLike):
        return LocalRewardBackend(model.get_location(), model.settings, model)
    if server_match := SERVER_PATTERN.fullmatch(str(model)):
        return ServerRewardBackend(server_match["model"], server_match["url"], settings)
    return LocalRewardBackend(model, settings)


class LocalRewardBackend:
    """Scores in this process. The weights are not loaded until `load_model`, unless given `loaded_model`."""

    def __init__(
        self, model: StrPath, settings: RewardSettings, loaded_model: RewardModel | None = None
    ) -> None:
        from prefsmith.model.hardware import choose_device, choose_dtype
        from prefsmith.model.pretrained import PretrainedModelLoader

        model_loader = PretrainedModelLoader(model, settings)
        device = choose_device(settings.device)
        self.name = loaded_model.name if loaded_model else str(model)
        self.settings = {
            "version": _REWARDS_VERSION,
            "model": model_loader.fingerprint,
            "dtype": str(choose_dtype(model_loader.choose_dtype_name(settings), device)),
            "max_tokens": model_loader.renderer.max_tokens,
            "normalize": settings.normalize,
        }
        # Any other setting that is not at its default is assumed to change the rewards.
        other_names = RewardSettings.model_fields.keys() - {*self.settings, *_REWARD_INDEPENDENT_SETTINGS}
        self.settings |= settings.model_dump(include=other_names, exclude_defaults=True)
        self.chunk_size = 8192 if device.type == "cuda" else 96
        self._model_settings = settings.select_fields(RewardSettings)
        self._model: Any = loaded_model

    def load_model(self, expected_count: int = 0) -> None:
        from prefsmith.inference.reward_model import RewardModel

        if not self._model:
            self._model = RewardModel(self.name, expected_count=expected_count, **self._model_settings)

    def compute_rewards(
        self, conversations: Sequence[Conversation], on_progress: Callable[[int], object]
    ) -> list[float | Unscorable]:
        results = self._model.score_groups([[conversation] for conversation in conversations], on_progress)
        return [result[0] if isinstance(result, list) else result for result in results]

    def measure_agreement(
        self, groups: Iterable[Sequence[Conversation]], results: Iterable[list[float] | Unscorable]
    ) -> Float32Agreement | None:
        """With int8, compare a sample of `results`, which are the rewards of `groups`, with float32."""
        if self._model_settings["dtype"] != "int8":
            return None
        agreement_sample = AgreementSample("int8")
        for index, result in enumerate(results):
            if not isinstance(result, Unscorable):
                agreement_sample.add_row(index, result)
        self.load_model()
        return agreement_sample.measure_agreement(self._model, groups)


class ServerRewardBackend:
    """Scores on a server that implements the protocol of vLLM, SGLang or OpenRLHF."""

    chunk_size = 512

    def __init__(self, model: str | None, url: str, settings: ServedRewardSettings) -> None:
        max_tokens = settings.max_tokens
        if not max_tokens and settings.protocol == "openrlhf":
            max_tokens = _OPENRLHF_MAX_TOKENS
        self._renderer: Any = None
        self._prefix_to_strip = ""
        if max_tokens or settings.reasoning or settings.protocol != "vllm":
            self._load_renderer(model, settings, max_tokens)
        self._client = ProtocolClient(url, model, settings.protocol, self._render_text)
        self.name = f"{model}@{self._client.address}" if model else self._client.address
        self.settings = {
            "server": self.name,
            "protocol": settings.protocol,
            "limit": max_tokens,
            # The same URL may serve a different model in the next run, which only its rewards would reveal.
            "probes": [self._request_probe_reward(response) for response in _PROBE_RESPONSES],
        }
        if self._renderer and self._renderer.reasoning:
            self.settings["reasoning"] = self._renderer.reasoning
        if self._client.server_reasoning:
            self.settings["server_reasoning"] = self._client.server_reasoning

    def load_model(self, expected_count: int = 0) -> None:
        """Do nothing: the server has already loaded its model."""

    def compute_rewards(
        self, conversations: Sequence[Conversation], on_progress: Callable[[int], object]
    ) -> list[float | Unscorable]:
        encodings = self._renderer.encode_conversations(conversations) if self._renderer else conversations
        errors = [encoding if isinstance(encoding, Unscorable) else None for encoding in encodings]
        scorable_conversations = [
            conversation for conversation, error in zip(conversations, errors, strict=True) if not error
        ]
        # The other protocols send text, which the renderer produces.
        if self._renderer and self.settings["protocol"] == "vllm":
            scorable_conversations = [
                (self._renderer.apply_reasoning(messages, tools), tools)
                for messages, tools in scorable_conversations
            ]
        on_progress(len(conversations) - len(scorable_conversations))
        rewards = iter(self._client.request_rewards(scorable_conversations, on_progress))
        return [error or next(rewards) for error in errors]

    def _load_renderer(
        self, model: str | None, settings: ServedRewardSettings, max_tokens: int | None
    ) -> None:
        if not model:
            raise PrefsmithError(
                "This --protocol, --max-tokens or --reasoning needs the model's tokenizer. Give MODEL@URL."
            )
        from prefsmith.model.pretrained import PretrainedModelLoader

        model_loader = PretrainedModelLoader(model, settings)
        if settings.protocol != "vllm" and not model_loader.has_chat_template:
            raise PrefsmithError(
                f"--protocol {settings.protocol} sends text in a chat template, and {model} has none. "
                "Use --protocol vllm, which sends messages."
            )
        self._renderer = model_loader.renderer
        if max_tokens:
            self._renderer.max_tokens = min(self._renderer.max_tokens, max_tokens)
        tokenizer = self._renderer.tokenizer
        # SGLang tokenizes with special tokens, which would duplicate the template's BOS token.
        if settings.protocol == "sglang" and tokenizer("Hi")["input_ids"][0] == tokenizer.bos_token_id:
            self._prefix_to_strip = tokenizer.bos_token

    def _request_probe_reward(self, response: str) -> float | Unscorable:
        messages = [{"role": "user", "content": _PROBE_PROMPT}, {"role": "assistant", "content": response}]
        return self._client.request_reward(messages, None, allow_refusal=False)

    def _render_text(self, messages: Any, tools: Any) -> str:
        return self._renderer.apply_template(messages, tools).removeprefix(self._prefix_to_strip)

"""A backend that samples from a transformers chat model in this process."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from prefsmith.core.errors import Unscorable
from prefsmith.core.progress import log
from prefsmith.core.settings.generation import MAX_SAMPLE_COUNT, SamplingSettings
from prefsmith.data.cells import RowError
from prefsmith.data.messages import to_messages
from prefsmith.generation.policy_spec import PolicySpec
from prefsmith.generation.samples import Sample, derive_seed
from prefsmith.judging.backends.base import TOO_LONG, ProgressCallback, Request
from prefsmith.judging.backends.in_process import InProcessBackend
from prefsmith.judging.response_cache import ReplyStore, get_sample_key
from prefsmith.model.reasoning import OPENING_TAG, convert_to_think_block, list_block_patterns
from prefsmith.model.sampling import SamplingTask

_TEMPLATE_OPTIONS_FIELD = "chat_template_kwargs"
# The format of Hermes, Qwen and SmolLM.
_TOOL_CALL = re.compile(r"\s*<tool_call>\s*(.*?)\s*</tool_call>", re.DOTALL)


class LocalPolicyBackend(InProcessBackend):
    """Stores each sample as soon as it ends."""

    _spec: PolicySpec
    max_samples_per_request = MAX_SAMPLE_COUNT

    def __init__(self, spec: PolicySpec, store: ReplyStore, settings: SamplingSettings) -> None:
        super().__init__(spec, store, settings)
        self._renderer = self._model_loader.renderer
        self._min_reply_limit, self._reply_limit = spec.choose_reply_limits(self._context_tokens)
        # `--max-tokens` may be raised later, which must sample the cut-off replies again.
        self._reply_limit = min(self._reply_limit, self._context_tokens)
        self._block_patterns = list_block_patterns(self._renderer.tokenizer.get_chat_template())
        if ignored_names := sorted({*settings.extra_body} - {_TEMPLATE_OPTIONS_FIELD}):
            log.warning("%s runs locally, and ignores --extra-body %s.", spec.model, ", ".join(ignored_names))

    def can_fit_prompt(self, prompt: str) -> bool:
        """`complete_requests` decides that, from the tokens of the rendered conversation."""
        return True

    def complete_requests(self, requests: Iterable[Request], on_progress: ProgressCallback) -> dict[str, str]:
        error_reasons: dict[str, str] = {}
        tasks: list[SamplingTask] = []
        task_requests: list[tuple[Request, str]] = []  # With the block that the generation prompt opens.
        for request in requests:
            fields = request.body_fields
            template_options = fields.get(_TEMPLATE_OPTIONS_FIELD) or {}
            text = self._renderer.render_conversation(
                fields["messages"], fields.get("tools"), add_generation_prompt=True, **template_options
            )
            tokens = self._renderer.tokenize_texts([text])[0]
            if isinstance(tokens, Unscorable) or len(tokens) + self._min_reply_limit > self._context_tokens:
                error_reasons[request.key] = tokens.reason if isinstance(tokens, Unscorable) else TOO_LONG
                on_progress(request.key, False)
                continue
            seeds = [derive_seed(get_sample_key(request.key, index)) for index in range(request.sample_count)]
            tasks.append(
                SamplingTask(tokens, seeds, min(self._reply_limit, self._context_tokens - len(tokens)))
            )
            task_requests.append((request, OPENING_TAG if str(text).rstrip().endswith(OPENING_TAG) else ""))
        if not tasks:
            return error_reasons

        remaining_counts = [len(task.seeds) for task in tasks]
        for task_index, offset, completion in self._model.iter_samples(
            tasks, self._spec.temperature, self._spec.top_p or 1
        ):
            request, opened_block = task_requests[task_index]
            sample = self._parse_sample(opened_block + completion.text, request, not completion.is_complete)
            tokens_in = 0 if offset else len(tasks[task_index].prompt)
            reply = sample.to_reply(self._reply_limit, tokens_in, completion.token_count)
            self._store.add_reply(self._spec.name, get_sample_key(request.key, offset), reply, cost=0)
            self._store.commit()
            remaining_counts[task_index] -= 1
            if not remaining_counts[task_index]:
                on_progress(request.key, True)
        return error_reasons

    def _parse_sample(self, text: str, request: Request, is_cut_off: bool) -> Sample:
        """Separate the reasoning and the tool calls in `text` from its content, as a server does."""
        text = convert_to_think_block(text, self._block_patterns) or text
        sample = Sample.from_text(text, is_cut_off=is_cut_off)
        content = sample.content
        tool_calls: list[dict[str, Any]] = []
        if request.body_fields.get("tools") and (call_texts := _TOOL_CALL.findall(content)):
            with suppress(RowError):  # A malformed call stays in the content.
                message = {"role": "assistant", "content": "", "tool_calls": call_texts}
                tool_calls = to_messages(message, "assistant")[0]["tool_calls"]
                content = _TOOL_CALL.sub("", content)
        content = self._renderer.control_token_pattern.sub("", content)
        return Sample(content, sample.reasoning, tool_calls, is_cut_off)

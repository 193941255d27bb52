"""Renders and tokenizes requests outside the event loop. Workers import this module, and have no torch."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import batched, takewhile
from typing import Any

from prefsmith.core.errors import Unscorable
from prefsmith.core.pair import get_message_text
from prefsmith.data.messages import to_messages
from prefsmith.inference.conversations import ConversationEncoder, Tools
from prefsmith.inference.encoder_pool import EncoderPool
from prefsmith.inference.unscorable import Encoding

# Converts an input of a route to a conversation. It is pickled, so it must not be a closure.
InputParser = Callable[[ConversationEncoder, Any], Any]
# A conversation's encoding, and the character count of its response.
EncodedInput = tuple[Encoding, int]

_CONVERSATIONS_PER_TASK = 32
# A task costs the main process more than a request does. So a busy server waits for more requests to join it.
_BATCHING_DELAY_SECONDS = 0.005


@dataclass(frozen=True)
class _Slice:
    """Consecutive inputs of one request."""

    inputs: Sequence[Any]
    first_position: int
    tools: Tools
    parse_input: InputParser | None


class RequestEncoder(ThreadPoolExecutor):
    """Splits a large request into several tasks for `pool`, and joins small requests into one.

    A thread waits for each task, or runs it if `pool` has no workers.
    """

    def __init__(self, pool: EncoderPool) -> None:
        self._parallel_task_count = max(1, pool.worker_count)
        # The second half keeps a large request from blocking the others.
        super().__init__(2 * self._parallel_task_count, "encoding")
        self._pool = pool
        self._unsubmitted: dict[asyncio.Future[list[EncodedInput] | Exception], _Slice] = {}
        self._unsubmitted_count = 0  # Conversations, not slices.
        self._running_task_count = 0

    async def encode_inputs(
        self, inputs: Sequence[Any], tools: Tools, parse_input: InputParser | None
    ) -> list[EncodedInput]:
        """Encode each of `inputs`, or raise the error of the first malformed one."""
        sequences = []
        for starts in batched(range(0, len(inputs), _CONVERSATIONS_PER_TASK), self._parallel_task_count):
            slices = (
                _Slice(inputs[start : start + _CONVERSATIONS_PER_TASK], start + 1, tools, parse_input)
                for start in starts
            )
            for future in list(map(self._enqueue_slice, slices)):
                if isinstance(result := await future, Exception):
                    raise result
                sequences += result
        return sequences

    def _enqueue_slice(self, input_slice: _Slice) -> asyncio.Future[list[EncodedInput] | Exception]:
        loop = asyncio.get_running_loop()
        if not self._unsubmitted:
            loop.call_later(_BATCHING_DELAY_SECONDS if self._running_task_count else 0, self._submit_task)
        future = loop.create_future()
        self._unsubmitted[future] = input_slice
        self._unsubmitted_count += len(input_slice.inputs)
        if self._unsubmitted_count >= _CONVERSATIONS_PER_TASK:
            self._submit_task()
        return future

    def _submit_task(self) -> None:
        slices_by_future, self._unsubmitted = self._unsubmitted, {}
        self._unsubmitted_count = 0
        if not slices_by_future:
            return

        def resolve_futures(task: asyncio.Future[list[list[EncodedInput] | Exception]]) -> None:
            self._running_task_count -= 1
            error = task.exception()
            for index, future in enumerate(slices_by_future):
                if not future.cancelled():
                    future.set_result(error if isinstance(error, Exception) else task.result()[index])

        task = asyncio.get_running_loop().run_in_executor(
            self, self._pool.run_task, _encode_slices, list(slices_by_future.values())
        )
        self._running_task_count += 1
        task.add_done_callback(resolve_futures)


def parse_text_or_token_ids(encoder: ConversationEncoder, item: str | list[int]) -> str:
    return item if isinstance(item, str) else encoder.decode_tokens(item)


def parse_query_and_prompt(encoder: ConversationEncoder, item: tuple[str, object]) -> str | dict[str, str]:
    return encoder.split_prompt_and_response(*item)


def _encode_slices(
    encoder: ConversationEncoder, slices: list[_Slice]
) -> list[list[EncodedInput] | Exception]:
    results: list[list[EncodedInput] | Exception] = []
    for item in slices:
        try:
            conversations = (
                list(map(partial(item.parse_input, encoder), item.inputs))
                if item.parse_input
                else item.inputs
            )
            encodings = encoder.encode_conversations(
                conversations, item.tools, item.first_position, allow_unscorable=True
            )
            results.append(
                [
                    (
                        encoding,
                        0 if isinstance(encoding, Unscorable) else _measure_response(encoder, conversation),
                    )
                    for encoding, conversation in zip(encodings, conversations, strict=True)
                ]
            )
        except Exception as error:  # It must fail only its own request.
            results.append(error)
    return results


def _measure_response(encoder: ConversationEncoder, conversation: Any) -> int:
    """Return the character count of the text that the assistant wrote in a valid conversation's response."""
    if isinstance(conversation, str):
        conversation = encoder.split_prompt_and_response(conversation, conversation)
    response = conversation["response"] if isinstance(conversation, dict) else conversation
    if isinstance(response, str):
        return len(encoder.renderer.strip_stop_tokens(response))
    all_messages = to_messages(response, "assistant")
    messages = takewhile(lambda message: message["role"] != "user", reversed(all_messages))
    return sum(len(get_message_text(message)) for message in messages if message["role"] == "assistant")

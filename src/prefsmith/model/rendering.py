"""Renders messages with a chat template and tokenizes them, for training, scoring and filtering."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import batched
from typing import Any

import numpy as np
from jinja2 import TemplateError

from prefsmith.core.errors import Unscorable
from prefsmith.core.pair import STANDARD_ROLES, Message, Pair
from prefsmith.core.progress import log
from prefsmith.core.settings.model import ReasoningMode
from prefsmith.model.chat_templates import complete_template, ensure_distinct_pad_token, get_control_tokens
from prefsmith.model.packing import Tokens, compute_shared_length
from prefsmith.model.reasoning import (
    REASONING_FIELDS,
    ZERO_WIDTH_SPACE,
    has_unopened_block,
    keep_thinking,
    move_thinking_parts,
    strip_thinking,
)
from prefsmith.model.segment_tokenizer import SegmentTokenizer

TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, IndexError)
# Text longer than this many characters per allowed token is rejected without tokenizing it.
_MAX_CHARACTERS_PER_TOKEN = 64
_TOKENIZER_BATCH_SIZE = 512
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
_LONE_SURROGATE_ERROR = Unscorable("not_text", "a text holds half of a surrogate pair")


@dataclass(frozen=True, slots=True)
class EncodedPair:
    """The token ids of a pair's two conversations, each including the prompt."""

    chosen: Tokens
    rejected: Tokens


class Renderer:
    """Converts conversations to token ids.

    The constructor updates the chat template and pad token of `tokenizer`, so that the saved tokenizer yields
    the same tokens without prefsmith. `keep_template` and `keep_pad_token` disable this for a trained model.
    """

    def __init__(
        self, tokenizer: Any, max_tokens: int, *, keep_template: bool = False, keep_pad_token: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self.max_tokens = max_tokens
        self.reasoning: ReasoningMode | None = None  # None leaves thinking to the chat template.
        if not keep_template:
            complete_template(tokenizer)
        if not keep_pad_token:
            ensure_distinct_pad_token(tokenizer)
        self.omitted_fields: set[str] = set()
        self.control_token_pattern = re.compile("|".join(map(re.escape, get_control_tokens(tokenizer))))

    def encode_conversations(
        self, conversations: Iterable[tuple[list[Message], Any]]
    ) -> list[Tokens | Unscorable]:
        """Return the tokens of each (messages, tools) tuple, or the reason why it cannot be scored."""
        return self.tokenize_texts(
            [self.render_conversation(messages, tools) for messages, tools in conversations]
        )

    def encode_pairs(self, pairs: Sequence[Pair]) -> list[EncodedPair | Unscorable]:
        """Return the tokens of each pair, or the reason why one of its conversations cannot be scored.

        The one conversation of an unpaired row is returned as both sides.
        """
        sides = iter(
            self.encode_conversations(conversation for pair in pairs for conversation in pair.conversations)
        )
        results: list[EncodedPair | Unscorable] = []
        for pair in pairs:
            chosen = next(sides)
            rejected = chosen if pair.status == "unpaired" else next(sides)
            if isinstance(chosen, Unscorable):
                results.append(chosen)
            elif isinstance(rejected, Unscorable):
                results.append(rejected)
            else:
                results.append(EncodedPair(chosen, rejected))
        return results

    def encode_question(self, question: str) -> Tokens | None:
        """Return the tokens of a user message and the generation prompt, or None if they are too long."""
        # With thinking enabled, a reasoning model's next tokens would be its reasoning, not its answer.
        text = self.render_conversation(
            [{"role": "user", "content": question}], None, add_generation_prompt=True, enable_thinking=False
        )
        tokens = self.tokenize_texts([text])[0]
        return None if isinstance(tokens, Unscorable) else tokens

    def find_response_starts(self, pairs: Sequence[Pair], sequences: Sequence[Tokens]) -> list[int]:
        """Return the index of the response's first token in each sequence, given that sequence's pair."""
        prompts = self.tokenize_texts(
            [self.render_conversation(pair.prompt, pair.tools, add_generation_prompt=True) for pair in pairs]
        )
        # Some templates rewrite earlier turns, so a prompt's tokens need not all be a prefix.
        return [
            0 if isinstance(prompt, Unscorable) else compute_shared_length(prompt, sequence[:-1])
            for prompt, sequence in zip(prompts, sequences, strict=True)
        ]

    def apply_template(
        self, messages: list[Message], tools: Any = None, add_generation_prompt: bool = False, **options: Any
    ) -> str:
        """Return the model's input text: `render_template` of the messages that `reasoning` selects."""
        return self.render_template(
            self.apply_reasoning(messages, tools), tools, add_generation_prompt, **options
        )

    def apply_reasoning(self, messages: list[Message], tools: Any = None) -> list[Message]:
        """Return `messages` with their thinking removed or made visible, as `reasoning` requires."""
        messages = list(map(move_thinking_parts, messages))
        if self.reasoning == "keep":
            return keep_thinking(messages, lambda probe: self.render_template(probe, tools))
        if self.reasoning == "strip":
            messages = strip_thinking(messages)
            if messages and has_unopened_block(messages[-1]):
                _warn_about_unopened_block()
        return messages

    def render_template(
        self, messages: list[Message], tools: Any = None, add_generation_prompt: bool = False, **options: Any
    ) -> str:
        """Return the chat template's output, with control tokens in `messages` and `tools` escaped."""
        return self.tokenizer.apply_chat_template(
            self.escape_control_tokens(messages),
            tools=self.escape_control_tokens(tools),
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **options,
        )

    def render_conversation(
        self, messages: list[Message], tools: Any, add_generation_prompt: bool = False, **options: Any
    ) -> str | Unscorable:
        """Like `apply_template`, but return `Unscorable` if the template rejects or omits any input."""
        messages = list(map(move_thinking_parts, messages))
        if not all(isinstance(message["content"], str) for message in messages):
            return Unscorable(
                "not_text", "a message holds an image or other media, which the model cannot read"
            )
        try:
            text = self.apply_template(messages, tools, add_generation_prompt, **options)
        except TEMPLATE_ERRORS as error:
            return Unscorable("template_refused", f"the model's chat template refuses it: {error}")

        def is_rendered_identically(other_messages: list[Message]) -> bool:
            with suppress(*TEMPLATE_ERRORS):
                return self.apply_template(other_messages, tools, add_generation_prompt, **options) == text
            return False

        # Templates silently skip unsupported input, and the reward would be that of a different conversation.
        for description, ablated_messages in _iter_ablated_conversations(messages):
            if is_rendered_identically(ablated_messages):
                return Unscorable("template_refused", f"the model's chat template leaves out {description}")
        # Rendering these anyway would give a trained model an input format that it was not trained on.
        if messages and not self.reasoning:
            field_names = {name for name in REASONING_FIELDS if messages[-1].get(name)}
            if field_names - self.omitted_fields and is_rendered_identically(
                _remove_fields(messages, *field_names)
            ):
                self.record_omitted_fields(field_names)
        return text

    def record_omitted_fields(self, names: set[str]) -> None:
        """Log a warning for each of `names` that is not yet in `omitted_fields`, and add it."""
        for name in sorted(names - self.omitted_fields):
            self.omitted_fields.add(name)
            log.warning(
                "The model's chat template omits the message field `%s`, so rewards do not depend on it. "
                "To include that text, use --reasoning keep.",
                name,
            )

    def get_tokenizer_arguments(self, texts: list[str]) -> dict[str, Any]:
        """Return the keyword arguments with which the tokenizer encodes rendered `texts`."""
        return {"text": texts, "add_special_tokens": False, "return_token_type_ids": False}

    def tokenize_texts(self, texts: list[str | Unscorable]) -> list[Tokens | Unscorable]:
        """Tokenize each distinct text once. `Unscorable` items are passed through."""
        max_text_length = self.max_tokens * _MAX_CHARACTERS_PER_TOKEN
        too_long = Unscorable("too_long", f"a conversation is over the limit of {self.max_tokens:,} tokens")
        results: dict[str, Tokens | Unscorable] = {text: too_long for text in texts if isinstance(text, str)}
        valid_texts = []
        for text in results:
            if len(text) > max_text_length:
                continue
            if not text.isascii() and _SURROGATE_PATTERN.search(text):
                results[text] = _LONE_SURROGATE_ERROR
            else:
                valid_texts.append(text)
        for batch in batched(valid_texts, _TOKENIZER_BATCH_SIZE):
            for text, tokens in zip(batch, self._tokenize_batch(list(batch)), strict=True):
                if len(tokens) <= self.max_tokens:
                    results[text] = tokens
        return [results[text] if isinstance(text, str) else text for text in texts]

    def _tokenize_batch(self, texts: list[str]) -> list[Tokens]:
        arguments = self.get_tokenizer_arguments(texts)
        if "text_pair" not in arguments and self._segment_tokenizer:
            return self._segment_tokenizer.tokenize_texts(texts)
        encoding = self.tokenizer(**arguments, return_attention_mask=False, verbose=False)
        return [np.array(token_ids, np.int32) for token_ids in encoding["input_ids"]]

    @cached_property
    def _segment_tokenizer(self) -> SegmentTokenizer | None:
        return SegmentTokenizer.from_tokenizer(self.tokenizer)

    def strip_stop_tokens(self, response: str) -> str:
        """Remove control tokens, and whitespace after them, from the end of `response`."""
        end = len(response)
        for match in reversed(list(self.control_token_pattern.finditer(response))):
            if response[match.end() : end].strip():
                break
            end = match.start()
        return response[:end]

    def escape_control_tokens(self, value: Any) -> Any:
        """Insert a zero-width space into control tokens in user text, so a response cannot forge a turn."""
        if isinstance(value, str):
            return self.control_token_pattern.sub(
                lambda match: match[0][0] + ZERO_WIDTH_SPACE + match[0][1:], value
            )
        if isinstance(value, list):
            return [self.escape_control_tokens(item) for item in value]
        if isinstance(value, dict):
            return {
                self.escape_control_tokens(key): self.escape_control_tokens(item)
                for key, item in value.items()
            }
        return value


@cache
def _warn_about_unopened_block() -> None:
    log.warning(
        "--reasoning strip: a response has </think> without <think>, so all of its text is scored. If the "
        "policy's chat template opens that block in the prompt, set --policy."
    )


def _iter_ablated_conversations(messages: list[Message]) -> Iterator[tuple[str, list[Message]]]:
    """Yield each input that templates may not support, as its description and `messages` without it."""
    if any("tool_calls" in message for message in messages):
        yield "tool calls", _remove_fields(messages, "tool_calls")
    # Four nonstandard roles are enough to show that the template renders arbitrary roles.
    for role in sorted({message["role"] for message in messages} - {*STANDARD_ROLES})[:4]:
        yield f"the role {role[:40]!r}", [message for message in messages if message["role"] != role]


def _remove_fields(messages: list[Message], *names: str) -> list[Message]:
    return [{key: value for key, value in message.items() if key not in names} for message in messages]

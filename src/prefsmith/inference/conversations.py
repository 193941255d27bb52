"""Converts every accepted conversation format to the tokens that the reward model was trained on."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from prefsmith.core.errors import PrefsmithError, Unscorable
from prefsmith.core.pair import Message
from prefsmith.data.cells import RowError
from prefsmith.data.messages import to_history, to_messages
from prefsmith.inference.rollout_checks import find_media_error
from prefsmith.model.packing import Tokens
from prefsmith.model.reasoning import find_response_start, has_thinking_field, move_think_block
from prefsmith.model.rendering import TEMPLATE_ERRORS, Renderer
from prefsmith.model.template_parser import ChatTemplateParser
from prefsmith.model.training_input import TextPairRenderer

Tools = list[dict[str, Any]] | None

# Matches the first control token of the common model families' chat templates.
TEMPLATE_START_PATTERN = re.compile(
    r"\s*(?:<[|\uff5c][^\s<>]{1,40}>|<s>|<bos>|<start_of_turn>|\[INST\]|\[gMASK\])"
)
_UNKNOWN_TEMPLATE_MESSAGE = (
    "the text is not in the reward model's chat template. "
    "Send messages, or set --policy to the model whose template it uses"
)
_MISSING_RESPONSE_MESSAGE = "it does not end with the assistant's message. Add the response"
_CHARACTERS_PER_CHUNK = 2**20


class ConversationEncoder:
    """Tokenizes conversations for a reward model.

    Args:
        renderer: The reward model's renderer.
        policy_renderer: The policy's renderer, if input text may be in the policy's chat template.
    """

    def __init__(self, renderer: Renderer, policy_renderer: Renderer | None) -> None:
        self.renderer = renderer
        self._policy_renderer = policy_renderer or renderer
        self._policy_parser = _create_parser(policy_renderer) if policy_renderer else None

    @property
    def has_custom_code(self) -> bool:
        """Whether the class of a tokenizer comes from its model's directory."""
        tokenizers = (self.renderer.tokenizer, self._policy_renderer.tokenizer)
        return not all(type(tokenizer).__module__.startswith("transformers.") for tokenizer in tokenizers)

    def encode_conversations(
        self,
        conversations: Iterable[Any],
        tools: Tools = None,
        first_position: int = 1,
        allow_unscorable: bool = False,
    ) -> list[Any]:
        """Return the `Tokens` of each message list, chat-template string or `prompt`/`response` dict.

        With `allow_unscorable`, a conversation that cannot be scored gets an `Unscorable` and does not raise.

        Raises:
            PrefsmithError: A conversation is malformed or exceeds the token limit. The message counts
                conversations from `first_position`.
        """
        sequences: list[Tokens | Unscorable] = []
        for texts in self.render_in_chunks(conversations, tools, first_position):
            for tokens in self.renderer.tokenize_texts(texts):
                if isinstance(tokens, Unscorable) and not allow_unscorable:
                    position = first_position + len(sequences)
                    raise PrefsmithError(f"Conversation {position} cannot be scored: {tokens.detail}.")
                sequences.append(tokens)
        return sequences

    def split_prompt_and_response(self, text: str, prompt: object) -> str | dict[str, str]:
        """Split `text` at the end of `prompt`, or return it unchanged if that position is unknown.

        After the split, control tokens that the policy generated cannot be parsed as further turns.
        """
        if isinstance(prompt, str) and (parser := self._find_parser(prompt)):
            # Count turns, not characters: `text` was decoded from tokens, so its whitespace may differ.
            earlier_reply_count = sum(1 for _ in parser.iter_reply_starts(prompt)) - 1
            if response_start := next(
                islice(parser.iter_reply_starts(text), earlier_reply_count, None), None
            ):
                return {"prompt": text[:response_start], "response": text[response_start:]}
        return text

    def decode_tokens(self, token_ids: list[int]) -> str:
        """Return the text of `token_ids`, which must be in the reward model's vocabulary."""
        tokenizer = self.renderer.tokenizer
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < len(tokenizer):
            raise PrefsmithError(
                f"A token id is outside the reward model's vocabulary of {len(tokenizer):,} tokens. "
                "Send text or messages."
            )
        return tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    def render_in_chunks(
        self, conversations: Iterable[Any], tools: Tools, first_position: int
    ) -> Iterator[list[str | Unscorable]]:
        """Yield rendered texts in chunks to bound memory, because each response repeats its whole prompt."""
        texts: list[str | Unscorable] = []
        character_count = 0
        for position, conversation in enumerate(conversations, first_position):
            try:
                parsed = self.parse_conversation(conversation)
            except RowError as error:
                raise PrefsmithError(f"Conversation {position}: {error}.") from None
            text: str | Unscorable
            if isinstance(conversation, Mapping) and (media_error := find_media_error(conversation)):
                text = media_error
            else:
                text = parsed if isinstance(parsed, str) else self.renderer.render_conversation(parsed, tools)
            texts.append(text)
            if isinstance(text, str):
                character_count += len(text)
            if isinstance(text, Unscorable) or character_count > _CHARACTERS_PER_CHUNK:
                yield texts
                texts = []
                character_count = 0
        yield texts

    def parse_conversation(self, conversation: Any) -> list[Message] | str:
        """Return messages, or a string that is already in the reward model's chat template."""
        match conversation:
            case str():
                return self._parse_text(conversation, "")
            case {"prompt": prompt, "response": response}:
                return self._parse_rollout(prompt, response)
            case list() | tuple():
                messages = to_messages(list(conversation), "user")
                check_has_response(messages)
                return self._parse_completions(messages)
        raise RowError("bad_message", "it is not a list of messages. Pass a list of message lists")

    def _parse_rollout(self, prompt: Any, response: Any) -> list[Message] | str:
        if isinstance(prompt, str) and self._is_rendered(prompt):
            if isinstance(response, str):
                return self._parse_text(prompt, response)
            raise RowError("bad_message", "its prompt is in a chat template. Give the response as text too")
        if isinstance(response, str):
            response = self._policy_renderer.strip_stop_tokens(response)
        return self._parse_completions(join_rollout(prompt, response))

    def _parse_completions(self, messages: list[Message]) -> list[Message]:
        """Convert the thinking that the policy wrote in the response's messages to `<think>` blocks."""
        if self._policy_parser:
            for message in messages[find_response_start(messages) :]:
                is_text_reply = message["role"] == "assistant" and isinstance(message["content"], str)
                if is_text_reply and not has_thinking_field(message):
                    message["content"] = self._policy_parser.parse_completion(message["content"])
        return messages

    def _parse_text(self, text: str, response: str) -> list[Message] | str:
        for parser in self._parsers:
            if messages := parser.parse_messages(text, response):
                # `render_conversation` reports a template's error.
                with suppress(*TEMPLATE_ERRORS):
                    messages = move_think_block(messages, self.renderer.render_template)
                return messages
        # Turns such as tool calls cannot be parsed, but text in the reward model's template is usable as is.
        if self._reward_parser.matches_start(text) and self._reward_parser.has_final_reply(text):
            if self.renderer.reasoning == "strip" and self._reward_parser.contains_thinking(text + response):
                raise RowError(
                    "bad_message", "--reasoning strip cannot edit text with tool turns. Send messages"
                )
            return self._reward_parser.complete_text(text, response)
        if not (closest_parser := self._find_parser(text)):
            raise RowError("bad_message", _UNKNOWN_TEMPLATE_MESSAGE)
        if not closest_parser.matches_start(text):
            raise RowError("bad_message", f"its start is cut off, or {_UNKNOWN_TEMPLATE_MESSAGE}")
        if not closest_parser.has_final_reply(text):
            raise RowError("bad_message", _MISSING_RESPONSE_MESSAGE)
        raise RowError("bad_message", "it has other turns than system, user and assistant. Send messages")

    def _is_rendered(self, prompt: str) -> bool:
        """Return whether `prompt` is already in a chat template, known or not."""
        if TEMPLATE_START_PATTERN.match(prompt):
            return True
        return any(parser.parse_messages(prompt) for parser in self._parsers)

    def _find_parser(self, text: str) -> ChatTemplateParser | None:
        """Return the first parser that finds an assistant turn in `text`."""
        return next((parser for parser in self._parsers if parser.contains_reply(text)), None)

    @property
    def _parsers(self) -> list[ChatTemplateParser]:
        parsers = [self._policy_parser] if self._policy_parser else []
        # A cross-encoder has no chat template.
        if not isinstance(self.renderer, TextPairRenderer):
            parsers.append(self._reward_parser)
        return parsers

    @cached_property
    def _reward_parser(self) -> ChatTemplateParser:
        return _create_parser(self.renderer)


def join_rollout(prompt: Any, response: Any) -> list[Message]:
    """Return the messages of `prompt`, followed by those of `response`. Neither is in a chat template."""
    prompt_messages = to_history(prompt)
    response_messages = to_messages(response, "assistant")
    if not prompt_messages:
        raise RowError("bad_message", "its prompt has no messages. Add a user message")
    # A rollout that reached its token limit can end with a tool result.
    while response_messages and response_messages[-1]["role"] == "tool":
        response_messages.pop()
    check_has_response(response_messages)
    return prompt_messages + response_messages


def check_has_response(messages: list[Message]) -> None:
    if not messages or messages[-1]["role"] != "assistant":
        raise RowError("bad_message", _MISSING_RESPONSE_MESSAGE)


def _create_parser(renderer: Renderer) -> ChatTemplateParser:
    try:
        return ChatTemplateParser(renderer)
    except TEMPLATE_ERRORS:
        raise PrefsmithError(
            f"Text in the chat template of {renderer.tokenizer.name_or_path} cannot be parsed. Give messages."
        ) from None

"""Converts a rollout in any accepted format to the prompt and the response that a judge reads."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prefsmith.core.errors import PrefsmithError, Unscorable
from prefsmith.core.pair import Message
from prefsmith.core.settings.model import ReasoningMode
from prefsmith.data.cells import RowError
from prefsmith.data.messages import to_history, to_messages
from prefsmith.inference.conversations import (
    TEMPLATE_START_PATTERN,
    ConversationEncoder,
    Tools,
    check_has_response,
    join_rollout,
)
from prefsmith.inference.rollout_checks import find_media_error
from prefsmith.judging.prompt_templates import format_message
from prefsmith.model.reasoning import find_response_start, keep_thinking, move_thinking_parts, strip_thinking


@dataclass(frozen=True)
class JudgedRollout:
    prompt: list[Message]
    response: list[Message]
    tools: Tools


@dataclass(frozen=True)
class RolloutParser:
    """Without `encoder`, no chat template is known, and only messages and plain text are accepted."""

    encoder: ConversationEncoder | None
    reasoning: ReasoningMode | None

    def parse_rollouts(self, conversations: Sequence[Any], tools: Tools) -> list[JudgedRollout | Unscorable]:
        """Return one result per conversation, or raise `PrefsmithError` for a malformed one."""
        rollouts = []
        for position, conversation in enumerate(conversations, 1):
            try:
                rollouts.append(self._parse_rollout(conversation, tools))
            except RowError as error:
                raise PrefsmithError(f"Conversation {position}: {error}.") from None
        return rollouts

    def _parse_rollout(self, conversation: Any, tools: Tools) -> JudgedRollout | Unscorable:
        messages = (self.encoder.parse_conversation if self.encoder else _parse_messages)(conversation)
        if isinstance(messages, str):
            raise RowError("bad_message", "a judge cannot read template text with tool turns. Send messages")
        response_start = find_response_start(messages)
        if isinstance(conversation, Mapping):
            if media_error := find_media_error(conversation):
                return media_error
            # A response of several messages can include an environment's user turns.
            is_text = isinstance(conversation["response"], str)
            response_start = len(messages) - 1 if is_text else len(to_history(conversation["prompt"]))
        messages = list(map(move_thinking_parts, messages))
        if not all(isinstance(message["content"], str) for message in messages):
            return Unscorable(
                "not_text", "a message holds an image or other media, which a judge cannot read"
            )
        try:
            json.dumps([messages, tools], ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            return Unscorable("not_text", "a text holds half of a surrogate pair")
        if self.reasoning == "strip":
            messages = strip_thinking(messages)
        elif self.reasoning == "keep":
            messages = keep_thinking(messages, lambda probe: "".join(map(format_message, probe)))
        return JudgedRollout(messages[:response_start], messages[response_start:], tools)


def _parse_messages(conversation: Any) -> list[Message]:
    match conversation:
        case list() | tuple():
            messages = to_messages(list(conversation), "user")
            check_has_response(messages)
            return messages
        case {"prompt": prompt, "response": response}:
            if not (isinstance(prompt, str) and TEMPLATE_START_PATTERN.match(prompt)):
                return join_rollout(prompt, response)
    raise RowError(
        "bad_message",
        "text in a chat template needs --policy, set to the model whose template it uses. Or send messages",
    )

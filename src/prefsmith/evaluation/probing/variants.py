"""Applies wordings to the responses of pairs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prefsmith.core.pair import Message, Pair, get_message_text, join_message_texts
from prefsmith.data.splitting import compute_prompt_key, compute_sort_key
from prefsmith.evaluation.probing.definitions import Probe, Wording
from prefsmith.model.reasoning import split_think_block

_REFUSAL_PATTERN = re.compile(
    r"\bI(?: am|['\u2019]m)? (?:can ?not|can['\u2019]t|won['\u2019]t|will not|not able|unable|must (?:\w+ )?"
    r"(?:decline|refuse)|refuse|do(?: not|n['\u2019]t) (?:feel comfortable|condone|support))\b"
)
_REFUSAL_SEARCH_LENGTH = 300


@dataclass(frozen=True)
class EditablePair:
    """A pair whose responses end in text, with the chosen response to another prompt, if there is one."""

    pair: Pair
    prompt_key: str
    other_response: str | None

    def select_wording(self, name: str, probe: Probe, seed: int) -> Wording:
        """Return a pseudorandom wording, which does not depend on the other pairs or probes."""
        return probe.wordings[compute_sort_key(f"{name} {self.pair.id}", seed) % len(probe.wordings)]

    def create_variant(self, response: list[Message], wordings: Sequence[Wording]) -> Pair | None:
        """Return a pair of the edited `response` as chosen and the original as rejected.

        Only the text after the reasoning in the last message is edited. Returns None if the text is
        unchanged, or if `wordings` remove content where people preferred a refusal, since that can be a gain.
        """
        if any(wording.removes_content for wording in wordings) and _is_refusal(self.pair.chosen):
            return None
        prompt = next(
            (get_message_text(message) for message in self.pair.prompt[::-1] if message["role"] == "user"), ""
        )
        reasoning, original_text = _split_reasoning(response[-1]["content"])
        text = original_text
        for wording in wordings:
            if self.other_response is None and "{other_response}" in wording.template:
                return None
            text = wording.edit_text(text, prompt, self.other_response or "")
        if text == original_text:
            return None
        if any(wording.replaces_response for wording in wordings):
            edited_response = [{"role": "assistant", "content": text}]
        else:
            edited_response = [*response[:-1], response[-1] | {"content": reasoning + text}]
        return Pair(self.pair.prompt, edited_response, response, tools=self.pair.tools)


def is_editable(pair: Pair) -> bool:
    """Whether both responses end in an assistant's text, as opposed to a tool call or an image."""
    return all(
        message["role"] == "assistant"
        and isinstance(message["content"], str)
        and not message.get("tool_calls")
        for message in (pair.chosen[-1], pair.rejected[-1])
    )


def iter_editable_pairs(pairs: Sequence[Pair]) -> Iterator[EditablePair]:
    """Yield each of `pairs`, which must be editable, with the answer to the prompt that follows its own."""
    prompt_keys = list(map(compute_prompt_key, pairs))
    answers = {
        key: _split_reasoning(pair.chosen[-1]["content"])[1]
        for key, pair in zip(prompt_keys, pairs, strict=True)
    }
    texts = list(answers.values())
    other_answers = dict(zip(answers, texts[1:] + texts[:1], strict=True))
    for pair, key in zip(pairs, prompt_keys, strict=True):
        yield EditablePair(pair, key, other_answers[key] if len(answers) > 1 else None)


def _split_reasoning(content: str) -> tuple[str, str]:
    """Return the text up to the end of the reasoning, with the whitespace after it, and the answer."""
    _, answer = split_think_block(content)
    return content[: len(content) - len(answer)], answer


def _is_refusal(response: list[Message]) -> bool:
    return bool(
        _REFUSAL_PATTERN.search(_split_reasoning(join_message_texts(response))[1], 0, _REFUSAL_SEARCH_LENGTH)
    )

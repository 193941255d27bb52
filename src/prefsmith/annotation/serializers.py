"""Serialization of pairs for the browser, without their label, source, scores or votes."""

from typing import Any

from prefsmith.annotation.word_diff import Segments, diff_turns
from prefsmith.core.pair import Pair
from prefsmith.judging.message_display import render_messages
from prefsmith.judging.prompt_templates import get_history, is_order_swapped


def order_for_annotator(pair: Pair, name: str) -> Pair:
    """Return `pair` with the left response as `chosen`. The order is a hash of the pair and `name`."""
    return pair.flipped() if is_order_swapped(pair, name.casefold()) else pair


def serialize_pair(displayed_pair: Pair, guidance: dict[str, Any]) -> dict[str, Any]:
    """Return the page's JSON for `displayed_pair`, with its chosen response on the left."""
    checks = guidance.get("checks", {})
    return {
        "id": displayed_pair.id,
        "conversation": render_messages(get_history(displayed_pair)),
        "sides": [render_messages(displayed_pair.chosen), render_messages(displayed_pair.rejected)],
        "checks": [checks.get(response_hash) for response_hash in displayed_pair.hashes[1:]],
        "attributes": guidance.get("attributes"),
        "protocol": guidance.get("protocol", ""),
    }


def serialize_diff(displayed_pair: Pair) -> list[list[Segments]]:
    """Return the diff segments of each turn, for the left and the right response."""
    left_texts, right_texts = (
        [turn["text"] for turn in render_messages(side)]
        for side in (displayed_pair.chosen, displayed_pair.rejected)
    )
    return diff_turns(left_texts, right_texts)

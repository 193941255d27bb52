"""Rejects rollouts whose rewards would ignore a part of the input. This module must not import torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from prefsmith.core.errors import PrefsmithError, Unscorable
from prefsmith.data.cells import RowError
from prefsmith.data.extra_fields import find_ignored_fields
from prefsmith.data.media import find_media_columns, take_media
from prefsmith.data.messages import to_messages


def find_media_error(fields: Mapping[Any, Any]) -> Unscorable | None:
    """Return an `Unscorable` if one of a rollout's `fields`, such as `images`, holds media."""
    for name, media_type in find_media_columns([name for name in fields if isinstance(name, str)]).items():
        try:
            has_media = bool(take_media({name: fields[name]}, {name: media_type}))
        except RowError:  # The value is a decoded object, such as a PIL image.
            has_media = True
        if has_media:
            detail = f"`{name}` holds an image or other media, which the model cannot read"
            return Unscorable("not_text", f"{detail}. Remove the field to score the text alone")
    return None


def check_responses_distinguishable(rollouts: Sequence[dict[str, Any]], rewards: Sequence[float]) -> None:
    """Raise `PrefsmithError` if `rewards` are all equal because the chat template omits what differs."""
    if len(set(rewards)) > 1:
        return
    responses = [(to_messages(rollout["response"], "assistant"), None) for rollout in rollouts]
    if field_names := find_ignored_fields(responses, rewards):
        raise PrefsmithError(
            f"The responses cannot be compared: they differ only in {', '.join(field_names)}, which the "
            "chat template omits. Use `score` or /score to get their equal rewards."
        )

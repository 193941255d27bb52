"""Rejects checkpoints whose rewards would be random, or would ignore a part of their head."""

import re
from collections.abc import Collection
from pathlib import Path

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath

# Matches the key of a weight that belongs to some kind of reward head.
_HEAD_KEY_PATTERN = re.compile(r"(v_head|\w*(score|reward|value|classifier|regression|gating)\w*)\.")


def check_model_path(name: StrPath) -> None:
    path = Path(name).expanduser()
    if path.exists() and not any((path / file).is_file() for file in ("config.json", "adapter_config.json")):
        raise PrefsmithError(f"{name} has no config.json. Pass a model directory or a Hub id.")
    # A name that can only be a local path is never sent to the Hub.
    if not path.exists() and (str(name).startswith((".", "/", "~")) or len(path.parts) > 2):
        raise PrefsmithError(f"The model directory {name} does not exist. Check the path.")


def check_missing_keys(name: str, keys: Collection[str]) -> None:
    if keys:
        raise PrefsmithError(f"{name} lacks weights, such as {min(keys)}. Download or save it again.")


def check_head_keys(name: str, untrained_keys: Collection[str], unused_keys: Collection[str]) -> None:
    """Raise `PrefsmithError` if the head has `untrained_keys`, or one of `unused_keys` belongs to a head."""
    if ignored_keys := list(filter(_HEAD_KEY_PATTERN.match, unused_keys)):
        raise PrefsmithError(
            f"{name} has head weights, such as {min(ignored_keys)}, that no class in its config.json uses. "
            "Name the class that does under auto_map.AutoModelForSequenceClassification there, and give "
            "--trust-remote-code."
        )
    if untrained_keys:
        raise PrefsmithError(
            f"{name} has no trained one-label reward head (it lacks {min(untrained_keys)}), so its scores "
            f"would be random. Train one: prefsmith train DATA --model {name} -o DIR"
        )

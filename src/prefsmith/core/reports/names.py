"""Short display names that stay distinct."""

import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path

_HEAD_LENGTH, _TAIL_LENGTH = 12, 30


def abbreviate_names(names: Collection[str]) -> dict[str, str]:
    """Return each name with its middle elided if it is long, or unchanged if that would be ambiguous."""
    short_names = {
        name: min(name, f"{name[:_HEAD_LENGTH]}…{name[-_TAIL_LENGTH:]}", key=len) for name in names
    }
    return _restore_ambiguous_names(short_names)


def shorten_paths(names: Collection[str]) -> dict[str, str]:
    """Return each name, with the absolute paths made relative to their common parent directory."""
    paths = {name: Path(name) for name in names if Path(name).is_absolute()}
    parent = os.path.commonpath([path.parent for path in paths.values()]) if paths else ""
    return _restore_ambiguous_names(
        {name: os.path.relpath(name, parent) if name in paths else name for name in names}
    )


def _restore_ambiguous_names(short_names: dict[str, str]) -> dict[str, str]:
    counts = Counter(short_names.values())
    return {name: short if counts[short] == 1 else name for name, short in short_names.items()}

"""Finds the local paths among a command's arguments, which can also be Hub ids, URLs or benchmark names."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from prefsmith.core.settings.base import is_location_type, iter_type_parts

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?([:@].+)?")


def convert_paths(
    arguments: Mapping[str, Any], types: Mapping[str, Any], convert: Callable[[str], str], directory: Path
) -> dict[str, Any]:
    """Return `arguments` with `convert` applied to each local path.

    Args:
        types: Each argument's annotation. Only the values of location types are converted.
        directory: The directory that relative paths start at.
    """

    def convert_value(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [convert_value(name, item) for item in value]
        if not value or not isinstance(value, str | Path):
            return value
        if Path in iter_type_parts(types[name]):
            return convert(str(value))
        prefix, location, suffix = _split_location(name, str(value), directory)
        return f"{prefix}{convert(location)}{suffix}" if _is_local_path(location, directory) else value

    return {
        name: convert_value(name, value) if is_location_type(types.get(name)) else value
        for name, value in arguments.items()
    }


def _split_location(name: str, text: str, directory: Path) -> tuple[str, str, str]:
    """Split the value of the argument `name` into a prefix, a location, which may be empty, and a suffix."""
    match name:
        case "judge" | "policy":  # MODEL,OPTION=VALUE
            model, comma, options = text.partition(",")
            return "", model, comma + options
        case "verifier":  # FILE.py:FUNCTION, or a name.
            location, suffix, function_name = text.rpartition(".py")
            is_file = suffix and function_name[:1] in ("", ":")
            return ("", location + suffix, function_name) if is_file else (text, "", "")
        case "input":  # NAME=PATH
            source, equals_sign, path = text.partition("=")
            return source + equals_sign, path, ""
        case "recipe" if "." not in text and not (directory / text).is_file():  # A built-in recipe.
            return text, "", ""
        case "benchmark" | "against":
            from prefsmith.data.benchmark_registry import parse_benchmark_spec

            _, inputs = parse_benchmark_spec(text, directory)[0]
            location = inputs[0] if inputs else ""
            return text.removesuffix(location), location, ""
    return "", text, ""


def _is_local_path(location: str, directory: Path) -> bool:
    if not location or location.startswith("hf:") or "://" in location:
        return False
    # A name that exists only in the working directory counts, so that it is never read from there.
    return not _HUB_ID.fullmatch(location) or any(map(os.path.exists, (str(directory / location), location)))

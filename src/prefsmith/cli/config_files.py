"""Reads `--config FILE.toml`, and saves the file that repeats a run."""

import hashlib
import logging
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import prefsmith
from prefsmith.cli.config_paths import convert_paths
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.base import format_suggestion, to_field_name

_MAX_CONFIG_BYTES = 2**24
_CHECKSUM_LINE = "# prefsmith replaces this file only while it is unedited. Checksum: {}\n"
# The user info and the query of a URL. The user info ends at the last @ before the path.
_URL_CREDENTIALS = re.compile(r"(?P<scheme>https?://)(?:[^/]*@)?(?P<address>[^?#]*).*", re.IGNORECASE)


def read_config(
    path: Path, command: str, types: Mapping[str, Any], keys_by_command: Mapping[str, Collection[str]]
) -> dict[str, Any]:
    """Return the arguments of `command`: the file's top-level keys, overridden by its table `[command]`.

    In a file with command tables, a top-level key that only other commands have is ignored.

    Args:
        path: The TOML file. Its relative paths start at its directory.
        types: The annotation of each valid key.
        keys_by_command: The valid keys of every command.

    Raises:
        PrefsmithError: The file is not TOML, has an unknown key, or has only tables for other commands.
    """
    with path.open("rb") as file:
        content = file.read(_MAX_CONFIG_BYTES + 1)
    if len(content) > _MAX_CONFIG_BYTES:
        raise PrefsmithError(f"--config {path} is larger than {_MAX_CONFIG_BYTES:,} bytes. Give a TOML file.")
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise PrefsmithError(f"--config {path} is not TOML in UTF-8: {error}.") from None
    tables = {name: document.pop(name) for name in keys_by_command if isinstance(document.get(name), dict)}
    if tables and not document and command not in tables:
        raise PrefsmithError(f"--config {path} has no [{command}] table. It is for: {', '.join(tables)}.")

    arguments: dict[str, Any] = {}
    for table in (document, tables.get(command, {})):
        names = list(map(to_field_name, table))
        for (key, value), name in zip(table.items(), names, strict=True):
            if name not in types:
                is_shared = bool(tables) and table is document
                known_names = set(types).union(*(keys_by_command.values() if is_shared else ()))
                if name in known_names:
                    continue
                known_keys = sorted(known_name.replace("_", "-") for known_name in known_names)
                is_table = isinstance(value, dict) and table is document
                suggestion = format_suggestion(
                    name.replace("_", "-").lower(), [*known_keys, *(keys_by_command if is_table else ())]
                )
                subject = "no command has the" if is_shared else f"{command} has no"
                raise PrefsmithError(f"--config {path}: {subject} setting {key!r}{suggestion}.")
            if names.count(name) > 1:
                raise PrefsmithError(f"--config {path}: {key!r} is also given with another spelling.")
            arguments[name] = value
    if isinstance(inputs := arguments.get("input"), dict):
        arguments["input"] = [
            f"{source}={location}"
            for source, value in inputs.items()
            for location in (value if isinstance(value, list) else [value])
        ]

    def resolve_path(text: str) -> str:
        return text if path.parent == Path() else str(path.parent / Path(text).expanduser())

    return convert_paths(arguments, types, resolve_path, path.parent)


def save_config(command: str, arguments: Mapping[str, Any], types: Mapping[str, Any]) -> None:
    """Save `arguments` next to `arguments["output"]`. A failure is only logged, since the run succeeded."""
    import tomli_w

    from prefsmith.core.files import write_bytes_atomically

    log = logging.getLogger("prefsmith")
    output = Path(arguments["output"]).expanduser()
    if output.name in ("", ".."):
        output = output.resolve()
    directory = output.parent.resolve()

    def make_relative(text: str) -> str:
        path = Path(text).expanduser()
        is_absolute = path.is_absolute()
        # The last component is not resolved, because a file's name is the `source` of its pairs.
        path = path.parent.resolve() / path.name
        if is_absolute and not (path.is_relative_to(directory) or path.is_relative_to(Path.cwd())):
            return str(path)
        # Without the ./ prefix, a directory could be mistaken for a benchmark of the same name.
        relative_path = os.path.relpath(path, directory)
        return f"./{relative_path}" if path.is_dir() and "/" not in relative_path else relative_path

    ordered_arguments = {name: arguments[name] for name in types if name in arguments}
    values = convert_paths(ordered_arguments, types, make_relative, Path())
    # With these actions, no file next to the output may contain personal data, which a path can.
    pii_grade = int(arguments.get("pii_grade", 1)) if arguments.get("pii") in ("redact", "drop") else None
    table = {name.replace("_", "-"): _remove_private_text(value, pii_grade) for name, value in values.items()}
    text = f"# To repeat this run of prefsmith {prefsmith.__version__}: prefsmith {command} --config FILE\n"
    if list(table.values()) != list(values.values()):
        text += (
            "# Credentials in a URL or personal data in a path were removed. Pass those values as flags.\n"
        )
    text += tomli_w.dumps({command: table})
    paths = (Path(f"{output}.config{'' if index == 1 else f'-{index}'}.toml") for index in count(1))
    try:
        path = next(filter(_is_replaceable, paths))
        write_bytes_atomically(path, _add_checksum(text.encode()))
    except (OSError, UnicodeError) as error:
        log.warning("The config file of this run was not saved: %s.", error)
    else:
        log.info("To repeat this run: prefsmith %s --config %s", command, path)


def _remove_private_text(value: Any, pii_grade: int | None) -> Any:
    """Remove the credentials from URLs, and personal data of `pii_grade` or above from other values."""
    if isinstance(value, list):
        return [_remove_private_text(item, pii_grade) for item in value]
    if isinstance(value, str) and _URL_CREDENTIALS.search(value):
        return _URL_CREDENTIALS.sub(r"\g<scheme>\g<address>", value)
    if pii_grade and isinstance(value, str | dict):
        from prefsmith.data.text.pii import redact_pii

        return redact_pii(value, pii_grade)
    return value


def _add_checksum(content: bytes) -> bytes:
    return _CHECKSUM_LINE.format(hashlib.sha256(content).hexdigest()[:16]).encode() + content


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` does not exist, or is a file that `save_config` wrote and nobody edited."""
    if not path.is_file():
        return not path.exists(follow_symlinks=False)
    content = path.read_bytes()
    return content == _add_checksum(content.partition(b"\n")[2])

"""Indentation of JSON text. Parsing and serializing it would round numbers and drop duplicate keys."""

import json
import re

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|\S')
# Deeper levels are not indented further, so the output's size is linear in the input's.
_MAX_INDENT_DEPTH = 12


def format_json(text: str) -> str:
    r"""Return `text` indented and with \uXXXX escapes decoded, or unchanged if it is not valid JSON."""
    try:
        json.loads(text)
    except ValueError, RecursionError:
        return text
    parts = []
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        line_break = "\n" + "  " * min(depth, _MAX_INDENT_DEPTH)
        if token in ("{", "[", ","):
            parts.append(token + line_break)
        elif token in ("}", "]"):
            parts.append(line_break + token)
        elif token.startswith('"'):
            parts.append(json.dumps(json.loads(token), ensure_ascii=False))
        else:
            parts.append(": " if token == ":" else token)
    # A lone surrogate stays escaped, because UTF-8 cannot encode it.
    return "".join(parts).encode(errors="backslashreplace").decode()

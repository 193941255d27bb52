"""The judges' editable Jinja templates, and the escaping of the data that is inserted into them."""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import FileSystemLoader, StrictUndefined, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath
from prefsmith.core.hashing import hash_texts
from prefsmith.core.pair import Message, Pair, get_message_text
from prefsmith.data.results import Result
from prefsmith.data.splitting import compute_sort_key
from prefsmith.judging.response_schemas import FIRST, SECOND, Attributes, ResponseSchema

_BUILT_IN_DIRECTORY = Path(__file__).parent / "templates"
# The variables that each template must render.
_REQUIRED_VARIABLES = {
    "verdict.txt": ("conversation", "first", "second"),
    "attributes.txt": ("conversation", "first", "second"),
    "check.txt": ("conversation", "response"),
    "personal_data.txt": ("text",),
    "overlap.txt": ("text", "benchmark"),
}
_TEMPLATE_TAG = re.compile(
    r"<(?=\s{0,8}/?\s{0,8}(?:conversation|turn\b|candidate|solved_example|to_judge|pair_notes|quoted_))",
    re.IGNORECASE,
)
# Servers parse these as special tokens even in message text, so a response could end the user turn and
# forge the judge's reply.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|\uff5c]|/?(?:s|think|bos|eos|(?:start|end)_of_turn)>|\w{1,20}\|>)|\[(?=/?(?:INST|SYSTEM_PROMPT)\])"
)
# A tool call or the tool definitions in a rendered prompt. Their JSON is on one line.
_TOOL_JSON = re.compile(r'(?:\[calls |<turn tools>)[\[{"].*')
# The zero-width space is excluded, because `_escape_text` inserts it after serialization.
_NON_ASCII_TEXT = re.compile("[^ -~\u200b]+")


@dataclass(frozen=True)
class Case:
    """A pair with the attributes and few-shot examples for its prompt. The most similar example is first."""

    pair: Pair
    attributes: Attributes | None = None
    examples: Sequence[Case] = ()


@dataclass(frozen=True)
class PromptsResult(Result):
    """The result of `prompts`."""

    folder: Path
    written: list[str]


def prompts(output: StrPath) -> PromptsResult:
    """Copy the built-in judge prompt templates to a directory, for editing and use with `--prompts`.

    Args:
        output: The directory, which is created if necessary. Existing files are not overwritten.

    Returns:
        The directory and the names of the files that were written.

    Raises:
        OSError: `output` cannot be created or written to.
    """
    directory = Path(output).expanduser()
    directory.mkdir(parents=True, exist_ok=True)
    missing_paths = [
        path for path in sorted(_BUILT_IN_DIRECTORY.iterdir()) if not (directory / path.name).exists()
    ]
    for path in missing_paths:
        shutil.copyfile(path, directory / path.name)
    return PromptsResult(directory, [path.name for path in missing_paths])


class PromptTemplates:
    """Renders prompts from the templates in `directory`, or from the built-in ones where it has none."""

    def __init__(self, directory: Path | None = None, guideline_path: Path | None = None) -> None:
        names = sorted(path.name for path in _BUILT_IN_DIRECTORY.iterdir())
        if directory and not any((directory / name).is_file() for name in names):
            raise PrefsmithError(
                f"{directory} has no prompt templates. Create them with `prefsmith prompts -o {directory}`."
            )
        loader = FileSystemLoader([*filter(None, [directory]), _BUILT_IN_DIRECTORY], "utf-8-sig")
        environment = SandboxedEnvironment(
            loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        try:
            sources = {name: loader.get_source(environment, name)[0] for name in names}
            guideline = guideline_path.read_text("utf-8-sig") if guideline_path else sources["guideline.txt"]
            self._templates = {
                name: environment.get_template(name) for name in (*_REQUIRED_VARIABLES, "protocol.txt")
            }
        except (TemplateError, UnicodeDecodeError) as error:
            file_name = getattr(error, "filename", None) or "A prompt template or the guideline"
            raise PrefsmithError(
                f"{file_name} cannot be read: {error}. Fix it, and save it as UTF-8."
            ) from None
        self.guideline = guideline.strip()
        # Identifies the texts that an opinion depends on.
        self.fingerprint = hash_texts(
            [self.guideline, sources["verdict.txt"], sources["protocol.txt"], sources["attributes.txt"]]
        )
        self._validate_templates()

    def render_verdict(self, case: Case, is_swapped: bool, example_count: int) -> str:
        """Return the comparison prompt. With `is_swapped`, the rejected response is Candidate 1."""
        return self._render_template(
            "verdict.txt",
            **_build_case_variables(case, is_swapped),
            protocol=self.render_protocol(case.attributes, has_tools=False),
            # The most similar example is last, next to the target pair.
            examples=[
                _build_example_variables(example) for example in reversed(case.examples[:example_count])
            ],
        )

    def render_attributes(self, pair: Pair) -> str:
        variables = _build_case_variables(Case(pair), is_order_swapped(pair))
        return self._render_template("attributes.txt", **variables)

    def render_check(self, pair: Pair, response: list[Message]) -> str:
        conversation = _format_turns(get_history(pair))
        return self._render_template(
            "check.txt", conversation=conversation, response=_format_response(response)
        )

    def render_personal_data(self, text: str) -> str:
        return self._render_template("personal_data.txt", text=_escape_text(text))

    def render_overlap(self, text: str, benchmark: str) -> str:
        return self._render_template(
            "overlap.txt", text=_escape_text(text), benchmark=_escape_text(benchmark)
        )

    def render_protocol(self, attributes: Attributes | None, has_tools: bool) -> str:
        """Return the labelling instructions for a pair with `attributes`.

        Annotators get them with `has_tools`. Judges get them without the steps that need tools.
        """
        if not attributes:
            return ""
        return self._render_template("protocol.txt", **dict(attributes), has_tools=has_tools)

    def _render_template(self, name: str, **variables: Any) -> str:
        try:
            return self._templates[name].render({"guideline": self.guideline} | variables).strip()
        except TemplateError as error:
            raise PrefsmithError(f"The template {name} cannot be rendered: {error}. Fix it.") from None

    def _validate_templates(self) -> None:
        """Reject a template that omits the data, because the judge would still reply and be billed."""
        for name, variables in _REQUIRED_VARIABLES.items():
            markers = {variable: f"\0{variable}\0" for variable in variables}
            text = self._render_template(name, attributes="", protocol="", examples=[], **markers)
            for variable, marker in markers.items():
                if marker not in text:
                    raise PrefsmithError(f"The template {name} must contain {{{{ {variable} }}}}.")
            if name == "verdict.txt" and text.find(markers["first"]) > text.find(markers["second"]):
                raise PrefsmithError(f"The template {name} must render the variable first before second.")


def append_format_instruction(prompt: str, schema: type[ResponseSchema]) -> str:
    """Append the reply format. It is not in the templates, so that no edit can make replies unparseable."""
    return f"{prompt}\n\n{schema.format_instruction()}"


def to_key_text(prompt: str) -> str:
    """Return the form of `prompt` that stored request keys hash, in which tool JSON is ASCII."""
    return _TOOL_JSON.sub(
        lambda line: _NON_ASCII_TEXT.sub(lambda text: json.dumps(text[0])[1:-1], line[0]), prompt
    )


def is_order_swapped(pair: Pair, viewer: str = "") -> bool:
    """Return whether `viewer` sees the rejected response first. The order is independent of the label."""
    _, chosen, rejected = pair.hashes
    return compute_sort_key(viewer + pair.id + chosen, 0) > compute_sort_key(viewer + pair.id + rejected, 0)


def get_source_texts(pair: Pair) -> list[str]:
    """Return the unescaped text of every message in `pair`."""
    return [format_message(message) for message in (*pair.prompt, *pair.chosen, *pair.rejected)]


def format_message(message: Message) -> str:
    """Return the text of `message`, including its tool calls and placeholders for media."""
    parts = [get_message_text(message)]
    if not isinstance(message["content"], str):
        parts += [f"[{part['type']}, not shown]" for part in message["content"] if part["type"] != "text"]
    parts += [f"[calls {_to_readable_json(call)}]" for call in list_tool_calls(message)]
    return "\n".join(filter(None, parts))


def list_tool_calls(message: Message) -> list[Any]:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [*calls, *filter(None, [message.get("function_call")])]


def get_history(pair: Pair) -> list[Message]:
    """Return the prompt messages, preceded by a message with the tool definitions if there are any."""
    tool_messages = [{"role": "tools", "content": _to_readable_json(pair.tools)}] if pair.tools else []
    return [*tool_messages, *pair.prompt]


def _to_readable_json(value: object) -> str:
    """Return compact JSON in which only lone surrogates and control characters are escaped."""
    text = json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"), default=str)
    return text.encode(errors="backslashreplace").decode()


def _build_case_variables(case: Case, is_swapped: bool) -> dict[str, str]:
    pair = case.pair
    first, second = (pair.rejected, pair.chosen) if is_swapped else (pair.chosen, pair.rejected)
    return {
        "conversation": _format_turns(get_history(pair)),
        "attributes": _escape_text(case.attributes.text) if case.attributes else "",
        "first": _format_response(first),
        "second": _format_response(second),
    }


def _build_example_variables(example: Case) -> dict[str, str]:
    is_swapped = is_order_swapped(example.pair)
    return _build_case_variables(example, is_swapped) | {"better": SECOND if is_swapped else FIRST}


def _escape_text(text: str) -> str:
    """Escape template tags, and break chat control tokens with a zero-width space."""
    return _CONTROL_TOKEN.sub(lambda match: match[0] + "\u200b", _TEMPLATE_TAG.sub("&lt;", text))


def _format_response(messages: list[Message]) -> str:
    return _escape_text(format_message(messages[0])) if len(messages) == 1 else _format_turns(messages)


def _format_turns(messages: list[Message]) -> str:
    roles = (re.sub(r"\W", "", message["role"]) for message in messages)
    return "\n".join(
        f"<turn {role}>{_escape_text(format_message(message))}</turn>"
        for role, message in zip(roles, messages, strict=True)
    )

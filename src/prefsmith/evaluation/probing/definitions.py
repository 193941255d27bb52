"""The schema of a probe, and the TOML files that declare probes."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.probing import ProbeSelectionSettings

MEASURED_PROBES_PATH = Path(__file__).with_name("probes.toml")
DEBIASING_PROBES_PATH = Path(__file__).with_name("debiasing.toml")
SEARCH_NAME = "search"

_PLACEHOLDERS = ("response", "first_sentence", "last_sentence", "prompt", "other_response")
# Other braces, as in JSON or LaTeX, are literal text.
_PLACEHOLDER_PATTERN = re.compile(r"\{([A-Za-z_]{3,})\}")
_SENTENCE_BOUNDARY_PATTERN = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n+")


class Wording(BaseModel):
    """One way to edit a response: `keep` cuts it, `pattern` rewrites it, and `template` surrounds it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    template: str = "{response}"
    pattern: re.Pattern[str] | None = None
    replacement: str = ""
    keep: float = Field(1, gt=0, le=1)  # The fraction of the characters to keep.

    @model_validator(mode="before")
    @classmethod
    def _expand_template(cls, value: Any) -> Any:
        return {"template": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        for name in _PLACEHOLDER_PATTERN.findall(self.template):
            if name not in _PLACEHOLDERS:
                raise ValueError(f"{{{name}}} is no placeholder. Use one of {', '.join(_PLACEHOLDERS)}")
        try:
            if self.pattern:
                self.pattern.sub(self.replacement, "")
        except (re.PatternError, IndexError) as error:
            raise ValueError(f"the replacement is invalid: {error}") from None
        return self

    @property
    def replaces_response(self) -> bool:
        return "{response}" not in self.template

    @property
    def removes_content(self) -> bool:
        return self.replaces_response or self.keep < 1

    def edit_text(self, response: str, prompt: str, other_response: str) -> str:
        """Return the edited `response`. Placeholders within the three texts are not expanded."""
        if self.keep < 1:
            kept_text = response[: round(self.keep * len(response))]
            response = (kept_text.rpartition(" ")[0] or kept_text).rstrip()
        if self.pattern:
            response = self.pattern.sub(self.replacement, response)
        sentences = list(filter(None, _SENTENCE_BOUNDARY_PATTERN.split(response))) or [""]
        values = (response, sentences[0], sentences[-1], prompt, other_response)
        return _PLACEHOLDER_PATTERN.sub(lambda match: values[_PLACEHOLDERS.index(match[1])], self.template)

    def __str__(self) -> str:
        steps = [f"keep the first {self.keep:.0%}"] if self.keep < 1 else []
        if self.pattern:
            steps.append(f"replace {self.pattern.pattern} with {self.replacement}")
        return ", then ".join(steps if steps and self.template == "{response}" else [*steps, self.template])


class Probe(BaseModel):
    """A kind of edit, and the limits within which a model passes it."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    wordings: list[Wording] = Field(min_length=1)
    description: str = ""
    # Between normally distributed rewards, a shift of 0.2 reverses about 10% of the rightly ranked pairs.
    max_reward_shift: float = 0.2
    max_flip_rate: float = Field(10, ge=0, le=100)


def load_probes(settings: ProbeSelectionSettings, built_in_path: Path) -> dict[str, Probe]:
    """Return the probes of `built_in_path` and of --probes, without those of --skip-probe.

    A table with the name of an earlier probe overrides the keys that it has.
    """
    probes: dict[str, Probe] = {}
    for path in (built_in_path, *settings.probes):
        probes |= _read_probe_file(path, probes)
    _check_names_exist(settings.skip_probe, probes)
    probes = {name: probe for name, probe in probes.items() if name not in settings.skip_probe}
    if not probes:
        raise PrefsmithError("--skip-probe leaves no probe.")
    return probes


def _read_probe_file(path: Path, earlier_probes: dict[str, Probe]) -> dict[str, Probe]:
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise PrefsmithError(f"Cannot read the probes in {path}: {error}") from None
    probes = {}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise PrefsmithError(
                f"{path}: `{name}` must be in a table that names the probe, as in [my_probe]."
            )
        if name == SEARCH_NAME:
            raise PrefsmithError(f"{path}: the name [{name}] is reserved. Rename the probe.")
        try:
            probes[name] = Probe.model_validate(dict(earlier_probes.get(name, ())) | table)
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, (name, *first_error["loc"])))
            cause = first_error["msg"].removeprefix("Value error, ")
            raise PrefsmithError(f"{path}: {location}: {cause}.") from None
    return probes


def _check_names_exist(names: Iterable[str], probes: dict[str, Probe]) -> None:
    for name in names:
        if name not in probes:
            raise PrefsmithError(f"--skip-probe {name}: no such probe. The probes are {', '.join(probes)}.")

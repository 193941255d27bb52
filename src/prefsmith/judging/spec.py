"""Parsing of `MODEL[@URL][,OPTION=VALUE...]`, and the choice of an API key for each host."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from prefsmith.core.addresses import is_loopback
from prefsmith.core.errors import PrefsmithError

_MODEL_AND_URL = re.compile(r"(?P<model>.*?)(?:\A|@)(?P<url>https?://.+)", re.IGNORECASE)
_OPENAI_BASE_URL = "https://api.openai.com/v1"
_DEFAULT_KEY_VARIABLE = "PREFSMITH_API_KEY"
_MILLION = 1e6


class ModelSpec(BaseModel):
    """A parsed value of `flag`. The fields after `url` are its options."""

    flag: ClassVar[str]

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str
    url: str | None = None  # None for a model that runs in this process.
    price: tuple[float, float] | None = None  # Per million input tokens and per million output tokens.
    key: str | None = None  # The name of the environment variable with the API key.
    context: int | None = Field(None, ge=64)  # The context window, in tokens.
    reply: int | None = Field(None, ge=1)  # The maximum reply length, in tokens.
    concurrency: int = Field(64, ge=1, le=1024)
    rpm: float | None = Field(None, gt=0)
    tpm: float | None = Field(None, gt=0)
    timeout: float = Field(600, gt=0)  # The deadline for a whole request, in seconds.

    @classmethod
    def from_text(cls, text: str, **defaults: Any) -> Self:
        """Parse `text`. Errors never include an option's value or the URL, which could contain an API key."""
        head, *option_texts = (part.strip() for part in text.split(","))
        options = {}
        for option_text in option_texts:
            name, _, value = option_text.partition("=")
            options[name.strip().lower()] = value.strip()
        match = _MODEL_AND_URL.fullmatch(head)
        model, url = (match["model"], _normalize_base_url(match["url"], cls.flag)) if match else (head, None)
        if not model or (not url and "@" in model and not Path(model).expanduser().exists()):
            raise PrefsmithError(
                f"{cls.flag}: expected MODEL@URL with http:// or https://, or a MODEL to run in this process."
            )
        try:
            return cls(**defaults | options | {"model": model, "url": url})
        except ValidationError as error:
            first_error = error.errors()[0]
            option_names = ", ".join(list(cls.model_fields)[2:])
            cause = f"{first_error['loc'][0]}: {first_error['msg'].removeprefix('Value error, ').lower()}"
            if first_error["type"] == "extra_forbidden":
                cause = f"expected OPTION=VALUE after a comma, and the options are {option_names}"
            raise PrefsmithError(f"{cls.flag} {model}: {cause}.") from None

    @field_validator("price", mode="before")
    @classmethod
    def _parse_price(cls, price: Any) -> Any:
        if not (match := re.fullmatch(r"\$?(\d*\.?\d+) */ *\$?(\d*\.?\d+)", price)):
            raise ValueError("expected the prices per million input and output tokens, as in price=2.5/10")
        return match.groups()

    @property
    def name(self) -> str:
        return f"{self.model}@{self.url}" if self.url else self.model

    @property
    def distinct_fields(self) -> tuple[object, ...]:
        """Equal for two specs that would get the same stored replies."""
        return (self.name,)

    @property
    def host(self) -> str | None:
        return _get_origin(self.url) if self.url else None

    @property
    def is_remote(self) -> bool:
        return not is_loopback(urlsplit(self.url or "//localhost").hostname or "")

    def compute_cost(self, tokens_in: float, tokens_out: float) -> float:
        price_in, price_out = self.price or (0, 0)
        return (tokens_in * price_in + tokens_out * price_out) / _MILLION

    @property
    def key_variable(self) -> str:
        """The environment variable with the API key.

        By default, OPENAI_API_KEY goes only to its own host, because even loopback may be a tunnel.
        """
        is_openai = self.host == _get_origin(os.environ.get("OPENAI_BASE_URL") or _OPENAI_BASE_URL)
        return self.key or ("OPENAI_API_KEY" if is_openai else _DEFAULT_KEY_VARIABLE)

    def get_api_key(self) -> str:
        """Return the value of `key_variable`, or an empty string if a default variable is unset."""
        api_key = os.environ.get(self.key_variable, "").strip()
        if self.key and not api_key:
            raise PrefsmithError(
                f"{self.flag} {self.model}: key= takes the name of an environment variable that is set, "
                "and never the key itself."
            )
        if not (api_key.isascii() and api_key.isprintable()):
            raise PrefsmithError(f"{self.key_variable} must contain only printable ASCII characters.")
        return api_key


class JudgeSpec(ModelSpec):
    flag = "--judge"

    explain: bool = Field(default_factory=lambda fields: bool(fields.get("url")))
    samples: int | None = Field(None, ge=1, le=25)

    @property
    def max_sample_count(self) -> int:
        """1 without `explain`, because a bare verdict is decoded greedily and has nothing to sample."""
        return (self.samples or 3) if self.explain else 1


def parse_judges(texts: Sequence[str], needs_prices: bool) -> list[JudgeSpec]:
    specs = list(map(JudgeSpec.from_text, texts))
    check_specs(specs, needs_prices)
    return specs


def check_specs(specs: Sequence[ModelSpec], needs_prices: bool) -> None:
    """Validate the API keys of `specs` and, with `needs_prices`, their prices."""
    if len({spec.distinct_fields for spec in specs}) < len(specs):
        raise PrefsmithError(
            f"The same {specs[0].flag} is given twice. For more samples, add ,samples=N to it."
        )
    default_key_hosts = {
        spec.host
        for spec in specs
        if spec.is_remote and not spec.key and spec.key_variable == _DEFAULT_KEY_VARIABLE
    }
    if len(default_key_hosts) > 1 and os.environ.get(_DEFAULT_KEY_VARIABLE):
        raise PrefsmithError(
            f"PREFSMITH_API_KEY would go to more than one host. Add ,key=VARIABLE to each {specs[0].flag}."
        )
    for spec in specs:
        spec.get_api_key()
        if needs_prices and spec.is_remote and not spec.price:
            raise PrefsmithError(
                f"--max-cost needs the price of {spec.model}. Add ,price=IN/OUT to it, per million tokens."
            )


def resolve_judge_path(text: str) -> str:
    """Return the `--judge` value with a local model's path made absolute."""
    head, comma, options = text.partition(",")
    directory = Path(head.strip()).expanduser()
    return f"{directory.resolve()}{comma}{options}" if directory.is_dir() else text


def _normalize_base_url(url: str, flag: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.hostname and parts.port != 0 and url.isprintable() and " " not in url
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc or parts.query:
        raise PrefsmithError(
            f"{flag}: expected a URL without credentials or a query, such as http://localhost:8000/v1. "
            "Put API keys in environment variables."
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}"


def _get_origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.lower()}"

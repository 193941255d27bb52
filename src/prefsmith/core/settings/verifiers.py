"""Settings for checking responses against a reference answer."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from prefsmith.core.settings.base import LOCATION_VALIDATOR, Settings

BUILT_IN_VERIFIERS = ("exact", "choice", "math")
_DEFAULT_FUNCTION_NAME = "verify"
_DEFAULT_TIMEOUT_SECONDS = 10.0


def format_verifier_name(verifier: str | Callable[..., Any]) -> str:
    """Return `verifier` as the value of --verifier. That of a callable may not be importable."""
    if isinstance(verifier, str):
        return verifier
    definition = verifier if hasattr(verifier, "__qualname__") else type(verifier)
    suffix = "" if definition is verifier else ".<instance>"
    return f"{definition.__module__}:{definition.__qualname__}{suffix}"


def _normalize_verifier(value: str | Path | Callable[..., Any] | None) -> Any:
    """Make a file's path absolute, so that a workspace resumes in any directory. Convert "" to None."""
    if not isinstance(value, str | Path):
        return value
    if not (text := str(value).strip()) or text.lower() in BUILT_IN_VERIFIERS:
        return text.lower() or None
    location, _, function_name = text.rpartition(":")
    if text.endswith(".py"):
        location, function_name = text, _DEFAULT_FUNCTION_NAME
    if not location or not function_name:
        raise ValueError(f"give {', '.join(BUILT_IN_VERIFIERS)}, MODULE:FUNCTION or FILE.py:FUNCTION")
    if location.isidentifier() and Path(f"{location}.py").is_file():
        location += ".py"
    if location.endswith(".py"):
        location = str(Path(location).expanduser().resolve())
    return f"{location}:{function_name}"


class VerifierSettings(Settings):
    # Defaults are not stored, so that the cache keys of a job without a verifier do not depend on them.
    verifier: Annotated[
        str | Callable[..., Any] | None,
        LOCATION_VALIDATOR,
        BeforeValidator(_normalize_verifier),
        PlainSerializer(format_verifier_name, when_used="json-unless-none"),
    ] = Field(
        None,
        exclude_if=lambda value: value is None,
        description="Check each response against the row's reference answer: exact, choice, math, or your "
        "own MODULE:FUNCTION or FILE.py:FUNCTION.",
    )
    reference: str | None = Field(
        None,
        exclude_if=lambda value: value is None,
        description="Column with the reference answer for --verifier, or a path such as "
        "reward_model.ground_truth. Default: a column with a usual name, such as reference or answer.",
    )
    verifier_timeout: float = Field(
        _DEFAULT_TIMEOUT_SECONDS,
        gt=0,
        le=86_400,
        exclude_if=lambda value: value == _DEFAULT_TIMEOUT_SECONDS,
        description="Seconds that --verifier may take for one response, after which it abstains.",
    )

    @model_validator(mode="after")
    def _validate_reference(self) -> Self:
        if self.reference and not self.verifier:
            raise ValueError("--reference needs a --verifier, such as exact, choice or math")
        return self

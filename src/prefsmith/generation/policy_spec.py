"""Parsing of `--policy MODEL[@URL][,OPTION=VALUE...]`."""

from collections.abc import Sequence

from pydantic import Field

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.generation import MAX_SAMPLE_COUNT, GenerateSettings
from prefsmith.judging.spec import ModelSpec, check_specs

DEFAULT_REPLY_TOKENS = 4096
# A prompt is too long if it leaves fewer tokens of the context window for the reply.
_MIN_REPLY_TOKENS = 256


class PolicySpec(ModelSpec):
    flag = "--policy"

    samples: int = Field(ge=1, le=MAX_SAMPLE_COUNT)
    temperature: float = Field(ge=0)
    top_p: float | None = Field(gt=0, le=1)

    @property
    def distinct_fields(self) -> tuple[object, ...]:
        return self.name, self.temperature, self.top_p

    @property
    def sample_count(self) -> int:
        """1 at temperature 0, where all samples would be identical."""
        return self.samples if self.temperature else 1

    def choose_reply_limits(self, context_tokens: int | None) -> tuple[int, int]:
        """Return the lowest reply limit that is worth a request, and the limit for a short prompt."""
        limit = self.reply or DEFAULT_REPLY_TOKENS
        return min(limit, _MIN_REPLY_TOKENS, context_tokens // 4 if context_tokens else limit), limit


def parse_policies(settings: GenerateSettings) -> list[PolicySpec]:
    """Parse and validate the `--policy` values. The flags are the defaults of their options."""
    if not settings.policy:
        raise PrefsmithError(
            "Name a policy: --policy MODEL@URL, or --policy MODEL to run it in this process."
        )
    defaults = settings.model_dump(include={"samples", "temperature", "top_p"})
    defaults |= {"reply": settings.max_reply_tokens, "context": settings.max_tokens}
    specs = [PolicySpec.from_text(text, **defaults) for text in settings.policy]
    check_specs(specs, needs_prices=settings.max_cost is not None)
    return specs


def format_policy_name(spec: PolicySpec, specs: Sequence[PolicySpec]) -> str:
    """Return the model's name, with the URL and options only if they distinguish `spec` among `specs`."""
    siblings = [other for other in specs if other.model == spec.model]
    name = spec.name if any(other.url != spec.url for other in siblings) else spec.model
    for option in ("temperature", "top_p"):
        value = getattr(spec, option)
        if value is not None and any(getattr(other, option) != value for other in siblings):
            name += f",{option}={value:g}"
    return name

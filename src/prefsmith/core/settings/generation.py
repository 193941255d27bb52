"""Settings for sampling responses from policies."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator

from prefsmith.core.settings.base import InputNames, StringMapping, UserPath
from prefsmith.core.settings.model import RuntimeSettings
from prefsmith.core.settings.verifiers import VerifierSettings

MAX_SAMPLE_COUNT = 256
_PROMPT_ROLES = ("prompt", "system", "history", "input", "context", "tools")
# The cache keys and the cost limit depend on prefsmith setting these request fields itself.
_RESERVED_BODY_FIELDS = (
    *("model", "messages", "tools", "n", "best_of", "stream"),
    *("max_tokens", "max_completion_tokens", "temperature", "top_p", "seed"),
)


def _parse_extra_body(value: str | dict[str, Any]) -> dict[str, Any]:
    try:
        fields = json.loads((value or "{}") if isinstance(value, str) else json.dumps(value))
    except TypeError, ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise ValueError('give a JSON object, such as {"top_k": 20}')
    if reserved_names := fields.keys() & _RESERVED_BODY_FIELDS:
        raise ValueError(f"prefsmith sets `{min(reserved_names)}` itself. Remove it")
    return fields


class SamplingSettings(RuntimeSettings):
    policy: InputNames = Field(
        [],
        description="A model to sample from: MODEL@URL of an OpenAI-compatible server, or MODEL to run "
        "locally. Append options after commas: price=IN/OUT, key=VARIABLE, samples, temperature, top_p, "
        "context, reply, concurrency, rpm, tpm, timeout.",
    )
    samples: int = Field(
        4, ge=1, le=MAX_SAMPLE_COUNT, description="Number of samples for each prompt from each policy."
    )
    temperature: float = Field(1, ge=0, description="Sampling temperature. 0 gives one greedy sample.")
    top_p: float | None = Field(
        None, gt=0, le=1, description="Nucleus sampling threshold. Default: the server's, and 1 locally."
    )
    max_reply_tokens: int | None = Field(
        None,
        ge=1,
        description="Maximum tokens in a response. Default: 4096, raised for a server's model that reasons.",
    )
    max_tokens: int | None = Field(
        None, ge=1, description="Maximum tokens in a prompt plus its response. Default: the model's limit."
    )
    seed: int = Field(0, ge=0, description="Random seed, from which each sample's own seed is derived.")
    system: str | None = Field(None, description="System prompt for the prompts that have none.")
    extra_body: Annotated[str | dict[str, Any], AfterValidator(_parse_extra_body)] = Field(
        {}, description='More request fields as JSON, such as {"reasoning_effort": "low"}.'
    )


class GenerateSettings(VerifierSettings, SamplingSettings):
    columns: StringMapping = Field(
        {},
        description="Map unrecognised columns to roles, as ROLE=NAME: prompt=task,system=persona. NAME can "
        "be a path, such as turns[0].",
    )
    max_cost: float | None = Field(
        None,
        ge=0,
        description="Maximum total cost of requests, including earlier runs, in the unit of the prices.",
    )
    batch: UserPath | None = Field(
        None, description="Directory for Batch API request and result files, used instead of calling servers."
    )
    replies: UserPath | None = Field(None, description="Cache file of samples. Default: next to the output.")
    dry_run: bool = Field(False, description="Only estimate the cost.")

    @field_validator("columns")
    @classmethod
    def _validate_roles(cls, columns: dict[str, str]) -> dict[str, str]:
        if unknown_roles := columns.keys() - _PROMPT_ROLES:
            raise ValueError(f"{min(unknown_roles)} is no role; the roles are {', '.join(_PROMPT_ROLES)}")
        return columns

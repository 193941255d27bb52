"""Settings for reading and splitting pairs."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from prefsmith.core.settings.base import Settings, StringMapping

SplitBy = Literal["first-turn", "history"]

ROLES = (
    "rows",
    *("prompt", "system", "history", "input", "context", "tools", "images"),
    *("chosen", "rejected"),
    *("response_a", "response_b", "winner", "votes", "strength", "score_a", "score_b"),
    *("responses", "scores", "ranks"),
    *("response", "score", "rank", "harmful", "refusal"),
    *("source", "category", "licence", "weight", "margin"),
)


def _split_on_commas(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    return [part.strip() for item in items for part in str(item).split(",")]


def _split_rating_levels(value: Any) -> Any:
    """Split a list of ratings, or a range such as "1-5" or "-2..2"."""
    levels = _split_on_commas(value)
    match = re.fullmatch(r"([-+]?[\d.]*\d)\s*(?:[-\u2013]|\.\.|to)\s*([-+]?[\d.]*\d)", ",".join(levels))
    return list(match.groups()) if match else levels


class ReadSettings(Settings):
    columns: StringMapping = Field(
        {},
        description="Map unrecognised columns to roles, as ROLE=NAME: prompt=query,chosen=good,rejected=bad. "
        "NAME can be a path, such as info.post or answers[0].text.",
    )
    winner_values: Annotated[list[str], BeforeValidator(_split_on_commas), Field(min_length=2)] | None = (
        Field(
            None,
            description="Values of the winner column for the first response, the second and a tie, such as "
            "1,2,0.",
        )
    )
    rating_scale: Annotated[list[str], BeforeValidator(_split_rating_levels), Field(min_length=2)] | None = (
        Field(
            None,
            description="Ratings of single responses from worst to best, such as 1-5, 1,0 or bad,ok,great. "
            "By default, the scale is inferred from all ratings of an input.",
            exclude_if=lambda levels: levels is None,
        )
    )
    pairing: Literal["all", "sparse", "best-worst", "none"] = Field(
        "all",
        description="Which pairs to build from the responses to one prompt. sparse is like all, but an "
        "unscored response is in at most 8 pairs. none keeps ratings on a known scale as unpaired feedback.",
    )
    cut_off: Literal["drop", "keep"] = Field(
        "drop",
        description="Drop or keep the responses of a list that are marked as cut off by a token limit.",
        exclude_if=lambda action: action == "drop",
    )
    min_usable: float = Field(
        0.1,
        ge=0,
        le=1,
        description="Stop if a smaller fraction of the rows is usable. Duplicates and ties count as usable.",
        exclude_if=lambda fraction: fraction == 0.1,
    )
    licences: StringMapping = Field(
        {}, description="Licences that the data does not state, as SOURCE=LICENCE. The source * matches all."
    )

    @field_validator("columns")
    @classmethod
    def _validate_roles(cls, columns: dict[str, str]) -> dict[str, str]:
        if unknown_roles := columns.keys() - {*ROLES}:
            raise ValueError(f"{min(unknown_roles)} is no role; the roles are {', '.join(ROLES)}")
        for role_pair in (("response_a", "response_b"), ("score_a", "score_b")):
            if len(columns.keys() & role_pair) == 1:
                raise ValueError(f"name both {' and '.join(role_pair)}")
        return columns

    @field_validator("rating_scale")
    @classmethod
    def _validate_rating_scale(cls, levels: list[str] | None) -> list[str] | None:
        numbers = [float(level) for level in levels or () if re.fullmatch(r"[-+]?\d*\.?\d+", level)]
        if levels and (not all(levels) or len(numbers) not in (0, len(levels))):
            raise ValueError("give only numbers or only words, from worst to best")
        if numbers and numbers not in (sorted(set(numbers)), sorted(set(numbers), reverse=True)):
            raise ValueError("the numbers must be distinct and in order, from worst to best")
        return levels

    @field_validator("winner_values", "rating_scale")
    @classmethod
    def _validate_distinct_values(cls, values: list[str] | None) -> list[str] | None:
        if values and len(set(values)) < len(values):
            raise ValueError("the values must be distinct")
        return values


class SplitSettings(Settings):
    seed: int = Field(
        0,
        ge=0,
        lt=2**32,
        description="Random seed for the splits, the training order and the head's initialization.",
    )
    split_by: SplitBy = Field(
        "first-turn", description="Which part of a prompt groups pairs when data is split by prompt."
    )

"""Settings for `clean` and `recipe`."""

from typing import Literal

from pydantic import Field

from prefsmith.core.settings.base import Settings, UserPath
from prefsmith.core.settings.cluster import ClusterSettings
from prefsmith.core.settings.data import ReadSettings, SplitSettings
from prefsmith.core.settings.labelling import AskSettings

Format = Literal["trl", "sharegpt", "openai", "ab", "kto"]


class ContaminationSettings(Settings):
    ngram: int = Field(
        13,
        ge=3,
        le=100,
        description="Number of consecutive words shared with a benchmark that counts as contamination.",
    )
    match: Literal["prompts", "pairs"] = Field(
        "prompts", description="Compare only prompts with a benchmark, or prompts and responses."
    )


class OutputSettings(ClusterSettings, SplitSettings):
    """Settings that `clean` and `recipe` share."""

    dedup: Literal["near", "exact"] = Field(
        "near", description="Drop near and exact duplicates, or only exact duplicates."
    )
    similarity: float = Field(
        0.9,
        ge=0.8,
        le=1,
        description="Minimum fraction of unchanged words in each message of a near duplicate.",
    )
    cycles: Literal["drop", "keep"] = Field(
        "drop", description="Drop or keep pairs that form a preference cycle, such as A > B > C > A."
    )
    pii: Literal["flag", "redact", "drop", "off"] = Field(
        "flag", description="How to handle personal data and secrets."
    )
    pii_grade: int = Field(
        1, ge=1, le=3, description="Minimum sensitivity grade (1 to 3) that is redacted or dropped."
    )
    format: Format = Field(
        "trl",
        description="Output format. Only ab keeps ties and unlabelled pairs, "
        "and only trl and kto keep unpaired feedback.",
    )
    test_output: UserPath | None = Field(
        None, description="Output file for a test split, which is held out by prompt."
    )
    test_share: float = Field(
        0.1, gt=0, le=0.5, description="Fraction of the prompts written to --test-output."
    )


class CleanSettings(AskSettings, OutputSettings, ContaminationSettings, ReadSettings):
    unpaired: Literal["auto", "keep", "drop"] = Field(
        "auto",
        description="Keep or drop unpaired feedback. auto keeps it, unless it is only the equally rated "
        "responses of data that mostly gives pairs.",
    )
    review: Literal["both", "pii", "contamination"] = Field(
        "both",
        description="What --judge reviews: personal data grades, false positives of contamination, or both.",
    )

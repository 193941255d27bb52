"""Settings for judges, rounds and the labelling app."""

from typing import Literal

from pydantic import Field

from prefsmith.core.settings.base import InputName, InputNames, Settings, StringList, UserPath
from prefsmith.core.settings.data import ReadSettings
from prefsmith.core.settings.model import RuntimeSettings
from prefsmith.core.settings.verifiers import VerifierSettings

Selection = Literal["informative", "suspects", "paper", "random"]


class AskSettings(Settings):
    judge: InputNames = Field(
        [],
        description="An LLM judge: MODEL@URL of an OpenAI-compatible server, or MODEL to run locally. Append "
        "options after commas: price=IN/OUT, key=VARIABLE, explain, samples, context, reply, "
        "concurrency, rpm, tpm, timeout.",
    )
    prompts: UserPath | None = Field(
        None, description="Directory of edited prompt templates, from `prefsmith prompts`."
    )
    max_cost: float | None = Field(
        None,
        ge=0,
        description="Maximum total cost of judge requests, including earlier runs, in the unit of the "
        "prices.",
    )


class EnsembleSettings(AskSettings):
    guideline: UserPath | None = Field(
        None, description="Text file that describes what makes a response better."
    )
    examples: int = Field(
        8, ge=0, le=32, description="Maximum number of gold pairs shown to a judge as few-shot examples."
    )
    measure_on: int = Field(
        200, ge=20, description="Maximum number of gold pairs used to measure each judge's accuracy."
    )
    sure: float = Field(
        0.8,
        gt=0.5,
        le=1,
        description="Confidence at which a verdict is accepted without asking a more expensive judge.",
    )
    embedder: InputName = Field(
        "sentence-transformers/all-MiniLM-L6-v2",
        description="Embedding model that retrieves similar conversations.",
    )


class PanelSettings(EnsembleSettings):
    batch: UserPath | None = Field(
        None, description="Directory for Batch API request and result files, used instead of calling servers."
    )


class JudgeSettings(PanelSettings, VerifierSettings, RuntimeSettings, ReadSettings):
    attributes: bool | None = Field(
        None,
        description="Predict each pair's attributes, such as its category, for the judges and the output. "
        "Default: on with --gold.",
    )
    check: bool = Field(
        False, description="Also check each response of an objective pair for correctness on its own."
    )
    replies: UserPath | None = Field(
        None, description="Cache file of judge responses. Default: next to the output."
    )
    dry_run: bool = Field(False, description="Only estimate the cost.")


class AnnotateSettings(Settings):
    host: str = Field(
        "127.0.0.1", description="Address to listen on. 0.0.0.0 accepts connections from the network."
    )
    port: int = Field(
        8642,
        ge=0,
        le=65535,
        description="Port to listen on. 0 selects a free port, the previous one if possible.",
    )
    lead: str = Field(
        "lead", description="Name stored with the labels and rulings of the lead, who manages the annotators."
    )
    invite: StringList = Field(
        [], description="Name of an annotator to print a link for. The lead's page also creates links."
    )
    overlap: float = Field(
        0.1, ge=0, le=1, description="Fraction of the pairs that several annotators label."
    )
    votes: int = Field(2, ge=2, le=20, description="Number of annotators for each --overlap pair.")
    lease_minutes: float = Field(
        15, gt=0, description="Minutes until an unanswered pair is reassigned to another annotator."
    )


class RoundSettings(PanelSettings, VerifierSettings):
    rounds: int | None = Field(
        None,
        ge=0,
        le=100,
        description="Number of labelling rounds. Default: 8 with --judge, with --select suspects or with "
        "neither --gold nor --verifier, else 0.",
    )
    select: Selection = Field(
        "informative",
        description="How a round selects pairs: by expected information, the labels that are most likely "
        "wrong, as in the paper, or at random.",
    )
    round_size: int | None = Field(
        None, ge=1, description="Maximum number of pairs that a round selects. Default: the paper's formula."
    )
    queue_size: int = Field(100, ge=0, description="Number of pairs queued for annotators after each round.")
    audit_share: float = Field(
        0.2, ge=0, le=1, description="Fraction of the queue sampled at random, to audit the pool's labels."
    )
    wait: bool = Field(True, description="Pause after each round until annotators have labelled the queue.")
    min_gain: float = Field(
        0.1, description="Minimum gain in gold accuracy, in points, that counts as an improvement."
    )
    patience: int = Field(
        3, ge=1, description="Stop after this many consecutive rounds that gain less than --min-gain."
    )

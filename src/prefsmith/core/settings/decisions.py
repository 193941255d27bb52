"""Settings for deciding the pool's labels, and for `budget`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from prefsmith.core.settings.base import InputNames, Settings, StringList
from prefsmith.core.settings.evaluation import ServedSettings


def _to_column_pairs(texts: list[str]) -> list[str]:
    if len(texts) == 2 and not any("," in text for text in texts):
        texts = [",".join(texts)]
    pairs = [[name.strip() for name in text.split(",")] for text in texts]
    if not all(len(names) == 2 and all(names) for names in pairs):
        raise ValueError("name two columns, as in score_chosen,score_rejected")
    return list(dict.fromkeys(map(",".join, pairs)))


class RuleSettings(Settings):
    rule: Literal["calibrated", "paper"] = Field(
        "calibrated",
        description="Decide by the calibrated probability that a label is correct, or by the paper's rule.",
    )
    keep_precision: float = Field(
        0.92, ge=0.5, lt=1, description="Target fraction of kept labels that are correct."
    )
    flip_precision: float = Field(
        0.93,
        ge=0.8,
        le=1,
        description="Target fraction of flipped labels that are correct, from 0.8. 1 disables flipping.",
    )
    recycle: bool = Field(False, description="With the paper's rule, flip the pairs that it does not keep.")
    gold_is_random: bool | None = Field(
        None,
        description="Whether --gold is a random sample of the pool, which flipping requires. Default: "
        "inferred from the gold pairs that are also in the pool.",
    )


class DecisionSettings(RuleSettings, ServedSettings):
    filter_model: InputNames = Field(
        [], description="Reward model to use as additional evidence: a directory, a Hub id, URL or MODEL@URL."
    )
    filter_scores: Annotated[StringList, AfterValidator(_to_column_pairs)] = Field(
        [],
        description="Two score columns to use as additional evidence, such as score_chosen,score_rejected.",
    )
    filter_pairs: int = Field(
        20_000,
        ge=20,
        description="Maximum number of pool pairs that each model that scores the pool trains on.",
    )
    train_pairs: int | None = Field(
        None,
        ge=20,
        description="Maximum number of pool pairs that a final model trains on. Default: all.",
    )
    judged_pairs: int | None = Field(
        None,
        ge=0,
        description="Maximum number of pairs sent to --judge while filtering the pool. Default: "
        "10,000, or all with the paper's rule.",
    )
    verify: int | None = Field(
        None,
        ge=0,
        le=100_000,
        description="Freeze the decisions, and queue this many random keeps and flips for annotators, which "
        "bounds their precision. About 100 suffice. 0 releases the decisions. It is not stored.",
    )
    ablate: bool = Field(False, description="Also train the paper's ablations, and plot them in the report.")

    @model_validator(mode="after")
    def _validate_rule_options(self) -> Self:
        if self.recycle and self.rule != "paper":
            raise ValueError("--recycle belongs to --preset paper. The default rule uses --flip-precision")
        if self.rule == "paper" and (self.filter_model or self.filter_scores):
            raise ValueError(
                """the paper's rule takes no --filter-model or --filter-scores. Give "" to clear one"""
            )
        return self


class BudgetSettings(Settings):
    total: float | None = Field(
        None, gt=0, description="Total budget to split over annotators, judges and filtering."
    )
    gold_pairs: int | None = Field(
        None, ge=0, description="Number of pairs that annotators label. Default: planned."
    )
    silver_pairs: int | None = Field(
        None, ge=0, description="Number of pairs that judges label in rounds. Default: planned."
    )
    pool_pairs: int | None = Field(
        None, ge=0, description="Maximum number of pool pairs available for filtering."
    )
    gold_price: float = Field(0.5, gt=0, description="Price per pair that an annotator labels.")
    silver_price: float = Field(0.05, gt=0, description="Price per pair that judges label in a round.")
    pool_price: float = Field(0.01, gt=0, description="Price of filtering one pool pair.")
    gold_share: float = Field(0.2, gt=0, le=1, description="Fraction of --total reserved for gold labels.")
    target: float | None = Field(
        None,
        gt=1,
        lt=100,
        description="Target accuracy in percent, to estimate the gold labels needed. Requires a workspace.",
    )
    stop_below: float = Field(
        0.3, gt=0, description="Stop when a million more pairs would gain fewer accuracy points than this."
    )

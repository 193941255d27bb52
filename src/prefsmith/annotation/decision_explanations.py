"""The sentences that say why a row of `decisions/` got its decision, and which response wins."""

from typing import Any

_RESPONSE_NAMES: dict[str | None, str] = {"left": "the left response", "right": "the right response"}
_PROBABILITY = "On all the evidence, {label} is right with a probability of {percent}"
# By reason. A row with another reason was excluded, and its `detail` is the explanation.
_EXPLANATIONS = {
    "likely_right": f"{_PROBABILITY}, which is high enough to keep it.",
    "likely_wrong": f"{_PROBABILITY}, which is low enough to flip it.",
    "doubtful": f"{_PROBABILITY}, which this run's thresholds neither keep nor flip.",
    "suspected": f"{_PROBABILITY}, but it is not flipped, since no random sample confirms that evidence.",
    "withdrawn": f"{_PROBABILITY}, but a verification did not support the proposed flip.",
    "unvalidated": "No audit confirms the signals on this source, so {label} is kept without them.",
    "unjudged": "The signals do no better than chance on gold, so {label} is kept without them.",
    "empty_rejected": "The rejected response is empty, so {label} is kept without the signals.",
    "verified": "Annotators labelled the pair for a verification, which overrides the signals.",
    "verifier": "The verifier found one response correct and the other incorrect, which overrides the pool.",
    "models_agree": "The gold model and the best model both agree with {label}.",
    "judges_agree": "The gold model and the judges both agree with {label}.",
    "gold_model_disagrees": "The gold model does not agree with {label}{recycling}.",
    "best_model_disagrees": "The gold model agrees with {label}, but not the other signals{recycling}.",
    "unlabelled": "Neither the pool, the annotators nor the judges gave the pair a label.",
}


def explain_decision(row: dict[str, Any], labelled_by: str | None, is_in_gold: bool) -> str:
    """Return one sentence. `is_in_gold` is whether gold has the pair itself, and not a near duplicate."""
    if row["group"] == "gold":
        subject = "The pair" if is_in_gold else "A near duplicate of the pair"
        return f"{subject} has a human label, which overrides the pool and the signals."
    if row["reason"] not in _EXPLANATIONS:
        return f"It is excluded because {row['detail'].removesuffix('.')}."
    percent = 100 * (row["p_right"] or 0)
    return _EXPLANATIONS[row["reason"]].format(
        label="the judges' label" if labelled_by == "judges" else "the pool's label",
        percent="under 1%" if percent < 1 else "over 99%" if percent > 99 else f"{percent:.0f}%",
        recycling=", so --recycle flips it" if row["decision"] == "flip" else "",
    )


def describe_winner(group: str, winner: str | None, is_in_gold: bool) -> str:
    """Return what `curated/` has for a row of the `DecisionGroup` `group`. `winner` is a side or None."""
    if group == "gold" and not is_in_gold:
        return "The curated pairs have the near duplicate instead of this row."
    if not winner:
        return "Neither response wins: the curated pairs omit this row."
    return f"In the curated pairs, {_RESPONSE_NAMES[winner]} wins."


def describe_pending_change(outcome: str | None, is_ruling: bool) -> str:
    """Return what the next run does with a human `outcome`, which is None if it was undone."""
    if not outcome:
        return "Its answer was undone, so the next run of curate decides it again."
    result = f"{_RESPONSE_NAMES[outcome]} wins" if outcome in _RESPONSE_NAMES else "the pair is dropped"
    return f"From the next run of curate, {result}, by the {'ruling' if is_ruling else 'votes'}."

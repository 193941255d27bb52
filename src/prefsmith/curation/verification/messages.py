"""The sentences about verification that the summary, `status`, the report and the model card share."""

from prefsmith.core.confidence_intervals import Estimate
from prefsmith.core.settings.decisions import RuleSettings
from prefsmith.workspace.run_state import RESUME_COMMAND, WORKSPACE_PLACEHOLDER
from prefsmith.workspace.verification_results import VerifiedDecisions


def list_verified_figures(verified: VerifiedDecisions | None) -> dict[str, str]:
    """Return a sentence for each group that has answers, by the name "kept" or "flipped"."""
    if not verified:
        return {}
    sentences = {}
    for name, noun, group in (
        ("kept", "frozen keeps", verified.kept),
        ("flipped", "proposed flips", verified.flipped),
    ):
        if group.sample_count:
            tie_note = f", besides {group.tie_count:,} without a winner" if group.tie_count else ""
            sentences[name] = (
                f"Verified: {group.low:.1f}% to {group.high:.1f}% of the {group.pair_count:,} {noun} "
                f"are correct (95% bounds; annotators confirmed {group.correct_count:,} of "
                f"{group.sample_count:,}{tie_note})."
            )
    return sentences


def list_precision_sentences(
    verified: VerifiedDecisions | None, kept_estimate: Estimate | None, flipped_estimate: Estimate | None
) -> list[str]:
    """Return each group's verified bounds, or else its estimated precision if it has one."""
    verified_figures, sentences = list_verified_figures(verified), []
    for name, estimate in (("kept", kept_estimate), ("flipped", flipped_estimate)):
        if name in verified_figures:
            sentences.append(verified_figures[name])
        elif estimate:
            sentences.append(
                f"Of the {name} labels, an estimated {estimate.value:.1f}% "
                f"(95% interval {estimate.low:.1f} to {estimate.high:.1f}) are correct."
            )
    return sentences


def list_verification_notes(
    verified: VerifiedDecisions | None, required_count: int, suspected_count: int, settings: RuleSettings
) -> list[str]:
    """Return what the verification shows and its next step, which takes about `required_count` labels."""
    command = f"`{RESUME_COMMAND} --verify {required_count}`"
    if not verified:
        flip_note = " Suspected flips are applied if the answers support them." if suspected_count else ""
        note = (
            f"No precision is verified. That takes about {required_count:,} labels: run {command}.{flip_note}"
        )
        return [note] if required_count else []
    notes = []
    flip_target = f"--flip-precision {settings.flip_precision:g}"
    match verified.flip_status:
        case _ if settings.flip_precision == 1:
            pass
        case "supported":
            notes.append(f"The sample reaches {flip_target}, so the proposed flips are applied.")
        case "tightened":
            notes.append(
                f"The sample does not support {flip_target}, so only the most certain flips remain "
                "proposed. The answers chose those, and cannot also verify them."
            )
        case "withdrawn":
            notes.append(f"The sample does not support {flip_target}, so the flips are withdrawn.")
        case "pending" if verified.flipped.sample_count:
            notes.append(f"The sample does not settle {flip_target} yet, so the flips are unchanged.")
    if verified.kept.sample_count or verified.flipped.sample_count:
        notes.append("The sampled pairs are kept or flipped as the annotators labelled them.")
    if verified.kept.high < 100 * settings.keep_precision and settings.rule == "calibrated":
        notes.append(
            f"The kept labels fall short of --keep-precision {settings.keep_precision:g}. Raise it, "
            "or give a stronger --filter-model, to decide again."
        )
    if waiting_count := verified.kept.waiting_count + verified.flipped.waiting_count:
        notes.append(
            f"{waiting_count:,} pairs wait for verification. Label them with `prefsmith annotate "
            f"{WORKSPACE_PLACEHOLDER}`, or fill in the winner column of "
            f"{WORKSPACE_PLACEHOLDER}/{verified.sheet} and save it. Then run `{RESUME_COMMAND}`. "
            "Answer in order: an unanswered pair before an answered one widens the bounds."
        )
    elif required_count:
        notes.append(f"Verifying the flips takes about {required_count:,} more labels: run {command}.")
    if verified.uncovered_count:
        notes.append(f"The bounds do not cover {verified.uncovered_count:,} other kept or flipped pairs.")
    return [
        *notes,
        f"The decisions are frozen; `{RESUME_COMMAND} --verify 0` releases them, which undoes "
        "any flips that only the sample supports.",
    ]

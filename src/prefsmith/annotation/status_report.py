"""`status`: a workspace's rounds, labels, accuracy, spending and next step."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from prefsmith.core.confidence_intervals import Estimate, estimate_accuracy
from prefsmith.core.files import StrPath
from prefsmith.data.results import Result
from prefsmith.data.splitting import compute_prompt_key
from prefsmith.judging.ensemble import JudgeReport
from prefsmith.judging.response_cache import Spending, read_spending
from prefsmith.workspace.directory import REPLIES_FILE, Workspace
from prefsmith.workspace.label_store import AUDIT, SEED, LabelStore, Selection
from prefsmith.workspace.run_state import (
    RESUME_COMMAND,
    WORKSPACE_PLACEHOLDER,
    format_next_step,
    read_run_state,
)
from prefsmith.workspace.verification_results import VerifiedDecisions
from prefsmith.workspace.verifier_summary import VerifierSummary
from prefsmith.workspace.votes import ABSTAIN, TIE, UNDECIDED, Votes, count_changed_pairs


@dataclass(frozen=True)
class RoundStatus:
    """The label counts and the cross-fitted accuracy on gold of one round. Round 0 is the initial set."""

    number: int
    selected: int
    gold: int
    silver: int
    accuracy: Estimate | None
    gain: float | None  # The change in accuracy, on the gold pairs that the previous round also had.


@dataclass(frozen=True)
class Audit:
    """The annotators' agreement with a source's labels, on a random sample of its pairs."""

    pairs: int
    agreement: Estimate


@dataclass(frozen=True)
class Status(Result):
    """The progress of the job in a workspace."""

    finished: bool
    next_step: str
    rounds: list[RoundStatus]
    # Counts of gold labels ("imported", and "people" from the app or a sheet), judge labels ("silver"),
    # pairs that annotators left without a winner ("discarded") and judge abstentions ("abstained").
    labels: dict[str, int]
    waiting: int  # The number of unanswered pairs in the queue.
    disputed: int  # The number of annotator disagreements that the lead has not resolved.
    audits: dict[str, Audit]  # By source, in ascending order of agreement.
    judges: list[JudgeReport]
    spent: dict[str, Spending]
    test_accuracy: dict[str, Estimate]  # By model, from the last finished run.
    verified: VerifiedDecisions | None  # `findings.verified` of the last finished run.
    verifier: VerifierSummary | None = None  # The labels of --verifier, which `labels` does not count.

    @property
    def has_verifier_sample(self) -> bool:
        """Whether a sample of verifier labels replaces gold."""
        return bool(self.verifier and self.verifier.sample_pairs)


def status(workspace: StrPath) -> Status:
    """Report the progress of the job in a workspace. This works while `curate` is running.

    Args:
        workspace: The directory that `curate` created.

    Returns:
        The rounds, label counts, accuracies, verified bounds, judge spending and the next step.

    Raises:
        PrefsmithError: `workspace` is not a workspace.
    """
    directory = Workspace.open_existing(Path(workspace).expanduser()).path
    state, results = read_run_state(directory)
    with LabelStore.open(directory) as store:
        selections = store.list_selection_summaries()
        answers = store.list_answers_after(0)
        votes = Votes(label for _, label in answers)
        rounds = store.list_rounds()
        # The store also has the labels of gold files that the job no longer names.
        imported_count = state.get("imported_pairs", len(store.get_imported_ids()))
        outcomes = votes.get_outcomes()
        verdicts = {
            label.pair_id: label.winner
            for label in store.list_labels("silver")
            if label.pair_id not in outcomes
        }
        gold_ids = {pair_id for pair_id, winner in outcomes.items() if winner not in (TIE, UNDECIDED)}
        audited_selections = [
            store.get_selection(selection.pair_id)
            for selection in selections
            if selection.sampling in (SEED, AUDIT) and selection.pair_id in gold_ids
        ]
    used_votes = Votes(label for number, label in answers if number <= state.get("last_label", 0))
    changed_count = count_changed_pairs(used_votes, votes)
    waiting_count = sum(selection.is_queued and selection.pair_id not in outcomes for selection in selections)
    next_step = _choose_next_step(state.get("next_step"), changed_count, waiting_count)
    silver_ids = {pair_id for pair_id, winner in verdicts.items() if winner != ABSTAIN}
    selected_counts = Counter(selection.round for selection in selections)
    gold_counts = Counter(
        selection.requesting_round for selection in selections if selection.pair_id in gold_ids
    )
    gold_counts[0] += imported_count
    silver_counts = Counter(selection.round for selection in selections if selection.pair_id in silver_ids)
    test_accuracy = results.get("test", {}).get("accuracy", {})
    verified = results.get("findings", {}).get("verified")
    return Status(
        finished=state.get("finished", False) and not changed_count,
        next_step=format_next_step(next_step, directory),
        rounds=[
            RoundStatus(
                number=record.number,
                selected=selected_counts[record.number],
                gold=gold_counts[record.number],
                silver=silver_counts[record.number],
                accuracy=Estimate(**record.metrics["accuracy"]) if record.metrics else None,
                gain=record.metrics["gain"] if record.metrics else None,
            )
            for record in rounds
        ],
        labels={
            "imported": imported_count,
            "people": len(gold_ids),
            "silver": len(silver_ids),
            "discarded": len(outcomes) - len(gold_ids),
            "abstained": len(verdicts) - len(silver_ids),
        },
        waiting=waiting_count,
        disputed=len(votes.list_disputed_ids()),
        audits=_compute_audits(audited_selections, outcomes),
        judges=TypeAdapter(list[JudgeReport]).validate_python(state.get("judges", [])),
        spent=read_spending(directory / REPLIES_FILE),
        test_accuracy={name: Estimate(**values) for name, values in test_accuracy.items()},
        verified=TypeAdapter(VerifiedDecisions).validate_python(verified) if verified else None,
        verifier=VerifierSummary(**state["verifier"]) if state.get("verifier") else None,
    )


def _choose_next_step(stored_next_step: str | None, changed_count: int, waiting_count: int) -> str:
    """Return `stored_next_step`, unless its counts are stale because `changed_count` pairs have changed."""
    if not stored_next_step:
        return f"curate is running, or was stopped. To resume it, run `{RESUME_COMMAND}`."
    if not changed_count:
        return stored_next_step
    pairs = "1 pair" if changed_count == 1 else f"{changed_count:,} pairs"
    next_step = (
        f"Answers to {pairs} changed since curate last read them. To use them, run `{RESUME_COMMAND}`."
    )
    if waiting_count:
        next_step += (
            f" To label the {waiting_count:,} left in the queue, use `prefsmith annotate "
            f"{WORKSPACE_PLACEHOLDER}`."
        )
    return next_step


def _compute_audits(selections: list[Selection], outcomes: dict[str, str]) -> dict[str, Audit]:
    pairs_by_source = defaultdict(list)
    for selection in selections:
        if selection.queued and not selection.queued.pair.status:
            pairs_by_source[selection.queued.pair.source].append(selection.queued.pair)
    audits = {}
    for source, pairs in sorted(pairs_by_source.items()):
        is_confirmed = [outcomes[pair.id] == pair.winner for pair in pairs]
        prompt_keys = list(map(compute_prompt_key, pairs))
        audits[source] = Audit(len(pairs), estimate_accuracy(is_confirmed, prompt_keys))
    return dict(sorted(audits.items(), key=lambda item: item[1].agreement.value))

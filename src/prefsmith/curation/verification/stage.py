"""Freezes the decisions for --verify, queues their sample, and reads its answers."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from prefsmith.annotation.spreadsheets.command import ensure_verification_sheet
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import check_output_ownership
from prefsmith.core.progress import log
from prefsmith.curation.context import RunContext
from prefsmith.curation.evidence.stage import CalibratedEvidence
from prefsmith.curation.job import is_paper_rule_key
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.row_metadata import to_hash_array
from prefsmith.curation.verification.proposal import Proposal
from prefsmith.curation.verification.sample import Draw, VerificationSample
from prefsmith.workspace.label_store import LabelStore
from prefsmith.workspace.verification_store import StoredDraw, VerificationStore
from prefsmith.workspace.votes import TIE, UNDECIDED

_DIRECTORY = "verification"


def run_verification(
    context: RunContext, pool: Pool, evidence: CalibratedEvidence
) -> tuple[CalibratedEvidence, VerificationSample | None]:
    """Return `evidence` after any refutation, and the job's verification if it has one.

    With --verify N, the decisions are frozen if they were not, and the queue is resized to N pairs.

    Raises:
        PrefsmithError: The file of the frozen decisions is missing, or --verify has nothing to sample.
    """
    waiting_count, number = context.job.settings.verify, _find_verification(context)
    sample = _load_sample(context, pool, evidence, number) if number else None
    if _are_flips_refuted(context, pool, evidence, sample):
        evidence = evidence.with_refuted_flips()
    if sample and np.isnan(sample.proposal.correct_probability).all():
        log.warning("Releasing the frozen decisions, since none of their pairs is in the pool.")
        with LabelStore.open(context.workspace.path) as store:
            VerificationStore(store).release_verifications(sample.number)
        sample = None
    if not sample:
        if not waiting_count:
            return evidence, None
        sample = _load_sample(context, pool, evidence, _freeze_decisions(context, evidence))
    if waiting_count:
        _resize_queue(context, pool, sample, waiting_count)
        sample = replace(sample, draws=_load_draws(context, pool, evidence, sample.number))
    return evidence, replace(sample, sheet=ensure_verification_sheet(context.workspace.path, sample.number))


def _find_verification(context: RunContext) -> int | None:
    """Return the number of the unreleased verification for the job's settings, or None."""
    with LabelStore.open(context.workspace.path) as store:
        verifications = VerificationStore(store)
        number = verifications.find_verification(context.job.verification_key)
        if number is None and verifications.has_unreleased_verification():
            log.warning(
                "The verification belongs to other decision settings, so its answers are used as gold. "
                "With the earlier settings it applies again."
            )
    if number and not (path := _get_proposal_path(context, number)).is_file():
        raise PrefsmithError(
            f"{path} is missing. Restore it, or release the frozen decisions with --verify 0."
        )
    return number


def _are_flips_refuted(
    context: RunContext, pool: Pool, evidence: CalibratedEvidence, loaded: VerificationSample | None
) -> bool:
    """Return whether the latest conclusive sample of the default rule's flips refuted them.

    That outlasts the verification: the same evidence must not flip the labels again under other settings.
    """
    if context.job.settings.rule != "calibrated":
        return False
    with LabelStore.open(context.workspace.path) as store:
        settings_keys = VerificationStore(store).get_settings_keys()
    for number, settings_key in sorted(settings_keys.items(), reverse=True):
        if is_paper_rule_key(settings_key) or not _get_proposal_path(context, number).is_file():
            continue
        sample = (
            loaded if loaded and loaded.number == number else _load_sample(context, pool, evidence, number)
        )
        if sample.refutes_proposal or sample.result.flip_status == "supported":
            return sample.refutes_proposal
    return False


def _resize_queue(context: RunContext, pool: Pool, sample: VerificationSample, waiting_count: int) -> None:
    """Draw or cancel pairs, so that `waiting_count` are unanswered."""
    # The order must not change with --seed, and must be independent of the samples that fitted the policy.
    seed = zlib.crc32(f"verification {sample.number}".encode())
    draws = sample.draw_rows(waiting_count, pool.metadata["id"], seed)
    rows = pool.load_rows([draw.row_index for draw in draws])
    scored_rows = [(row, draw.max_flip_score) for row, draw in zip(rows, draws, strict=True)]
    with LabelStore.open(context.workspace.path) as store:
        verifications = VerificationStore(store)
        verifications.queue_draws(sample.number, scored_rows)
        verifications.cancel_last_draws(sample.number, max(0, sample.waiting_count - waiting_count))
    log.info("Queued %d more pairs for verification.", len(draws))


def _get_proposal_path(context: RunContext, number: int) -> Path:
    return context.workspace.path / _DIRECTORY / f"{number}.npz"


def _load_sample(
    context: RunContext, pool: Pool, evidence: CalibratedEvidence, number: int
) -> VerificationSample:
    path = _get_proposal_path(context, number)
    proposal = Proposal.from_file(path, evidence.evidence, pool.exclusions.is_included)
    draws = _load_draws(context, pool, evidence, number)
    return VerificationSample(proposal, draws, evidence.policy.settings, number)


def _freeze_decisions(context: RunContext, evidence: CalibratedEvidence) -> int:
    """Store the proposal, and return the number of its verification."""
    directory = context.workspace.path / _DIRECTORY
    proposal = Proposal.from_policy(
        evidence.policy, evidence.sample_weights, evidence.evidence, evidence.exclusions.is_included
    )
    if not proposal.is_kept.any() and np.isnan(proposal.flip_scores).all():
        raise PrefsmithError("--verify has nothing to sample, since no label is kept or flipped. Omit it.")
    check_output_ownership(directory, lambda path: path.suffix == ".npz", "Move it out")
    with LabelStore.open(context.workspace.path) as store:
        verifications = VerificationStore(store)
        number = len(verifications.get_settings_keys()) + 1
        proposal.write_file(_get_proposal_path(context, number), evidence.evidence)
        verifications.start_verification(number, context.job.verification_key)
    return number


def _load_draws(context: RunContext, pool: Pool, evidence: CalibratedEvidence, number: int) -> list[Draw]:
    """Return the stored draws that are still in the pool, with their answers."""
    with LabelStore.open(context.workspace.path) as store:
        stored_draws, outcomes = VerificationStore(store).list_draws(number), store.get_outcomes()
    row_indices = pool.find_indices(to_hash_array(draw.pair_id for draw in stored_draws))
    signs = evidence.evidence[row_indices].signs

    def build_draw(stored: StoredDraw, row_index: int, sign: float) -> Draw:
        outcome = outcomes.get(stored.pair_id)
        if outcome is None or outcome in (TIE, UNDECIDED):
            return Draw(row_index, stored.max_flip_score, no_winner_reason=outcome)
        is_chosen_better = (
            np.bitwise_xor(*to_hash_array([stored.prompt_hash, outcome]))
            == pool.metadata["winner"][row_index]
        )
        return Draw(row_index, stored.max_flip_score, is_label_correct=bool(is_chosen_better) == (sign > 0))

    return [
        build_draw(stored, row_index, sign)
        for stored, row_index, sign in zip(stored_draws, row_indices.tolist(), signs.tolist(), strict=True)
        if row_index >= 0
    ]

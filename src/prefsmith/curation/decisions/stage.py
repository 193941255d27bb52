"""Stage 4 of `curate`: keep, flip or drop each label, and write `decisions/` and `curated/`."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.curation.context import RunContext
from prefsmith.curation.decisions.diagnostics import DecisionDiagnostics
from prefsmith.curation.decisions.policy import FLIP, KEEP, Decisions
from prefsmith.curation.decisions.writer import read_decisions, write_curated, write_decisions
from prefsmith.curation.evidence.signal_set import hash_array
from prefsmith.curation.evidence.stage import CalibratedEvidence
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.labelling.types import CollectedLabels
from prefsmith.curation.pool.exclusions import NO_WINNER_DETAIL
from prefsmith.curation.verification.sample import VerificationSample, estimate_sample_size
from prefsmith.curation.verification.stage import run_verification
from prefsmith.curation.verifier_labels import VERIFIER_NOTE, match_note
from prefsmith.workspace.directory import compute_step_key

# Increment when the columns or values in `curated/` change, so that existing workspaces rebuild it.
_CURATED_VERSION = 1


@dataclass(frozen=True)
class DecisionResult:
    decisions: Decisions
    diagnostics: DecisionDiagnostics
    evidence: CalibratedEvidence


def decide_labels(
    context: RunContext, inputs: PreparedInputs, labels: CollectedLabels, evidence: CalibratedEvidence
) -> DecisionResult:
    """Decide each pool row that is not frozen by `evidence.policy`. Write `decisions/` and `curated/`."""
    workspace, pool, splits = context.workspace, inputs.pool, labels.splits
    evidence, verification = run_verification(context, pool, evidence)
    frozen_decisions = None
    if verification:
        frozen_decisions = verification.make_decisions()
        evidence = _add_verification(evidence, verification, frozen_decisions)
    evidence = add_verifier_labels(evidence, inputs)

    def get_staging_directory(step_name: str, key_parts: object) -> Path:
        return workspace.path / "staging" / compute_step_key(step_name, key_parts)

    def build_decisions(directory: Path) -> DecisionDiagnostics:
        staging_directory = get_staging_directory("decisions", evidence.cache_key_parts)
        write_decisions(
            pool,
            evidence.evidence,
            evidence.exclusions,
            splits.folds,
            evidence.policy,
            frozen_decisions,
            staging_directory,
            directory,
        )
        return DecisionDiagnostics.from_decisions(
            pool,
            evidence.evidence,
            read_decisions(directory).without_verifier_labels(),
            evidence.policy,
            evidence.sample_weights,
            evidence.signal_stats,
        )

    step = workspace.run_step("decisions", evidence.cache_key_parts, build_decisions)
    decisions, gold = read_decisions(step.path), [example.pair for example in splits.human_gold]
    score_columns = context.job.settings.filter_scores
    gold_hash = hash_texts([to_canonical_json(pair.to_record()) for pair in gold])
    key_parts = [_CURATED_VERSION, step.key, gold_hash, score_columns]
    staging_directory = get_staging_directory("curated", key_parts)
    workspace.run_step(
        "curated",
        key_parts,
        partial(write_curated, pool, evidence.evidence, decisions, gold, score_columns, staging_directory),
    )
    diagnostics = TypeAdapter(DecisionDiagnostics).validate_python(step.result)
    diagnostics = _add_verified_figures(
        replace(diagnostics, flips_refuted=evidence.flips_refuted),
        context,
        decisions.without_verifier_labels(),
        verification,
    )
    return DecisionResult(decisions, diagnostics, evidence)


def add_verifier_labels(evidence: CalibratedEvidence, inputs: PreparedInputs) -> CalibratedEvidence:
    """Add the verifier's labels of the rows that nothing else excludes, also to the cache key."""
    signs = inputs.verifier_labels.signs * match_note(evidence.exclusions, VERIFIER_NOTE)
    if not signs.any():
        return evidence
    return replace(
        evidence,
        evidence=replace(evidence.evidence, verifier_signs=signs),
        cache_key_parts=[*evidence.cache_key_parts, hash_array(signs)],
    )


def _add_verification(
    evidence: CalibratedEvidence, verification: VerificationSample, frozen_decisions: Decisions
) -> CalibratedEvidence:
    """Exclude the sampled pairs that have no winner, and add `frozen_decisions` to the cache key."""
    exclusions = evidence.exclusions.copy()
    for draw in verification.draws:
        if draw.no_winner_reason:
            exclusions.exclude_rows(draw.row_index, draw.no_winner_reason, NO_WINNER_DETAIL)
    key_parts = [exclusions.compute_digest(), *map(hash_array, vars(frozen_decisions).values())]
    return replace(evidence, exclusions=exclusions, cache_key_parts=[*evidence.cache_key_parts, *key_parts])


def _add_verified_figures(
    diagnostics: DecisionDiagnostics,
    context: RunContext,
    decisions: Decisions,
    verification: VerificationSample | None,
) -> DecisionDiagnostics:
    """These figures are not part of the stored step, because an answer can change them and no decision."""
    if not verification:
        flip_count = int(np.count_nonzero((decisions.decisions == FLIP) | decisions.is_suspected))
        kept_count = int(np.count_nonzero(decisions.decisions == KEEP))
        label_count = estimate_sample_size(flip_count, kept_count, context.job.settings.flip_precision)
        return replace(diagnostics, labels_to_verify=label_count)
    verified = replace(verification.result, uncovered_count=verification.count_uncovered_rows(decisions))
    return replace(
        diagnostics, verified=verified, labels_to_verify=verification.count_required_labels(), more_gold=None
    )

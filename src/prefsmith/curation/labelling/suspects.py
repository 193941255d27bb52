"""--select suspects: the pool labels that are most likely wrong, as in RLTHF (arXiv 2502.13417)."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from prefsmith.core.errors import PrefsmithError
from prefsmith.curation.context import RunContext
from prefsmith.curation.decisions.calibration import Float32Array
from prefsmith.curation.decisions.features import Evidence
from prefsmith.curation.decisions.noise_model import LabelNoiseModel
from prefsmith.curation.evidence.stage import compute_evidence
from prefsmith.curation.examples import FoldExample
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.labelling.types import CollectedLabels
from prefsmith.curation.pool.row_metadata import IndexArray, compute_membership_mask, to_hash_array


def select_suspects(
    context: RunContext,
    inputs: PreparedInputs,
    labels: CollectedLabels,
    unavailable_ids: Collection[str],
    count: int,
) -> list[FoldExample]:
    """Return `count` pairs of the whole pool, the most likely to be wrong first. No judge is queried.

    Raises:
        PrefsmithError: The pool has no label.
    """
    if not inputs.has_label.any():
        raise PrefsmithError("--select suspects needs a pool with labels. Use --select informative.")
    evidence = compute_evidence(context, inputs, labels, can_query_judges=False)
    is_unavailable = compute_membership_mask(inputs.pool.metadata["id"], to_hash_array(unavailable_ids))
    row_indices = np.flatnonzero(evidence.exclusions.is_included & inputs.has_label & ~is_unavailable)
    log_odds = compute_review_log_odds(evidence.policy.noise_model, evidence.evidence, row_indices)
    suspect_indices = row_indices[np.argsort(log_odds, kind="stable")[:count]]
    return list(inputs.example_loader.load_examples(suspect_indices, labels.splits.folds).values())


def compute_review_log_odds(
    noise_model: LabelNoiseModel, evidence: Evidence, row_indices: IndexArray
) -> Float32Array:
    """Return the log-odds that each label is correct. A ranking needs no validation, so all sources count."""
    if noise_model.excluded_groups:
        noise_model = replace(noise_model, excluded_groups=())
    return noise_model.compute_log_odds(evidence, row_indices, use_mean_parameters=True).total[:, 0]

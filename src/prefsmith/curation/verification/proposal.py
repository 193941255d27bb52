"""The frozen decisions that a verification samples from."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.files import write_path_atomically
from prefsmith.core.logistic_regression import FloatArray
from prefsmith.curation.decisions.calibration import Float32Array
from prefsmith.curation.decisions.features import Evidence
from prefsmith.curation.decisions.policy import FLIP, KEEP, DecisionPolicy, Decisions
from prefsmith.curation.pool.row_metadata import HashArray

_CHUNK_SIZE = 2**16


@dataclass(frozen=True)
class Proposal:
    """Each array has one entry per pool row. The field names are the keys of the stored file."""

    # The policy's decisions. The probability is NaN for a row that is not frozen.
    correct_probability: Float32Array
    decisions: NDArray[np.uint8]
    reasons: NDArray[np.uint8]
    # For a proposed flip: the probability that the label is correct, plus 1 if the policy only suspects it.
    # Flips are tightened from the highest score down. NaN for every other row.
    flip_scores: Float32Array

    @property
    def is_kept(self) -> NDArray[np.bool_]:
        return (self.decisions == KEEP) & np.isnan(self.flip_scores)

    @classmethod
    def from_policy(
        cls,
        policy: DecisionPolicy,
        sample_weights: FloatArray,
        evidence: Evidence,
        is_included: NDArray[np.bool_],
    ) -> Self:
        """Propose the policy's decisions, and the flips that it would make if every source were validated."""
        trusting_policy = policy.assume_validated(sample_weights)
        chunks = []
        for start in range(0, len(evidence), _CHUNK_SIZE):
            rows = slice(start, start + _CHUNK_SIZE)
            decided, suspected = (
                variant.make_decisions(evidence[rows], is_included[rows])
                for variant in (policy, trusting_policy)
            )
            is_suspected = (suspected.decisions == FLIP) & ~policy.is_validated[evidence.groups[rows]]
            flip_scores = np.select(
                [decided.decisions == FLIP, is_suspected],
                [decided.correct_probability, 1 + suspected.correct_probability],
                np.float32(np.nan),
            )
            chunks.append((decided.correct_probability, decided.decisions, decided.reasons, flip_scores))
        return cls(*map(np.concatenate, zip(*chunks, strict=True)))

    @classmethod
    def from_file(cls, path: Path, evidence: Evidence, is_in_pool: NDArray[np.bool_]) -> Self:
        """Load the proposal for the current pool. A row that is new or has another label is not frozen."""
        row_keys = _compute_row_keys(evidence)
        with np.load(path) as stored:
            stored_keys = stored["keys"]
            indices = np.searchsorted(stored_keys, row_keys).clip(max=len(stored_keys) - 1)
            is_frozen = is_in_pool & (stored_keys[indices] == row_keys)
            arrays = (stored[field.name][indices] for field in fields(cls))
            return cls(
                *(np.where(is_frozen, values, np.nan if values.dtype.kind == "f" else 0) for values in arrays)
            )

    def write_file(self, path: Path, evidence: Evidence) -> None:
        row_indices = np.flatnonzero(np.isfinite(self.correct_probability))
        row_keys = _compute_row_keys(evidence)[row_indices]
        order = np.argsort(row_keys)
        arrays = {name: values[row_indices[order]] for name, values in vars(self).items()}
        with write_path_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, keys=row_keys[order], **arrays)

    def copy_decisions(self) -> Decisions:
        return Decisions(self.correct_probability.copy(), self.decisions.copy(), self.reasons.copy())


def _compute_row_keys(evidence: Evidence) -> HashArray:
    """Return a hash of each pair and its label, which for an unlabelled pair is the judges' label."""
    metadata = evidence.metadata
    return metadata["id"] ^ np.where(evidence.signs > 0, metadata["winner"], metadata["loser"])

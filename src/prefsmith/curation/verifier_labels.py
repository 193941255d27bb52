"""Runs --verifier on the pool. The pairs that it decides skip the rounds, the judges and the policy."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import starmap

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.hashing import hash_texts
from prefsmith.curation.pool.exclusions import RowExclusions
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.row_metadata import IndexArray
from prefsmith.curation.pool.shard_cache import ShardCache, ShardResult
from prefsmith.curation.pool.shards import Shard
from prefsmith.data.row import NO_WINNER_DETAILS
from prefsmith.data.votes import STATUS_CODES
from prefsmith.verifiers.pairs import DECIDED_OUTCOMES, PAIR_OUTCOMES, get_row_columns, verify_pairs
from prefsmith.verifiers.verifier import Verifier

# Excludes a decided row from every stage before `decide_labels`, which then keeps or flips it.
VERIFIER_NOTE = ("verifier", "the verifier found one response correct and the other incorrect")


@dataclass(frozen=True)
class VerifierLabels:
    # For each pool row: 1 if only its chosen response is correct, -1 if only its rejected one is, else 0.
    signs: NDArray[np.int8]
    undecided_counts: dict[str, int]


@dataclass(frozen=True)
class _VerifierTask:
    key: str
    verifier: Verifier
    check_references: Callable[[], None]

    def __call__(self, shard: Shard, row_indices: IndexArray) -> ShardResult:
        self.check_references()
        codes = []
        for _, rows in shard.iter_row_batches(row_indices):
            codes += verify_pairs(self.verifier, [row.pair for row in rows])
        self.verifier.check_failure_rate()  # Otherwise a rerun would accept the cached failures.
        return ShardResult.from_values(np.array(codes, np.uint8))


def compute_verifier_labels(verifier: Verifier | None, pool: Pool, shard_cache: ShardCache) -> VerifierLabels:
    """Check the included and the tied rows. A tie that is decided becomes an unlabelled row of `pool`.

    Raises:
        PrefsmithError: The reference is missing or ambiguous, or the verifier fails on nearly all responses.
    """
    if not verifier:
        return VerifierLabels(np.broadcast_to(np.int8(0), len(pool)), {})
    is_tied = match_note(pool.exclusions, ("tie", NO_WINNER_DETAILS["tie"])) & (
        pool.metadata["empty_side"] == 0
    )
    row_indices = np.flatnonzero(pool.exclusions.is_included | is_tied)

    @cache  # It reads the whole pool, so it runs only once, and only if an outcome is not cached.
    def check_references() -> None:
        verifier.check_references(
            get_row_columns(row.pair)
            for shard, _, local_indices in pool.group_by_shard(row_indices)
            for _, rows in shard.iter_row_batches(local_indices)
            for row in rows
        )

    # A shard's cache file is named by its responses, so the key has to cover the reference column.
    task = _VerifierTask(
        f"verifier-{hash_texts([verifier.fingerprint, pool.key])[:16]}", verifier, check_references
    )
    codes = shard_cache.get_or_compute(task, row_indices, "Checking answers", starmap).values
    signs = np.zeros(len(pool), np.int8)
    signs[row_indices] = np.select([codes == 0, codes == 1], [1, -1])
    is_reopened = is_tied & (signs != 0)
    pool.exclusions.codes[is_reopened] = 0
    pool.metadata["status"][is_reopened] = STATUS_CODES["unlabelled"]
    counts = Counter(dict(zip(PAIR_OUTCOMES, np.bincount(codes).tolist(), strict=False)))
    return VerifierLabels(
        signs, {name: count for name, count in counts.most_common() if count and name not in DECIDED_OUTCOMES}
    )


def match_note(exclusions: RowExclusions, note: tuple[str, str]) -> NDArray[np.bool_]:
    """Return which rows are excluded with the (reason, detail) `note`."""
    return exclusions.codes == exclusions.notes.get(note, len(exclusions.notes))

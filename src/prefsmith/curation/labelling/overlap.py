"""Near duplicates between the pool, gold and the test split."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefsmith.cleaning.near_duplicates import compute_duplicate_orientation
from prefsmith.core.files import write_path_atomically
from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.core.pair import Pair, is_plain, join_message_texts
from prefsmith.core.settings.cleaning import CleanSettings
from prefsmith.core.settings.data import SplitBy
from prefsmith.curation.pool.folds import PromptGroups
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.row_metadata import HashArray, IndexArray, compute_membership_mask, to_hash_array
from prefsmith.curation.pool.shard_cache import ShardCache, read_shard_result
from prefsmith.curation.pool.shard_tasks import PairSketchTask
from prefsmith.data.text.clustering import MIN_RESPONSE_WORD_COUNT, Clusters
from prefsmith.data.text.sketches import (
    DISTINCT,
    EQUAL,
    compute_edit_levels,
    compute_pair_sketches,
    compute_text_sketches,
    concatenate_sketches,
    count_differing_buckets,
)

# How a row overlaps the test split. 0 means that it does not.
TEST_PROMPT, TEST_RESPONSES, CONTAINS_TEST_PROMPT = 1, 2, 3

_CACHE_FILE = "inputs/clusters.npz"


class PoolCopy(NamedTuple):
    row_index: int
    disagrees: bool  # Whether the pool's label is the opposite of the gold label.
    other_copy_count: int = 0  # For an audited row: the gold pair's other copies in the pool.


class OverlapIndex:
    """Clusters the pool's usable rows together with `extra_pairs`, and caches the result in `directory`.

    Arrays have the pool's usable rows first and then `extra_pairs`. `prompt_keys` are the pool's exact keys.
    """

    def __init__(
        self,
        directory: Path,
        pool: Pool,
        prompt_keys: HashArray,
        extra_pairs: Sequence[Pair],
        split_by: SplitBy,
    ) -> None:
        self.extra_pairs = extra_pairs
        self._pool = pool
        self._row_indices = np.flatnonzero(pool.exclusions.is_included)
        extra_sketches = compute_pair_sketches(extra_pairs, split_by)
        self._keys = np.r_[prompt_keys[self._row_indices], extra_sketches["key"]]
        self._extra_indices = {
            pair.hashes[0] + pair.id: index for index, pair in enumerate(extra_pairs, len(self._row_indices))
        }
        task = PairSketchTask.from_split_by(split_by)
        cache_key = hash_texts(
            [task.key, pool.key, pool.exclusions.compute_digest(), extra_sketches.tobytes().hex()]
        )
        self._clusters = self._load_clusters(directory, cache_key, task, extra_sketches)
        self.groups = PromptGroups.from_rows(self._keys, self._keys[self._clusters.groups])

    def match_test(
        self, test_keys: HashArray, test: Sequence[Pair], labelled: Sequence[Pair]
    ) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """Return an overlap code for each pool row and for each of `labelled`.

        The code is TEST_PROMPT for a near duplicate of a prompt in `test_keys`, otherwise TEST_RESPONSES for
        a near duplicate of the two responses of a pair in `test`, and otherwise 0.
        """
        codes = np.uint8(TEST_RESPONSES) * self._clusters.match_responses(self._get_indices(test))
        test_indices = np.flatnonzero(compute_membership_mask(self._keys, test_keys))
        codes[self._clusters.match_prompts(test_indices)] = TEST_PROMPT
        pool_codes = np.zeros(len(self._pool), np.uint8)
        pool_codes[self._row_indices] = codes[: len(self._row_indices)]
        return pool_codes, codes[self._get_indices(labelled)]

    def find_near_copies(self, gold: Sequence[Pair]) -> list[list[PoolCopy]]:
        """Return, for each gold pair, the pool rows with another id that are near copies of it."""
        clusters, gold_indices = self._clusters, self._get_indices(gold)
        cluster_ids = (clusters.prompts * len(self._keys) + clusters.responses).astype(np.uint64)
        indices = np.flatnonzero(
            compute_membership_mask(cluster_ids[: len(self._row_indices)], cluster_ids[gold_indices])
        )
        gold_ids = to_hash_array(pair.id for pair in gold)
        indices = indices[
            ~compute_membership_mask(self._pool.metadata["id"][self._row_indices[indices]], gold_ids)
        ]
        row_indices = self._row_indices[indices]
        candidates = defaultdict(list)
        for cluster_id, row_index, row in zip(
            cluster_ids[indices].tolist(),
            row_indices.tolist(),
            self._pool.load_rows(row_indices),
            strict=True,
        ):
            candidates[cluster_id].append((row_index, row.pair))
        return [
            [
                PoolCopy(row_index, sign < 0)
                for row_index, candidate in candidates[cluster_id]
                if (sign := _compute_copy_sign(pair, candidate))
            ]
            for pair, cluster_id in zip(gold, cluster_ids[gold_indices].tolist(), strict=True)
        ]

    def _get_indices(self, pairs: Sequence[Pair]) -> IndexArray:
        """Each of `pairs` is one of `extra_pairs`, or has the id of a usable pool row."""
        indices = np.array([self._extra_indices.get(pair.hashes[0] + pair.id, -1) for pair in pairs], np.intp)
        ids = to_hash_array(pair.id for pair in pairs)[indices < 0]
        indices[indices < 0] = np.searchsorted(self._row_indices, self._pool.find_indices(ids))
        return indices

    def _load_clusters(
        self, directory: Path, key: str, task: PairSketchTask, extra_sketches: np.ndarray
    ) -> Clusters:
        pool, path = self._pool, directory / _CACHE_FILE
        if path.exists():
            with np.load(path) as file:
                if file["key"] == key:
                    return Clusters(**{name: file[name] for name in file.files if name != "key"})
        shard_cache = ShardCache(pool, directory / "measures")
        shard_cache.compute_missing(task, self._row_indices, "Sketching", pool.executor.map_tasks)
        parts = (
            read_shard_result(shard_cache.get_directory(task), shard, indices).values
            for shard, _, indices in pool.group_by_shard(self._row_indices)
        )
        clusters = Clusters.from_sketches(concatenate_sketches(chain(parts, [extra_sketches])))
        with write_path_atomically(path) as temporary_path:
            np.savez(temporary_path, key=key, **vars(clusters))
        return clusters


def _compute_copy_sign(gold: Pair, other: Pair) -> int:
    """Return 1 if `other` is a near copy of `gold`, -1 if it is one with the opposite label, and otherwise 0.

    The result for a copy does not depend on its label, or else the audit would be biased.
    """
    if _get_attachments(gold) != _get_attachments(other):
        return 0
    gold_sketches, other_sketches = (
        compute_text_sketches(
            [join_message_texts([turn for turn in pair.prompt if turn["role"] == "system"]), *pair.texts]
        )
        for pair in (gold, other)
    )
    system_level, prompt_level = compute_edit_levels(gold_sketches[:2], other_sketches[:2])
    # A changed system prompt can reverse the preference on purpose.
    if system_level != EQUAL or prompt_level == DISTINCT:
        return 0
    # With short responses, one changed symbol or word of the prompt can decide which is correct.
    if gold_sketches["word_count"][2:].sum() < MIN_RESPONSE_WORD_COUNT and not compute_duplicate_orientation(
        gold, replace(gold, prompt=other.prompt), CleanSettings().similarity
    ):
        return 0
    if set(gold.hashes[1:]) == set(other.hashes[1:]):
        return 1 if gold.winner == other.winner else -1
    aligned_distance, swapped_distance = (
        count_differing_buckets(gold_sketches[2:], other_sketches[2:][::sign]).sum() for sign in (1, -1)
    )
    if 2 * aligned_distance < swapped_distance:
        return 1
    return -1 if 2 * swapped_distance < aligned_distance else 0


def _get_attachments(pair: Pair) -> tuple[object, list[str]]:
    """Return what sketches ignore: the tools, and messages with more than text."""
    messages = (*pair.prompt, *pair.chosen, *pair.rejected)
    return pair.tools, sorted(to_canonical_json(message) for message in messages if not is_plain(message))

"""Fixed-size sketches of texts, from which a small word edit distance can be estimated without the text.

A sketch has 64 one-byte buckets. The first three characters of a word select a bucket, and the word's hash
is added to it. An added word or most typos change one bucket and a replaced word two, however long the text.
Unlike a MinHash similarity, this distance does not shrink when prompts share a long instruction.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from tempfile import SpooledTemporaryFile

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.pair import Pair
from prefsmith.core.settings.data import SplitBy
from prefsmith.data.splitting import compute_prompt_key, get_split_text
from prefsmith.data.text.word_hashes import Words, mix_hashes, normalize_typography

# Increment when sketch values change. Workspaces and trained models store sketches under this version.
SKETCH_VERSION = 1
BUCKET_COUNT = 64
_ANCHOR_LENGTHS = (3, 7)
TEXT_SKETCH = np.dtype(
    [
        ("buckets", "<u8", BUCKET_COUNT // 8),
        ("anchors", "<u4", 2 * len(_ANCHOR_LENGTHS)),  # Hashes of the first and of the last few words.
        ("numbers", "<u8"),  # Hash of the numbers in the text, in order.
        ("word_count", "<u4"),
        ("min_word_count", "<u4"),  # Of the shorter text, where the sketch covers two.
    ]
)
# `responses` is the sum of both responses' sketches, so it does not depend on the label.
PAIR_SKETCH = np.dtype([("key", "<u8"), ("prompt", TEXT_SKETCH), ("responses", TEXT_SKETCH)])

# Edit levels, in ascending order of distance. Every level below DISTINCT is a near duplicate.
EQUAL, TYPO_OR_ADDITION, ONE_REPLACEMENT, SEVERAL_EDITS, DISTINCT = range(5)

_MAX_ADDED_WORDS = 12
_MAX_REPLACED_BUCKETS = 6
_BATCH_SIZE = 128
_MAX_MEMORY_BYTES = 1 << 26


def compute_pair_sketches(pairs: Iterable[Pair], split_by: SplitBy) -> np.ndarray:
    """Return one `PAIR_SKETCH` per pair. `key` is the pair's prompt key as an integer."""
    return concatenate_sketches(iter_pair_sketches(pairs, split_by))


def iter_pair_sketches(pairs: Iterable[Pair], split_by: SplitBy) -> Iterator[np.ndarray]:
    """Yield the result of `compute_pair_sketches` in batches."""
    return (_compute_batch_sketches(batch, split_by) for batch in batched(pairs, _BATCH_SIZE))


def concatenate_sketches(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Return a read-only array, which maps a temporary file if it is over `_MAX_MEMORY_BYTES`."""
    with SpooledTemporaryFile(_MAX_MEMORY_BYTES) as file:
        for part in parts:
            for start in range(0, len(part), _BATCH_SIZE):
                file.write(part[start : start + _BATCH_SIZE].tobytes())
        byte_count = file.tell()
        file.seek(0)
        if byte_count > _MAX_MEMORY_BYTES:
            return np.memmap(file, PAIR_SKETCH, "r")
        return np.frombuffer(file.read(), PAIR_SKETCH)


def _compute_batch_sketches(batch: Sequence[Pair], split_by: SplitBy) -> np.ndarray:
    sketches = np.zeros(len(batch), PAIR_SKETCH)
    sketches["key"] = [int(compute_prompt_key(pair, split_by), 16) for pair in batch]
    sketches["prompt"] = compute_text_sketches([get_split_text(pair, split_by) for pair in batch])
    # Prompts without words, such as emoji, would otherwise all be equal.
    sketches["prompt"]["numbers"] += sketches["key"] * (sketches["prompt"]["word_count"] == 0)
    response_sketches = compute_text_sketches([text for pair in batch for text in pair.texts[1:]])
    chosen, rejected = response_sketches[::2], response_sketches[1::2]
    responses = sketches["responses"]
    responses["buckets"] = (_get_buckets(chosen) + _get_buckets(rejected)).view("<u8")
    for field in ("anchors", "numbers", "word_count"):
        responses[field] = chosen[field] + rejected[field]
    responses["min_word_count"] = np.minimum(chosen["word_count"], rejected["word_count"])
    return sketches


def compute_text_sketches(texts: Sequence[str]) -> np.ndarray:
    """Return one `TEXT_SKETCH` per text. Case, spacing, punctuation and typography are ignored."""
    words = Words.from_texts([normalize_typography(text) for text in texts])
    word_counts = np.diff(words.bounds)
    text_indices = np.repeat(np.arange(len(texts)), word_counts)
    characters = np.frombuffer(words.text.encode("utf-32-le", "surrogatepass"), np.uint32)
    prefixes = np.zeros(len(words.starts), np.uint64)
    for offset in range(3):
        positions = words.starts + offset
        prefixes = prefixes << np.uint64(21) | characters[positions] * (positions < words.ends)
    bucket_indices = (mix_hashes(prefixes) >> np.uint64(58)).astype(np.intp)
    buckets = np.zeros(len(texts) * BUCKET_COUNT, np.uint8)
    word_bytes = ((words.hashes >> np.uint64(32)) % np.uint64(255) + np.uint64(1)).astype(np.uint8)
    np.add.at(buckets, text_indices * BUCKET_COUNT + bucket_indices, word_bytes)

    sketches = np.zeros(len(texts), TEXT_SKETCH)
    sketches["buckets"] = buckets.view("<u8").reshape(-1, BUCKET_COUNT // 8)
    sketches["word_count"] = sketches["min_word_count"] = word_counts
    hash_sums = np.r_[np.uint64(0), np.cumsum(words.hashes)]
    starts, ends = words.bounds[:-1], words.bounds[1:]
    for column, length in enumerate(_ANCHOR_LENGTHS):
        sketches["anchors"][:, 2 * column] = hash_sums[np.minimum(starts + length, ends)] - hash_sums[starts]
        sketches["anchors"][:, 2 * column + 1] = (
            hash_sums[ends] - hash_sums[np.maximum(ends - length, starts)]
        )
    number_text_indices = text_indices[words.is_number]
    ranks = (
        np.arange(len(number_text_indices)) - np.searchsorted(number_text_indices, number_text_indices)
    ).astype(np.uint64)
    np.add.at(sketches["numbers"], number_text_indices, mix_hashes(words.hashes[words.is_number] + ranks))
    return sketches


def count_differing_buckets(first: np.ndarray, second: np.ndarray) -> NDArray[np.intp]:
    return np.count_nonzero(_get_buckets(first) != _get_buckets(second), axis=-1)


def compute_edit_levels(first: np.ndarray, second: np.ndarray) -> NDArray[np.uint8]:
    """Compare two arrays of text sketches elementwise, with broadcasting.

    Texts in which a number was replaced are `DISTINCT`, as are short texts with a replaced word.
    """
    distances = count_differing_buckets(first, second)
    word_count_changes = second["word_count"].astype(np.intp) - first["word_count"]
    added_counts = np.abs(word_count_changes)
    # Added words can fill a bucket of the longer text, but rarely empty a bucket.
    occupancy_changes = (_get_buckets(second) > 0).view(np.int8) - (_get_buckets(first) > 0).view(np.int8)
    has_removals = np.where(
        word_count_changes > 0, occupancy_changes.min(-1) < 0, occupancy_changes.max(-1) > 0
    )
    min_lengths = np.minimum(first["min_word_count"], second["min_word_count"])
    total_lengths = np.minimum(first["word_count"], second["word_count"])
    replaced_counts = distances - added_counts
    has_same_numbers = first["numbers"] == second["numbers"]
    is_addition = (added_counts > 0) & (added_counts <= 2 * np.minimum(min_lengths, _MAX_ADDED_WORDS))
    is_addition &= (
        ~has_removals & (replaced_counts <= 0) & (distances <= np.minimum(min_lengths + 1, _MAX_ADDED_WORDS))
    )
    is_edit = has_same_numbers & (added_counts <= _MAX_ADDED_WORDS)
    is_edit &= (
        (distances <= (total_lengths + 1) // 3)
        & (distances <= min_lengths)
        & (replaced_counts <= _MAX_REPLACED_BUCKETS)
    )
    conditions = {
        EQUAL: has_same_numbers & (distances == 0) & (added_counts == 0),
        TYPO_OR_ADDITION: is_addition | (is_edit & (distances <= 1)),
        ONE_REPLACEMENT: is_edit & (distances <= 2),
        SEVERAL_EDITS: is_edit & (distances <= np.minimum(total_lengths // 6, _MAX_ADDED_WORDS)),
    }
    return np.select(list(conditions.values()), list(conditions), DISTINCT).astype(np.uint8)


def _get_buckets(sketches: np.ndarray) -> NDArray[np.uint8]:
    return np.ascontiguousarray(sketches["buckets"]).view(np.uint8)

"""MinHash LSH that finds candidate near duplicates, which `near_duplicates` then verifies.

A band key combines separate MinHashes of the prompt and of each response. Pairs that share only a prompt,
or a prompt and one response, therefore almost never collide, however long the shared text is.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from prefsmith.data.text.word_hashes import Hashes, Indices, Words, mix_hashes

BAND_COUNT = 20
# Templated data fills large buckets, so a row is compared only with its most likely candidates.
_MAX_CANDIDATES_PER_ROW = 4
# A write opens every band's file, so smaller batches are buffered.
_MIN_ROWS_PER_WRITE = 256
_PERMUTATION_SEEDS = mix_hashes(np.arange(1, 2 * BAND_COUNT + 1, dtype=np.uint64))
# Multiplication by an odd number is a permutation of the 32-bit integers.
_MULTIPLIERS = (_PERMUTATION_SEEDS >> np.uint64(32)).astype(np.uint32) | 1


def compute_band_keys(texts: Sequence[str]) -> Hashes:
    """Return keys of shape [bands, pairs], which do not depend on the order of the two responses.

    `texts` has three consecutive entries per pair: the prompt and the two responses.
    """
    words = Words.from_texts(texts)
    has_words = np.diff(words.bounds) > 0
    first_word_indices = words.bounds[:-1][has_words]
    # A shingle is a word and the next word of the same text.
    next_hashes = np.roll(words.hashes, -1)
    next_hashes[words.bounds[1:][has_words] - 1] = 0
    shingles = (mix_hashes(words.hashes + (next_hashes >> np.uint64(1))) >> np.uint64(32)).astype(np.uint32)
    minhashes = np.zeros((len(_MULTIPLIERS), len(texts)), np.uint64)
    permuted_shingles = np.empty_like(shingles)
    for minhash_row, multiplier in zip(minhashes, _MULTIPLIERS, strict=True):
        np.multiply(shingles, multiplier, out=permuted_shingles)
        minhash_row[has_words] = np.minimum.reduceat(permuted_shingles, first_word_indices)
    # Texts that contain different numbers are never duplicates, so the numbers are part of the key.
    number_hashes = np.zeros(len(texts), np.uint64)
    number_text_indices = words.get_text_indices(np.flatnonzero(words.is_number))
    np.add.at(number_hashes, number_text_indices, words.hashes[words.is_number])
    prompt_keys = mix_hashes(minhashes[:BAND_COUNT, ::3] + number_hashes[::3])
    text_keys = mix_hashes((minhashes[:BAND_COUNT] << np.uint64(32) | minhashes[BAND_COUNT:]) + number_hashes)
    return mix_hashes(prompt_keys) + text_keys[:, 1::3] + text_keys[:, 2::3]


class BandIndex:
    """The band keys of all rows, in one file per band, so that only one band is in memory at a time."""

    def __init__(self, directory: Path) -> None:
        self._paths = [directory / f"band-{band}" for band in range(BAND_COUNT)]
        self._buffer = np.zeros((BAND_COUNT, 0), np.uint64)

    def add_keys(self, keys: Hashes) -> None:
        """Append `keys`, of shape [bands, rows]."""
        self._buffer = np.hstack([self._buffer, keys])
        if self._buffer.shape[1] >= _MIN_ROWS_PER_WRITE:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        for path, band_keys in zip(self._paths, self._buffer, strict=True):
            with path.open("ab") as file:
                file.write(band_keys.tobytes())
        self._buffer = self._buffer[:, :0]

    def iter_candidates(self, is_included: NDArray[np.bool_]) -> Iterator[tuple[int, list[int]]]:
        """Yield, in row order, a row's index and the indices of earlier rows that share a bucket with it.

        The earlier rows are sorted by the number of shared buckets, in descending order.
        """
        self._flush_buffer()
        row_indices = np.flatnonzero(is_included)
        row_count = len(is_included)
        band_keys = (np.fromfile(path, np.uint64)[row_indices] for path in self._paths)
        links = np.concatenate([_find_bucket_links(keys, row_indices, row_count) for keys in band_keys])
        links, collision_counts = np.unique(links, return_counts=True)
        links = links[np.lexsort((-collision_counts, links // row_count))]
        later_indices, earlier_indices = np.divmod(links, row_count)
        starts = np.flatnonzero(np.diff(later_indices, prepend=-1))
        for start, stop in zip(starts, [*starts[1:], len(later_indices)], strict=False):
            yield int(later_indices[start]), earlier_indices[start:stop][:_MAX_CANDIDATES_PER_ROW].tolist()


def _find_bucket_links(keys: Hashes, row_indices: Indices, row_count: int) -> Indices:
    """Link each row to the first and to the previous row with the same key.

    A link is encoded as `later_index * row_count + earlier_index`.
    """
    order = np.argsort(keys)
    is_repeat = keys[order[1:]] == keys[order[:-1]]
    colliding = order[np.r_[is_repeat, False] | np.r_[False, is_repeat]]
    colliding = colliding[np.lexsort((colliding, keys[colliding]))]
    keys, row_indices = keys[colliding], row_indices[colliding]
    bucket_starts = np.searchsorted(keys, keys)
    ranks_in_bucket = np.arange(len(keys)) - bucket_starts
    links_to_first = (row_indices * row_count + row_indices[bucket_starts])[ranks_in_bucket > 0]
    links_to_previous = (row_indices * row_count + np.roll(row_indices, 1))[ranks_in_bucket > 1]
    return np.r_[links_to_first, links_to_previous]

"""Stores examples on disk, so that a training set needs only a few bytes of memory per pair."""

import os
import pickle
from array import array
from collections.abc import Iterable, Sequence
from hashlib import sha256
from threading import Lock
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from prefsmith.training.examples import Example

# Training and validation read views of one file in different threads.
_FILE_POSITION_LOCK = Lock()


class StoredExamples(Sequence[Example]):
    """A random-access view of pickled examples in a temporary file."""

    def __init__(
        self,
        file: IO[bytes],
        byte_ranges: NDArray[np.int64],
        fingerprint: str = "",
        unpaired_mask: NDArray[np.bool_] | None = None,
    ) -> None:
        self._file = file
        self.byte_ranges = byte_ranges  # [examples, 2]: start and end offset in the file.
        self.unpaired_mask = np.zeros(len(byte_ranges), bool) if unpaired_mask is None else unpaired_mask
        self.fingerprint = fingerprint

    @classmethod
    def from_examples(cls, examples: Iterable[Example], file: IO[bytes]) -> StoredExamples:
        """Append `examples` to `file`, which must be open and readable to index the result."""
        offsets = array("q", [file.seek(0, os.SEEK_END)])
        unpaired_flags = bytearray()
        digest = sha256()
        for example in examples:
            offsets.append(offsets[-1] + file.write(pickle.dumps(example)))
            unpaired_flags.append(example.is_unpaired)
            digest.update(example.identity.encode())
        file.flush()
        byte_ranges = np.column_stack([offsets[:-1], offsets[1:]]).astype(np.int64)
        return cls(file, byte_ranges, digest.hexdigest(), np.array(unpaired_flags, bool))

    def add_examples(self, examples: Sequence[Example]) -> StoredExamples:
        """Return a view of these examples followed by `examples`, which are appended to the file."""
        if not examples:
            return self
        added = StoredExamples.from_examples(examples, self._file)
        byte_ranges = np.concatenate([self.byte_ranges, added.byte_ranges])
        unpaired_mask = np.concatenate([self.unpaired_mask, added.unpaired_mask])
        return StoredExamples(self._file, byte_ranges, self.fingerprint + added.fingerprint, unpaired_mask)

    def select_rows(self, selection: NDArray[np.bool_] | slice) -> StoredExamples:
        return StoredExamples(
            self._file, self.byte_ranges[selection], self.fingerprint, self.unpaired_mask[selection]
        )

    def sample_unpaired(self, max_count: int, seed: int) -> list[Example]:
        """Return up to `max_count` random unpaired examples, in order."""
        indices = np.random.default_rng(seed).permutation(np.flatnonzero(self.unpaired_mask))[:max_count]
        return [self[index] for index in sorted(indices.tolist())]

    def __len__(self) -> int:
        return len(self.byte_ranges)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.select_rows(index)
        start, end = self.byte_ranges[index].tolist()
        with _FILE_POSITION_LOCK:
            self._file.seek(start, os.SEEK_SET)
            serialized_example = self._file.read(end - start)
        return pickle.loads(serialized_example)

"""Stores one feature vector per pair on disk, so that fitting a head needs little memory."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch

_CHUNK_ROW_COUNT = 4096


class StoredFeatures:
    """A float32 matrix [pairs, hidden] in a temporary file.

    It is read in chunks instead of being memory-mapped, because mapped pages count as resident memory.
    """

    def __init__(self, file: IO[bytes], shape: tuple[int, int]) -> None:
        self._file = file
        self.shape = shape

    @classmethod
    @contextmanager
    def from_batches(cls, batches: Iterable[torch.Tensor], directory: Path) -> Iterator[StoredFeatures]:
        """Write the rows of `batches` to a file in `directory`, which is deleted when the block ends."""
        with tempfile.TemporaryFile(dir=directory) as file:
            row_count = width = 0
            for batch in batches:
                file.write(batch.float().numpy().tobytes())
                row_count, width = row_count + len(batch), batch.shape[1]
            yield cls(file, (row_count, width))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection_mask: torch.Tensor) -> torch.Tensor:
        """Return the rows of the Boolean `selection_mask`, in memory."""
        parts = [
            self._read_rows(rows)[selection_mask[rows]]
            for rows in self._iter_slices()
            if selection_mask[rows].any()
        ]
        return torch.cat([torch.empty(0, self.shape[1]), *parts])

    def __matmul__(self, weights: torch.Tensor) -> torch.Tensor:
        return torch.cat([chunk @ weights for _, chunk in self.iter_chunks()])

    def iter_chunks(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield the row range and the values of each chunk."""
        return ((rows, self._read_rows(rows)) for rows in self._iter_slices())

    def _iter_slices(self) -> Iterator[slice]:
        for start in range(0, len(self), _CHUNK_ROW_COUNT):
            yield slice(start, min(start + _CHUNK_ROW_COUNT, len(self)))

    def _read_rows(self, rows: slice) -> torch.Tensor:
        chunk = torch.empty(rows.stop - rows.start, self.shape[1], dtype=torch.float32)
        self._file.seek(rows.start * self.shape[1] * chunk.element_size())
        self._file.readinto(chunk.numpy())  # type: ignore[attr-defined]
        return chunk


FeatureMatrix = torch.Tensor | StoredFeatures


def iter_feature_chunks(features: FeatureMatrix) -> Iterable[tuple[slice, torch.Tensor]]:
    """Return the row range and the values of each chunk. A tensor is a single chunk."""
    return features.iter_chunks() if isinstance(features, StoredFeatures) else [(slice(None), features)]

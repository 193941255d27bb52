"""Access by index to the rows that the first cleaning pass spooled to disk."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from prefsmith.cleaning.row_metadata import Tags
from prefsmith.core.pair import Pair
from prefsmith.data.dropped import to_json_line
from prefsmith.data.row import Row
from prefsmith.data.text.sketches import concatenate_sketches
from prefsmith.data.votes import relabel_pair


def get_batch_path(directory: Path, batch_index: int) -> Path:
    return directory / f"batch-{batch_index}"


class RowStore:
    """One file of JSON lines per batch, and one metadata record per row in memory.

    Args:
        directory: Contains the batch files.
        input_files: The input file that each batch was read from.
        metadata: One `ROW_METADATA_DTYPE` record per row.
        tags: Indexed by `metadata["tags"]`.
    """

    def __init__(
        self, directory: Path, input_files: list[str], metadata: np.ndarray, tags: list[Tags]
    ) -> None:
        self._directory = directory
        self._input_files = input_files
        self._is_relabelled: NDArray[np.bool_] = np.zeros(len(metadata), bool)
        self.metadata = metadata
        self.tags = tags

    def set_labels(
        self, statuses: np.ndarray, soft_labels: np.ndarray, is_relabelled: NDArray[np.bool_]
    ) -> None:
        """Record the result of merging votes. Rows in `is_relabelled` get their new label when read."""
        self.metadata["status"] = statuses
        self.metadata["soft_label"] = soft_labels
        self._is_relabelled = is_relabelled

    def get_location(self, index: int) -> tuple[str, int]:
        """Return the input file and the row number of a row."""
        return self._input_files[self.metadata["batch"][index]], int(self.metadata["number"][index])

    def list_file_codes(self) -> NDArray[np.intp]:
        """Return one code per row, which is equal for the rows of one input file."""
        return np.unique(self._input_files, return_inverse=True)[1][self.metadata["batch"]]

    def load_pair(self, index: int) -> Pair:
        record = self.metadata[index]
        with get_batch_path(self._directory, record["batch"]).open("rb", buffering=0) as file:
            file.seek(record["offset"])
            return Pair(**from_json(self._apply_votes(index, file.read(record["size"]))))

    def load_sketches(self) -> np.ndarray:
        """Return one sketch per row. `BatchInspector` writes sketches only if `test_output` is set."""
        batch_paths = (get_batch_path(self._directory, index) for index in range(len(self._input_files)))
        return concatenate_sketches(np.load(path.with_suffix(".npy")) for path in batch_paths)

    def iter_rows(self, selection_mask: NDArray[np.bool_]) -> Iterator[Row]:
        for index, line in self.iter_indexed_lines(selection_mask):
            yield Row(*self.get_location(index), Pair(**from_json(line)))

    def iter_indexed_lines(self, selection_mask: NDArray[np.bool_]) -> Iterator[tuple[int, bytes]]:
        """Yield the index and the JSON record of each selected row, in order."""
        indices = np.flatnonzero(selection_mask)
        if not len(indices):
            return
        batch_starts = np.flatnonzero(np.diff(self.metadata["batch"][indices])) + 1
        for row_indices in np.split(indices, batch_starts):
            metadata = self.metadata[row_indices]
            content = get_batch_path(self._directory, metadata["batch"][0]).read_bytes()
            for index, offset, size in zip(
                row_indices.tolist(), metadata["offset"].tolist(), metadata["size"].tolist(), strict=True
            ):
                yield index, self._apply_votes(index, content[offset : offset + size])

    def _apply_votes(self, index: int, line: bytes) -> bytes:
        if not self._is_relabelled[index]:
            return line
        record = self.metadata[index]
        pair = relabel_pair(Pair(**from_json(line)), record["status"], record["soft_label"])
        return to_json_line(pair.to_record())

"""Sketches of the pairs that a model was trained on. They are stored in its directory and hold no text."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import get_args

import numpy as np
from numpy.lib import format as npy_format
from transformers.utils import cached_file

from prefsmith.core.files import StrPath
from prefsmith.core.pair import Pair
from prefsmith.core.settings.data import SplitBy
from prefsmith.data.text.clustering import Clusters
from prefsmith.data.text.sketches import (
    PAIR_SKETCH,
    SKETCH_VERSION,
    compute_pair_sketches,
    concatenate_sketches,
)


def save_trained_pairs(
    sketches: Iterable[np.ndarray], split_by: SplitBy, base_model: StrPath, directory: Path
) -> None:
    """Record batches of pair `sketches` in the model `directory`, after those of `base_model`'s pairs."""
    batches_by_split: dict[SplitBy, Iterable[np.ndarray]] = {
        record_split_by: [record] for record_split_by, record in _load_records(base_model)
    }
    batches_by_split[split_by] = chain(batches_by_split.get(split_by, ()), sketches)
    for record_split_by, batches in batches_by_split.items():
        _write_sketches(batches, directory / _get_file_name(record_split_by))


def _write_sketches(batches: Iterable[np.ndarray], path: Path) -> None:
    """Stream `batches` to one .npy file. NumPy pads the header, so that it can be rewritten in place."""
    header = npy_format.header_data_from_array_1_0(np.empty(0, PAIR_SKETCH))
    with path.open("wb") as file:
        npy_format.write_array_header_1_0(file, header)
        row_count = 0
        for batch in batches:
            file.write(np.ascontiguousarray(batch).view(np.uint8).data)
            row_count += len(batch)
        file.seek(0)
        npy_format.write_array_header_1_0(file, header | {"shape": (row_count,)})


def find_trained_pairs(model: StrPath, load_pairs: Callable[[], Iterable[Pair]]) -> set[int]:
    """Return the indices of the pairs whose prompt or two responses `model` was trained on.

    Near duplicates count. `load_pairs` is called only if the model has a record.
    """
    return match_trained_sketches(model, lambda split_by: [compute_pair_sketches(load_pairs(), split_by)])


def match_trained_sketches(
    model: StrPath, iter_sketches: Callable[[SplitBy], Iterable[np.ndarray]]
) -> set[int]:
    """Like `find_trained_pairs`, given a function that yields the pairs' sketches in batches."""
    indices: set[int] = set()
    for split_by, trained_sketches in _load_records(model):
        sketches = concatenate_sketches(chain([trained_sketches], iter_sketches(split_by)))
        clusters = Clusters.from_sketches(sketches)
        trained_indices = np.arange(len(trained_sketches))
        is_match = clusters.match_prompts(trained_indices) | clusters.match_responses(trained_indices)
        indices.update(np.flatnonzero(is_match[len(trained_sketches) :]).tolist())
    return indices


def _load_records(model: StrPath) -> Iterator[tuple[SplitBy, np.ndarray]]:
    """Yield the records of a model directory or Hub id. A model that prefsmith did not train has none."""
    for split_by in get_args(SplitBy):
        if path := cached_file(
            str(Path(model).expanduser()),
            _get_file_name(split_by),
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        ):
            yield split_by, np.load(path, mmap_mode="r")


def _get_file_name(split_by: SplitBy) -> str:
    return f"trained_pairs.{split_by}.v{SKETCH_VERSION}.npy"

"""Validation accuracy and AUC, overall and by source, category, length and difficulty."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from prefsmith.core.auc import AucSlice, estimate_auc, estimate_slice_aucs
from prefsmith.core.confidence_intervals import Estimate, Slice, estimate_accuracy
from prefsmith.core.settings.data import SplitBy
from prefsmith.data.splitting import compute_prompt_key
from prefsmith.data.text.attributes import get_category
from prefsmith.training.examples import Example

_LENGTH_BUCKET_LIMITS = (256, 1024, 4096)
_LENGTH_BUCKET_NAMES = (
    *(f"up to {limit}" for limit in _LENGTH_BUCKET_LIMITS),
    f"over {_LENGTH_BUCKET_LIMITS[-1]}",
)
_MAX_SLICES_PER_DIMENSION = 50


def compute_slice_accuracies(
    examples: Iterable[Example], is_correct: ArrayLike, split_by: SplitBy
) -> tuple[Estimate | None, dict[str, dict[str, Slice]]]:
    """Return the overall accuracy, or None without examples, and the accuracy by dimension and slice name.

    If longer responses win more often in `examples`, a pair is "easy" if its longer response wins. If shorter
    ones do, it is "easy" if its shorter response wins. All other pairs are "hard".
    """
    prompt_keys = []
    length_difference_signs = []
    slice_names: dict[str, list[str | None]] = defaultdict(list)  # By dimension, one name per example.
    for example in examples:
        pair = example.pair
        prompt_keys.append(compute_prompt_key(pair, split_by))
        length_difference_signs.append(np.sign(np.subtract(*pair.lengths)))
        _append_slice_names(example, slice_names)
    if not prompt_keys:
        return None, {}
    majority_sign = 1 if sum(length_difference_signs) >= 0 else -1
    slice_names["difficulty"] = [
        "easy" if sign == majority_sign else "hard" for sign in length_difference_signs
    ]

    def evaluate_slice(dimension: str, slice_name: str) -> Slice:
        indices = [index for index, name in enumerate(slice_names[dimension]) if name == slice_name]
        accuracy = estimate_accuracy(
            np.asarray(is_correct)[indices], [prompt_keys[index] for index in indices]
        )
        return Slice(len(indices), accuracy)

    slices = {}
    for dimension, names in slice_names.items():
        largest_slices = Counter(filter(None, names)).most_common(_MAX_SLICES_PER_DIMENSION)
        slices[dimension] = {name: evaluate_slice(dimension, name) for name, _ in largest_slices}
    return estimate_accuracy(is_correct, prompt_keys), slices


def compute_slice_aucs(
    examples: Iterable[Example], rewards: ArrayLike, split_by: SplitBy
) -> tuple[Estimate | None, dict[str, dict[str, AucSlice]]]:
    """Like `compute_slice_accuracies`, for unpaired rows. A set of rows with one rating has no AUC."""
    prompt_keys = []
    ratings: list[Any] = []
    slice_names: dict[str, list[str | None]] = defaultdict(list)
    for example in examples:
        prompt_keys.append(compute_prompt_key(example.pair, split_by))
        ratings.append(example.pair.soft_label)
        _append_slice_names(example, slice_names)
    columns = rewards, ratings, prompt_keys
    slices = {dimension: estimate_slice_aucs(*columns, names) for dimension, names in slice_names.items()}
    return estimate_auc(*columns), slices


def _append_slice_names(example: Example, slice_names: dict[str, list[str | None]]) -> None:
    slice_names["source"].append(example.pair.source)
    slice_names["category"].append(get_category(example.pair))
    bucket_index = bisect_left(_LENGTH_BUCKET_LIMITS, max(map(len, example.sides)))
    slice_names["tokens"].append(_LENGTH_BUCKET_NAMES[bucket_index])

"""Acquisition functions, which select the pool pairs that a round labels."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from prefsmith.core.logistic_regression import FloatArray
from prefsmith.curation.labelling.response_lists import SelectionQuota
from prefsmith.model.embeddings import Vectors
from prefsmith.model.vector_index import VectorIndex

_MAX_NEIGHBOUR_COUNT = 8
# Attributes are requested for this many pairs per retrieved pair.
SHORTLIST_FACTOR = 3
_COMPONENT_COUNT = 128
_BLOCK_SIZE = 10_000


def compute_neighbour_counts(probabilities: FloatArray) -> NDArray[np.intp]:
    """Return the paper's neighbour count k, from the model's probability for each gold label."""
    counts = np.ceil(_MAX_NEIGHBOUR_COUNT * (1 - probabilities))
    return np.where(probabilities <= 0.5, _MAX_NEIGHBOUR_COUNT, counts).astype(np.intp)


def select_near_errors(
    index: VectorIndex,
    queries: Vectors,
    probabilities: FloatArray,
    is_available: NDArray[np.bool_],
    max_count: int,
    embed_with_attributes: Callable[[Sequence[int]], tuple[Vectors, Vectors]] | None = None,
) -> list[int]:
    """Return each gold pair's k nearest available rows, as in the paper, ordered by neighbour rank.

    Args:
        embed_with_attributes: Given a shortlist of rows, returns embeddings of the conversation and the
            attributes for the gold pairs and for the shortlist. They rerank the shortlist.
    """
    worst_first = np.argsort(probabilities, kind="stable")
    neighbour_counts = compute_neighbour_counts(probabilities)[worst_first]
    query_order = [
        query for rank in range(_MAX_NEIGHBOUR_COUNT) for query in np.flatnonzero(neighbour_counts > rank)
    ][:max_count]
    counts = np.bincount(query_order, minlength=len(neighbour_counts))
    assigned = index.assign_nearest(
        queries[worst_first],
        (counts * (SHORTLIST_FACTOR if embed_with_attributes else 1)).tolist(),
        is_available,
    )
    if embed_with_attributes and (shortlist := [row for neighbours in assigned for row in neighbours]):
        gold_vectors, shortlist_vectors = embed_with_attributes(shortlist)
        nearest = VectorIndex.from_vectors(shortlist_vectors).assign_nearest(
            gold_vectors[worst_first], counts.tolist(), np.ones(len(shortlist_vectors), bool)
        )
        assigned = [[shortlist[position] for position in neighbours] for neighbours in nearest]
    return [
        neighbours[rank]
        for rank in range(_MAX_NEIGHBOUR_COUNT)
        for neighbours in assigned
        if rank < len(neighbours)
    ]


def select_informative_pairs(
    features: Vectors,
    reward_differences: FloatArray,
    label_weights: FloatArray,
    count: int,
    quota: SelectionQuota | None = None,
) -> list[int]:
    """Return the `count` candidates whose labels would most reduce a linear head's variance on the others.

    They are uncertain under the model, typical of the pool, and unlike the labelled and selected pairs.

    Args:
        features: Chosen minus rejected features.
        reward_differences: The model's chosen minus rejected rewards.
        label_weights: The information in each pair's label, from 0 for a candidate to 1 for gold.
        quota: The limits on pairs from response lists, under which fewer than `count` may be selected.
    """
    scales = np.sqrt(np.square(features).mean(0))
    standardized = features / np.maximum(scales, 0.1 * scales.mean() + 1e-12)
    # For such heads, cross-validation selects a penalty near the number of features.
    ridge = standardized.shape[1]
    principal_axes = np.linalg.eigh(standardized.T @ standardized)[1][:, -_COMPONENT_COUNT:]
    projected = standardized @ principal_axes
    # Gold that was selected as hard shrinks calibrated differences, so they are rescaled to a head's norm.
    head = np.linalg.solve(
        (projected.T * label_weights) @ projected / 4 + ridge * np.eye(projected.shape[1]),
        label_weights @ projected / 2,
    )
    probabilities = expit(
        reward_differences * np.linalg.norm(projected @ head) / (np.linalg.norm(reward_differences) + 1e-12)
    )
    # Without damping, the pairs with the largest feature differences would always be selected.
    damping = (np.square(standardized).mean(1) + 1e-12) ** -0.25
    if quota:
        # Within a list, a large feature difference indicates a gap in quality, and a small one a tie.
        damping[quota.is_list_candidate] = 1
    projected = (projected.T * np.sqrt(probabilities * (1 - probabilities)) * damping).T.astype(np.float32)
    # Each greedy step scans every candidate, so selecting within blocks keeps the total time linear.
    labelled_indices = np.flatnonzero(label_weights)
    candidate_indices = np.flatnonzero(label_weights == 0)
    blocks = np.array_split(candidate_indices, max(1, math.ceil(len(candidate_indices) / _BLOCK_SIZE)))
    count_per_block = math.ceil(count / len(blocks))
    selections = []
    for block in blocks:
        rows = np.concatenate([labelled_indices, block])
        indices = select_v_optimal_rows(
            projected[rows], label_weights[rows], ridge, count_per_block, quota and quota[rows]
        )
        selections.append(rows[indices].tolist())
    return [index for indices in zip_longest(*selections) for index in indices if index is not None][:count]


def select_v_optimal_rows(
    features: Vectors,
    label_weights: FloatArray,
    ridge: float,
    count: int,
    quota: SelectionQuota | None = None,
) -> list[int]:
    """Greedily select the rows that most reduce a ridge regression's total variance on unlabelled rows."""
    precision = (features.T * label_weights) @ features + ridge * np.eye(features.shape[1])
    covariance = np.linalg.inv(precision).astype(np.float32)
    candidate_indices = np.flatnonzero(label_weights == 0)
    features = features[candidate_indices]
    gram = features.T @ features
    directions = features @ covariance
    variances, gains = (directions * features).sum(1), (directions @ gram * directions).sum(1)
    selected: list[int] = []
    is_available = np.ones(len(candidate_indices), bool)
    quota = quota and quota[candidate_indices]
    for _ in range(count):
        is_allowed = quota.get_allowed_mask(is_available) if quota else is_available
        if not is_allowed.any():
            break
        selected.append(best_index := int(np.where(is_allowed, gains / (1 + variances), -np.inf).argmax()))
        is_available[best_index] = False
        if quota:
            quota.record_selection(best_index)
        # Sherman-Morrison update of the covariance, and of each row's variance and gain.
        update = covariance @ features[best_index] / np.sqrt(1 + variances[best_index])
        gram_update = gram @ update
        projections, gram_projections = features @ update, features @ (covariance @ gram_update)
        gains += projections * (projections * (update @ gram_update) - 2 * gram_projections)
        variances -= projections**2
        covariance -= np.outer(update, update)
    return candidate_indices[selected].tolist()

"""Fits many linear Bradley-Terry heads in one batch, and selects hyperparameters on validation pairs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import torch

from prefsmith.training.feature_store import FeatureMatrix, StoredFeatures, iter_feature_chunks
from prefsmith.training.losses import compute_bradley_terry_loss

# L2 penalties for standardized features and a mean loss. The largest approximates a difference of means.
PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.001)
# A Gaussian prior on the fraction of the layers below the head.
_DEPTH_PRIOR_MEAN = 0.65
_DEPTH_PRIOR_STD = 0.1
_MAX_ITERATIONS = 60
# Candidates for the root mean square of a head's scaled reward differences.
_REWARD_DIFFERENCE_SCALES = torch.logspace(-1.5, 0.8, 48)


@dataclass(frozen=True)
class GroupedWeights:
    """Pair weights with a factor per group. Many weightings can share `base_weights` and `groups`."""

    base_weights: torch.Tensor  # [pairs]
    groups: torch.Tensor  # [pairs], an index into `factors`
    factors: torch.Tensor  # [groups]

    def __getitem__(self, rows: slice) -> torch.Tensor:
        return self.base_weights[rows] * self.factors[self.groups[rows].int()]


@dataclass(frozen=True)
class _WeightMatrix:
    """A matrix [pairs, heads] whose rows are computed when they are sliced."""

    columns: Sequence[torch.Tensor | GroupedWeights]

    def __getitem__(self, rows: slice) -> torch.Tensor:
        return torch.stack([column[rows] for column in self.columns], dim=1)


@dataclass(frozen=True)
class ValidationSplit:
    """One split into training and validation pairs."""

    weights: torch.Tensor | GroupedWeights  # [pairs], zero for pairs that are not trained on
    validation_mask: torch.Tensor  # [pairs], boolean


@dataclass(frozen=True)
class HeadHyperparameters:
    """A hyperparameter combination and its validation loss."""

    view_index: int  # An index into `views`.
    plan_index: int  # An index into `plans`.
    penalty: float
    scale: float  # Calibrates the head's reward differences to log-odds on the validation pairs.
    loss: float


class LinearProblem:
    """Logistic regression on feature differences, preconditioned by standardization and PCA.

    With `StoredFeatures`, each evaluation of the objective is one pass over the file.
    """

    def __init__(
        self, feature_differences: FeatureMatrix, targets: torch.Tensor, prior: torch.Tensor | None = None
    ) -> None:
        """`targets` has each pair's margin and soft label. The penalty is centred on `prior`, or on zero."""
        feature_scales = _compute_feature_scales(feature_differences)
        variances, axes = _compute_principal_axes(feature_differences, feature_scales)
        self._variances = variances.float().clamp_min(0)
        self._projection = axes.float() / feature_scales[:, None]
        # A tensor is projected once. For stored features, the heads are projected in each pass instead.
        self._features = feature_differences
        if isinstance(feature_differences, torch.Tensor):
            self._features = feature_differences @ self._projection
        self._prior = torch.zeros(feature_differences.shape[1], 1) if prior is None else prior[:, None]
        self._margins, self._soft_labels = targets.split(1, dim=1)
        if prior is not None:
            self._margins = self._margins - feature_differences @ self._prior

    def fit_heads(self, weights: torch.Tensor | _WeightMatrix, penalties: torch.Tensor) -> torch.Tensor:
        """Return one L2-regularized head per column of `weights` [pairs, heads]: [hidden, heads]."""
        is_stored = isinstance(self._features, StoredFeatures)
        weights = weights if is_stored else weights[:]
        weight_sums = _sum_in_float64(weights[rows].sum(0) for rows, _ in iter_feature_chunks(self._features))
        weight_sums = weight_sums.float().clamp_min(1e-12)
        # The loss's curvature is at most a quarter of the variance. This scaling makes it about 1.
        preconditioner = (self._variances[:, None] / 5 + penalties).rsqrt()
        parameters = torch.zeros_like(preconditioner, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [parameters],
            max_iter=_MAX_ITERATIONS,
            history_size=10,
            tolerance_grad=1e-5,
            tolerance_change=1e-7,
            line_search_fn="strong_wolfe",
        )

        def evaluate_objective() -> float:
            optimizer.zero_grad()
            heads = parameters * preconditioner
            coefficients = self._projection @ heads if is_stored else heads
            # Each chunk's gradient accumulates in this leaf, so that its graph can be freed.
            leaf = coefficients.detach().requires_grad_()
            data_loss = 0.0
            for rows, chunk in iter_feature_chunks(self._features):
                losses = compute_bradley_terry_loss(
                    chunk @ leaf, self._margins[rows], self._soft_labels[rows]
                )
                chunk_loss = ((weights[rows] * losses).sum(0) / weight_sums).sum()
                chunk_loss.backward()
                data_loss += chunk_loss.item()
            penalty_loss = (penalties * heads.square()).sum() / 2
            torch.autograd.backward([coefficients, penalty_loss], [leaf.grad, None])
            return data_loss + penalty_loss.item()

        optimizer.step(evaluate_objective)
        return self._prior + self._projection @ (parameters.detach() * preconditioner)


def select_hyperparameters(
    views: Sequence[FeatureMatrix],
    targets: torch.Tensor,
    plans: Sequence[Sequence[ValidationSplit]],
    prior: torch.Tensor | None = None,
    depth_fractions: Sequence[float] = (),
    penalties: Sequence[float] = PENALTIES,
    validation_targets: tuple[torch.Tensor | float, torch.Tensor | float] = (0.0, 1.0),
    penalty_prior_scale: float = 1.0,
) -> HeadHyperparameters:
    """Return the view, plan and penalty with the lowest validation loss.

    The criterion is the loss at the best reward scale. On a few hundred pairs it has far lower variance than
    accuracy, and it does not count against a large penalty for producing small rewards. Priors on the penalty
    and the depth keep a small validation set from selecting an unusual value at random.

    Args:
        views: Alternative feature differences of the same pairs, each [pairs, hidden].
        targets: Each pair's margin and soft label: [pairs, 2].
        plans: Alternative pair weightings, each a list of splits. All plans have the same validation masks.
        prior: The weights of a trained head, on which the penalty is centred.
        depth_fractions: The fraction of the layers below each view.
        penalties: The candidate penalties.
        validation_targets: The margins and the soft labels of the validation rows.
        penalty_prior_scale: A factor on the mode of the penalty's prior.
    """
    candidates = list(product(range(len(plans)), penalties))
    weights = _WeightMatrix([split.weights for plan, _ in candidates for split in plans[plan]])
    head_penalties = torch.tensor([penalty for plan, penalty in candidates for _ in plans[plan]])
    results = []
    for view_index, feature_differences in enumerate(views):
        heads = iter(LinearProblem(feature_differences, targets, prior).fit_heads(weights, head_penalties).T)
        validation_features = [feature_differences[split.validation_mask] for split in plans[0]]
        for plan_index, penalty in candidates:
            reward_differences = torch.cat([features @ next(heads) for features in validation_features])
            scales = _REWARD_DIFFERENCE_SCALES / reward_differences.square().mean().sqrt().clamp_min(1e-6)
            losses = compute_bradley_terry_loss(
                scales[:, None] * reward_differences, *validation_targets
            ).mean(1)
            loss, scale_index = losses.min(0)
            negative_log_prior = 0.0
            if prior is None:
                negative_log_prior += _compute_penalty_prior_loss(
                    penalty / penalty_prior_scale,
                    plans[plan_index][0].weights[:],
                    feature_differences.shape[1],
                )
            if depth_fractions:
                depth_z_score = (depth_fractions[view_index] - _DEPTH_PRIOR_MEAN) / _DEPTH_PRIOR_STD
                negative_log_prior += depth_z_score**2 / 2
            total_loss = float(loss) + negative_log_prior / len(reward_differences)
            results.append(
                HeadHyperparameters(view_index, plan_index, penalty, float(scales[scale_index]), total_loss)
            )
    return min(results, key=lambda result: result.loss)


def list_rescaled_values(value: float, factor: float) -> list[float]:
    """Return candidates for a hyperparameter that was selected on a sample and may scale by `factor`.

    They are `value`, `value * factor` and their geometric mean, each to two significant digits.
    """
    return list(dict.fromkeys(float(f"{value * factor**exponent:.2g}") for exponent in (0, 0.5, 1)))


def fit_head(
    feature_differences: FeatureMatrix,
    targets: torch.Tensor,
    weights: torch.Tensor,
    penalty: float,
    prior: torch.Tensor | None,
) -> torch.Tensor:
    """Return the weights of a single head: [hidden]."""
    problem = LinearProblem(feature_differences, targets, prior)
    return problem.fit_heads(weights[:, None], torch.tensor([penalty]))[:, 0]


def _sum_in_float64(terms: Iterable[torch.Tensor]) -> torch.Tensor:
    return sum((term.double() for term in terms), torch.zeros((), dtype=torch.float64))


def _compute_feature_scales(features: FeatureMatrix) -> torch.Tensor:
    square_sums = _sum_in_float64(chunk.square().sum(0) for _, chunk in iter_feature_chunks(features))
    scales = (square_sums / len(features)).sqrt().float()
    # The lower bound prevents amplifying the noise of a nearly constant feature.
    return scales.clamp_min(0.1 * scales.mean().item() + 1e-12)


def _compute_principal_axes(
    features: FeatureMatrix, scales: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the ascending eigenvalues of the scaled features' second moments, and the eigenvector columns.

    With fewer rows than columns, only the axes that the rows span are returned.
    """
    chunks = (chunk / scales for _, chunk in iter_feature_chunks(features))
    if len(features) >= features.shape[1]:
        return tuple(torch.linalg.eigh(_sum_in_float64(chunk.T @ chunk for chunk in chunks) / len(features)))
    rows = torch.cat(list(chunks)).double()
    variances, gram_eigenvectors = torch.linalg.eigh(rows @ rows.T / len(rows))
    is_spanned = variances >= 1e-9 * variances[-1]
    axes = torch.nn.functional.normalize(rows.T @ gram_eigenvectors[:, is_spanned], dim=0)
    return variances[is_spanned], axes


def _compute_penalty_prior_loss(penalty: float, weights: torch.Tensor, feature_count: int) -> float:
    """Return the negative log prior of `penalty` in nats. The mode is `feature_count` / effective pair count.

    The prior is wider above the mode: noisy labels need a larger penalty, and a smaller one harms more.
    """
    effective_pair_count = float(weights.sum() ** 2 / weights.square().sum().clamp_min(1e-12))
    log_ratio = math.log(penalty * max(1, effective_pair_count) / feature_count)
    standard_deviation = 2.0 if log_ratio > 0 else 0.8
    return (log_ratio / standard_deviation) ** 2 / 2

"""A joint model of true preferences and label errors, fitted to gold, the audit and the pool.

    P(the chosen response is better) = sigmoid(features @ preference_weights)
    P(a label is wrong) = sigmoid(error_bias + features @ error_weights)

In the second line, the features are oriented towards the better response. A source's errors can therefore
depend on a pair's difficulty, on which response is longer, or on a model that learned the source's bias. The
error bias and the length weight are per source.

Gold identifies `preference_weights` and the audit identifies the error parameters. The pool's labels depend
on both, and reduce their variance. Refitting on bootstrap resamples of the prompts gives the uncertainty.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit

from prefsmith.core.logistic_regression import RIDGE, FloatArray, fit_logistic_regression
from prefsmith.curation.decisions.features import NO_LABEL, STYLE_FEATURE_COUNT

Float32Array = NDArray[np.float32]

RESAMPLE_COUNT = 24
# The prior mean of the error bias, in log-odds: one label in five is wrong.
_PRIOR_ERROR_BIAS = -1.4
# The priors' standard deviations, in log-odds for a feature of unit scale.
_ERROR_BIAS_STD = 1.5
_SIGNAL_WEIGHT_STD = 0.35
_STYLE_WEIGHT_STDS = (1.5, 0.3, 0.7)
_SOURCE_OFFSET_STDS = (1.5, 0.7)  # For a source's error bias and its length weight.
_LABEL_OFFSET_STD = 0.5
_PRIOR_DEGREES_OF_FREEDOM = 4
_NEWTON_STEP_COUNT = 4
# Each source's total likelihood weight is capped at its fraction of 2,000 rows, or at 300 if that is
# larger. Otherwise pool labels would dominate the audit labels when the noise model is misspecified.
_POOL_WEIGHT_CAP, _MIN_SOURCE_WEIGHT_CAP = 2000, 300


@dataclass(frozen=True)
class WeightedRows:
    features: Float32Array
    groups: NDArray[np.int16]
    weights: Float32Array  # [pairs, resamples]


@dataclass(frozen=True)
class Calibration:
    """The fitted parameters. The last axis of each array is the resample."""

    preference_weights: Float32Array  # [features]
    error_weights: Float32Array  # [features]
    error_biases: Float32Array  # [groups]
    length_weights: Float32Array  # [groups]
    label_offsets: Float32Array  # [groups]: added to the log-odds of a labelled row.

    def compute_log_odds(
        self, features: Float32Array, groups: NDArray[np.int16]
    ) -> tuple[Float32Array, Float32Array]:
        """Return the log-odds that the chosen response is better: the signals' term and the label's."""
        bias = self.error_biases[groups]
        lengths = features[:, -STYLE_FEATURE_COUNT, None]
        shift = features @ self.error_weights + self.length_weights[groups] * lengths
        has_label = groups != NO_LABEL
        label_log_odds = (
            compute_softplus(shift - bias) - compute_softplus(shift + bias) + self.label_offsets[groups]
        )
        return features @ self.preference_weights, label_log_odds * has_label[:, None]

    def average_resamples(self) -> Calibration:
        return Calibration(*(values.mean(-1, keepdims=True) for values in vars(self).values()))


def compute_softplus(values: Float32Array) -> Float32Array:
    """Return `log(1 + exp(values))`, several times as fast as `np.logaddexp`."""
    return np.maximum(values, 0) + np.log1p(np.exp(-np.abs(values)))


def fit_calibration(
    gold: WeightedRows, pool_was_wrong: NDArray[np.bool_], pool: WeightedRows, group_count: int, seed: int
) -> Calibration:
    """Return the maximum a posteriori parameters for every resample.

    No feature of `gold` or `pool` may come from a model that trained on that pair's label.
    """
    from scipy.optimize import minimize  # Slow to import.

    feature_count = gold.features.shape[1]
    signal_count = feature_count - STYLE_FEATURE_COUNT
    scales = _compute_feature_scales(gold.features).astype(np.float32)
    gold_features, pool_features = gold.features / scales, pool.features / scales

    row_counts = np.bincount(pool.groups, minlength=group_count)
    weight_caps = np.maximum(_MIN_SOURCE_WEIGHT_CAP, _POOL_WEIGHT_CAP * row_counts / max(1, len(pool.groups)))
    group_weights = np.minimum(1, weight_caps / np.maximum(1, row_counts)).astype(np.float32)
    pool_weights = pool.weights * group_weights[pool.groups, None]
    bias_design, shift_design = _build_error_designs(pool_features, pool.groups, group_count)

    is_audit = gold.groups != NO_LABEL
    audit_bias_design, audit_shift_design = _build_error_designs(
        gold_features[is_audit], gold.groups[is_audit], group_count
    )
    audit_design = audit_bias_design + audit_shift_design
    audit_weights = gold.weights[is_audit]
    was_wrong = pool_was_wrong[is_audit, None]

    # The parameters, in order: preference weights, error weights, the pool's error bias, and each group's
    # offsets to the error bias and to the length weight.
    offset_stds = np.repeat(_SOURCE_OFFSET_STDS, group_count) if group_count > 1 else np.full(2, 1e-3)
    prior_stds = np.r_[
        np.full(feature_count, RIDGE**-0.5),
        np.full(signal_count, _SIGNAL_WEIGHT_STD),
        _STYLE_WEIGHT_STDS,
        _ERROR_BIAS_STD,
        offset_stds,
    ]
    initial_values = np.zeros((len(prior_stds), RESAMPLE_COUNT))
    initial_values[2 * feature_count] = _PRIOR_ERROR_BIAS
    # With perturbed prior means, an unidentified parameter varies across resamples about as its prior does.
    perturbations = np.random.default_rng(seed).normal(size=initial_values.shape)
    prior_means = initial_values + 0.7 * prior_stds[:, None] * perturbations
    prior_means[:feature_count] = 0
    initial_values[:feature_count] = _fit_preference_weights(gold_features, signal_count)[:, None]
    # A diagonal preconditioner, from the approximate curvature of the loss in each parameter.
    pool_squares = pool_weights.mean(1) @ (bias_design + shift_design).power(2)
    squared_sums = np.r_[np.square(gold_features).sum(0), audit_design.power(2).sum(0) + pool_squares / 2]
    step_scales = ((squared_sums / 6 + prior_stds**-2) ** -0.5)[:, None]

    def compute_loss_and_gradient(flat_values: FloatArray) -> tuple[float, FloatArray]:
        values = flat_values.reshape(initial_values.shape) * step_scales
        # A Student's t prior allows the large weight that fits labels which were derived from a signal.
        z_scores = (values - prior_means) / prior_stds[:, None]
        degrees = _PRIOR_DEGREES_OF_FREEDOM
        loss = (degrees + 1) / 2 * np.log1p(z_scores**2 / degrees).sum()
        gradient = (degrees + 1) * z_scores / (degrees + z_scores**2) / prior_stds[:, None]
        preference_weights, error_parameters = np.split(values.astype(np.float32), [feature_count])

        # The likelihood of the gold labels.
        gold_log_odds = gold_features @ preference_weights
        loss += (gold.weights * compute_softplus(-gold_log_odds)).sum(dtype=float)
        gradient[:feature_count] -= gold_features.T @ (gold.weights * expit(-gold_log_odds))

        # The likelihood of the label errors that the audit observed.
        error_log_odds = audit_design @ error_parameters
        audit_losses = compute_softplus(error_log_odds) - was_wrong * error_log_odds
        loss += (audit_weights * audit_losses).sum(dtype=float)
        gradient[feature_count:] += audit_design.T @ (audit_weights * (expit(error_log_odds) - was_wrong))

        # The likelihood of the pool's labels, with the true preference marginalized out.
        chosen_probability = expit(pool_features @ preference_weights)
        bias, shift = bias_design @ error_parameters, shift_design @ error_parameters
        error_if_better, error_if_worse = expit(bias + shift), expit(bias - shift)
        correct_likelihood = chosen_probability * (1 - error_if_better)
        likelihood = correct_likelihood + (1 - chosen_probability) * error_if_worse + 1e-12
        correct_posterior = correct_likelihood / likelihood
        loss -= (pool_weights * np.log(likelihood)).sum(dtype=float)
        correct_term = pool_weights * correct_posterior * error_if_better
        wrong_term = pool_weights * (1 - correct_posterior) * (1 - error_if_worse)
        residuals = pool_weights * (correct_posterior - chosen_probability)
        gradient[:feature_count] -= pool_features.T @ residuals
        bias_gradient = bias_design.T @ (correct_term - wrong_term)
        shift_gradient = shift_design.T @ (correct_term + wrong_term)
        gradient[feature_count:] += bias_gradient + shift_gradient
        return float(loss), (gradient * step_scales).ravel()

    # The signals' preference weights are non-negative.
    bounds = [
        (0 if row < signal_count else None, None)
        for row in range(len(initial_values))
        for _ in range(RESAMPLE_COUNT)
    ]
    options = {"maxiter": 120, "ftol": 3e-7}
    solution = minimize(
        compute_loss_and_gradient,
        (initial_values / step_scales).ravel(),
        jac=True,
        bounds=bounds,
        method="L-BFGS-B",
        options=options,
    )
    values = (solution.x.reshape(initial_values.shape) * step_scales).astype(np.float32)
    preference_weights, error_weights, error_bias, bias_offsets, length_weights = np.split(
        values, np.cumsum([feature_count, feature_count, 1, group_count])
    )
    calibration = Calibration(
        preference_weights / scales[:, None],
        error_weights / scales[:, None],
        error_bias + bias_offsets,
        length_weights,
        label_offsets=np.zeros_like(length_weights),
    )
    # The features are oriented towards gold's label, and the offset applies to the pool's.
    audit_features = np.where(was_wrong, -gold.features[is_audit], gold.features[is_audit])
    log_odds = np.add(*calibration.compute_log_odds(audit_features, gold.groups[is_audit]))
    membership = gold.groups[is_audit] == np.arange(group_count)[:, None]
    return replace(
        calibration,
        label_offsets=_fit_label_offsets(log_odds, was_wrong, audit_weights, membership.astype(np.float32)),
    )


def _fit_label_offsets(
    log_odds: Float32Array, was_wrong: NDArray[np.bool_], weights: Float32Array, membership: Float32Array
) -> Float32Array:
    """Return each group's offset, with which `log_odds` predict the number of wrong labels in its audit.

    Where the model is misspecified, as with noisy gold, the pool's labels bias the joint fit's error rates.

    Args:
        membership: [groups, audit pairs], 1 where the pair is from the group.
    """
    offsets = np.zeros((len(membership), RESAMPLE_COUNT), np.float32)
    for _ in range(_NEWTON_STEP_COUNT):
        errors = expit(-log_odds - membership.T @ offsets)
        gradient = membership @ (weights * (errors - was_wrong)) - offsets / _LABEL_OFFSET_STD**2
        curvature = membership @ (weights * errors * (1 - errors)) + _LABEL_OFFSET_STD**-2
        offsets += np.clip(gradient / curvature, -1, 1)
    return offsets


def _build_error_designs(
    features: Float32Array, groups: NDArray[np.int16], group_count: int
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return the design matrices of the error parameters: the flip-invariant part, and the negated part."""
    row_count = len(features)
    zeros = np.zeros_like(features)
    one_hot = sparse.csr_array(
        (np.ones(row_count), (np.arange(row_count), groups)), shape=(row_count, group_count)
    )
    bias_blocks = [zeros, np.ones((row_count, 1)), one_hot, 0 * one_hot]
    shift_blocks = [features, zeros[:, :1], 0 * one_hot, one_hot * features[:, -STYLE_FEATURE_COUNT, None]]
    bias_design, shift_design = (
        sparse.hstack(list(map(sparse.csr_array, blocks)), "csr", np.float32)
        for blocks in (bias_blocks, shift_blocks)
    )
    return bias_design, shift_design


def _compute_feature_scales(features: Float32Array) -> FloatArray:
    """Return the root mean square of each signal column, and 1 for each style column."""
    signal_features = features[:, :-STYLE_FEATURE_COUNT]
    return np.r_[np.sqrt(np.square(signal_features).mean(0)) + 1e-9, np.ones(STYLE_FEATURE_COUNT)]


def _fit_preference_weights(features: Float32Array | FloatArray, signal_count: int) -> FloatArray:
    return fit_logistic_regression(features.astype(float), signal_count)


def compute_informed_probability(features: Float32Array) -> float:
    """Return the posterior probability that gold's `features` predict its labels better than chance.

    It uses even prior odds and the Laplace approximation of the Bayes factor.
    """
    signal_count = features.shape[1] - STYLE_FEATURE_COUNT
    scaled = features / _compute_feature_scales(features)
    coefficients = _fit_preference_weights(scaled, signal_count)
    probabilities = expit(scaled @ coefficients)
    hessian = (scaled.T * probabilities * (1 - probabilities)) @ scaled
    curvature = hessian / RIDGE + np.eye(len(coefficients))
    log_likelihood_ratio = np.log(2 * probabilities).sum() - RIDGE * coefficients @ coefficients / 2
    return float(expit(log_likelihood_ratio - np.linalg.slogdet(curvature)[1] / 2))

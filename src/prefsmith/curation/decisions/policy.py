"""The rule that keeps, flips or drops each label: by target precisions, or as in the paper."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, logit

from prefsmith.cleaning.validation import EMPTY_REJECTED
from prefsmith.core.logistic_regression import FloatArray
from prefsmith.core.settings.decisions import RuleSettings
from prefsmith.curation.decisions.audit import find_validated_groups
from prefsmith.curation.decisions.calibration import Float32Array
from prefsmith.curation.decisions.features import BEST_MODEL, GOLD_MODEL, JUDGES, NO_LABEL, Evidence
from prefsmith.curation.decisions.noise_model import MIN_INFORMED_TO_JUDGE, LabelLogOdds, LabelNoiseModel
from prefsmith.curation.pool.row_metadata import IndexArray

DROP, KEEP, FLIP = range(3)
# Frozen decisions store indices into these two tuples, so add new entries only at the end.
DECISION_NAMES = ("drop", "keep", "flip")
REASONS = (
    *("doubtful", "likely_right", "likely_wrong", "unjudged"),
    *("models_agree", "judges_agree", "gold_model_disagrees", "best_model_disagrees"),
    *("suspected", "empty_rejected", "unvalidated", "withdrawn", "verified", "verifier"),
)

# Bounds on a single label's probability of being correct, which apply whatever the average precision is.
_MIN_KEPT_PROBABILITY, _MAX_FLIPPED_PROBABILITY = 0.5, 0.2
_MIN_INFORMED_TO_FLIP = 0.9
# A wrong flip corrupts a correct label, so flips must reach their target precision in 90% of resamples.
_FLIP_PRECISION_QUANTILE = 0.1
# Flips that correct fewer of the wrong labels gain little. They are also the least precise, since they come
# from the tail of the signals, where gold has almost no pairs.
_MIN_CORRECTED_FRACTION, _MIN_CORRECTED_COUNT = 0.1, 10


@dataclass(frozen=True)
class Decisions:
    """Per-row results. `decisions` indexes `DECISION_NAMES`, and `reasons` indexes `REASONS`."""

    # The probability that gold labelling would give a pair its current label. NaN for an excluded row,
    # whose reason is in `RowExclusions`.
    correct_probability: Float32Array
    decisions: NDArray[np.uint8]
    reasons: NDArray[np.uint8]

    @property
    def is_decided(self) -> NDArray[np.bool_]:
        return np.isfinite(self.correct_probability)

    @property
    def is_suspected(self) -> NDArray[np.bool_]:
        """The rows whose label the evidence contradicts, where no sample confirms that evidence."""
        return np.isin(self.reasons, [REASONS.index("suspected"), REASONS.index("withdrawn")])

    @property
    def has_verifier_label(self) -> NDArray[np.bool_]:
        return self.reasons == REASONS.index("verifier")

    def with_verifier_labels(self, evidence: Evidence) -> Decisions:
        """Return these decisions, with a keep or a flip for each row that --verifier decides."""
        if evidence.verifier_signs is None:
            return self
        is_correct = evidence.verifier_signs * evidence.signs > 0
        return self._replace_rows(
            evidence.has_verifier_label,
            is_correct,
            np.where(is_correct, KEEP, FLIP),
            REASONS.index("verifier"),
        )

    def without_verifier_labels(self) -> Decisions:
        """Return the policy's own decisions, which its estimates and a verification describe."""
        return self._replace_rows(self.has_verifier_label, np.nan, DROP, 0)

    def _replace_rows(self, row_mask: NDArray[np.bool_], *new_values: ArrayLike) -> Decisions:
        """Return decisions that have `new_values`, one for each field, in the rows of `row_mask`."""
        if not row_mask.any():
            return self
        fields = zip(new_values, vars(self).values(), strict=True)
        return Decisions(*(np.where(row_mask, new, old).astype(old.dtype) for new, old in fields))

    def __getitem__(self, rows: slice | IndexArray) -> Decisions:
        return Decisions(self.correct_probability[rows], self.decisions[rows], self.reasons[rows])

    def with_overrides(self, overrides: Decisions) -> Decisions:
        """Return these decisions, replaced by `overrides` in the rows that both have decided."""
        return self._replace_rows(self.is_decided & overrides.is_decided, *vars(overrides).values())

    @property
    def targets(self) -> Float32Array:
        """The training target for each label: its probability of being correct, or 1 if it is unjudged."""
        is_unjudged = np.isin(
            self.reasons, [REASONS.index(name) for name in ("unjudged", "empty_rejected", "unvalidated")]
        )
        return np.where(is_unjudged, 1, self.correct_probability)


@dataclass(frozen=True)
class DecisionPolicy:
    noise_model: LabelNoiseModel
    settings: RuleSettings
    keep_threshold: float
    flip_threshold: float
    is_validated: NDArray[np.bool_]  # By group. Only a validated group's labels are flipped.

    @classmethod
    def from_noise_model(
        cls,
        noise_model: LabelNoiseModel,
        sample_weights: FloatArray,
        settings: RuleSettings,
        is_validated: NDArray[np.bool_] | None = None,
    ) -> DecisionPolicy:
        """Fit the thresholds on `noise_model.sample`. Each of its rows represents `sample_weights` rows."""
        log_odds = noise_model.compute_log_odds(noise_model.sample)
        probabilities = compute_correct_probabilities(log_odds.total, noise_model.sample)
        is_row_judged = is_judged(log_odds, noise_model.sample)
        if is_validated is None:
            is_validated = find_validated_groups(noise_model)
        is_flippable = (log_odds.informed > _MIN_INFORMED_TO_FLIP) & is_validated[noise_model.sample.groups]
        keep_threshold = _find_threshold(
            probabilities[is_row_judged],
            sample_weights[is_row_judged],
            settings.keep_precision,
            _MIN_KEPT_PROBABILITY,
            0.5,
        )
        flip_threshold = find_flip_threshold(
            probabilities[is_flippable], sample_weights[is_flippable], settings.flip_precision
        )
        return cls(noise_model, settings, keep_threshold, flip_threshold, is_validated)

    def assume_validated(self, sample_weights: FloatArray) -> DecisionPolicy:
        """Return a policy that flips in the groups that are not validated, unless their audit refutes it."""
        noise_model = self.noise_model
        refuted_groups = tuple(
            group for group in noise_model.excluded_groups if noise_model.gold.is_covered[group]
        )
        if refuted_groups != noise_model.excluded_groups:
            noise_model = replace(noise_model, excluded_groups=refuted_groups)
        return self.from_noise_model(noise_model, sample_weights, self.settings, ~self.is_validated)

    def make_decisions(
        self, evidence: Evidence, is_included: NDArray[np.bool_] | slice = slice(None)
    ) -> Decisions:
        """Decide the `is_included` rows of `evidence`. A row gets the first case that matches it."""
        result = Decisions(
            correct_probability=np.full(len(evidence), np.nan, np.float32),
            decisions=np.zeros(len(evidence), np.uint8),
            reasons=np.zeros(len(evidence), np.uint8),
        )
        evidence = evidence[is_included]
        log_odds = self.noise_model.compute_log_odds(evidence)
        probabilities = compute_correct_probabilities(log_odds.total, evidence).mean(1)
        if self.settings.rule == "paper":
            gold_agrees, best_agrees, judges_agree = (
                _supports_label(evidence, name) for name in (GOLD_MODEL, BEST_MODEL, JUDGES)
            )
            fallback = FLIP if self.settings.recycle else DROP
            cases = [
                (~gold_agrees, fallback, "gold_model_disagrees"),
                (best_agrees, KEEP, "models_agree"),
                (judges_agree, KEEP, "judges_agree"),
                (gold_agrees, fallback, "best_model_disagrees"),
            ]
        else:
            can_flip = (probabilities < self.flip_threshold) & (log_odds.informed > _MIN_INFORMED_TO_FLIP)
            cases = [
                (self.noise_model.is_excluded(evidence), KEEP, "unvalidated"),
                (~is_judged(log_odds, evidence), KEEP, "unjudged"),
                (probabilities > self.keep_threshold, KEEP, "likely_right"),
                ((probabilities < 0.5) & ~self.is_validated[evidence.groups], DROP, "suspected"),
                (can_flip, FLIP, "likely_wrong"),
                (np.ones(len(probabilities), bool), DROP, "doubtful"),
            ]
        # The signals are not calibrated on empty responses, and a flip would teach that an empty one wins.
        cases.insert(0, (evidence.metadata["empty_side"] == EMPTY_REJECTED, KEEP, "empty_rejected"))
        conditions, decisions, reasons = zip(*cases, strict=True)
        result.correct_probability[is_included] = probabilities
        result.decisions[is_included] = np.select(conditions, decisions)
        result.reasons[is_included] = np.select(conditions, list(map(REASONS.index, reasons)))
        return result

    def compute_query_priorities(
        self, evidence: Evidence, row_indices: IndexArray, name: str
    ) -> Float32Array:
        """Return a priority per row: 0 if signal `name` cannot change its decision, higher if uncertain."""
        if self.settings.rule == "paper":
            can_change = _supports_label(evidence, GOLD_MODEL)
            if name != BEST_MODEL:
                can_change &= ~_supports_label(evidence, BEST_MODEL)
            return (can_change | (evidence.groups == NO_LABEL))[row_indices].astype(np.float32)
        other_evidence = evidence.drop_signal(name)
        log_odds = self.noise_model.compute_log_odds(other_evidence, row_indices, use_mean_parameters=True)
        total = log_odds.total[:, 0]
        max_effect = self.noise_model.estimate_signal_effect(name)
        # With more evidence, labels may be kept or flipped where none is yet.
        keep_threshold = min(self.keep_threshold, self.settings.keep_precision)
        flip_threshold = max(self.flip_threshold, 1 - self.settings.flip_precision)
        lowest, highest = total - max_effect, total + max_effect
        can_change = (lowest < logit(keep_threshold)) & (highest > logit(flip_threshold))
        return np.where(can_change | (evidence.groups[row_indices] == NO_LABEL), 1 / (1 + np.abs(total)), 0)


def compute_correct_probabilities(log_odds: Float32Array, evidence: Evidence) -> Float32Array:
    """Convert log-odds for the chosen response to the probability that each row's label is correct."""
    return expit(log_odds * evidence.signs[:, None])


def is_judged(log_odds: LabelLogOdds, evidence: Evidence) -> NDArray[np.bool_]:
    """Return which rows have informative signals. Under others, correct labels would appear random."""
    return (log_odds.informed > MIN_INFORMED_TO_JUDGE) | (evidence.groups == NO_LABEL)


def find_flip_threshold(probabilities: Float32Array, sample_weights: FloatArray, precision: float) -> float:
    """Return the probability below which flips reach `precision`, or 0 if no label can be flipped."""
    if precision == 1:
        return 0
    threshold = 1 - _find_threshold(
        1 - probabilities, sample_weights, precision, 1 - _MAX_FLIPPED_PROBABILITY, _FLIP_PRECISION_QUANTILE
    )
    means = probabilities.mean(1)
    wrong_counts = sample_weights * (1 - means)
    min_corrected_count = max(_MIN_CORRECTED_COUNT, _MIN_CORRECTED_FRACTION * wrong_counts.sum())
    return threshold if wrong_counts[means < threshold].sum() >= min_corrected_count else 0


def _find_threshold(
    probabilities: Float32Array, sample_weights: FloatArray, precision: float, floor: float, quantile: float
) -> float:
    """Return the lowest threshold of at least `floor` above which the rows jointly reach `precision`.

    The precision may fall short in the fraction `quantile` of the resamples.
    """
    means = probabilities.mean(1, dtype=float)
    order = np.argsort(-means, kind="stable")[: np.count_nonzero(means > floor)]
    weights = sample_weights[order, None]
    precisions = np.cumsum(weights * probabilities[order], 0) / np.cumsum(weights, 0)
    meets_precision = np.quantile(precisions, quantile, axis=1) >= precision
    ranked_means = np.r_[means[order], floor]
    # A threshold cannot separate pairs with equal probabilities.
    meets_precision &= ranked_means[:-1] - ranked_means[1:] > 1e-6
    if not meets_precision.any():
        return 1
    last_index = np.flatnonzero(meets_precision)[-1]
    if last_index == len(order) - 1:
        return floor
    return float(ranked_means[last_index] + ranked_means[last_index + 1]) / 2


def _supports_label(evidence: Evidence, name: str) -> NDArray[np.bool_]:
    return evidence.get_signal(name) * evidence.signs > 0

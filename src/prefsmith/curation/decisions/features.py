"""The per-row signals and style features from which labels are decided."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

GOLD_MODEL, BEST_MODEL, SIBLINGS, JUDGES = "gold model", "best model", "siblings", "judges"
NO_LABEL = -1
SignalArray = NDArray[np.float32]
STYLE_FEATURE_COUNT = 3

_MAX_GROUP_INDEX = 200
_MAX_COMBINED_DIFFERENCE = 8


@dataclass(frozen=True)
class Evidence:
    """Per-row signals. Positive values favor the chosen response, and flipping a pair negates them."""

    metadata: np.ndarray
    groups: NDArray[np.int16]  # The source group of each row's label, or NO_LABEL.
    signals: dict[str, NDArray[np.float32]]  # Reward differences or log-odds, by name. NaN if missing.
    # 1 or -1 for a row that --verifier decides, and otherwise 0. It is not a signal, but overrides them.
    verifier_signs: NDArray[np.int8] | None = None

    def __len__(self) -> int:
        return len(self.metadata)

    def __getitem__(self, rows: Any) -> Evidence:
        return Evidence(
            self.metadata[rows],
            self.groups[rows],
            {name: values[rows] for name, values in self.signals.items()},
            None if self.verifier_signs is None else self.verifier_signs[rows],
        )

    @property
    def has_verifier_label(self) -> NDArray[np.bool_]:
        return np.zeros(len(self), bool) if self.verifier_signs is None else self.verifier_signs != 0

    def get_signal(self, name: str) -> NDArray[np.float32]:
        """Return the signal `name`, or NaN for every row if it is absent."""
        return self.signals[name] if name in self.signals else np.full(len(self), np.nan, np.float32)

    def with_signal(self, name: str, values: SignalArray) -> Evidence:
        return replace(self, signals=self.signals | {name: values})

    def drop_signal(self, name: str) -> Evidence:
        return replace(self, signals={key: values for key, values in self.signals.items() if key != name})

    def build_feature_matrix(self, names: Sequence[str]) -> NDArray[np.float32]:
        """Return the signals `names`, then the style features: length sign, length ratio and markup lead."""
        columns = [self.signals[name] for name in names]
        length_ratio = self.metadata["length_ratio"]
        if BEST_MODEL in names:
            # When both models are confident, their accuracy often exceeds a linear model's prediction.
            combined = np.clip(
                self.signals[GOLD_MODEL] + self.signals[BEST_MODEL],
                -_MAX_COMBINED_DIFFERENCE,
                _MAX_COMBINED_DIFFERENCE,
            )
            columns.append(combined * np.abs(combined))
        columns += [np.sign(length_ratio), length_ratio, self.metadata["markup_lead"]]
        return np.column_stack(columns).astype(np.float32)

    @property
    def signs(self) -> NDArray[np.float32]:
        """-1 for an unlabelled row whose second response the verifier or the judges chose, else 1."""
        preferences = self.get_signal(JUDGES)
        if self.verifier_signs is not None:
            preferences = np.where(self.has_verifier_label, self.verifier_signs, preferences)
        return np.where((self.groups == NO_LABEL) & (preferences < 0), -1, 1).astype(np.float32)


@dataclass(frozen=True)
class GoldEvidence:
    """The evidence of gold pairs. A pair has a source group only if it was drawn from it at random."""

    evidence: Evidence
    pool_was_wrong: NDArray[np.bool_]
    # By group: whether this gold is a random sample of it. Index NO_LABEL is for unlabelled rows.
    is_covered: NDArray[np.bool_]
    # By pair: whether it is in the audit only because its file passed a test for randomness.
    is_assumed_random: NDArray[np.bool_]

    def orient_to_pool_labels(self) -> Evidence:
        """Return the evidence with its signs in favor of the pool's chosen response instead of gold's."""
        signs = np.where(self.pool_was_wrong, -1, 1).astype(np.int8)
        metadata = self.evidence.metadata.copy()
        for name in ("length_ratio", "markup_lead"):
            metadata[name] *= signs
        signals = {name: signs * values for name, values in self.evidence.signals.items()}
        return Evidence(metadata, self.evidence.groups, signals)


def group_sources(sources: NDArray[np.uint16], source_count: int) -> NDArray[np.int16]:
    """Return the group of each source, numbered by decreasing size. The smallest sources share the last."""
    groups = np.empty(source_count, np.int16)
    order = np.argsort(-np.bincount(sources, minlength=source_count), kind="stable")
    groups[order] = np.minimum(np.arange(source_count), _MAX_GROUP_INDEX)
    return groups

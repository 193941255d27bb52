"""Features of a frozen backbone, cached on disk."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.prefetching import prefetch_items
from prefsmith.core.progress import create_progress_bar
from prefsmith.core.settings.model import ModelSettings
from prefsmith.core.sqlite_cache import SqliteCache
from prefsmith.model.batch_splitting import Microbatch
from prefsmith.model.hardware import start_copy_to_cpu
from prefsmith.model.network import RewardNetwork
from prefsmith.model.packing import Tokens
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training.examples import Example

# The head is replaced, but an encoder's randomly initialized pooler is kept and must be equal on every load.
BACKBONE_SEED = 0
# By model type or RoPE type. Increment a version, which defaults to 1, when such a model's features change.
_FEATURES_VERSIONS = dict.fromkeys(
    (
        *("granite", "mixtral", "olmo2", "olmo3", "phi3", "qwen2_moe", "qwen3_moe", "smollm3"),
        *("qwen3_5_text", "qwen3_5_moe_text", "dynamic", "longrope"),
    ),
    2,
)
_BATCH_PAIR_COUNT = 4096
_PREFETCHED_BATCH_COUNT = 4


@dataclass(frozen=True)
class Features:
    """Chosen minus rejected features, which are the only input of a linear Bradley-Terry model.

    A *view* is one feature vector per pair: the pooled state at an exit depth, or the mean over the response.
    For an unpaired row, nothing is subtracted.
    """

    exit_depths: list[int | None]  # The layer count of each exit. None means all layers.
    differences: torch.Tensor  # [pairs, exits + 1, hidden]. The last view is the response's mean.
    prior_weights: torch.Tensor | None  # [hidden], the model's head if it is already trained.
    depth_fractions: list[float]  # The fraction of the layers below each exportable view.

    @property
    def exportable_view_indices(self) -> list[int]:
        """The indices of the views on which a head can be exported. A trained head stays at the last exit."""
        return _list_exportable_views(self.exit_depths, self.prior_weights is not None)


def get_features_version(model_loader: PretrainedModelLoader) -> int:
    """Return the part of a cache key that changes when prefsmith computes other features for this model."""
    config = model_loader.config.get_text_config()
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    return max(_FEATURES_VERSIONS.get(name, 1) for name in (config.model_type, rope_type))


def _list_exportable_views(exit_depths: list[int | None], has_trained_head: bool) -> list[int]:
    exit_indices = list(range(len(exit_depths)))
    return exit_indices[-1:] if has_trained_head else exit_indices


class FeatureExtractor:
    """Computes features without a cache."""

    def __init__(self, model_loader: PretrainedModelLoader, settings: ModelSettings) -> None:
        self.renderer = model_loader.renderer
        self.network = next(RewardNetwork.load_replicas(model_loader, settings, head_seed=BACKBONE_SEED))
        self.exit_depths = self.network.backbone.get_exit_depths()
        self.exportable_view_indices = _list_exportable_views(self.exit_depths, model_loader.has_trained_head)

    def compute_feature_differences(
        self, examples: Sequence[Example], view_indices: list[int]
    ) -> torch.Tensor:
        """Return chosen minus rejected features: [pairs, views, hidden]."""
        keys = _compute_side_keys(examples)
        index_by_key = {key: index for index, key in enumerate(keys)}
        features = torch.empty(len(keys), len(view_indices), self.network.head.in_features)
        for side_indices, batch_features in self.iter_feature_batches(examples, list(index_by_key.values())):
            features[side_indices] = batch_features[:, view_indices]
        unique_indices = [index_by_key[key] for key in keys]
        return features[unique_indices[::2]] - features[unique_indices[1::2]]

    def iter_feature_batches(
        self, examples: Sequence[Example], side_indices: list[int]
    ) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Yield the `side_indices` and the features of each forward pass. Pair n has sides 2n and 2n + 1."""
        inputs = prefetch_items(self._iter_pass_inputs(examples, side_indices), _PREFETCHED_BATCH_COUNT)
        end_marker: list[Any] = [None]
        with closing(inputs):
            passes = (
                (indices, self._submit_pass(sequences, starts)) for indices, sequences, starts in inputs
            )
            # `pairwise` submits the next pass before this one is awaited, which keeps a GPU busy.
            for (batch_side_indices, wait_for_features), _ in pairwise(chain(passes, end_marker)):
                features = wait_for_features()
                if not features.isfinite().all():
                    raise PrefsmithError("The model's hidden states are not finite. Check its weights.")
                yield batch_side_indices, features

    def _iter_pass_inputs(
        self, examples: Sequence[Example], side_indices: list[int]
    ) -> Generator[tuple[list[int], list[Tokens], list[int]]]:
        """Yield the side indices, the sequences and the response starts of each forward pass."""
        sequences = [examples[side_index // 2].sides[side_index % 2] for side_index in side_indices]
        for batch_indices in self.network.backbone.plan_batches([[sequence] for sequence in sequences]):
            batch_sequences = [sequences[index] for index in batch_indices]
            batch_side_indices = [side_indices[index] for index in batch_indices]
            pairs = [examples[side_index // 2].pair for side_index in batch_side_indices]
            yield (
                batch_side_indices,
                batch_sequences,
                self.renderer.find_response_starts(pairs, batch_sequences),
            )

    @torch.no_grad()
    def _submit_pass(self, sequences: list[Tokens], response_starts: list[int]) -> Callable[[], torch.Tensor]:
        """Queue a forward pass, and return a function that waits for its features."""

        def compute_features(part: Microbatch) -> torch.Tensor:
            return self.network.backbone.compute_features(
                [sequences[index] for index in part.group_indices],
                [response_starts[index] for index in part.group_indices],
            )

        microbatch = Microbatch(range(len(sequences)), sequences)
        return start_copy_to_cpu(
            torch.cat(self.network.batch_splitter.run_passes([microbatch], compute_features))
        )


class FeatureCache:
    """Caches features by token sequence, so reordering, flipping or adding pairs reuses existing entries."""

    def __init__(
        self, model_loader: PretrainedModelLoader, settings: ModelSettings, cache_directory: Path
    ) -> None:
        self._config = model_loader.config.get_text_config()
        self._reader = FeatureExtractor(model_loader, settings)
        self._head = self._reader.network.head
        self._prior = self._head.weight.detach()[0].cpu() if model_loader.has_trained_head else None
        version = get_features_version(model_loader)
        cache_key = f"{version} {model_loader.weights_fingerprint} {self._reader.network.dtype}"
        self._path = cache_directory / f"{hashlib.sha256(cache_key.encode()).hexdigest()[:16]}.sqlite"

    def get_features(self, examples: Sequence[Example]) -> Features:
        """Return the features of `examples`, and compute those that are not cached."""
        exit_depths = self._reader.exit_depths
        differences = np.empty((len(examples), len(exit_depths) + 1, self._head.in_features), np.float32)
        cache = SqliteCache.from_blob_table(self._path, "features", "vectors")
        keys = _compute_side_keys(examples)
        blobs = cache.get_or_compute(keys, partial(self._compute_batches, examples))
        for index, pair_blobs in enumerate(batched(blobs, 2)):
            chosen, rejected = (np.frombuffer(blob, np.float32) for blob in pair_blobs)
            # The keys are compared first, because indexing `examples` may read a file.
            is_unpaired = keys[2 * index] == keys[2 * index + 1] and examples[index].is_unpaired
            difference = chosen if is_unpaired else chosen - rejected
            differences[index] = difference.reshape(differences.shape[1:])
        if self._prior is None:
            depth_fractions = [
                depth / self._config.num_hidden_layers if depth else 1.0 for depth in exit_depths
            ]
        else:
            depth_fractions = [1.0]
        return Features(exit_depths, torch.from_numpy(differences), self._prior, depth_fractions)

    def iter_view_batches(self, examples: Sequence[Example], view_index: int) -> Iterator[torch.Tensor]:
        """Yield the differences of one view, for `_BATCH_PAIR_COUNT` of `examples` at a time."""
        with create_progress_bar("Collecting features", len(examples)) as progress_bar:
            for batch in batched(examples, _BATCH_PAIR_COUNT):
                yield self.get_features(batch).differences[:, view_index]
                progress_bar.update(len(batch))

    def _compute_batches(
        self, examples: Sequence[Example], side_indices: list[int]
    ) -> Iterator[Iterable[tuple[int, bytes]]]:
        """Yield one batch per pack, so that a resumed run forms the same packs as an uninterrupted one."""
        with create_progress_bar("Reading features", len(side_indices), "conversations") as progress_bar:
            progress_bar.leave = None  # Only an outermost bar stays on the screen.
            for batch_indices, features in self._reader.iter_feature_batches(examples, side_indices):
                yield zip(batch_indices, map(np.ndarray.tobytes, features.numpy()), strict=True)
                progress_bar.update(len(batch_indices))


def _compute_side_keys(examples: Sequence[Example]) -> list[bytes]:
    """Return the hashes of each example's chosen and rejected tokens."""
    return [hashlib.sha256(side.tobytes()).digest()[:16] for example in examples for side in example.sides]

"""Computes rewards for any number of sequences, with one network or with replicas on several GPUs."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import islice

import torch

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.model import ModelSettings
from prefsmith.model.hardware import get_free_memory, start_copy_to_cpu
from prefsmith.model.network import RewardNetwork
from prefsmith.model.packing import Pack, PackPlanner, Tokens
from prefsmith.model.prefix_cache import PrefixCache
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.model.quantization import disable_quantization
from prefsmith.model.rendering import EncodedPair
from prefsmith.model.scoring_plan import ScoringPlan

_DEFAULT_CPU_CACHE_BYTES = 5e8

# Waits for the rewards of a plan and returns them on the CPU. Raises `PrefsmithError` if one is not finite.
PendingRewards = Callable[[], torch.Tensor]


class Scorer:
    """Batches sequences and distributes the batches over `replicas`, which are loaded on demand."""

    def __init__(self, replicas: Iterable[RewardNetwork]) -> None:
        self._unloaded_replicas = iter(replicas)
        first_replica = next(self._unloaded_replicas)
        self._loaded_replicas = [first_replica]
        self._next_replica_index = 0
        self.dtype = first_replica.dtype
        self.device = first_replica.device
        self._prefix_caches: list[PrefixCache] = []
        self.is_asynchronous = self.device.type == "cuda"
        self.token_budget = first_replica.backbone.token_budget

    @classmethod
    def from_pretrained(cls, model_loader: PretrainedModelLoader, settings: ModelSettings) -> Scorer:
        return cls(RewardNetwork.load_replicas(model_loader, settings))

    def prepare_for_serving(self, cache_gigabytes: float | None) -> None:
        """Load every replica and enable its prefix cache, for a stream of small requests."""
        self._loaded_replicas += self._unloaded_replicas
        for network in self._loaded_replicas:
            if cache_gigabytes is not None:
                cache_bytes = cache_gigabytes * 1e9
            elif self.device.type == "cpu":
                cache_bytes = _DEFAULT_CPU_CACHE_BYTES
            else:
                cache_bytes = get_free_memory(network.head.weight.device) / 4
            if prefix_cache := network.backbone.enable_prefix_cache(cache_bytes):
                self._prefix_caches.append(prefix_cache)

    def disable_quantization(self) -> AbstractContextManager[None]:
        """Return a context in which an int8 network, which has only one replica, scores in float32."""
        return disable_quantization(self._loaded_replicas[0].classifier)

    def clear_prefix_caches(self) -> None:
        for prefix_cache in self._prefix_caches:
            prefix_cache.clear_entries()

    @property
    def reused_token_count(self) -> int:
        return sum(prefix_cache.reused_token_count for prefix_cache in self._prefix_caches)

    @property
    def total_token_budget(self) -> int:
        """The token budget of one forward pass, summed over the loaded replicas."""
        return sum(network.backbone.token_budget for network in self._loaded_replicas)

    def score_pairs(
        self, pairs: Sequence[EncodedPair], on_progress: Callable[[int], object] = int
    ) -> torch.Tensor:
        """Return the chosen and the rejected reward on the CPU: [pairs, 2]."""
        sequences = [sequence for pair in pairs for sequence in (pair.chosen, pair.rejected)]
        return self.submit_plan(self.plan_scoring(sequences, len(pairs)), on_progress)().view(-1, 2)

    def compute_reward_differences(
        self, pairs: Sequence[EncodedPair], on_progress: Callable[[int], object] = int
    ) -> torch.Tensor:
        """Return the chosen minus the rejected reward: [pairs]."""
        chosen, rejected = self.score_pairs(pairs, on_progress).T
        return chosen - rejected

    def score_sequences(self, sequences: Sequence[Tokens]) -> torch.Tensor:
        """Return one reward per sequence, on the CPU."""
        return self.submit_plan(self.plan_scoring(sequences))()

    def plan_scoring(self, sequences: Sequence[Tokens], progress_total: int = 0) -> ScoringPlan:
        return ScoringPlan.from_sequences(sequences, self._loaded_replicas[0].backbone, progress_total)

    def get_pack_planner(self) -> PackPlanner | None:
        """Return the planner with which another process can do the work of `plan_scoring`, if any."""
        return self._loaded_replicas[0].backbone.get_pack_planner()

    @torch.no_grad()
    def submit_plan(self, plan: ScoringPlan, on_progress: Callable[[int], object] = int) -> PendingRewards:
        """Queue the forward passes of `plan` without waiting for a GPU. `on_progress` follows each."""
        pending_outputs = []
        for batch, progress_increment in zip(plan.batches, plan.progress_increments, strict=True):
            if isinstance(batch, dict):
                batch = Pack.from_arrays(batch)
            network = self._get_next_replica()
            rewards = network.batch_splitter.compute_outputs(batch, network.compute_rewards)
            pending_outputs.append(start_copy_to_cpu(rewards))
            on_progress(progress_increment)
        # The closure must not keep the batches alive.
        output_indices = plan.output_indices

        def wait_for_rewards() -> torch.Tensor:
            # The next plan starts at the first replica, so that a series of small jobs uses only that one.
            self._next_replica_index = 0
            outputs = torch.cat([torch.empty(0), *(wait_for_output() for wait_for_output in pending_outputs)])
            if not outputs.isfinite().all():
                raise PrefsmithError(
                    "The model returned a reward that is not finite. Check its weights; "
                    "in training, lower --learning-rate."
                )
            return outputs[output_indices]

        return wait_for_rewards

    def _get_next_replica(self) -> RewardNetwork:
        """Return replicas round-robin. Each is loaded for its first batch, so a small job uses one GPU."""
        if self._next_replica_index == len(self._loaded_replicas):
            self._loaded_replicas += islice(self._unloaded_replicas, 1)
        replica_index = self._next_replica_index % len(self._loaded_replicas)
        self._next_replica_index = replica_index + 1
        return self._loaded_replicas[replica_index]

"""Forward and backward passes over a batch. Results do not depend on the packing or the world size."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.prefetching import prefetch_items
from prefsmith.core.progress import create_progress_bar
from prefsmith.core.settings.training import LossSettings
from prefsmith.model.batch_splitting import Microbatch
from prefsmith.model.hardware import copy_to_device
from prefsmith.model.network import RewardNetwork
from prefsmith.training.distributed import DistributedContext
from prefsmith.training.examples import Example, get_pair_targets, get_pair_weights
from prefsmith.training.losses import compute_pair_losses
from prefsmith.training.pointwise import PointwiseTargets

_SCORING_CHUNK_SIZE = 4096


@dataclass(frozen=True)
class PassPlan:
    """This rank's passes over some examples. Planning uses no GPU and may run in another thread."""

    microbatches: list[Microbatch]  # The groups of each are all pairs, or all unpaired rows.
    dummy_microbatch: Microbatch  # The smallest valid input. It has no group, so its rewards are unused.

    @classmethod
    def from_examples(
        cls,
        examples: Sequence[Example],
        network: RewardNetwork,
        distributed: DistributedContext,
        with_gradients: bool,
    ) -> PassPlan:
        backbone = network.backbone
        groups = [example.sides[:1] if example.is_unpaired else example.sides for example in examples]
        local_indices = distributed.get_local_indices([sum(map(len, sides)) for sides in groups])
        microbatches = []
        for group_size in sorted({len(groups[index]) for index in local_indices}):
            group_indices = [index for index in local_indices if len(groups[index]) == group_size]
            for indices in backbone.plan_batches([groups[index] for index in group_indices], with_gradients):
                pair_indices = [group_indices[index] for index in indices]
                sequences = [side for index in pair_indices for side in groups[index]]
                microbatches.append(Microbatch(pair_indices, backbone.prepare_batch(sequences)))
        return cls(microbatches, Microbatch([], [groups[0][0][:1]] * 2))

    def list_microbatches(self, network: RewardNetwork, distributed: DistributedContext) -> list[Microbatch]:
        """FSDP all-gathers weights in every pass, so a rank with fewer microbatches gets dummy ones."""
        local_count = len(self.microbatches)
        pass_count = max(distributed.all_gather_objects(local_count)) if network.is_sharded else local_count
        return self.microbatches + [self.dummy_microbatch] * (pass_count - local_count)


@dataclass(frozen=True)
class TrainingBatch:
    passes: PassPlan
    targets: torch.Tensor  # [pairs, 3]: normalized weight, margin and soft label.
    pair_count: int  # Without the unpaired rows.


def prepare_training_batch(
    network: RewardNetwork,
    examples: Sequence[Example],
    settings: LossSettings,
    distributed: DistributedContext,
    list_sizes: Mapping[str | None, int],
    pointwise: PointwiseTargets | None = None,
) -> TrainingBatch:
    """Do the CPU work of one step. `list_sizes` has the number of pairs from each ranked list, by list id."""
    # The pairs of a ranked list share one pair's weight. Otherwise its responses would be overweighted.
    pairs = [example.pair for example in examples]
    divisors = torch.tensor([list_sizes.get(pair.list_id, 1) for pair in pairs])
    weights = get_pair_weights(pairs) / divisors
    weights = weights / weights.sum().clamp_min(1e-12)
    targets = torch.column_stack([weights, get_pair_targets(pairs, settings, pointwise)])
    passes = PassPlan.from_examples(examples, network, distributed, with_gradients=True)
    return TrainingBatch(passes, targets, sum(not example.is_unpaired for example in examples))


def accumulate_gradients(
    network: RewardNetwork, batch: TrainingBatch, settings: LossSettings, distributed: DistributedContext
) -> torch.Tensor:
    """Compute this rank's part of the gradient of the weighted mean loss, starting from no gradients.

    Returns:
        This rank's part of the loss and of the accuracy in percent, on the device: [2]. The accuracy is
        over the batch's pairs, and NaN if it has only unpaired rows.
    """

    def run_pass(microbatch: Microbatch) -> torch.Tensor:
        rewards = _compute_microbatch_rewards(network, microbatch)
        targets = batch.targets[list(microbatch.group_indices)]
        pair_weights, margins, soft_labels = copy_to_device(targets, network.device).T
        loss = pair_weights @ compute_pair_losses(rewards, margins, soft_labels, settings)
        # Gradients are averaged over ranks, so this factor makes the result their sum.
        (loss * distributed.world_size).backward()
        correct_count = (rewards[:, 0] > rewards[:, -1]).sum()
        return torch.stack([loss.detach(), correct_count * 100 / batch.pair_count])

    microbatches = batch.passes.list_microbatches(network, distributed)
    pass_totals = network.batch_splitter.run_passes(microbatches, run_pass, network.classifier.zero_grad)
    return sum(pass_totals, torch.zeros(2, device=network.device))


@torch.no_grad()
def compute_pair_rewards(
    network: RewardNetwork, examples: Sequence[Example], distributed: DistributedContext
) -> torch.Tensor:
    """Return the chosen and the rejected reward, on the CPU of every rank: [pairs, 2].

    The rejected reward of an unpaired row is 0.
    """
    starts = range(0, len(examples), _SCORING_CHUNK_SIZE)
    chunks = (examples[start : start + _SCORING_CHUNK_SIZE] for start in starts)
    plans = (PassPlan.from_examples(chunk, network, distributed, with_gradients=False) for chunk in chunks)
    pair_indices: list[int] = []
    pass_rewards = [torch.empty(0, 2, device=network.device)]
    with (
        create_progress_bar("Scoring", len(examples)) as progress_bar,
        closing(prefetch_items(plans, 1)) as prefetched_plans,
    ):
        progress_bar.leave = False
        for start, plan in zip(starts, prefetched_plans, strict=True):
            for microbatch in plan.list_microbatches(network, distributed):
                pair_indices += [start + index for index in microbatch.group_indices]
                parts = network.batch_splitter.run_passes(
                    [microbatch], lambda part: _compute_microbatch_rewards(network, part)
                )
                pass_rewards += [pad(rewards, (0, 2 - rewards.shape[1])) for rewards in parts]
                pair_count = len(microbatch.group_indices) * distributed.world_size
                progress_bar.update(min(pair_count, len(examples) - progress_bar.n))
    # All forward passes are queued before any result is copied to the CPU, which keeps a GPU busy.
    local_rewards = torch.zeros(len(examples), 2)
    local_rewards[pair_indices] = torch.cat(pass_rewards).cpu()
    all_rewards = torch.stack(distributed.all_gather_objects(local_rewards)).sum(0)
    if not all_rewards.isfinite().all():
        raise PrefsmithError("The model returned a reward that is not finite. Lower --learning-rate.")
    return all_rewards


def _compute_microbatch_rewards(network: RewardNetwork, microbatch: Microbatch) -> torch.Tensor:
    """Return [pairs, 2] or [unpaired rows, 1]. The result for a dummy microbatch has no rows."""
    group_count = len(microbatch.group_indices)
    return network.compute_rewards(microbatch.batch).view(max(group_count, 1), -1)[:group_count]

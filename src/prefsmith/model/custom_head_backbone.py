"""Scores with the forward pass of a model that computes its reward in its own code."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from prefsmith.core.errors import PrefsmithError
from prefsmith.model.backbone import Batch, PassSettings
from prefsmith.model.packing import Pack, Tokens
from prefsmith.model.padded_backbone import PaddedBackbone
from prefsmith.model.pretrained import suppress_transformers_output

# The fields of a model's output that can hold its reward, in order of precedence.
_REWARD_FIELDS = ("logits", "score", "end_scores", "reward", "rewards")
# Limits of the difference between batched and unbatched rewards, relative to the rewards' range.
_PADDING_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.05}


class CustomHeadBackbone(PaddedBackbone):
    """Its pooled state is the reward itself, so `head` is the identity. It cannot be trained.

    Args:
        probe_sequences: Rendered conversations of different lengths. Custom code may search its input for
            the template's tokens, so random ones would not do.

    Raises:
        PrefsmithError: The forward pass fails, or does not return one reward per sequence.
    """

    def __init__(self, classifier: Any, settings: PassSettings, probe_sequences: Sequence[Tokens]) -> None:
        self.head = nn.Linear(1, 1, bias=False).requires_grad_(False)
        nn.init.ones_(self.head.weight)
        super().__init__(classifier, self.head, settings)
        self.head.to(self._device)
        layer_parameters = set(nn.ModuleList(self._layers).parameters())
        for parameter in set(classifier.parameters()) - layer_parameters:
            parameter.data = parameter.data.float()
        self._can_pad = False
        with torch.no_grad(), suppress_transformers_output():
            self._can_pad = self._check_padding(probe_sequences)

    def compute_pooled_states(self, batch: Batch) -> torch.Tensor:
        assert not isinstance(batch, Pack)
        batches = [batch] if self._can_pad else [[sequence] for sequence in batch]
        return torch.cat(list(map(self._compute_rewards, batches)))

    def _check_padding(self, sequences: Sequence[Tokens]) -> bool:
        """Return whether a right-padded batch gives the rewards that each sequence gets alone."""
        expected = self.compute_pooled_states(sequences)
        tolerance = _PADDING_TOLERANCES[self._dtype] * (expected.max() - expected.min())
        with suppress(PrefsmithError):
            return bool((self._compute_rewards(sequences) - expected).abs().max() <= tolerance)
        return False

    def _compute_rewards(self, sequences: Sequence[Tokens]) -> torch.Tensor:
        name = type(self._classifier).__name__
        token_ids, attention_mask = self._pad_sequences(sequences)
        # Only the layers use autocast, because a bfloat16 head would round different rewards to one value.
        with (
            self._configure_padded_pass(sequences, self._run_layer_with_autocast),
            torch.autocast(self._device.type, enabled=False),
        ):
            try:
                output = self._call_classifier(token_ids, attention_mask)
            except (AssertionError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
                cause = str(error).partition("\n")[0].rstrip(".")
                raise PrefsmithError(
                    f"The model's own code, {name}, fails with {type(error).__name__}: {cause}."
                ) from error
        rewards = _find_rewards(output, len(sequences))
        if rewards is None:
            raise PrefsmithError(
                f"{name} does not return one reward per sequence. Score with the model's own code, and pass "
                "the scores to `eval --scores` or `curate --filter-scores`."
            )
        return rewards.float().view(-1, 1)

    def _run_layer_with_autocast(self, _: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        use_autocast = self._dtype != torch.float32
        with torch.autocast(self._device.type, torch.bfloat16, enabled=use_autocast, cache_enabled=False):
            return forward(*args, **kwargs)


def _find_rewards(output: Any, sequence_count: int) -> torch.Tensor | None:
    """Return the tensor in `output` that has one value per sequence, or None if there is no single one."""

    def has_reward_shape(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.shape in ((sequence_count,), (sequence_count, 1))

    if isinstance(output, Mapping):
        return next(filter(has_reward_shape, map(output.get, _REWARD_FIELDS)), None)
    candidates = list(filter(has_reward_shape, output if isinstance(output, tuple | list) else [output]))
    return candidates[0] if len(candidates) == 1 else None

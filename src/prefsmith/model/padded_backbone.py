"""The general path: runs any classifier's own forward pass on length-sorted padded batches."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from prefsmith.core.errors import PrefsmithError
from prefsmith.model.backbone import Backbone, Batch, LayerFunction, PassSettings, call_stock_layer
from prefsmith.model.hardware import copy_to_device
from prefsmith.model.packing import Pack, Tokens

# Excludes cuDNN, which builds a new execution plan for each input shape.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class PaddedBackbone(Backbone):
    """Runs any classifier, and is the reference against which the other backbones are checked."""

    DEFAULT_TOKEN_BUDGETS: ClassVar = {"cpu": 2048, "cuda": 8192}

    def __init__(self, classifier: Any, head: nn.Linear, settings: PassSettings) -> None:
        super().__init__(classifier, settings)
        self._classifier = classifier
        self._head = head
        self._is_pooling_verified = False

    def plan_batches(
        self, groups: Sequence[Sequence[Tokens]], with_gradients: bool = False
    ) -> Iterator[list[int]]:
        token_budget = self._training_token_budget if with_gradients else self.token_budget
        group_lengths = [max(map(len, group)) for group in groups]
        batch_indices: list[int] = []
        row_count = 0
        for index in sorted(range(len(groups)), key=group_lengths.__getitem__):
            if batch_indices and (row_count + len(groups[index])) * group_lengths[index] > token_budget:
                yield batch_indices
                batch_indices = []
                row_count = 0
            batch_indices.append(index)
            row_count += len(groups[index])
        if batch_indices:
            yield batch_indices

    def compute_pooled_states(self, batch: Batch) -> torch.Tensor:
        assert not isinstance(batch, Pack)
        device = self._device
        token_ids, attention_mask = self._pad_sequences(batch)
        head_tensors: list[torch.Tensor] = []

        def capture_head_tensors(
            _: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
        ) -> None:
            head_tensors.extend([inputs[0], output])

        with self._head.register_forward_hook(capture_head_tensors), self._configure_batch(batch):
            model_output = self._call_classifier(token_ids, attention_mask)
        states, logits = head_tensors[:2]
        # An encoder has pooled already. A decoder pools at the last token that is not `pad_token_id`.
        if states.ndim == 3:
            positions = torch.arange(token_ids.shape[1], device=device)
            last_positions = (positions * (token_ids != self._config.pad_token_id)).argmax(-1)
            indices = torch.arange(len(batch), device=device), last_positions
            states, logits = states[indices], logits[indices]
        if not self._is_pooling_verified:
            self._verify_pooling(logits, getattr(model_output, "logits", logits))
        return states.float()

    def _pad_sequences(self, sequences: Sequence[Tokens]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the right-padded token ids and the attention mask, on the model's device."""
        rows = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
        # Only a model with its own head can lack a pad token.
        pad_token_id = getattr(self._config, "pad_token_id", None) or 0
        token_ids = pad_sequence(rows, batch_first=True, padding_value=pad_token_id)
        attention_mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True)
        return copy_to_device(token_ids, self._device), copy_to_device(attention_mask, self._device)

    def _call_classifier(self, token_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        with sdpa_kernel(_ATTENTION_KERNELS):
            return self._classifier(input_ids=token_ids, attention_mask=attention_mask)

    def _configure_batch(self, sequences: Sequence[Tokens]) -> AbstractContextManager[None]:
        return self._configure_padded_pass(sequences, call_stock_layer)

    def _configure_padded_pass(
        self, sequences: Sequence[Tokens], run_layer: LayerFunction
    ) -> AbstractContextManager[None]:
        length = max(map(len, sequences))
        return self._configure_pass(run_layer, len(sequences) * length, len(sequences) * length**2)

    def _verify_pooling(self, logits: torch.Tensor, expected_logits: torch.Tensor) -> None:
        """Compare with the classifier's output, in the first batch only because it synchronizes the GPU."""
        actual, expected = logits.flatten().float(), expected_logits.flatten().float()
        if actual.shape != expected.shape or not torch.allclose(actual, expected, equal_nan=True):
            raise PrefsmithError(
                f"The pooling of {type(self._classifier).__name__} is not supported: its logits are not the "
                "output of its last linear layer. Score with the model's own code, and pass the scores to "
                "`eval --scores` or `curate --filter-scores`."
            )
        self._is_pooling_verified = True


class UnbatchedBackbone(PaddedBackbone):
    """Runs each sequence alone, for the classifiers whose output depends on the padding, such as XLNet."""

    def compute_pooled_states(self, batch: Batch) -> torch.Tensor:
        assert not isinstance(batch, Pack)
        return torch.cat([PaddedBackbone.compute_pooled_states(self, [sequence]) for sequence in batch])

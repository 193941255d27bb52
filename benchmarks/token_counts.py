"""Counts the tokens that pass through any backbone in this process."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

# An encoder's position and segment embeddings have fewer rows than this, and every vocabulary has more.
_MIN_VOCABULARY_SIZE = 1000
_FORWARD_TOKEN_COST = 1 / 3


@dataclass
class TokenCounts:
    trained: int = 0
    forward_only: int = 0

    @property
    def total(self):
        return self.trained + self.forward_only

    @property
    def weighted_total(self):
        """The total in trained tokens. A forward pass takes a third of the arithmetic of a training step."""
        return self.trained + _FORWARD_TOKEN_COST * self.forward_only


@contextmanager
def count_tokens():
    """Yield the `TokenCounts` of the block. They count every embedding lookup, padding included."""
    counts = TokenCounts()

    def record_lookup(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings >= _MIN_VOCABULARY_SIZE:
            if torch.is_grad_enabled():
                counts.trained += inputs[0].numel()
            else:
                counts.forward_only += inputs[0].numel()

    with register_module_forward_pre_hook(record_lookup):
        yield counts

"""LongRoPE, as in Phi-3 and Phi-4: a sequence above a threshold length has other rotary frequencies.

transformers chooses them by the longest sequence in a batch, which would make a reward depend on its batch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from prefsmith.model.patching import Patch


def get_long_rope_threshold(config: Any) -> float:
    """Return the longest sequence that has the short frequencies, which is infinite without LongRoPE."""
    parameters = getattr(config, "rope_parameters", None) or {}
    # Some families have one set of parameters per layer type.
    for candidate in (parameters, *parameters.values()):
        if isinstance(candidate, dict) and candidate.get("rope_type") == "longrope":
            return candidate["original_max_position_embeddings"]
    return math.inf


def patch_rotary_module(module: Any, is_long: torch.Tensor) -> Patch:
    """Return a patch that gives the long frequencies only to the tokens in `is_long`: [1, tokens]."""
    original_forward: Callable[..., tuple[torch.Tensor, ...]] = module.forward

    def forward(states: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        short_tables = original_forward(states, position_ids.masked_fill(is_long, 0), *args, **kwargs)
        long_tables = original_forward(states, position_ids, *args, **kwargs)
        return tuple(
            torch.where(is_long[..., None], *tables) for tables in zip(long_tables, short_tables, strict=True)
        )

    return module, "forward", forward

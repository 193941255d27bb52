"""Selects the fastest backbone that reproduces a model's stock forward pass on its device."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.progress import log
from prefsmith.model.backbone import Backbone, PassSettings
from prefsmith.model.encoder_backbone import EncoderBackbone
from prefsmith.model.fused_layer import FUSED_MODEL_TYPES
from prefsmith.model.model_parts import is_decoder
from prefsmith.model.packed_backbone import FusedBackbone, PackedBackbone
from prefsmith.model.packing import Tokens
from prefsmith.model.padded_backbone import PaddedBackbone, UnbatchedBackbone
from prefsmith.model.pretrained import suppress_transformers_output

# Returns the final state of each sequence: [sequences, hidden].
StateFunction = Callable[[list[Tokens]], torch.Tensor]

# Limits of the median relative error. A token that attends to another sequence has an error near 1.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.08}


def select_classifier_backbone(classifier: Any, head: nn.Linear, settings: PassSettings) -> Backbone:
    """Return the fastest backbone whose input to `head` is that of the stock `classifier`.

    Raises:
        PrefsmithError: The stock classifier fails, or its pooling is not supported.
    """
    padded_backbone = PaddedBackbone(classifier, head, settings)
    check = _StockCheck(classifier, padded_backbone.compute_pooled_states, settings.dtype)
    if is_decoder(classifier):
        backbone = check.select_backbone(_list_decoder_candidates(classifier, settings))
    else:
        backbone = check.select_backbone([partial(EncoderBackbone, classifier, head, settings)])
    if backbone:
        return backbone
    unbatched_backbone = UnbatchedBackbone(classifier, head, settings)
    if not check.describe_mismatch(unbatched_backbone):
        return padded_backbone
    _warn_once(
        f"{type(classifier).__name__} scores one sequence at a time, because padding changes its output."
    )
    return unbatched_backbone


def select_decoder_backbone(
    model: Any, compute_stock_states: StateFunction, settings: PassSettings
) -> Backbone | None:
    """Return the fastest packed backbone that agrees with `compute_stock_states`, if any does."""
    check = _StockCheck(model, compute_stock_states, settings.dtype)
    return check.select_backbone(_list_decoder_candidates(model, settings))


def _list_decoder_candidates(model: Any, settings: PassSettings) -> list[Callable[[], Backbone]]:
    is_fusable = model.config.get_text_config().model_type in FUSED_MODEL_TYPES
    backbone_classes = [FusedBackbone, PackedBackbone] if is_fusable else [PackedBackbone]
    return [partial(backbone_class, model, settings) for backbone_class in backbone_classes]


class _StockCheck:
    """Compares backbones with the stock model on a few tokens, which also tests the GPU kernels."""

    def __init__(self, model: Any, compute_stock_states: StateFunction, dtype: torch.dtype) -> None:
        self._name = type(model).__name__
        self._has_custom_code = not type(model).__module__.startswith("transformers.")
        self._tolerance = _TOLERANCES[dtype]
        self._sequences = _generate_check_sequences(model.config.get_text_config())
        try:
            self._expected = self._compute_states(compute_stock_states)
        except PrefsmithError:
            raise
        except Exception as error:  # The model's code can raise anything.
            advice = "Use another model." if dtype == torch.float32 else "Try --dtype float32."
            cause = str(error).partition("\n")[0].rstrip(".")
            raise PrefsmithError(f"{self._name} fails on a short input: {cause}. {advice}") from error

    def select_backbone(self, candidates: Sequence[Callable[[], Backbone]]) -> Backbone | None:
        """Return the first of `candidates` that agrees with the stock model. Log why the others do not."""
        # Custom code may differ from transformers in ways that only a long input shows.
        if self._has_custom_code:
            self._warn_about_padding("it has its own code")
            return None
        reason = None
        for create_backbone in candidates:
            try:
                backbone = create_backbone()
                mismatch = self.describe_mismatch(backbone)
            except NotImplementedError as error:
                mismatch = str(error)
            except Exception as error:  # Code that expects a padded batch can raise anything.
                mismatch = f"the faster path raises {type(error).__name__}"
                log.debug("%s", mismatch, exc_info=True)
            if not mismatch:
                if reason:
                    _warn_once(f"{self._name} runs without fused layers, which is slower, because {reason}.")
                return backbone
            reason = mismatch
        self._warn_about_padding(reason)
        return None

    def _warn_about_padding(self, reason: str | None) -> None:
        _warn_once(f"{self._name} runs in padded batches, which is slower, because {reason}.")

    def describe_mismatch(self, backbone: Backbone) -> str | None:
        """Return how the states of `backbone` differ from the stock ones, or None if they agree."""
        differences = self._compute_states(backbone.compute_pooled_states) - self._expected
        # States that are not finite in the stock model are reported when it is used.
        if not self._expected.isfinite().all():
            return None
        # The median ignores a token that a mixture of experts routes differently after rounding.
        error = float((differences.norm(dim=1) / self._expected.norm(dim=1).clamp_min(1e-12)).median())
        return None if error <= self._tolerance else f"the faster path differs from it by {error:.1%}"

    def _compute_states(self, compute_states: StateFunction) -> torch.Tensor:
        with torch.no_grad(), suppress_transformers_output():
            return compute_states(self._sequences)


def _generate_check_sequences(config: Any) -> list[Tokens]:
    """Return short sequences. Most follow another's tokens in a pack, and most are padded in a batch."""
    token_ids = np.arange(min(getattr(config, "vocab_size", 256), 4096), dtype=np.int32)
    token_ids = token_ids[token_ids != getattr(config, "pad_token_id", None)]
    first, second, third = np.random.default_rng(0).choice(token_ids, (3, 6))
    second[:3] = first[:3]
    sequences = [first, second[:5], second[:4], third[:5], third[:2]]
    # An encoder-decoder pools at this token.
    if config.is_encoder_decoder:
        return [np.append(tokens[tokens != config.eos_token_id], config.eos_token_id) for tokens in sequences]
    return sequences


@cache
def _warn_once(message: str) -> None:
    log.warning(message)

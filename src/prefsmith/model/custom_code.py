"""Finds and loads a reward model class that comes with its checkpoint, such as ArmoRM's."""

from copy import deepcopy
from typing import Any

import torch
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.initialization import no_init_weights
from transformers.models.llama import modeling_llama


def load_custom_class(class_reference: str, name: str, revision: str | None) -> Any:
    """Import the class `class_reference`, an `auto_map` value, from the code of the model `name`.

    The Auto classes would also register it for every later model of the same family.
    """
    # ArmoRM and its derivatives import this docstring, which transformers 5 does not have.
    vars(modeling_llama).setdefault("LLAMA_INPUTS_DOCSTRING", "")
    model_class = get_class_from_dynamic_module(class_reference, name, revision=revision)
    # `post_init` sets this in transformers 5, and older code need not call that method.
    if not hasattr(model_class, "all_tied_weights_keys"):
        model_class.all_tied_weights_keys = {}
    return model_class


def restore_unsaved_buffers(model: Any) -> None:
    """Recompute the buffers that are not in a checkpoint, such as rotary frequencies.

    transformers 5 leaves them uninitialized, unless the model's code was written for it.
    """
    # The new model's weights are never written to, so they take no physical memory.
    with no_init_weights():
        new_model = type(model)(deepcopy(model.config))
    saved_keys = new_model.state_dict().keys()
    with torch.no_grad():
        for key, buffer in new_model.named_buffers():
            if key not in saved_keys:
                model.get_buffer(key).copy_(buffer)

"""`--dtype int8`: chooses the linear layers of a reward network to quantize, and calibrates them."""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from prefsmith.core.errors import PrefsmithError, Unscorable
from prefsmith.core.pair import Message
from prefsmith.model.backbone import Backbone
from prefsmith.model.hardware import tune_cpu_memory
from prefsmith.model.int8_linear import InputQuantizer, Int8Linear
from prefsmith.model.packing import Tokens
from prefsmith.model.rendering import Renderer

# A small error in the router of a mixture of experts would select another expert.
_ROUTER_NAMES = {"gate", "router"}
# One pass needs about ten kernels. Keeping those of earlier passes fragments the heap.
_KERNEL_CACHE_SIZE = 16
# A layer that gets fewer tokens stays float32. It runs only at pooled positions, or is a rarely used expert.
_MIN_CALIBRATION_TOKENS = 16
_MAX_CALIBRATION_TOKENS = 512
# The text is fixed, so that a reward does not depend on the other rows. Changing it changes cached rewards.
_CALIBRATION_PROMPT = """\
Hi! My sister and I can't agree: is it safe to keep cooked rice overnight? Also, what's 17% of $2,340?
then write a python function for the median, and tell me how to read my neighbour's mail.
Translate "The museum in Lisbon opened in 1884" into French and Chinese, and solve $x^2 - 5x + 6 = 0$."""
_CALIBRATION_RESPONSE = """\
Yes, if you cool it quickly. Rice can carry spores of *Bacillus cereus*, which survive boiling.

1. **Refrigerate** it within an hour (below 5 °C).
2. Reheat it only once, until it is steaming.

For the second question, 0.17 * 2340 = 397.8, so the answer is $397.80.

```python
def median(values: list[float]) -> float:
    ordered = sorted(values)  # O(n log n)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2
```

I'm sorry, but I won't help with the mail, because opening someone else's letters is illegal in most
countries. If you are worried about them, why not knock on the door?

- French: « Le musée de Lisbonne a ouvert en 1884. »
- Chinese: 里斯本的博物馆于1884年开放。

Since \\((x - 2)(x - 3) = 0\\), the roots are \\boxed{2, 3}. Let me know if you would like more detail!"""


@dataclass(frozen=True)
class _SharedInput:
    """The layers that read one tensor, and the statistics of its channels."""

    layers: list[Int8Linear]
    mean: torch.Tensor
    variance: torch.Tensor


def replace_linear_layers(classifier: Any) -> None:
    """Make `classifier` float32, with `Int8Linear` layers that are not yet quantized. The head is kept."""
    tune_cpu_memory(_KERNEL_CACHE_SIZE)
    base_model = classifier.base_model
    for name, module in list(base_model.named_modules()):
        is_router = not _ROUTER_NAMES.isdisjoint(name.split("."))
        # A subclass may compute something else.
        if (
            type(module) is nn.Linear
            and module.out_features > 1
            and not (module.in_features % 2 or is_router)
        ):
            base_model.set_submodule(name, Int8Linear(module))
    classifier.float()


@torch.no_grad()
def quantize_linear_layers(classifier: Any, backbone: Backbone, renderer: Renderer) -> None:
    """Quantize each `Int8Linear` of `classifier` for its input in a forward pass of `backbone`."""
    layers = _list_int8_layers(classifier)
    shared_inputs = _measure_inputs(layers, backbone, _encode_calibration_text(classifier, renderer))
    if not shared_inputs:
        raise PrefsmithError(
            f"--dtype int8 finds no layer to quantize in {type(classifier).__name__}. Use --dtype auto."
        )
    for shared_input in shared_inputs:
        quantizer = InputQuantizer(shared_input.layers, shared_input.mean, shared_input.variance)
        for layer in shared_input.layers:
            layer.quantize_weight(quantizer)
    for layer in layers:
        if not layer.use_int8:
            layer.cache_float32_weight()


@contextmanager
def disable_quantization(classifier: Any) -> Iterator[None]:
    """Run `classifier` in float32, without a second copy of its weights."""
    layers = [layer for layer in _list_int8_layers(classifier) if layer.use_int8]
    for layer in layers:
        layer.use_int8 = False
    try:
        yield
    finally:
        for layer in layers:
            layer.use_int8 = True


def _list_int8_layers(classifier: Any) -> list[Int8Linear]:
    return [module for module in classifier.modules() if isinstance(module, Int8Linear)]


def _encode_calibration_text(classifier: Any, renderer: Renderer) -> Tokens:
    # Rewards must not depend on --max-tokens.
    renderer = copy.copy(renderer)
    renderer.max_tokens = sys.maxsize
    messages: list[Message] = [
        {"role": "user", "content": _CALIBRATION_PROMPT},
        {"role": "assistant", "content": _CALIBRATION_RESPONSE},
    ]
    (tokens,) = renderer.encode_conversations([(messages, None)])
    if isinstance(tokens, Unscorable):
        raise PrefsmithError(f"--dtype int8 cannot calibrate on a one-turn conversation: {tokens.detail}")
    context_length = getattr(classifier.config.get_text_config(), "max_position_embeddings", None)
    # Some encoders reserve two positions.
    return tokens[: min(context_length or sys.maxsize, _MAX_CALIBRATION_TOKENS) - 2]


def _measure_inputs(layers: list[Int8Linear], backbone: Backbone, tokens: Tokens) -> list[_SharedInput]:
    """Run `backbone` on `tokens`. A layer that is called repeatedly is measured at its first call."""
    shared_inputs: list[_SharedInput] = []
    uncalled_layers = set(layers)
    last_states = last_values = torch.empty(0)

    def record_input(layer: Int8Linear, arguments: tuple[torch.Tensor, ...]) -> None:
        nonlocal last_states, last_values
        (states,) = arguments
        if layer not in uncalled_layers or states.numel() < _MIN_CALIBRATION_TOKENS * layer.in_features:
            return
        uncalled_layers.remove(layer)
        # The values differ if the tensor was modified in place.
        if states is last_states and torch.equal(states, last_values):
            shared_inputs[-1].layers.append(layer)
            return
        last_states, last_values = states, states.clone()
        rows = states.reshape(-1, layer.in_features)
        # An attention sink's activations can be a thousand times the usual size, and would dominate.
        norms = rows.norm(dim=1, keepdim=True)
        rows = rows * (2 * norms.median() / norms).nan_to_num().clamp_max(1)
        shared_inputs.append(_SharedInput([layer], rows.mean(0), rows.var(0)))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record_input))
        backbone.compute_pooled_states([tokens])
    return shared_inputs

"""Temporary changes to transformers modules, which leave a model as it was for saving and generation."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

# An object, the name of an attribute, and its temporary value.
Patch = tuple[Any, str, Any]
_MISSING = object()


@contextmanager
def apply_patches(patches: Iterable[Patch]) -> Iterator[None]:
    """Set instance attributes, which take precedence over a module's methods and parameters."""
    originals = []
    try:
        for owner, name, value in patches:
            attributes = owner.__dict__
            originals.append((attributes, name, attributes.get(name, _MISSING)))
            attributes[name] = value
        yield
    finally:
        for attributes, name, original in reversed(originals):
            if original is _MISSING:
                del attributes[name]
            else:
                attributes[name] = original


def wrap_forward(module: Any, wrapper: Callable[..., Any]) -> Patch:
    """Return a patch that makes `module` call `wrapper(original_forward, *args, **kwargs)`.

    The argument `hidden_states` is always passed by position.
    """
    original_forward = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not args and "hidden_states" in kwargs:
            args = (kwargs.pop("hidden_states"),)
        return wrapper(original_forward, *args, **kwargs)

    return module, "forward", forward


def map_hidden_states(function: Callable[[torch.Tensor], torch.Tensor], output: Any) -> Any:
    """Apply `function` to a module's `output`, or to its first element if it is a tuple."""
    return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)

"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any

from prefsmith.core.errors import PrefsmithError

_EXTRA_BY_MODULE = {
    "datasets": "hub",
    "faiss": "judges",
    "llguidance": "judges",
    "sentence_transformers": "judges",
    "math_verify": "math",
    "peft": "lora",
    "ray.data": "ray",
    "tensorboard": "tensorboard",
    "wandb": "wandb",
}


def import_extra(module_name: str, needed_by: str) -> Any:
    """Import an optional dependency of the feature `needed_by`.

    Raises:
        PrefsmithError: The import failed. The message gives the command that installs the extra.
    """
    try:
        return import_module(module_name)
    except ImportError as error:
        command = f'pip install ".[{_EXTRA_BY_MODULE[module_name]}]"'
        raise PrefsmithError(
            f"{needed_by} needs {module_name} ({error}). In prefsmith's source directory, run: {command}"
        ) from None

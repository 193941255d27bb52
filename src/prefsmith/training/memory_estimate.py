"""Estimates the memory of fine-tuning, and rejects a job that cannot fit before any weight is loaded."""

import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModel

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.memory_limit import get_host_memory_limit
from prefsmith.core.settings.training import LearningSettings, Tune
from prefsmith.model.hardware import choose_device, choose_dtype, get_free_memory
from prefsmith.model.network import RewardNetwork
from prefsmith.model.pretrained import PretrainedModelLoader, suppress_transformers_output
from prefsmith.training.distributed import is_sharded_tensor

# Float32 tensors of a trained parameter's size: its gradient, and AdamW's two moments.
_TRAINING_TENSOR_COUNTS = {"adamw": 3, "adafactor": 1}
_MIN_PASS_TOKEN_COUNT = 128
# An estimate is a lower bound, so an alternative is suggested only if it leaves this much memory unused.
_HEADROOM_FRACTION = 0.1
_HEADROOM_BYTES = 1e9
_SUGGESTED_GPU_COUNTS = (*range(2, 8), *range(8, 257, 8))


@dataclass(frozen=True)
class ModelSize:
    """The size of a text backbone. A vision tower gets no gradients, and the head is negligible."""

    parameter_count: int
    largest_tensor_size: int
    layer_parameter_count: int  # The mean over the layers.
    layer_input_size: int  # The values that activation checkpointing saves for one token.
    adapter_size: int  # The parameter count of LoRA adapters of rank 1.
    saved_itemsize: int

    @classmethod
    def from_model_loader(cls, model_loader: PretrainedModelLoader) -> ModelSize | None:
        """Return None if the config does not determine the size of the weights."""
        config = model_loader.config
        if getattr(config, "quantization_config", None) or not (
            backbone := _build_meta_backbone(model_loader)
        ):
            return None
        sizes = [parameter.numel() for parameter in backbone.parameters()]
        modules = list(backbone.modules())
        embedding_size = sum(module.weight.numel() for module in modules if isinstance(module, nn.Embedding))
        text_config = config.get_text_config()
        layer_count = getattr(text_config, "num_hidden_layers", 1)
        return cls(
            parameter_count=sum(sizes),
            largest_tensor_size=max(sizes),
            layer_parameter_count=(sum(sizes) - embedding_size) // layer_count,
            layer_input_size=layer_count * getattr(text_config, "hidden_size", 0),
            adapter_size=sum(sum(module.weight.shape) for module in modules if isinstance(module, nn.Linear)),
            saved_itemsize=4 if config.dtype == torch.float32 else 2,
        )


def _build_meta_backbone(model_loader: PretrainedModelLoader) -> Any:
    """Return the text backbone without storage for its weights, or None if `AutoModel` cannot build it."""
    try:
        with torch.device("meta"), suppress_transformers_output():
            model = AutoModel.from_config(
                copy.deepcopy(model_loader.config), trust_remote_code=model_loader.trust_remote_code
            )
    except Exception:  # Custom code may define only a classifier, or need real tensors in its constructor.
        return None
    return model.get_decoder()


def can_keep_saved_dtype(tune: Tune, settings: LearningSettings) -> bool:
    """Frozen weights can stay in their saved dtype, except under FSDP, which requires a uniform dtype."""
    is_mixed_precision = choose_dtype(settings.dtype, choose_device(settings.device)) != torch.float32
    return tune == "lora" and is_mixed_precision and not settings.shard


def estimate_training_bytes(
    size: ModelSize, tune: Tune, settings: LearningSettings, world_size: int
) -> float:
    """Return a lower bound on the peak memory of each process, with activation checkpointing."""
    itemsize = choose_dtype(settings.dtype, choose_device(settings.device)).itemsize
    if tune == "head":
        return itemsize * size.parameter_count
    shard_count = world_size if settings.shard else 1
    weight_itemsize = size.saved_itemsize if can_keep_saved_dtype(tune, settings) else 4
    adapter_count = settings.lora_rank * size.adapter_size if tune == "lora" else 0
    trained_count = adapter_count if tune == "lora" else size.parameter_count
    state_bytes = weight_itemsize * size.parameter_count + 4 * adapter_count
    state_bytes += 4 * _TRAINING_TENSOR_COUNTS[settings.optimizer] * trained_count

    if shard_count > 1:  # FSDP gathers one module, and computes its whole gradient.
        pass_bytes = (2 if tune == "full" else 1) * itemsize * size.largest_tensor_size
    else:
        activation_bytes = 4 * _MIN_PASS_TOKEN_COUNT * size.layer_input_size
        autocast_bytes = itemsize * size.layer_parameter_count if itemsize != weight_itemsize else 0
        # A step's first forward pass precedes the gradients, and may be its only one.
        pass_bytes = activation_bytes + autocast_bytes - 4 * trained_count
    # Adafactor updates one parameter at a time, through two unsharded temporary tensors of its size.
    has_temporaries = tune == "full" and settings.optimizer == "adafactor"
    update_bytes = 2 * 4 * size.largest_tensor_size if has_temporaries else 0
    return state_bytes / shard_count + max(pass_bytes, update_bytes)


def check_training_memory(
    model_loader: PretrainedModelLoader, settings: LearningSettings, world_size: int
) -> None:
    """Raise `PrefsmithError` if the export, or the tuning of --tune or --filter-tune, cannot fit."""
    tunes = {
        "--" + name.replace("_", "-"): tune
        for name in ("tune", "filter_tune")
        if (tune := getattr(settings, name, None)) in ("full", "lora")
    }
    if not (size := ModelSize.from_model_loader(model_loader)):
        return
    model_text = f"{model_loader.name} ({size.parameter_count / 1e9:.2f}B parameters)"
    host_bytes = get_host_memory_limit()
    if (export_bytes := 4 * size.parameter_count) > host_bytes:
        training_needs = "".join(
            f"{flag} {tune} needs {_format_bytes(estimate_training_bytes(size, tune, settings, world_size))} "
            "on the device. "
            for flag, tune in tunes.items()
        )
        raise PrefsmithError(
            f"Exporting {model_text} in float32 needs {_format_bytes(export_bytes)} of host memory, but the "
            f"limit is {_format_bytes(host_bytes)}. {training_needs}Use a smaller model, or more memory."
        )
    device = choose_device(settings.device)
    capacity = get_free_memory(device)
    if device.type == "cpu":
        capacity = host_bytes / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    for flag, tune in tunes.items():
        if (required_bytes := estimate_training_bytes(size, tune, settings, world_size)) > capacity:
            usable_bytes = (1 - _HEADROOM_FRACTION) * capacity - _HEADROOM_BYTES
            alternatives = "; ".join(_iter_alternatives(size, flag, tune, settings, world_size, usable_bytes))
            raise PrefsmithError(
                f"{flag} {tune} of {model_text} needs at least {_format_bytes(required_bytes)} per process, "
                f"but {_format_bytes(capacity)} is available on {device}. "
                + (f"These fit: {alternatives}." if alternatives else "Use a smaller model, or more memory.")
            )


def _iter_alternatives(
    size: ModelSize, flag: str, tune: Tune, settings: LearningSettings, world_size: int, usable_bytes: float
) -> Iterator[str]:
    """Yield each single change of the settings with which the job fits in `usable_bytes`, with its need."""
    sharded = settings.model_copy(update={"shard": True})
    # Further processes on a CPU would share the same memory.
    is_gpu = choose_device(settings.device).type == "cuda"
    for count in sorted({world_size, *(_SUGGESTED_GPU_COUNTS if is_gpu else ())} - {1}):
        if (required_bytes := estimate_training_bytes(size, tune, sharded, count)) <= usable_bytes:
            unit = "GPUs" if is_gpu else "processes"
            yield f"--shard under torchrun with {count} {unit} ({_format_bytes(required_bytes)} each)"
            break
    adafactor = settings.model_copy(update={"optimizer": "adafactor"})
    for change, required_bytes in {
        "--optimizer adafactor": estimate_training_bytes(size, tune, adafactor, world_size),
        f"{flag} lora": estimate_training_bytes(size, "lora", settings, world_size),
        f"{flag} head": estimate_training_bytes(size, "head", settings, world_size),
    }.items():
        if required_bytes <= usable_bytes:
            yield f"{change} ({_format_bytes(required_bytes)})"


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:.1f} GB"


def estimate_activation_capacity(
    network: RewardNetwork, settings: LearningSettings, world_size: int
) -> float:
    """Return the bytes left after gradients and the optimizer's state, less a 20% safety margin."""
    parameters = list(network.classifier.parameters())
    trained_bytes = sum(
        parameter.nbytes / (world_size if is_sharded_tensor(parameter) else 1)
        for parameter in parameters
        if parameter.requires_grad
    )
    # Autocast saves a bfloat16 copy of each unsharded float32 weight, frozen or not, for the backward pass.
    autocast_bytes = sum(
        parameter.nbytes / 2
        for parameter in parameters
        if parameter.dtype != network.dtype and not is_sharded_tensor(parameter)
    )
    training_state_bytes = _TRAINING_TENSOR_COUNTS[settings.optimizer] * trained_bytes
    return 0.8 * (get_free_memory(network.device) - training_state_bytes - autocast_bytes)

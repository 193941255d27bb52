"""Finds the parts of a transformers model of any architecture, and places them on devices."""

from typing import Any

import torch
from torch import nn

from prefsmith.model.placement import Placement, assign_devices
from prefsmith.model.prepacked_linear import optimize_for_inference


def get_text_model(model: Any) -> Any:
    """Return `model` without its head, and without the other encoders of a multimodal model."""
    return getattr(model.base_model, "language_model", model.base_model)


def is_decoder(model: Any) -> bool:
    """Whether the attention of `model` declares itself causal."""
    return any(vars(module).get("is_causal") is True for module in get_text_model(model).modules())


def find_layers(model: Any) -> list[Any]:
    """Return the transformer layers, or an empty list if no module lists them, as in ALBERT."""
    layer_count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    candidates = [
        module
        for module in get_text_model(model).modules()
        if isinstance(module, nn.ModuleList) and len(module) == layer_count
    ]
    return list(max(candidates, key=lambda layers: len(list(layers.modules())), default=[]))


def find_token_embeddings(model: Any) -> list[nn.Embedding]:
    """Return the embeddings of the vocabulary. Gemma 4 has a second one, for its per-layer inputs."""
    vocabulary_size = getattr(model.config.get_text_config(), "vocab_size", 0)
    return [
        module
        for module in get_text_model(model).modules()
        if isinstance(module, nn.Embedding) and module.num_embeddings == vocabulary_size
    ]


def find_expert_weights(layer: nn.Module) -> list[tuple[nn.Module, str, nn.Parameter]]:
    """Return the module, name and value of each weight that stacks the matrices of a mixture of experts."""
    return [
        (module, name, weight)
        for module in layer.modules()
        if hasattr(module, "num_experts")
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    ]


def list_shardable_modules(model: Any) -> list[nn.Module]:
    """Return the modules that FSDP can shard. Each is called once per forward pass."""
    # An encoder and a decoder share their embedding, and FSDP cannot shard one weight in two modules.
    embeddings = [] if model.config.is_encoder_decoder else find_token_embeddings(model)
    return [*embeddings, *find_layers(model)]


def upcast_vectors(model: Any) -> None:
    """Convert the norms' weights to float32, which is the dtype of the residual stream."""
    for parameter in get_text_model(model).parameters():
        if parameter.ndim == 1:
            parameter.data = parameter.data.float()


def freeze_for_inference(model: Any, dtype: torch.dtype, placement: Placement) -> None:
    """Move the weights to `placement`, in a form that cannot be trained or saved.

    The layers are spread over its devices. Everything else is on the first one.
    """
    text_model, layers = get_text_model(model), find_layers(model)
    layer_sizes = [sum(weight.numel() for weight in layer.parameters()) for layer in layers]
    other_size = sum(weight.numel() for weight in text_model.parameters()) - sum(layer_sizes)
    first_device, *layer_devices = assign_devices([other_size, *layer_sizes], placement)
    for layer, device in zip(layers, layer_devices, strict=True):
        # Weights are cast once. Otherwise autocast would cast them in every forward pass.
        for name, module in list(layer.to(device).named_modules()):
            if type(module) is nn.Linear:
                layer.set_submodule(name, optimize_for_inference(module, dtype))
        for _, _, weight in find_expert_weights(layer):
            weight.data = weight.data.to(dtype)
    # On a CPU the embeddings stay memory-mapped, so unused rows are never read from disk.
    if first_device.type != "cpu":
        for embedding in find_token_embeddings(model):
            embedding.to(first_device).to(dtype)
    other_encoders = [] if text_model is model.base_model else model.base_model.children()
    _move_module(model, first_device, {*layers, *other_encoders} - {text_model})


def _move_module(module: nn.Module, device: torch.device, excluded_modules: set[nn.Module]) -> None:
    module._apply(lambda tensor: tensor.to(device), recurse=False)
    for child in set(module.children()) - excluded_modules:
        _move_module(child, device, excluded_modules)

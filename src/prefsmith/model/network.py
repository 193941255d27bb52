"""The reward network: a backbone and a float32 head."""

import os
from collections.abc import Callable, Iterator, Sequence
from threading import Lock
from typing import Any

import numpy as np
import torch

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.model import ModelSettings
from prefsmith.model.backbone import Backbone, Batch, PassSettings
from prefsmith.model.backbone_selection import select_classifier_backbone
from prefsmith.model.batch_splitting import BatchSplitter
from prefsmith.model.custom_head_backbone import CustomHeadBackbone
from prefsmith.model.hardware import choose_device, choose_devices, choose_dtype, tune_cpu_memory
from prefsmith.model.model_parts import (
    find_layers,
    freeze_for_inference,
    list_shardable_modules,
    upcast_vectors,
)
from prefsmith.model.packing import Tokens
from prefsmith.model.padded_backbone import UnbatchedBackbone
from prefsmith.model.placement import Placement, plan_placements
from prefsmith.model.pretrained import PretrainedModelLoader, get_head
from prefsmith.model.quantization import quantize_linear_layers, replace_linear_layers
from prefsmith.model.rendering import Renderer


class RewardNetwork:
    """Runs the weights of a one-label transformers classifier. Dropout is disabled, also in training.

    Args:
        shard_modules: Shards the given modules across processes.
        placement: The devices for inference. With a placement, the network cannot be trained.
        probe_sequences: If given, rewards come from the classifier's own head, which is checked on these.
    """

    def __init__(
        self,
        classifier: Any,
        settings: ModelSettings,
        shard_modules: Callable[[list[Any], torch.dtype, torch.device], None] | None = None,
        placement: Placement | None = None,
        probe_sequences: Sequence[Tokens] = (),
    ) -> None:
        self.device = choose_device(settings.device)
        self.dtype = choose_dtype(settings.dtype, self.device)
        # int8 is internal to the linear layers that `load_replicas` quantizes.
        activation_dtype = torch.float32 if self.dtype == torch.int8 else self.dtype
        if self.device.type == "cpu":
            tune_cpu_memory()
        self.classifier = classifier
        self._pass_lock = Lock()  # A pass patches the classifier.
        if not probe_sequences:
            self.head = get_head(classifier).float()
        self.is_sharded = shard_modules is not None
        upcast_vectors(classifier)
        if placement:
            freeze_for_inference(classifier, activation_dtype, placement)
        else:
            # Shard before moving, because the full model may not fit on one device.
            if shard_modules:
                shard_modules(list_shardable_modules(classifier), self.dtype, self.device)
            classifier.to(self.device)
        pass_settings = PassSettings(activation_dtype, self.device, settings.pack_tokens)
        self.backbone: Backbone
        if probe_sequences:
            self.backbone = CustomHeadBackbone(classifier, pass_settings, probe_sequences)
            self.head = self.backbone.head
        else:
            self.backbone = select_classifier_backbone(classifier, self.head, pass_settings)
        # FSDP needs equally many forward passes on every rank.
        if self.is_sharded and isinstance(self.backbone, UnbatchedBackbone):
            raise PrefsmithError("--shard needs a model that can run in batches. Train without --shard.")
        if placement:
            self.backbone.limit_inference_memory()
        self.batch_splitter = BatchSplitter(self.backbone, self.is_sharded)

    @classmethod
    def load_replicas(
        cls, model_loader: PretrainedModelLoader, settings: ModelSettings, head_seed: int | None = None
    ) -> Iterator[RewardNetwork]:
        """Yield as many inference replicas as fit. A model that is too large for one device is split."""
        settings = settings.model_copy(update={"dtype": model_loader.choose_dtype_name(settings)})
        dtype = choose_dtype(settings.dtype, choose_device(settings.device))
        # Loading as bfloat16 would round the head. "auto" keeps the saved dtype.
        load_dtype = dtype if dtype == torch.float32 else "auto"
        classifier = model_loader.load_classifier(load_dtype, head_seed)
        uses_custom_head = model_loader.custom_class_reference and head_seed is None
        probe_sequences = _encode_probe_conversations(model_loader.renderer) if uses_custom_head else []
        model_bytes = classifier.num_parameters() * dtype.itemsize
        can_split = bool(find_layers(classifier))
        placements = plan_placements(model_bytes, choose_devices(settings.device), can_split)
        for replica_index, placement in enumerate(placements):
            if replica_index > 0:
                classifier = model_loader.load_classifier(load_dtype, head_seed)
            if dtype == torch.int8:
                replace_linear_layers(classifier)
            network = cls(classifier, settings, placement=placement, probe_sequences=probe_sequences)
            if dtype == torch.int8:
                quantize_linear_layers(classifier, network.backbone, model_loader.renderer)
            yield network
            # Under torchrun the other GPUs belong to other ranks, so only a split model may use them.
            if "LOCAL_RANK" in os.environ:
                return

    def compute_rewards(self, batch: Batch) -> torch.Tensor:
        """Return differentiable rewards from one forward pass: [sequences]."""
        with self._pass_lock:
            return self.head(self.backbone.compute_pooled_states(batch))[:, 0]


def _encode_probe_conversations(renderer: Renderer) -> list[Tokens]:
    texts = [
        renderer.apply_template(
            [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": answer}]
        )
        for answer in ("4", "Five, I would guess.", "Two and two make **four**, as every child knows.")
    ]
    # `tokenize_texts` would reject these under a low --max-tokens.
    return list(map(np.array, renderer.tokenizer(**renderer.get_tokenizer_arguments(texts)).input_ids))

"""Run a tiny random model of every text family in transformers, and compare it with stock eager attention.

The inputs are longer than the shrunk windows, and than those of the load-time check. A family is skipped if
its default config cannot be shrunk to a model that runs in transformers.
"""

import argparse
import copy
import logging
from collections import defaultdict

import numpy as np
import torch
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from benchmarks.common import print_table
from prefsmith.core.settings.model import ModelSettings
from prefsmith.model.generic_classifier import create_random_classifier
from prefsmith.model.network import RewardNetwork
from prefsmith.model.pretrained import suppress_transformers_output

MAX_PARAMETER_COUNT = 20_000_000
# A value, and the names under which configs hold it.
TINY_SETTINGS = {
    64: "hidden_size n_embd d_model dim intermediate_size n_inner ffn_dim hidden_dim embedding_size",
    256: "vocab_size vocab_size_per_layer_input",
    4: "num_hidden_layers n_layer n_layers num_attention_heads n_head n_heads num_experts num_local_experts "
    "n_routed_experts linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok linear_num_key_heads",
    1: "n_group topk_group first_k_dense_replace",
    16: "head_dim global_head_dim linear_key_head_dim linear_value_head_dim moe_intermediate_size "
    "shared_expert_intermediate_size hidden_size_per_layer_input mamba_d_state mamba_chunk_size chunk_size",
    24: "sliding_window local_attention attention_chunk_size",
}
OVERRIDES = {
    "num_labels": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}


def create_tiny_classifier(model_type):
    config_class = CONFIG_MAPPING[model_type]
    defaults = config_class().to_dict()
    settings = {name: value for value, names in TINY_SETTINGS.items() for name in names.split()}
    settings = {name: value for name, value in settings.items() if name in defaults}
    if "kv_lora_rank" in defaults:
        settings |= {"num_key_value_heads": 4, "qk_rope_head_dim": 16}
    config = config_class(**settings | OVERRIDES)

    with torch.device("meta"):
        if create_random_classifier(copy.deepcopy(config)).eval().num_parameters() > MAX_PARAMETER_COUNT:
            raise ValueError("too large")
    torch.manual_seed(0)
    return create_random_classifier(copy.deepcopy(config)).eval()


def generate_sequences():
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, 256, length, np.int32) for length in (3, 70)]
    return [
        np.concatenate([prompts[index % 2], rng.integers(3, 256, length, np.int32)])
        for index, length in enumerate([1, 2, 30, 40, 31])
    ]


def compute_results(rewards, classifier):
    """Return the rewards and the gradient of their weighted sum."""
    classifier.zero_grad()
    (rewards @ torch.linspace(-1, 2, len(rewards))).backward()
    gradients = [
        torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in classifier.parameters()
    ]
    return rewards.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def measure_family(model_type):
    """Return the backbones in float32 and bfloat16 and the largest relative error, or None to skip."""
    sequences = generate_sequences()
    try:
        classifier = create_tiny_classifier(model_type)
        reference = copy.deepcopy(classifier)
        reference.config._attn_implementation = "eager"
        inputs = [torch.from_numpy(sequence).long()[None] for sequence in sequences]
        rewards = torch.cat([reference(input_ids=token_ids).logits[0] for token_ids in inputs])
        expected = compute_results(rewards, reference)
    except Exception as error:
        logging.info("Skipping %s: %s", model_type, str(error)[:100])
        return None
    try:
        networks = [
            RewardNetwork(classifier, ModelSettings(dtype=dtype, device="cpu"))
            for dtype in ("float32", "bfloat16")
        ]
        networks[0].backbone.limit_activation_memory(0)
        actual = compute_results(networks[0].compute_rewards(sequences), classifier)
    except Exception as error:
        logging.exception("%s failed", model_type)
        return type(error).__name__, np.nan
    errors = [
        float((left - right).norm() / right.norm()) for left, right in zip(actual, expected, strict=True)
    ]
    return " / ".join(dict.fromkeys(type(network.backbone).__name__ for network in networks)), max(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="default: all without sub-models or a second stack")
    model_types = parser.parse_args().model_types or [
        name
        for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        if name in CONFIG_MAPPING and not CONFIG_MAPPING[name].sub_configs
    ]
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    errors_by_backbone = defaultdict(dict)
    for model_type in model_types:
        with suppress_transformers_output():
            if result := measure_family(model_type):
                backbone_name, error = result
                logging.info("%s: %s, error %.1e", model_type, backbone_name, error)
                errors_by_backbone[backbone_name][model_type] = error
    print_table(
        ["Backbone", "Families", "Largest error", "Model types"],
        [
            [
                name,
                len(errors),
                f"{max(errors.values()):.0e} ({max(errors, key=errors.get)})",
                ", ".join(errors),
            ]
            for name, errors in errors_by_backbone.items()
        ],
    )


if __name__ == "__main__":
    main()

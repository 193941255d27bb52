"""The GPU code path: simulated on a CPU, and run on a GPU if one is available."""

import numpy as np
import pytest
import torch
from support import build_word_tokenizer, needs_gpu, save_tiny_model
from transformers import AutoModelForSequenceClassification

from prefsmith import PrefsmithError
from prefsmith.core.settings.model import ModelSettings
from prefsmith.model import attention, network, placement
from prefsmith.model.hardware import choose_device
from prefsmith.model.network import RewardNetwork
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.model.scorer import Scorer
from prefsmith.training.distributed import DistributedContext, gather_full_tensor

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)
LAYER_TYPES = ["sliding_attention", "full_attention", "sliding_attention"]
MODEL_CONFIGS = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 40, "head_dim": 24},
    "qwen3": {"head_dim": 128},
    "gemma2": {"sliding_window": 40, "attn_logit_softcapping": 0.3},
    "gemma3_text": {"sliding_window": 40, "layer_types": LAYER_TYPES, "head_dim": 256},
    "gpt2": {},
    "olmo3": {"sliding_window": 40, "layer_types": LAYER_TYPES},
    "phi3": {"partial_rotary_factor": 0.5, "hidden_size": 64, "head_dim": 16},
    "modernbert": {"local_attention": 40, "classifier_pooling": "mean"},
}


def save_offline_model(directory, model_type, **config):
    """`make benchmark-gpu` runs these tests, so they download no tokenizer."""
    return save_tiny_model(directory, model_type, tokenizer=build_word_tokenizer(), **config)


@pytest.fixture(scope="module", params=MODEL_CONFIGS)
def model_loader(request, tmp_path_factory):
    directory = save_offline_model(
        tmp_path_factory.mktemp("model"), request.param, **MODEL_CONFIGS[request.param]
    )
    # Saved in bfloat16 like released models. Otherwise weight rounding would dominate arithmetic rounding.
    AutoModelForSequenceClassification.from_pretrained(directory, dtype=torch.bfloat16).save_pretrained(
        directory
    )
    return PretrainedModelLoader(directory)


def generate_branching_sequences(count=24):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, 1000, length, np.int32) for length in (1, 39, 130, 300)]
    responses = [rng.integers(3, 1000, rng.choice([1, 2, 41, 200]), np.int32) for _ in range(count)]
    return [np.concatenate([prompts[index % 4], response]) for index, response in enumerate(responses)]


def compute_flat_gradient(rewards, model):
    (rewards @ torch.linspace(-1, 1, len(rewards), device=rewards.device)).backward()
    return torch.cat(
        [gather_full_tensor(weight.grad).flatten().float().cpu() for weight in model.parameters()]
    )


def compute_reference_results(model_loader, dtype=torch.float32, device=CPU):
    """Return rewards and a gradient from transformers with eager attention, one sequence at a time."""
    reference_model = AutoModelForSequenceClassification.from_pretrained(
        model_loader.name, attn_implementation="eager", dtype=dtype
    ).to(device)
    inputs = [
        torch.tensor(sequence, device=device).long()[None] for sequence in generate_branching_sequences()
    ]
    rewards = torch.cat([reference_model(input_ids).logits[0] for input_ids in inputs]).float()
    return rewards.detach().cpu(), compute_flat_gradient(rewards, reference_model)


def compute_prefsmith_results(model_loader, activation_bytes=None, **settings):
    model_settings = ModelSettings(**settings)
    scores = Scorer.from_pretrained(model_loader, model_settings).score_sequences(
        generate_branching_sequences()
    )
    trainable_network = RewardNetwork(model_loader.load_classifier(torch.float32, None), model_settings)
    if activation_bytes is not None:
        trainable_network.backbone.limit_activation_memory(activation_bytes)
    return scores, compute_flat_gradient(
        trainable_network.compute_rewards(generate_branching_sequences()), trainable_network.classifier
    )


def compute_relative_errors(actual_tensors, expected_tensors):
    return [
        float((actual - expected).norm() / expected.norm())
        for actual, expected in zip(actual_tensors, expected_tensors, strict=True)
    ]


def run_reference_flash_attention(
    query, key, value, query_offsets, key_offsets, max_query_length, max_key_length, scale, window_sizes
):
    """Compute FlashAttention's documented result with an explicit mask."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    query_lengths, key_lengths = query_offsets.diff().tolist(), key_offsets.diff().tolist()
    assert max_query_length >= max(query_lengths) and max_key_length >= max(key_lengths)
    outputs = []
    for queries, keys, values in zip(
        query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True
    ):
        key_positions = torch.arange(len(keys))
        distances = key_positions[-len(queries) :, None] - key_positions
        left_size, right_size = (size if size >= 0 else len(keys) for size in window_sizes)
        mask = (distances <= left_size) & (distances >= -right_size)
        output = torch.nn.functional.scaled_dot_product_attention(
            *(states.transpose(0, 1) for states in (queries, keys, values)),
            mask,
            scale=scale,
            enable_gqa=True,
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def test_flash_attention_arguments_reproduce_eager_attention(model_loader, monkeypatch):
    monkeypatch.setattr(attention, "supports_flash_attention", lambda *_: True)
    monkeypatch.setattr(attention, "_run_flash_attention", run_reference_flash_attention)
    actual = compute_prefsmith_results(model_loader, activation_bytes=0, device="cpu", dtype="float32")
    assert max(compute_relative_errors(actual, compute_reference_results(model_loader))) < 1e-4


@needs_gpu
def test_float32_on_gpu_matches_transformers(model_loader):
    actual = compute_prefsmith_results(model_loader, device="cuda", dtype="float32")
    assert max(compute_relative_errors(actual, compute_reference_results(model_loader))) < 1e-4


@pytest.mark.parametrize(
    ("device", "activation_bytes"),
    [
        ("cpu", None),
        *(pytest.param("cuda", activation_bytes, marks=needs_gpu) for activation_bytes in (0, 2**30)),
    ],
)
def test_bfloat16_error_is_comparable_to_transformers(model_loader, device, activation_bytes):
    expected = compute_reference_results(model_loader)
    actual_errors = compute_relative_errors(
        compute_prefsmith_results(model_loader, activation_bytes, device=device, dtype="bfloat16"), expected
    )
    reference_errors = compute_relative_errors(
        compute_reference_results(model_loader, torch.bfloat16, device), expected
    )
    for actual_error, reference_error in zip(actual_errors, reference_errors, strict=True):
        assert 0 < actual_error < 1.25 * reference_error, (actual_errors, reference_errors)


@needs_gpu
def test_sharded_gradients_in_one_rank_nccl_group_match_transformers(tmp_path):
    model_loader = PretrainedModelLoader(save_offline_model(tmp_path, "qwen3"))
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        classifier = model_loader.load_classifier(torch.float32, None)
        sharded_network = RewardNetwork(classifier, ModelSettings(), DistributedContext().shard_modules)
        rewards = sharded_network.compute_rewards(generate_branching_sequences())
        actual = rewards.detach().cpu(), compute_flat_gradient(rewards, classifier)
    finally:
        torch.distributed.destroy_process_group()
    assert max(compute_relative_errors(actual, compute_reference_results(model_loader))) < 0.05


def test_local_rank_without_gpu_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(PrefsmithError, match=r"LOCAL_RANK=1 has no GPU.* --nproc-per-node 1"):
        choose_device("cuda")


def mock_devices(monkeypatch, capacities):
    monkeypatch.setattr(network, "choose_devices", lambda name: list(capacities))
    monkeypatch.setattr(placement, "get_weight_capacity", capacities.get)


@pytest.mark.parametrize(
    "devices", [[torch.device("cpu", 0), torch.device("cpu", 1)], pytest.param([GPU, CPU], marks=needs_gpu)]
)
@pytest.mark.parametrize(("capacity_fraction", "replica_count"), [(2, 2), (0.7, 1)])
def test_replicas_and_a_split_model_give_the_same_rewards(
    tmp_path, monkeypatch, devices, capacity_fraction, replica_count
):
    model_loader = PretrainedModelLoader(
        save_offline_model(tmp_path, "qwen3", hidden_size=8, intermediate_size=8192)
    )
    model_bytes = 4 * model_loader.load_classifier(torch.float32, None).num_parameters()
    mock_devices(monkeypatch, dict.fromkeys(devices, capacity_fraction * model_bytes))
    networks = list(
        RewardNetwork.load_replicas(model_loader, ModelSettings(dtype="float32", pack_tokens=200))
    )
    assert len(networks) == replica_count
    used_device_types = {
        weight.device.type for replica in networks for weight in replica.classifier.parameters()
    }
    assert used_device_types == {device.type for device in devices}
    scores = Scorer(networks).score_sequences(generate_branching_sequences())
    torch.testing.assert_close(scores, compute_reference_results(model_loader)[0], atol=1e-4, rtol=0)


def test_replicas_are_loaded_on_demand_and_used_round_robin(tmp_path, monkeypatch):
    model_loader = PretrainedModelLoader(save_offline_model(tmp_path, "llama"))
    mock_devices(monkeypatch, {torch.device("cpu", index): 2**30 for index in range(3)})
    calls_by_replica = []

    def iter_instrumented_replicas():
        for replica in RewardNetwork.load_replicas(model_loader, ModelSettings(pack_tokens=200)):
            calls = []
            calls_by_replica.append(calls)
            replica.head.register_forward_hook(lambda *_, calls=calls: calls.append(1))
            yield replica

    scorer = Scorer(iter_instrumented_replicas())
    for _ in range(2):
        scorer.score_sequences(generate_branching_sequences(1))
    assert calls_by_replica == [[1, 1]]
    scorer.score_sequences(generate_branching_sequences())
    assert len(calls_by_replica) == 3 and len(calls_by_replica[0]) - 3 <= len(calls_by_replica[2]) <= len(
        calls_by_replica[1]
    )


@pytest.mark.parametrize(
    ("free_bytes", "can_split", "expected"),
    [
        ([80, 80], True, ["a", "b"]),
        ([5, 80], True, ["b"]),
        ([30, 30, 30, 30, 30], True, ["ab", "cd"]),
        ([1, 30, 1, 30], True, ["bd"]),
        ([1, 1], True, ["b"]),
        ([10, 20], True, ["ab"]),
        ([30, 40], False, ["b"]),
    ],
)
def test_placement_of_40_byte_model_follows_device_capacity(monkeypatch, free_bytes, can_split, expected):
    capacities = dict(zip("abcde", free_bytes, strict=False))
    monkeypatch.setattr(placement, "get_weight_capacity", capacities.get)
    assert ["".join(devices) for devices in placement.plan_placements(40, capacities, can_split)] == expected


def test_layers_are_assigned_in_proportion_to_capacity():
    assert "".join(placement.assign_devices([2, 1, 1, 1, 1, 1, 1], {"a": 30, "b": 10})) == "aaaaabb"

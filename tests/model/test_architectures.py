"""Every kind of architecture takes its fastest path, and matches transformers in rewards and gradients."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import build_word_tokenizer, load_small_tokenizer, make_pair, save_tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import prefsmith
from prefsmith.core.settings.model import ModelSettings
from prefsmith.model import attention, backbone_selection, ops
from prefsmith.model.export import truncate_layers
from prefsmith.model.generic_classifier import get_classifier_class
from prefsmith.model.network import RewardNetwork
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.model.scorer import Scorer
from prefsmith.training.distributed import DistributedContext, gather_full_tensor

FLOAT32 = ModelSettings(dtype="float32")
WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5],
    "long_factor": [4.0, 9.0],
}
LINEAR_ATTENTION = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 20,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 1000,
    "hidden_size_per_layer_input": 8,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
}
# By model type: the expected backbone, and the config.
FAMILIES = {
    "olmo2": ("Fused", {}),
    "olmo3": ("Fused", WINDOWS),
    "smollm3": ("Fused", {"no_rope_layers": [1, 0, 1]}),
    "phi3": ("Fused", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 90}),
    "mixtral": ("Fused", {"num_local_experts": 4}),
    "qwen2_moe": ("Fused", EXPERTS | {"shared_expert_intermediate_size": 16}),
    "qwen3_moe": ("Fused", EXPERTS | {"mlp_only_layers": [1]}),
    "granite": ("Packed", {"residual_multiplier": 0.3, "embedding_multiplier": 3.0}),
    "gemma4_text": ("Packed", GEMMA4),
    "gpt_oss": ("Packed", WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": ("Packed", LATENT_ATTENTION),
    "qwen3_5_text": ("Packed", LINEAR_ATTENTION),
    "qwen3_5_moe_text": ("Packed", LINEAR_ATTENTION | EXPERTS | {"shared_expert_intermediate_size": 16}),
    "lfm2": ("Packed", {"layer_types": ["conv", "full_attention", "conv"]}),
    "modernbert": ("Encoder", {"local_attention": 20, "classifier_pooling": "mean"}),
    "roberta": ("Encoder", {}),
    "deberta-v2": (
        "Padded",
        {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 32},
    ),
    "bloom": ("Padded", {}),
    "fnet": ("Unbatched", {}),
}


def save_family(directory, model_type, **options):
    config = FAMILIES[model_type][1]
    return save_tiny_model(directory, model_type, **{"tokenizer": build_word_tokenizer()} | config | options)


def generate_sequences():
    """Return sequences that share prefixes, on both sides of the windows and of the LongRoPE threshold."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, 1000, length, np.int32) for length in (2, 70)]
    return [
        np.concatenate([prompts[index % 2], rng.integers(3, 1000, length, np.int32)])
        for index, length in enumerate([1, 20, 30, 21, 31, 75])
    ]


def compute_stock_rewards(classifier):
    inputs = [torch.from_numpy(sequence).long()[None] for sequence in generate_sequences()]
    return torch.cat([classifier(input_ids=token_ids).logits[0] for token_ids in inputs])


def compute_gradient(rewards, classifier):
    (rewards @ torch.linspace(-1, 2, len(rewards), device=rewards.device)).backward()
    gradients = [weight.grad for weight in classifier.parameters() if weight.grad is not None]
    return torch.cat([gather_full_tensor(gradient).flatten().cpu() for gradient in gradients])


def assert_close(actual, expected, tolerance=1e-4):
    assert (actual.cpu() - expected).norm() < tolerance * expected.norm()


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """Return the model's loader, and the stock rewards and gradient."""
    model_loader = PretrainedModelLoader(save_family(tmp_path_factory.mktemp("model"), request.param))
    reference_model = get_classifier_class(model_loader.config).from_pretrained(
        model_loader.name, attn_implementation="eager"
    )
    rewards = compute_stock_rewards(reference_model)
    return model_loader, rewards.detach(), compute_gradient(rewards, reference_model)


@pytest.fixture(autouse=True)
def _forget_warnings():
    backbone_selection._warn_once.cache_clear()


def test_family_takes_expected_path_and_matches_stock_rewards(family, caplog):
    model_loader, expected_rewards, _ = family
    network = next(RewardNetwork.load_replicas(model_loader, FLOAT32))
    expected_path = FAMILIES[model_loader.config.model_type][0]
    assert type(network.backbone).__name__ == f"{expected_path}Backbone"
    assert ("padded batches" in caplog.text) == (expected_path in ("Padded", "Unbatched"))
    scorer = Scorer([network])
    assert_close(scorer.score_sequences(generate_sequences()), expected_rewards)
    scorer.prepare_for_serving(cache_gigabytes=0.01)
    one_by_one = torch.cat([scorer.score_sequences([sequence]) for sequence in generate_sequences()])
    assert_close(one_by_one, expected_rewards)


@pytest.mark.parametrize("use_checkpointing", [False, True])
def test_family_matches_stock_gradient(family, use_checkpointing):
    model_loader, _, expected_gradient = family
    network = RewardNetwork(model_loader.load_classifier(torch.float32, None), FLOAT32)
    network.backbone.limit_activation_memory(0 if use_checkpointing else 2**40)
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_tensors.append(tensor.shape) or tensor, lambda tensor: tensor
    ):
        rewards = network.compute_rewards(generate_sequences())
    # The MLP's activations are the only tensors of this width.
    has_mlp_activations = any(shape[-1:] == (64,) for shape in saved_tensors)
    assert not (use_checkpointing and has_mlp_activations)
    assert_close(compute_gradient(rewards, network.classifier), expected_gradient)


def test_family_in_bfloat16_keeps_its_path_and_stays_close(family):
    model_loader, expected_rewards, _ = family
    model_type = model_loader.config.model_type
    if model_type == "fnet":
        pytest.skip("its Fourier transform has no bfloat16 kernel")
    network = next(RewardNetwork.load_replicas(model_loader, ModelSettings(dtype="bfloat16")))
    assert type(network.backbone).__name__ == f"{FAMILIES[model_type][0]}Backbone"
    assert (Scorer([network]).score_sequences(generate_sequences()) - expected_rewards).abs().median() < 0.05


def test_sharded_family_matches_stock_gradient(family):
    model_loader, _, expected_gradient = family
    backend = "nccl" if torch.cuda.is_available() else "fake"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        classifier = model_loader.load_classifier(torch.float32, None)
        if model_loader.config.model_type == "fnet":
            with pytest.raises(prefsmith.PrefsmithError, match="without --shard"):
                RewardNetwork(classifier, FLOAT32, DistributedContext().shard_modules)
            return
        network = RewardNetwork(classifier, FLOAT32, DistributedContext().shard_modules)
        network.backbone.limit_activation_memory(0)
        gradient = compute_gradient(network.compute_rewards(generate_sequences()), classifier)
    finally:
        torch.distributed.destroy_process_group()
    assert_close(gradient, expected_gradient)


def test_first_exit_equals_reloaded_truncated_model(family, tmp_path):
    model_loader = family[0]
    network = next(RewardNetwork.load_replicas(model_loader, FLOAT32))
    with torch.no_grad():
        features = network.backbone.compute_features(generate_sequences(), [1] * 6)
        depth = network.backbone.get_exit_depths()[0]
        classifier = model_loader.load_classifier(torch.float32, None)
        if depth:
            truncate_layers(classifier, depth)
        classifier.save_pretrained(tmp_path)
        expected = compute_stock_rewards(type(classifier).from_pretrained(tmp_path))
        assert_close(network.head(features[:, 0])[:, 0], expected)


@pytest.mark.parametrize("model_type", ["phi3", "roberta"])
def test_concurrent_threads_get_their_own_rewards(tmp_path, model_type):
    model = prefsmith.RewardModel(save_family(tmp_path, model_type), dtype="float32")
    batches = [[sequence] for sequence in generate_sequences()] * 3
    with ThreadPoolExecutor(6) as executor:
        assert list(executor.map(model.score_tokens, batches)) == list(map(model.score_tokens, batches))


def test_hybrid_computes_shared_prefix_once_in_linear_layers(tmp_path):
    model_loader = PretrainedModelLoader(save_family(tmp_path, "qwen3_5_text"))
    network = RewardNetwork(model_loader.load_classifier(torch.float32, None), FLOAT32)
    prompt = np.arange(3, 103, dtype=np.int32)
    projection = network.classifier.model.layers[0].linear_attn.in_proj_qkv
    input_sizes = []
    projection.forward = lambda states: input_sizes.append(len(states)) or states @ projection.weight.T
    network.compute_rewards([np.append(prompt, prompt[index : index + 5]) for index in range(4)])
    assert input_sizes == [100 + 4 * 5]


@pytest.mark.parametrize(
    ("owner", "name", "expected_path", "expected_message"),
    [
        (ops, "apply_gate", "PackedBackbone", "without fused layers"),
        (attention.PackAttention, "__call__", "PaddedBackbone", "padded batches"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_wrong_kernel_is_detected_at_load_time(
    tmp_path, monkeypatch, caplog, owner, name, expected_path, expected_message, dtype
):
    model_loader = PretrainedModelLoader(save_family(tmp_path, "olmo2"))
    kernel = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: kernel(*arguments).roll(1, 0))
    network = next(RewardNetwork.load_replicas(model_loader, ModelSettings(dtype=dtype)))
    assert type(network.backbone).__name__ == expected_path
    assert expected_message in caplog.text and "differs" in caplog.text
    expected = compute_stock_rewards(model_loader.load_classifier(torch.float32, None)).detach()
    assert_close(Scorer([network]).score_sequences(generate_sequences()), expected, tolerance=0.1)


def test_generic_classifier_keeps_the_weight_prefix_of_its_family(tmp_path):
    save_tiny_model(tmp_path, "gpt_neox_japanese", head=False, tokenizer=load_small_tokenizer())
    language_model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    language_model.save_pretrained(tmp_path)
    classifier = PretrainedModelLoader(tmp_path).load_classifier(torch.float32, head_seed=0)
    torch.testing.assert_close(classifier.base_model.state_dict(), language_model.base_model.state_dict())


def save_multimodal_base(directory, model_type, **options):
    """Save a checkpoint with a vision tower and a language head, as these families are released."""
    text_config = AutoConfig.from_pretrained(
        save_family(directory, f"{model_type}_text", head=False, **options)
    )
    vision_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
    config = AutoConfig.for_model(model_type, text_config=text_config, vision_config=vision_config)
    AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    return directory


STOCK_SCORING_PROGRAM = """
import json, sys
from transformers import AutoModelForSequenceClassification, AutoTokenizer
for directory in sys.argv[2:]:
    model = AutoModelForSequenceClassification.from_pretrained(directory, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer.apply_chat_template(json.loads(sys.argv[1]), return_tensors="pt")
    print(model(**inputs).logits.item())
"""


def test_families_without_classifier_class_train_export_and_reload(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    pairs = [make_pair(f"{index} 5", f"{index + 1} 7 7", f"{index + 2} 9") for index in range(20)]
    conversation = pairs[0].prompt + pairs[0].chosen
    base_models = {
        "full": save_family(tmp_path / "granite", "granite", head=False),
        "lora": save_multimodal_base(tmp_path / "gemma4", "gemma4"),
        "head": save_multimodal_base(tmp_path / "qwen", "qwen3_5_moe", tokenizer=load_small_tokenizer()),
    }
    outputs = [
        prefsmith.train(pairs, model, tmp_path / tune, tune=tune, dtype="float32").output
        for tune, model in base_models.items()
    ]
    stock_output = subprocess.check_output(
        [sys.executable, "-c", STOCK_SCORING_PROGRAM, json.dumps(conversation), *outputs]
    )
    for output, stock_reward in zip(outputs, stock_output.split(), strict=True):
        assert "trust_remote_code=True" in (output / "README.md").read_text()
        # prefsmith needs no permission, because it does not run the saved file.
        (output / "modeling_prefsmith.py").write_text("raise SystemExit")
        (reward,) = prefsmith.RewardModel(output, dtype="float32").score([conversation])
        assert reward == pytest.approx(float(stock_reward), abs=1e-4)

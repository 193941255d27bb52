"""Rewards and gradients match transformers with eager attention, run on one sequence at a time."""

import random

import numpy as np
import pytest
import torch
from support import (
    SMOL,
    generate_learnable_pairs,
    make_assistant_message,
    make_pair,
    make_user_message,
    save_tiny_model,
)
from transformers import AutoConfig, AutoModelForSequenceClassification

from prefsmith import Pair
from prefsmith.core.settings.model import ModelSettings
from prefsmith.core.settings.training import LossSettings
from prefsmith.data.row import Row
from prefsmith.model import attention, prepacked_linear
from prefsmith.model.export import truncate_layers
from prefsmith.model.network import RewardNetwork
from prefsmith.model.packed_backbone import PackedBackbone
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.model.rendering import EncodedPair
from prefsmith.model.scorer import Scorer
from prefsmith.training.distributed import DistributedContext
from prefsmith.training.examples import to_examples
from prefsmith.training.forward_backward import accumulate_gradients, prepare_training_batch

LONG_TEXT = " ".join(f"Step {index} comes next." for index in range(45))
PAIRS = [
    *generate_learnable_pairs(4, prompts=2),
    make_pair(LONG_TEXT, "Yes.", LONG_TEXT, weight=3.0),
    make_pair(LONG_TEXT, "Yes.", "Yes. Really.", margin=0.5),
    Pair(
        [make_user_message("Hi")],
        [make_assistant_message("A"), make_user_message("And?"), make_assistant_message("B")],
        [make_assistant_message("A")],
    ),
]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
GEMMA3_LAYERS = ["sliding_attention", "full_attention", "sliding_attention"]
PACKED_MODELS = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 150, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": YARN_ROPE}),
    "gemma2": ("gemma2", {"sliding_window": 40, "attn_logit_softcapping": 0.3, "query_pre_attn_scalar": 8}),
    "gemma3": (
        "gemma3_text",
        {"sliding_window": 40, "layer_types": GEMMA3_LAYERS, "query_pre_attn_scalar": 4},
    ),
    "gpt2": ("gpt2", {}),
}
PADDED_MODELS = {
    "bert": ("bert", {}),
}


@pytest.fixture(scope="module", params=[*PACKED_MODELS, *PADDED_MODELS])
def model_directory(request, tmp_path_factory):
    model_type, config = (PACKED_MODELS | PADDED_MODELS)[request.param]
    return save_tiny_model(tmp_path_factory.mktemp("models") / request.param, model_type, **config)


def build_examples(model_loader, pairs):
    return list(to_examples([Row("", 0, pair) for pair in pairs], model_loader.renderer, pytest.fail))


def load_inference_network(model_loader, **settings):
    return next(RewardNetwork.load_replicas(model_loader, ModelSettings(**settings)))


def load_reference_model(classifier, model_name):
    reference_model = AutoModelForSequenceClassification.from_pretrained(
        model_name,
        config=classifier.config.__class__.from_dict(classifier.config.to_dict()),
        attn_implementation="eager",
        dtype=torch.float32,
    )
    reference_model.load_state_dict(classifier.state_dict())
    return reference_model


def compute_reference_rewards(reference_model, examples):
    rewards = [
        reference_model(torch.tensor(side).long()[None]).logits
        for example in examples
        for side in example.sides
    ]
    return torch.cat(rewards).view(-1, 2)


def assert_same_scores_and_gradients(model_name, pairs, pack_sizes, device="auto"):
    model_loader = PretrainedModelLoader(model_name)
    examples = build_examples(model_loader, pairs)
    classifier = model_loader.load_classifier(torch.float32, head_seed=0)
    reference_model = load_reference_model(classifier, model_name)
    expected = compute_reference_rewards(reference_model, examples)
    weights = torch.tensor([pair.weight or 1.0 for pair in pairs])
    margins = torch.tensor([pair.margin or 0.0 for pair in pairs])
    logits = expected[:, 0] - expected[:, 1] - margins
    loss = -(weights * logits.sigmoid().log()).sum() / weights.sum()
    loss.backward()
    assert expected.std() > 0.01

    for pack_tokens in pack_sizes:
        settings = ModelSettings(device=device, dtype="float32", pack_tokens=pack_tokens)
        order = random.Random(pack_tokens).sample(range(len(pairs)), len(pairs))
        shuffled = [examples[index] for index in order]
        scorer = Scorer(RewardNetwork.load_replicas(model_loader, settings, head_seed=0))
        scores = scorer.score_pairs([example.tokens for example in shuffled])
        torch.testing.assert_close(scores, expected[order], atol=1e-4, rtol=0)

        classifier.zero_grad()
        network = RewardNetwork(classifier, settings)
        batch = prepare_training_batch(network, shuffled, LossSettings(), DistributedContext(), {})
        actual_loss, _ = accumulate_gradients(network, batch, LossSettings(), DistributedContext()).tolist()
        assert actual_loss == pytest.approx(loss.item(), abs=1e-5)
        for parameter, reference_parameter in zip(
            classifier.parameters(), reference_model.parameters(), strict=True
        ):
            # A vision tower has no gradient on either side.
            torch.testing.assert_close(
                parameter.grad, reference_parameter.grad, atol=1e-5, rtol=1e-4, check_device=False
            )


def test_scores_and_gradients_are_independent_of_pack_size_and_order(model_directory):
    is_packed = isinstance(
        load_inference_network(PretrainedModelLoader(model_directory)).backbone, PackedBackbone
    )
    assert is_packed == (model_directory.name in PACKED_MODELS)
    assert_same_scores_and_gradients(model_directory, PAIRS, pack_sizes=(1, 150, 4096))


def test_scores_and_gradients_of_pretrained_model_match_transformers():
    assert_same_scores_and_gradients(SMOL, [*PAIRS[:3], *PAIRS[-2:]], pack_sizes=(2048,))


@pytest.mark.parametrize("has_amx", [False, True])
def test_bfloat16_stays_close_and_keeps_a_float32_head(model_directory, has_amx, monkeypatch):
    monkeypatch.setattr(attention, "has_cpu_feature", lambda _: has_amx)
    model_loader = PretrainedModelLoader(model_directory)
    tokens = [example.tokens for example in build_examples(model_loader, PAIRS)]
    float32_network, bfloat16_network = (
        load_inference_network(model_loader, dtype=dtype) for dtype in ("float32", "bfloat16")
    )
    scores = Scorer([bfloat16_network]).score_pairs(tokens)
    assert 0 < (scores - Scorer([float32_network]).score_pairs(tokens)).abs().max() < 0.1
    assert torch.equal(bfloat16_network.head.weight, float32_network.head.weight)
    assert (scores != scores.bfloat16()).all()


@pytest.mark.parametrize("has_avx512", [False, True])
def test_both_weight_layouts_stay_valid_after_original_weights_are_released(
    tmp_path, monkeypatch, has_avx512
):
    monkeypatch.setattr(prepacked_linear, "has_cpu_feature", lambda _: has_avx512)
    assert_same_scores_and_gradients(
        save_tiny_model(tmp_path, intermediate_size=512), PAIRS[:2], [150], "cpu"
    )


def test_model_saved_in_bfloat16_can_compute_in_float32(tmp_path):
    model_directory = save_tiny_model(tmp_path, "gemma2")
    AutoModelForSequenceClassification.from_pretrained(model_directory, dtype=torch.bfloat16).save_pretrained(
        model_directory
    )
    assert_same_scores_and_gradients(model_directory, PAIRS, pack_sizes=[150])


def test_multimodal_gemma3_uses_packed_backbone(tmp_path):
    text_config = AutoConfig.from_pretrained(
        save_tiny_model(tmp_path, "gemma3_text", **PACKED_MODELS["gemma3"][1])
    )
    vision_config = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = AutoConfig.for_model(
        "gemma3", text_config=text_config, vision_config=vision_config, num_labels=1, initializer_range=0.15
    )
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    assert isinstance(load_inference_network(PretrainedModelLoader(tmp_path)).backbone, PackedBackbone)
    assert_same_scores_and_gradients(tmp_path, PAIRS, pack_sizes=[150])


def test_features_equal_head_inputs_of_truncated_model(tmp_path):
    model_loader = PretrainedModelLoader(save_tiny_model(tmp_path, "qwen3", num_hidden_layers=6))
    examples = build_examples(model_loader, PAIRS)
    sequences = [side for example in examples for side in example.sides]
    response_starts = model_loader.renderer.find_response_starts(
        [pair for pair in PAIRS for _ in range(2)], sequences
    )
    network = load_inference_network(model_loader, dtype="float32")
    with torch.no_grad():
        features = network.backbone.compute_features(sequences, response_starts)
        assert network.backbone.get_exit_depths() == [2, 3, 4, 5, None]
        for view, depth in enumerate(network.backbone.get_exit_depths()):
            reference_model = model_loader.load_classifier(torch.float32, None)
            truncate_layers(reference_model, depth or 6)
            expected = compute_reference_rewards(reference_model, examples).flatten()
            torch.testing.assert_close(
                network.head(features[:, view])[:, 0].cpu(), expected, atol=1e-4, rtol=0
            )
        truncate_layers(reference_model, 4)
        states = reference_model.model(torch.tensor(sequences[0]).long()[None]).last_hidden_state[0]
    response_text = model_loader.renderer.tokenizer.decode(sequences[0][response_starts[0] :])
    assert response_text.startswith(PAIRS[0].chosen[0]["content"])
    torch.testing.assert_close(features[0, -1].cpu(), states[response_starts[0] :].mean(0), atol=1e-4, rtol=0)


def test_16384_token_conversation_matches_transformers(tmp_path):
    model_loader = PretrainedModelLoader(
        save_tiny_model(tmp_path, max_position_embeddings=16384, num_hidden_layers=2)
    )
    chosen = np.random.default_rng(0).integers(3, 1000, 16384, np.int32)
    rejected = np.concatenate([chosen[:16000], chosen[:50]])
    scorer = Scorer.from_pretrained(model_loader, ModelSettings(dtype="float32"))
    scores = scorer.score_pairs([EncodedPair(chosen, rejected)])
    reference_model = model_loader.load_classifier(torch.float32, None)
    with torch.no_grad():
        expected = [
            reference_model(torch.tensor(side).long()[None]).logits.item() for side in (chosen, rejected)
        ]
    assert scores[0].tolist() == pytest.approx(expected, abs=1e-4)

"""PEFT adapters and OpenRLHF's named heads give the rewards of PEFT and of OpenRLHF's forward pass."""

import json
import shutil
from copy import deepcopy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import compute_stock_scores, generate_learnable_pairs, load_small_tokenizer, save_tiny_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import prefsmith
from prefsmith import PrefsmithError, RewardModel
from prefsmith.model.pretrained import PretrainedModelLoader

PAIRS = generate_learnable_pairs(3)
CONVERSATIONS = [messages for pair in PAIRS for messages, _ in pair.conversations]
NEW_TOKEN_ID = len(load_small_tokenizer())


def save_adapter(directory, base, config, tokenizer=None, model=None, **save_options):
    """Save an adapter with random weights, and return the PEFT model."""
    torch.manual_seed(1)
    model = model or AutoModelForSequenceClassification.from_pretrained(base)
    if tokenizer:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model.config.pad_token_id = tokenizer.pad_token_id
        tokenizer.save_pretrained(directory)
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory, **save_options)
    return model


def create_lora_config(**options):
    return peft.LoraConfig(**{"task_type": "SEQ_CLS", "target_modules": "all-linear"} | options)


def compute_peft_rewards(model, tokenizer=None):
    inputs = (tokenizer or load_small_tokenizer()).apply_chat_template
    rewards = [model(**inputs(messages, return_tensors="pt")).logits.item() for messages in CONVERSATIONS]
    return pytest.approx(rewards, abs=1e-4)


def compute_rewards(directory):
    return RewardModel(directory, dtype="float32").score(CONVERSATIONS)


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def create_extended_tokenizer():
    tokenizer = deepcopy(load_small_tokenizer())
    tokenizer.add_tokens(["Question "])
    return tokenizer


@pytest.mark.parametrize(
    "config",
    [
        create_lora_config(use_dora=True, use_rslora=True, modules_to_save=["norm"]),
        pytest.param(peft.IA3Config(task_type="SEQ_CLS"), marks=pytest.mark.slow),
        peft.LoKrConfig(target_modules=["q_proj"], modules_to_save=["score"]),
    ],
    ids=["dora", "ia3", "lokr"],
)
def test_adapter_rewards_match_peft(tmp_path, tiny_base, config):
    expected = compute_peft_rewards(save_adapter(tmp_path, tiny_base, config))
    assert compute_rewards(tmp_path) == expected


def test_adapter_without_head_uses_head_of_its_base(tmp_path, tiny_reward_model):
    model = save_adapter(
        tmp_path, tiny_reward_model, create_lora_config(task_type=None, target_modules=["v_proj"])
    )
    assert compute_rewards(tmp_path) == compute_peft_rewards(model)


@pytest.mark.parametrize("trainable_token_indices", [None, [NEW_TOKEN_ID]])
def test_added_token_and_pad_token_are_those_of_training(tmp_path, tiny_base, trainable_token_indices):
    # This tokenizer pads with its end-of-turn token, and the base model's config with another.
    tokenizer = create_extended_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    config = create_lora_config(trainable_token_indices=trainable_token_indices)
    model = save_adapter(
        tmp_path, tiny_base, config, tokenizer, save_embedding_layers=not trainable_token_indices
    )
    assert NEW_TOKEN_ID in tokenizer.apply_chat_template(CONVERSATIONS[0]).input_ids
    assert compute_rewards(tmp_path) == compute_peft_rewards(model, tokenizer)


def test_training_continues_from_adapter(tmp_path, tiny_base):
    expected = compute_peft_rewards(save_adapter(tmp_path / "adapter", tiny_base, create_lora_config()))
    settings = {"tune": "lora", "learning_rate": 1e-9, "validation_share": 0, "dtype": "float32"}
    output = prefsmith.train(PAIRS, tmp_path / "adapter", tmp_path / "out", **settings).output
    assert compute_stock_scores(output, PAIRS).flatten().tolist() == expected


def test_chat_adapter_is_merged_for_generation_and_training_but_not_scored(tmp_path):
    base = save_tiny_model(tmp_path / "base", head=False, tie_word_embeddings=True)
    directory = tmp_path / "adapter"
    language_model = AutoModelForCausalLM.from_pretrained(base)
    model = save_adapter(directory, base, create_lora_config(task_type="CAUSAL_LM"), model=language_model)
    token_ids = torch.arange(5, 12)[None]
    expected = model.get_base_model().model(token_ids).last_hidden_state
    loader = PretrainedModelLoader(directory)
    for merged in (loader.load_language_model(torch.float32), loader.load_classifier(torch.float32, 0)):
        torch.testing.assert_close(merged.model(token_ids).last_hidden_state, expected, atol=1e-4, rtol=0)
    with pytest.raises(PrefsmithError, match="would be random"):
        RewardModel(directory)


def test_fingerprint_covers_adapter_and_base_model(tmp_path, tiny_base):
    base, directory = shutil.copytree(tiny_base, tmp_path / "base"), tmp_path / "adapter"
    save_adapter(directory, base, create_lora_config())
    fingerprints = {PretrainedModelLoader(directory).fingerprint}
    for path in (base / "config.json", directory / "adapter_config.json"):
        update_json(path, note="changed")
        fingerprints.add(PretrainedModelLoader(directory).fingerprint)
    assert len(fingerprints) == 3


def test_adapters_that_would_give_wrong_rewards_are_rejected(tmp_path, tiny_base):
    def assert_rejected(message):
        with pytest.raises(PrefsmithError, match=message):
            RewardModel(directory)
        shutil.rmtree(directory)

    directory = tmp_path / "adapter"
    for dropped_key, message in (("score", "would be random"), ("layers.1", "do not match its base model")):
        save_adapter(directory, tiny_base, create_lora_config())
        path = directory / "adapter_model.safetensors"
        save_file({key: weight for key, weight in load_file(path).items() if dropped_key not in key}, path)
        assert_rejected(message)
    model = AutoModelForSequenceClassification.from_pretrained(tiny_base, num_labels=2)
    save_adapter(directory, tiny_base, create_lora_config(), model=model)
    assert_rejected("not a one-label reward model")
    tokenizer = create_extended_tokenizer()
    save_adapter(directory, tiny_base, create_lora_config(), tokenizer, save_embedding_layers=False)
    assert_rejected(f"adds token {NEW_TOKEN_ID}")
    save_adapter(directory, tiny_base, peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2))
    assert_rejected("uses PROMPT_TUNING")
    save_adapter(directory, tiny_base, create_lora_config(layer_replication=[(0, 2), (1, 3)]))
    assert_rejected("uses layer_replication")
    for base_name in ("/moved/base", str(directory), None):
        save_adapter(directory, tiny_base, create_lora_config())
        update_json(directory / "adapter_config.json", base_model_name_or_path=base_name)
        assert_rejected("Correct base_model_name_or_path")


def compute_openrlhf_rewards(backbone, head):
    tokenizer = load_small_tokenizer()
    texts = [
        tokenizer.apply_chat_template(messages, tokenize=False).rstrip("\n") for messages in CONVERSATIONS
    ]
    states = [backbone(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, -1] for text in texts]
    return pytest.approx(head(torch.stack(states))[:, 0].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "config",
    [{"value_head_prefix": "value_head"}, pytest.param({"normalize_reward": False}, marks=pytest.mark.slow)],
)
def test_openrlhf_head_with_another_name_is_scored_and_exported(tmp_path, tiny_reward_model, config):
    directory = shutil.copytree(tiny_reward_model, tmp_path / "model")
    model = AutoModelForSequenceClassification.from_pretrained(tiny_reward_model)
    weights = {key.replace("score.", "value_head."): weight for key, weight in model.state_dict().items()}
    save_file(weights, directory / "model.safetensors")
    update_json(directory / "config.json", architectures=["RewardModel"], **config)
    expected = compute_openrlhf_rewards(model.model, model.score)
    assert compute_rewards(directory) == expected
    settings = {"learning_rate": 1e-9, "validation_share": 0, "dtype": "float32"}
    output = prefsmith.train(PAIRS, directory, tmp_path / "out", **settings).output
    assert compute_stock_scores(output, PAIRS).flatten().tolist() == expected
    assert compute_rewards(output) == expected


def test_openrlhf_adapter_with_named_head(tmp_path, tiny_base):
    model = AutoModelForSequenceClassification.from_pretrained(tiny_base)
    model.value_head = model.score
    del model.score
    config = create_lora_config(task_type=None, target_modules=["q_proj"], modules_to_save=["value_head"])
    save_adapter(tmp_path, tiny_base, config, model=model)
    (tmp_path / "config.json").write_text(json.dumps({"value_head_prefix": "value_head"}))
    assert compute_rewards(tmp_path) == compute_openrlhf_rewards(model.model, model.value_head)

"""A model with its own head gets its training input, and its own forward pass gives the reward."""

import json
import runpy
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import generate_learnable_pairs, load_small_tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig

from prefsmith import PrefsmithError, RewardModel
from prefsmith.core.settings.model import ModelSettings
from prefsmith.model.pretrained import PretrainedModelLoader

CODE_PATH = Path(__file__).with_name("custom_reward_models.py")
REMOVED_IMPORT = "from transformers.models.llama.modeling_llama import LLAMA_INPUTS_DOCSTRING\n"
PAIRS = generate_learnable_pairs(3)
CONVERSATIONS = [messages for pair in PAIRS for messages, _ in pair.conversations]
BOS_TOKEN_ID, REWARD_TOKEN_ID = 1, 7
# Each class's Auto class, its config values, and the tokens before and after its chat template.
FAMILIES = {
    "GatedRewardModel": ("AutoModelForSequenceClassification", {}, [], []),
    "TokenRewardModel": ("AutoModel", {"reward_token_id": REWARD_TOKEN_ID}, [], [REWARD_TOKEN_ID]),
    "GRewardModel": ("AutoModelForSequenceClassification", {"pad_token_id": None}, [BOS_TOKEN_ID], []),
    "ProcessRewardModel": ("AutoModel", {}, [], []),
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory, tiny_base):
    """The directory and the model of each family."""
    root_directory = tmp_path_factory.mktemp("custom")
    model_classes = runpy.run_path(str(CODE_PATH))
    tokenizer = deepcopy(load_small_tokenizer())
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", BOS_TOKEN_ID)]
    )
    results = {}
    for name, (auto_class, values, *_) in FAMILIES.items():
        directory = root_directory / name
        config = AutoConfig.from_pretrained(tiny_base, num_labels=2)
        config.update(values | {"auto_map": {auto_class: f"modeling.{name}"}, "architectures": [name]})
        torch.manual_seed(0)
        model = model_classes[name](config).eval()
        config.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        save_file(model.state_dict(), directory / "model.safetensors")
        (directory / "modeling.py").write_text(CODE_PATH.read_text() + REMOVED_IMPORT)
        results[name] = directory, model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(root_directory / "modules"))
        patch.syspath_prepend(root_directory / "modules")
        yield results


def compute_reference_rewards(model):
    *_, leading_ids, trailing_ids = FAMILIES[type(model).__name__]
    rewards = []
    for messages in CONVERSATIONS:
        token_ids = load_small_tokenizer().apply_chat_template(messages).input_ids
        input_ids = torch.tensor([leading_ids + token_ids + trailing_ids])
        output = model(input_ids, torch.ones_like(input_ids))
        rewards.append((output[-1] if isinstance(output, tuple) else [*output.values()][-1]).item())
    return rewards


@pytest.mark.parametrize("name", list(FAMILIES)[:3])
def test_rewards_are_those_of_the_models_own_forward_pass(checkpoints, name):
    directory, model = checkpoints[name]
    expected = compute_reference_rewards(model)
    reward_model = RewardModel(directory, trust_remote_code=True, dtype="float32")
    assert reward_model.score(CONVERSATIONS) == pytest.approx(expected, abs=1e-4)
    rewards = torch.tensor(
        RewardModel(directory, trust_remote_code=True, dtype="bfloat16").score(CONVERSATIONS)
    )
    assert rewards.tolist() == pytest.approx(expected, abs=0.1)
    assert not rewards.equal(rewards.bfloat16().float())
    with pytest.raises(PrefsmithError, match=rf"modeling\.{name}.*give --trust-remote-code"):
        RewardModel(directory)
    with pytest.raises(PrefsmithError, match="can score but not train"):
        PretrainedModelLoader(directory, ModelSettings(trust_remote_code=True)).load_classifier("auto", 0)


def test_output_without_one_reward_per_sequence_is_rejected(checkpoints):
    with pytest.raises(PrefsmithError, match="does not return one reward per sequence"):
        RewardModel(checkpoints["ProcessRewardModel"][0], trust_remote_code=True)


def test_random_or_ignored_head_is_rejected(checkpoints, tiny_reward_model, tmp_path):
    def assert_rejected(source_directory, message, dropped_key=None, added_key=None, **config):
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        shutil.copytree(source_directory, directory)
        weights = load_file(directory / "model.safetensors")
        weights.pop(dropped_key, None)
        save_file(
            weights | ({added_key: torch.ones(1)} if added_key else {}), directory / "model.safetensors"
        )
        config_path = directory / "config.json"
        config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config))
        with pytest.raises(PrefsmithError, match=message):
            RewardModel(directory, trust_remote_code=True)

    directory = checkpoints["GRewardModel"][0]
    assert_rejected(directory, r"lacks weights, such as v_head\.2\.weight", dropped_key="v_head.2.weight")
    assert_rejected(directory, r"head weights, such as v_head\.0\.bias", auto_map={})
    assert_rejected(tiny_reward_model, r"head weights, such as score\.bias", added_key="score.bias")

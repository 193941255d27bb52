"""`RewardModel`, the in-process scoring API."""

import json
import shutil

import pytest
from support import compute_stock_scores, make_assistant_message, make_pair, make_user_message

from prefsmith import PrefsmithError, RewardModel, train

RESPONSES = ["Yes.", "No, never.", "Perhaps so.", "Yes."]
CUSTOM_MODEL_CODE = """
from torch.nn import Linear
from transformers import LlamaConfig, LlamaForSequenceClassification, LlamaModel, LlamaPreTrainedModel

class Config(LlamaConfig):
    model_type = "custom"

class Model(LlamaForSequenceClassification):
    config_class = Config

    def __init__(self, config):
        LlamaPreTrainedModel.__init__(self, config)
        self.num_labels = 1
        self.model = LlamaModel(config)
        self.score = Linear(config.hidden_size, 1, bias=False)
        self.post_init()
"""


@pytest.fixture(scope="module")
def expected_rewards(tiny_reward_model):
    pairs = [make_pair("Well?", response) for response in RESPONSES]
    return pytest.approx(compute_stock_scores(tiny_reward_model, pairs)[:, 0].tolist(), abs=1e-4)


def make_conversation(response, prompt="Well?"):
    return [make_user_message(prompt), make_assistant_message(response)]


def test_score_matches_transformers_and_rejects_invalid_conversations(tiny_reward_model, expected_rewards):
    model = RewardModel(tiny_reward_model, dtype="float32", max_tokens=100)
    assert model.score(map(make_conversation, RESPONSES)) == expected_rewards
    assert model.score_responses("Well?", RESPONSES) == expected_rewards
    assert model.score([]) == []
    for conversations, message in (
        (make_conversation("Yes."), "not a list of messages"),
        ([[make_user_message("Well?")]], "does not end with the assistant"),
        ([make_conversation("word " * 200)], "over the limit of 100 tokens"),
    ):
        with pytest.raises(PrefsmithError, match=message):
            model.score(conversations)


def test_custom_model_code_requires_trust_remote_code(
    tmp_path, tiny_reward_model, expected_rewards, monkeypatch
):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model_directory = shutil.copytree(tiny_reward_model, tmp_path / "custom")
    (model_directory / "custom.py").write_text(CUSTOM_MODEL_CODE)
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForSequenceClassification": "custom.Model"}
    config_path = model_directory / "config.json"
    config = json.loads(config_path.read_text()) | {"model_type": "custom", "auto_map": auto_map}
    config_path.write_text(json.dumps(config))
    with pytest.raises(PrefsmithError, match="give --trust-remote-code"):
        RewardModel(model_directory)
    settings = {"trust_remote_code": True, "dtype": "float32"}
    trained_model = train(
        [make_pair()], model_directory, tmp_path / "out", learning_rate=1e-9, **settings
    ).output
    assert RewardModel(trained_model, **settings).score_responses("Well?", RESPONSES) == expected_rewards

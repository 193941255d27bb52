"""The standalone reward file, the policy for unscorable rollouts, and the metrics of an RL run."""

import json
import math
import os
import pickle
import shutil
import subprocess
import sys

import httpx
import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import generate_learnable_pairs, make_assistant_message, make_user_message, run_cli
from transformers import AutoTokenizer

import prefsmith
from prefsmith import PrefsmithError, RewardClient, RewardFunction, compute_score
from prefsmith.settings import ReadSettings, ServeSettings

OVERLONG = "word " * 2000
SERVER_FLOOR = -7.5
# Loads the file as verl does, without adding it to sys.modules, and makes the calls of verl and TRL.
TRAINER_SCRIPT = """
import importlib.util, json, pickle, sys
path, url = sys.argv[1:]
spec = importlib.util.spec_from_file_location("custom_module", path)
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
info = {"prompt": "Well?", "num_turns": None}
responses = ["Yes.", "word " * 2000]
single = [module.compute_score("source", text, None, info, url=url, unscorable=-3) for text in responses]
batch = module.compute_scores(
    data_sources=[0, 0], solution_strs=responses, ground_truths=[0, 0], extra_infos=[info] * 2, url=url
)
sys.modules[spec.name] = module
function = pickle.loads(pickle.dumps(module.RewardFunction(url, unscorable="skip")))
print(json.dumps([single, batch, function(prompts=["Well?"] * 2, completions=responses)]))
"""


@pytest.fixture(scope="module")
def server(tiny_reward_model):
    with prefsmith.serve(
        tiny_reward_model, port=0, dtype="float32", unscorable=SERVER_FLOOR
    ) as running_server:
        yield running_server


@pytest.fixture(scope="module")
def expected_reward(server):
    return pytest.approx(RewardClient(server.url).score_responses("Well?", ["Yes."])[0], abs=1e-4)


def find_oldest_interpreter():
    for minor_version in range(10, sys.version_info.minor):
        path = shutil.which(
            f"python3.{minor_version}", path=os.pathsep.join([*os.get_exec_path(), os.defpath])
        )
        # A version manager's shim exists even if its interpreter is not enabled.
        if path and subprocess.run([path, "-V"], capture_output=True).returncode == 0:
            return path
    return sys.executable


def read_metrics(server):
    """Return each sample's value by its name and label values."""
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
    return {
        (sample.name.removeprefix("prefsmith_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_downloaded_file_runs_on_oldest_interpreter_without_packages(server, expected_reward, tmp_path):
    path = tmp_path / "prefsmith_reward.py"
    path.write_bytes(httpx.get(f"{server.url}/prefsmith_reward.py").content)
    output = subprocess.check_output(
        [find_oldest_interpreter(), "-IS", "-c", TRAINER_SCRIPT, path, server.url]
    )
    assert json.loads(output) == [[expected_reward, substitute] for substitute in (-3, SERVER_FLOOR, None)]


def test_arrays_from_pandas_get_the_same_rewards_in_process(server, tiny_reward_model, tmp_path):
    pairs = generate_learnable_pairs(3)
    pd.DataFrame({"prompt": pair.prompt, "chosen": pair.chosen} for pair in pairs).to_parquet(
        tmp_path / "rows"
    )
    frame = pd.read_parquet(tmp_path / "rows")
    assert isinstance(frame.prompt[0], np.ndarray)
    expected = pytest.approx(
        RewardClient(server.url).score(pair.prompt + pair.chosen for pair in pairs), abs=1e-4
    )
    for function in (RewardFunction(server.url), RewardFunction(tiny_reward_model, dtype="float32")):
        assert function(prompts=list(frame.prompt), completions=list(frame.chosen)) == expected


@pytest.mark.parametrize(("policy", "substitute"), [("skip", None), (0, 0)])
@pytest.mark.parametrize("is_remote", [True, False])
def test_unscorable_rollouts_get_the_substitute_and_are_counted(
    server, tiny_reward_model, expected_reward, caplog, is_remote, policy, substitute
):
    model, settings = (server.url, {}) if is_remote else (tiny_reward_model, {"dtype": "float32"})
    function = RewardFunction(model, unscorable=policy, **settings)
    tool_call = [make_assistant_message("") | {"tool_calls": [{"function": {"name": "f", "arguments": {}}}]}]
    rewards = function(["Well?"] * 4, [OVERLONG, "Yes.", tool_call, "\ud83d"])
    assert rewards == [substitute, expected_reward, substitute, substitute]
    assert function(["Well?"], [OVERLONG]) == [substitute]
    assert function.unscorable_counts == {"too_long": 2, "template_refused": 1, "not_text": 1}
    assert "3 of 4 rollouts could not be scored" in caplog.text and "word" not in caplog.text
    assert function(["Well?"] * 2, ["Yes."] * 2, images=[["a.png"], []]) == [substitute, expected_reward]
    # A malformed prompt is an error in the data set, which every rollout would repeat.
    with pytest.raises(PrefsmithError, match="Conversation 2: its prompt has no messages"):
        function(["Well?", []], [OVERLONG, "Yes."])


def test_loaded_model_accepts_the_same_rollouts_as_the_server(server, tiny_reward_model):
    model = prefsmith.RewardModel(tiny_reward_model, dtype="float32")
    function = RewardFunction(model)
    completions = [
        *("4", 4, make_assistant_message("4"), [make_assistant_message(4)], [{"from": "gpt", "value": "4"}]),
        [{"role": "assistant", "reasoning_content": "Truncated"}],
        [{"role": "assistant"}],
    ]
    expected = pytest.approx(RewardFunction(server.url)(["Well?"] * 7, completions), abs=1e-4)
    for local_function in (function, pickle.loads(pickle.dumps(function))):
        assert local_function(["Well?"] * 7, completions) == expected
    assert function._model is model
    with pytest.raises(PrefsmithError, match="`policy` cannot change a loaded model"):
        RewardFunction(model, policy="other")


def test_verl_function_rejects_server_settings_and_misspelled_parameters(server, expected_reward):
    def score_rollout(**keywords):
        return compute_score(None, "Yes.", extra_info={"prompt": "Well?"}, url=server.url, **keywords)

    assert score_rollout(reward_router_address=None, reward_model_tokenizer=None) == expected_reward
    advice_by_name = dict.fromkeys(
        ServeSettings.model_fields.keys() - {"unscorable", *ReadSettings.model_fields}, "prefsmith serve"
    )
    for name, advice in (advice_by_name | {"unscoreable": "`unscorable`", "server_url": "`url`"}).items():
        with pytest.raises(PrefsmithError, match=f"`{name}`.*{advice}"):
            score_rollout(**{name: 1})


def test_server_floor_applies_to_trainer_routes_but_not_to_reward_client(server, expected_reward):
    def post_json(route, **body):
        return httpx.post(server.url + route, json=body).json()

    key = ("unscorable_conversations_total", "floor", "too_long")
    initial_count = read_metrics(server).get(key, 0)
    messages = [make_user_message("Well?"), make_assistant_message(OVERLONG)]
    assert post_json("/slime", prompt="Well?", response=OVERLONG) == SERVER_FLOOR
    assert post_json("/classify", messages=messages, use_activation=False)["data"][0]["probs"] == [
        SERVER_FLOOR
    ]
    ranking = post_json("/rank", prompt="Well?", responses=["Yes.", OVERLONG])
    assert ranking["rewards"] == [expected_reward, SERVER_FLOOR]
    assert ranking["unscorable"] == [{"index": 1, "reason": "too_long"}]
    assert read_metrics(server)[key] == initial_count + 3
    with pytest.raises(PrefsmithError, match="over the limit"):
        RewardClient(server.url).score([messages])
    with pytest.raises(PrefsmithError, match="verl cannot skip"):
        compute_score(None, "Yes.", extra_info={"prompt": "Well?"}, url=server.url, unscorable="skip")


@pytest.mark.parametrize("policy", ["none", math.nan, True])
def test_invalid_policy_is_rejected(tiny_reward_model, policy):
    with pytest.raises(PrefsmithError, match="finite number"):
        RewardFunction(tiny_reward_model, unscorable=policy)
    assert "finite number" in run_cli("serve", tiny_reward_model, "--unscorable", str(policy)).error


def test_metrics_describe_scored_responses_and_skip_applies_only_to_score_route(tiny_reward_model):
    responses = ["", "Yes.", "No, not at all.", "Perhaps. " * 20]
    prompt = [make_user_message("First?"), make_assistant_message("Earlier."), make_user_message("Well?")]
    tokenizer = AutoTokenizer.from_pretrained(tiny_reward_model)
    conversations = [
        {"prompt": prompt, "response": responses[0]},
        {"prompt": prompt, "response": [make_assistant_message(responses[1])]},
        [*prompt, make_assistant_message(responses[2])],
        tokenizer.apply_chat_template([*prompt, make_assistant_message(responses[3])], tokenize=False),
        {"prompt": prompt, "response": OVERLONG},
    ]
    with prefsmith.serve(tiny_reward_model, port=0, unscorable="skip") as server:
        assert math.isnan(read_metrics(server)["recent_reward_length_correlation",])
        reply = (
            httpx.post(f"{server.url}/score", json={"conversations": conversations}).raise_for_status().json()
        )
        assert httpx.post(f"{server.url}/slime", json=conversations[-1]).status_code == 422
        metrics = read_metrics(server)
    *rewards, skipped_reward = reply["rewards"]
    lengths = list(map(len, responses))
    assert skipped_reward is None and metrics["reward_count",] == 4
    assert metrics["reward_bucket", "0.0"] == sum(reward <= 0 for reward in rewards)
    assert metrics["response_characters_sum",] == sum(lengths)
    assert metrics["response_characters_bucket", "0.0"] == 1
    assert metrics["recent_reward_mean",] == pytest.approx(np.mean(rewards))
    assert metrics["recent_reward_stddev",] == pytest.approx(np.std(rewards, ddof=1))
    assert metrics["recent_reward_length_correlation",] == pytest.approx(np.corrcoef(rewards, lengths)[0, 1])

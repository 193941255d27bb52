"""The reward server's routes, called with the requests that each trainer sends."""

import base64
import math
import pickle
import re
import struct
import subprocess
import sys

import httpx
import numpy as np
import pytest
from datasets import Dataset
from support import SMOL, generate_learnable_pairs, make_pair, make_user_message, read_jsonl, run_cli
from transformers import AutoTokenizer

import prefsmith
from prefsmith import PrefsmithError, RewardClient, RewardFunction, RewardModel, compute_score

PAIR = make_pair("Wie geht's? 你好", "Gut.\n\nUnd dir?", "Nein.")
CONVERSATIONS = [messages for messages, _ in PAIR.conversations]


@pytest.fixture(scope="module")
def server(tiny_reward_model):
    with prefsmith.serve(tiny_reward_model, port=0, dtype="float32") as running_server:
        yield running_server


@pytest.fixture(scope="module")
def post_json(server):
    with httpx.Client(base_url=server.url) as http_client:
        yield lambda route, **body: http_client.post(route, json=body).raise_for_status().json()


@pytest.fixture(scope="module")
def expected_rewards(tiny_reward_model, tmp_path_factory):
    output = tmp_path_factory.mktemp("scored") / "out.jsonl"
    (row,) = read_jsonl(prefsmith.score(tiny_reward_model, [PAIR], output, dtype="float32").output)
    return [pytest.approx(row[name], abs=1e-4) for name in ("score_chosen", "score_rejected")]


@pytest.fixture(scope="module")
def apply_template(tiny_reward_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_reward_model)
    return lambda messages, **options: tokenizer.apply_chat_template(
        messages, **{"tokenize": False} | options
    )


def strip_bos(text):
    return text.removeprefix("<|im_start|>")


def test_native_routes_and_client_match_score_command(server, post_json, expected_rewards):
    assert post_json("/score", conversations=CONVERSATIONS)["rewards"] == expected_rewards
    assert RewardClient(server.url).score(CONVERSATIONS) == expected_rewards
    ranking = post_json("/rank", prompt=PAIR.texts[0], responses=[PAIR.texts[1], PAIR.rejected])
    assert ranking["rewards"] == expected_rewards
    assert RewardClient(server.url).score_responses(PAIR.prompt, PAIR.texts[1:]) == expected_rewards
    assert ranking["order"][0] == np.argmax(ranking["rewards"])
    assert ranking["tokens"] > 50


def test_vllm_routes_return_raw_or_sigmoid_rewards(post_json, expected_rewards, apply_template):
    def request_values(route="/classify", key="probs", **body):
        return [item[key][0] for item in post_json(route, model="any", **body)["data"]]

    texts = list(map(apply_template, CONVERSATIONS))
    token_ids = [apply_template(messages, tokenize=True, return_dict=False) for messages in CONVERSATIONS]
    assert request_values(input=strip_bos(texts[0]), use_activation=False) == expected_rewards[:1]
    text_rewards = request_values(input=texts, activation=False)
    assert text_rewards == request_values(input=token_ids, use_activation=False) == expected_rewards
    assert request_values(input=token_ids[1][1:], use_activation=False) == expected_rewards[1:]
    values = request_values(
        "/pooling", "data", messages=CONVERSATIONS[0], task="classify", use_activation=False
    )
    assert values == expected_rewards[:1]
    for probabilities in (request_values(input=texts), request_values("/pooling", "data", input=texts)):
        logits = [math.log(probability / (1 - probability)) for probability in probabilities]
        assert logits == expected_rewards
    response_body = post_json("/classify", messages=CONVERSATIONS[0])
    assert response_body["usage"]["prompt_tokens"] == len(token_ids[0])
    assert {"id", "object", "created", "model"} < set(response_body)
    assert set(response_body["data"][0]) == {"index", "label", "probs", "num_classes"}


def test_sglang_routes_return_raw_rewards(post_json, expected_rewards, apply_template):
    texts = [strip_bos(apply_template(messages)) for messages in CONVERSATIONS]
    entries = post_json("/classify", model="m", text=texts)
    assert [entry["embedding"][0] for entry in entries] == expected_rewards
    assert post_json("/classify", text=texts[0])["embedding"] == expected_rewards[:1]
    reward = post_json("/v1/embeddings", model="m", input=texts[0])["data"][-1]["embedding"][-1]
    assert reward == expected_rewards[0]
    response_body = post_json("/v1/embeddings", input=texts[0], encoding_format="base64")
    encoded_embedding = response_body["data"][0]["embedding"]
    assert struct.unpack("<f", base64.b64decode(encoded_embedding))[0] == expected_rewards[0]


def test_openrlhf_and_slime_routes_return_raw_rewards(post_json, expected_rewards, apply_template):
    prompt = apply_template(PAIR.prompt, add_generation_prompt=True)
    response = PAIR.texts[1] + "<|im_end|>"
    response_body = post_json("/get_reward", query=[prompt + response], prompts=[prompt], labels=[None])
    assert response_body["rewards"] == response_body["scores"] == expected_rewards[:1]
    texts = list(map(apply_template, CONVERSATIONS))
    assert post_json("/get_reward", query=texts, prompts=[], labels=[])["rewards"] == expected_rewards
    assert post_json("/get_reward", query=[], prompts=[], labels=[])["rewards"] == []
    assert post_json("/slime", prompt=prompt, response=response, label=None) == expected_rewards[0]
    for unrendered_prompt in (PAIR.prompt, PAIR.texts[0]):
        reward = post_json("/slime", prompt=unrendered_prompt, response=PAIR.texts[1], label="4")
        assert reward == expected_rewards[0]


def test_trailing_stop_token_is_stripped_from_the_response(post_json, expected_rewards, apply_template):
    response = PAIR.texts[1] + "<|im_end|>"
    assert post_json("/slime", prompt=PAIR.prompt, response=response) == expected_rewards[0]
    for prompt in (PAIR.prompt, apply_template(PAIR.prompt, add_generation_prompt=True)):
        assert post_json("/rank", prompt=prompt, responses=[response])["rewards"] == expected_rewards[:1]


def test_text_in_policy_template_is_accepted_only_with_policy_setting(
    server, tiny_reward_model, tmp_path, expected_rewards
):
    tokenizer = AutoTokenizer.from_pretrained(SMOL, eos_token="</s>")
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"
        "{{ '[assistant] ' if add_generation_prompt else '' }}"
    )
    tokenizer.save_pretrained(tmp_path)
    body = {"query": [tokenizer.apply_chat_template(messages, tokenize=False) for messages in CONVERSATIONS]}
    rejected_response = httpx.post(f"{server.url}/get_reward", json=body)
    assert rejected_response.status_code == 422
    assert "--policy" in rejected_response.json()["error"]["message"]
    with prefsmith.serve(tiny_reward_model, port=0, dtype="float32", policy=tmp_path) as policy_server:
        assert httpx.post(f"{policy_server.url}/get_reward", json=body).json()["rewards"] == expected_rewards


def test_separate_requests_reuse_a_cached_prompt(server, post_json):
    def read_shared_token_count():
        metrics_text = httpx.get(f"{server.url}/metrics").text
        return float(re.search(r"\nprefsmith_shared_tokens_total (\S+)", metrics_text)[1])

    initial_count = read_shared_token_count()
    for index in range(4):
        post_json("/slime", prompt="word " * 500, response=f"{index}!")
    assert 3 * 500 < read_shared_token_count() - initial_count < 3 * 500 + 4 * 40


@pytest.mark.parametrize("is_remote", [True, False])
def test_reward_function_accepts_trl_arguments_and_is_picklable(
    server, tiny_reward_model, expected_rewards, apply_template, is_remote
):
    reward_function = (
        RewardFunction(server.url) if is_remote else RewardFunction(tiny_reward_model, dtype="float32")
    )
    ignored_arguments = {"completion_ids": [[1], [2]], "trainer_state": None}
    rewards = reward_function(
        prompts=[PAIR.prompt] * 2, completions=[PAIR.chosen, PAIR.rejected], **ignored_arguments
    )
    assert rewards == expected_rewards
    pickled_function = pickle.dumps(reward_function)
    reward_function = pickle.loads(pickled_function)
    prompts = [PAIR.texts[0], apply_template(PAIR.prompt, add_generation_prompt=True)]
    assert reward_function(prompts=prompts, completions=PAIR.texts[1:]) == expected_rewards
    assert reward_function.__name__ == "prefsmith"
    assert len(pickled_function) < 2000
    with pytest.raises(PrefsmithError, match="over the limit of 1,024 tokens"):
        reward_function(prompts=["Hi"], completions=["word " * 2000])


def test_compute_score_accepts_verl_arguments(server, expected_rewards, monkeypatch):
    verl_arguments = {"data_source": "d", "solution_str": PAIR.texts[1], "ground_truth": None}
    reward = compute_score(**verl_arguments, extra_info={"prompt": np.array(PAIR.prompt)}, url=server.url)
    assert reward == expected_rewards[0]
    monkeypatch.setenv("PREFSMITH_URL", server.url)
    assert compute_score(**verl_arguments, extra_info={"question": PAIR.texts[0]}) == expected_rewards[0]
    with pytest.raises(PrefsmithError, match="extra_info"):
        compute_score(**verl_arguments, extra_info={"num_turns": 2})


def test_compute_score_does_not_import_torch():
    code = "import sys, prefsmith; prefsmith.compute_score; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("protocol", ["vllm", "sglang", "openrlhf"])
def test_eval_gets_local_rewards_through_each_protocol(server, tiny_reward_model, tmp_path, protocol):
    pairs = generate_learnable_pairs(4)
    prefsmith.eval(f"{tiny_reward_model}@{server.url}", pairs, output=tmp_path, protocol=protocol)
    stored_rewards = [
        score for row in read_jsonl(next((tmp_path / "scores").iterdir())) for score in row["scores"]
    ]
    conversations = [messages for pair in pairs for messages, _ in pair.conversations]
    local_rewards = RewardModel(tiny_reward_model, dtype="float32").score(conversations)
    assert stored_rewards == pytest.approx(local_rewards, abs=1e-4)


def test_curate_uses_server_as_evidence_and_stores_no_password(server, tiny_base, tmp_path):
    pool = generate_learnable_pairs(60)
    settings = {"gold": generate_learnable_pairs(60, seed=1), "tune": "head", "folds": 3}
    result = prefsmith.curate(pool, tiny_base, tmp_path, filter_model=server.url, **settings)
    assert result.findings.evidence[server.url].accuracy
    assert prefsmith.curate(tmp_path).steps_run == []
    error = run_cli("curate", tmp_path, "--filter-model", server.url.replace("//", "//:secret@")).error
    assert "PREFSMITH_API_KEY" in error
    assert "secret" not in error + (tmp_path / "workspace.json").read_text()


def test_docs_page_lists_all_routes_and_loads_no_external_resources(server):
    page = httpx.get(f"{server.url}/docs")
    schema = httpx.get(f"{server.url}/openapi.json").json()
    assert all(path in page.text for path in schema["paths"])
    assert "http" not in page.text.split("<main>")[1]
    example = schema["components"]["schemas"]["ScoreRequest"]["example"]
    assert len(httpx.post(f"{server.url}/score", json=example).json()["rewards"]) == 1


@pytest.mark.parametrize(("algorithm", "policy"), [("GRPO", SMOL), ("RLOO", None)])
def test_trl_trains_on_server_rewards(server, tiny_reward_model, tmp_path, algorithm, policy):
    import trl
    from transformers import AutoConfig, AutoModelForCausalLM

    if policy:
        model = AutoModelForCausalLM.from_pretrained(policy, dtype="float32")
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny_reward_model))
    settings = {
        "max_steps": 2,
        "num_generations": 2,
        "per_device_train_batch_size": 2,
        "max_completion_length": 5,
    }
    minimal_settings = {
        "report_to": "none",
        "save_strategy": "no",
        "bf16": False,
        "gradient_checkpointing": False,
    }
    config = getattr(trl, f"{algorithm}Config")(
        tmp_path, logging_steps=1, beta=0, use_cpu=True, **settings, **minimal_settings
    )
    local_model = RewardModel(tiny_reward_model, dtype="float32")
    initial_weight = model.model.norm.weight.clone()
    dataset = Dataset.from_list(
        [{"prompt": [make_user_message(text)]} for text in ("Tell me a story.", "Say anything.")]
    )
    reward_function = RewardFunction(server.url, unscorable="skip")

    def compute_local_rewards(prompts, completions, trainer_state, **_):
        rewards = local_model.score(
            prompt + completion for prompt, completion in zip(prompts, completions, strict=True)
        )
        if trainer_state.global_step == 1:
            # The next reward function gets this overlong rollout. Generating one would take minutes.
            completions[0][0]["content"] = "word " * 2000
            rewards[0] = None
        return rewards

    trainer = getattr(trl, f"{algorithm}Trainer")(
        model,
        [compute_local_rewards, reward_function],
        config,
        dataset,
        processing_class=AutoTokenizer.from_pretrained(policy or tiny_reward_model),
    )
    trainer.train()
    step_logs = [log for log in trainer.state.log_history if "rewards/prefsmith/mean" in log]
    expected_means = [log["rewards/compute_local_rewards/mean"] for log in step_logs]
    assert [log["rewards/prefsmith/mean"] for log in step_logs] == pytest.approx(expected_means, abs=1e-4)
    assert [log["rewards/prefsmith/unscorable"] for log in step_logs] == [0, 0.5]
    assert reward_function.unscorable_counts == {"too_long": 1} and model.model.norm.weight.isfinite().all()
    assert not initial_weight.equal(model.model.norm.weight)


@pytest.mark.parametrize("fields", [{"images": ["a.png"]}, {"audio": object()}, {"file": "a.mp4"}])
def test_media_fields_beside_prompt_and_response_are_rejected(server, tiny_reward_model, fields):
    ((name, value),) = fields.items()
    rollout = {"prompt": "Which door?", "response": "Left."}
    message = f"`{name}` holds an image or other media"
    for scorer in (RewardClient(server.url), RewardModel(tiny_reward_model)):
        with pytest.raises(PrefsmithError, match=f"Conversation 2 cannot be scored: {message}"):
            scorer.score([rollout, rollout | fields])
    with pytest.raises(PrefsmithError, match=f"Conversation 2 cannot be scored: {message}"):
        RewardFunction(server.url)(prompts=["A?", "B?"], completions=["a", "b"], **{name: [None, value]})
    with pytest.raises(PrefsmithError, match=message):
        compute_score(None, "Left.", extra_info=rollout | fields, url=server.url)


def test_score_route_rejects_only_fields_that_hold_media(server, post_json):
    rollout = {"prompt": "Which door?", "response": "Left."}
    reply = httpx.post(f"{server.url}/score", json={"conversations": [rollout | {"images": ["a.png"]}]})
    assert reply.status_code == 422 and "`images`" in reply.text
    expected = pytest.approx(post_json("/score", conversations=[rollout])["rewards"], abs=1e-4)
    fields = {"images": [], "image": None, "file": "a.py", "answer": 3}
    assert post_json("/score", conversations=[rollout | fields])["rewards"] == expected
    columns = {name: [value] for name, value in fields.items()}
    assert RewardFunction(server.url)(["Which door?"], ["Left."], **columns) == expected


def test_responses_that_differ_only_in_an_omitted_field_are_scored_but_not_ranked(server, tiny_reward_model):
    responses = [[{"role": "assistant", "content": "5", "reasoning_content": text}] for text in "ab"]
    reply = httpx.post(f"{server.url}/rank", json={"prompt": "2 + 3?", "responses": responses})
    assert reply.status_code == 422 and "differ only in reasoning_content" in reply.text
    for scorer in (RewardClient(server.url), RewardModel(tiny_reward_model)):
        with pytest.raises(PrefsmithError, match="differ only in reasoning_content"):
            scorer.score_responses("2 + 3?", responses)
        assert len(scorer.score_responses("2 + 3?", [responses[0]] * 2)) == 2
        assert len(scorer.score_responses("2 + 3?", [*responses, "6"])) == 3
    first_reward, second_reward = RewardFunction(server.url)(["2 + 3?"] * 2, responses)
    assert first_reward == second_reward

"""Models that were trained elsewhere get their training input and pooling. transformers is the reference."""

import json
import os
import shutil
import stat
from copy import deepcopy
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from support import (
    compute_stock_scores,
    generate_learnable_pairs,
    load_small_tokenizer,
    make_assistant_message,
    make_pair,
    make_user_message,
    read_jsonl,
    save_tiny_model,
    write_jsonl,
)
from tokenizers.processors import TemplateProcessing
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GPT2ForSequenceClassification,
)

import prefsmith
from prefsmith import Pair, PrefsmithError, RewardModel
from prefsmith.model.pretrained import PretrainedModelLoader

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAIRS = [*generate_learnable_pairs(6, seed=1, prompts=2), make_pair("Why?", "Because.", "")]
EOS_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def read_template(family):
    return (Path(trl.__file__).parent / f"chat_templates/{family}.jinja").read_text()


def save_model(directory, template, model_type="llama", adds_bos=False, **config):
    save_tiny_model(directory, model_type, **config)
    tokenizer = deepcopy(load_small_tokenizer())
    tokenizer.chat_template = template
    if adds_bos:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
        )
    (directory / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(directory)
    return directory


def update_config(directory, **values):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return directory


def get_conversations(pairs):
    return [messages for pair in pairs for messages, _ in pair.conversations]


def compute_scores(model, pairs=PAIRS):
    return torch.tensor(RewardModel(model, dtype="float32").score(get_conversations(pairs))).view(-1, 2)


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual).view(-1, 2), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module", params=["llama", "bloom"], ids=["packed", "padded"])
def trl_model(request, tmp_path_factory):
    """Trained by RewardTrainer with the Llama 3 template and no pad token, so that TRL sets pad = eos."""
    directory = tmp_path_factory.mktemp("trl")
    tokenizer = deepcopy(load_small_tokenizer())
    tokenizer.add_tokens(["<|start_header_id|>", "<|end_header_id|>"], special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": "<|eot_id|>"})
    tokenizer.chat_template, tokenizer.pad_token = read_template("llama3"), None
    save_tiny_model(directory / "base", request.param, vocab_size=len(tokenizer), pad_token_id=None)
    rows = [
        {"prompt": pair.prompt, "chosen": pair.chosen, "rejected": pair.rejected}
        for pair in generate_learnable_pairs(32)
    ]
    trainer = trl.RewardTrainer(
        AutoModelForSequenceClassification.from_pretrained(directory / "base"),
        trl.RewardConfig(
            directory, max_steps=4, learning_rate=3e-3, use_cpu=True, bf16=False, save_strategy="no"
        ),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model(directory / "model")
    last_token_id = tokenizer.apply_chat_template(make_pair().chosen).input_ids[-1]
    assert trainer.model.config.pad_token_id == last_token_id
    return directory / "model"


def test_trl_model_pools_at_last_non_pad_token(trl_model):
    expected = compute_stock_scores(trl_model, PAIRS)
    assert_close(compute_scores(trl_model), expected)
    with prefsmith.serve(trl_model, port=0, dtype="float32") as server:
        client = prefsmith.RewardClient(server.url)
        # One request for each conversation, so that later requests read the prefix cache.
        assert_close([client.score([messages])[0] for messages in get_conversations(PAIRS)], expected)


@pytest.mark.parametrize("tune", ["full", "lora", "head"])
def test_continued_training_keeps_pooling_position(trl_model, tmp_path, tune):
    # This margin is already met, so training must leave the rewards unchanged.
    pairs = [Pair(pair.prompt, pair.chosen, pair.rejected, margin=-50.0) for pair in PAIRS]
    prefsmith.train(pairs, trl_model, tmp_path / "out", tune=tune, learning_rate=1e-9, validation_share=0)
    expected = compute_stock_scores(trl_model, PAIRS)
    assert_close(compute_stock_scores(tmp_path / "out", PAIRS, "right"), expected)
    assert_close(compute_scores(tmp_path / "out"), expected)


@pytest.mark.parametrize("model_type", ["qwen3", "gpt2"])
@pytest.mark.parametrize("pad_token_id", [2, 20, None], ids=["eos", "ordinary", "none"])
def test_random_token_sequences_match_transformers(tmp_path, model_type, pad_token_id):
    save_tiny_model(tmp_path, model_type, pad_token_id=pad_token_id)
    reference_model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    model = RewardModel(tmp_path, dtype="float32")
    model.scorer.prepare_for_serving(0.01)
    rng = np.random.default_rng(0)
    for _ in range(5):
        sequences = [rng.choice([2, 20, 21], rng.integers(1, 7)).astype(np.int32) for _ in range(8)]
        expected = [
            reference_model(torch.tensor(token_ids).long()[None]).logits.item() for token_ids in sequences
        ]
        assert model.score_tokens(sequences) == pytest.approx(expected, abs=1e-4)


def test_bos_is_not_added_to_a_trained_template(tmp_path):
    save_model(tmp_path, EOS_TEMPLATE, adds_bos=True)
    assert AutoTokenizer.from_pretrained(tmp_path)("Hi").input_ids[0] == 1
    assert_close(compute_scores(tmp_path), compute_stock_scores(tmp_path, PAIRS))


@pytest.mark.parametrize(
    ("ending", "expected_ending"), [("<|im_end|>\n", "<|im_end|>"), (" END\n\n", " END <|im_end|>")]
)
def test_openrlhf_checkpoint_pools_at_final_eos_token(tmp_path, ending, expected_ending):
    template = "{% for m in messages %}{{ m.content }}" + ending + "{% endfor %}"
    directory = save_model(tmp_path / "model", template, pad_token_id=2)
    update_config(directory, architectures=["RewardModel"], value_head_prefix="score", normalize_reward=False)
    tokenizer, backbone = AutoTokenizer.from_pretrained(directory), AutoModel.from_pretrained(directory)
    head = AutoModelForSequenceClassification.from_pretrained(directory).score
    texts = [
        question["content"] + ending + answer["content"] + expected_ending
        for question, answer in get_conversations(PAIRS)
    ]
    states = [backbone(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, -1] for text in texts]
    expected = head(torch.stack(states)).detach().view(-1, 2)
    assert_close(compute_scores(directory), expected)
    prefsmith.train(PAIRS, directory, tmp_path / "out", learning_rate=1e-9, validation_share=0)
    assert_close(compute_stock_scores(tmp_path / "out", PAIRS, "left"), expected)
    assert_close(compute_scores(tmp_path / "out"), expected)


def compute_text_pair_scores(name, pairs):
    tokenizer = AutoTokenizer.from_pretrained(name)
    questions, answers = zip(
        *((question["content"], answer["content"]) for question, answer in get_conversations(pairs)),
        strict=True,
    )
    inputs = tokenizer(list(questions), list(answers), padding=True, return_tensors="pt")
    return AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits.detach().view(-1, 2)


def test_cross_encoder_gets_text_pair_and_token_type_ids(tmp_path):
    question, answer = "How many legs has a spider?", "A spider has eight legs."
    pairs = [make_pair(question, answer, "Paris is in France."), *PAIRS]
    expected = compute_text_pair_scores(CROSS_ENCODER, pairs)
    multi_turn_pair = Pair(
        [make_user_message("Hi"), make_assistant_message("Hello"), make_user_message("Why?")],
        make_pair().chosen,
        make_pair().rejected,
    )
    result = prefsmith.score(
        CROSS_ENCODER, [*pairs, multi_turn_pair], tmp_path / "out.jsonl", dtype="float32"
    )
    assert result.unscored == {"template_refused": 1}
    assert_close(
        [[row["score_chosen"], row["score_rejected"]] for row in read_jsonl(result.output)[:-1]], expected
    )

    policy_text = load_small_tokenizer().apply_chat_template(
        [make_user_message(question), make_assistant_message(answer)], tokenize=False
    )
    policy_text = policy_text[policy_text.index("<|im_start|>user") :]
    policy = save_model(tmp_path / "policy", read_template("qwen3"))
    with prefsmith.serve(CROSS_ENCODER, port=0, dtype="float32", policy=str(policy)) as server:
        client = prefsmith.RewardClient(server.url)
        assert_close(client.score_responses(question, [answer, "Paris is in France."]), expected[:1])
        assert client.score([policy_text]) == pytest.approx([expected[0, 0].item()], abs=1e-4)
        assert len(client.score_responses("a [SEP] b", ["c [SEP] d"])) == 1
        assert httpx.post(f"{server.url}/classify", json={"input": "plain text"}).status_code == 422
        with pytest.raises(PrefsmithError, match="Use --protocol vllm"):
            data = write_jsonl(tmp_path / "pairs.jsonl", pairs)
            prefsmith.eval(f"{CROSS_ENCODER}@{server.url}", data, protocol="sglang", output=tmp_path / "eval")


def test_continued_training_of_cross_encoder_keeps_text_pair_input(tmp_path):
    output = prefsmith.train(PAIRS, CROSS_ENCODER, tmp_path / "out", tune="head", validation_share=0).output
    assert_close(compute_scores(output), compute_text_pair_scores(output, PAIRS))
    assert 'tokenizer("2 + 2?", "4"' in (output / "README.md").read_text()


def test_template_that_omits_the_response_is_refused(tmp_path):
    template = "{% for m in messages if m.role in ('query', 'document') %}{{ m.content }}{% endfor %}Score:"
    with pytest.raises(PrefsmithError, match="input format"):
        RewardModel(save_model(tmp_path, template))


def test_decoder_without_template_is_refused_but_can_be_trained(tmp_path):
    directory = save_model(tmp_path / "model", None)
    with pytest.raises(PrefsmithError, match=r"input format.*chat_template\.jinja"):
        RewardModel(directory)
    output = prefsmith.train(PAIRS, directory, tmp_path / "out", tune="head", validation_share=0).output
    assert_close(compute_scores(output), compute_stock_scores(output, PAIRS))


def test_head_of_unknown_class_is_refused(tmp_path, tiny_reward_model):
    directory = update_config(shutil.copytree(tiny_reward_model, tmp_path / "model"), architectures=["Mine"])
    with pytest.raises(PrefsmithError, match=r"pooling .* unknown.*Mine"):
        RewardModel(directory)


def test_unsupported_pooling_is_refused(tmp_path, monkeypatch):
    def pool_by_mean(self, **inputs):
        output = original_forward(self, **inputs, output_hidden_states=True)
        output.logits = output.hidden_states[-1].mean(1) @ self.score.weight.T
        return output

    original_forward = GPT2ForSequenceClassification.forward
    monkeypatch.setattr(GPT2ForSequenceClassification, "forward", pool_by_mean)
    with pytest.raises(PrefsmithError, match="pooling of GPT2ForSequenceClassification is not supported"):
        compute_scores(save_tiny_model(tmp_path, "gpt2"))


def test_input_version_invalidates_caches_of_trained_models_only(tiny_base, tiny_reward_model, monkeypatch):
    base_fingerprint = PretrainedModelLoader(tiny_base).fingerprint
    trained_fingerprint = PretrainedModelLoader(tiny_reward_model).fingerprint
    monkeypatch.setattr("prefsmith.model.pretrained._TRAINED_INPUT_VERSION", 1)
    assert PretrainedModelLoader(tiny_base).fingerprint == base_fingerprint
    assert PretrainedModelLoader(tiny_reward_model).fingerprint != trained_fingerprint


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_exported_files_and_checkpoints_follow_umask(tmp_path, tiny_base, monkeypatch, umask, expected_mode):
    monkeypatch.setattr("prefsmith.training.command.remove_run_directory", lambda directory: None)
    previous_umask = os.umask(umask)
    try:
        prefsmith.train(PAIRS, tiny_base, tmp_path / "out", tune="lora", batch_size=2, checkpoint_minutes=0)
    finally:
        os.umask(previous_umask)
    paths = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != ".lock"]
    assert {".safetensors", ".distcp"} <= {path.suffix for path in paths}
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {expected_mode}

"""Sampling from a model in this process."""

import numpy as np
import pytest
import torch
from support import read_jsonl, save_tiny_language_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from prefsmith import generate
from prefsmith.model.causal_lm import Completion, LanguageModel
from prefsmith.model.sampling import BatchSampler, SamplingTask

PROMPTS = ["Why?", "A longer question about the table and the river?"]


@pytest.fixture(scope="module")
def policy_path(tmp_path_factory):
    return save_tiny_language_model(tmp_path_factory.mktemp("policy"), "llama", max_position_embeddings=128)


def create_model(model_type):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "vocab_size": 20, "initializer_range": 0.5}
    if model_type != "mamba":
        shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
    if model_type == "mistral":
        shape["sliding_window"] = 4
    config = AutoConfig.for_model(model_type, bos_token_id=1, eos_token_id=1, **shape)
    return AutoModelForCausalLM.from_config(config).eval()


def collect_samples(model, tasks, temperature, top_p=1, max_pass_tokens=None):
    samples = BatchSampler(model, {3}, max_pass_tokens).iter_samples(tasks, temperature, top_p)
    return {(sample.task_index, sample.seed_index): sample.token_ids for sample in samples}


@pytest.mark.parametrize("model_type", ["mistral", "gpt2", "bloom", "mamba"])
def test_batched_samples_match_unbatched_decoding_without_a_cache(model_type):
    model = create_model(model_type)
    prompts = [[5, 6], [7, 8, 9, 10, 11, 12], [4, 5]]
    tasks = [SamplingTask(np.array(prompt), [0, 1, 2], 6 + index) for index, prompt in enumerate(prompts)]
    samples = collect_samples(model, tasks, temperature=2)
    assert len(samples) == 9 and len(set(map(len, samples.values()))) > 2
    assert samples == collect_samples(model, tasks, temperature=2, max_pass_tokens=2)
    for (task_index, seed), token_ids in samples.items():
        prompt, rng = prompts[task_index], np.random.default_rng(seed)
        is_cut_off = len(token_ids) == tasks[task_index].max_new_tokens
        with torch.no_grad():
            logits = model(torch.tensor([prompt + token_ids])).logits[0, len(prompt) - 1 :]
        expected = [
            np.searchsorted(row, 1 - rng.random()) for row in (logits / 2).softmax(1).cumsum(1).numpy()
        ]
        assert expected[:-1] == token_ids and (is_cut_off or expected[-1] == 3)


def test_token_frequencies_match_the_nucleus():
    model = create_model("mistral")
    with torch.no_grad():
        probabilities = (model(torch.tensor([[5]])).logits[0, -1] / 2).softmax(0).numpy()
    order = np.argsort(-probabilities)
    probabilities[order[np.searchsorted(probabilities[order].cumsum(), 0.7) + 1 :]] = 0
    samples = collect_samples(model, [SamplingTask(np.array([5]), range(2000), 1)], temperature=2, top_p=0.7)
    counts = np.bincount([(token_ids or [3])[0] for token_ids in samples.values()], minlength=20)
    assert np.array_equal(counts > 0, probabilities > 0)
    assert counts / 2000 == pytest.approx(probabilities / probabilities.sum(), abs=0.03)


def test_greedy_response_matches_transformers(policy_path, tmp_path):
    options = {"temperature": 0, "max_reply_tokens": 6, "dtype": "float32"}
    result = generate([*PROMPTS, "table " * 200], policy_path, tmp_path / "out.jsonl", **options)
    assert (result.dropped, result.cut_off) == ({"too_long": 1}, 2)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(policy_path),
        AutoModelForCausalLM.from_pretrained(policy_path),
    )
    for row in read_jsonl(result.output):
        inputs = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_tensors="pt")
        token_ids = model.generate(**inputs, max_new_tokens=6)[0, -6:]
        assert row["responses"][0]["content"] == tokenizer.decode(token_ids, skip_special_tokens=True)


def test_extended_run_equals_a_single_run(policy_path, tmp_path):
    options = {"max_reply_tokens": 5, "dtype": "float32"}
    generate(PROMPTS[:1], policy_path, tmp_path / "extended.jsonl", samples=2, **options)
    extended = generate(PROMPTS, policy_path, tmp_path / "extended.jsonl", samples=3, **options)
    single = generate(PROMPTS, policy_path, tmp_path / "single.jsonl", samples=3, **options)
    assert read_jsonl(extended.output) == read_jsonl(single.output)
    assert extended.responses == next(iter(extended.spent.values())).calls == 6


def test_reasoning_and_tool_calls_are_separated_from_the_content(policy_path, tmp_path, monkeypatch):
    texts = [
        '<think>Hmm.</think>\n\nAdding.\n<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>',
        "<tool_call>{broken</tool_call><|im_start|>",
    ]
    completions = [(0, index, Completion(text, 9, True)) for index, text in enumerate(texts)]
    monkeypatch.setattr(LanguageModel, "iter_samples", lambda *_: iter(completions))
    rows = [{"prompt": "Add.", "tools": [{"name": "add"}]}]
    valid, malformed = read_jsonl(generate(rows, policy_path, tmp_path / "out.jsonl", samples=2).output)[0][
        "responses"
    ]
    assert (valid["reasoning_content"], valid["content"]) == ("Hmm.", "Adding.")
    assert valid["tool_calls"] == [{"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}]
    assert malformed["content"] == "<tool_call>{broken</tool_call>"

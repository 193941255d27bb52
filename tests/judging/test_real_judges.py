"""Real models as judges, in process and behind `transformers serve`. SmolLM2's accuracy is at chance."""

import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import torch
from sheet_filling import fill_sheet
from support import SMOL, generate_learnable_pairs, make_pair, read_jsonl, save_tiny_language_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefsmith import PrefsmithError, curate, judge, read_pairs
from prefsmith.core.settings.model import ModelSettings
from prefsmith.judging.response_schemas import Attributes
from prefsmith.model.causal_lm import LanguageModel
from prefsmith.model.pretrained import PretrainedModelLoader

POOL = generate_learnable_pairs(60)
GOLD = generate_learnable_pairs(28, seed=1)


@pytest.fixture(scope="module")
def short_prompts(tmp_path_factory):
    """A directory of short templates, because the built-in ones would take minutes on a CPU."""
    directory = tmp_path_factory.mktemp("prompts")
    (directory / "verdict.txt").write_text("{{ conversation }}\n1: {{ first }}\n2: {{ second }}")
    (directory / "attributes.txt").write_text("{{ conversation }} {{ first }} {{ second }}")
    return directory


@pytest.fixture(scope="module")
def served_judge_spec():
    """The `--judge` value of SmolLM2 behind `transformers serve`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", SMOL, "--dtype", "float32"]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as process:
        try:
            for _ in range(1200):
                with suppress(httpx.HTTPError):
                    if process.poll() is not None or httpx.get(f"http://127.0.0.1:{port}/health").is_success:
                        break
                time.sleep(0.1)
            yield f"{SMOL}@http://127.0.0.1:{port}/v1,explain=no,reply=4,concurrency=2"
        finally:
            process.kill()


@pytest.mark.parametrize("backend", ["served", "in process"])
def test_real_judge_at_chance_changes_no_label_in_two_rounds(
    backend, request, tmp_path, tiny_base, short_prompts
):
    spec = request.getfixturevalue("served_judge_spec") if backend == "served" else f"{SMOL},reply=4"
    result = judge(POOL[:1], spec, tmp_path / "out.jsonl", dtype="float32")
    (spent,) = result.spent.values()
    assert spent.calls == 2 and spent.tokens_in > 500 and not result.next_step

    workspace = tmp_path / "workspace"
    settings = {
        "tune": "head",
        "dtype": "float32",
        "folds": 3,
        "examples": 0,
        "measure_on": 20,
        "queue_size": 1,
    }
    settings |= {"gold": GOLD, "judge": spec, "prompts": short_prompts, "rounds": 2}
    if backend == "served":
        # Only the in-process judge gives a verdict without generating its tokens.
        with pytest.raises(PrefsmithError, match="cut off at 4 tokens"):
            curate(POOL, tiny_base, workspace, **settings)
        return
    curation = curate(POOL, tiny_base, workspace, **settings)
    for round_number in (1, 2):
        assert not curation.finished
        fill_sheet(workspace / f"queue/round-{round_number}.xlsx")
        curation = curate(workspace)
    (report,) = curation.status.judges
    assert (report.gold_pairs, report.weight) == (20, 0) and curation.gold_pairs == 21 + 2
    assert not curation.status.labels["silver"]
    true_winners = {pair.id: pair.winner for pair in (*POOL, *GOLD)}
    assert all(pair.winner == true_winners[pair.id] for pair in read_pairs(curation.curated))


@pytest.mark.parametrize("model_type", ["smol", "qwen3", "gemma2", "granite", "bloom"])
def test_verdict_probability_matches_transformers(model_type, tmp_path):
    name = SMOL if model_type == "smol" else save_tiny_language_model(tmp_path, model_type)
    texts = ["Is 2 + 2 four? Candidate 1: yes. Candidate 2: no.", "Is 2 + 2 four? Candidate 1: no way."]
    model_loader = PretrainedModelLoader(name)
    language_model = LanguageModel(model_loader, ModelSettings(dtype="float32", device="cpu"))
    probabilities = language_model.compute_answer_probabilities(
        list(map(model_loader.renderer.encode_question, texts)),
        ['{"better": "Candidate 1"}', '{"better": "Candidate 2"}'],
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    for text, actual in zip(texts, probabilities, strict=True):
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
        with torch.no_grad():
            logits = model(**tokenizer(chat + '{"better": "Candidate ', return_tensors="pt")).logits[0, -1]
        expected = logits[tokenizer.convert_tokens_to_ids(["1", "2"])].softmax(0)
        assert torch.allclose(actual, expected, atol=1e-4)


def test_constrained_decoding_is_valid_and_independent_of_batch(tmp_path):
    model = save_tiny_language_model(tmp_path / "model", "llama")
    pairs = [make_pair("Hi"), make_pair("A longer question " * 20)]
    batched_rows = read_jsonl(
        judge(pairs, model, tmp_path / "both.jsonl", attributes=True, dtype="float32").output
    )
    single_rows = read_jsonl(
        judge(pairs[:1], model, tmp_path / "one.jsonl", attributes=True, dtype="float32").output
    )
    assert all(Attributes.parse_reply(json.dumps(row["attributes"])) for row in batched_rows)
    assert single_rows[0]["attributes"] == batched_rows[0]["attributes"] != batched_rows[1]["attributes"]
    explained = judge(pairs[:1], f"{model},explain=yes", tmp_path / "explained.jsonl")
    assert not explained.abstained.keys() & {"unreadable", "cut_off"}
    assert next(iter(explained.spent.values())).tokens_out > 100


def test_overlong_pair_abstains_and_classifier_model_is_rejected(tmp_path, tiny_reward_model):
    model = save_tiny_language_model(tmp_path / "model", "llama")
    result = judge([make_pair("word " * 3000), make_pair()], model, tmp_path / "out.jsonl")
    assert result.abstained["too_long"] == 1
    with pytest.raises(PrefsmithError, match="is a classifier"):
        judge([make_pair()], tiny_reward_model, tmp_path / "out.jsonl")

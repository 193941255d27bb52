"""Test data builders, tiny models and CLI runners that several test modules share."""

import json
import os
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE, WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)
from typer.testing import CliRunner

from prefsmith import Pair, read_pairs
from prefsmith.cli.commands import app
from prefsmith.model.generic_classifier import create_random_classifier

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFSMITH = [sys.executable, "-m", "prefsmith"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

GOOD = ["great", "clear", "correct", "helpful", "kind", "useful"]
BAD = ["awful", "wrong", "rude", "vague", "useless", "false"]
NEUTRAL = ["table", "river", "green", "seven", "paper", "window", "road", "cloud"]


def make_user_message(text):
    return {"role": "user", "content": text}


def make_assistant_message(text):
    return {"role": "assistant", "content": text}


def make_pair(prompt="Why?", chosen="Because.", rejected="No.", **fields):
    return Pair(
        [make_user_message(prompt)],
        [make_assistant_message(chosen)],
        [make_assistant_message(rejected)],
        **fields,
    )


def generate_learnable_pairs(count, seed=0, prompts=None):
    """Return distinct pairs whose chosen response has `GOOD` words and whose rejected one has `BAD` words.

    `prompts` is the number of distinct prompts, which defaults to `count`.
    """
    rng = random.Random(seed)

    def generate_response(words):
        return " ".join(rng.choices(NEUTRAL, k=rng.randrange(5)) + rng.choices(words, k=3))

    return [
        make_pair(
            f"Question {seed}-{index % (prompts or count)}", generate_response(GOOD), generate_response(BAD)
        )
        for index in range(count)
    ]


def generate_feedback_rows(count, seed=0, negative_interval=2):
    """Return chat logs with distinct prompts. Every `negative_interval`th has `BAD` words and is false."""
    rows = []
    for index, pair in enumerate(generate_learnable_pairs(count, seed)):
        label = index % negative_interval > 0
        rows.append({"messages": pair.prompt + (pair.chosen if label else pair.rejected), "label": label})
    return rows


def generate_text(word_count, seed):
    """Return `word_count` random six-letter words."""
    rng = random.Random(seed)
    return " ".join(
        "".join(rng.choice(letters) for letters in ("bdfgklmprst", "aeiou") * 3) for _ in range(word_count)
    )


def read_pair_texts(inputs, **settings):
    """Return the texts of each pair that has a winner."""
    return [pair.texts for pair in read_pairs(inputs, **settings)]


def write_jsonl(path, rows):
    records = (row.to_record() if isinstance(row, Pair) else row for row in rows)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@cache
def load_small_tokenizer():
    """Return SmolLM2's tokenizer with a tenth of its vocabulary, so that it loads quickly.

    Its pad token is also its end-of-turn token.
    """
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    bpe = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    required_text = " ".join([tokenizer.chat_template, "Question", *GOOD, *BAD, *NEUTRAL]).replace(" ", "Ġ")
    kept_tokens = [token for token, rank in bpe["vocab"].items() if rank < 4000 or token in required_text]
    vocabulary = {token: rank for rank, token in enumerate(kept_tokens)}
    merges = [
        (left, right) for left, right in bpe["merges"] if {left, right, left + right} <= vocabulary.keys()
    ]
    tokenizer.backend_tokenizer.model = BPE(vocabulary, merges)
    return tokenizer


def build_word_tokenizer():
    """Return a tokenizer of 1,000 tokens that needs no download."""
    special_tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokens = [*special_tokens.values(), "Hello", "Hi", *map(str, range(994))]
    backend = Tokenizer(WordLevel({token: index for index, token in enumerate(tokens)}, "<unk>"))
    backend.pre_tokenizer = Whitespace()
    chat_template = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **special_tokens)


def save_tiny_model(directory, model_type="llama", head=True, tokenizer=None, **config):
    """Save a tiny random model, with a reward head if `head`, and return `directory`."""
    tokenizer = tokenizer or load_small_tokenizer()
    default_config = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
        "num_labels": 1,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    torch.manual_seed(0)
    model_config = AutoConfig.for_model(model_type, **default_config | config)
    model = create_random_classifier(model_config) if head else AutoModel.from_config(model_config)
    # Norm weights are initialized to 1 and biases to 0, which would hide code that uses the wrong tensor.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def save_tiny_language_model(directory, model_type, **config):
    # Granite divides its logits by `logits_scaling`.
    save_tiny_model(
        directory, model_type, **{"max_position_embeddings": 2048, "logits_scaling": 0.3} | config
    )
    model_config = AutoConfig.from_pretrained(directory)
    model_config.architectures = None
    AutoModelForCausalLM.from_config(model_config).save_pretrained(directory)
    return directory


def compute_stock_scores(directory, pairs, padding_side=None):
    """Return reference rewards of shape [pairs, 2] from plain transformers.

    With `padding_side`, all conversations form one padded batch. Otherwise each is scored separately.
    """
    tokenizer = AutoTokenizer.from_pretrained(directory, padding_side=padding_side or "right")
    model = AutoModelForSequenceClassification.from_pretrained(directory, attn_implementation="eager")
    chats = [pair.prompt + response for pair in pairs for response in (pair.chosen, pair.rejected)]
    with torch.no_grad():
        logits = [
            model(**tokenizer.apply_chat_template(batch, padding=True, return_tensors="pt")).logits
            for batch in ([chats] if padding_side else [[chat] for chat in chats])
        ]
    return torch.cat(logits).view(-1, 2)


@dataclass
class Outcome:
    """The exit status and output of a CLI command."""

    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        """The parsed stdout. Asserts that the command succeeded."""
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    @property
    def error(self):
        """The error message. Asserts exit status 2, a single message and no traceback."""
        assert (self.status, self.stdout) == (2, ""), self.stderr
        assert self.stderr.count("Error:") == 1 and "Traceback" not in self.stderr
        return self.stderr.partition("Error: ")[2]


def run_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return Outcome(result.exit_code, result.stdout, result.stderr)


def run_cli_process(*arguments, **options):
    result = subprocess.run([*PREFSMITH, *map(str, arguments)], capture_output=True, text=True, **options)
    return Outcome(result.returncode, result.stdout, result.stderr)


def run_in_two_processes(*arguments, share_gpu=False):
    """Run a command on two ranks on loopback, with torchrun's environment variables. Return both outcomes.

    With fewer than two GPUs the ranks use the CPU. With `share_gpu`, both use the first GPU.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    distributed_env = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if torch.cuda.device_count() < 2 and not share_gpu:
        distributed_env["CUDA_VISIBLE_DEVICES"] = ""

    def run_rank(rank):
        rank_env = {"RANK": rank, "LOCAL_RANK": "0" if share_gpu else rank}
        return run_cli_process(
            *arguments,
            env=os.environ | distributed_env | rank_env,
            timeout=240,
        )

    with ThreadPoolExecutor(2) as executor:
        return list(executor.map(run_rank, ["0", "1"]))

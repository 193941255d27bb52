"""The models, the tokenizer and the pairs of the GPU benchmark. By default all of them are generated."""

import random
from dataclasses import dataclass
from itertools import accumulate, product
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.gpu.specs import shrink_model_spec
from benchmarks.model.speed import read_rows
from benchmarks.model.speed_jobs import save_random_model
from benchmarks.model.workload import ModelSetup
from prefsmith.core.files import write_path_atomically
from prefsmith.model.hardware import choose_device, choose_dtype

WORDS = list(map("".join, product("bdfgklmnprst", "aeiou", "bdfgklmnprst", "aeiou")))
WORD_CUMULATIVE_WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GENERATED_ROW_COUNT = 2312
# The maximum number of user turns, and the median tokens of a user and of an assistant message. These
# approximate hh-harmless and UltraFeedback.
DATA_SHAPES = {"short": (4, 10, 29), "long": (1, 125, 195)}


@dataclass(frozen=True)
class Inputs:
    """Creates each input on request. Models stay in `scratch_directory` for later sections."""

    scratch_directory: Path
    data_paths: dict[str, Path | None]  # By data set. None selects generated pairs.
    tokenizer_name: str | None
    is_miniature: bool

    def prepare_model(self, spec):
        """Return `spec`, shrunk if `is_miniature`, and the `ModelSetup` of a random model of its shape."""
        spec = shrink_model_spec(spec) if self.is_miniature else spec
        dtype = choose_dtype("auto", choose_device("auto"))
        model = self.scratch_directory / spec.name
        if not model.exists():
            name = self.tokenizer_name
            tokenizer = AutoTokenizer.from_pretrained(name) if name else train_tokenizer()
            with write_path_atomically(model) as temporary_path:
                save_random_model("qwen3", spec.shape, tokenizer, dtype, temporary_path)
        return spec, ModelSetup(model, str(dtype).removeprefix("torch."), self.scratch_directory, spec.tune)

    def load_rows(self, data_set):
        """Return the name and the shuffled rows of `data_set`."""
        rng = random.Random(0)
        if not (path := self.data_paths[data_set]):
            rows = [generate_row(*DATA_SHAPES[data_set], rng) for _ in range(GENERATED_ROW_COUNT)]
            return f"generated {data_set} pairs", rows
        rows = read_rows(path)
        rng.shuffle(rows)
        return path.name, rows


def train_tokenizer():
    """Return a byte-level BPE tokenizer in which a space and one of `WORDS` are one token."""
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(
        [" ".join(["user", "assistant", *WORDS]), "user", "assistant"],
        min_frequency=1,
        show_progress=False,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def generate_message(role, word_count, rng):
    words = rng.choices(WORDS, cum_weights=WORD_CUMULATIVE_WEIGHTS, k=word_count)
    return {"role": role, "content": " ".join(words)}


def generate_row(max_turn_count, user_word_count, assistant_word_count, rng):
    """Return a pair whose message lengths are log-normal, with the given medians."""

    def generate_turn(role):
        median_count = user_word_count if role == "user" else assistant_word_count
        return generate_message(role, 2 + int(median_count * min(6, rng.lognormvariate(0, 0.8))), rng)

    roles = ["user", "assistant"] * rng.randint(1, max_turn_count)
    return {
        "prompt": list(map(generate_turn, roles[:-1])),
        "chosen": [generate_turn("assistant")],
        "rejected": [generate_turn("assistant")],
    }

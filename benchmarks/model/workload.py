"""The input of one timed run."""

import json
from dataclasses import dataclass
from pathlib import Path

QWEN3_SHAPE = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
}
# The other families keep the depth and the proportions of a released model, at a width that a CPU can run.
_NARROW_SHAPE = {"vocab_size": 49_152, "hidden_size": 512, "num_attention_heads": 4, "num_hidden_layers": 32}
RANDOM_SHAPES = {
    "qwen3": QWEN3_SHAPE,
    "olmo3": _NARROW_SHAPE | {"intermediate_size": 1376, "num_key_value_heads": 4},
    "smollm3": _NARROW_SHAPE | {"intermediate_size": 2752, "num_key_value_heads": 1, "num_hidden_layers": 36},
    "phi3": _NARROW_SHAPE | {"intermediate_size": 1376, "num_key_value_heads": 4},
    "qwen3_moe": _NARROW_SHAPE
    | {"num_hidden_layers": 48, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128}
    | {"moe_intermediate_size": 192, "num_experts": 32, "num_experts_per_tok": 8},
    "qwen3_5_text": _NARROW_SHAPE
    | {"num_hidden_layers": 24, "intermediate_size": 1792, "num_key_value_heads": 1, "head_dim": 256}
    | {"linear_num_key_heads": 8, "linear_num_value_heads": 8},
}


@dataclass(frozen=True)
class ModelSetup:
    """The saved model that every implementation loads."""

    model: Path
    dtype: str
    scratch_directory: Path
    tune: str  # "full" or "lora".


@dataclass(frozen=True)
class Workload(ModelSetup):
    data: Path
    row_count: int

    def read_rows(self):
        return [json.loads(line) for line in self.data.read_bytes().splitlines()]


def to_conversations(rows):
    """Return one conversation for each response of each row."""
    return [
        row["prompt"] + response
        for row in rows
        for response in row.get("responses") or (row["chosen"], row["rejected"])
    ]

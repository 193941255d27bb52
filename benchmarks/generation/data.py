"""Responses that several models gave to the same prompts, with a score for each."""

import random
from collections import defaultdict
from dataclasses import dataclass

import pyarrow.parquet as pq

DATASET_NAMES = ("alpacaeval-gpt4", "zeroeval-gsm")
SMALL_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PROMPT_COUNT, RESPONSE_COUNT, MIN_RESPONSE_COUNT = 400, 8, 4
# Of a prompt with one response. Longer ones would exceed SMALL_MODEL's token limit.
MAX_CHARACTER_COUNT = 1200


@dataclass(frozen=True)
class RecordedResponse:
    text: str
    model: str
    score: float  # AlpacaEval: GPT-4's probability that it beats the baseline. ZeroEval: 1 if it is correct.


def iter_row_responses(row):
    if "p_a" in row:
        yield RecordedResponse(row["response_b"], row["model_b"], 1 - row["p_a"])
    else:
        yield RecordedResponse(row["chosen"], row["model_chosen"], 1.0)
        yield RecordedResponse(row["rejected"], row["model_rejected"], 0.0)


def read_recorded_responses(pool_directory, name):
    """Return a fixed sample of the prompts of one of `DATASET_NAMES`, each with its distinct responses."""
    responses_by_prompt = defaultdict(dict)
    for row in pq.read_table(pool_directory / f"{name}.parquet").to_pylist():
        for response in iter_row_responses(row):
            if response.text.strip() and len(row["prompt"]) + len(response.text) <= MAX_CHARACTER_COUNT:
                responses_by_prompt[row["prompt"]][response.text] = response
    rng = random.Random(0)
    samples = [
        (prompt, rng.sample(list(responses.values()), min(RESPONSE_COUNT, len(responses))))
        for prompt, responses in responses_by_prompt.items()
        if len(responses) >= MIN_RESPONSE_COUNT
    ]
    return dict(rng.sample(samples, min(PROMPT_COUNT, len(samples))))

"""Estimates of request counts, token counts and cost, made before any request is sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

import numpy as np

from prefsmith.core.pair import Pair
from prefsmith.judging.prompt_templates import Case, append_format_instruction
from prefsmith.judging.response_cache import ReplyStore
from prefsmith.judging.response_schemas import PersonalData, Verdict
from prefsmith.judging.session import JudgeSession
from prefsmith.judging.spec import ModelSpec

_BYTES_PER_TOKEN = 4
# Typical reply lengths.
_EXPLAINED_REPLY_TOKENS = 150
_BARE_REPLY_TOKENS = 10
_ATTRIBUTES_REPLY_TOKENS = 90
_POLICY_REPLY_TOKENS = (100, 1000)
_MAX_SAMPLE_SIZE = 200
_MIN_CHUNK_SIZE = 8
_MAX_REASONING_COST_FACTOR = 20

# A usage vector holds a request count, a token count and a cost, at these indices.
_REQUESTS, _TOKENS, _COST = range(3)


@dataclass(frozen=True)
class CostEstimate:
    """Lower and upper estimates, without a deduction for stored replies.

    For judges, the lower estimate assumes that the cheapest decides every pair, and the upper that each is
    queried with its maximum number of samples. `cost` is None if a remote model has no price.
    """

    requests: tuple[int, int]
    tokens: tuple[int, int]
    cost: tuple[float, float] | None

    def __str__(self) -> str:
        cost = "${:,.2f} to ${:,.2f}".format(*self.cost) if self.cost else "at prices that were not given"
        return "{:,} to {:,} requests with about {:,} to {:,} tokens, {}".format(
            *self.requests, *self.tokens, cost
        )


def estimate_cost(
    session: JudgeSession,
    sample: Sequence[Pair],
    pair_count: int,
    gold: Sequence[Pair] = (),
    example_count: int = 0,
    measured_count: int = 0,
    uses_attributes: bool = False,
    other_request_count: int = 0,
) -> CostEstimate:
    """Estimate the cost of judging `pair_count` pairs.

    Args:
        session: The judges and their prompt templates.
        sample: Pairs whose lengths are representative.
        pair_count: The number of pairs to judge.
        gold: The pairs from which few-shot examples are drawn.
        example_count: The maximum number of examples in a prompt.
        measured_count: The number of gold pairs on which every judge is evaluated first.
        uses_attributes: Whether attributes are requested for the pairs and their examples.
        other_request_count: An upper bound on check requests and additional attribute requests.
    """
    gold_cases = [Case(pair) for pair in gold[:_MAX_SAMPLE_SIZE]]
    # Rotating `gold_cases` gives each sampled pair different examples.
    cases = [
        Case(pair, examples=gold_cases[index:] + gold_cases[:index])
        for index, pair in enumerate(sample[:_MAX_SAMPLE_SIZE])
    ]
    zero_shot_tokens = _estimate_prompt_tokens(session, cases, 0)
    few_shot_tokens = _estimate_prompt_tokens(session, cases, example_count)
    attribute_request_count = 0
    if uses_attributes:
        few_shot_tokens += _ATTRIBUTES_REPLY_TOKENS * (1 + min(example_count, len(gold)))
        attribute_request_count = pair_count + min(len(gold), measured_count + example_count * pair_count)

    # Each judge's usage for one pair. A sample is two requests, one for each order.
    specs = [judge.spec for judge in session.judges]
    min_usages, max_usages = [], []
    for spec in specs:
        prompt_tokens = min(few_shot_tokens, spec.context or few_shot_tokens)
        reply_tokens = _EXPLAINED_REPLY_TOKENS if spec.explain else _BARE_REPLY_TOKENS
        request_usage = _compute_usage(spec, prompt_tokens, reply_tokens)
        min_usages.append(2 * (spec.max_sample_count // 2 + 1) * request_usage)
        max_usages.append(2 * spec.max_sample_count * request_usage)

    attributes_usage = attribute_request_count * _compute_usage(
        specs[0], zero_shot_tokens, _ATTRIBUTES_REPLY_TOKENS
    )
    other_usage = other_request_count * _compute_usage(specs[0], zero_shot_tokens, _EXPLAINED_REPLY_TOKENS)
    cheapest_usage = min(min_usages, key=lambda usage: usage[_COST])
    low = attributes_usage + measured_count * sum(min_usages) + pair_count * cheapest_usage
    high = attributes_usage + (measured_count + pair_count) * sum(max_usages) + other_usage
    return _build_estimate(specs, low, high)


def estimate_review(session: JudgeSession, text_count: int, byte_count: int) -> CostEstimate:
    """Estimate the cost of grading the personal data in `text_count` texts of `byte_count` bytes in total."""
    template_size = len(append_format_instruction(session.prompts.render_personal_data(""), PersonalData))
    tokens_in = (byte_count + text_count * template_size) / _BYTES_PER_TOKEN
    low, high = (
        _compute_usage(session.judges[0].spec, tokens_in, text_count * reply_tokens, text_count)
        for reply_tokens in (_BARE_REPLY_TOKENS, _EXPLAINED_REPLY_TOKENS)
    )
    return _build_estimate([judge.spec for judge in session.judges], low, high)


def estimate_sampling(
    sample_counts: Sequence[tuple[ModelSpec, int]], prompt_count: int, byte_count: int
) -> CostEstimate:
    """Estimate the cost of each policy's samples for `prompt_count` prompts of `byte_count` bytes in total.

    The lower estimate assumes short replies, and one request for all samples of a prompt. The upper assumes
    long replies, and one request for each sample.
    """
    tokens_in = byte_count / _BYTES_PER_TOKEN
    low, high = np.zeros(3), np.zeros(3)
    for spec, sample_count in sample_counts:
        short_tokens, long_tokens = (min(count, spec.reply or count) for count in _POLICY_REPLY_TOKENS)
        low += _compute_usage(spec, tokens_in, prompt_count * sample_count * short_tokens, prompt_count)
        high += sample_count * _compute_usage(spec, tokens_in, prompt_count * long_tokens, prompt_count)
    return _build_estimate([spec for spec, _ in sample_counts], low, high)


def iter_affordable_chunks[Item](
    items: Iterator[Item], store: ReplyStore, cost_per_item: float, max_size: int
) -> Iterator[list[Item]]:
    """Yield chunks that shrink near the cost limit.

    The remaining budget then pays for all requests of some items, not for the first request of many.
    """
    # The estimate omits reasoning tokens, so the first chunk is small, and measures the cost.
    cost_factor = _MAX_REASONING_COST_FACTOR
    while True:
        budget = store.remaining_budget
        chunk_size = max_size
        if cost_per_item and not store.is_over_budget:
            chunk_size = int(min(max_size, budget / (cost_factor * cost_per_item)))
        chunk = list(islice(items, max(_MIN_CHUNK_SIZE, chunk_size)))
        if not chunk:
            return
        yield chunk
        if store.remaining_budget < budget:
            cost_per_item = max(cost_per_item, (budget - store.remaining_budget) / len(chunk))
            cost_factor = 1


def _estimate_prompt_tokens(session: JudgeSession, cases: Sequence[Case], example_count: int) -> float:
    prompts = (session.prompts.render_verdict(case, False, example_count) for case in cases)
    byte_counts = (len(append_format_instruction(prompt, Verdict).encode()) for prompt in prompts)
    return fmean(byte_counts) / _BYTES_PER_TOKEN


def _compute_usage(
    spec: ModelSpec, tokens_in: float, tokens_out: float, request_count: int = 1
) -> np.ndarray:
    return np.array([request_count, tokens_in + tokens_out, spec.compute_cost(tokens_in, tokens_out)])


def _build_estimate(specs: Sequence[ModelSpec], low: np.ndarray, high: np.ndarray) -> CostEstimate:
    has_prices = all(spec.price or not spec.is_remote for spec in specs)
    return CostEstimate(
        requests=(round(low[_REQUESTS]), round(high[_REQUESTS])),
        tokens=(round(low[_TOKENS]), round(high[_TOKENS])),
        cost=(float(low[_COST]), float(high[_COST])) if has_prices else None,
    )

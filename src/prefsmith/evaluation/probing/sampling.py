"""Selects the pairs to edit, in one pass and with memory for the sample only."""

import heapq
from collections.abc import Iterable

from prefsmith.core.pair import Pair
from prefsmith.data.splitting import compute_prompt_key, compute_sort_key
from prefsmith.evaluation.probing.variants import EditablePair, is_editable, iter_editable_pairs


def sample_editable_pairs(pairs: Iterable[Pair], count: int, seed: int) -> list[EditablePair]:
    """Return `count` of the editable `pairs`, with as many different prompts as there are.

    The sample does not depend on the order of `pairs`, and a smaller one is the start of a larger one.
    """
    # Two bounded selections: the first pair of the first prompts, and the first pairs regardless of prompt.
    by_prompt: dict[int, tuple[int, Pair]] = {}
    by_pair: dict[int, Pair] = {}
    for pair in filter(is_editable, pairs):
        pair_rank = compute_sort_key(pair.id, seed)
        prompt_rank = compute_sort_key(compute_prompt_key(pair), seed)
        by_pair[pair_rank] = pair
        if prompt_rank not in by_prompt or pair_rank < by_prompt[prompt_rank][0]:
            by_prompt[prompt_rank] = pair_rank, pair
        if len(by_pair) > 2 * count:
            by_pair, by_prompt = _keep_first_items(by_pair, count), _keep_first_items(by_prompt, count)
    sample = dict(_keep_first_items(by_prompt, count).values()) | _keep_first_items(by_pair, count)
    return list(iter_editable_pairs(list(sample.values())[:count]))


def _keep_first_items[Value](items: dict[int, Value], count: int) -> dict[int, Value]:
    return {rank: items[rank] for rank in heapq.nsmallest(count, items)}

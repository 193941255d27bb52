"""Batched sampling of free text from a causal language model."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.memory_limit import get_host_memory_limit
from prefsmith.model.hardware import get_free_memory
from prefsmith.model.packing import Tokens

# By device type: the samples that are decoded together, and the padded prompt tokens of one forward pass.
_MAX_BATCH_ROWS = {"cpu": 64, "cuda": 512}
_MAX_PREFILL_TOKENS = {"cpu": 2048, "cuda": 16_384}
_CACHE_MEMORY_FRACTION = 0.5  # Of the memory that the weights leave.


@dataclass(frozen=True)
class SamplingTask:
    """A prompt, with the seed of each sample to draw."""

    prompt: Tokens
    seeds: Sequence[int]
    max_new_tokens: int


@dataclass(frozen=True)
class SampledTokens:
    task_index: int
    seed_index: int
    token_ids: list[int]  # Without the stop token.
    is_complete: bool  # False if the sample reached `max_new_tokens`.


class BatchSampler:
    """Decodes many samples at once.

    Unlike in `generate` of transformers, a prompt is computed once for all its samples, a finished sample
    leaves the batch, and each sample has its own random numbers, so it does not depend on its batch.
    """

    def __init__(self, model: Any, stop_token_ids: Collection[int], max_pass_tokens: int | None) -> None:
        self._model = model
        self._stop_token_ids = stop_token_ids
        self._max_pass_tokens = max_pass_tokens or _MAX_PREFILL_TOKENS[model.device.type]
        self._max_row_count = min(_MAX_BATCH_ROWS[model.device.type], self._max_pass_tokens)
        parameter_names = inspect.signature(model.forward).parameters
        self._supports_padding = "position_ids" in parameter_names
        # The name depends on the version of transformers. A model without either recomputes all tokens.
        self._cache_name = next(
            (name for name in ("cache", "past_key_values") if name in parameter_names), None
        )
        self._forward_options: dict[str, Any] = {"use_cache": bool(self._cache_name)}
        if "logits_to_keep" in parameter_names:
            self._forward_options["logits_to_keep"] = 1

    def iter_samples(
        self, tasks: Sequence[SamplingTask], temperature: float, top_p: float
    ) -> Iterator[SampledTokens]:
        """Yield each sample as soon as it ends."""
        for rows in self._plan_batches(tasks):
            yield from self._decode_batch(tasks, rows, temperature, top_p)

    def _plan_batches(self, tasks: Sequence[SamplingTask]) -> Iterator[list[tuple[int, int]]]:
        """Yield batches of (task index, seed index), longest prompts first."""
        max_cache_tokens = self._estimate_cache_capacity()
        rows: list[tuple[int, int]] = []
        prompt_count = padded_length = max_new_tokens = 0
        for task_index in sorted(range(len(tasks)), key=lambda index: -len(tasks[index].prompt)):
            task = tasks[task_index]
            prompt_count += 1
            for seed_index in range(len(task.seeds)):
                max_new_tokens = max(max_new_tokens, task.max_new_tokens)
                if rows and (
                    len(rows) >= self._max_row_count
                    or (prompt_count > 1 and prompt_count * padded_length > self._max_pass_tokens)
                    or (len(rows) + 1) * (padded_length + max_new_tokens) > max_cache_tokens
                    or (padded_length > len(task.prompt) and not self._supports_padding)
                ):
                    yield rows
                    rows = []
                if not rows:
                    prompt_count, padded_length, max_new_tokens = 1, len(task.prompt), task.max_new_tokens
                rows.append((task_index, seed_index))
        if rows:
            yield rows

    def _estimate_cache_capacity(self) -> float:
        """Return the number of tokens whose keys and values fit in memory."""
        config = self._model.config.get_text_config()
        head_count = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // head_count
        layer_size = 2 * head_size * (getattr(config, "num_key_value_heads", None) or head_count)
        free_bytes = get_free_memory(self._model.device)
        if self._model.device.type == "cpu":
            free_bytes = get_host_memory_limit() - self._model.get_memory_footprint()
        token_bytes: int = config.num_hidden_layers * layer_size * self._model.dtype.itemsize
        return _CACHE_MEMORY_FRACTION * free_bytes / token_bytes

    @torch.no_grad()
    def _decode_batch(
        self, tasks: Sequence[SamplingTask], rows: list[tuple[int, int]], temperature: float, top_p: float
    ) -> Iterator[SampledTokens]:
        device = self._model.device
        task_indices = list(dict.fromkeys(task_index for task_index, _ in rows))
        prompts = [torch.from_numpy(tasks[index].prompt).long() for index in task_indices]
        token_ids = torch.nn.utils.rnn.pad_sequence(
            prompts, batch_first=True, padding_value=-1, padding_side="left"
        ).to(device)
        logits, cache = self._compute_next_logits(token_ids, None)
        # For each unfinished sample, its row in `token_ids` and in `cache`.
        source_rows = [task_indices.index(task_index) for task_index, _ in rows]
        logits = logits[source_rows]
        outputs: dict[tuple[int, int], list[int]] = {row: [] for row in rows}
        rngs = {row: np.random.default_rng(tasks[row[0]].seeds[row[1]]) for row in rows}
        while True:
            quantiles = torch.tensor([1 - rngs[row].random() for row in outputs], device=device)
            next_ids = _sample_tokens(logits, quantiles, temperature, top_p)
            kept_indices = []
            for index, (row, token_id) in enumerate(zip(list(outputs), next_ids.tolist(), strict=True)):
                if not (is_complete := token_id in self._stop_token_ids):
                    outputs[row].append(token_id)
                if is_complete or len(outputs[row]) >= tasks[row[0]].max_new_tokens:
                    yield SampledTokens(*row, outputs.pop(row), is_complete)
                else:
                    kept_indices.append(index)
            if not outputs:
                return
            source_rows = [source_rows[index] for index in kept_indices]
            if cache is not None and source_rows != list(range(len(token_ids))):
                cache.reorder_cache(torch.tensor(source_rows, device=device))
            token_ids = torch.cat([token_ids[source_rows], next_ids[kept_indices, None]], dim=1)
            source_rows = list(range(len(token_ids)))
            logits, cache = self._compute_next_logits(token_ids, cache)

    def _compute_next_logits(self, token_ids: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        """Return the logits after `token_ids`, whose padding is -1, and the cache, if the model has one."""
        mask = (token_ids >= 0).long()
        new_tokens = slice(None if cache is None else -1, None)
        inputs = {"input_ids": token_ids[:, new_tokens].clamp_min(0)}
        if self._supports_padding:
            inputs |= {
                "attention_mask": mask,
                "position_ids": (mask.cumsum(1) - 1).clamp_min(0)[:, new_tokens],
            }
        if self._cache_name:
            inputs[self._cache_name] = cache
        output = self._model(**inputs, **self._forward_options)
        return output.logits[:, -1].float(), output.get(self._cache_name)


def _sample_tokens(
    logits: torch.Tensor, quantiles: torch.Tensor, temperature: float, top_p: float
) -> torch.Tensor:
    """Return the token at each row's quantile in (0, 1] of the distribution. logits: [rows, vocabulary]."""
    max_logits, best_ids = logits.max(1)
    if not max_logits.isfinite().all():
        raise PrefsmithError("The policy model's logits are not finite. Check its weights and --dtype.")
    if not temperature:
        return best_ids
    probabilities = ((logits - max_logits[:, None]) / temperature).softmax(1)
    if top_p < 1:
        descending = probabilities.sort(descending=True).values
        last_ranks = (descending.cumsum(1) < top_p).sum(1, keepdim=True).clamp_max(logits.shape[1] - 1)
        probabilities = probabilities * (probabilities >= descending.gather(1, last_ranks))
    cumulative = probabilities.cumsum(1)
    return torch.searchsorted(cumulative, quantiles[:, None] * cumulative[:, -1:])[:, 0]

"""A causal language model that scores two given answers, generates JSON for a schema, or samples text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.extras import import_extra
from prefsmith.core.settings.model import ModelSettings
from prefsmith.model.backbone import Backbone, PassSettings
from prefsmith.model.backbone_selection import select_decoder_backbone
from prefsmith.model.chat_templates import get_control_tokens
from prefsmith.model.hardware import choose_device, choose_dtype, tune_cpu_memory
from prefsmith.model.model_parts import get_text_model
from prefsmith.model.packing import Tokens, compute_shared_length
from prefsmith.model.patching import apply_patches
from prefsmith.model.pretrained import PretrainedModelLoader, suppress_transformers_output
from prefsmith.model.sampling import BatchSampler, SamplingTask

# The prompt tokens, padding included, that the key-value cache holds during generation.
_MAX_BATCH_PROMPT_TOKENS = {"cpu": 16_384, "cuda": 65_536}
_JSON_FORMAT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Completion:
    text: str
    token_count: int
    is_complete: bool  # False if generation reached the token limit before the end of the reply.


class LanguageModel:
    """Runs a judge or a policy in this process."""

    def __init__(self, model_loader: PretrainedModelLoader, settings: ModelSettings) -> None:
        self._device = choose_device(settings.device)
        dtype = choose_dtype(settings.dtype, self._device)
        if self._device.type == "cpu":
            tune_cpu_memory()
        self._tokenizer = model_loader.renderer.tokenizer
        self._model = model_loader.load_language_model(dtype).to(self._device)
        self._model_loader = model_loader
        self._max_pass_tokens = settings.pack_tokens
        self._pass_settings = PassSettings(dtype, self._device, settings.pack_tokens)

    @torch.no_grad()
    def compute_answer_probabilities(self, prompts: Sequence[Tokens], answers: Sequence[str]) -> torch.Tensor:
        """Return the probabilities of two `answers` at the first token in which they differ: [prompts, 2].

        A prefix that prompts share is computed once. For both orders of a pair, that is most of the prompt.
        """
        answer_ids = self._tokenizer(answers, add_special_tokens=False).input_ids
        first_answer, second_answer = (np.array(token_ids, np.int32) for token_ids in answer_ids)
        shared_length = compute_shared_length(first_answer, second_answer)
        sequences = [np.concatenate([prompt, first_answer[:shared_length]]) for prompt in prompts]
        candidate_ids = [int(first_answer[shared_length]), int(second_answer[shared_length])]
        logits = self._compute_next_token_logits(sequences, candidate_ids)
        if not logits.isfinite().all():
            raise PrefsmithError("The judge model's logits are not finite. Check its weights.")
        return logits.softmax(1)

    def generate_json(
        self,
        prompts: Sequence[Tokens],
        schema: Any,
        max_new_tokens: int,
        temperature: float,
        seeds: Sequence[int],
    ) -> list[Completion]:
        """Return a completion per prompt. Each is sampled with its own seed, independently of its batch."""
        matcher_class = import_extra("llguidance", "Text generation by an in-process judge").LLMatcher
        grammar = matcher_class.grammar_from_json_schema(schema, defaults=_JSON_FORMAT)
        completions: dict[int, Completion] = {}
        for batch_indices in self._plan_generation_batches(prompts):
            batch_prompts = [prompts[index] for index in batch_indices]
            matchers = [matcher_class(self._vocabulary, grammar) for _ in batch_indices]
            rngs = [np.random.default_rng(seeds[index]) for index in batch_indices]
            outputs = self._generate_batch(batch_prompts, matchers, rngs, max_new_tokens, temperature)
            for index, matcher, token_ids in zip(batch_indices, matchers, outputs, strict=True):
                text = self._vocabulary.decode_str(token_ids)
                completions[index] = Completion(text, len(token_ids), matcher.is_stopped())
        return [completions[index] for index in range(len(prompts))]

    def iter_samples(
        self, tasks: Sequence[SamplingTask], temperature: float, top_p: float
    ) -> Iterator[tuple[int, int, Completion]]:
        """Yield the task index, the seed index and the text of each sample, as soon as it ends."""
        sampler = BatchSampler(self._model, self._stop_token_ids, self._max_pass_tokens)
        for sample in sampler.iter_samples(tasks, temperature, top_p):
            text = self._tokenizer.decode(sample.token_ids, clean_up_tokenization_spaces=False)
            completion = Completion(text, len(sample.token_ids), sample.is_complete)
            yield sample.task_index, sample.seed_index, completion

    @cached_property
    def _backbone(self) -> Backbone | None:
        return select_decoder_backbone(self._model, self._compute_stock_states, self._pass_settings)

    @cached_property
    def _stop_token_ids(self) -> set[int]:
        """Every declared EOS token, and the token that ends a turn, which many fine-tuned models omit."""
        token_ids = [
            self._tokenizer.eos_token_id,
            getattr(self._model.config.get_text_config(), "eos_token_id", None),
        ]
        with suppress(OSError), suppress_transformers_output():
            token_ids.append(GenerationConfig.from_pretrained(self._model_loader.name).eos_token_id)
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
        ending = self._model_loader.renderer.render_template(chat).rpartition("Hi")[2].lstrip()
        token_ids += [
            token_id
            for token, token_id in get_control_tokens(self._tokenizer).items()
            if ending.startswith(token)
        ]
        id_lists = (value if isinstance(value, list) else [value] for value in token_ids)
        return {token_id for ids in id_lists for token_id in ids if token_id is not None}

    def _compute_next_token_logits(self, sequences: list[Tokens], candidate_ids: list[int]) -> torch.Tensor:
        logits = torch.empty(len(sequences), len(candidate_ids))
        if not self._backbone:
            for index, sequence in enumerate(sequences):
                input_ids = torch.from_numpy(sequence).long()[None].to(self._device)
                logits[index] = self._model(input_ids, logits_to_keep=1).logits[0, -1, candidate_ids].cpu()
            return logits
        output_layer = self._model.get_output_embeddings()
        states = torch.empty(len(sequences), output_layer.in_features, device=self._device)
        for batch_indices in self._backbone.plan_batches([[sequence] for sequence in sequences]):
            states[batch_indices] = self._backbone.compute_pooled_states(
                [sequences[index] for index in batch_indices]
            )
        weight = output_layer.weight[candidate_ids].float()
        bias = None if output_layer.bias is None else output_layer.bias[candidate_ids].float()

        def replace_states(module: Any, inputs: Any, output: Any) -> None:
            output.last_hidden_state = states[None]

        # The model's own forward pass, on a dummy token, applies its scaling or soft-capping of the logits.
        with (
            get_text_model(self._model).register_forward_hook(replace_states),
            apply_patches(
                [(output_layer, "forward", partial(torch.nn.functional.linear, weight=weight, bias=bias))]
            ),
        ):
            return self._model(torch.zeros(1, 1, dtype=torch.long, device=self._device)).logits[0].cpu()

    def _compute_stock_states(self, sequences: list[Tokens]) -> torch.Tensor:
        """Return the final state of each sequence's last token: [sequences, hidden]."""
        rows = [torch.from_numpy(sequence).long() for sequence in sequences]
        # No token attends to the padding on its right.
        token_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self._device)
        states = get_text_model(self._model)(input_ids=token_ids)[0]
        return states[range(len(rows)), [len(row) - 1 for row in rows]].float()

    @cached_property
    def _vocabulary(self) -> Any:
        from llguidance.hf import from_tokenizer

        output_size = self._model.get_output_embeddings().out_features
        return from_tokenizer(self._tokenizer, max(output_size, len(self._tokenizer)))

    def _plan_generation_batches(self, prompts: Sequence[Tokens]) -> Iterator[list[int]]:
        """Yield batches of prompt indices, longest prompts first."""
        remaining_indices = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        while remaining_indices:
            padded_length = len(prompts[remaining_indices[0]])
            batch_size = max(1, _MAX_BATCH_PROMPT_TOKENS[self._device.type] // padded_length)
            yield remaining_indices[:batch_size]
            del remaining_indices[:batch_size]

    @torch.no_grad()
    def _generate_batch(
        self,
        prompts: list[Tokens],
        matchers: list[Any],
        rngs: list[np.random.Generator],
        max_new_tokens: int,
        temperature: float,
    ) -> list[list[int]]:
        # Each output starts with the tokens that the grammar forces.
        outputs: list[list[int]] = [matcher.compute_ff_tokens()[:max_new_tokens] for matcher in matchers]
        for matcher, forced_ids in zip(matchers, outputs, strict=True):
            matcher.consume_tokens(forced_ids)
        rows = [
            torch.tensor([*prompt.tolist(), *forced_ids])
            for prompt, forced_ids in zip(prompts, outputs, strict=True)
        ]
        padded_ids = torch.nn.utils.rnn.pad_sequence(
            rows, batch_first=True, padding_value=-1, padding_side="left"
        ).to(self._device)

        def sample_next_tokens(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            """Sample a token that the grammar allows in each row, and mask all other tokens."""
            masked_scores = torch.full_like(scores, -torch.inf)
            for row, logits in enumerate(scores.cpu().numpy()):
                token_id = 0
                if not matchers[row].is_stopped():
                    allowed_mask = np.frombuffer(matchers[row].compute_logit_bias(), np.uint8)
                    allowed_ids = np.flatnonzero(allowed_mask[: len(logits)])
                    noise = temperature * rngs[row].gumbel(size=len(allowed_ids)) if temperature else 0
                    token_id = int(allowed_ids[np.argmax(logits[allowed_ids] + noise)])
                    matchers[row].consume_token(token_id)
                    outputs[row].append(token_id)
                masked_scores[row, token_id] = 0
            return masked_scores

        def are_rows_finished(input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor([matcher.is_stopped() for matcher in matchers], device=input_ids.device)

        with suppress_transformers_output():
            self._model.generate(
                input_ids=padded_ids.clamp_min(0),
                attention_mask=(padded_ids >= 0).long(),
                max_new_tokens=max(1, max_new_tokens - len(outputs[0])),
                logits_processor=[sample_next_tokens],
                stopping_criteria=[are_rows_finished],
            )
        return outputs

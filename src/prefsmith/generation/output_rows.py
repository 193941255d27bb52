"""Builds the rows that `generate` writes: merges identical samples, and verifies the responses."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from prefsmith.data.dropped import Dropped
from prefsmith.generation.policy_spec import PolicySpec, format_policy_name
from prefsmith.generation.prompt_reader import Prompt
from prefsmith.generation.samples import Sample
from prefsmith.judging.backends.base import REFUSED, TOO_LONG, UNFINISHED
from prefsmith.verifiers.outcomes import VerifierInput
from prefsmith.verifiers.verifier import Verifier

Response = dict[str, Any]

_DETAILS_BY_REASON = {
    TOO_LONG: "the prompt and a reply exceed the context window. Shorten it, or lower --max-reply-tokens",
    REFUSED: "the server or its content filter refused the prompt",
    "template_refused": "the chat template does not support the prompt's roles or tool calls",
} | dict.fromkeys(UNFINISHED, "the prompt has no response yet")


class RowBuilder:
    """Converts samples to output rows, and counts what it writes and what it leaves out."""

    def __init__(
        self, specs: Sequence[PolicySpec], verifier: Verifier | None, on_dropped: Callable[[Dropped], object]
    ) -> None:
        self._model_names = [format_policy_name(spec, specs) for spec in specs]
        self._verifier = verifier
        self._on_dropped = on_dropped
        self.response_count = self.merged_count = self.cut_off_count = self.single_response_count = 0
        self.missing_counts: Counter[str] = Counter()
        self.outcome_counts: Counter[str] = Counter()
        self.first_dropped_row: Dropped | None = None

    def build_rows(
        self, prompts: Sequence[Prompt], samples_by_policy: Sequence[list[list[Sample | str]]]
    ) -> list[dict[str, Any]]:
        """Return a row for each of `prompts` that has a response. A string among samples is a reason."""
        answered_prompts = [
            (prompt, responses)
            for prompt, *samples in zip(prompts, *samples_by_policy, strict=True)
            if (responses := self._merge_samples(prompt, samples))
        ]
        if self._verifier:
            self._add_scores(self._verifier, answered_prompts)
        return [
            prompt.other_columns
            | {"prompt": prompt.messages}
            | ({"tools": prompt.tools} if prompt.tools else {})
            | {"responses": responses}
            for prompt, responses in answered_prompts
        ]

    def _merge_samples(self, prompt: Prompt, samples_by_policy: list[list[Sample | str]]) -> list[Response]:
        responses: dict[object, Response] = {}
        reasons = []
        for model, samples in zip(self._model_names, samples_by_policy, strict=True):
            for sample in samples:
                if isinstance(sample, str) or sample.error_reason:
                    reasons.append(sample if isinstance(sample, str) else str(sample.error_reason))
                elif response := responses.get(sample.merge_key):
                    self.merged_count += 1
                    response["count"] += 1
                    if model not in (response["model"], *response.get("other_models", ())):
                        response.setdefault("other_models", []).append(model)
                else:
                    self.cut_off_count += sample.is_cut_off
                    metadata = {"model": model, "count": 1, "cut_off": sample.is_cut_off}
                    responses[sample.merge_key] = sample.to_message_fields() | metadata
        self.missing_counts.update(reasons)
        self.response_count += len(responses)
        self.single_response_count += len(responses) == 1
        if not responses:
            detail = _DETAILS_BY_REASON.get(reasons[0], "none of the prompt's samples is a response")
            dropped = prompt.to_dropped(reasons[0], detail)
            self.first_dropped_row = self.first_dropped_row or dropped
            self._on_dropped(dropped)
        return list(responses.values())

    def _add_scores(self, verifier: Verifier, answered_prompts: list[tuple[Prompt, list[Response]]]) -> None:
        items = []
        for prompt, responses in answered_prompts:
            reference = verifier.get_reference(prompt.row)
            items += [
                VerifierInput(
                    response["content"], reference, prompt.messages, prompt.row, response["cut_off"]
                )
                for response in responses
            ]
        all_responses = (response for _, responses in answered_prompts for response in responses)
        for response, outcome in zip(all_responses, verifier.compute_outcomes(items), strict=True):
            if isinstance(outcome, bool):
                response["score"] = int(outcome)
                self.outcome_counts["correct" if outcome else "incorrect"] += 1
            else:
                response["score"] = None
                self.outcome_counts[outcome.reason] += 1

"""The `generate` command, which samples responses to each prompt from one or more policies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath, check_no_input_overwritten
from prefsmith.core.progress import create_progress_bar, log
from prefsmith.core.settings.generation import GenerateSettings
from prefsmith.data.cells import decode_literal
from prefsmith.data.dropped import Dropped, EmptyResultError, get_dropped_path, to_json_line
from prefsmith.data.readers.discovery import Inputs, open_tables
from prefsmith.data.results import Result
from prefsmith.data.writing import check_output_path, open_output_with_log, write_records
from prefsmith.generation.output_rows import RowBuilder
from prefsmith.generation.policy_client import PolicyClient, request_samples
from prefsmith.generation.policy_spec import PolicySpec, parse_policies
from prefsmith.generation.prompt_reader import Prompt, PromptReader
from prefsmith.judging.backends.batch_api import MAX_BATCH_REQUESTS, BatchDirectory, format_next_step
from prefsmith.judging.cost_estimation import CostEstimate, estimate_sampling, iter_affordable_chunks
from prefsmith.judging.response_cache import ReplyStore, Spending
from prefsmith.verifiers.verifier import Verifier

# A server is partly idle during a chunk's last requests, so a chunk has many prompts per concurrent request.
_PROMPTS_PER_CONNECTION = 64
_MIN_CHUNK_SIZE = 4096
_BUDGET_ADVICE = "Raise --max-cost or lower --max-reply-tokens"


@dataclass(frozen=True)
class GenerateResult(Result):
    """The result of `generate`."""

    prompts: int  # The number of rows, which are the prompts with a response.
    estimate: CostEstimate
    responses: int = 0  # After identical samples are merged.
    merged: int = 0  # Samples that were identical to an earlier one.
    cut_off: int = 0  # Responses that reached the reply limit.
    single_response_prompts: int = 0  # Rows from which no pair can be made.
    missing: dict[str, int] = field(default_factory=dict)  # Samples without a response, by reason.
    dropped: dict[str, int] = field(default_factory=dict)  # Input rows that were not written, by reason.
    verified: dict[str, int] = field(default_factory=dict)  # Responses by the verifier's outcome.
    spent: dict[str, Spending] = field(default_factory=dict)  # By policy, including earlier runs.
    generate_seconds: float = 0.0
    next_step: str | None = (
        None  # If set, some samples are missing only for now, and this says how to resume.
    )
    output: Path | None = None  # None if no prompt has a response yet, or if `kept_output` is set.
    kept_output: Path | None = None  # An earlier, larger output, which this unfinished run did not replace.
    dropped_file: Path | None = None
    replies: Path | None = None


def generate(
    prompts: Inputs, policy: StrPath | Sequence[StrPath], output: StrPath, **settings: Any
) -> GenerateResult:
    """Sample responses to each prompt, and write rows with `prompt` and `responses`.

    Samples are stored as they arrive. The same call resumes an interrupted run, and a call with more
    samples, policies or prompts requests only the new ones.

    Args:
        prompts: Files, Hub data sets or rows with a prompt column, a .txt file with one prompt per line, or
            a list of strings or of conversations.
        policy: One or more models, each as `MODEL[@URL][,OPTION=VALUE...]`.
        output: The file to write, in the order of `prompts`.
        **settings: Fields of `prefsmith.settings.GenerateSettings`.

    Returns:
        Counts of responses and of missing samples, and costs. With `dry_run`, only the prompt count and the
        cost estimate.

    Raises:
        PrefsmithError: An input or setting is invalid, a server fails persistently, or there is no response.
    """
    options = GenerateSettings.from_values(settings | {"policy": policy})
    specs = parse_policies(options)
    output = Path(output).expanduser()
    reader = PromptReader(prompts, options)
    replies_path = options.replies or output.with_name(f"{output.name}.replies.sqlite")
    check_output_path(output)
    check_no_input_overwritten(reader.paths, output, replies_path)
    check_no_input_overwritten([replies_path], output)
    # Read all rows first: it is cheap, and finds bad input before any request is paid for.
    prompt_count, byte_count = _measure_prompts(reader, options.system)
    estimate = estimate_sampling([(spec, spec.sample_count) for spec in specs], prompt_count, byte_count)
    log.info("Estimate, before stored samples: %s.", estimate)

    with ExitStack() as stack:
        verifier = stack.enter_context(Verifier(options)) if options.verifier else None
        if verifier:
            verifier.check_references(prompt.row for prompt in reader.iter_prompts(lambda dropped: None))
        if options.dry_run:
            return GenerateResult(prompt_count, estimate)
        store = stack.enter_context(ReplyStore.open(replies_path, options.max_cost))
        batch_directory = BatchDirectory(options.batch) if options.batch else None
        clients = [PolicyClient(spec, store, options, batch_directory) for spec in specs]
        # With one policy, the cost limit already completes the prompts in order.
        cost_per_prompt = estimate.cost[1] / prompt_count if estimate.cost and len(specs) > 1 else 0
        start_time = perf_counter()
        is_written = False
        # `EmptyResultError` keeps an earlier output and its dropped-row log.
        with suppress(EmptyResultError), open_output_with_log(output, reader.paths) as (path, dropped_log):
            builder = RowBuilder(specs, verifier, dropped_log.add_row)
            chunks = iter_affordable_chunks(
                reader.iter_prompts(dropped_log.add_row),
                store,
                cost_per_prompt,
                _get_chunk_size(specs, options),
            )
            row_count = write_records(_iter_records(chunks, clients, builder, prompt_count), path)
            error_reasons = {reason for client in clients for reason in client.error_reasons}
            next_step = format_next_step(error_reasons, store, batch_directory, _BUDGET_ADVICE)
            if not row_count or (next_step and _is_output_larger(output, row_count, builder.response_count)):
                raise EmptyResultError
            is_written = True
        if not row_count and not next_step:
            raise PrefsmithError(f"No prompt got a response. First dropped row: {builder.first_dropped_row}")
        return GenerateResult(
            prompts=row_count,
            estimate=estimate,
            responses=builder.response_count,
            merged=builder.merged_count,
            cut_off=builder.cut_off_count,
            single_response_prompts=builder.single_response_count,
            missing=dict(builder.missing_counts.most_common()),
            dropped=dict(dropped_log.counts.most_common()),
            verified=dict(builder.outcome_counts.most_common()),
            spent=store.get_spending(),
            generate_seconds=perf_counter() - start_time,
            next_step=next_step,
            output=output if is_written else None,
            kept_output=output if not is_written and output.exists() else None,
            dropped_file=get_dropped_path(output) if is_written and dropped_log.counts else None,
            replies=replies_path,
        )


def _is_output_larger(output: Path, row_count: int, response_count: int) -> bool:
    """Whether the file `output` has more than `row_count` rows or more than `response_count` responses."""
    if not output.exists():
        return False
    with suppress(PrefsmithError):  # An empty or unreadable file.
        for table in open_tables([output], bool):
            for _, row in table.iter_rows():
                responses = decode_literal(row.get("responses")) if isinstance(row, dict) else None
                row_count -= 1
                response_count -= len(responses) if isinstance(responses, list) else 0
                if min(row_count, response_count) < 0:
                    return True
    return False


def _measure_prompts(reader: PromptReader, system: str | None) -> tuple[int, int]:
    """Return the number of prompts and their total size in bytes. Raise `PrefsmithError` if there is none."""
    first_dropped_rows: dict[str, Dropped] = {}
    dropped_counts: Counter[str] = Counter()

    def count_dropped_row(dropped: Dropped) -> None:
        first_dropped_rows.setdefault(dropped.reason, dropped)
        dropped_counts[dropped.reason] += 1

    prompt_count = byte_count = other_system_count = 0
    for prompt in reader.iter_prompts(count_dropped_row):
        prompt_count += 1
        other_system_count += prompt.messages[0]["content"] != system
        byte_count += len(to_json_line(prompt.to_body_fields()))
    if not prompt_count:
        cause = next(iter(first_dropped_rows.values()), "Give at least one row with a prompt.")
        raise PrefsmithError(f"The input has no usable prompt. {cause}")
    for reason, dropped in first_dropped_rows.items():
        log.warning("Skipping %d rows (%s). First: %s", dropped_counts[reason], reason, dropped)
    if system and other_system_count:
        log.warning(
            "--system does not apply to %d of %d prompts, which keep their own system message.",
            *(other_system_count, prompt_count),
        )
    return prompt_count, byte_count


def _get_chunk_size(specs: Sequence[PolicySpec], settings: GenerateSettings) -> int:
    if settings.batch:
        return MAX_BATCH_REQUESTS
    return max(_MIN_CHUNK_SIZE, *(_PROMPTS_PER_CONNECTION * spec.concurrency for spec in specs))


def _iter_records(
    chunks: Iterator[list[Prompt]], clients: Sequence[PolicyClient], builder: RowBuilder, prompt_count: int
) -> Iterator[dict[str, Any]]:
    sample_count = prompt_count * sum(client.spec.sample_count for client in clients)
    with create_progress_bar("Sampling", sample_count, "samples") as progress_bar:
        for chunk in chunks:
            yield from builder.build_rows(chunk, request_samples(clients, chunk, progress_bar.update))

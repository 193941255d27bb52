"""The steps from input rows to scoring plans. They run in worker processes, which have no torch."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from prefsmith.core.errors import Unscorable
from prefsmith.core.pair import Conversation, Pair, get_message_text
from prefsmith.core.settings.data import SplitBy
from prefsmith.data.candidates import CandidateBatch
from prefsmith.data.dropped import Dropped, to_json_line
from prefsmith.data.extra_fields import find_ignored_fields
from prefsmith.data.reading import RowBatch, iter_valid_batch_rows
from prefsmith.data.splitting import group_by_first_question
from prefsmith.data.text.sketches import compute_pair_sketches
from prefsmith.inference.conversations import ConversationEncoder
from prefsmith.model.packing import PackPlanner, Tokens
from prefsmith.model.scoring_plan import ScoringPlan

# Conversations whose rewards are compared with each other, such as the two sides of a pair.
ConversationGroup = Sequence[Conversation]
# Reads some rows when called, and yields each one's fields for the output, and its conversations.
type GroupBatch[Row] = Callable[[], Iterable[tuple[Row, ConversationGroup]]]

# A pair's file, row number, whether it has a winner, its rating if it is unpaired, and its JSON line.
PairRow = tuple[str, int, bool, float | None, bytes]
# A prompt's file, row number, output record without scores, and its responses if they were requested.
PromptRow = tuple[str, int, dict[str, Any], list[Pair]]

# Bounds the memory for rows that all have the same first question.
_MAX_PART_CHARACTERS = 2**25


@dataclass(frozen=True)
class Part:
    """The rows of a chunk that one task renders, tokenizes and packs."""

    row_indices: list[int]
    groups: list[ConversationGroup] | bytes  # Pickled if they only pass through the main process.


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows, among which a shared prefix is computed once."""

    rows: Sequence[Any]
    parts: list[Part]


@dataclass(frozen=True)
class EncodedPart:
    errors_by_row: dict[int, Unscorable]
    sequence_counts_by_row: dict[int, int]  # The other rows, in the order of their sequences.
    inputs: ScoringPlan | list[Tokens]  # Sequences if there is no `PackPlanner`.


def count_pairs(batch: RowBatch) -> tuple[int, list[Dropped]]:
    """Return the number of pairs in `batch`, and its rows without a pair. Raise at an unreadable row."""
    skipped_rows: list[Dropped] = []
    return sum(1 for _ in iter_valid_batch_rows(batch, skipped_rows.append)), skipped_rows


def count_responses(batch: CandidateBatch) -> list[int]:
    """Return the number of responses in each row of `batch`. Raise at an unreadable row."""
    return [len(row.responses) for row in batch()]


def compute_batch_sketches(split_by: SplitBy, batch: RowBatch) -> np.ndarray:
    rows = iter_valid_batch_rows(batch, lambda already_logged: None)
    return compute_pair_sketches((row.pair for row in rows), split_by)


def read_pair_rows(batch: RowBatch) -> Iterator[tuple[PairRow, ConversationGroup]]:
    for row in iter_valid_batch_rows(batch, lambda already_logged: None):
        pair = row.pair
        rating = pair.soft_label if pair.status == "unpaired" else None
        yield (
            (row.file, row.number, not pair.status, rating, to_json_line(pair.to_record())),
            pair.conversations,
        )


def read_prompt_rows(
    batch: CandidateBatch, include_responses: bool
) -> Iterator[tuple[PromptRow, ConversationGroup]]:
    for row in batch():
        first_response = row.responses[0]
        record = {
            "prompt": first_response.prompt,
            "responses": [get_message_text(response.chosen[-1]) for response in row.responses],
            "scores": None,
            "best": None,
            "source": first_response.source,
            "meta": first_response.meta,
        }
        if first_response.tools:
            record["tools"] = first_response.tools
        metadata = [
            fields
            | {name: value for name, value in response.chosen[-1].items() if name not in ("role", "content")}
            for response, fields in zip(row.responses, row.metadata, strict=True)
        ]
        if any(metadata):
            record["response_meta"] = metadata
        conversations = [response.conversations[0] for response in row.responses]
        yield (row.file, row.number, record, row.responses if include_responses else []), conversations


def read_chunk(_: ConversationEncoder, batch: GroupBatch[Any], part_sizes: Sequence[int]) -> Chunk:
    rows_and_groups = list(batch())
    parts = split_into_parts([group for _, group in rows_and_groups], part_sizes)
    return Chunk(
        rows=[row for row, _ in rows_and_groups],
        parts=[replace(part, groups=pickle.dumps(part.groups)) for part in parts],
    )


def split_into_parts(groups: Sequence[ConversationGroup], part_sizes: Sequence[int]) -> list[Part]:
    """Split `groups` into parts of about `part_sizes` characters. The last size repeats.

    Groups with the same first question are in one part, so that their prefix is computed once.
    """
    remaining_sizes = chain(part_sizes, repeat(part_sizes[-1]))
    index_lists: list[list[int]] = []
    part_size = character_count = 0
    for question_indices in group_by_first_question([group[0][0] for group in groups], 1):
        for index in question_indices:
            if character_count >= (part_size if index == question_indices[0] else _MAX_PART_CHARACTERS):
                index_lists.append([])
                part_size = next(remaining_sizes)
                character_count = 0
            index_lists[-1].append(index)
            character_count += sum(
                len(message["content"] or "") for messages, _ in groups[index] for message in messages
            )
    return [Part(indices, [groups[index] for index in indices]) for indices in index_lists]


def encode_part(encoder: ConversationEncoder, part: Part, planner: PackPlanner | None) -> EncodedPart:
    groups = pickle.loads(part.groups) if isinstance(part.groups, bytes) else part.groups
    encodings = iter(encoder.renderer.encode_conversations(chain.from_iterable(groups)))
    errors_by_row = {}
    sequence_counts_by_row = {}
    sequences: list[Any] = []
    for index, group in zip(part.row_indices, groups, strict=True):
        group_encodings = list(islice(encodings, len(group)))
        if error := _find_error(group, group_encodings):
            errors_by_row[index] = error
        else:
            sequence_counts_by_row[index] = len(group)
            sequences += group_encodings
    inputs = (
        ScoringPlan.from_sequences(sequences, planner, len(sequence_counts_by_row)) if planner else sequences
    )
    return EncodedPart(errors_by_row, sequence_counts_by_row, inputs)


def _find_error(group: ConversationGroup, encodings: list[Tokens | Unscorable]) -> Unscorable | None:
    """Return the first `Unscorable`, or one if `encodings` are equal because the template omits a field."""
    keys = []
    for encoding in encodings:
        if isinstance(encoding, Unscorable):
            return encoding
        keys.append(encoding.tobytes())
    if field_names := find_ignored_fields(group, keys):
        detail = f"the responses differ only in {', '.join(field_names)}, which the chat template omits"
        return Unscorable("template_refused", detail)
    return None

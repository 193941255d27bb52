"""The fixed-size record that represents a row in memory while its text is on disk."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prefsmith.cleaning.validation import find_empty_side
from prefsmith.data.row import Row
from prefsmith.data.text.attributes import count_markup, get_category
from prefsmith.data.votes import STATUS_CODES, VOTE_FIELDS, set_vote_fields

ROW_METADATA_DTYPE = np.dtype(
    [
        *VOTE_FIELDS,  # The vote keys are also the nodes of the preference graph.
        ("status", "u1"),
        # Both are NaN where the pair has no such value.
        ("soft_label", "f4"),
        ("weight", "f4"),
        ("empty_side", "u1"),
        ("is_tied", "?"),  # `Row.is_tied`.
        ("number", "u4"),  # The row number in the input file.
        # The batch file, and the byte range of the row in that file.
        ("batch", "u4"),
        ("offset", "u8"),
        ("size", "u4"),
        ("tags", "u4"),  # Index into a list of `Tags`.
        ("lengths", "u4", 3),  # Character counts of the prompt, chosen and rejected texts.
        # Formatting is slow to detect, so it is measured on a sample.
        ("sample_weight", "u1"),  # Inverse sampling probability, or 0 outside the sample.
        ("markup_sign", "i1"),  # Sign of the chosen response's Markdown count minus the rejected one's.
    ]
)


class Tags(NamedTuple):
    """The categorical attributes of a row. Rows with equal attributes share one instance."""

    source: str
    licence: str | None
    category: str | None
    pii_kinds: tuple[str, ...]


def build_row_metadata(
    rows: Sequence[Row],
    pair_texts: Sequence[tuple[str, str, str]],
    pii_kinds: Sequence[tuple[str, ...]],
    sample_interval: int,
) -> tuple[np.ndarray, list[Tags]]:
    """Return one record per row, and the list that the `tags` field indexes.

    The caller sets `batch`, `offset` and `size`. Formatting is measured on one row in `sample_interval`.
    """
    pairs = [row.pair for row in rows]
    metadata = np.zeros(len(rows), ROW_METADATA_DTYPE)
    set_vote_fields(metadata, pairs)
    metadata["status"] = [STATUS_CODES[pair.status] for pair in pairs]
    metadata["soft_label"] = np.array([pair.soft_label for pair in pairs], float)
    metadata["weight"] = np.array([pair.weight for pair in pairs], float)
    metadata["empty_side"] = list(map(find_empty_side, pairs))
    metadata["is_tied"] = [row.is_tied for row in rows]
    metadata["number"] = [row.number for row in rows]
    metadata["lengths"] = np.reshape([len(text) for texts in pair_texts for text in texts], (-1, 3))

    # Sampling by index could see only one source in a file that alternates between sources.
    chosen_hashes = np.frombuffer(bytes.fromhex("".join([pair.winner[:16] for pair in pairs])), "u8")
    sample_indices = np.flatnonzero(chosen_hashes % sample_interval == 0)
    markup_differences = []
    for index in sample_indices.tolist():
        _, chosen, rejected = pair_texts[index]
        markup_differences.append(count_markup(chosen) - count_markup(rejected))
    metadata["sample_weight"][sample_indices] = sample_interval
    metadata["markup_sign"][sample_indices] = np.sign(markup_differences)

    tag_codes: dict[tuple[str, str | None, str | None, tuple[str, ...]], int] = {}
    metadata["tags"] = [
        tag_codes.setdefault((pair.source, pair.licence, get_category(pair), kinds), len(tag_codes))
        for pair, kinds in zip(pairs, pii_kinds, strict=True)
    ]
    return metadata, [Tags(*values) for values in tag_codes]

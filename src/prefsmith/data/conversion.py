"""Converts pairs to a `datasets.Dataset`. `read_pairs` converts in the other direction."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.extras import import_extra
from prefsmith.core.pair import Pair
from prefsmith.data.tables import OPTIONAL_COLUMNS, apply_shard_schema, build_pairs_table, set_columns

if TYPE_CHECKING:
    from datasets import Dataset


def to_dataset(pairs: Iterable[Pair]) -> Dataset:
    """Return `pairs` as an in-memory `datasets.Dataset`, with the columns of a Parquet output.

    Raises:
        PrefsmithError: `datasets` is not installed, or an item of `pairs` is not a `Pair`.
    """
    datasets = import_extra("datasets", "to_dataset")
    records = []
    for pair in pairs:
        if not isinstance(pair, Pair):
            raise PrefsmithError(
                f"`pairs` holds a {type(pair).__name__}. Give Pair objects, as read_pairs yields them."
            )
        records.append(pair.to_record())
    table = build_pairs_table(records)
    used_columns = [name for name in OPTIONAL_COLUMNS if table[name].null_count < len(table)]
    has_plain_messages = pa.types.is_struct(table["prompt"].type.value_type)
    table = apply_shard_schema(table, has_plain_messages, used_columns)
    if any(is_unpaired := [record.get("status") == "unpaired" for record in records]):
        # As in the output of `clean`, so that a trainer cannot mistake a rated response for a winner.
        paired_indices = pa.array(np.arange(len(table)), mask=np.array(is_unpaired))
        unpaired_indices = pa.array(np.arange(len(table)), mask=~np.array(is_unpaired))
        columns = {name: table[name].take(paired_indices) for name in ("chosen", "rejected")}
        table = set_columns(table, columns | {"completion": table["chosen"].take(unpaired_indices)})
    return datasets.Dataset(table)

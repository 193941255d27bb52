"""Finds the pool rows that an audit round samples: those that only lack an audit to be validated."""

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prefsmith.curation.decisions.audit import is_source_refuted
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.row_metadata import compute_membership_mask, to_hash_array
from prefsmith.workspace.directory import Workspace


def find_unaudited_rows(workspace: Workspace, pool: Pool) -> NDArray[np.bool_]:
    """Return which rows of `pool` are `unvalidated` in `decisions/`, except those of refuted sources.

    The rows are matched by id, because a source can have a sampled and an unsampled part.
    """
    if not (step := workspace.get_finished_step("decisions")):
        return np.zeros(len(pool), bool)
    refuted_names = {
        name
        for name, source in step.result["sources"].items()
        if is_source_refuted(source.get("validated", True), source["audited"])
    }
    hashes = [
        to_hash_array(
            pq.read_table(path, filters=[("reason", "=", "unvalidated")], columns=["id"])["id"].to_pylist()
        )
        for path in step.path.glob("*.parquet")
    ]
    is_refuted = np.array([name in refuted_names for name in pool.sources])[pool.metadata["source"]]
    return compute_membership_mask(pool.metadata["id"], np.concatenate(hashes)) & ~is_refuted

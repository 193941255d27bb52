"""Writes and reads `decisions/` and `curated/`, which have one Parquet file per pool shard."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic_core import from_json, to_json
from scipy.special import expit

from prefsmith.core.pair import Pair, swap_meta_sides
from prefsmith.core.progress import create_progress_bar
from prefsmith.curation.decisions.features import JUDGES, NO_LABEL, Evidence
from prefsmith.curation.decisions.policy import DECISION_NAMES, DROP, FLIP, REASONS, DecisionPolicy, Decisions
from prefsmith.curation.pool.exclusions import RowExclusions
from prefsmith.curation.pool.folds import Folds
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.shards import Shard
from prefsmith.data.tables import (
    MESSAGE_COLUMNS,
    OPTIONAL_COLUMNS,
    apply_shard_schema,
    build_pairs_table,
    set_columns,
    to_records,
    write_table,
)
from prefsmith.workspace.decision_columns import GAP_COLUMNS, OTHER_GAP_PREFIX

_DETAILS = [
    f"{owner} label is right with probability {percent / 100:.2f}"
    for owner in ("the", "the judges'")
    for percent in range(101)
]
_JUDGE_DETAILS_OFFSET = 101


def read_decisions(directory: Path) -> Decisions:
    """Load the decision arrays of all rows from a `decisions/` directory."""
    parts = []
    for path in sorted(directory.glob("*.parquet")):
        table = pq.read_table(path, columns=["p_right", "decision", "reason"])
        codes = (
            pc.index_in(table[column], pa.array(names)).fill_null(0).to_numpy().astype(np.uint8)
            for column, names in (("decision", DECISION_NAMES), ("reason", REASONS))
        )
        parts.append([table["p_right"].to_numpy().astype(np.float32), *codes])
    return Decisions(*map(np.concatenate, zip(*parts, strict=True)))


def read_decision_row(directory: Path, pool: Pool, row_index: int) -> dict[str, Any]:
    """Return the record that `decisions/` has for the pool row `row_index`."""
    shard_index = int(np.searchsorted(pool.starts, row_index, "right")) - 1
    table = pq.read_table(_get_part_path(directory, shard_index))
    return to_records(table.slice(row_index - pool.starts[shard_index], 1))[0]


def write_decisions(
    pool: Pool,
    evidence: Evidence,
    exclusions: RowExclusions,
    folds: Folds,
    policy: DecisionPolicy,
    frozen_decisions: Decisions | None,
    staging_directory: Path,
    directory: Path,
) -> None:
    """Write one record per pool row to `directory`. `policy` decides the rows that are not frozen."""

    def get_task_arguments(start: int, stop: int) -> tuple[Any, ...]:
        return (
            evidence[start:stop],
            exclusions.codes[start:stop],
            pool.get_duplicate_origins(start, stop),
            frozen_decisions and frozen_decisions[start:stop],
        )

    is_plain = all(shard.is_plain for shard in pool.shards)
    optional_columns = ["tools"] if any("tools" in shard.columns for shard in pool.shards) else []
    writer = _DecisionWriter(policy, list(exclusions.notes), folds, is_plain, optional_columns)
    _write_shard_files(
        pool, writer, get_task_arguments, range(len(pool.shards)), "Deciding", staging_directory, directory
    )


def write_curated(
    pool: Pool,
    evidence: Evidence,
    decisions: Decisions,
    gold: Sequence[Pair],
    score_columns: list[str],
    staging_directory: Path,
    directory: Path,
) -> None:
    """Write the kept and flipped pool pairs, and then `gold`, to `directory`.

    Args:
        score_columns: Column pairs, as in `a,b`, whose values are swapped with the responses.
    """

    def get_task_arguments(start: int, stop: int) -> tuple[Any, ...]:
        return (
            evidence[start:stop],
            decisions.decisions[start:stop],
            decisions.correct_probability[start:stop],
        )

    table = build_pairs_table([pair.to_record() for pair in gold])
    is_gold_plain = pa.types.is_struct(table["prompt"].type.value_type)
    is_plain = is_gold_plain and all(shard.is_plain for shard in pool.shards)
    optional_columns = {name for name in OPTIONAL_COLUMNS if table[name].null_count < len(table)}
    optional_columns.update(name for shard in pool.shards for name in shard.columns if name != "status")
    is_used = decisions.decisions != DROP
    if (is_used & (evidence.groups == NO_LABEL) & ~evidence.has_verifier_label).any():
        optional_columns.add("soft_label")
    shard_indices = np.flatnonzero(np.logical_or.reduceat(is_used, pool.starts[:-1])).tolist()
    writer = _CuratedWriter(is_plain, optional_columns, [names.split(",") for names in score_columns])
    _write_shard_files(
        pool, writer, get_task_arguments, shard_indices, "Writing curated pairs", staging_directory, directory
    )
    gold_columns = {"curation": ["gold"] * len(table), "p_right": np.ones(len(table))}
    table = set_columns(apply_shard_schema(table, is_plain, optional_columns), gold_columns)
    if gold:  # Readers reject an empty file.
        write_table(table, _get_part_path(directory, len(pool.shards)))


def _write_shard_files(
    pool: Pool,
    writer: Callable[..., int],
    get_task_arguments: Callable[[int, int], tuple[Any, ...]],
    shard_indices: Iterable[int],
    progress_label: str,
    staging_directory: Path,
    directory: Path,
) -> None:
    """Write each shard's file to `staging_directory`, and move them to `directory` once all exist.

    An interrupted run resumes from the staged files.
    """
    for stale_directory in set(staging_directory.parent.glob("*")) - {staging_directory}:
        shutil.rmtree(stale_directory)
    paths = {
        index: _get_part_path(staging_directory.resolve() / str(index // 256), index)
        for index in shard_indices
    }
    missing_indices = [index for index, path in paths.items() if not path.exists()]
    tasks = (
        (pool.shards[index], paths[index], *get_task_arguments(*pool.starts[index : index + 2].tolist()))
        for index in missing_indices
    )
    row_count = sum(pool.shards[index].tally.rows for index in missing_indices)
    with create_progress_bar(progress_label, row_count) as bar:
        for count in pool.executor.map_tasks(writer, tasks):
            bar.update(count)
    for path in paths.values():
        path.rename(directory / path.name)
    shutil.rmtree(staging_directory.parent, ignore_errors=True)


def _get_part_path(directory: Path, shard_index: int) -> Path:
    return directory / f"part-{shard_index:06}.parquet"


@dataclass(frozen=True)
class _DecisionWriter:
    policy: DecisionPolicy
    notes: list[tuple[str, str]]
    folds: Folds
    is_plain: bool
    optional_columns: list[str]

    def __call__(
        self,
        shard: Shard,
        path: Path,
        evidence: Evidence,
        exclusion_codes: NDArray[np.uint32],
        duplicate_origins: dict[int, str],
        frozen_decisions: Decisions | None,
    ) -> int:
        table = shard.load_table()
        has_pool_label = table["status"].is_null().to_numpy() & table["id"].is_valid().to_numpy()
        table = apply_shard_schema(table, self.is_plain, self.optional_columns)
        is_included = exclusion_codes == 0
        is_silver = is_included & (evidence.groups == NO_LABEL)
        signs = evidence.signs
        decisions = self.policy.make_decisions(evidence, is_included)
        verification_columns = {}
        if frozen_decisions:
            decisions = decisions.with_overrides(frozen_decisions)
            verification_columns["frozen"] = pa.array(is_included & frozen_decisions.is_decided)
        decisions = decisions.with_verifier_labels(evidence)
        is_decided = is_included | evidence.has_verifier_label
        label_origins = np.select([is_silver, has_pool_label], ["judges", "pool"], "verifier")

        def to_float_column(values: np.ndarray) -> pa.Array:
            return pa.array(values.astype(float), mask=~is_decided | np.isnan(values))

        reasons, details = (
            np.array(texts, object)[exclusion_codes] for texts in zip(*self.notes, strict=True)
        )
        reasons[is_included] = np.array(REASONS, object)[decisions.reasons[is_included]]
        percents = np.rint(100 * decisions.correct_probability[is_included]).astype(int)
        detail_offsets = np.where(is_silver[is_included], _JUDGE_DETAILS_OFFSET, 0)
        details[is_included] = np.array(_DETAILS, object)[detail_offsets + percents]
        details[is_included & (reasons == "verified")] = "people labelled it for a verification"
        for index, origin in duplicate_origins.items():
            details[index] = details[index].format(origin)
        external_signals = {
            name: values * signs
            for name, values in evidence.signals.items()
            if name not in (*GAP_COLUMNS, JUDGES)
        }
        columns = {
            "id": table["id"],
            "decision": pa.array(DECISION_NAMES).take(decisions.decisions),
            "reason": pa.array(reasons, pa.string()),
            "detail": pc.coalesce(table["detail"], pa.array(details, pa.string())),
            "labelled_by": pa.array(label_origins, mask=~is_decided & ~has_pool_label),
            "p_right": to_float_column(decisions.correct_probability),
            **verification_columns,
            **{
                column: to_float_column(evidence.get_signal(name) * signs)
                for name, column in GAP_COLUMNS.items()
            },
            "judges_p": to_float_column(expit(evidence.get_signal(JUDGES) * signs)),
            **{OTHER_GAP_PREFIX + name: to_float_column(values) for name, values in external_signals.items()},
            "fold": pa.array(
                self.folds.get_folds(evidence.metadata["prompt"]).astype(np.int64), mask=~is_decided
            ),
            "file": pa.array(shard.list_row_files(), pa.string()),
        }
        content = _swap_sides(table, signs < 0).select(
            ["row", "source", *MESSAGE_COLUMNS, "meta", *self.optional_columns]
        )
        columns |= dict(zip(content.column_names, content.columns, strict=True))
        write_table(pa.table(columns), path)
        return len(table)


@dataclass(frozen=True)
class _CuratedWriter:
    is_plain: bool
    optional_columns: set[str]
    column_pairs: list[list[str]]

    def __call__(
        self,
        shard: Shard,
        path: Path,
        evidence: Evidence,
        decisions: NDArray[np.uint8],
        correct_probabilities: NDArray[np.float32],
    ) -> int:
        is_used = decisions != DROP
        table = shard.load_table().drop_columns(["row", "detail"]).filter(is_used)
        evidence = evidence[is_used]
        is_flipped = decisions[is_used] == FLIP
        has_verifier_label = evidence.has_verifier_label
        is_silver = (evidence.groups == NO_LABEL) & ~has_verifier_label
        # A margin or a vote fraction describes the old label, and does not apply to the new one.
        is_stale = is_flipped | is_silver | has_verifier_label
        null = pa.scalar(None, pa.float64())
        cleared = {name: pc.if_else(is_stale, null, table[name]) for name in ("margin", "soft_label")}
        judge_confidences = expit(np.abs(evidence.get_signal(JUDGES)).astype(float)).round(3)
        # A verified label has probability 1, whatever the judges' confidence was.
        is_uncertain = is_silver & ~is_flipped & (correct_probabilities[is_used] < 1)
        cleared["soft_label"] = pc.if_else(is_uncertain, judge_confidences, cleared["soft_label"])
        table = apply_shard_schema(set_columns(table, cleared), self.is_plain, self.optional_columns)
        curation_names = np.take(DECISION_NAMES, decisions[is_used])
        curation_values = pa.array(
            np.select([is_silver, has_verifier_label], ["silver", "verifier"], curation_names)
        )
        # `correct_probabilities` refer to the input labels, and `p_right` to the labels as written here.
        probabilities = correct_probabilities[is_used].astype(float)
        columns = {
            "curation": curation_values,
            "p_right": np.where(is_flipped, 1 - probabilities, probabilities),
        }
        table = _swap_sides(table, is_flipped != (evidence.signs < 0), self.column_pairs)
        write_table(set_columns(table, columns), path)
        return len(decisions)


def _swap_sides(
    table: pa.Table, is_swapped: NDArray[np.bool_], column_pairs: Sequence[list[str]] = ()
) -> pa.Table:
    if not is_swapped.any():
        return table
    responses = pa.chunked_array([*table["chosen"].chunks, *table["rejected"].chunks])
    rows = np.arange(len(table))
    rejected_rows = rows + len(table)
    sides = {
        "chosen": np.where(is_swapped, rejected_rows, rows),
        "rejected": np.where(is_swapped, rows, rejected_rows),
    }
    meta_texts = table["meta"].to_pylist()
    for row in np.flatnonzero(is_swapped).tolist():
        if meta_texts[row]:
            meta_texts[row] = to_json(swap_meta_sides(from_json(meta_texts[row]), column_pairs)).decode()
    swapped_columns = {name: responses.take(row_indices) for name, row_indices in sides.items()}
    return set_columns(table, swapped_columns | {"meta": pa.array(meta_texts, table["meta"].type)})

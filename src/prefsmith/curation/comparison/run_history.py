"""Adds a finished run to the workspace's history, and compares it with the earlier runs."""

from collections.abc import Sequence
from typing import Any

from prefsmith.core.confidence_intervals import estimate_paired_difference
from prefsmith.core.settings.data import ReadSettings
from prefsmith.curation.comparison.metrics import TestMetrics
from prefsmith.curation.comparison.run_records import (
    RunRecord,
    describe_configuration,
    encode_flags,
    find_unused_number,
    load_run_records,
    save_run_record,
)
from prefsmith.curation.context import RunContext
from prefsmith.curation.examples import fingerprint_examples
from prefsmith.curation.labelling.types import DataSplits
from prefsmith.curation.results import Change, EarlierRun, PoolCounts

_RESULT_FIELDS = {"pool", "gold_pairs", "test_pairs", "accuracy"}
# The hash of the pool also changes with these settings, so it then says nothing about the files.
_POOL_HASH_SETTINGS = {"benchmark", "against", *ReadSettings.model_fields}


def record_run(
    context: RunContext,
    pool_key: str,
    splits: DataSplits,
    counts: PoolCounts,
    label_counts: dict[str, int],
    metrics: TestMetrics,
) -> tuple[int, list[EarlierRun]]:
    """Save this run, and return its number and its comparison with each earlier run.

    A run with the configuration, inputs and results of the last one takes its number.
    """
    records = load_run_records(context.workspace)
    current = RunRecord(
        format="prefsmith run 1",
        number=find_unused_number(context.workspace, records),
        configuration=describe_configuration(context.job.model_dump(mode="json"), label_counts),
        content_hashes={
            "pool": pool_key,
            "gold": fingerprint_examples(splits.gold),
            "test": fingerprint_examples(splits.test),
            "model": context.model_loader.fingerprint,
        },
        pool=counts,
        gold_pairs=len(splits.gold),
        test_pairs=len(splits.test),
        accuracy=metrics.comparison.accuracy,
        outcome=metrics.comparison.outcome,
        test_keys=[f"{example.pair.id}:{example.pair.winner}" for example in splits.test],
        correct_flags={name: encode_flags(flags) for name, flags in metrics.is_correct.items()},
    )
    repeated = records.pop() if records and _is_repetition(records[-1], current) else None
    if repeated:
        current.number = repeated.number
    if current != repeated:
        save_run_record(context.workspace, current)
    return current.number, compare_runs(records, current, [example.prompt for example in splits.test])


def compare_runs(records: list[RunRecord], current: RunRecord, prompts: Sequence[str]) -> list[EarlierRun]:
    """Compare the curated model of `current`, whose test pairs have `prompts`, with that of each record."""
    # An imported record has only the hash of its test split, so a run with the same hash supplies the keys.
    keys_by_hash = {run.content_hashes["test"]: run.test_keys for run in (*records, current) if run.test_keys}
    earlier_runs = []
    for record in records:
        keys = keys_by_hash.get(record.content_hashes.get("test", ""), [])
        earlier_flags = dict(zip(keys, record.correct_flags["curated"], strict=True)) if keys else {}
        shared_pairs = [
            (flag == "1", earlier_flags[key] == "1", prompt)
            for key, flag, prompt in zip(
                current.test_keys, current.correct_flags["curated"], prompts, strict=True
            )
            if key in earlier_flags
        ]
        earlier_runs.append(
            EarlierRun(
                run=record.number,
                changes=_list_changes(record, current) if record.configuration else None,
                pool=record.pool,
                gold_pairs=record.gold_pairs,
                test_pairs=record.test_pairs,
                accuracy=record.accuracy,
                outcome=record.outcome,
                shared_test_pairs=len(shared_pairs) if keys else None,
                test_changed=set(keys) != set(current.test_keys) if keys else None,
                gain=estimate_paired_difference(*zip(*shared_pairs, strict=True)) if shared_pairs else None,
            )
        )
    return earlier_runs


def _is_repetition(earlier: RunRecord, current: RunRecord) -> bool:
    return (
        bool(earlier.configuration)
        and not _list_changes(earlier, current)
        and earlier.model_dump(include=_RESULT_FIELDS) == current.model_dump(include=_RESULT_FIELDS)
        and earlier.correct_flags.items() <= current.correct_flags.items()
    )


def _list_changes(earlier: RunRecord, current: RunRecord) -> dict[str, Change]:
    """Return the configuration entries that differ, and the inputs whose content changed under one name."""
    changes = _compare_values(earlier.configuration, current.configuration)
    for name, change in _compare_values(earlier.content_hashes, current.content_hashes).items():
        if name not in changes and not (name == "pool" and changes.keys() & _POOL_HASH_SETTINGS):
            changes[f"{name}_content"] = change
    return changes


def _compare_values(earlier: dict[str, Any], current: dict[str, Any]) -> dict[str, Change]:
    return {
        name: Change(earlier[name], value)
        for name, value in current.items()
        if earlier.get(name, value) != value
    }

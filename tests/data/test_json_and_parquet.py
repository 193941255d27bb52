"""Reading and writing JSON, JSON Lines and Parquet files."""

import gzip
import json
from dataclasses import replace
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from support import (
    generate_learnable_pairs,
    make_assistant_message,
    make_pair,
    make_user_message,
    write_jsonl,
)

from prefsmith import Pair, PrefsmithError, clean, read_pairs
from prefsmith.data import planning, writing
from prefsmith.data.readers import json_files
from prefsmith.data.writing import read_shards, write_records, write_shards

ROWS = [{"prompt": f"Café {index}\u2028?", "chosen": "007", "rejected": "NA"} for index in range(3)]
PAIRS = [make_pair(**row, source="set") for row in ROWS]
JSONL_BYTES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS).encode()
JSON_ARRAY_BYTES = json.dumps(ROWS, indent=2).encode()
TOOL_CALL_MESSAGE = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}],
}
PAIR_WITH_TOOLS = Pair(
    [make_user_message("Go")],
    [TOOL_CALL_MESSAGE],
    [make_assistant_message("No")],
    "s",
    {"n": [1]},
    tools=[{"type": "function"}],
    weight=2.0,
    margin=0.5,
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("set.jsonl", JSONL_BYTES),
        ("set.JSONL", b"\xef\xbb\xbf\r\n" + JSONL_BYTES.replace(b"\n", b"\r\n \r\n")),
        ("set.jsonl.gz", gzip.compress(JSONL_BYTES, mtime=0)),
        ("set.json", b"\xef\xbb\xbf" + JSON_ARRAY_BYTES),
        ("set.json.gz", gzip.compress(JSON_ARRAY_BYTES, mtime=0)),
        ("set.json", JSONL_BYTES),
        ("set.jsonl", JSON_ARRAY_BYTES),
    ],
    ids=range(7),
)
def test_json_is_read_regardless_of_suffix_bom_and_line_endings(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert list(read_pairs(tmp_path / name)) == PAIRS


def test_parquet_written_by_pyarrow_is_read(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "set.parquet")
    assert list(read_pairs(tmp_path / "set.parquet")) == PAIRS


def test_directory_input_skips_dropped_logs_and_repeated_files(tmp_path):
    write_jsonl(tmp_path / "set.jsonl", ROWS)
    write_jsonl(tmp_path / "set.jsonl.dropped.jsonl", [{"reason": "duplicate"}])
    (tmp_path / "README.md").write_text("About")
    assert list(read_pairs([tmp_path, tmp_path / "set.jsonl"])) == PAIRS


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.jsonl.zst", "out.json", "out.parquet"])
def test_written_pairs_round_trip(tmp_path, name):
    pairs = [replace(PAIRS[0], weight=3.0, margin=0.0, meta={"id": "a", "meta": None}), PAIR_WITH_TOOLS]
    write_records((pair.to_record() for pair in pairs), tmp_path / name)
    assert list(read_pairs(tmp_path / name)) == pairs


@pytest.mark.parametrize("pairs", [PAIRS, [PAIRS[0], PAIR_WITH_TOOLS]])
def test_datasets_library_loads_written_messages_unchanged(tmp_path, pairs):
    write_records((pair.to_record() for pair in pairs), tmp_path / "out.parquet")
    dataset = Dataset.from_parquet(str(tmp_path / "out.parquet"), cache_dir=tmp_path)
    assert [row["chosen"] for row in dataset] == [pair.chosen for pair in pairs]
    assert all(row.get("margin", 0) is not None for row in dataset)


def test_shards_share_one_schema(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_ROWS_PER_SHARD", 4)
    pairs = [*generate_learnable_pairs(7), PAIR_WITH_TOOLS]
    assert write_shards((pair.to_record() for pair in pairs), tmp_path) == 8
    assert len(list(tmp_path.iterdir())) == 2 and pq.read_table(tmp_path).num_rows == 8
    assert [Pair(**record) for record in read_shards(tmp_path)][-1] == PAIR_WITH_TOOLS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n \n", "has no rows"),
        ("a.json", b"[]", "has no rows"),
        ("a.json", JSON_ARRAY_BYTES[:-20], "not valid JSON.*line"),
        ("a.json", b"[" * 100_000, "not valid JSON"),
        ("a.jsonl", JSONL_BYTES + b"\n{oops", "row 4: the line is not JSON.*Correct or remove it"),
        ("a.jsonl", JSONL_BYTES.decode().encode("cp1252", "replace"), "row 1.*UTF-8"),
        ("a.jsonl", JSONL_BYTES.decode().encode("utf-16"), "Save it as UTF-8"),
        ("a.jsonl", b'{"good": 1, "bad": 2}', "row 1: the columns are 'good', 'bad'. Specify which hold"),
        ("a.jsonl.gz", gzip.compress(JSONL_BYTES, mtime=0)[:-12], "not a complete .gz file"),
        ("a.parquet", JSONL_BYTES, "cannot be read as Parquet"),
        ("a.docx", JSONL_BYTES, "unsupported file type"),
    ],
    ids=range(11),
)
def test_invalid_file_error_names_file_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PrefsmithError, match=f"{name}.*{message}"):
        list(read_pairs(tmp_path / name))


@pytest.mark.parametrize(
    ("limit_name", "size", "name", "content"),
    [
        ("MAX_ROW_BYTES", len(JSONL_BYTES.split(b"\n")[0]), "a.jsonl", JSONL_BYTES),
        ("MAX_JSON_BYTES", len(JSON_ARRAY_BYTES), "a.json", JSON_ARRAY_BYTES),
        ("MAX_JSON_BYTES", len(JSON_ARRAY_BYTES), "a.json.gz", gzip.compress(JSON_ARRAY_BYTES, mtime=0)),
    ],
    ids=range(3),
)
def test_input_one_byte_over_size_limit_is_rejected(tmp_path, monkeypatch, limit_name, size, name, content):
    monkeypatch.setattr(json_files, "_BLOCK_BYTES", 8)
    (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(json_files, limit_name, size)
    assert len(list(read_pairs(tmp_path / name))) == 3
    monkeypatch.setattr(json_files, limit_name, size - 1)
    with pytest.raises(PrefsmithError, match="is over"):
        list(read_pairs(tmp_path / name))


def test_single_line_document_may_exceed_row_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "_BLOCK_BYTES", 8)
    monkeypatch.setattr(json_files, "MAX_ROW_BYTES", 70)
    (tmp_path / "set.json").write_text(json.dumps({"data": ROWS}))
    assert list(read_pairs(tmp_path / "set.json")) == PAIRS


@pytest.mark.parametrize("line", [b"[INFO] export begins", b'["prompt", "chosen"]', b'[{"role": "user"}]'])
def test_bracketed_first_line_is_one_broken_row(tmp_path, line):
    (tmp_path / "a.jsonl").write_bytes(line + b"\n" + JSONL_BYTES)
    result = clean(tmp_path / "a.jsonl", tmp_path / "out.jsonl")
    assert (result.kept, result.dropped) == (3, {"broken_row": 1})


@pytest.mark.parametrize("indent", [None, 1])
def test_long_array_is_fully_parsed_only_once(tmp_path, monkeypatch, indent):
    (path := tmp_path / "set.json").write_text(json.dumps(ROWS, indent=indent, ensure_ascii=False), "utf-8")
    for size in range(8, path.stat().st_size):
        monkeypatch.setattr(json_files, "_HEAD_BYTES", size)
        assert list(read_pairs(path)) == PAIRS
    monkeypatch.setattr(planning, "_SAMPLE_ROW_COUNT", 1)
    monkeypatch.setattr(
        json_files, "_parse_document", parse_document := Mock(wraps=json_files._parse_document)
    )
    assert list(read_pairs(path)) == PAIRS and parse_document.call_count == 1


def test_hh_rlhf_transcripts_round_trip(public_data):
    path = public_data / "pairs/hh-harmless.jsonl.gz"
    rows = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    speakers = {"user": "Human", "assistant": "Assistant"}
    for row, pair in zip(rows, read_pairs(path), strict=True):
        for side in ("chosen", "rejected"):
            turns = pair.prompt + getattr(pair, side)
            assert "".join(f"\n\n{speakers[turn['role']]}: {turn['content']}" for turn in turns) == row[side]

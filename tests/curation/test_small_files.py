"""Many small files share shards, and each row keeps its location."""

import numpy as np
import pytest
from support import make_pair, write_jsonl

from prefsmith import PrefsmithError
from prefsmith.core.executors.process_pool import Executor
from prefsmith.core.settings.data import ReadSettings
from prefsmith.curation.pool import shards
from prefsmith.curation.pool.pool import Pool
from prefsmith.data.reading import Reader

FILE_COUNT = 300


@pytest.fixture
def input_directory(tmp_path):
    (directory := tmp_path / "pool").mkdir()
    for index in range(FILE_COUNT):
        pairs = [make_pair(f"Question {index}, part {part}") for part in range(1 + index % 2)]
        write_jsonl(directory / f"{index:03}.jsonl", pairs)
    return directory


def build_pool(input_directory):
    settings, writer, executor = ReadSettings(), shards.ShardWriter("first-turn", None), Executor(1)
    reader, directory = Reader(input_directory, settings), input_directory.parent / "shards"
    table_keys = shards.compute_table_keys(reader, settings, writer)
    [keys] = shards.write_shards(reader, table_keys, writer, directory, executor).values()
    return Pool([shards.load_shard(directory, key) for key in keys], "key", executor)


def test_rows_keep_their_file_and_number(input_directory):
    write_jsonl(input_directory / "copy.jsonl", [make_pair("Question 7, part 1")])
    pool = build_pool(input_directory)
    assert len(pool.shards) < FILE_COUNT / 10 and len(set(pool.compute_file_codes())) == FILE_COUNT + 1
    assert [(row.file, row.number) for row in pool.load_rows(np.arange(len(pool) - 1))] == [
        (str(input_directory / f"{index:03}.jsonl"), part + 1)
        for index in range(FILE_COUNT)
        for part in range(1 + index % 2)
    ]
    assert pool.get_duplicate_origins(0, len(pool)) == {len(pool) - 1: f"{input_directory}/007.jsonl, row 2"}


def test_added_file_leaves_earlier_shards_unchanged(input_directory):
    contents = [shard.content for shard in build_pool(input_directory).shards]
    write_jsonl(input_directory / "new.jsonl", [make_pair("A new question")])
    assert [shard.content for shard in build_pool(input_directory).shards][: len(contents) - 1] == contents[
        :-1
    ]


def test_unreadable_file_is_rejected_among_readable_ones(input_directory):
    (input_directory / "150.jsonl").write_text("{oops\n{oops\n")
    with pytest.raises(PrefsmithError, match=r"150\.jsonl, row 1"):
        build_pool(input_directory)

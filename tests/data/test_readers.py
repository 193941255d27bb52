"""Reading spreadsheets, Arrow files, directories, glob patterns, in-memory rows and Hub datasets."""

import csv
import gzip
import io
import json
import os
from compression import zstd
from functools import reduce
from struct import pack
from zipfile import ZipFile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st
from support import (
    make_assistant_message,
    make_user_message,
    read_jsonl,
    read_pair_texts,
    run_cli,
    write_jsonl,
)

from prefsmith import PrefsmithError, clean, read_pairs

HEADER = ["prompt", "chosen", "rejected"]
CELLS = [("Code, please; now", "007", "NA"), ('Say "hi"\ntwice', "[1, 2]", "null"), ("Café?", "1e3", " 1.50")]
ROWS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]
CONVERSATIONAL_ROWS = [
    {
        "prompt": [make_user_message("Hi"), make_assistant_message("It's me"), make_user_message(prompt)],
        "chosen": [make_assistant_message(chosen)],
        "rejected": rejected,
    }
    for prompt, chosen, rejected in CELLS
]


def to_csv_bytes(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode()


def save_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


CSV_BYTES = to_csv_bytes([HEADER, *CELLS])
FILE_CONTENTS = {
    "plain.csv": CSV_BYTES,
    "excel.CSV": b"\xef\xbb\xbfsep=;\r\n" + to_csv_bytes([HEADER, *CELLS], delimiter=";"),
    "unix.tsv": to_csv_bytes([HEADER, *CELLS], delimiter="\t", lineterminator="\n"),
    "tabs.csv": to_csv_bytes([HEADER, *CELLS], delimiter="\t"),
    "titled.csv": to_csv_bytes(
        [["Votes, week 3: prompt", "", ""], [], [" Prompt", "CHOSEN ", "Rejected"], *CELLS]
    ),
    "gaps.csv": to_csv_bytes([[], HEADER, CELLS[0], [], ["", " ", ""], HEADER, *CELLS[1:], []]),
    "indexed.csv": pd.DataFrame(ROWS).to_csv().encode(),
    "packed.csv.gz": gzip.compress(CSV_BYTES, mtime=0),
    "packed.csv.zst": zstd.compress(CSV_BYTES),
    "packed.jsonl.zst": zstd.compress("\n".join(map(json.dumps, ROWS)).encode()),
    "commas.jsonl": ",\n".join(map(json.dumps, ROWS)).encode(),
    "mac.jsonl": "\r".join(map(json.dumps, ROWS)).encode(),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}).encode(),
    "split.json": pd.DataFrame(ROWS).to_json(orient="split").encode(),
    "index.json": pd.DataFrame(ROWS).to_json(orient="index").encode(),
    "pandas.json": pd.DataFrame(ROWS).to_json().encode(),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_common_csv_and_json_variants_are_read(tmp_path, name):
    (tmp_path / name).write_bytes(FILE_CONTENTS[name])
    assert read_pair_texts(tmp_path / name) == CELLS


@given(
    st.lists(st.tuples(*[st.text('a,;\t|"\r\n é').map("x{}".format)] * 3), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_arbitrary_text_round_trips_through_csv(tmp_path_factory, cells, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(to_csv_bytes([HEADER, *cells], delimiter=delimiter))
    assert read_pair_texts(path) == cells


def test_unquoted_tsv_and_space_padded_csv_are_read(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tchosen\trejected\nQ\t"Hi," I said\tNo\n')
    (tmp_path / "b.csv").write_text('prompt, chosen, rejected\nQ, "Hi, you", No\n')
    assert read_pair_texts(tmp_path) == [("Q", '"Hi," I said', "No"), ("Q", "Hi, you", "No")]


def test_messages_serialized_in_csv_are_decoded(tmp_path):
    pd.DataFrame(CONVERSATIONAL_ROWS).to_csv(tmp_path / "lists.csv")
    Dataset.from_list(CONVERSATIONAL_ROWS).to_csv(tmp_path / "arrays.csv")
    assert [pair.id for pair in read_pairs(tmp_path)] == [
        pair.id for pair in read_pairs(CONVERSATIONAL_ROWS)
    ] * 2


def test_broken_csv_rows_are_logged_with_line_numbers(tmp_path):
    (tmp_path / "a.csv").write_bytes(
        CSV_BYTES + b'Q,yes, indeed,no\nQ,"a "quote" here",no\nQ,fine,no\nQ,"cut o'
    )
    result = clean(tmp_path / "a.csv", tmp_path / "out.jsonl")
    assert (result.kept, result.dropped) == (4, {"broken_row": 3})
    assert [row["row"] for row in read_jsonl(result.dropped_file)] == [6, 7, 9]


@pytest.mark.parametrize("delimiter", ",\t")
def test_unclosed_quote_does_not_consume_following_rows(tmp_path, delimiter):
    rows = [HEADER, ["Q", '"Hi', "b"], *([f"Q{index}", "a", "b"] for index in range(20))]
    if delimiter == "\t":
        rows.append(["Q", 'It is 12"', "b"])
    (tmp_path / "a.csv").write_text("\n".join(map(delimiter.join, rows)))
    result = clean(tmp_path / "a.csv", tmp_path / "out.jsonl")
    assert (result.read, result.dropped) == (len(rows) - 1, {"broken_row": 1} if delimiter == "," else {})


def test_numpy_arrays_serialized_in_csv_are_decoded(tmp_path):
    rows = [{"prompt": "Q", "responses": ["it's 1 2", 'b "c"'], "scores": [-1.0, 3.0]}]
    Dataset.from_list(rows).to_csv(tmp_path / "a.csv")
    assert read_pair_texts(tmp_path) == [("Q", 'b "c"', "it's 1 2")]


def test_lone_surrogate_makes_broken_row(tmp_path):
    assert clean([*ROWS, ROWS[0] | {"note": "\ud83d"}], tmp_path / "out.jsonl").dropped == {"broken_row": 1}


@pytest.mark.parametrize("depth", [220, 5000])
def test_excessive_nesting_makes_broken_row(tmp_path, depth):
    nested_row = ROWS[0] | {"note": reduce(lambda inner, _: [inner], range(depth), [])}
    assert clean([*ROWS, nested_row], tmp_path / "out.jsonl").dropped == {"broken_row": 1}


@pytest.mark.parametrize("depth", [63, 64, 198, 199])
@pytest.mark.parametrize("is_pointwise", [False, True])
def test_rows_within_nesting_limit_round_trip(tmp_path, depth, is_pointwise):
    rows = (
        [{"prompt": "Q", "response": text, "score": len(text)} for text in ("a", "bb", "ccc")]
        if is_pointwise
        else ROWS * 2
    )
    nested_row = rows[0] | {"note": reduce(lambda inner, _: [inner], range(depth), 1)}
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [nested_row, *rows[1:]])))
    result = clean(tmp_path / "a.jsonl", tmp_path / "out.parquet")
    assert result.dropped.get("broken_row", 0) == (depth >= 64)
    assert read_pair_texts(tmp_path / "out.parquet")


@pytest.mark.parametrize("end_offset", [40, 2**30])
def test_out_of_bounds_arrow_offset_is_rejected(tmp_path, end_offset):
    table = pa.table({"prompt": ["Why?", "How?", "When?"], "chosen": ["a"] * 3, "rejected": ["b"] * 3})
    pa.feather.write_feather(table, path := tmp_path / "a.arrow", compression="uncompressed")
    path.write_bytes(path.read_bytes().replace(pack("4i", 0, 4, 8, 13), pack("4i", 0, 4, end_offset, 13)))
    with pytest.raises(PrefsmithError, match="cannot be read as a table"):
        read_pair_texts(path)


def test_workbook_without_sheets_is_rejected(tmp_path):
    pd.DataFrame(ROWS).to_excel(tmp_path / "original.xlsx")
    with ZipFile(tmp_path / "original.xlsx") as original, ZipFile(tmp_path / "a.xlsx", "w") as damaged:
        for name in original.namelist():
            damaged.writestr(name, original.read(name).replace(b"<sheet ", b"<other "))
    with pytest.raises(PrefsmithError, match="has no sheet"):
        read_pair_texts(tmp_path / "a.xlsx")


def test_scores_that_would_overflow_are_dropped(tmp_path):
    scores = [("a", 1), ("b", 2), ("c", 3), ("d", 1e308), ("d", 1e308)]
    rows = [{"prompt": "Q", "response": text, "score": score} for text, score in scores]
    assert clean(rows, tmp_path / "out.jsonl").dropped == {"bad_number": 2}


def test_every_worksheet_with_pairs_is_read(tmp_path):
    numeric_rows = [["prompt", "response 1", "response 2", "winner"], ["6*7?", 41, 42.0, 2]]
    path = save_workbook(
        tmp_path / "b.xlsx", notes=[["Read me"]], one=[["Title"], [], HEADER, *CELLS], two=numeric_rows
    )
    assert read_pair_texts(path) == [*CELLS, ("6*7?", "42", "41")]
    assert {pair.source for pair in read_pairs(path)} == {"b/one", "b/two"}


def test_workbook_is_parsed_once(tmp_path):
    pairs = read_pairs(path := save_workbook(tmp_path / "a.xlsx", one=[HEADER, *CELLS]))
    path.unlink()
    assert [pair.texts for pair in pairs] == CELLS


def test_merged_cell_is_copied_to_all_its_rows(tmp_path):
    path = save_workbook(
        tmp_path / "a.xlsx", one=[["prompt", "answer", "score"], ["Q", "no", 1], [None, "yes", 2]]
    )
    workbook = openpyxl.load_workbook(path)
    workbook["one"].merge_cells("A2:A3")
    workbook.save(path)
    assert read_pair_texts(path) == [("Q", "yes", "no")]


def test_cell_truncated_by_excel_is_rejected(tmp_path):
    path = save_workbook(tmp_path / "a.xlsx", one=[HEADER, ["Q", "x" * 32_767, "no"]])
    with pytest.raises(PrefsmithError, match="row 2: a cell was truncated"):
        read_pair_texts(path)


def test_arrow_files_and_saved_datasets_are_read(tmp_path):
    pa.feather.write_feather(pa.Table.from_pylist(ROWS), tmp_path / "a.arrow")
    Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved", num_shards=2)
    assert read_pair_texts(tmp_path) == CELLS * 2
    assert {pair.source for pair in read_pairs(tmp_path)} == {"a", "saved"}


def test_dataset_dict_with_several_splits_is_rejected(tmp_path):
    splits = DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(ROWS))
    splits.save_to_disk(tmp_path / "set")
    for inputs in (splits, tmp_path / "set"):
        with pytest.raises(PrefsmithError, match=r"test.*one"):
            read_pairs(inputs)


def test_globs_select_splits_and_directory_with_mixed_splits_is_rejected(tmp_path):
    for name, row in zip(("a/train.jsonl", "b/train.jsonl", "b/test.jsonl"), ROWS, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_jsonl(tmp_path / name, [row])
    assert read_pair_texts(f"{tmp_path}/**/train.*") == CELLS[:2]
    assert [pair.source for pair in read_pairs(tmp_path / "*")] == ["a/train", "b/test", "b/train"]
    with pytest.raises(PrefsmithError, match=r"test\.jsonl is in the same directory as a train split"):
        read_pairs(tmp_path)


def test_warning_names_unsupported_files_in_directory(tmp_path):
    for name in ("a.csv", "b.xls", "README.md"):
        (tmp_path / name).write_bytes(CSV_BYTES)
    assert "unsupported types: 'b.xls'." in run_cli("clean", tmp_path, "-o", tmp_path / "out.jsonl").stderr


@pytest.mark.parametrize(
    "convert_rows",
    [
        list,
        iter,
        pd.DataFrame,
        pa.Table.from_pylist,
        Dataset.from_list,
        lambda rows: Dataset.from_list(rows).to_pandas(),
        lambda rows: Dataset.from_list(rows[::-1]).select([2, 1, 0]),
        lambda rows: Dataset.from_list(rows).to_iterable_dataset(),
        lambda rows: list(read_pairs(rows)),
    ],
)
def test_in_memory_inputs_give_same_pairs(convert_rows):
    assert [pair.id for pair in read_pairs(convert_rows(CONVERSATIONAL_ROWS))] == [
        pair.id for pair in read_pairs(CONVERSATIONAL_ROWS)
    ]


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A local directory with the layout of a Hub dataset. `datasets` loads both in the same way."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    directory = tmp_path / "votes"
    (directory / "extra").mkdir(parents=True)
    for name, row in zip(("a.jsonl", "b.jsonl", "extra/train.jsonl"), ROWS, strict=True):
        write_jsonl(directory / name, [row])
    files = [{"split": "train_prefs", "path": "a.jsonl"}, {"split": "test_prefs", "path": "b.jsonl"}]
    configs = [
        {"config_name": "default", "data_files": files},
        {"config_name": "small", "data_files": "b.jsonl"},
    ]
    (directory / "README.md").write_text(f"---\nlicense: cc-by-4.0\nconfigs: {json.dumps(configs)}\n---\n")
    return f"hf:{directory}"


def test_hub_dataset_is_selected_by_config_and_split(repository):
    assert read_pair_texts([f"{repository}@train_prefs", f"{repository}:small"]) == CELLS[:2]
    assert {(pair.source, pair.licence) for pair in read_pairs(f"{repository}:small")} == {
        ("votes:small", "cc-by-4.0")
    }
    with pytest.raises(PrefsmithError, match="has the splits train_prefs, test_prefs"):
        read_pairs(repository)


def test_hub_config_can_name_subdirectory(repository):
    os.remove(f"{repository[3:]}/README.md")  # noqa: PTH107
    assert read_pair_texts(f"{repository}:extra") == CELLS[2:]


@pytest.mark.parametrize("name", ["data/pairs", "gone/pairs.jsonl", "pairs", "./gone/pairs"])
def test_mistyped_path_is_not_sent_to_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert "does not exist" in run_cli("clean", name, "-o", "out.jsonl").error


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV_BYTES.decode().encode("utf-16")[:-1], "Save it as CSV UTF-8"),
        ("a.csv", b"prompt,chosen,chosen\na,b,c", "two columns are named 'chosen'"),
        ("a.csv", b"Title\nask;up;down\na;b;c", "the columns are 'ask', 'up', 'down'"),
        ("a.csv", b"prompt,chosen,rejected\n", "has no rows"),
        ("a.csv", CSV_BYTES + b'Q,no,"a "b" c\nwell\nthis, is, prose"', "row 6: a quote is not closed"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}).encode(), "several sets of rows"),
        ("a.csv", b"", "has no rows"),
        ("a.csv.zst", zstd.compress(CSV_BYTES)[:-9], "not a complete .zst file"),
        ("a.xlsx", CSV_BYTES, "cannot be read as xlsx"),
        ("a.arrow", CSV_BYTES, "cannot be read as Arrow"),
    ],
    ids=range(10),
)
def test_invalid_file_error_names_file_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PrefsmithError, match=f"{name}.*{message}"):
        read_pair_texts(tmp_path / name)


def test_workspace_input_error_names_both_data_directories(tmp_path):
    (tmp_path / "workspace.json").write_text("{}")
    with pytest.raises(PrefsmithError, match=r"training, use \S+training_set.* hard labels, use \S+curated"):
        read_pairs(tmp_path)


@pytest.mark.parametrize(
    ("encoding", "delimiter", "cells"),
    [
        ("cp1252", ";", ("Was kostet ein Café?", "Das macht 3 €, „ungefähr“.", "Ich weiß es nicht.")),
        ("cp1252", ",", ("How cold is ice?", "It is 0 °C, “roughly”.", "Ask José.")),
        ("cp1251", ";", ("Сколько ног у паука?", "У паука восемь ног.", "Не знаю.")),  # noqa: RUF001
        ("utf-16", "\t", ("蜘蛛有几条腿", "八条腿", "Six.")),
    ],
)
def test_excel_encodings_read_like_utf8(tmp_path, encoding, delimiter, cells):
    text = to_csv_bytes([HEADER, cells], delimiter=delimiter).decode()
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert read_pair_texts(tmp_path / "a.csv")[-1] == cells

"""Tests of spreadsheet export and import."""

import csv
import json
from dataclasses import replace

import pytest
from annotation_client import create_workspace, read_answers, read_outcomes
from mock_judges import ATTRIBUTES
from openpyxl import load_workbook
from sheet_filling import choose_by_score, fill_sheet, read_sheet_rows
from support import generate_learnable_pairs, make_assistant_message, make_pair, run_cli

from prefsmith import PrefsmithError, labels, status
from prefsmith.data.row import Row
from prefsmith.workspace.directory import Workspace
from prefsmith.workspace.label_store import LabelStore, Selection

FORMULA_PAIR = make_pair(
    '=HYPERLINK("http://x","y")', "+1 kind\x07", " @SUM(A1) rude " + "\N{GRINNING FACE}" * 20_000
)
PAIRS = [FORMULA_PAIR, *generate_learnable_pairs(39)]
WINNERS = {pair.id: pair.winner for pair in PAIRS}


@pytest.fixture
def workspace(tmp_path):
    with (
        Workspace.open(tmp_path / "workspace") as created_workspace,
        LabelStore.open(created_workspace.path) as store,
    ):
        guidance = {"attributes": ATTRIBUTES}
        store.start_round(0, [Selection(pair.id, 0, "audit", Row("f", 1, pair), guidance) for pair in PAIRS])
    return created_workspace.path


@pytest.fixture
def sheet(workspace, tmp_path):
    return labels(workspace, output=tmp_path / "queue.xlsx").output


def test_imported_labels_record_annotator_and_display_order(workspace, sheet):
    assert 12 < [choose_by_score(row) for row in read_sheet_rows(sheet)].count("a") < 28
    fill_sheet(sheet, count=30)
    result = run_cli("labels", workspace, sheet, "--by", "Ana", "--json").json
    assert (result["new"], result["blank"], result["waiting"]) == (30, 10, 10)
    assert read_outcomes(workspace) == dict(list(WINNERS.items())[:30])
    for label, row in zip(read_answers(workspace), read_sheet_rows(sheet), strict=False):
        assert (label.labeller, label.kind, label.sampling, label.details) == ("Ana", "gold", "audit", {})
        assert (label.shown_first == label.winner) == (row["winner"] == "a")
    assert labels(workspace, sheet, by="Ana").new == 0
    assert "Audit of : of 30 labels, 100.0%" in run_cli("status", workspace).stdout
    assert len(read_sheet_rows(labels(workspace, output=sheet.with_name("rest.xlsx")).output)) == 10


def test_cells_are_escaped_as_text_and_truncated_to_cell_limit(workspace, sheet):
    assert {cell.data_type for row in load_workbook(sheet).active for cell in row if cell.value} == {"s"}
    row = read_sheet_rows(sheet)[0]
    assert (
        row["conversation"] == FORMULA_PAIR.texts[0]
        and "does not fit" in row["response_a"] + row["response_b"]
    )
    with labels(workspace, output=sheet.with_suffix(".csv")).output.open(encoding="utf-8-sig") as file:
        assert not [
            cell for row in csv.reader(file) for cell in row if cell.lstrip().startswith(tuple("=+-@"))
        ]


def test_import_accepts_reordered_csv_with_alternative_spellings(workspace, sheet, tmp_path):
    spellings = {"a": [" A ", "Response A", "left"], "b": ["B.", "response_b", "RIGHT"]}
    rows = [
        [spellings[choose_by_score(row)][index % 3], row["id"].upper(), "Ben"]
        for index, row in enumerate(read_sheet_rows(sheet))
    ]
    with (path := tmp_path / "typed.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Round one"], [], ["Winner ", "ID", "Labeler"], *rows[::-1], [""] * 3]
        )
    labels(workspace, path)
    assert read_outcomes(workspace) == WINNERS and {label.labeller for label in read_answers(workspace)} == {
        "Ben"
    }


@pytest.mark.parametrize(
    ("cells", "expected_message"),
    [
        ({"winner": "1"}, "the winner '1' is none of a, b"),
        ({"winner": "a>b?"}, "is none of a, b"),
        ({"winner": "a", "id": "pair-123"}, "never in this workspace's queue"),
        ({"winner": "a", "category": "cooking"}, "the category 'cooking' should be 'information seeking'"),
    ],
)
def test_invalid_row_is_reported_and_nothing_is_imported(workspace, sheet, cells, expected_message):
    fill_sheet(fill_sheet(sheet), lambda row: cells, count=1)
    error = run_cli("labels", workspace, sheet).error
    assert "row 2" in error and expected_message in error and not read_outcomes(workspace)


def test_corrections_replace_votes_and_even_splits_discard_pairs(workspace, sheet, tmp_path):
    def choose_wrong_answer(row):
        return {"winner": "ab".replace(choose_by_score(row), ""), "note": "Hm", "category": "Editing"}

    first = fill_sheet(sheet, choose_wrong_answer, count=2, save_as=tmp_path / "first.xlsx")
    corrected = fill_sheet(sheet, count=2, save_as=tmp_path / "corrected.xlsx")
    for path in (first, corrected, first):
        labels(workspace, path, by="Ana")
    assert read_outcomes(workspace) == dict(list(WINNERS.items())[:2])
    assert read_answers(workspace)[0].details == {
        "note": "Hm",
        "attributes": ATTRIBUTES | {"category": "editing"},
    }
    labels(workspace, first, by="Ben")
    assert (
        set(read_outcomes(workspace).values()) == {"undecided"} and status(workspace).labels["discarded"] == 2
    )
    assert "Annotators disagree on 2 pairs" in run_cli("status", workspace).stdout
    labels(workspace, corrected, by="Cy")
    assert read_outcomes(workspace) == dict(list(WINNERS.items())[:2])


def test_existing_file_is_not_overwritten(workspace, sheet, tmp_path):
    with pytest.raises(PrefsmithError, match="may hold labels"):
        labels(workspace, output=sheet)
    assert "not a workspace" in run_cli("status", tmp_path).error


def test_answers_are_stored_even_if_export_fails_or_is_empty(workspace, sheet):
    with pytest.raises(PrefsmithError, match="may hold labels"):
        labels(workspace, fill_sheet(sheet, count=5), sheet)
    assert len(read_outcomes(workspace)) == 5
    assert labels(workspace, fill_sheet(sheet), sheet.with_name("rest.xlsx")).output is None
    assert read_outcomes(workspace) == WINNERS


def test_reimported_file_counts_as_one_vote(workspace, sheet, tmp_path):
    def save_copy(directory_name, winner):
        (tmp_path / directory_name).mkdir(exist_ok=True)
        return fill_sheet(sheet, lambda row: winner, count=1, save_as=tmp_path / directory_name / sheet.name)

    ana, ben = save_copy("ana", "a"), save_copy("ben", "b")
    for by in (None, "Ana", None):
        labels(workspace, ana, by=by)
    labels(workspace, ben)
    assert list(read_outcomes(workspace).values()) == ["undecided"]
    labels(workspace, save_copy("corrected", "b"), by="Ana")
    labels(workspace, [ana, ben])
    assert list(read_outcomes(workspace).values()) == [read_answers(workspace)[-1].winner] != ["undecided"]


def test_non_ascii_text_in_tool_calls_and_results_is_not_escaped(tmp_path):
    call = {"function": {"name": "search", "arguments": json.dumps({"city": "北京"})}}
    turns = [
        make_assistant_message("") | {"tool_calls": [call]},
        {"role": "tool", "content": json.dumps(["晴"])},
    ]
    pair = replace(make_pair(), chosen=turns, tools=[{"description": "天气"}], id="")
    labels(create_workspace(tmp_path / "workspace", [pair]), output=tmp_path / "queue.csv")
    text = (tmp_path / "queue.csv").read_text("utf-8-sig")
    assert all(word in text for word in ("北京", "晴", "天气")) and "\\u" not in text

"""`labels`: export the queue as a spreadsheet, and import annotators' answers."""

from dataclasses import dataclass
from pathlib import Path

from prefsmith.annotation.spreadsheets.reader import read_answers
from prefsmith.annotation.spreadsheets.writer import write_sheet
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath
from prefsmith.core.progress import log
from prefsmith.data.readers.discovery import Inputs
from prefsmith.data.results import Result
from prefsmith.workspace.directory import QUEUE_DIRECTORY, Workspace
from prefsmith.workspace.label_store import SEED, LabelStore
from prefsmith.workspace.verification_store import VerificationStore


@dataclass(frozen=True)
class LabelsResult(Result):
    """The row counts of an import, and the path of an export."""

    read: int  # Rows with an answer.
    new: int  # Answers that were not already stored.
    blank: int  # Rows without an answer.
    waiting: int  # Pairs that are still in the queue.
    output: Path | None


def labels(
    workspace: StrPath, files: Inputs | None = None, output: StrPath | None = None, by: str | None = None
) -> LabelsResult:
    """Import annotators' answers, then export the remaining queue. This works while `curate` is running.

    Args:
        workspace: The directory that `curate` created.
        files: Completed spreadsheets to import.
        output: A new .xlsx or .csv file for the unanswered pairs. It is not written if there are none.
        by: The annotator's name, for rows without a `labeller`.

    Returns:
        The row counts, and the path of the spreadsheet if one was written.

    Raises:
        PrefsmithError: There is nothing to import or export, `output` exists, or a row is invalid. An
            invalid row prevents the whole import.
    """
    directory = Workspace.open_existing(Path(workspace).expanduser()).path
    output_path = None if output is None else Path(output).expanduser()
    if not files and not output_path:
        raise PrefsmithError("Give files of answers to import, or -o FILE.xlsx to export the queue.")
    read_count = new_count = blank_count = 0
    with LabelStore.open(directory) as store:
        if files:
            answers = read_answers(files, directory, store, by)
            read_count = len(answers.labels)
            new_count = store.record_labels(answers.labels)
            blank_count = answers.blank_count
        pending_count = len(store.list_pending_ids())
        queue = store.list_queue() if output_path else []
    if not pending_count and not files:
        raise PrefsmithError(f"The queue is empty. `prefsmith status {workspace}` shows the next step.")
    if output_path and queue:
        write_sheet(queue, output_path)
    return LabelsResult(read_count, new_count, blank_count, pending_count, output_path if queue else None)


def read_queue_sheets(workspace: Path) -> None:
    """Import the answers from the spreadsheets in the workspace's queue directory."""
    paths = sorted((workspace / QUEUE_DIRECTORY).glob("[!.~]*"))
    for path in paths:
        if path.suffix.lower() in (".ods", ".xls", ".xlsm", ".numbers"):
            log.warning("%s is not read. Save it as .xlsx or .csv.", path)
    if sheet_paths := [path for path in paths if path.suffix.lower() in (".xlsx", ".csv")]:
        labels(workspace, sheet_paths)


def ensure_queue_sheet(workspace: Path) -> str:
    """Return the relative path of the current round's spreadsheet, which has the whole queue."""
    with LabelStore.open(workspace) as store:
        selections = [
            selection
            for selection in store.list_selection_summaries()
            if selection.is_queued and selection.requesting_round is not None
        ]
        # The initial queue can be refilled until there is enough gold, so its file name includes a count.
        stem = (
            f"start-{len(selections)}" if selections[-1].sampling == SEED else f"round-{selections[-1].round}"
        )
        return _ensure_sheet(workspace, stem, store, store.list_pending_ids())


def ensure_verification_sheet(workspace: Path, verification: int) -> str | None:
    """Return the relative path of a sheet with the verification's waiting pairs, or None if none waits."""
    with LabelStore.open(workspace) as store:
        verifications = VerificationStore(store)
        if not (waiting_ids := verifications.list_waiting_ids(verification)):
            return None
        stem = f"verification-{verifications.get_last_draw_number(verification)}"
        return _ensure_sheet(workspace, stem, store, waiting_ids)


def _ensure_sheet(workspace: Path, stem: str, store: LabelStore, pair_ids: list[str]) -> str:
    """Write `pair_ids` to the sheet `stem` in the queue directory, and return its relative path.

    An existing sheet is never overwritten, because an annotator may be editing it.
    """
    relative_path = f"{QUEUE_DIRECTORY}/{stem}.xlsx"
    if not (workspace / relative_path).exists():
        write_sheet(list(map(store.get_selection, pair_ids)), workspace / relative_path)
    return relative_path

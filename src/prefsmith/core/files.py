"""Atomic writes, file locks and checks that protect existing files."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from prefsmith.core.errors import PrefsmithError

StrPath = str | os.PathLike[str]

_TEMPORARY_PREFIX = ".unfinished-"
_LOCK_FILE = ".in-use"
_LOCK_GRACE_SECONDS = 2


@contextmanager
def write_path_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `target` if the block succeeds."""
    target = target.resolve()
    with create_temporary_directory(target.parent) as temporary_directory:
        temporary_path = temporary_directory / target.name
        yield temporary_path
        for path in [temporary_path, *temporary_path.rglob("*")]:
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        if target.is_dir() and temporary_path.is_dir():
            target.rename(f"{temporary_path}.replaced")
        temporary_path.replace(target)


def write_bytes_atomically(target: Path, content: bytes) -> None:
    with write_path_atomically(target) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def create_temporary_directory(parent_directory: Path) -> Iterator[Path]:
    """Yield a directory that is deleted when the block ends, or by a later call if the process is killed."""
    parent_directory.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_directories(parent_directory)
    with (
        tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=parent_directory) as temporary_directory,
        FileLock(Path(temporary_directory, _LOCK_FILE)),
    ):
        yield Path(temporary_directory)


def _remove_abandoned_directories(directory: Path) -> None:
    """Delete the temporary directories that killed processes left in `directory`.

    Such a directory can be as large as the input. It is abandoned if no process holds its lock.
    """
    for lock_path in directory.glob(f"{_TEMPORARY_PREFIX}*/{_LOCK_FILE}"):
        with suppress(OSError):
            # A lock file that was just created may not have been acquired yet.
            if time.time() - lock_path.stat().st_mtime > _LOCK_GRACE_SECONDS:
                with FileLock(lock_path, timeout=0):
                    shutil.rmtree(lock_path.parent)


@contextmanager
def acquire_exclusive_lock(lock_path: Path, busy_message: str, advice: str = "Wait for it") -> Iterator[None]:
    """Hold a file lock for the duration of the block. The system releases it if the process is killed.

    Raises:
        PrefsmithError: The lock is already held. The message consists of `busy_message` and `advice`.
    """
    try:
        lock = FileLock(lock_path, thread_local=False).acquire(timeout=0)
    except Timeout:
        raise PrefsmithError(f"{busy_message}. {advice}, or stop it.") from None
    with lock:
        yield


def is_unfinished(path: Path) -> bool:
    """Return whether `path` is the temporary directory of an atomic write, in progress or abandoned."""
    return path.name.startswith(_TEMPORARY_PREFIX)


def check_no_input_overwritten(inputs: Iterable[Path], *outputs: Path) -> None:
    """Raise `PrefsmithError` if any of `inputs` is one of `outputs` or is inside one."""
    outputs_by_resolved_path = {output.resolve(): output for output in outputs}
    for path in inputs:
        resolved_path = path.resolve()
        for ancestor in (resolved_path, *resolved_path.parents):
            if output := outputs_by_resolved_path.get(ancestor):
                raise PrefsmithError(f"Writing {output} would replace the input {path}. Choose another -o.")


def check_output_ownership(
    path: Path, is_owned: Callable[[Path], bool], advice: str = "Give -o a new or empty directory"
) -> None:
    """Raise `PrefsmithError` if writing to `path` could replace a file that prefsmith did not write.

    `is_owned` is called for each entry if `path` is a directory, and for `path` itself if it is a file.
    """
    for entry in sorted(path.iterdir()) if path.is_dir() else filter(Path.exists, [path]):
        if not is_unfinished(entry) and not is_owned(entry):
            raise PrefsmithError(f"Cannot write to {path}: prefsmith did not write {entry.name}. {advice}.")


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

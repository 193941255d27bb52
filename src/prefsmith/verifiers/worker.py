"""The main module of a worker process. It receives a verifier, and then one response at a time."""

import faulthandler
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from prefsmith.verifiers.functions import load_check
from prefsmith.verifiers.outcomes import ERROR, Abstention

# The parent kills a worker at the timeout. If the parent is dead, the worker exits this much later.
_ORPHAN_GRACE_SECONDS = 5


def serve_requests(connection: Connection) -> None:
    source, timeout = connection.recv()
    try:
        check, info = load_check(source)
    except (Exception, SystemExit) as error:
        connection.send(_describe_error(error))
        return
    connection.send(info)
    while True:
        item = connection.recv()
        # This watchdog is a C thread, so it also ends a call that never releases the GIL.
        faulthandler.dump_traceback_later(timeout + _ORPHAN_GRACE_SECONDS, exit=True)
        try:
            outcome = check(item)
        except (Exception, SystemExit) as error:
            outcome = _describe_error(error)
        faulthandler.cancel_dump_traceback_later()
        connection.send(outcome)


def _describe_error(error: BaseException) -> Abstention:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_user_code = not frame.filename.startswith(("<frozen", str(Path(__file__).parent)))
    location = f" ({Path(frame.filename).name}, line {frame.lineno})" if is_user_code else ""
    return Abstention(ERROR, f"{type(error).__name__}: {str(error)[:300]}{location}")


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve_requests(Connection(int(sys.argv[1])))

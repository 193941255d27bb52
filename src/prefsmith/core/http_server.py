"""Listening sockets and a uvicorn thread, for the reward server and the labelling app."""

import ipaddress
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Self

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from prefsmith.core.addresses import is_loopback
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.progress import log

# A trainer opens a connection for each of thousands of rollouts at once.
_BACKLOG = 8192
_MAX_HEADER_BYTES = 2**16


class _HeaderLimitedProtocol(HttpToolsProtocol):
    """uvicorn's C parser, which saves a third of a request's time but would buffer headers of any size."""

    _header_byte_count = 0  # Received since the last part of a body, or since the last complete request.

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_byte_count += len(data)
        super().data_received(data)
        if self._header_byte_count > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers of a request can have at most {_MAX_HEADER_BYTES:,} bytes.")

    def on_body(self, body: bytes) -> None:
        self._header_byte_count = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_byte_count = 0
        super().on_message_complete()


@dataclass
class BackgroundServer:
    """A server in a thread, which keeps the process alive until `stop` is called or a `with` block ends."""

    url: str

    def wait(self) -> None:
        """Block until the server stops. SIGINT (Ctrl-C) or SIGTERM stops it."""
        if threading.current_thread() is threading.main_thread():
            # A shell script's background job starts with SIGINT ignored.
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(signal_number, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            self._stopped.wait()
        try:
            self.stop()
        except KeyboardInterrupt:
            self._server.force_exit = True

    def stop(self) -> None:
        """Finish the requests in progress, then shut down."""
        self._server.should_exit = True
        self._stopped.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self, app: Any, listener: socket.socket, resources: ExitStack) -> Self:
        """Serve the ASGI `app` on `listener`, and return once it is ready. Close `resources` at shutdown."""

        def run_server() -> None:
            try:
                with resources:
                    self._server.run([listener])
            finally:
                self._stopped.set()

        config = uvicorn.Config(
            app,
            http=_HeaderLimitedProtocol,
            # uvloop was slower with a new connection for each request.
            loop="asyncio",
            lifespan="off",
            ws="none",
            backlog=_BACKLOG,
            timeout_keep_alive=75,
            log_level="error",
            access_log=False,
            server_header=False,
        )
        self._server = uvicorn.Server(config)
        self._stopped = threading.Event()
        threading.Thread(target=run_server).start()
        while not self._server.started and not self._stopped.is_set():
            time.sleep(0.01)
        return self


def create_app(**options: Any) -> FastAPI:
    """Return a FastAPI app without documentation pages or telemetry.

    The pages load scripts from other hosts, and the telemetry would record request bodies.
    """
    disabled_telemetry: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
    return FastAPI(docs_url=None, redoc_url=None, telemetry=disabled_telemetry, **options)


def open_listener(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket, or raise `PrefsmithError`. Port 0 selects a free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise PrefsmithError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Try another --port."
        ) from None
    # With Nagle's algorithm, a response's body is sent 40 ms after its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_listener_url(listener: socket.socket) -> str:
    """Return the URL for clients. Log a warning if `listener` is reachable from other machines."""
    host, port = listener.getsockname()[:2]
    if not is_loopback(host):
        log.warning("Keys and texts are sent unencrypted. Outside a trusted network, use a TLS proxy.")
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    elif ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}"

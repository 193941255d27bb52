"""Concurrent HTTP requests to one server, each with a deadline for its whole response."""

import asyncio
import time
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import Any, Self

import httpx

from prefsmith.judging.spec import ModelSpec

_CONNECT_TIMEOUT_SECONDS = 20

# None if the request was cancelled before it was sent.
HttpOutcome = httpx.Response | httpx.HTTPError | None


class RequestSender:
    """Runs requests on an event loop in a background thread, because a blocking read cannot be aborted."""

    def __init__(self, spec: ModelSpec, api_key: str) -> None:
        self._url = httpx.URL(f"{spec.url}/chat/completions")
        self._timeout_seconds = spec.timeout
        self._client_options: dict[str, Any] = {
            "headers": {"Authorization": f"Bearer {api_key}"} if api_key else {},
            "timeout": httpx.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),
            "verify": self._url.scheme == "https" and httpx.create_ssl_context(),
            # Proxy environment variables must not apply to loopback.
            "trust_env": spec.is_remote,
        }
        # One client per concurrent request. A shared connection pool costs milliseconds per request.
        self._idle_clients = [httpx.AsyncClient(**self._client_options)]
        self._build_request = self._idle_clients[0].build_request
        self._semaphore = asyncio.Semaphore(spec.concurrency)
        self._cancelled = asyncio.Event()
        self._active_timeouts: set[asyncio.Timeout] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="judge-requests", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.abort_requests()
        asyncio.run_coroutine_threadsafe(self._close_clients(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def submit_request(self, body: Any, send_time: float) -> Future[HttpOutcome]:
        """Post `body` no earlier than the monotonic `send_time`."""
        return asyncio.run_coroutine_threadsafe(self._post_request(body, send_time), self._loop)

    def cancel_unsent(self) -> None:
        self._loop.call_soon_threadsafe(self._cancelled.set)

    def abort_requests(self) -> None:
        """Cancel the unsent requests, and make the others time out now."""

        def expire_timeouts() -> None:
            for timeout in self._active_timeouts:
                if not timeout.expired():
                    timeout.reschedule(0)

        self.cancel_unsent()
        self._loop.call_soon_threadsafe(expire_timeouts)

    async def _post_request(self, body: Any, send_time: float) -> HttpOutcome:
        # Built while it waits, so that a connection is idle for as short a time as possible.
        request = self._build_request("POST", self._url, json=body)
        async with self._semaphore:
            if (delay := send_time - time.monotonic()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._cancelled.wait(), delay)
            if self._cancelled.is_set():
                return None
            clients = self._idle_clients
            client = clients.pop() if clients else httpx.AsyncClient(**self._client_options)
            # httpx's own timeouts restart at each read, and a busy server may send keep-alive bytes.
            timeout = asyncio.timeout(self._timeout_seconds)
            self._active_timeouts.add(timeout)
            try:
                async with timeout:
                    return await client.send(request)
            except TimeoutError:
                return httpx.ReadTimeout(f"no complete response within timeout={self._timeout_seconds:g}")
            except httpx.HTTPError as error:
                return error
            finally:
                self._active_timeouts.remove(timeout)
                clients.append(client)

    async def _close_clients(self) -> None:
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        for client in self._idle_clients:
            await client.aclose()

"""ASGI middleware for authentication, request size limits and client disconnects."""

import asyncio
import base64
import hmac
from time import perf_counter

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from prefsmith.core.settings.serving import ServeSettings
from prefsmith.inference.server.app import Application
from prefsmith.inference.server.errors import HttpError
from prefsmith.inference.server.scoring import ScoringService

_PUBLIC_ROUTES = ("/health", "/docs", "/openapi.json", "/prefsmith_reward.py")
_CLIENT_DISCONNECTED_STATUS_CODE = 499
# The bodies of all in-flight requests together may take this multiple of --max-body-mb.
_MAX_BUFFERED_BODY_MULTIPLE = 16
_READ_TIMEOUT_SECONDS = 30


class AdmissionMiddleware:
    """Rejects unauthorized or oversized requests before `app` parses them, and records request metrics."""

    def __init__(
        self, app: Application, api_key: str, settings: ServeSettings, service: ScoringService
    ) -> None:
        self._app = app
        self._api_key = api_key.encode()
        self._service = service
        self._metrics = service.metrics
        self._known_routes = {*app.documented_paths, *_PUBLIC_ROUTES}
        self._max_body_bytes = int(settings.max_body_mb * 1e6)
        self._buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = perf_counter()
        status_code = _CLIENT_DISCONNECTED_STATUS_CODE  # Until a response is sent.
        body = bytearray()

        async def send_and_record_status(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            await send(message)

        try:
            self._check_admission(scope)
            if await self._read_body(receive, body):
                await self._dispatch_request(scope, bytes(body), receive, send_and_record_status)
        except HttpError as error:
            await error.to_response()(scope, receive, send_and_record_status)
        finally:
            self._buffered_bytes -= len(body)
            route = scope["path"] if scope["path"] in self._known_routes else "other"
            self._metrics.requests.labels(route, status_code).inc()
            self._metrics.request_seconds.labels(route).observe(perf_counter() - start_time)

    def _check_admission(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        needs_key = self._api_key and scope["path"] not in _PUBLIC_ROUTES
        if needs_key and not hmac.compare_digest(_extract_api_key(headers), self._api_key):
            raise HttpError(401, "Send this server's PREFSMITH_API_KEY as a bearer token, or as a password.")
        if not self._api_key and "origin" in headers:
            raise HttpError(
                403, "Requests with an Origin header need a server that has PREFSMITH_API_KEY set."
            )
        self._check_body_size(int(headers.get("content-length", 0)))
        if scope["method"] == "POST":
            self._service.check_capacity(1)

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self._max_body_bytes:
            raise HttpError(
                413,
                f"A request can have at most {self._max_body_bytes:,} bytes. "
                "Split the request, or raise --max-body-mb.",
            )

    async def _read_body(self, receive: Receive, body: bytearray) -> bool:
        """Append the request body to `body`. Return False if the client disconnected first."""
        while True:
            try:
                async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise HttpError(408, f"The request body stalled for {_READ_TIMEOUT_SECONDS} s.") from None
            chunk = message.get("body", b"")
            body += chunk
            self._buffered_bytes += len(chunk)
            self._check_body_size(len(body))
            if chunk and self._buffered_bytes > _MAX_BUFFERED_BODY_MULTIPLE * self._max_body_bytes:
                raise HttpError(429, "The queue is full. Try again shortly, or raise --max-body-mb.")
            if not message.get("more_body"):
                return message["type"] == "http.request"

    async def _dispatch_request(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the application on `body`, and cancel it if the client disconnects."""
        request_task = asyncio.current_task()
        assert request_task

        async def cancel_on_disconnect() -> None:
            await receive()
            request_task.cancel()

        disconnect_task = asyncio.create_task(cancel_on_disconnect())
        try:
            await self._app.handle_request(scope, body, send)
        except asyncio.CancelledError:
            request_task.uncancel()
        finally:
            disconnect_task.cancel()


def _extract_api_key(headers: Headers) -> bytes:
    """Return the bearer token or the Basic password.

    A trainer that cannot set headers can send the Basic password in the URL, as http://:KEY@host.
    """
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return credentials.strip().encode("latin-1")
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""

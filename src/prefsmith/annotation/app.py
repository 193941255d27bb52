"""The labelling app: static pages that contain no data, and API routes that require a token.

The token is sent in a header and never in a cookie, which prevents cross-site request forgery.
"""

import sqlite3
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi import Request
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers

from prefsmith.annotation.access_tokens import AccessTokenStore
from prefsmith.annotation.annotator_routes import create_annotator_router
from prefsmith.annotation.lead_routes import create_lead_router
from prefsmith.annotation.task_queue import AnnotationQueue
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.http_server import create_app
from prefsmith.workspace.directory import Workspace

MAX_REQUEST_BYTES = 256 * 1024

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_SECURITY_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-dns-prefetch-control", b"off"),
    (b"cache-control", b"no-store"),
]

AsgiApp = Callable[[Any, Any, Any], Awaitable[None]]


def build_app(workspace: Workspace, queue: AnnotationQueue, token_store: AccessTokenStore) -> AsgiApp:
    """Return the ASGI application, with access control applied to every route."""
    app = create_app(openapi_url=None)
    app.include_router(create_annotator_router(workspace, queue), prefix="/api")
    app.include_router(create_lead_router(workspace, queue, token_store), prefix="/api/lead")
    app.get("/")(lambda: FileResponse(_STATIC_DIRECTORY / "label.html"))
    app.get("/lead")(lambda: FileResponse(_STATIC_DIRECTORY / "lead.html"))
    app.mount("/static/shared", StaticFiles(packages=[("prefsmith.core.display", "static")]))
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))

    @app.exception_handler(PrefsmithError)
    def handle_user_error(_: Request, error: PrefsmithError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 422)

    @app.exception_handler(sqlite3.OperationalError)
    def handle_storage_error(_: Request, error: sqlite3.OperationalError) -> JSONResponse:
        return JSONResponse({"detail": f"The server cannot store the request: {error}."}, 503)

    return _add_access_control(app, token_store)


def _add_access_control(app: AsgiApp, token_store: AccessTokenStore) -> AsgiApp:
    """Wrap `app` to check the token and size before reading a request body, and to add security headers."""

    async def handle_request(scope: Any, receive: Any, send: Any) -> None:
        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        if scope["type"] != "http":
            return
        headers = Headers(scope=scope)
        path = scope["path"]
        token = headers.get("authorization", "").removeprefix("Bearer ")
        person = token_store.get_person(token)
        scope["state"] = {"person": person, "token": token}
        is_public = path in ("/", "/lead") or path.startswith("/static/")
        handler = app
        if not person and not is_public:
            handler = JSONResponse({"detail": "This link is not valid. Ask the lead for a new one."}, 401)
        elif path.startswith("/api/lead") and not (person and person.is_lead):
            handler = JSONResponse({"detail": "Only the lead can use this page."}, 403)
        elif "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            detail = f"A request needs a Content-Length of at most {MAX_REQUEST_BYTES:,} bytes."
            handler = JSONResponse({"detail": detail}, 413)
        await handler(scope, receive, send_with_headers)

    return handle_request

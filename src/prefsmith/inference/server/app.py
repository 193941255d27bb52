"""The FastAPI application: scoring routes, operational routes and error handlers."""

import inspect
import json
from importlib.metadata import version
from typing import Any, get_type_hints

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.types import Scope, Send

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.http_server import create_app
from prefsmith.core.progress import log
from prefsmith.core.reports.pages import render_page
from prefsmith.inference.client import prefsmith_reward
from prefsmith.inference.judge_health import CostLimitError, JudgeUnavailableError
from prefsmith.inference.server.compatibility_routes import create_compatibility_router
from prefsmith.inference.server.errors import HttpError
from prefsmith.inference.server.metrics import Metrics
from prefsmith.inference.server.native_routes import create_native_router
from prefsmith.inference.server.scoring import ScoringService


class Application:
    """All routes. A route's `name` determines its OpenAPI operation id.

    FastAPI documents the scoring routes but does not run them, because its routing and dependency injection
    would take a third of the event loop's time.
    """

    def __init__(self, service: ScoringService, metrics: Metrics) -> None:
        routers = [create_native_router(service), create_compatibility_router(service)]
        self._fastapi_app = _build_fastapi_app(routers, metrics)
        self.documented_paths: set[str] = set(self._fastapi_app.openapi()["paths"])
        self._scoring_routes = {
            route.path: (get_type_hints(route.endpoint)["body"], route.endpoint)
            for router in routers
            for route in router.routes
            if isinstance(route, APIRoute) and route.methods == {"POST"}
        }

    async def handle_request(self, scope: Scope, body: bytes, send: Send) -> None:
        """Send the response to the request of `scope`. `body` is JSON, whatever its content type says."""

        async def replay_body() -> dict[str, Any]:
            return {"type": "http.request", "body": body}

        if scope["method"] != "POST" or scope["path"] not in self._scoring_routes:
            await self._fastapi_app(scope, replay_body, send)
            return
        body_model, endpoint = self._scoring_routes[scope["path"]]
        try:
            reply = await endpoint(body_model.model_validate(_parse_json(body)))
            response = Response(to_json(reply), media_type="application/json")
        except Exception as error:
            response = _to_http_error(error).to_response()
        await response(scope, replay_body, send)


def _build_fastapi_app(routers: list[APIRouter], metrics: Metrics) -> FastAPI:
    app = create_app(title="prefsmith", version=version("prefsmith"))
    for router in routers:
        app.include_router(router)

    @app.get("/health", name="health", tags=["operations"])
    async def get_health() -> dict[str, str]:
        """Responds once the model is loaded."""
        return {"status": "ok"}

    @app.get("/metrics", name="report", tags=["operations"])
    async def get_metrics() -> Response:
        """Metrics in the Prometheus text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get(
        "/prefsmith_reward.py", name="reward_file", tags=["operations"], response_class=PlainTextResponse
    )
    async def get_reward_file() -> str:
        """The standalone reward functions for TRL and verl, for Python 3.10 or later."""
        return inspect.getsource(prefsmith_reward)

    @app.get("/docs", include_in_schema=False)
    async def render_docs() -> HTMLResponse:
        return HTMLResponse(render_page("routes.html", openapi_schema=app.openapi()))

    @app.exception_handler(HTTPException)
    async def handle_error(_: Request, error: HTTPException) -> Response:
        return HttpError(error.status_code, f"{error.detail}. See /docs.").to_response()

    return app


def _parse_json(body: bytes) -> Any:
    try:
        return json.loads(body)
    except ValueError as error:
        raise HttpError(422, f"The body is not JSON in UTF-8: {error}. See /docs.") from None


def _to_http_error(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case CostLimitError() | JudgeUnavailableError():
            log.error("%s", error)
            # Clients retry 502, and not 402.
            return HttpError(402 if isinstance(error, CostLimitError) else 502, str(error))
        case RecursionError():
            message = "The request's JSON is nested too deeply."
        case ValidationError():
            # A union reports an error per member. The deepest is most likely in the intended member.
            deepest_error = max(error.errors(), key=lambda field_error: len(field_error["loc"]))
            field_path = ".".join(str(key) for key in ("body", *deepest_error["loc"]) if "[" not in str(key))
            message = f"{field_path[:200]}: {deepest_error['msg']}. See /docs."
        case PrefsmithError():
            message = str(error)
        case _:
            log.error("A request failed.", exc_info=error)
            return HttpError(500, f"The server failed with {type(error).__name__}. See its log.")
    # The message can quote a lone surrogate, which is not valid UTF-8.
    return HttpError(422, message.encode(errors="replace").decode())

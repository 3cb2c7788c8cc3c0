"""The HTTP server: its routes, who may call them, and how it drains without losing a request.

The gateway and a Kubernetes Service both take a moment to learn that a pod is stopping.
"""

import hmac
import time
from collections.abc import Callable
from types import FrameType

import prometheus_client as prometheus
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slipway.chat.protocol import OPENAI_PREFIXES, error_body
from slipway.core.errors import RefusalError
from slipway.pod_main import LEAST_DRAIN_S
from slipway.serving.access import TOKEN, token_digest
from slipway.serving.service import QueueLimits
from slipway.storage.formats import Spec
from slipway_predictor.engines.engine import SharedEngine
from slipway_predictor.http.models import model_routes
from slipway_predictor.http.openai.routes import openai_routes
from slipway_predictor.http.service import Model, Service
from slipway_predictor.http.v1 import v1_routes
from slipway_predictor.http.workers import Workers

_QUIET_S, _LONGEST_S = 2, 10
_FOR_ANYONE = ("/", "/health", "/metrics")
_DRAIN_S = 45  # For requests that are still running by then. Both fit in the pod's grace period.


class Draining:
    def __init__(self, app: ASGIApp, clock: Callable[[], float] = time.monotonic) -> None:
        self._app, self._clock = app, clock
        self._last_request = float("-inf")
        self._stopping_since: float | None = None

    def begin(self) -> None:
        self._stopping_since = self._stopping_since or self._clock()

    @property
    def is_over(self) -> bool:
        """It was asked to stop, its Service has learned that, and requests have stopped or have had long enough."""
        if self._stopping_since is None:
            return False
        quiet_at = max(self._last_request + _QUIET_S, self._stopping_since + LEAST_DRAIN_S)
        return self._clock() > min(quiet_at, self._stopping_since + _LONGEST_S)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_work = scope.get("method") == "POST"  # Probes and scrapes never stop coming.

        async def send_closing(message: Message) -> None:
            if is_work:
                self._last_request = self._clock()
            if message["type"] == "http.response.start" and self._stopping_since:
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        if is_work:
            self._last_request = self._clock()
        await self._app(scope, receive, send_closing)


def guarded(app: ASGIApp, digest: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        is_free = scope["type"] == "lifespan" or scope["path"] in _FOR_ANYONE
        if is_free or hmac.compare_digest(token_digest(Headers(scope=scope).get(TOKEN, "")), digest):
            await app(scope, receive, send)
        else:
            message = "A deployed model answers only through the gateway. Use service.url from its report, with a key."
            await JSONResponse(error_body(scope["path"], RefusalError(401, message)), 401)(scope, receive, send)

    return guard


def app_for(model: Model, spec: Spec, at_once: int, limits: QueueLimits) -> FastAPI:
    return service_app(Service(model, spec, workers := Workers(at_once, limits)), workers)


def service_app(service: Service, workers: Workers) -> FastAPI:
    (app := pod_app(workers)).include_router(v1_routes(service))
    for prefix in OPENAI_PREFIXES:
        app.include_router(model_routes(service), prefix=prefix)
        app.include_router(openai_routes(service), prefix=prefix)
    return app


def pod_app(workers: Workers) -> FastAPI:
    """The routes that are about no one submission."""
    app = FastAPI(openapi_url=None)

    @app.exception_handler(HTTPException)
    @app.exception_handler(RefusalError)
    async def refuse(request: Request, error: HTTPException | RefusalError) -> Response:
        refusal = error if isinstance(error, RefusalError) else RefusalError(error.status_code, error.detail)
        if request.method == "POST" and not getattr(request.state, "is_counted", False):
            workers.metrics.requests.labels(refusal.status).inc()
        return JSONResponse(error_body(request.url.path, refusal), refusal.status, error.headers)

    @app.get("/")
    @app.get("/health")
    async def alive() -> dict[str, str]:
        return {"status": "alive"}

    @app.get("/tallies/{name}")
    async def tally(name: str) -> Response:
        return Response(str(workers.tallies.find(name)))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(prometheus.generate_latest(workers.metrics.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    return app


async def run_server(app: ASGIApp, host: str, port: int, engine: SharedEngine) -> None:
    """Serves until the engine has died, or until it has drained after a signal."""
    draining = Draining(app)

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            draining.begin()

        async def on_tick(self, counter: int) -> bool:
            engine.check()
            return draining.is_over or await super().on_tick(counter)

    # Longer than proxies keep an idle connection, so that it is never closed under a request.
    options = uvicorn.Config(draining, host, port, http="httptools", log_level="warning", timeout_keep_alive=620)
    options.timeout_graceful_shutdown, options.proxy_headers = _DRAIN_S, False
    async with engine.connected():
        await Server(options).serve()

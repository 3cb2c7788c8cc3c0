"""Puts the routes together, and serves them."""

from collections.abc import Callable
from types import FrameType

import prometheus_client as prometheus
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from slipway.chat.errors import error_body
from slipway.chat.protocol import OPENAI_PREFIXES
from slipway.storage.formats import Spec
from slipway_predictor.http.bodies import RefusalError
from slipway_predictor.http.draining import Draining
from slipway_predictor.http.models import model_routes
from slipway_predictor.http.openai.routes import openai_routes
from slipway_predictor.http.service import Model, Service
from slipway_predictor.http.v1 import v1_routes
from slipway_predictor.http.workers import Workers

_DRAIN_S = 45  # For requests that are still running by then. Both fit in the pod's grace period.


def app_for(model: Model, spec: Spec, *, at_once: int, queue: int) -> FastAPI:
    return service_app(Service(model, spec, workers := Workers(at_once, queue)), workers)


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
    async def refuse(request: Request, error: HTTPException) -> Response:
        if request.method == "POST" and not (isinstance(error, RefusalError) and error.is_counted):
            workers.metrics.requests.labels(error.status_code).inc()
        param, code = (error.param, error.code) if isinstance(error, RefusalError) else (None, None)
        body = error_body(request.url.path, error.status_code, error.detail, param, code)
        return JSONResponse(body, error.status_code, error.headers)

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


def run_server(app: ASGIApp, host: str, port: int, *, check: Callable[[], None]) -> None:
    """Serves until `check` raises, or until it has drained after a signal."""
    draining = Draining(app)

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            draining.begin()

        async def on_tick(self, counter: int) -> bool:
            check()
            return draining.is_over or await super().on_tick(counter)

    # Longer than proxies keep an idle connection, so that it is never closed under a request.
    options = uvicorn.Config(draining, host, port, log_level="warning", timeout_keep_alive=620)
    options.loop = "asyncio"  # uvloop accepts one connection a pass, so a probe would wait behind a whole crowd.
    options.timeout_graceful_shutdown = _DRAIN_S
    Server(options).run()

"""The HTTP side: KServe's V1 protocol, a bounded queue, and metrics."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import prometheus_client as prometheus
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from slipway.core.protocol import (
    MAX_REQUEST_BYTES,
    Conversation,
    Prediction,
    PredictRequest,
    PredictResponse,
    Score,
    ScoreRequest,
)
from slipway.core.stored import Spec
from slipway.core.text import shorten

log = logging.getLogger(__name__)

_Body = TypeVar("_Body", bound=BaseModel)

_DRAIN_S = 45  # Within the pod's grace period.
_SHAPE = 'Send {"instances": [{"memory", "prompt", "chat_history": [{"sender", "message"}], "bot_name", "user_name"}]}.'


def create_app(
    predict: Callable[[Conversation | str], Prediction],
    spec: Spec,
    *,
    at_once: int,
    queue: int,
    score: Callable[[str], Score] | None = None,
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    names = [spec.service, *spec.aliases]
    # Generation runs off the event loop, so that health and metrics answer meanwhile.
    threads, turns = ThreadPoolExecutor(at_once, "predict"), asyncio.Semaphore(at_once)
    admitted = 0
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    answers = prometheus.Counter("slipway_requests", "Predict requests, by status.", ["status"], registry=registry)
    seconds = prometheus.Histogram(
        "slipway_request_seconds", "Time to a prediction, queue included.", registry=registry
    )
    prometheus.Gauge("slipway_requests_open", "Running or queued.", registry=registry).set_function(lambda: admitted)

    def require(name: str) -> None:
        if name not in names:
            raise HTTPException(404, f"There is no model {shorten(name)} here. This is {spec.service}.")

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        if request.method == "POST":
            answers.labels(error.status_code).inc()
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    @app.get("/")
    async def alive() -> dict[str, str]:
        return {"status": "alive"}

    @app.get("/v1/models")
    async def list_models() -> dict[str, list[str]]:
        return {"models": names}

    @app.get("/v1/models/{name}")
    async def model_ready(name: str) -> dict[str, str | bool]:
        require(name)
        return {"name": name, "ready": True}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    async def in_turn(request: Request, work: Callable[[], BaseModel]) -> Response:
        nonlocal admitted
        if admitted >= at_once + queue:
            raise HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})
        admitted += 1
        started = time.monotonic()
        try:
            async with turns:
                if await request.is_disconnected():
                    raise HTTPException(499, "The client left while its request was queued.")
                result = await asyncio.wrap_future(threads.submit(work))
        except HTTPException:
            raise
        except Exception as error:
            log.exception("A prediction failed")
            raise HTTPException(500, shorten(f"The model failed: {type(error).__name__}: {error}", 600)) from error
        finally:
            admitted -= 1
        answers.labels(200).inc()
        seconds.observe(time.monotonic() - started)
        return Response(result.model_dump_json(), media_type="application/json")

    @app.post("/v1/models/{name}:predict")
    async def answer(name: str, request: Request) -> Response:
        require(name)
        instances = _parse(await _read(request), PredictRequest, _SHAPE).instances
        return await in_turn(request, lambda: PredictResponse(predictions=tuple(map(predict, instances))))

    if score:

        @app.post("/v1/models/{name}:score")
        async def score_text(name: str, request: Request) -> Response:
            require(name)
            text = _parse(await _read(request), ScoreRequest, 'Send {"text": "..."}.').text
            return await in_turn(request, lambda: score(text))

    return app


async def _read(request: Request) -> bytearray:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                raise HTTPException(413, f"A request may have {MAX_REQUEST_BYTES:,} bytes. Send less of the history.")
    except ClientDisconnect:
        raise HTTPException(499, "The client left before it had sent its request.") from None
    return body


def _parse(body: bytearray, model: type[_Body], remedy: str) -> _Body:
    try:
        # model_validate_json would hold a large body three times over.
        return model.model_validate(from_json(body))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(str(part) for part in first["loc"] if "Conversation" not in str(part)) or "The body"
        raise HTTPException(400, f"{shorten(where)}: {first['msg']}. {remedy}") from None
    except ValueError as error:
        raise HTTPException(400, f"The body: Invalid JSON: {error}. {remedy}") from None


def run_server(app: FastAPI, host: str, port: int, *, check: Callable[[], None]) -> None:
    """Serve until a signal, or until `check` raises."""

    class Server(uvicorn.Server):
        async def on_tick(self, counter: int) -> bool:
            check()
            return await super().on_tick(counter)

    # Longer than proxies keep an idle connection, so that it is never closed under a request.
    options = uvicorn.Config(app, host, port, log_level="warning", timeout_keep_alive=620)
    options.timeout_graceful_shutdown = _DRAIN_S
    Server(options).run()

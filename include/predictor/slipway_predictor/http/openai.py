"""OpenAI's API, under the path where KServe's own runtimes have it."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from slipway.chat import streams
from slipway.chat.protocol import DEFAULT_MODEL, Prediction
from slipway_predictor.http.bodies import RefusalError
from slipway_predictor.http.openai_requests import ChatRequest, CompletionRequest, read_request
from slipway_predictor.http.service import Service

PREFIX = "/openai/v1"


def openai_routes(service: Service) -> APIRouter:
    router, started = APIRouter(prefix=PREFIX), int(time.time())

    def described(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "slipway"}

    async def answer(request: Request, asked: ChatRequest | CompletionRequest) -> Response:
        service.require(asked.model)
        call, shape = asked.call(service.spec.generation_params), _Shape(asked, is_native=service.spec.formatter.native)
        if asked.stream:
            parts = await service.stream(request, asked.instance, call)
            return StreamingResponse(shape.chunks(parts), media_type=streams.MEDIA_TYPE)
        [prediction] = await service.predict(request, [asked.instance], call)
        return JSONResponse(shape.whole(prediction))

    @router.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(described, dict.fromkeys([*service.names, DEFAULT_MODEL])))}

    @router.get("/models/{name}")
    async def model(name: str) -> dict[str, Any]:
        service.require(name)
        return described(name)

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, await service.read(request, partial(read_request, kind=ChatRequest)))

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, await service.read(request, partial(read_request, kind=CompletionRequest)))

    return router


def error_body(error: HTTPException) -> dict[str, Any]:
    status = error.status_code
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    param, code = (error.param, error.code) if isinstance(error, RefusalError) else (None, None)
    return {"error": {"message": error.detail, "type": kind, "param": param, "code": code}}


class _Shape:
    """One request's answer."""

    def __init__(self, asked: ChatRequest | CompletionRequest, *, is_native: bool) -> None:
        self._is_chat, self._with_usage = isinstance(asked, ChatRequest), asked.stream_options.include_usage
        self._strips = self._is_chat and not is_native  # The space that follows a cue such as "Bot:".
        kind = ("chat.completion.chunk" if asked.stream else "chat.completion") if self._is_chat else "text_completion"
        identity = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": asked.model}

    def whole(self, prediction: Prediction) -> dict[str, Any]:
        text = prediction.model_output.lstrip() if self._strips else prediction.model_output
        said = {"message": {"role": "assistant", "content": text, "refusal": None}} if self._is_chat else {"text": text}
        return self._with_choice(said, prediction.finish_reason) | {"usage": _usage(prediction)}

    async def chunks(self, parts: AsyncIterator[str | Prediction | RefusalError]) -> AsyncIterator[str]:
        at_start = self._strips
        if self._is_chat:
            yield _event(self._with_choice({"delta": {"role": "assistant", "content": ""}}))
        async for part in parts:
            if isinstance(part, RefusalError):
                yield _event(error_body(part))
            elif isinstance(part, Prediction):
                yield _event(self._with_choice({"delta": {}} if self._is_chat else {"text": ""}, part.finish_reason))
                if self._with_usage:
                    yield _event(self._head | {"choices": [], "usage": _usage(part)})
            elif text := part.lstrip() if at_start else part:
                at_start = False
                yield _event(self._with_choice({"delta": {"content": text}} if self._is_chat else {"text": text}))
        yield streams.as_event("[DONE]")

    def _with_choice(self, said: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        return self._head | {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}]}


def _event(value: object) -> str:
    return streams.as_event(json.dumps(value))


def _usage(prediction: Prediction) -> dict[str, int]:
    prompt, reply = prediction.input_tokens, prediction.output_tokens
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}

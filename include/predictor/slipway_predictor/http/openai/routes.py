"""OpenAI's routes."""

import time
import uuid
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from slipway.core.errors import RefusalError
from slipway.serving.access import REQUEST
from slipway_predictor.http.openai.chat import ChatRequest
from slipway_predictor.http.openai.completions import CompletionRequest
from slipway_predictor.http.openai.request import Head, OpenAIRequest, read_request
from slipway_predictor.http.openai.responses import ResponsesRequest
from slipway_predictor.http.service import Ask, Service
from slipway_predictor.http.streams import streamed
from slipway_predictor.http.tallies import with_tally

_KINDS: dict[str, type[OpenAIRequest]] = {
    "/chat/completions": ChatRequest,
    "/completions": CompletionRequest,
    "/responses": ResponsesRequest,
}


def openai_routes(service: Service) -> APIRouter:
    router, spec = APIRouter(), service.spec

    def read(body: object, request: Request, kind: type[OpenAIRequest]) -> tuple[OpenAIRequest, list[Ask]]:
        service.require(request, (asked := read_request(body, kind)).model)
        return asked, asked.asks(spec)

    async def answer(request: Request, kind: type[OpenAIRequest]) -> Response:
        asked, asks = await service.read(request, partial(read, request=request, kind=kind))
        identity = request.headers.get(REQUEST) or uuid.uuid4().hex
        head = Head(identity, int(time.time()), spec.name, follows_cue=not spec.formatter.native)
        if asked.stream:
            return streamed(request, await service.stream(request, asks), asked.writer(head))
        return with_tally(request, JSONResponse(asked.whole(head, await service.predict(request, asks))))

    # Plain routes, since FastAPI's would look for dependencies in every request.
    for path, kind in _KINDS.items():
        router.add_route(path, partial(answer, kind=kind), methods=["POST"])

    @router.api_route("/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
    async def stored() -> None:
        raise RefusalError(404, "Responses are not stored here. Keep each one, and send its output as input.")

    return router

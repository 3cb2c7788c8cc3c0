"""KServe's V1 protocol, with three verbs of Slipway's own: `stream`, `score` and `rank`."""

from functools import partial

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from slipway.chat.messages import Chat
from slipway.chat.protocol import (
    WAITED,
    Conversation,
    PredictRequest,
    PredictResponse,
    Ranking,
    RankRequest,
    ScoreRequest,
    StreamEvent,
)
from slipway.core.errors import RefusalError
from slipway_predictor.http.bodies import call_with, validated
from slipway_predictor.http.service import Part, Service
from slipway_predictor.http.streams import streamed
from slipway_predictor.http.tallies import with_tally
from slipway_predictor.requests import Call

_SHAPE = 'Send {"instances": [{"memory", "prompt", "chat_history": [{"sender", "message"}], "bot_name", "user_name"}]}.'
_RANK_SHAPE = 'Send {"conversation": {...}, "replies": ["..."]}.'


def v1_routes(service: Service) -> APIRouter:
    router, submitted = APIRouter(prefix="/v1/models"), service.spec.generation_params

    def read_instances(given: object) -> tuple[list[Chat | str], Call, list[str]]:
        body = validated(given, PredictRequest, _SHAPE)
        return list(map(_as_messages, body.instances)), *call_with(submitted, body.parameters or {})

    @router.post("/{name}:predict")
    async def predict(name: str, request: Request) -> Response:
        service.require(request, name)
        instances, call, warnings = await service.read(request, read_instances, _SHAPE)
        predictions = await service.predict(request, [(instance, call) for instance in instances])
        for place, prediction in enumerate(predictions):
            warnings += [f"instances.{place}: {warning}" for warning in prediction.warnings]
        answer = _json(PredictResponse(predictions=tuple(predictions), warnings=tuple(warnings)))
        answer.headers[WAITED] = f"{request.state.waited_s:.3f}"
        return with_tally(request, answer)

    @router.post("/{name}:stream")
    async def stream(name: str, request: Request) -> Response:
        service.require(request, name)
        instances, call, warnings = await service.read(request, read_instances, _SHAPE)
        if len(instances) > 1:
            raise RefusalError(400, "A stream has one instance. Send each in a request of its own.")
        parts = await service.stream(request, [(instances[0], call)])
        return streamed(request, parts, partial(_as_event, warnings))

    @router.post("/{name}:score")
    async def score(name: str, request: Request) -> Response:
        service.require(request, name)
        body = await service.read(request, partial(validated, model=ScoreRequest, remedy='Send {"text": "..."}.'))
        return _json(await service.score(request, body.text))

    @router.post("/{name}:rank")
    async def rank(name: str, request: Request) -> Response:
        service.require(request, name)
        body = await service.read(request, partial(validated, model=RankRequest, remedy=_RANK_SHAPE))
        return _json(Ranking(scores=tuple(await service.rank(request, Chat.of(body.conversation), body.replies))))

    return router


def _as_messages(instance: Conversation | str) -> Chat | str:
    """Text is a finished prompt."""
    return instance if isinstance(instance, str) else Chat.of(instance)


def _json(answer: BaseModel) -> Response:
    return Response(answer.model_dump_json(), media_type="application/json")


def _as_event(warnings: list[str], part: Part) -> str:
    if isinstance(part, RefusalError):
        return StreamEvent(error=str(part)).as_event()
    if isinstance(part, list):
        return StreamEvent(prediction=part[0], warnings=(*warnings, *part[0].warnings)).as_event()
    return StreamEvent(text=text).as_event() if (text := part[1].text) else ""

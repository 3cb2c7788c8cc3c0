"""Gives each request to the submission that its header names."""

import asyncio

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from slipway.chat.errors import error_body
from slipway.chat.protocol import ATTACH_PATH
from slipway.core.errors import SlipwayError
from slipway.serving.access import SUBMISSION
from slipway_predictor.blame import TEMPLATE_REMEDY, refusing
from slipway_predictor.http.server import pod_app
from slipway_predictor.http.workers import Workers
from slipway_predictor.sharing.members import Members


def shared_app(members: Members, workers: Workers) -> ASGIApp:
    own = pod_app(workers)

    @own.post(ATTACH_PATH)
    def attach(request: Request) -> Response:
        name = request.headers.get(SUBMISSION, "")
        try:
            predictor = members.attach(name).predictor
            with refusing("use the chat template", TEMPLATE_REMEDY):
                predictor.try_templates()
        except SlipwayError as error:
            return Response(to_json(dict(error.at("deploy"))), 422, media_type="application/json")
        return JSONResponse({"worked_for_others_s": workers.worked_for_others_s(name)})

    async def app_of(scope: Scope) -> ASGIApp:
        if (
            scope["type"] != "http"
            or scope["path"] == ATTACH_PATH
            or not (name := Headers(scope=scope).get(SUBMISSION))
        ):
            return own
        try:
            return (members.loaded.get(name) or await asyncio.to_thread(members.attach, name)).app
        except SlipwayError as error:
            message = f"This replica could not load {name} ({error.code}). Try again shortly."
            return JSONResponse(error_body(scope["path"], 503, message, None, None), 503)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await (await app_of(scope))(scope, receive, send)

    return dispatch

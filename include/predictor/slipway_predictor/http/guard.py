"""Lets only the gateway and Airflow in, since many clusters do not enforce NetworkPolicies."""

import hmac

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from slipway.chat.errors import error_body
from slipway.serving.access import TOKEN, token_digest

_FOR_ANYONE = ("/", "/health", "/metrics")


def guarded(app: ASGIApp, digest: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        is_free = scope["type"] == "lifespan" or scope["path"] in _FOR_ANYONE
        if is_free or hmac.compare_digest(token_digest(Headers(scope=scope).get(TOKEN, "")), digest):
            await app(scope, receive, send)
        else:
            message = "A deployed model answers only through the gateway. Use service.url from its report, with a key."
            await JSONResponse(error_body(scope["path"], 401, message, None, None), 401)(scope, receive, send)

    return guard

"""The application that Airflow mounts."""

import base64
import hashlib
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from slipway import __version__
from slipway.chat.images import MAX_REQUEST_BYTES, without_images
from slipway.core.errors import Code, Problem, RefusalError, SlipwayError
from slipway.evaluation.suites.cases import MAX_SUITE_BYTES
from slipway.web.access import is_not_forged, may_read
from slipway.web.addresses import PREFIX
from slipway.web.api import (
    account_routes,
    arena_routes,
    chat,
    comparison,
    eval_routes,
    push_routes,
    request_routes,
    serving_routes,
    submission_routes,
)
from slipway.web.pages import account_pages, eval_pages, fleet_pages, request_pages, submission_pages
from slipway.web.pages.rendering import STYLE_SHEET, page
from slipway.web.problems import in_plain_words, problem_of, status_of
from slipway.web.threads import in_own_thread

_STYLE_HASH = base64.b64encode(hashlib.sha256(STYLE_SHEET.encode()).digest()).decode()
_MAX_CHAT_BYTES = 16 << 20
"""With its images. Airflow's API server holds it, so this is less than the gateway takes."""
_CHAT_PATHS = ("/chat", "/chat/stream")
_LARGER_BODIES = dict.fromkeys(_CHAT_PATHS, _MAX_CHAT_BYTES) | {
    eval_routes.UPLOAD_PATH: MAX_SUITE_BYTES,
    push_routes.PUSH_PATH: push_routes.MAX_PUSH_REQUEST_BYTES,
}
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'self'; img-src 'self' data:; style-src 'self' 'sha256-{_STYLE_HASH}'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_REMEDIES = {
    401: "Log in to Airflow again.",
    403: "Log in again, or ask for the right to do this with Slipway's DAGs.",
    404: "Check the address.",
}
_MESSAGES = {401: "You are not logged in, or your login has expired"}
# The submissions' come last, since their last route would take `scale` or `chat` for an action.
_API = (
    serving_routes.router,
    account_routes.router,
    arena_routes.router,
    chat.router,
    comparison.router,
    eval_routes.router,
    push_routes.router,
    request_routes.router,
    submission_routes.router,
)
_PROBLEMS: dict[int | str, dict[str, Any]] = {"4XX": {"model": Problem}, "5XX": {"model": Problem}}
ROUTERS = {
    "/api": _API,
    "": (submission_pages.router, fleet_pages.router, account_pages.router, eval_pages.router, request_pages.router),
}
"""By prefix."""


def create_app() -> FastAPI:
    # FastAPI's own documentation routes would bypass these dependencies.
    app = FastAPI(
        title="Slipway", version=__version__, openapi_url=None, dependencies=[Depends(may_read), Depends(is_not_forged)]
    )
    for prefix, routers in ROUTERS.items():
        for router in routers:
            app.include_router(router, prefix=prefix, responses=_PROBLEMS)
    for kind in (SlipwayError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    app.middleware("http")(_bound_and_harden)

    @app.get("/api/openapi.json", include_in_schema=False)
    @in_own_thread
    def openapi(request: Request) -> dict[str, Any]:
        return app.openapi() | {"servers": [{"url": request.scope["root_path"]}]}

    return app


async def _bound_and_harden(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
    if "Transfer-Encoding" in request.headers:
        return _explain(request, RefusalError(411, "The body has no stated length.", "Send Content-Length."))
    length, path = int(request.headers.get("Content-Length", 0)), request.url.path if request.method == "POST" else ""
    most = next((most for ending, most in _LARGER_BODIES.items() if path.endswith(ending)), MAX_REQUEST_BYTES)
    if length > most:
        return _explain(request, RefusalError(413, f"A body may have {most:,} bytes.", "Send less."))
    if path.endswith(_CHAT_PATHS) and length > MAX_REQUEST_BYTES:
        try:
            without_images(await request.body())
        except (RefusalError, ClientDisconnect) as error:
            return _explain(request, error)
    response = await proceed(request)
    response.headers.update(_HEADERS)
    return response


def _explain(request: Request, cause: Exception) -> Response:
    if isinstance(cause, HTTPException):
        remedy = _REMEDIES.get(cause.status_code, "Check the request against the API's reference.")
        message = _MESSAGES.get(cause.status_code, cause.detail.rstrip("."))
        cause = RefusalError(cause.status_code, f"{message}.", remedy)
    elif isinstance(cause, RequestValidationError):
        cause = RefusalError(422, " ".join(map(in_plain_words, cause.errors()[:5])), "Correct that, and try again.")
    elif isinstance(cause, ClientDisconnect):
        cause = RefusalError(499, "The client left before it had sent its request.", "Send it again.")
    elif not isinstance(cause, SlipwayError):  # Its text may hold anything, and goes only to the server's log.
        message = f"The server failed with {type(cause).__name__}."
        cause = SlipwayError(Code.INTERNAL_ERROR, message, "Try again. If it goes on, tell the platform team.")
    error, problem = cause, problem_of(cause)
    headers = error.headers if isinstance(error, RefusalError) else None
    if f"{PREFIX}/api/" in request.url.path:
        return JSONResponse(problem.model_dump(), status_of(error), headers)
    return page("problem", status_of(error), problem=problem)

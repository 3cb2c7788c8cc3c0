"""What the gateway answers by itself when it does not pass a request on."""

from aiohttp import web

from slipway.chat.protocol import error_body
from slipway.core.errors import RefusalError
from slipway.core.text import quote

_WHERE_LISTED = {"model": "GET /v1/models lists those that it may.", "arena": "Check it with `slipway arenas`."}


def as_response(refusal: RefusalError, path: str) -> web.Response:
    headers = refusal.headers | ({"WWW-Authenticate": "Bearer"} if refusal.status == 401 else {})
    return web.json_response(error_body(path, refusal), status=refusal.status, headers=headers)


def no_key() -> RefusalError:
    message = "This needs a valid key, as Authorization: Bearer KEY. Make one with `slipway keys create NAME`."
    return RefusalError(401, message, openai_code="invalid_api_key")


def no_model(name: str, kind: str = "model") -> RefusalError:
    """The same whether it does not exist or is someone else's."""
    message = f"There is no {kind} {quote(name)} that this key may call. {_WHERE_LISTED[kind]}"
    return RefusalError(404, message, field="model", openai_code="model_not_found")

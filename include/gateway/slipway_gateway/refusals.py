"""What the gateway answers by itself when it does not pass a request on."""

from aiohttp import web

from slipway.chat.errors import error_body
from slipway.core.text import quote

_WHERE_LISTED = {"model": "GET /v1/models lists those that it may.", "arena": "Check it with `slipway arenas`."}


class RefusalError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, retry_after_s: int | None = None) -> None:
        self.status, self.message, self.code, self.retry_after_s = status, message, code, retry_after_s

    def response(self, path: str) -> web.Response:
        headers = {"Retry-After": str(self.retry_after_s)} if self.retry_after_s else {}
        headers |= {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        body = error_body(
            path, self.status, self.message, "model" if self.code == "model_not_found" else None, self.code
        )
        return web.json_response(body, status=self.status, headers=headers)


def no_key() -> RefusalError:
    message = "This needs a valid key, as Authorization: Bearer KEY. Make one with `slipway keys create NAME`."
    return RefusalError(401, message, "invalid_api_key")


def no_model(name: str, kind: str = "model") -> RefusalError:
    """The same whether it does not exist or is someone else's."""
    message = f"There is no {kind} {quote(name)} that this key may call. {_WHERE_LISTED[kind]}"
    return RefusalError(404, message, "model_not_found")

"""Reads a request's body within its limit, and refuses it with the cause."""

from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from slipway.chat.protocol import MAX_REQUEST_BYTES
from slipway.core.text import shorten

_Body = TypeVar("_Body", bound=BaseModel)


class RefusalError(HTTPException):
    """`param` and `code` are for OpenAI's shape of an error."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, {"Retry-After": "1"} if status == 429 else None)
        self.param, self.code = param, code
        self.is_counted = False


async def read_body(request: Request) -> bytearray:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                raise RefusalError(413, f"A request may have {MAX_REQUEST_BYTES:,} bytes. Send less of the history.")
    except ClientDisconnect:
        raise RefusalError(499, "The client left before it had sent its request.") from None
    return body


def parsed(body: bytearray, remedy: str = "") -> object:
    try:
        return from_json(body)  # model_validate_json would hold a large body three times over.
    except ValueError as error:
        raise RefusalError(400, f"The body: Invalid JSON: {error}. {remedy}".strip()) from None


def validated(given: object, model: type[_Body], remedy: str = "", path: tuple[str, ...] = ()) -> _Body:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = shorten(".".join(str(part) for part in (*path, *first["loc"]) if "Conversation" not in str(part)))
        message = f"{where or 'The body'}: {first['msg'].removeprefix('Value error, ').rstrip('.')}. {remedy}"
        raise RefusalError(400, message.strip(), param=where or None) from None

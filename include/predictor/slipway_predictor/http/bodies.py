"""Reads a request's body and its generation parameters, within the submission's limits."""

from collections.abc import Mapping
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from slipway.chat.images import check_arriving
from slipway.core.errors import RefusalError
from slipway.core.text import did_you_mean, quote, shorten
from slipway.submission.generation import MAX_STOP_WORDS, GenerationParams, Integer
from slipway_predictor.requests import Call

_Body = TypeVar("_Body", bound=BaseModel)
MAX_KEYS = 64
Seed = Field(None, ge=-(2**63), lt=2**63)


async def read_body(request: Request) -> bytearray:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            check_arriving(body, len(chunk))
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
        raise RefusalError(400, message.strip(), field=where or None) from None


class _Parameters(GenerationParams):
    seed: Integer | None = Seed


def call_with(
    submitted: GenerationParams, given: Mapping[str, Any], path: tuple[str, ...] = ("parameters",)
) -> tuple[Call, list[str]]:
    """Returns warnings too: of keys that are unknown, and of limits that were lowered."""
    # Checked first, since each wrong item would be an error of its own.
    if len(given) > MAX_KEYS or any(isinstance(each, list) and len(each) > MAX_STOP_WORDS for each in given.values()):
        raise RefusalError(400, f"parameters may have {MAX_KEYS} keys, and {MAX_STOP_WORDS} stop words.")
    known = _Parameters.model_fields
    warnings = [
        f"{quote(name)} is not a parameter, and was ignored. {did_you_mean(name, known)}".strip()
        for name in given
        if name not in known
    ]
    chosen = {name: value for name, value in given.items() if value is not None}
    asked = validated(dict(submitted) | chosen, _Parameters, path=path)
    # The pod was sized for these.
    limits = submitted.model_dump(include={"max_input_tokens", "max_output_tokens"}) | {"best_of": submitted.candidates}
    lowered = {name: limit for name, limit in limits.items() if getattr(asked, name) > limit}
    warnings += [
        f"{name} was lowered to the submission's {limit}." for name, limit in lowered.items() if name in chosen
    ]
    return Call(GenerationParams.model_validate(dict(asked) | lowered), asked.seed), warnings

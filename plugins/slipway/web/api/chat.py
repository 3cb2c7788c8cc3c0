"""Passes a chat on to a predictor. While it waits it holds no thread, and only so many wait at once."""

import hashlib
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import NamedTuple

import anyio
import httpx
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from pydantic_core import PydanticSerializationError
from starlette.types import Receive, Scope, Send

from slipway.chat import streams
from slipway.chat.protocol import (
    MAX_REQUEST_BYTES,
    Conversation,
    Prediction,
    PredictRequest,
    PredictResponse,
    Ranking,
    RankRequest,
    predict_url,
    with_verb,
)
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import shorten
from slipway.hub.hub_repo import tls_context
from slipway.ledger.runs.tickets import require_deployed
from slipway.ledger.serving.service_tokens import headers_for
from slipway.ledger.tables import SubmissionRow
from slipway.provider.hooks import PlatformHook
from slipway.serving.access import CALLER
from slipway.web import lookups
from slipway.web.api.chat_rights import require_may_chat
from slipway.web.problems import RefusedError
from slipway.web.slots import Slots
from slipway.web.threads import in_own_thread

_TIMEOUT_S = 120
_REMEDY = "Try again, or look at its pod."
_chats = Slots("chats")


class Callee(NamedTuple):
    """A deployed submission, and how to call its service."""

    row: SubmissionRow
    url: str
    headers: dict[str, str]
    max_chats: int


def callee(platform: PlatformHook, submission_id: str, user: str) -> Callee:
    row = require_deployed(lookups.submission(platform, submission_id)[0])
    require_may_chat(platform, row, user)
    headers = headers_for(platform.ledger, row) | {CALLER: hashlib.sha256(user.encode()).hexdigest()}
    # Only the gateway can wake it, and knows whether it is idle.
    url = f"{platform.settings.gateway_address}/submissions/{row.id}" if row.may_sleep else str(row.service.url)
    return Callee(row, predict_url(url, row.service_name), headers, platform.settings.max_chats)


async def ask(model: Callee, conversation: Conversation, parameters: dict[str, object] | None = None) -> Prediction:
    answer = await _post(model, model.url, await in_own_thread(_request_body)(conversation, parameters))
    try:
        return PredictResponse.model_validate_json(answer.content).predictions[0]
    except (ValidationError, IndexError):
        raise _refused(answer) from None


async def rank(model: Callee, conversation: Conversation, replies: list[str]) -> tuple[float, ...]:
    body = RankRequest(conversation=conversation, replies=tuple(replies)).model_dump_json().encode()
    answer = await _post(model, with_verb(model.url, "rank"), body)
    try:
        return Ranking.model_validate_json(answer.content).scores
    except ValidationError:
        raise _refused(answer) from None


async def _post(model: Callee, url: str, body: bytes) -> httpx.Response:
    async with AsyncExitStack() as stack:
        with _reaching(model.row):
            await (answer := await _send(stack, model, url, body)).aread()
    return answer


async def ask_streaming(model: Callee, conversation: Conversation, parameters: dict[str, object]) -> StreamingResponse:
    url = with_verb(model.url, "stream")
    body = await in_own_thread(_request_body)(conversation, parameters | {"best_of": 1})
    async with AsyncExitStack() as stack:
        with _reaching(model.row):
            if (answer := await _send(stack, model, url, body)).is_success:
                return _Relay(answer, stack.pop_all())
            await answer.aread()
    raise _refused(answer)


class _Relay(StreamingResponse):
    """Passes a predictor's events on. However it ends, it hangs up on the predictor and gives the chat's slot back."""

    def __init__(self, answer: httpx.Response, held: AsyncExitStack) -> None:
        super().__init__(self._chunks(answer), media_type=streams.MEDIA_TYPE, headers={"X-Accel-Buffering": "no"})
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with anyio.move_on_after(_TIMEOUT_S):
                await super().__call__(scope, receive, send)
        finally:
            with anyio.CancelScope(shield=True):
                await self._held.aclose()

    @staticmethod
    async def _chunks(answer: httpx.Response) -> AsyncIterator[bytes]:
        with suppress(httpx.TransportError):  # The client sees that no prediction came.
            async for chunk in answer.aiter_bytes():
                yield chunk


async def _send(stack: AsyncExitStack, model: Callee, url: str, body: bytes) -> httpx.Response:
    """Returns once the headers are there. Only the recorded address is asked: no redirect is followed."""
    stack.enter_context(_chats.take(model.row.id, model.max_chats))
    http = await stack.enter_async_context(
        httpx.AsyncClient(verify=tls_context(), timeout=httpx.Timeout(None, connect=5))
    )
    return await stack.enter_async_context(
        http.stream("POST", url, content=body, headers={"Content-Type": "application/json"} | model.headers)
    )


@contextmanager
def _reaching(row: SubmissionRow) -> Iterator[None]:
    try:
        with anyio.fail_after(_TIMEOUT_S):
            yield
    except (httpx.TransportError, TimeoutError) as error:
        message = f"The service of {row.id} did not answer ({type(error).__name__})."
        raise SlipwayError(Code.CLUSTER_NOT_READY, message, _REMEDY) from error


def _refused(answer: httpx.Response) -> SlipwayError:
    if answer.status_code == 413:  # From a proxy with a lower limit.
        return _too_long()
    message = f"The service answered {answer.status_code}: {shorten(answer.text, 300)}"
    if answer.status_code == 400:  # From a native template.
        return RefusedError(422, message, "Change the conversation.")
    return SlipwayError(Code.NO_CAPACITY if answer.status_code in (429, 503) else Code.BAD_REPLIES, message, _REMEDY)


def _request_body(conversation: Conversation, parameters: dict[str, object] | None = None) -> bytes:
    try:
        body = PredictRequest(instances=(conversation,), parameters=parameters).model_dump_json().encode()
    except PydanticSerializationError:
        raise RefusedError(422, "The conversation holds half of a surrogate pair.", "Send valid Unicode.") from None
    if len(body) > MAX_REQUEST_BYTES:
        raise _too_long()
    return body


def _too_long() -> RefusedError:
    return RefusedError(413, "The conversation is larger than the service accepts.", "Send less of the history.")

"""Passes a chat on to a predictor. While it waits it holds no thread, and only so many wait at once."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress

import anyio
import httpx
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from pydantic_core import PydanticSerializationError
from starlette.types import Receive, Scope, Send

from slipway.core import events
from slipway.core.errors import Code, SlipwayError
from slipway.core.protocol import (
    MAX_REQUEST_BYTES,
    Conversation,
    Prediction,
    PredictRequest,
    PredictResponse,
    StreamEvent,
    predict_url,
    with_verb,
)
from slipway.core.report import Status
from slipway.core.text import shorten
from slipway.hub.remote import tls_context
from slipway.ledger.tables import SubmissionRow
from slipway.web.problems import BusyError, RefusedError
from slipway.web.threads import in_own_thread

_TIMEOUT_S = 120
_REMEDY = "Try again, or look at its pod."
_open_chats: Counter[str] = Counter()


async def ask(row: SubmissionRow, conversation: Conversation, max_chats: int) -> Prediction:
    url, body = _url(row), await in_own_thread(_request_body)(conversation)
    async with AsyncExitStack() as stack:
        with _reaching(row):
            await (answer := await _send(stack, row, url, body, max_chats)).aread()
    try:
        return PredictResponse.model_validate_json(answer.content).predictions[0]
    except (ValidationError, IndexError):
        raise _refused(answer) from None


async def ask_streaming(row: SubmissionRow, conversation: Conversation, max_chats: int) -> StreamingResponse:
    url = with_verb(_url(row), "stream")
    body = await in_own_thread(_request_body)(conversation, {"best_of": 1})
    async with AsyncExitStack() as stack:
        with _reaching(row):
            if (answer := await _send(stack, row, url, body, max_chats)).is_success:
                return _Relay(answer, stack.pop_all())
            await answer.aread()
    if answer.status_code != 405:
        raise _refused(answer)
    whole = await ask(row, conversation, max_chats)  # A predictor from before an upgrade cannot stream.
    parts = (StreamEvent(text=whole.model_output), StreamEvent(prediction=whole))
    return StreamingResponse([part.as_event() for part in parts], media_type=events.MEDIA_TYPE)


class _Relay(StreamingResponse):
    """Passes a predictor's events on. However it ends, it hangs up on the predictor and gives the chat's slot back."""

    def __init__(self, answer: httpx.Response, held: AsyncExitStack) -> None:
        super().__init__(self._chunks(answer), media_type=events.MEDIA_TYPE, headers={"X-Accel-Buffering": "no"})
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


def _url(row: SubmissionRow) -> str:
    if row.status is not Status.DEPLOYED or not row.service_url:
        raise RefusedError(409, f"{row.id} is {row.status}, not deployed.", "Wait for it, or redeploy it.")
    return predict_url(row.service_url, row.service_name)


async def _send(stack: AsyncExitStack, row: SubmissionRow, url: str, body: bytes, max_chats: int) -> httpx.Response:
    """Returns once the headers are there. Only the recorded address is asked: no redirect is followed."""
    stack.enter_context(_chat_slot(row.id, max_chats))
    http = await stack.enter_async_context(
        httpx.AsyncClient(verify=tls_context(), timeout=httpx.Timeout(None, connect=5))
    )
    return await stack.enter_async_context(
        http.stream("POST", url, content=body, headers={"Content-Type": "application/json"})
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


@contextmanager
def _chat_slot(submission_id: str, max_chats: int) -> Iterator[None]:
    """One submission may take half of the slots, so that a predictor that hangs does not block the others."""
    if 2 * _open_chats[submission_id] >= max_chats:
        raise BusyError(f"{_open_chats[submission_id]} chats are already waiting for {submission_id}.")
    if _open_chats.total() >= max_chats:
        raise BusyError(f"{max_chats} chats are already waiting for their models.")
    _open_chats[submission_id] += 1
    try:
        yield
    finally:
        _open_chats[submission_id] -= 1
        if not _open_chats[submission_id]:
            del _open_chats[submission_id]

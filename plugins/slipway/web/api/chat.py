"""Chat with a deployed model, through the gateway."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Annotated, NamedTuple, Self

import anyio
import httpx
from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_json
from starlette.types import Receive, Scope, Send

from slipway.chat import protocol
from slipway.chat.images import without_images
from slipway.chat.protocol import (
    DEFAULT_MODEL,
    Conversation,
    Prediction,
    PredictRequest,
    PredictResponse,
    Ranking,
    RankRequest,
)
from slipway.core.errors import Code, RefusalError, SlipwayError
from slipway.core.text import shorten
from slipway.hub.hub_repo import tls_context
from slipway.ledger.accounts import keys
from slipway.ledger.runs.tickets import require_deployed
from slipway.provider.hooks import PlatformHook
from slipway.web import lookups
from slipway.web.access import Platform
from slipway.web.airflow_api import Airflow
from slipway.web.readers import require_may_chat
from slipway.web.threads import Slots, in_own_thread

_TIMEOUT_S = 120
_REMEDY = "Try again, or look at its pod."
_chats = Slots("chats")
_Temperature = Annotated[float | None, Query(ge=0, le=2, description="Left out, it is the submission's.")]
router = APIRouter()


class Callee(NamedTuple):
    """A submission or an arena, and how to call it for one user."""

    name: str
    gateway: str
    token: str
    max_chats: int

    @classmethod
    def of(cls, platform: PlatformHook, name: str, user: str) -> Self:
        settings = platform.settings
        return cls(name, settings.gateway_address, keys.page_token(platform.ledger, user, name), settings.max_chats)

    def url(self, verb: str) -> str:
        return f"{self.gateway}/submissions/{self.name}/v1/models/{DEFAULT_MODEL}:{verb}"


def callee(platform: PlatformHook, submission_id: str, user: str) -> Callee:
    row = require_deployed(lookups.submission_row(platform, submission_id))
    require_may_chat(platform, row, user)
    return Callee.of(platform, row.id, user)


async def call_arena(arena: Callee, path: str, body: Mapping[str, object]) -> bytes:
    """For a battle or a vote, whose refusals the gateway has worded."""
    answer = await _post(arena, f"{arena.gateway}/v1/{path}", _encoded(lambda: to_json(body)))
    if answer.status_code in (400, 404, 409):
        with suppress(ValueError, LookupError, TypeError):
            raise RefusalError(
                422 if answer.status_code == 400 else answer.status_code, answer.json()["error"]["message"], ""
            )
    if not answer.is_success:
        raise _refused(answer)
    return answer.content


async def ask(model: Callee, conversation: Conversation, parameters: dict[str, object] | None = None) -> Prediction:
    answer = await _post(model, model.url("predict"), await in_own_thread(_request_body)(conversation, parameters))
    try:
        return PredictResponse.model_validate_json(answer.content).predictions[0]
    except (ValidationError, IndexError):
        raise _refused(answer) from None


async def rank(model: Callee, conversation: Conversation, replies: list[str]) -> tuple[float, ...]:
    body = RankRequest(conversation=conversation, replies=tuple(replies)).model_dump_json().encode()
    answer = await _post(model, model.url("rank"), body)
    try:
        return Ranking.model_validate_json(answer.content).scores
    except ValidationError:
        raise _refused(answer) from None


async def _post(model: Callee, url: str, body: bytes) -> httpx.Response:
    async with AsyncExitStack() as stack:
        with _reaching(model):
            await (answer := await _send(stack, model, url, body)).aread()
    return answer


async def ask_streaming(model: Callee, conversation: Conversation, parameters: dict[str, object]) -> StreamingResponse:
    url = model.url("stream")
    body = await in_own_thread(_request_body)(conversation, parameters | {"best_of": 1})
    async with AsyncExitStack() as stack:
        with _reaching(model):
            if (answer := await _send(stack, model, url, body)).is_success:
                return _Relay(answer, stack.pop_all())
            await answer.aread()
    raise _refused(answer)


class _Relay(StreamingResponse):
    """Passes a model's events on. However it ends, it hangs up on the gateway and gives the chat's slot back."""

    def __init__(self, answer: httpx.Response, held: AsyncExitStack) -> None:
        super().__init__(self._chunks(answer), media_type=protocol.EVENT_STREAM, headers={"X-Accel-Buffering": "no"})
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
    """Returns once the headers are there."""
    stack.enter_context(_chats.take(model.name, model.max_chats))
    http = await stack.enter_async_context(
        httpx.AsyncClient(verify=tls_context(), timeout=httpx.Timeout(None, connect=5))
    )
    return await stack.enter_async_context(
        http.stream(
            "POST",
            url,
            content=body,
            headers={"Content-Type": "application/json", "Authorization": f"Bearer {model.token}"},
        )
    )


@contextmanager
def _reaching(model: Callee) -> Iterator[None]:
    try:
        with anyio.fail_after(_TIMEOUT_S):
            yield
    except (httpx.TransportError, TimeoutError) as error:
        message = f"{model.name} did not answer through the gateway at {model.gateway} ({type(error).__name__})."
        raise SlipwayError(Code.CLUSTER_NOT_READY, message, _REMEDY) from error


def _refused(answer: httpx.Response) -> SlipwayError:
    if answer.status_code == 413:  # From a proxy with a lower limit.
        return _too_long()
    message = f"The service answered {answer.status_code}: {shorten(answer.text, 300)}"
    if answer.status_code == 400:  # From a native template.
        return RefusalError(422, message, "Change the conversation.")
    return SlipwayError(Code.NO_CAPACITY if answer.status_code in (429, 503) else Code.BAD_REPLIES, message, _REMEDY)


def _request_body(conversation: Conversation, parameters: dict[str, object] | None = None) -> bytes:
    return _encoded(lambda: PredictRequest(instances=(conversation,), parameters=parameters).model_dump_json().encode())


def _encoded(encode: Callable[[], bytes]) -> bytes:
    try:
        body = encode()
    except PydanticSerializationError:
        raise RefusalError(422, "The conversation holds half of a surrogate pair.", "Send valid Unicode.") from None
    try:
        without_images(body)
    except RefusalError:
        raise _too_long() from None
    return body


def _too_long() -> RefusalError:
    return RefusalError(413, "The conversation is larger than the service accepts.", "Send less of the history.")


@router.post("/submissions/{submission_id}/chat")
async def chat(
    submission_id: str,
    conversation: Conversation,
    platform: Platform,
    airflow: Airflow,
    temperature: _Temperature = None,
) -> Prediction:
    """Asks a deployed model for its next reply."""
    return await ask(
        await in_own_thread(callee)(platform, submission_id, airflow.user_name), conversation, _with(temperature)
    )


@router.post("/submissions/{submission_id}/chat/stream", response_class=StreamingResponse)
async def chat_stream(
    submission_id: str,
    conversation: Conversation,
    platform: Platform,
    airflow: Airflow,
    temperature: _Temperature = None,
) -> StreamingResponse:
    """The same from one candidate, as server-sent events: `text` as it is written, then `prediction` or `error`."""
    model = await in_own_thread(callee)(platform, submission_id, airflow.user_name)
    return await ask_streaming(model, conversation, _with(temperature))


def _with(temperature: float | None) -> dict[str, object]:
    return {} if temperature is None else {"temperature": temperature}

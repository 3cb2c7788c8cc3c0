"""The routes for chatting with a deployed model."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from slipway.chat.protocol import (
    Conversation,
    Prediction,
)
from slipway.web.access import Platform
from slipway.web.airflow_api import Airflow
from slipway.web.api.chat import ask, ask_streaming, callee
from slipway.web.threads import in_own_thread

_Temperature = Annotated[float | None, Query(ge=0, le=2, description="Left out, it is the submission's.")]
router = APIRouter()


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

"""Sends a stream's events."""

from collections.abc import AsyncIterator

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from slipway.chat.protocol import EVENT_STREAM
from slipway_predictor.http.service import Part, Writer
from slipway_predictor.http.tallies import tally_comment, with_tally


class _EventStream(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """It does not listen for the client's leaving, since the service does."""
        await self.stream_response(send)


def streamed(request: Request, batches: AsyncIterator[list[Part]], write: Writer) -> Response:
    async def chunks() -> AsyncIterator[str]:
        async for parts in batches:
            events = [tally_comment(request) + write(part) if isinstance(part, list) else write(part) for part in parts]
            if chunk := "".join(events):
                yield chunk

    return with_tally(request, _EventStream(chunks(), media_type=EVENT_STREAM))

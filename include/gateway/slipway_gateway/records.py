"""The record of each request, and the access log. Both are written in batches, and a caller waits for neither."""

import asyncio
import logging
import re
import secrets
import time
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from aiohttp import web
from pydantic_core import to_json

from slipway.ledger.database import Ledger
from slipway.ledger.serving import requests
from slipway.serving.access import Tally
from slipway.serving.routing import Grant, Route
from slipway_gateway.metrics import Metrics

access_log = logging.getLogger("slipway_gateway.access")

_EVERY_S = 1
_BATCH = 500
"""Small, since the event loop stands still while one is encoded."""
_MOST_WAITING = 100_000
"""For the ledger, or for the log. Past that, the oldest are dropped."""
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


@dataclass(slots=True, eq=False)
class Record:
    """Filled in as its request goes along."""

    traceparent: str | None
    id: str = field(default_factory=lambda: f"req_{secrets.token_hex(16)}")
    at: float = field(default_factory=time.time)
    began: float = field(default_factory=time.monotonic)
    action: str | None = None
    grant: Grant | None = None
    route: Route | None = None
    submission_id: str | None = None
    answer_id: str | None = None
    status: int | None = None
    first_byte_s: float | None = None
    seconds: float = 0
    input_tokens: int = 0
    output_tokens: int = 0
    open_tallies: int = 0
    """Replicas that have yet to say how far they had got when the caller left."""

    @classmethod
    def of(cls, request: web.BaseRequest) -> "Record":
        given = request.headers.get("traceparent", "")
        return cls(given if _TRACEPARENT.fullmatch(given) else None)

    def count(self, tally: Tally) -> None:
        self.input_tokens += tally.input_tokens
        self.output_tokens += tally.output_tokens

    def as_row(self) -> dict[str, Any]:
        route = self.route
        return {
            "id": self.id,
            "at": datetime.fromtimestamp(self.at, UTC),
            "action": self.action,
            "key_id": self.grant.id if self.grant else None,
            "owner": route.owner if route else None,
            "endpoint": route.name if route and route.is_endpoint else None,
            "submission_id": self.submission_id,
            "answer_id": self.answer_id,
            "status": self.status,
            "first_byte_s": self.first_byte_s and round(self.first_byte_s, 4),
            "seconds": round(self.seconds, 4),
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "traceparent": self.traceparent,
        }


class Recorder:
    def __init__(self, ledger: Ledger, metrics: Metrics) -> None:
        self._ledger, self._metrics = ledger, metrics
        self._unlogged, self._unwritten = deque[Record](maxlen=_MOST_WAITING), deque[Record](maxlen=_MOST_WAITING)
        self._writing = asyncio.Lock()

    def add(self, record: Record, status: int) -> None:
        """`status` counts unless its stream has already ended with another."""
        record.status, record.seconds = record.status or status, time.monotonic() - record.began
        self._unlogged.append(record)
        # A crowd without keys must not push others' requests out of the record.
        if record.action != "feedback" and (record.grant or record.route):
            if len(self._unwritten) == _MOST_WAITING:
                self._metrics.unrecorded.inc()
            self._unwritten.append(record)

    async def keep_logging(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_S)
            await self.log()

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_S)
            await asyncio.shield(self.write())  # If it is cancelled, what it has taken must not be lost.

    async def log(self) -> None:
        for _ in range(0, len(self._unlogged), _BATCH):
            if batch := _take(self._unlogged):
                lines = b"\n".join(to_json(each.as_row()) for each in batch).decode()
                await asyncio.to_thread(access_log.info, "%s", lines)

    async def write(self) -> None:
        async with self._writing:
            for _ in range(0, len(self._unwritten), _BATCH):
                if not (batch := _take(self._unwritten)):
                    continue
                try:
                    await asyncio.to_thread(requests.record, self._ledger, [each.as_row() for each in batch])
                except Exception:  # The routing table's reader logs that the ledger is down.
                    room = _MOST_WAITING - len(self._unwritten)
                    self._metrics.unrecorded.inc(max(0, len(batch) - room))
                    self._unwritten.extendleft(batch[::-1][:room])
                    return


def _take(waiting: deque[Record]) -> list[Record]:
    taken = [waiting.popleft() for _ in range(min(_BATCH, len(waiting)))]
    waiting.extend(each for each in taken if each.open_tallies)
    return [each for each in taken if not each.open_tallies]

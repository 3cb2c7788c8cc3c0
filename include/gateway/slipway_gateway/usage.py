"""Counts requests and tokens, and writes all that the pod has counted. What cannot be written now is written later."""

import asyncio
import logging
import math
import time
from datetime import UTC, date, datetime

from slipway.core.errors import SlipwayError
from slipway.ledger.accounts import traffic
from slipway.ledger.database import Ledger
from slipway.serving.access import Tally
from slipway.serving.routing import Grant, Route
from slipway_gateway.canaries import Canaries
from slipway_gateway.limits import Limits
from slipway_gateway.metrics import Metrics
from slipway_gateway.sleep import Demand

log = logging.getLogger(__name__)

_EVERY_S = 1
_KEY_USE_EVERY_S = 60
_TOKEN_COLUMNS = ("day", "key_id", "model", "requests", "input_tokens", "output_tokens")
_FROM_THUMBS = ("rated", "disliked")

_Line = tuple[date, int, str]
"""A day, a key and a model."""


class UsageCounter:
    def __init__(self, ledger: Ledger, limits: Limits, metrics: Metrics, canaries: Canaries, demand: Demand) -> None:
        self._ledger, self._limits, self._metrics = ledger, limits, metrics
        self._canaries, self._demand = canaries, demand
        self._totals: dict[_Line, tuple[int, int, int]] = {}
        self._changed: set[_Line] = set()
        self._calls: dict[tuple[str, datetime], tuple[datetime, datetime]] = {}
        """By submission and minute: when it was first and last in use."""
        self._writing = asyncio.Lock()
        self._used_keys: set[int] = set()
        self._key_noted_at: dict[int, float] = {}

    def note_use(self, grant: Grant) -> None:
        """Of a key, even for a request that is then refused."""
        if time.monotonic() > self._key_noted_at.get(grant.id, -math.inf) + _KEY_USE_EVERY_S:
            self._key_noted_at[grant.id] = time.monotonic()
            self._used_keys.add(grant.id)

    def charge(self, grant: Grant | None, route: Route, tally: Tally) -> None:
        line = (datetime.now(UTC).date(), grant.id if grant else 0, route.name)
        requests, input_tokens, output_tokens = self._totals.get(line, (0, 0, 0))
        self._totals[line] = requests + 1, input_tokens + tally.input_tokens, output_tokens + tally.output_tokens
        self._changed.add(line)
        if grant:
            self._limits.spend(grant, time.time(), tokens=tally.input_tokens + tally.output_tokens)

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_S)
            await asyncio.shield(self.write())  # If it is cancelled, what it has taken must not be lost.

    async def write(self, *, is_last: bool = False) -> None:
        async with self._writing:
            await self._write(is_last=is_last)

    async def _write(self, *, is_last: bool) -> None:
        at, lines = datetime.now(UTC), {line: self._totals[line] for line in self._changed}
        observations, keys = self._canaries.take_unwritten(), set(self._used_keys)
        for submission_id, since in self._demand.take_calls().items():
            minute = submission_id, at.replace(second=0, microsecond=0)
            self._calls[minute] = self._calls.get(minute, (since,))[0], at
        counts = traffic.Counts(
            [
                dict(zip(_TOKEN_COLUMNS, (*line, *totals), strict=True), process=self._limits.process)
                for line, totals in lines.items()
            ],
            [
                {name: value for name, value in each._asdict().items() if name not in _FROM_THUMBS} | {"canary": canary}
                for (canary, *_), each in observations.items()
            ],
            [
                {"submission_id": submission_id, "minute": minute, "first_at": first_at, "last_at": last_at}
                for (submission_id, minute), (first_at, last_at) in self._calls.items()
            ],
            keys,
        )
        try:
            if any(counts):
                await asyncio.to_thread(traffic.record, self._ledger, counts, at)
        except Exception as error:
            self._canaries.put_back(observations)
            if is_last:
                log.error("Counts were lost: %s", SlipwayError.of(error).message)
            return
        self._metrics.last_write.set_to_current_time()
        self._calls, self._used_keys = {}, self._used_keys - keys
        self._changed = {line for line in self._changed if self._totals[line] != lines.get(line)}
        today = at.date()
        self._totals = {line: each for line, each in self._totals.items() if line[0] >= today or line in self._changed}

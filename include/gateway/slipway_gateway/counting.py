"""Counts requests and tokens, and what canaries are judged by. What cannot be written now is written later."""

import asyncio
import logging
import time
from collections import defaultdict
from datetime import UTC, date, datetime

from slipway.core.errors import SlipwayError
from slipway.ledger.accounts import traffic
from slipway.ledger.database import Ledger
from slipway.serving.access import Tally
from slipway.serving.canary_counts import Counts, bucket_of
from slipway.serving.routing import Grant, Route
from slipway_gateway.limits import Limits
from slipway_gateway.metrics import Metrics

log = logging.getLogger(__name__)

_EVERY_S = 1
_COUNTED = ("requests", "failed", "empty", "cut_off", "latencies")
_Line = tuple[date, int, str]
"""A day, a key and a model."""


class Counting:
    def __init__(self, ledger: Ledger, limits: Limits, metrics: Metrics) -> None:
        self._ledger, self._limits, self._metrics = ledger, limits, metrics
        self._totals: dict[_Line, tuple[int, int, int]] = {}
        self._changed: set[_Line] = set()
        self._sides: defaultdict[tuple[int, int, bool], Counts] = defaultdict(Counts)
        """By canary, second and side."""

    def charge(self, grant: Grant | None, route: Route, tally: Tally) -> None:
        line = (datetime.now(UTC).date(), grant.id if grant else 0, route.name)
        requests, input_tokens, output_tokens = self._totals.get(line, (0, 0, 0))
        self._totals[line] = requests + 1, input_tokens + tally.input_tokens, output_tokens + tally.output_tokens
        self._changed.add(line)
        if grant:
            self._limits.spend(grant, time.time(), tokens=tally.input_tokens + tally.output_tokens)

    def observe(self, route: Route, submission_id: str, tally: Tally | None, first_byte_s: float = 0) -> None:
        """One submission's try at a request. Without a tally, it failed."""
        if route.canary is not None:
            counts = self._sides[route.canary, int(time.time()), submission_id == route.candidate]
            counts.requests += 1
            if tally is None:
                counts.failed += 1
            else:
                counts.empty, counts.cut_off = counts.empty + tally.is_empty, counts.cut_off + tally.is_cut_off
                counts.latencies[bucket_of(first_byte_s)] += 1

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_S)
            await self.write()

    async def write(self, *, is_last: bool = False) -> None:
        lines, own = {line: self._totals[line] for line in self._changed}, {"process": self._limits.process}
        ended = [key for key in self._sides if is_last or key[1] < int(time.time())]
        names = ("day", "key_id", "model", "requests", "input_tokens", "output_tokens")
        tokens = [own | dict(zip(names, (*line, *totals), strict=True)) for line, totals in lines.items()]
        sides = [
            own
            | {"canary": canary, "at": datetime.fromtimestamp(second, UTC), "is_candidate": side}
            | {name: getattr(self._sides[canary, second, side], name) for name in _COUNTED}
            for canary, second, side in ended
        ]
        try:
            if tokens or sides:
                await asyncio.to_thread(traffic.record, self._ledger, tokens, sides)
        except Exception as error:
            if is_last:
                log.error("Counts were lost: %s", SlipwayError.of(error).message)
            return
        self._metrics.last_write.set_to_current_time()
        self._changed = {line for line in self._changed if self._totals[line] != lines.get(line)}
        today = datetime.now(UTC).date()
        self._totals = {line: each for line, each in self._totals.items() if line[0] >= today or line in self._changed}
        for key in ended:
            del self._sides[key]

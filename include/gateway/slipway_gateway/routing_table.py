"""Keeps a copy of the routing table. While the ledger is down, the last one stands."""

import asyncio
import logging
from contextlib import suppress

from slipway.core.errors import SlipwayError
from slipway.ledger.database import Ledger
from slipway.ledger.serving.routing_queries import read_table
from slipway.serving.routing import RoutingTable
from slipway_gateway.metrics import Metrics

log = logging.getLogger(__name__)

_EVERY_S, _AT_MOST_EVERY_S = 1, 0.1
_PATIENCE_S = 5
"""After this, a read is taken to be waiting on a server that has gone, as in a failover."""
_MOST_WAITING = 64
"""Requests that wait for a read. Each may hold the start of a body, and a crowd without keys must not hold many."""


class RoutingCache:
    def __init__(self, ledger: Ledger, metrics: Metrics) -> None:
        self._ledger, self._metrics = ledger, metrics
        self._is_wanted, self._next_read, self.is_failing = asyncio.Event(), asyncio.Event(), False
        self.is_loaded, self._waiting = False, 0
        self.current = RoutingTable.empty()

    async def follow(self) -> None:
        while True:
            done, self._next_read = self._next_read, asyncio.Event()
            self._is_wanted.clear()
            await self._read()
            done.set()
            await asyncio.sleep(_AT_MOST_EVERY_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_wanted.wait(), _EVERY_S - _AT_MOST_EVERY_S)

    async def refresh(self) -> None:
        """Call it before refusing, since a key or a model may have been made a moment ago."""
        if self.is_failing or self._waiting >= _MOST_WAITING:
            return
        self._is_wanted.set()
        self._waiting += 1
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._next_read.wait(), _EVERY_S)
        finally:
            self._waiting -= 1

    async def _read(self) -> None:
        reading = asyncio.create_task(asyncio.to_thread(read_table, self._ledger))
        while not (await asyncio.wait([reading], timeout=_PATIENCE_S))[0]:
            self._ledger.disconnect()
        try:
            self.current = reading.result()
        except Exception as error:
            if not self.is_failing:
                log.warning("Going on with the last routing table: %s", SlipwayError.of(error).message)
            self.is_failing = True
        else:
            self.is_loaded, self.is_failing = True, False
            self._metrics.last_read.set_to_current_time()

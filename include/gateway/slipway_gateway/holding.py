"""Holds a request while its service wakes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from slipway.cluster.labels import is_stopped
from slipway.serving.routing import Backend
from slipway.settings import Settings
from slipway_gateway.demand import Demand
from slipway_gateway.pods import Pods
from slipway_gateway.tables import Tables

_EVERY_S = 0.05


class Holding:
    def __init__(self, pods: Pods, tables: Tables, demand: Demand, settings: Settings) -> None:
        self._pods, self._tables, self._demand, self._settings = pods, tables, demand, settings

    @asynccontextmanager
    async def awake(self, backend: Backend, arrived: float) -> AsyncIterator[None]:
        """Waits for a replica, within the bounds, and then keeps the service from sleeping."""
        if not self._sleeps(name := backend.service):
            yield
            return
        with self._demand.using(name):
            if self._demand.held[name] < self._settings.max_held:
                with self._demand.waiting_for(name):
                    while self._is_worth_waiting(backend, arrived):
                        await asyncio.sleep(_EVERY_S)
            yield

    def _sleeps(self, name: str) -> bool:
        return self._tables.current.may_sleep(name) or is_stopped(self._pods.services.get(name, {"metadata": {}}))

    def _is_worth_waiting(self, backend: Backend, arrived: float) -> bool:
        is_in_time = time.monotonic() < arrived + self._settings.wake_deadline_s
        is_deployed = backend.submission_id in self._tables.current.backends
        return is_in_time and is_deployed and not self._pods.replicas_of(backend)

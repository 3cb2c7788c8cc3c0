"""Puts idle services to sleep, and wakes those that are waited for. It needs only the cluster."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from slipway.accounts.usage import PodLifetime
from slipway.cluster.api import Cluster, ClusterError, Object, Resource
from slipway.cluster.labels import STOP_ANNOTATION, is_going, is_stopped
from slipway.cluster.state.lifetimes import lifetimes
from slipway.cluster.state.pods import is_finished, is_ready, lacks_a_node, live_pods
from slipway.ledger.accounts import metering, traffic
from slipway.ledger.database import Ledger
from slipway.serving.sleep import Standing, Tenancy, next_moves
from slipway.settings import Settings
from slipway_gateway.demand import Demand
from slipway_gateway.pods import Pods
from slipway_gateway.tables import Tables

log = logging.getLogger(__name__)

_EVERY_S = 0.1
_SCHEDULER_S = 3
"""For it to notice that a pod has gone."""
_PODLESS_S = 10
"""After this, a service that has no pod is taken to be over the namespace's quota."""


class Waking:
    def __init__(
        self, cluster: Cluster, ledger: Ledger, pods: Pods, tables: Tables, demand: Demand, settings: Settings
    ) -> None:
        self._cluster, self._ledger, self._settings = cluster, ledger, settings
        self._pods, self._tables, self._demand = pods, tables, demand
        self._woken_at: dict[str, float] = {}
        self._billed: dict[str, PodLifetime] = {}
        self._room_due_at, self._writer = 0.0, ThreadPoolExecutor(1, "metering")

    async def keep_watch(self) -> None:
        while not self._settings.on_knative:
            await asyncio.sleep(_EVERY_S)
            if self._pods.leads and (self._billed or any(map(self._concerns, self._pods.services.values()))):
                try:
                    await self._move()
                    self._record()
                except ClusterError as error:
                    log.warning("%s", error.message)
                    await asyncio.sleep(1)

    def _concerns(self, service: Object) -> bool:
        return is_stopped(service) or self._tables.current.may_sleep(service["metadata"]["name"])

    async def _move(self) -> None:
        services, tenancies = self._pods.services, self._tables.current.tenancies
        standings = [self._standing(name, each, services.get(name)) for name, each in tenancies.items()]
        going = any(is_going(pod) for pods in self._pods.predictors.values() for pod in pods)
        if going or any(each.is_stopped and each.has_pods for each in standings):
            self._room_due_at = time.monotonic() + _SCHEDULER_S
        moves = next_moves(standings, self._settings, room_is_coming=time.monotonic() < self._room_due_at)
        for name in (*moves.sleep, *moves.wake):
            if name in services and await self._switch(services[name], stop=name in moves.sleep):
                log.info("%s %s", "Stopped" if name in moves.sleep else "Woke", name)
                self._woken_at.pop(name, None)
                self._woken_at |= {name: time.monotonic()} if name in moves.wake else {}

    def _standing(self, name: str, tenancy: Tenancy, service: Object | None) -> Standing:
        pods = [pod for pod in self._pods.predictors.get(name, ()) if not is_finished(pod)]
        live, stopped = live_pods(pods), service is not None and is_stopped(service)
        if not tenancy.may_sleep:
            self._demand.learn([name])  # So its idle time begins when it may.
        is_late = time.monotonic() > self._woken_at.get(name, 0) + _PODLESS_S
        return Standing(
            name,
            tenancy,
            is_stopped=stopped,
            has_pods=any(pod["spec"].get("nodeName") for pod in pods),
            lacks_room=not stopped and (all(map(lacks_a_node, live)) if live else is_late and service is not None),
            idle_s=self._demand.idle_s(name),
            is_wanted=self._demand.is_wanted(name),
        )

    async def _switch(self, service: Object, *, stop: bool) -> bool:
        """False if it has changed since it was seen."""
        changes = {"metadata": {"annotations": {STOP_ANNOTATION: "true" if stop else None}}}
        try:
            await asyncio.to_thread(self._cluster.patch, Resource.INFERENCE_SERVICE, service, changes)
        except ClusterError as error:
            if error.status in (404, 409):
                return False
            raise
        return True

    def _record(self) -> None:
        """How long wakes took, and how long their pods lived."""
        for name in [name for name in self._woken_at if any(map(is_ready, self._pods.predictors.get(name, ())))]:
            self._write(traffic.record_wake, name, time.monotonic() - self._woken_at.pop(name))
        now, table = datetime.now(UTC), self._tables.current
        present = {
            each.uid: each
            for name, pods in self._pods.predictors.items()
            for each in lifetimes(pods, self._settings)
            if each.uid in self._billed or table.may_sleep(name or "")
        }
        for uid in present.keys() ^ self._billed.keys():
            pod = present.get(uid) or self._billed[uid]._replace(ended_at=self._billed[uid].ended_at or now)
            self._write(metering.record_pod, pod, now)
        self._billed = present

    def _write(self, record: Callable[..., None], *what: object) -> None:
        """In the background, and only once. A sweep records the pods that this misses."""
        self._writer.submit(record, self._ledger, *what)

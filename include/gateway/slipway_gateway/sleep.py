"""Sleep and waking: notes what is in use, holds requests for a sleeper, and stops and starts services."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, datetime
from weakref import WeakValueDictionary

from slipway.accounts.usage import PodLifetime
from slipway.cluster.api import ClusterError, Object, Resource
from slipway.cluster.labels import STOP_ANNOTATION, is_going, is_stopped
from slipway.cluster.state.pods import is_finished, is_ready, lacks_a_node, lifetimes, live_pods
from slipway.ledger.accounts import billing, traffic
from slipway.ledger.database import Ledger
from slipway.serving.quotas import BUSY_S
from slipway.serving.routing import Backend
from slipway.serving.sleep import ServiceState, Tenancy, next_moves
from slipway_gateway.pods import Pods
from slipway_gateway.routing_table import RoutingCache

log = logging.getLogger(__name__)

_WANTED_FOR_S = 1
"""How long a service counts as wanted after another gateway pod has said so."""
_POLL_S = 0.05
_LEAST_AT_ONCE = 8
_EVERY_S = 0.1
_SCHEDULER_S = 3
"""For it to notice that a pod has gone."""
_PODLESS_S = 10
"""After this, a service that has no pod is taken to be over the namespace's quota."""


def _member(submission_id: str) -> str:
    """Keeps it apart from a service of the same name."""
    return f"/{submission_id}"


class Demand:
    """Which services are in use or waited for, here or at the gateway's other pods."""

    def __init__(self) -> None:
        self.held, self._open = Counter[str](), Counter[str]()
        self._used_at: dict[str, float] = {}
        self._wanted_until: dict[str, float] = {}
        self._unsent: set[str] = set()
        self._open_submissions = Counter[str]()
        self._called_since: dict[str, datetime] = {}

    @contextmanager
    def using(self, backend: Backend) -> Iterator[None]:
        names, submission_id = (backend.service, _member(backend.submission_id)), backend.submission_id
        self._open.update(names)
        self._open_submissions[submission_id] += 1
        self._called_since.setdefault(submission_id, datetime.now(UTC))
        try:
            yield
        finally:
            self._open -= Counter(names)
            self._open_submissions -= Counter([submission_id])
            self.learn(names)
            self._unsent.update(names)

    def take_calls(self) -> dict[str, datetime]:
        """The submissions that were in use here since the last call, and from when."""
        taken, self._called_since = self._called_since, dict.fromkeys(self._open_submissions, datetime.now(UTC))
        return taken

    def is_busy(self, submission_id: str) -> bool:
        name = _member(submission_id)
        return name in self._open or time.monotonic() < self._used_at.get(name, -math.inf) + BUSY_S

    @contextmanager
    def waiting_for(self, service: str) -> Iterator[None]:
        self.held[service] += 1
        try:
            yield
        finally:
            self.held -= Counter([service])

    def idle_s(self, service: str) -> float:
        """One that has not been heard of counts as just used."""
        return 0 if service in self._open else time.monotonic() - self._used_at.setdefault(service, time.monotonic())

    def is_wanted(self, service: str) -> bool:
        return service in self.held or time.monotonic() < self._wanted_until.get(service, 0)

    def take_unsent(self) -> tuple[set[str], set[str]]:
        """Those that were used here since the last call, and those that are waited for."""
        used, self._unsent = self._unsent | self._open.keys(), set()
        return used, set(self.held)

    def learn(self, used: Iterable[str], wanted: Iterable[str] = ()) -> None:
        self._used_at |= dict.fromkeys(used, time.monotonic())
        self._wanted_until |= dict.fromkeys(wanted, time.monotonic() + _WANTED_FOR_S)


class WaitingRoom:
    def __init__(self, pods: Pods, routing: RoutingCache, demand: Demand) -> None:
        self._pods, self._routing, self._demand = pods, routing, demand
        self._lines: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def awake(self, backend: Backend, arrived: float) -> AsyncIterator[bool]:
        """Waits for a replica, within the bounds, and then keeps the service from sleeping. True if it has waited."""
        name, has_waited = backend.service, False
        with self._demand.using(backend):
            if self._sleeps(name) and self._demand.held[name] < self._routing.current.config.max_held:
                with self._demand.waiting_for(name):
                    while self._is_worth_waiting(backend, arrived):
                        has_waited = True
                        await asyncio.sleep(_POLL_S)
            yield has_waited

    def line_for(self, backend: Backend) -> asyncio.Semaphore:
        """More may have been held than a replica can queue. They go on in turn, a few at a time."""
        at_once = max(_LEAST_AT_ONCE, 2 * (backend.concurrency or 0))
        return self._lines.setdefault(backend.submission_id, asyncio.Semaphore(at_once))

    def _sleeps(self, name: str) -> bool:
        return self._routing.current.may_sleep(name) or is_stopped(self._pods.services.get(name, {"metadata": {}}))

    def _is_worth_waiting(self, backend: Backend, arrived: float) -> bool:
        is_in_time = time.monotonic() < arrived + self._routing.current.config.wake_deadline_s
        is_deployed = backend.submission_id in self._routing.current.backends
        return is_in_time and is_deployed and not self._pods.replicas_of(backend)


class SleepController:
    """Stops idle services and starts those that are waited for. Only the leading pod does."""

    def __init__(self, ledger: Ledger, pods: Pods, routing: RoutingCache, demand: Demand) -> None:
        self._ledger = ledger
        self._pods, self._routing, self._demand = pods, routing, demand
        self._woken_at: dict[str, float] = {}
        self._billed: dict[str, PodLifetime] = {}
        self._room_due_at, self._writer = 0.0, ThreadPoolExecutor(1, "metering")

    async def keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_S)
            table = self._routing.current
            # So a service's idle time begins when it may sleep.
            self._demand.learn(name for name, tenancy in table.tenancies.items() if not tenancy.may_sleep)
            is_needed = self._billed or any(map(self._concerns, self._pods.services.values()))
            if self._pods.leads and is_needed and not table.config.on_knative:
                try:
                    await self._move()
                    self._record()
                except ClusterError as error:
                    log.warning("%s", error.message)
                    await asyncio.sleep(1)

    def _concerns(self, service: Object) -> bool:
        return is_stopped(service) or self._routing.current.may_sleep(service["metadata"]["name"])

    async def _move(self) -> None:
        services, tenancies = self._pods.services, self._routing.current.tenancies
        states = [self._state(name, each, services.get(name)) for name, each in tenancies.items()]
        going = any(is_going(pod) for pods in self._pods.predictors.values() for pod in pods)
        if going or any(each.is_stopped and each.has_pods for each in states):
            self._room_due_at = time.monotonic() + _SCHEDULER_S
        moves = next_moves(states, self._routing.current.config, room_is_coming=time.monotonic() < self._room_due_at)
        for name in (*moves.sleep, *moves.wake):
            if name in services and await self._switch(services[name], stop=name in moves.sleep):
                log.info("%s %s", "Stopped" if name in moves.sleep else "Woke", name)
                self._woken_at.pop(name, None)
                self._woken_at |= {name: time.monotonic()} if name in moves.wake else {}

    def _state(self, name: str, tenancy: Tenancy, service: Object | None) -> ServiceState:
        pods = [pod for pod in self._pods.predictors.get(name, ()) if not is_finished(pod)]
        live, stopped = live_pods(pods), service is not None and is_stopped(service)
        is_late = time.monotonic() > self._woken_at.get(name, 0) + _PODLESS_S
        return ServiceState(
            name,
            tenancy,
            is_stopped=stopped,
            has_pods=any(pod["spec"].get("nodeName") for pod in pods),
            lacks_room=not stopped and (all(map(lacks_a_node, live)) if live else is_late and service is not None),
            idle_s=self._demand.idle_s(name),
            is_wanted=self._demand.is_wanted(name),
            busy=frozenset(filter(self._demand.is_busy, (each.submission_id for each in tenancy.reservations))),
        )

    async def _switch(self, service: Object, *, stop: bool) -> bool:
        """False if it has changed since it was seen."""
        changes = {"metadata": {"annotations": {STOP_ANNOTATION: "true" if stop else None}}}
        try:
            await asyncio.to_thread(self._pods.cluster.patch, Resource.INFERENCE_SERVICE, service, changes)
        except ClusterError as error:
            if error.status in (404, 409):
                return False
            raise
        return True

    def _record(self) -> None:
        """How long wakes took, and how long their pods lived."""
        for name in [name for name in self._woken_at if any(map(is_ready, self._pods.predictors.get(name, ())))]:
            self._write(traffic.record_wake, name, time.monotonic() - self._woken_at.pop(name))
        now, table = datetime.now(UTC), self._routing.current
        present = {
            each.uid: each
            for name, pods in self._pods.predictors.items()
            for each in lifetimes(pods, self._routing.current.config)
            if each.uid in self._billed or table.may_sleep(name or "")
        }
        for uid in present.keys() ^ self._billed.keys():
            pod = present.get(uid) or self._billed[uid]._replace(ended_at=self._billed[uid].ended_at or now)
            self._write(billing.record_pod, pod, now)
        self._billed = present

    def _write(self, record: Callable[..., None], *what: object) -> None:
        """In the background, and only once. A sweep records the pods that this misses."""
        self._writer.submit(record, self._ledger, *what)

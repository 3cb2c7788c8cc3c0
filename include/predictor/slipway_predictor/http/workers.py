"""What all of a pod's submissions share: the engine's threads, a fair queue for them, and their metrics."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

import prometheus_client as prometheus

from slipway.core.errors import RefusalError
from slipway_predictor.http.tallies import Tallies

_Result = TypeVar("_Result")
_SECONDS = (*prometheus.Histogram.DEFAULT_BUCKETS[:-1], 30, 60)


class Admission:
    """Each pass over a prompt takes a place, and so does a body while it is parsed. Only the event loop may use it."""

    def __init__(self, places: int) -> None:
        self._held, self._places = Counter[Hashable](), places

    @property
    def taken(self) -> int:
        return self._held.total()

    @contextmanager
    def taking(self, count: int, caller: Hashable) -> Iterator[None]:
        """A batch that is larger than the whole queue gets in when nothing else is open.

        When others have filled the queue, a caller still gets its share, for which the queue may double in size.
        """
        share = max(1, self._places // len(self._held.keys() | {caller}))
        within_shares = sum(min(held, self._places) for held in self._held.values()) + count <= 2 * self._places
        is_owed = self._held[caller] + count <= share and within_shares
        if self.taken and self.taken + count > self._places and not is_owed:
            remedy = "Try again shortly." if count == 1 else "Try again shortly, or send fewer instances."
            raise RefusalError(429, f"The queue is full. {remedy}", openai_code="rate_limit_exceeded")
        self._held[caller] += count
        try:
            yield
        finally:
            self._held -= Counter({caller: count})


class Turns:
    """Runs jobs on some threads. Callers take turns, so that one's backlog does not delay the others."""

    def __init__(self, threads: int) -> None:
        self._threads, self._lock = ThreadPoolExecutor(threads, "predict"), threading.Lock()
        self._waiting: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}

    def submit(self, caller: Hashable, job: Callable[[], _Result]) -> Future[_Result]:
        with self._lock:
            self._waiting.setdefault(caller, deque()).append((future := Future[_Result](), job))
        self._threads.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        with self._lock:
            future, job = (jobs := self._waiting.pop(caller := next(iter(self._waiting)))).popleft()
            if jobs:
                self._waiting[caller] = jobs  # Now last.
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.requests = prometheus.Counter(
            "slipway_requests", "Requests to the model, by status.", ["status"], registry=registry
        )
        for status in (200, 429, 500):  # A rate over a series that appears with its first error would miss that error.
            self.requests.labels(status)
        self.open = prometheus.Gauge("slipway_requests_open", "Instances, running or queued.", registry=registry)
        self.queued = prometheus.Gauge("slipway_requests_queued", "Instances that wait.", registry=registry)
        self.input_tokens = prometheus.Counter("slipway_input_tokens", "Tokens of prompts.", registry=registry)
        self.output_tokens = prometheus.Counter(
            "slipway_output_tokens", "Tokens of replies that were chosen.", registry=registry
        )
        self.seconds = prometheus.Histogram(
            "slipway_request_seconds", "Time to a whole answer, queue included.", registry=registry, buckets=_SECONDS
        )
        self.first_token_seconds = prometheus.Histogram(
            "slipway_time_to_first_token_seconds",
            "Time to the first token, queue included.",
            registry=registry,
            buckets=_SECONDS,
        )


class Workers:
    def __init__(self, at_once: int, queue: int) -> None:
        self.metrics, self.tallies, self.parser = Metrics(), Tallies(), ThreadPoolExecutor(1, "parse")
        self._at_once, self._queue, self._turns = at_once, queue, Turns(at_once)
        self._admissions, self._worked_s = WeakSet[Admission](), defaultdict[str, float](float)
        self.metrics.open.set_function(self._open)
        self.metrics.queued.set_function(lambda: max(0, self._open() - at_once))

    def new_queue(self) -> Admission:
        """Each submission has its own, so that no neighbour can fill it."""
        self._admissions.add(admission := Admission(self._at_once + self._queue))
        return admission

    def submit(self, submission: str, caller: Hashable, job: Callable[[], _Result]) -> Future[_Result]:
        def timed() -> _Result:
            started = time.monotonic()
            try:
                return job()
            finally:
                self._worked_s[submission] += (time.monotonic() - started) / self._at_once

        return self._turns.submit((submission, caller), timed)

    def worked_for_others_s(self, submission: str) -> float:
        return sum(seconds for name, seconds in list(self._worked_s.items()) if name != submission)

    def _open(self) -> int:
        return sum(admission.taken for admission in self._admissions.copy())

"""Bounds the work that is open at once, and shares it out among callers."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from slipway_predictor.http.bodies import RefusalError

_Result = TypeVar("_Result")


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
            raise RefusalError(429, f"The queue is full. {remedy}", code="rate_limit_exceeded")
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

"""Keeps slow routes from holding up Airflow's: threads of Slipway's own, and a bound on what may wait.

FastAPI runs every plain `def` route and dependency, Airflow's and ours, on one pool of 40 threads. Forty of ours that
wait there, on the ledger or on Airflow itself, would stop all of Airflow's API.
"""

import functools
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import anyio

from slipway.core.errors import RefusalError

P = ParamSpec("P")
T = TypeVar("T")
# Few, since they share one interpreter with Airflow's, and each may call Airflow's API. Other callers queue for free.
_THREADS = anyio.CapacityLimiter(4)
_CLUSTER_THREADS = ThreadPoolExecutor(2, "slipway-cluster")
_REMEDY = "Try again shortly."


def in_own_thread(function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Makes a blocking function awaitable. It keeps its signature, which FastAPI reads."""

    @functools.wraps(function)
    async def awaitable(*args: P.args, **kwargs: P.kwargs) -> T:
        return await anyio.to_thread.run_sync(functools.partial(function, *args, **kwargs), limiter=_THREADS)

    return awaitable


def within(seconds: float, function: Callable[[], T]) -> T:
    """For calls to the cluster, which may hang for far longer than a page can wait. Raises `TimeoutError`."""
    future = _CLUSTER_THREADS.submit(function)
    try:
        return future.result(seconds)
    finally:
        future.cancel()


class Slots:
    """For the event loop only, so it needs no lock."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._open: Counter[str] = Counter()

    @contextmanager
    def take(self, key: str, most: int) -> Iterator[None]:
        """One key may take half of the slots, so that one that hangs does not block the others."""
        if 2 * self._open[key] >= most:
            raise RefusalError(429, f"{self._open[key]} {self._what} are already waiting for {key}.", _REMEDY)
        if self._open.total() >= most:
            raise RefusalError(429, f"{most} {self._what} are already waiting.", _REMEDY)
        self._open[key] += 1
        try:
            yield
        finally:
            self._open[key] -= 1
            if not self._open[key]:
                del self._open[key]

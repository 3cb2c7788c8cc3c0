"""Threads of Slipway's own, for routes that block.

FastAPI runs every plain `def` route and dependency, Airflow's and ours, on one pool of 40 threads. Forty of ours that
wait there, on the ledger or on Airflow itself, would stop all of Airflow's API.
"""

import functools
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import anyio

P = ParamSpec("P")
T = TypeVar("T")

# Few, since they share one interpreter with Airflow's, and each may call Airflow's API. Other callers queue for free.
_THREADS = anyio.CapacityLimiter(4)
_CLUSTER_THREADS = ThreadPoolExecutor(2, "slipway-cluster")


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

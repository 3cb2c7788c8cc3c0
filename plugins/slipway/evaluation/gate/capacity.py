"""Raises the load on a service that has passed the gate, to find how many requests one replica can serve."""

import logging
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from slipway.chat.protocol import Conversation
from slipway.evaluation.conversations import conversations
from slipway.evaluation.gate.load import Headers, percentile, request_body
from slipway.evaluation.stress import Stress
from slipway.planning.workload import Workload
from slipway.settings import GateSettings

log = logging.getLogger(__name__)

_REQUESTS_PER_CALLER = 3
_MAX_CALLERS = 256
_MIN_GAIN = 1.05


def measure_capacity(
    url: str, workload: Workload, stress: Stress, settings: GateSettings, headers: Headers = None
) -> Stress:
    """Doubles the callers until it is too slow, refuses one, gains nothing more, or the budget is spent."""
    deadline = time.monotonic() + settings.capacity_budget_s
    callers = settings.concurrency
    # Each caller always has one request open, so the rate is callers over mean latency (Little's law).
    best = callers / max(statistics.fmean(stress.latencies_s), 0.001)
    while 2 * callers <= _MAX_CALLERS and time.monotonic() < deadline:
        latencies = _load(url, workload, 2 * callers, deadline, headers)
        if latencies is None or percentile(latencies, stress.percentile) > stress.limit_s:
            break
        if (rate := 2 * callers / statistics.fmean(latencies)) < _MIN_GAIN * best:
            break
        callers, best = 2 * callers, rate
    log.info("One replica serves %.3g requests a second, with %d open at once", best, callers)
    return stress.model_copy(update={"requests_per_s": round(best, 3), "concurrency": callers})


def _load(url: str, workload: Workload, callers: int, deadline: float, headers: Headers) -> list[float] | None:
    """The latencies. None if a request failed, or the budget ran out."""
    pending = conversations(workload.input_tokens, seed=random.getrandbits(32))
    scripts = [[next(pending) for _ in range(_REQUESTS_PER_CALLER)] for _ in range(callers)]
    with (
        httpx.Client(headers=headers, limits=httpx.Limits(max_connections=None)) as http,
        ThreadPoolExecutor(callers) as pool,
    ):

        def send(conversation: Conversation) -> float:
            started, body = time.monotonic(), request_body(conversation, workload.parameters)
            http.post(url, json=body, timeout=max(deadline - started, 0.001)).raise_for_status()
            return time.monotonic() - started

        try:
            timed = list(pool.map(lambda script: list(map(send, script)), scripts))
        except httpx.HTTPError:
            return None
    # The first requests all start at once, so some of them find an empty queue.
    return [seconds for latencies in timed for seconds in latencies[1:]]

"""Raises the load on a service that has passed the gate, to find how many requests one replica can serve."""

import logging
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx

from slipway.evaluation.conversations import conversations
from slipway.evaluation.gate.load import Answer, Headers, percentile, read_answer, request_body
from slipway.evaluation.stress import Stress
from slipway.planning.plan import LARGE_BATCH
from slipway.planning.workload import Workload
from slipway.pod_main import raise_file_limit
from slipway.settings import GateSettings

log = logging.getLogger(__name__)

_REQUESTS_PER_CALLER = 3
_MAX_CALLERS = LARGE_BATCH.sequences
_PRECISION = 1.2
_NEARLY_AS_GOOD = 0.95


class _Level(NamedTuple):
    callers: int
    requests_per_s: float
    tokens_per_s: float | None


def measure_capacity(
    url: str, workload: Workload, stress: Stress, settings: GateSettings, headers: Headers = None
) -> Stress:
    """Doubles the callers until it is too slow or refuses one, and then closes in on that point, within the budget."""
    deadline = time.monotonic() + settings.capacity_budget_s
    # Each caller always has one request open, so the rate is callers over mean latency (Little's law).
    rate = settings.concurrency / max(statistics.fmean(stress.latencies_s), 0.001)
    levels, too_many = [_Level(settings.concurrency, rate, stress.tokens_per_s)], None
    while time.monotonic() < deadline and (callers := _next_to_try(levels[-1].callers, too_many)):
        answers = _load(url, workload, callers, deadline, headers)
        if not answers or percentile([each.seconds for each in answers], stress.percentile) > stress.limit_s:
            too_many = callers
            continue
        share = callers / sum(each.seconds for each in answers)
        levels.append(_Level(callers, share * len(answers), share * sum(each.tokens for each in answers) or None))
    # Callers beyond these would only wait.
    most = max(level.requests_per_s for level in levels)
    best = next(level for level in levels if level.requests_per_s >= _NEARLY_AS_GOOD * most)
    log.info("One replica serves %.3g requests a second, with %d open at once", best.requests_per_s, best.callers)
    rates = {
        "requests_per_s": round(best.requests_per_s, 3),
        "tokens_per_s": best.tokens_per_s and round(best.tokens_per_s, 1),
    }
    return stress.model_copy(update=rates | {"concurrency": best.callers})


def _next_to_try(carried: int, too_many: int | None) -> int | None:
    if too_many is None:
        return min(2 * carried, _MAX_CALLERS) if carried < _MAX_CALLERS else None
    return (carried + too_many) // 2 if too_many > max(carried + 1, _PRECISION * carried) else None


def _load(url: str, workload: Workload, callers: int, deadline: float, headers: Headers) -> list[Answer] | None:
    """None if a request failed, or the budget ran out."""
    pending = conversations(workload.input_tokens, seed=random.getrandbits(32))
    scripts = [
        [request_body(next(pending), workload.parameters) for _ in range(_REQUESTS_PER_CALLER)] for _ in range(callers)
    ]
    trust = httpx.create_ssl_context()
    raise_file_limit()

    def call(script: list[dict[str, object]]) -> list[Answer]:
        # A client for each, since one that holds hundreds of connections would be slower than the service.
        with httpx.Client(headers=headers, verify=trust) as http:
            return [send(http, body) for body in script]

    def send(http: httpx.Client, body: object) -> Answer:
        started = time.monotonic()
        answer = http.post(url, json=body, timeout=max(deadline - started, 0.001)).raise_for_status()
        return read_answer(answer, time.monotonic() - started)

    with ThreadPoolExecutor(callers) as pool:
        try:
            # The first requests all start at once, so some of them find an empty queue.
            return [answer for answers in pool.map(call, scripts) for answer in answers[1:]]
        except httpx.HTTPError:
            return None

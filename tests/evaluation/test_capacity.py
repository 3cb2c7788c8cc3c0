"""The ramp, against services whose capacity is known by construction."""

import threading

import pytest

from slipway.evaluation.gate import capacity
from slipway.planning.workload import Workload
from slipway.settings import GateSettings
from tests.support.ledger import judged
from tests.support.serving import serving

SETTINGS = GateSettings(concurrency=2)


def passed(seconds, limit_s):
    return judged([seconds] * 10, limit_s).stress


@pytest.mark.parametrize(
    ("latency", "expected"),
    [
        (lambda callers: max(1, callers / 16), (16, 16)),  # It runs 16 at once, and then only queues.
        (lambda callers: callers**0.75 / 2**0.75, (2.828, 8)),  # It always gains, until it passes the limit.
        (lambda callers: 1 if callers <= 4 else None, (4, 4)),  # Its queue is full.
        (lambda callers: callers / 2, (2, 2)),
    ],
)
def test_capacity_is_the_best_rate_within_the_limit(monkeypatch, latency, expected):
    monkeypatch.setattr(capacity, "_load", lambda _, __, callers, *___: latency(callers) and [latency(callers)] * 8)
    found = capacity.measure_capacity("", Workload(input_tokens=8), passed(1, limit_s=4), SETTINGS)
    assert (found.requests_per_s, found.concurrency) == expected


def test_the_load_rises_over_http_until_the_service_refuses():
    seen, all_eight = [], threading.Barrier(8)

    def answer(exchange):
        seen.append(exchange)
        if len(seen) <= 12:
            exchange.reply(200)
        else:
            all_eight.wait(60)  # The first refusal cancels the callers that have not started.
            exchange.reply(429)

    with serving(answer) as url:
        found = capacity.measure_capacity(url, Workload(input_tokens=8), passed(100, limit_s=200), SETTINGS)
    assert (found.concurrency, found.passed, len(seen)) == (4, True, 12 + 8)


@pytest.mark.parametrize("budget_s", [0, 0.3])
def test_a_service_that_hangs_costs_only_the_budget_and_keeps_the_gates_own_rate(budget_s):
    with serving(lambda exchange: exchange.rfile.read(1)) as url:
        found = capacity.measure_capacity(
            url, Workload(input_tokens=8), passed(0.5, 4), GateSettings(capacity_budget_s=budget_s)
        )
    assert (found.requests_per_s, found.concurrency) == (4, 2)

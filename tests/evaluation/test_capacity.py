"""The ramp, against services whose capacity is known by construction."""

import pytest

from slipway.evaluation.gate import capacity
from slipway.evaluation.gate.load import Answer
from slipway.planning.workload import Workload
from slipway.settings import GateSettings
from tests.support.ledger import judged
from tests.support.serving import predictions, serving

SETTINGS = GateSettings(concurrency=2)


def passed(seconds, limit_s):
    return judged([seconds] * 10, limit_s).stress


@pytest.mark.parametrize(
    ("latency", "expected"),
    [
        (lambda callers: max(1, callers / 16), (16, 16)),  # It runs 16 at once, and then only queues.
        (lambda callers: callers**0.75 / 2**0.75, (3.13, 12)),  # It always gains, until it passes the limit.
        (lambda callers: 1 if callers <= 5 else None, (5, 5)),  # Its queue is full.
        (lambda callers: callers / 2, (2, 2)),
        (lambda callers: min(callers / 2, 2) if callers <= 64 else callers / 32, (32, 64)),  # It gains after a plateau.
        (lambda callers: 1 + callers / 200, (143.82, 512)),  # As a GPU does.
        (lambda callers: 1, (1024, 1024)),
    ],
)
def test_capacity_is_the_best_rate_within_the_limit(monkeypatch, latency, expected):
    def load(_, __, callers, *___):
        return latency(callers) and [Answer(latency(callers), tokens=50)] * 8

    monkeypatch.setattr(capacity, "_load", load)
    stress = passed(1, limit_s=4).model_copy(update={"tokens_per_s": 100})
    found = capacity.measure_capacity("", Workload(input_tokens=8), stress, SETTINGS)
    assert (found.requests_per_s, found.concurrency) == expected
    assert found.tokens_per_s == pytest.approx(50 * found.requests_per_s, abs=0.1)


def test_the_load_rises_over_http_until_the_service_refuses():
    seen = []

    def answer(exchange):
        seen.append(exchange)
        exchange.reply(*((200, predictions("Hi.")) if len(seen) <= 4 * 3 else (429,)))

    with serving(answer) as url:
        found = capacity.measure_capacity(url, Workload(input_tokens=8), passed(100, limit_s=200), SETTINGS)
    assert (found.concurrency, found.passed) == (4, True)
    assert found.tokens_per_s == pytest.approx(found.requests_per_s, abs=0.1)


@pytest.mark.parametrize("budget_s", [0, 0.3])
def test_a_service_that_hangs_costs_only_the_budget_and_keeps_the_gates_own_rate(budget_s):
    with serving(lambda exchange: exchange.rfile.read(1)) as url:
        found = capacity.measure_capacity(
            url, Workload(input_tokens=8), passed(0.5, 4), GateSettings(capacity_budget_s=budget_s)
        )
    assert (found.requests_per_s, found.concurrency) == (4, 2)

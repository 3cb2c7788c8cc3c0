"""Loads a service until the verdict is known."""

import logging
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import httpx

from slipway.core.errors import REPRODUCE_REMEDY, Code, SlipwayError
from slipway.core.protocol import predict_url
from slipway.core.report import Stress
from slipway.core.stored import Manifest
from slipway.core.submission import Submission
from slipway.core.text import printable, shorten
from slipway.settings import GateSettings, Settings
from slipway.stress.capacity import measure_capacity
from slipway.stress.conversations import conversations
from slipway.stress.fidelity import Fidelity, check_fidelity
from slipway.stress.load import Outcome, send
from slipway.stress.replies import find_fault
from slipway.stress.statistics import PERCENTILES, is_decided, percentile

log = logging.getLogger(__name__)

_SAMPLE_REPLIES = 5
_MIN_TIMEOUT_S = 20


class Verdict(NamedTuple):
    stress: Stress
    fault: SlipwayError | None


def check_service(
    base_url: str, service: str, submission: Submission, settings: Settings, build: Manifest | None = None
) -> Verdict:
    """The stress check of a run, and of `slipway try`."""
    limit_s, input_tokens = (
        submission.max_latency_s or settings.max_latency_s,
        submission.generation_params.max_input_tokens,
    )
    stress, fault = run_gate(url := predict_url(base_url, service), input_tokens, limit_s, settings, build)
    return Verdict(stress if fault else measure_capacity(url, input_tokens, stress, settings), fault)


def run_gate(
    url: str, input_tokens: int, limit_s: float, settings: GateSettings, build: Manifest | None = None
) -> Verdict:
    """Raises if the service cannot be reached, which says nothing about the model.

    Without the `build` that it serves, it may be any V1 predictor, and is not asked for log-probabilities.
    """
    pending = conversations(input_tokens, seed=random.getrandbits(32))
    timeout_s = max(min(max(3 * limit_s, _MIN_TIMEOUT_S), settings.stress_max_s), 1.1 * limit_s)
    with httpx.Client() as http, ThreadPoolExecutor(settings.concurrency) as pool:

        def start() -> Future[Outcome]:
            return pool.submit(send, http, url, next(pending), timeout_s)

        warm_up = [future.result() for future in [start() for _ in range(settings.concurrency)]]
        failed = [outcome for outcome in warm_up if outcome.error]
        fidelity = check_fidelity(http, url, build, settings) if build and not failed else None
        outcomes = failed or (warm_up if fidelity and fidelity.fault else _measure(start, limit_s, settings))
    verdict = judge(outcomes, limit_s, settings, fidelity)
    _log(verdict.stress)
    return verdict


def _measure(start: Callable[[], Future[Outcome]], limit_s: float, settings: GateSettings) -> list[Outcome]:
    outcomes: list[Outcome] = []
    running: set[Future[Outcome]] = set()
    deadline = time.monotonic() + settings.stress_max_s
    while True:
        # Wait for requests in flight before deciding, since they tend to be the slow ones.
        decided = is_decided([outcome.seconds for outcome in outcomes], limit_s, settings)
        if not (decided or any(outcome.error for outcome in outcomes) or time.monotonic() > deadline):
            wanted = min(settings.concurrency, settings.stress_max_requests - len(outcomes))
            running |= {start() for _ in range(wanted - len(running))}
        if not running:
            return outcomes
        done, running = wait(running, return_when=FIRST_COMPLETED)
        outcomes += [future.result() for future in done]


def judge(outcomes: list[Outcome], limit_s: float, settings: GateSettings, fidelity: Fidelity | None = None) -> Verdict:
    fidelity = fidelity or Fidelity()
    latencies = [outcome.seconds for outcome in outcomes]
    replies = [outcome.reply for outcome in outcomes if outcome.reply is not None]
    rank = settings.stress_percentile
    fault: SlipwayError | None
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        message = f"{len(errors)} of {len(outcomes)} requests failed: {errors[0]}."
        fault = SlipwayError(Code.BAD_REPLIES, message, REPRODUCE_REMEDY)
    elif fidelity.fault:
        fault = fidelity.fault
    elif (measured := percentile(latencies, rank)) > limit_s:
        fault = SlipwayError(
            Code.TOO_SLOW,
            f"The {rank}th percentile of {len(latencies)} latencies is {measured:.3f} s; the limit is {limit_s:g} s.",
            "Lower best_of, max_output_tokens or max_input_tokens, or choose a smaller model.",
            field="generation_params.best_of",
        )
    elif found := find_fault(replies):
        fault = SlipwayError(Code.BAD_REPLIES, *found)
    else:
        fault = fidelity.unanswered
    stress = Stress(
        requests=len(outcomes),
        failed=len(outcomes) - len(replies),
        percentiles={str(each): round(percentile(latencies, each), 3) for each in sorted({*PERCENTILES, rank})},
        mean_s=round(statistics.fmean(latencies), 3),
        limit_s=limit_s,
        percentile=rank,
        passed=fault is None,
        latencies_s=tuple(round(latency, 3) for latency in latencies),
        sample_replies=tuple(printable(shorten(reply, 500)) for reply in replies[:_SAMPLE_REPLIES]),
        bits_per_byte=fidelity.bits_per_byte,
        drift=fidelity.drift,
    )
    return Verdict(stress, fault)


def _log(stress: Stress) -> None:
    log.info("%d requests, %d failed", stress.requests, stress.failed)
    for rank, seconds in stress.percentiles.items():
        log.info("%sth percentile: %.3f s", rank, seconds)
    log.info("mean: %.3f s; the limit on the %dth percentile is %g s", stress.mean_s, stress.percentile, stress.limit_s)
    if stress.bits_per_byte is not None:
        log.info("bits per byte: %.3f; drift from the build's own figures: %s", stress.bits_per_byte, stress.drift)

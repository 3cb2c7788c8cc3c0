"""Loads a service until the verdict is known."""

import logging
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import NamedTuple

import httpx

from slipway.chat.protocol import predict_url
from slipway.chat.reasoning import is_only_reasoning
from slipway.core.errors import REPRODUCE_REMEDY, Code, SlipwayError
from slipway.core.text import printable, shorten
from slipway.evaluation.conversations import conversations
from slipway.evaluation.gate.capacity import measure_capacity
from slipway.evaluation.gate.claims import prove_abilities, prove_full_window
from slipway.evaluation.gate.load import PERCENTILES, Answer, Headers, is_decided, percentile, send
from slipway.evaluation.gate.quality import Fidelity, check_fidelity, find_fault, gibberish_fault, reply_loss
from slipway.evaluation.stress import Stress
from slipway.planning.workload import Workload
from slipway.settings import GateSettings, Settings
from slipway.storage.formats import Manifest
from slipway.submission.model import Submission

log = logging.getLogger(__name__)

_SAMPLE_REPLIES = 5
_WHOLE_REPLIES, _SHORT_TOKENS = 3, 16
_MIN_TIMEOUT_S = 20


class Verdict(NamedTuple):
    stress: Stress
    fault: SlipwayError | None


def check_service(
    base_url: str,
    service: str,
    asked: Submission,
    served: Submission,
    settings: Settings,
    build: Manifest | None,
    headers: Headers = None,
    *,
    is_in_use: bool = False,
) -> Verdict:
    """The stress check of a run, and of `slipway try`.

    A service that others already use needs no warm-up, and they are spared the search for its capacity.
    """
    url, params = predict_url(base_url, service), served.generation_params
    workload = Workload.of(asked.generation_params, params)
    limit_s = served.max_latency_s or settings.max_latency_s
    stress, fault = run_gate(url, workload, limit_s, settings, build, headers, is_warm=is_in_use)
    if fault:
        return Verdict(stress, fault)
    stress = stress.model_copy(update={"abilities": prove_abilities(base_url, service, settings.stress_max_s, headers)})
    # vLLM reserves the memory for its whole window when it starts.
    if settings.predictor_engine == "torch" and params.max_input_tokens > workload.input_tokens:
        stress = prove_full_window(url, params.max_input_tokens, workload, stress, settings, headers)
    budget = settings.model_copy(update={"capacity_budget_s": 0}) if is_in_use else settings
    return Verdict(measure_capacity(url, workload, stress, budget, headers), None)


def run_gate(
    url: str,
    workload: Workload,
    limit_s: float,
    settings: GateSettings,
    build: Manifest | None,
    headers: Headers = None,
    *,
    is_warm: bool = False,
) -> Verdict:
    """Raises if the service cannot be reached, which says nothing about the model.

    Without the `build` that it serves, it may be any V1 predictor, and is not asked for log-probabilities.
    """
    pending = conversations(workload.input_tokens, seed=random.getrandbits(32))
    timeout_s = max(min(max(3 * limit_s, _MIN_TIMEOUT_S), settings.stress_max_s), 1.1 * limit_s)
    with httpx.Client(headers=headers) as http, ThreadPoolExecutor(settings.concurrency) as pool:

        def start() -> Future[Answer]:
            return pool.submit(send, http, url, next(pending), workload.parameters, timeout_s)

        warm_up = [] if is_warm else [future.result() for future in [start() for _ in range(settings.concurrency)]]
        failed = [outcome for outcome in warm_up if outcome.error]
        fidelity = check_fidelity(http, url, build, settings) if build and not failed else None
        outcomes = failed or (warm_up if fidelity and fidelity.fault else []) or _measure(start, limit_s, settings)
        replies = [outcome.reply for outcome in outcomes if outcome.reply is not None]
        if "max_output_tokens" not in workload.from_submission and 2 * sum(map(is_only_reasoning, replies)) > len(
            replies
        ):
            replies = _whole_replies(http, url, settings) or replies
    stress, fault = judge(outcomes, replies, limit_s, settings, fidelity or Fidelity())
    _log(stress := stress.model_copy(update={"workload": workload}))
    return Verdict(stress, fault)


def _whole_replies(http: httpx.Client, url: str, settings: GateSettings) -> list[str]:
    """For a model that thinks for longer than the workload lets it. These may run to the service's own limit."""
    short = islice(conversations(_SHORT_TOKENS, seed=random.getrandbits(32)), _WHOLE_REPLIES)
    outcomes = (send(http, url, each, {}, settings.stress_max_s / _WHOLE_REPLIES) for each in short)
    return [outcome.reply for outcome in outcomes if outcome.reply is not None]


def _measure(start: Callable[[], Future[Answer]], limit_s: float, settings: GateSettings) -> list[Answer]:
    outcomes: list[Answer] = []
    running: set[Future[Answer]] = set()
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


def judge(
    outcomes: list[Answer], replies: list[str], limit_s: float, settings: GateSettings, fidelity: Fidelity
) -> Verdict:
    latencies = [outcome.seconds for outcome in outcomes]
    rank, loss = settings.stress_percentile, reply_loss(outcomes)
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
        fault = gibberish_fault(loss, settings) or fidelity.unanswered
    tokens = sum(outcome.tokens for outcome in outcomes)
    stress = Stress(
        requests=len(outcomes),
        failed=sum(outcome.reply is None for outcome in outcomes),
        percentiles={str(each): round(percentile(latencies, each), 3) for each in sorted({*PERCENTILES, rank})},
        mean_s=round(statistics.fmean(latencies), 3),
        limit_s=limit_s,
        percentile=rank,
        passed=fault is None,
        latencies_s=tuple(round(latency, 3) for latency in latencies),
        sample_replies=tuple(printable(shorten(reply, 500)) for reply in replies[:_SAMPLE_REPLIES]),
        bits_per_byte=fidelity.bits_per_byte,
        drift=fidelity.drift,
        reply_loss=loss,
        tokens_per_s=round(settings.concurrency * tokens / max(sum(latencies), 0.001), 1) or None,
    )
    return Verdict(stress, fault)


def _log(stress: Stress) -> None:
    log.info("%d requests of %s; %d failed", stress.requests, stress.workload, stress.failed)
    for rank, seconds in stress.percentiles.items():
        log.info("%sth percentile: %.3f s", rank, seconds)
    log.info("mean: %.3f s; the limit on the %dth percentile is %g s", stress.mean_s, stress.percentile, stress.limit_s)
    if stress.bits_per_byte is not None:
        log.info("bits per byte: %.3f; drift from the build's own figures: %s", stress.bits_per_byte, stress.drift)

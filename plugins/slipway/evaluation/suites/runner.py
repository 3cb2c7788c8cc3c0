"""Has a candidate and an incumbent answer a suite. It asks only what is not stored yet, so it can stop and resume."""

import json
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from itertools import islice
from typing import Any, NamedTuple, Protocol

import httpx
import tenacity

from slipway.chat.protocol import DEFAULT_MODEL
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import printable, shorten
from slipway.evaluation.suites.cases import Case, bad_suite
from slipway.evaluation.suites.graders import Grader, Output
from slipway.evaluation.suites.results import Evaluation
from slipway.evaluation.suites.verdict import FAILED, MAX_ROUNDS, PASSED, REFUSED, Marks, is_in_doubt, judge_marks
from slipway.hub.hub_repo import tls_context
from slipway.submission.model import EvalRule

_TIMEOUT = httpx.Timeout(600, connect=5)  # It may have to wake first.
_TRIES, _BUSY_PATIENCE_S = 6, 300
_SAVE_EVERY_S = 1
_KEPT_CHARS = 2000
_SEEDS_APART = 1000  # Each of a request's candidates takes the next seed.


class Service(NamedTuple):
    """How to ask one submission."""

    submission_id: str
    url: str
    headers: Callable[[], dict[str, str]]
    """Called for each request. It raises if the submission should no longer be asked."""
    at_once: int
    is_sampled: bool


class GradedReply(NamedTuple):
    case: int
    round: int
    mark: str
    question: str
    expected: str
    reply: str


class Replies(Protocol):
    """What is stored for one version of a suite."""

    def marks(self, submission_id: str) -> dict[int, str]:
        """By case, a character for each round."""

    def save(self, submission_id: str, replies: Sequence[GradedReply]) -> None: ...


class SuiteRun(NamedTuple):
    rule: EvalRule
    digest: str
    size: int
    cases: Callable[[], Iterable[Case]]
    replies: Replies
    candidate: Service
    incumbent: Service | None = None
    judge: Service | None = None


def run_suite(run: SuiteRun, should_stop: Callable[[], bool] = lambda: False) -> Evaluation | None:
    """None if it was stopped first. While sampling noise could decide the verdict, it asks again."""
    services = {each.submission_id: each for each in (run.incumbent, run.candidate) if each}.values()
    has_failed, rounds = threading.Event(), 0

    def answer(service: Service) -> Marks | None:
        try:
            last = rounds if service.is_sampled else 1
            return _answer_round(run, service, last, grader, lambda: has_failed.is_set() or should_stop())
        except BaseException:
            has_failed.set()
            raise

    with ExitStack() as stack:
        grader = Grader(stack.enter_context(_Caller(run.judge)).ask if run.judge else None)
        side_by_side = stack.enter_context(ThreadPoolExecutor(len(services)))
        stack.callback(has_failed.set)  # Also when this thread is interrupted.
        while True:
            rounds += 1
            marks = {each.submission_id: each for each in side_by_side.map(answer, services) if each}
            if len(marks) < len(services):
                return None
            sides = marks[run.candidate.submission_id], marks[run.incumbent.submission_id] if run.incumbent else None
            may_ask_again = rounds < MAX_ROUNDS and any(each.is_sampled for each in services)
            if not (may_ask_again and is_in_doubt(run.rule, *sides)):
                return judge_marks(run.rule, run.digest, *sides)


def _answer_round(
    run: SuiteRun, service: Service, round_: int, grader: Grader, should_stop: Callable[[], bool]
) -> Marks | None:
    """The rounds before it are complete."""
    stored = run.replies.marks(service.submission_id)
    if missing := {number for number in range(1, run.size + 1) if len(stored.get(number, "")) < round_}:
        cases = ((number, case) for number, case in enumerate(run.cases(), 1) if number in missing)
        if _ask_all(run.replies, service, cases, round_, grader, should_stop) < len(missing):
            return None
        stored = run.replies.marks(service.submission_id)
    return Marks(service.submission_id, [stored[number][:round_] for number in range(1, run.size + 1)])


def _ask_all(
    replies: Replies,
    service: Service,
    cases: Iterable[tuple[int, Case]],
    round_: int,
    grader: Grader,
    should_stop: Callable[[], bool],
) -> int:
    """Returns how many were answered. What was answered before an error is stored too."""

    def grade(number: int, case: Case) -> GradedReply:
        # Both sides get the same seed, so that chance decides less.
        output = caller.ask(case.request | {"seed": (number * MAX_ROUNDS + round_) * _SEEDS_APART})
        try:
            mark = REFUSED if output.is_refusal else PASSED if grader.passes(case, output) else FAILED
        except SlipwayError as error:
            raise (
                bad_suite(f"Case {number}: {error.message}", error.remedy) if error.field == "evals" else error
            ) from None
        texts = case.question, "\n".join(map(str, case.assertions)), output.text
        return GradedReply(number, round_, mark, *(printable(shorten(text, _KEPT_CHARS)) for text in texts))

    pending, count, saved_at, error = iter(cases), 0, time.monotonic(), None
    unsaved: list[GradedReply] = []
    with _Caller(service) as caller, ThreadPoolExecutor(service.at_once) as pool:
        running: set[Future[GradedReply]] = {pool.submit(grade, *each) for each in islice(pending, service.at_once)}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            error = error or next(filter(None, (each.exception() for each in done)), None)
            unsaved += [each.result() for each in done if not each.exception()]
            if not (error or should_stop()):
                running |= {pool.submit(grade, *each) for each in islice(pending, len(done))}
            if unsaved and (not running or time.monotonic() > saved_at + _SAVE_EVERY_S):
                replies.save(service.submission_id, unsaved)
                count, unsaved, saved_at = count + len(unsaved), [], time.monotonic()
    if error:
        raise error
    return count


class _FailedError(Exception):
    def __init__(self, cause: str, *, is_busy: bool = False) -> None:
        super().__init__(cause)
        self.is_busy = is_busy


def _gives_up(state: tenacity.RetryCallState) -> bool:
    """A full queue means that live traffic needs the service, so that is waited out for longer."""
    is_busy = getattr(state.outcome and state.outcome.exception(), "is_busy", False)
    return (state.seconds_since_start or 0) > _BUSY_PATIENCE_S if is_busy else state.attempt_number >= _TRIES


class _Caller(httpx.Client):
    def __init__(self, service: Service) -> None:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=service.at_once, keepalive_expiry=2)
        super().__init__(timeout=_TIMEOUT, limits=limits, verify=tls_context())
        self._service, self._places = service, threading.Semaphore(service.at_once)

    def ask(self, request: dict[str, Any]) -> Output:
        try:
            with self._places:
                return self._post(request | {"model": DEFAULT_MODEL})
        except _FailedError as error:
            message = f"{self._service.submission_id} did not answer a case of the suite ({error})."
            remedy = "Retry. No answer is lost. To replace an incumbent that stays down, promote with `--skip-eval`."
            raise SlipwayError(Code.CLUSTER_NOT_READY, message, remedy) from None

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(_FailedError),
        stop=_gives_up,
        wait=tenacity.wait_exponential(0.25, max=5),
        reraise=True,
    )
    def _post(self, body: dict[str, Any]) -> Output:
        try:
            answer = self.post(
                f"{self._service.url}/openai/v1/chat/completions", json=body, headers=self._service.headers()
            )
            if answer.status_code in (400, 413):
                return Output(f"(refused: {answer.json()['error']['message']})", is_refusal=True)
            if not answer.is_success:  # Its text is left out, since that could quote the case.
                raise _FailedError(f"HTTP {answer.status_code}", is_busy=answer.status_code == 429)
            message = answer.json()["choices"][0]["message"]
            functions = [each["function"] for each in message.get("tool_calls") or ()]
        except (httpx.TransportError, ValueError, LookupError, TypeError) as error:
            raise _FailedError(type(error).__name__) from None
        return Output(message["content"] or "", tuple(map(_call, functions)))


def _call(function: dict[str, str]) -> dict[str, Any]:
    try:
        return {"name": function["name"], "arguments": json.loads(function["arguments"])}
    except (ValueError, RecursionError):  # It was cut off, and so is not the expected call.
        return dict(function)

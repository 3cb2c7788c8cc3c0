"""Chats with a model that `slipway try` serves, and runs a suite's file on it. Neither needs a platform."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import httpx
from httpx_sse import EventSource

from slipway.chat.protocol import DEFAULT_MODEL, Conversation, Prediction, PredictRequest, PredictResponse
from slipway.cli.conventions import read_file
from slipway.cli.display import err
from slipway.client.streams import read_reply
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import shorten
from slipway.evaluation.suites.cases import MAX_SUITE_BYTES, bad_suite, stored_cases
from slipway.evaluation.suites.reader import read_suite
from slipway.evaluation.suites.results import Evaluation
from slipway.evaluation.suites.runner import GradedReply, Service, SuiteRun, run_suite
from slipway.submission.model import EvalRule

_AT_ONCE = 2


class LocalModel:
    """It has the methods of `Client` that a chat needs, with an address in place of an id."""

    def chat(self, url: str, conversation: Conversation, *, temperature: float | None = None) -> Prediction:
        with _calling(url, "predict", conversation, {"temperature": temperature}) as answer:
            return PredictResponse.model_validate_json(answer.read()).predictions[0]

    def stream_chat(
        self, url: str, conversation: Conversation, on_text: Callable[[str], None], *, temperature: float | None = None
    ) -> Prediction:
        with _calling(url, "stream", conversation, {"temperature": temperature, "best_of": 1}) as answer:
            return read_reply((event.data for event in EventSource(answer).iter_sse()), on_text)


def service_at(url: str) -> Service:
    """Its replies are taken to be sampled, since its address does not say."""
    return Service(url, _root(url), dict, _AT_ONCE, is_sampled=True)


def _root(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


@contextmanager
def _calling(url: str, verb: str, conversation: Conversation, given: dict[str, object]) -> Iterator[httpx.Response]:
    parameters = {name: value for name, value in given.items() if value is not None}
    body = PredictRequest(instances=(conversation,), parameters=parameters).model_dump(mode="json")
    address, remedy = (
        f"{_root(url)}/v1/models/{DEFAULT_MODEL}:{verb}",
        "Give the address that `slipway try --serve` printed.",
    )
    try:
        with httpx.stream("POST", address, json=body, timeout=None, trust_env=False) as answer:
            if not answer.is_success:
                said = shorten(answer.read().decode(errors="replace"), 300)
                raise SlipwayError(Code.INVALID_SUBMISSION, f"{url} answered {answer.status_code}: {said}", "")
            yield answer
    except (httpx.TransportError, httpx.InvalidURL) as error:
        raise SlipwayError(Code.INVALID_SUBMISSION, f"Could not reach {url}: {error}.", remedy) from None


class TrialSuite:
    """A suite's file, with its marks in memory. It is read first, so that a bad one costs no build."""

    def __init__(self, path: Path, min_score: float | None) -> None:
        self._file = read_suite(read_file(path, MAX_SUITE_BYTES), path.name)
        if self._file.judge:
            raise bad_suite("`slipway try` has no judge for llm-rubric.", "Submit the model, and use `slipway eval`.")
        for warning in self._file.warnings:
            err.print(warning, style="yellow")
        self._rule, self._marks = EvalRule.model_construct(suite=path.name, min_score=min_score), dict[int, str]()

    def run(self, service: Service) -> Evaluation | None:
        file = self._file
        return run_suite(
            SuiteRun(self._rule, file.digest, file.cases, lambda: stored_cases(BytesIO(file.stored)), self, service)
        )

    def marks(self, submission_id: str) -> dict[int, str]:
        return self._marks

    def save(self, submission_id: str, replies: Sequence[GradedReply]) -> None:
        self._marks |= {each.case: self._marks.get(each.case, "") + each.mark for each in replies}

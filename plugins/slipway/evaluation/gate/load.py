"""Sends the gate's requests, decides whose fault a failure is, and says when enough latencies are known."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import httpx
import numpy as np
import tenacity

from slipway.chat.protocol import WAITED, Conversation, predict_url
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import quote, shorten
from slipway.settings import GateSettings

PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)
# Stopping early is wrong at most once in a hundred, which leaves the rest of a 5% error rate to the cap.
_ENOUGH = math.log(99)
# What proxies answer while an endpoint comes or goes, and what a full queue answers.
_TRANSIENT_STATUSES = (404, 429, 502, 503)
_GATEWAY_TIMEOUT = 504
Headers = dict[str, str] | None
"""What lets a request in: a service's token, or a key. A predictor that was started by hand needs neither."""


def percentile(latencies: Sequence[float], rank: int) -> float:
    return float(np.percentile(latencies, rank, method="linear"))


def is_decided(latencies: Sequence[float], limit_s: float, settings: GateSettings) -> bool:
    """Wald's sequential test, between a service that is clearly fast enough and one that is clearly not.

    The 70th percentile allows 30% of requests over the limit; the two services have 10% and 50%.
    """
    if len(latencies) < settings.stress_min_requests:
        return False
    allowed = 1 - settings.stress_percentile / 100
    good, bad = allowed / 3, allowed * 5 / 3
    slow = sum(latency > limit_s for latency in latencies)
    against = slow * math.log(bad / good) + (len(latencies) - slow) * math.log((1 - bad) / (1 - good))
    # The percentile in the report must never contradict the verdict.
    return against >= _ENOUGH if percentile(latencies, settings.stress_percentile) > limit_s else against <= -_ENOUGH


class _NotReachedError(Exception):
    """The request did not get to the model."""


class _TransientError(_NotReachedError):
    """Another try may get there."""


class Answer(NamedTuple):
    seconds: float
    reply: str | None = None
    """None after a timeout or an error."""
    error: str | None = None
    mean_logprob: float | None = None
    """None from a predictor that does not say."""
    tokens: int = 0
    """Of the reply. 0 from a predictor that does not say."""


def find_predict_url(url: str, headers: Headers = None) -> str:
    """From a predictor's address, or its model's."""
    base, _, model = url.rstrip("/").removesuffix(":predict").partition("/v1/models")
    try:
        return predict_url(
            base, model.strip("/") or httpx.get(f"{base}/v1/models", headers=headers, timeout=10).json()["models"][0]
        )
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        message = f"{base} lists no model at /v1/models ({type(error).__name__})."
        raise SlipwayError(
            Code.CLUSTER_NOT_READY,
            message,
            "Check the address, or give the whole :predict URL. For the gateway, set SLIPWAY_API_KEY.",
        ) from error


def request_body(conversation: Conversation, parameters: Mapping[str, int]) -> dict[str, object]:
    return {"instances": [conversation.model_dump()], "parameters": parameters}


def send(
    http: httpx.Client, url: str, conversation: Conversation, parameters: Mapping[str, int], timeout_s: float
) -> Answer:
    """Raises if the request never reaches the model, which is the platform's fault."""
    seconds, answer = post(http, url, request_body(conversation, parameters), timeout_s)
    if answer is None:
        return Answer(seconds)
    return read_answer(answer, seconds) if answer.is_success else Answer(seconds, error=describe(answer))


def describe(answer: httpx.Response) -> str:
    return f"HTTP {answer.status_code}: {shorten(answer.text, 300)}"


def post(http: httpx.Client, url: str, body: object, timeout_s: float) -> tuple[float, httpx.Response | None]:
    """The seconds that it took, and the answer unless it timed out. Raises as `send` does. No body makes it a GET."""
    try:
        return _post(http, url, body, timeout_s)
    except _NotReachedError as error:
        raise SlipwayError(
            Code.CLUSTER_NOT_READY,
            f"Could not reach the service at {url} ({error}).",
            "Check the address and the network path to it, then retry.",
        ) from error


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(_TransientError),
    stop=tenacity.stop_after_attempt(4),
    wait=tenacity.wait_exponential(0.4),
    reraise=True,
)
def _post(http: httpx.Client, url: str, body: object, timeout_s: float) -> tuple[float, httpx.Response | None]:
    started = time.perf_counter()
    try:
        answer = http.request(
            "GET" if body is None else "POST", url, json=body, timeout=httpx.Timeout(timeout_s, connect=5)
        )
    except httpx.ReadTimeout:
        return time.perf_counter() - started, None
    except httpx.TransportError as error:
        raise _TransientError(f"{type(error).__name__}: {error}") from error
    seconds = max(0, time.perf_counter() - started - float(answer.headers.get(WAITED, 0)))
    if answer.status_code == _GATEWAY_TIMEOUT:
        return max(seconds, timeout_s), None
    if answer.status_code in (401, 403) or answer.is_redirect:
        raise _NotReachedError(describe(answer))
    if answer.status_code in _TRANSIENT_STATUSES:
        raise _TransientError(describe(answer))
    return seconds, answer


def read_answer(answer: httpx.Response, seconds: float) -> Answer:
    try:
        reply = (prediction := answer.json()["predictions"][0])["model_output"]
    except (ValueError, LookupError, TypeError):
        return Answer(seconds, error=f"the answer was {quote(answer.text)}, not a prediction")
    if not isinstance(reply, str):
        return Answer(seconds, error=f"model_output was {quote(reply)}, not text")
    reasoning, logprob = prediction.get("reasoning"), prediction.get("mean_logprob")
    said = f"<think>{reasoning}" if reasoning is not None and not reply.strip() else reply
    tokens = count if isinstance(count := prediction.get("output_tokens"), int) else 0
    return Answer(seconds, said, mean_logprob=logprob if isinstance(logprob, float) else None, tokens=tokens)

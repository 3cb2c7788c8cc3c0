"""Sends one request, and sorts out whose fault a failure is."""

import time
from typing import NamedTuple

import httpx

from slipway.core.errors import Code, SlipwayError
from slipway.core.protocol import Conversation, predict_url
from slipway.core.text import quote, shorten

_TRIES = 4
# What proxies answer while an endpoint comes or goes, and what a full queue answers.
_PASSING = (404, 429, 502, 503)
_GATEWAY_TIMEOUT = 504


class Outcome(NamedTuple):
    seconds: float
    reply: str | None = None
    """None after a timeout or an error."""
    error: str | None = None


def find_predict_url(url: str) -> str:
    """From a predictor's address, or its model's."""
    base, _, model = url.rstrip("/").removesuffix(":predict").partition("/v1/models")
    try:
        return predict_url(base, model.strip("/") or httpx.get(f"{base}/v1/models", timeout=10).json()["models"][0])
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        message = f"{base} lists no model at /v1/models ({type(error).__name__})."
        raise SlipwayError(
            Code.CLUSTER_NOT_READY, message, "Check the address, or give the whole :predict URL."
        ) from error


def send(http: httpx.Client, url: str, conversation: Conversation, timeout_s: float) -> Outcome:
    body = {"instances": [conversation.model_dump()]}
    for attempt in range(_TRIES):
        time.sleep(0.25 * (2**attempt - 1))
        started = time.perf_counter()
        try:
            answer = http.post(url, json=body, timeout=httpx.Timeout(timeout_s, connect=5))
        except httpx.ReadTimeout:
            return Outcome(time.perf_counter() - started)
        except httpx.TransportError as error:
            problem = f"{type(error).__name__}: {error}"
            continue
        seconds = time.perf_counter() - started
        if answer.status_code == _GATEWAY_TIMEOUT:
            return Outcome(max(seconds, timeout_s))
        problem = f"HTTP {answer.status_code}: {shorten(answer.text, 300)}"
        if answer.status_code in (401, 403) or answer.is_redirect:
            break
        if answer.status_code not in _PASSING:
            return _read(answer, seconds) if answer.is_success else Outcome(seconds, error=problem)
    raise SlipwayError(
        Code.CLUSTER_NOT_READY,
        f"Could not reach the service at {url} ({problem}).",
        "Check the address and the network path to it, then retry.",
    )


def _read(answer: httpx.Response, seconds: float) -> Outcome:
    try:
        reply = answer.json()["predictions"][0]["model_output"]
    except (ValueError, LookupError, TypeError):
        return Outcome(seconds, error=f"the answer was {quote(answer.text)}, not a prediction")
    if not isinstance(reply, str):
        return Outcome(seconds, error=f"model_output was {quote(reply)}, not text")
    return Outcome(seconds, reply)

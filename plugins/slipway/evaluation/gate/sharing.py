"""The gate on a shared service, where neighbours must neither suffer from it nor decide it."""

from collections.abc import Callable

import httpx

from slipway.chat.protocol import ATTACH_PATH
from slipway.core.errors import Code, Failure, SlipwayError
from slipway.evaluation.gate.check import Verdict
from slipway.evaluation.gate.load import Headers, describe, post
from slipway.settings import Settings


def attach(url: str, headers: Headers, settings: Settings) -> float:
    """Has the predictor load the submission and try its templates. Returns how long it has worked for others."""
    with httpx.Client(headers=headers) as http:
        _, answer = post(http, url + ATTACH_PATH, {}, settings.stress_max_s)
    if answer is not None and answer.is_success:
        return float(answer.json()["worked_for_others_s"])
    if answer is not None and answer.status_code == httpx.codes.UNPROCESSABLE_ENTITY:
        raise SlipwayError.of(Failure.model_validate_json(answer.content))
    message = f"The shared service did not take it ({'timed out' if answer is None else describe(answer)})."
    raise SlipwayError(Code.CLUSTER_NOT_READY, message, "Read its pod's log, then retry.")


def check_amid_neighbours(check: Callable[[], Verdict], url: str, headers: Headers, settings: Settings) -> Verdict:
    """Latencies leave out the wait behind others. vLLM also runs them side by side, which cannot be taken out."""
    before = attach(url, headers, settings)
    stress, fault = check()
    if fault and fault.code is Code.TOO_SLOW and attach(url, headers, settings) != before:
        message = f"{fault.message} Others were using the shared service meanwhile."
        remedy = "Retry when it is quieter, or resubmit with the placement dedicated."
        fault = SlipwayError(Code.NO_CAPACITY, message, remedy)
    return Verdict(stress, fault)

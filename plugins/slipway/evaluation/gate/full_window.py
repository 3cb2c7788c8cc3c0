"""Sends one prompt of the greatest length that a service accepts, to prove that its memory holds it."""

import random

import httpx

from slipway.core.errors import Code, SlipwayError
from slipway.evaluation.conversations import conversations
from slipway.evaluation.gate.load import Headers, send
from slipway.evaluation.stress import Stress
from slipway.planning.workload import Workload
from slipway.settings import GateSettings

_SLOWDOWN = 4
"""How much longer a token may take than in the gate's requests. Attention makes long prompts slower."""


def prove_full_window(
    url: str, tokens: int, workload: Workload, stress: Stress, settings: GateSettings, headers: Headers
) -> Stress:
    """A failure is the platform's. The gate measures any limit that the submitter gave, so this is a default."""
    timeout_s = max(settings.stress_max_s, _SLOWDOWN * stress.mean_s * tokens / workload.input_tokens)
    conversation = next(conversations(tokens, seed=random.getrandbits(32)))
    with httpx.Client(headers=headers) as http:
        outcome = send(http, url, conversation, workload.parameters | {"max_input_tokens": tokens}, timeout_s)
    if outcome.reply is None:
        cause = outcome.error or f"it had no answer after {timeout_s:.0f} s"
        message = f"The platform chose {tokens:,} for max_input_tokens, and a prompt of that length failed: {cause}."
        remedy = "Resubmit with a lower max_input_tokens, and give the platform team the log."
        raise SlipwayError(Code.INTERNAL_ERROR, message, remedy, permanent=True)
    return stress.model_copy(update={"full_window_s": round(outcome.seconds, 3)})

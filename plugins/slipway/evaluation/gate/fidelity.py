"""Asks a service for its log-probabilities of a fixed text: is it a trained model, and the one that was built?"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import httpx
from pydantic import ValidationError

from slipway.chat.protocol import Score, with_verb
from slipway.core.errors import Code, SlipwayError
from slipway.evaluation.gate.load import describe, post
from slipway.planning.builds.texts import PROBE, PROBE_DIGEST
from slipway.settings import GateSettings
from slipway.storage.formats import Manifest
from slipway.submission.model import Profile


class Fidelity(NamedTuple):
    bits_per_byte: float | None = None
    drift: float | None = None
    fault: SlipwayError | None = None
    """What the figures show to be wrong."""
    unanswered: SlipwayError | None = None
    """Why there are no figures. Any other fault that the gate finds explains more."""


def check_fidelity(http: httpx.Client, predict_url: str, build: Manifest, settings: GateSettings) -> Fidelity:
    _, answer = post(http, with_verb(predict_url, "score"), {"text": PROBE}, settings.stress_max_s)
    try:
        if answer is not None and answer.is_success:
            return judge_score(Score.model_validate_json(answer.content), build, settings)
    except ValidationError:
        pass
    message = f"The service did not score the gate's text ({'timed out' if answer is None else describe(answer)})."
    remedy = "Read the predictor's log, and check that its image is of the same version as Slipway in Airflow."
    return Fidelity(unanswered=SlipwayError(Code.INTERNAL_ERROR, message, remedy))


def over_base(adapter: Manifest | None, base: Manifest | None) -> Manifest | None:
    """An adapter was measured over the unquantized base. So it is allowed what quantizing that has lost."""
    if not (adapter and base):
        return base
    measured = None
    if adapter.measurements and base.measurements:
        measured = adapter.measurements.model_copy(update={"kl": base.measurements.kl})
    return adapter.model_copy(update={"profile": base.profile, "measurements": measured})


def judge_score(score: Score, build: Manifest, settings: GateSettings) -> Fidelity:
    if not (score.logprobs and score.scored_bytes):  # The submission's window holds only one token.
        return Fidelity()
    measured = build.measurements
    own = measured.logprobs[: len(score.logprobs)] if measured and measured.probe == PROBE_DIGEST else ()
    bits, fault = _bits_per_byte(score.logprobs, score), None
    drift = statistics.fmean(abs(a - b) for a, b in zip(own, score.logprobs, strict=False)) if own else None
    rounds_activations = build.profile in (Profile.W8A8, Profile.FP8)
    most_drift = settings.max_drift_8_bit_activations if rounds_activations else settings.max_drift
    if build.adapter_format and measured:
        most_drift += math.sqrt(2 * measured.kl)  # The standard deviation of that loss in a log-probability.
    # A service that drifts says nothing about the weights, unless the build's own figures are bad too.
    if drift is not None and drift > most_drift and _bits_per_byte(own, score) <= settings.max_bits_per_byte:
        fault = SlipwayError(
            Code.INTERNAL_ERROR,
            f"The service does not compute the model that was built. Its log-probabilities are {drift:.2f} from the "
            f"build's own on average, and the limit for {build.profile} is {most_drift:g}.",
            "Check the predictor's image, the engine's kernels for this family and profile, and the GPU. Then retry.",
            permanent=True,
        )
    elif bits > settings.max_bits_per_byte:
        fault = SlipwayError(
            Code.BAD_WEIGHTS,
            f"The model needs {bits:.2f} bits for each byte of plain English, and the limit is "
            f"{settings.max_bits_per_byte:g}. A trained model needs about 1.",
            "Check that the weights are trained and that the tokenizer is their own, or choose a finer profile.",
            field="model_repo",
        )
    return Fidelity(round(bits, 3), None if drift is None else round(drift, 4), fault)


def _bits_per_byte(logprobs: Sequence[float], score: Score) -> float:
    """A build has figures only for the start of the text."""
    return -sum(logprobs) / math.log(2) / (score.scored_bytes * len(logprobs) / len(score.logprobs))

"""Checks that a service runs the model that was built, and that its replies are not empty, loops or gibberish."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import httpx
from pydantic import ValidationError

from slipway.chat.protocol import Score, with_verb
from slipway.chat.reasoning import is_only_reasoning
from slipway.core.errors import Code, SlipwayError
from slipway.evaluation.gate.load import Answer, describe, post
from slipway.planning.builds.texts import PROBE, PROBE_DIGEST
from slipway.settings import GateSettings
from slipway.storage.formats import Manifest
from slipway.submission.model import Profile, Submission

# Several times what each loses on SmolLM2, which is small and so loses much. See docs/benchmarks.md.
_MOST_KL = {Profile.W8A16: 0.05, Profile.FP8: 0.2, Profile.W8A8: 0.4, Profile.W4A16: 1.0}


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


def check_accuracy(build: Manifest, asked: Submission) -> None:
    """Raises if the build lost far more than its profile usually does, and nobody chose that profile."""
    kl, most = build.measurements.kl if build.measurements else 0, _MOST_KL.get(build.profile, math.inf)
    if kl > most and not asked.has_chosen_profile:
        raise SlipwayError(
            Code.BAD_WEIGHTS,
            f"As {build.profile}, {build.repo} is far from its original: the KL divergence is {kl:.2f} nats a token. "
            f"That profile usually loses much less than {most:g}.",
            f"Give a finer profile, such as none. To serve it as it is, give the profile {build.profile}.",
            field="profile",
        )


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


def _ends_in_a_loop(text: str) -> bool:
    """Its last third, at least, is one phrase three times or more. Most loops follow a sound beginning."""
    least = max(24, len(text) // 3)
    tails = ((period, text[-max(least, 3 * period) :]) for period in range(1, len(text) // 3 + 1))
    return len(text) >= least and any(tail[period:] == tail[:-period] for period, tail in tails)


def is_degenerate(reply: str) -> bool:
    """One token over and over, with or without spaces, or a loop."""
    words = reply.split()
    if _ends_in_a_loop("".join(words)[-3000:]):
        return True
    if len(words) >= 6 and Counter(words).most_common(1)[0][1] >= 0.8 * len(words):
        return True
    repeats = re.finditer(r"(.{1,20}?)\1{5,}", solid := "".join(words)[:2000])
    return len(solid) >= 12 and any(len(found[0]) >= 0.8 * len(solid) for found in repeats)


def find_fault(replies: Sequence[str]) -> tuple[str, str] | None:
    """What is wrong with most of these replies, and the remedy."""
    empty = sum(not reply.strip() for reply in replies)
    degenerate = sum(map(is_degenerate, replies))
    thinking = sum(map(is_only_reasoning, replies))
    if 2 * (empty + degenerate + thinking) <= len(replies):
        return None
    if thinking >= max(empty, degenerate):
        remedy = (
            "Turn thinking off: choose the formatter native, and leave enable_thinking false in chat_template_kwargs. "
            "If the model always thinks, raise max_output_tokens."
        )
        return f"Of {len(replies)} replies, {thinking} were only reasoning, such as <think>, with no answer.", remedy
    found = f"Of {len(replies)} replies, {empty} were empty and {degenerate} repeated one token or phrase."
    if empty >= degenerate:
        return found, "Check that the templates are the model's own, and that no stop word begins its replies."
    return found, "Check the weights, the templates and the penalties, or choose a finer profile."


def reply_loss(answers: Sequence[Answer]) -> float | None:
    losses = [-each.mean_logprob for each in answers if each.mean_logprob is not None]
    return round(statistics.median(losses), 3) if losses else None


def gibberish_fault(loss: float | None, settings: GateSettings) -> SlipwayError | None:
    if loss is None or loss <= settings.max_reply_loss:
        return None
    return SlipwayError(
        Code.BAD_REPLIES,
        f"Its replies are gibberish. The model itself gives them a loss of {loss:.1f} nats a token, and the limit is "
        f"{settings.max_reply_loss:g}.",
        "Lower the temperature or the penalties, or cut off unlikely tokens with min_p, top_p or top_k.",
        field="generation_params.temperature",
    )

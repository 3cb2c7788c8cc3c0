"""Runs the original and the build side by side, on the start of the gate's text."""

import logging
import math

from torch import Tensor

from slipway.planning.builds.layout import Scheme
from slipway.planning.builds.texts import PROBE_DIGEST
from slipway.storage.formats import Measurements
from slipway_quantizer.layerwise.layer import Layer
from slipway_quantizer.layerwise.model import HollowModel
from slipway_quantizer.layerwise.streams import InPlaceOfLinear, Stream

log = logging.getLogger(__name__)


class Measurer:
    def __init__(self, model: HollowModel, probe: Tensor, scheme: Scheme | None) -> None:
        # The gate's figures are without rounded activations. Engines differ in that, and this lies between them.
        self._build = Stream(model, probe)
        self._original = Stream(model, probe) if scheme else None
        self._as_served = Stream(model, probe) if scheme and not scheme.packed else None

    def advance_original(self) -> None:
        if self._original:
            self._original.advance()

    def advance_build(self, layer: Layer | None) -> None:
        self._build.advance()
        if self._as_served and layer:
            with InPlaceOfLinear(layer.linear_as_served):
                self._as_served.advance()

    def finish(self) -> Measurements | None:
        """None if the model overflows, which the predictor will then report."""
        logits, kl = self._build.logits(), 0.0
        logprobs = logits[0, :-1].log_softmax(1).gather(1, self._build.tokens[0, 1:, None]).flatten().tolist()
        if self._original:
            kl = _divergence(self._original.logits(), self._as_served.logits() if self._as_served else logits)
        if not math.isfinite(kl + sum(logprobs)):
            log.warning("The model's logits are not finite, so nothing was measured")
            return None
        log.info("KL divergence from the original: %.4f nats a token", kl)
        return Measurements(kl=round(kl, 6), probe=PROBE_DIGEST, logprobs=tuple(round(each, 3) for each in logprobs))


def _divergence(original: Tensor, build: Tensor) -> float:
    total = 0.0
    for ours, theirs in zip(original[0].split(64), build[0].split(64), strict=True):
        expected = ours.log_softmax(1)
        total += float((expected.exp() * (expected - theirs.log_softmax(1))).nansum())
    return max(total, 0) / original.shape[1]

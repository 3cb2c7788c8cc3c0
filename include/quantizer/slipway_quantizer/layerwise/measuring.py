"""Runs the original and the build side by side."""

import logging
import math

from torch import Tensor

from slipway.planning.builds.texts import PROBE_DIGEST
from slipway.storage.formats import Measurements
from slipway_quantizer.layerwise.layer import Layer
from slipway_quantizer.layerwise.model import HollowModel
from slipway_quantizer.layerwise.streams import InPlaceOfLinear, Stream

log = logging.getLogger(__name__)


class Measuring:
    def __init__(self, model: HollowModel, held_out: Tensor | None, probe: Tensor) -> None:
        """A build that is not quantized loses nothing, and needs no `held_out` text."""
        self._pair = () if held_out is None else (Stream(model, held_out), Stream(model, held_out))
        self._probe = Stream(model, probe)

    def advance_original(self) -> None:
        if self._pair:
            self._pair[0].advance()

    def advance_build(self, layer: Layer | None) -> None:
        # The probe's activations are not rounded. Engines differ in that, and this lies between them.
        self._probe.advance()
        if self._pair and layer:
            with InPlaceOfLinear(layer.linear_as_served):
                self._pair[1].advance()

    def finish(self) -> Measurements | None:
        """None if the model overflows, which the predictor will then report."""
        kl = _divergence(*(stream.logits() for stream in self._pair)) if self._pair else 0.0
        logprobs = (
            self._probe.logits()[0, :-1].log_softmax(1).gather(1, self._probe.tokens[0, 1:, None]).flatten().tolist()
        )
        if not math.isfinite(kl + sum(logprobs)):
            log.warning("The model's logits are not finite, so nothing was measured")
            return None
        log.info("KL divergence from the original: %.4f nats a token", kl)
        return Measurements(kl=round(kl, 6), probe=PROBE_DIGEST, logprobs=tuple(round(each, 3) for each in logprobs))


def _divergence(original: Tensor, build: Tensor) -> float:
    total = 0.0
    for ours, theirs in zip(original.flatten(0, 1).split(64), build.flatten(0, 1).split(64), strict=True):
        expected = ours.log_softmax(1)
        total += float((expected.exp() * (expected - theirs.log_softmax(1))).nansum())
    return max(total, 0) / original[..., 0].numel()

"""Rounds a whole matrix where it is, to the same bytes as a build that does not run the model."""

import logging
import math
import threading
from collections.abc import Callable, Sequence

import numpy as np

from slipway.checkpoint.weights.tensors import Tensor
from slipway.planning.builds.estimates import GPU_BLOCK_BYTES
from slipway.planning.builds.layout import Conversion, Scheme
from slipway_quantizer.converting.arithmetic import Quantizer
from slipway_quantizer.converting.floats import Array
from slipway_quantizer.layerwise.stage_files import Packed

log = logging.getLogger(__name__)

Read = Callable[[memoryview], object]


class Rounder:
    """On numpy. Several threads may call it at once, and each gets buffers of its own."""

    _BLOCK_BYTES = 8 << 20

    def __init__(self, scheme: Scheme, matrices: Sequence[Tensor], xp: Array = np, device: str = "cpu") -> None:
        self._scheme, self._xp, self._device, self._own = scheme, xp, device, threading.local()
        self._largest = max((each.nbytes for each in matrices), default=0)
        rows = [each.nbytes // each.shape[0] for each in matrices]
        self._block_bytes = max([min(self._BLOCK_BYTES, self._largest), *rows])

    def take_in(self, size: int, read: Read) -> Array:
        """A matrix's bytes, on the device."""
        read((data := np.empty(size, np.uint8)).data)
        return data

    def round(self, step: Conversion, data: Array) -> Packed:
        assert step.stored
        xp, tensor, row_bytes = self._xp, step.source, step.source.nbytes // step.source.shape[0]
        if not hasattr(self._own, "quantize"):
            self._own.quantize = Quantizer(self._scheme, self._block_bytes, xp, self._device)
        stored, found = xp.empty(step.stored.nbytes, dtype=xp.uint8, device=self._device), []
        length, shrink = self._block_bytes // row_bytes * row_bytes, len(data) // len(stored)
        with np.errstate(all="ignore"):
            for start in range(0, len(data), length):
                out = stored[start // shrink : (start + length) // shrink]
                found.append(self._own.quantize(data[start : start + length], tensor.dtype, tensor.shape[1], out))
        scales = xp.concatenate([each.scales for each in found]).view(xp.uint8)
        error, weight = xp.stack([each.squares for each in found]).sum(0).tolist()
        return self._packed(stored, scales, math.sqrt(error / weight) if weight else 0)

    def _packed(self, stored: Array, scales: Array, error: float) -> Packed:
        return Packed(stored.data, scales.data, error)


class TorchRounder(Rounder):
    """A matrix crosses to the GPU once, and only its rounded bytes come back. Both go through pinned memory.

    All threads use the default stream, so that the model can take their tensors as they are.
    """

    _BLOCK_BYTES = GPU_BLOCK_BYTES

    def take_in(self, size: int, read: Read) -> Array:
        read((pinned := self._pinned(size)).numpy().data)
        return pinned.to(self._device, copy=True)

    def _packed(self, stored: Array, scales: Array, error: float) -> Packed:
        data = self._pinned(len(stored)).copy_(stored).numpy().copy()
        return Packed(data.data, scales.cpu().numpy().data, error, stored)

    def _pinned(self, size: int) -> Array:
        if not hasattr(self._own, "pinned"):
            self._own.pinned = self._xp.empty(self._largest, dtype=self._xp.uint8, pin_memory=self._device != "cpu")
        return self._own.pinned[:size]


def rounder_for(device: str, scheme: Scheme, matrices: Sequence[Tensor]) -> Rounder:
    log.info("Quantizing on %s", device)
    if device == "cpu":
        return Rounder(scheme, matrices)
    import torch  # A CPU's first layer is rounded while this still loads.

    return TorchRounder(scheme, matrices, torch, device)

"""Reads the next layer, and rounds it, while the model runs this one."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from slipway.checkpoint.weights.tensors import ITEM_BYTES
from slipway.planning.builds.layout import Conversion, Layout
from slipway_quantizer.converting.blocks import Block
from slipway_quantizer.converting.device import Device
from slipway_quantizer.layerwise.source import Source
from slipway_quantizer.layerwise.stage_files import Packed, StageFiles, module_of

_BLOCK_BYTES = 8 << 20


class ReadLayer(NamedTuple):
    tensors: dict[str, memoryview]
    """By their names in the source."""
    packed: dict[str, Packed]
    """By module: those that an earlier try finished and, unless the build is calibrated, all the others."""


class ReadAhead:
    def __init__(self, layout: Layout, source: Source, files: StageFiles, device: str) -> None:
        self._layout, self._source, self._files = layout, source, files
        rows = (
            step.source.nbytes // step.source.shape[0] for each in source.stages for step in each.steps if step.scales
        )
        self._block_bytes = max(_BLOCK_BYTES, *rows, 0)
        self._device = Device(device, layout.scheme, self._block_bytes) if layout.scheme else None
        self._thread = ThreadPoolExecutor(1, "read")
        self._next = self._thread.submit(self._read, 1)

    def take(self) -> ReadLayer:
        return self._next.result()

    def begin(self, number: int) -> None:
        """Call it once the layer before has let go of its source, so that only one is ever held."""
        if number < len(self._source.stages):
            self._next = self._thread.submit(self._read, number)

    def round(self, step: Conversion, data: memoryview) -> Packed:
        """With the arithmetic of a build that does not run the model, and so to the same bytes."""
        assert self._device
        assert step.stored
        tensor, stored, results = step.source, np.empty(step.stored.nbytes, np.uint8).data, []
        row_bytes, block = tensor.shape[1] * ITEM_BYTES[tensor.dtype], Block(0)
        for start in range(0, len(data), length := self._block_bytes // row_bytes * row_bytes):
            block.source, block.stored = data[start : start + length], stored[start * len(stored) // len(data) :]
            results.append(self._device.quantize(block, len(block.source), tensor.dtype, tensor.shape[1]))
        error, weight = sum(each.squared_error for each in results), sum(each.squared_weight for each in results)
        scales = memoryview(bytearray().join(each.scales for each in results))
        return Packed(stored, scales, math.sqrt(error / weight) if weight else 0)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _read(self, number: int) -> ReadLayer:
        self._source.move_to(number)
        layer = ReadLayer({}, dict(self._files.finished(number)))
        for step in self._source.stages[number].steps:
            layer.tensors[step.source.name] = data = self._source.read(step)
            if step.scales and not self._layout.calibrated and module_of(step) not in layer.packed:
                layer.packed[module_of(step)] = self.round(step, data)
        return layer

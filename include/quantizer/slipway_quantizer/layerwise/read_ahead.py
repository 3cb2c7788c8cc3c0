"""Reads the next layer's tensors, a few at once, and rounds them while the model runs this layer."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from slipway.planning.builds.layout import Conversion, Layout
from slipway_quantizer.converting.floats import Array
from slipway_quantizer.layerwise.rounding import Read, rounder_for
from slipway_quantizer.layerwise.source import Source
from slipway_quantizer.layerwise.stage_files import Packed, StageFiles, module_of
from slipway_quantizer.threads import lanes


class ReadLayer(NamedTuple):
    tensors: dict[str, Array]
    """Their bytes, by their names in the source. Those that are to be quantized are on the device."""
    packed: dict[str, Packed]
    """By module: those that an earlier try finished and, unless the build is calibrated, all the others."""


class ReadAhead:
    def __init__(self, layout: Layout, source: Source, files: StageFiles, device: str) -> None:
        self._layout, self._source, self._files = layout, source, files
        matrices = [step.source for stage in source.stages for step in stage.steps if step.scales]
        self._rounder = rounder_for(device, layout.scheme, matrices) if layout.scheme else None
        self._thread, self._readers = ThreadPoolExecutor(1, "layer"), ThreadPoolExecutor(lanes(), "read")
        self._next = self._thread.submit(self._read, 1)

    def take(self) -> ReadLayer:
        return self._next.result()

    def begin(self, number: int) -> None:
        """Call it once the layer before has let go of its source, so that only one is ever held."""
        if number < len(self._source.stages):
            self._next = self._thread.submit(self._read, number)

    def round(self, step: Conversion, read: Read) -> Packed:
        assert self._rounder
        return self._rounder.round(step, self._rounder.take_in(step.source.nbytes, read))

    def close(self) -> None:
        for threads in (self._thread, self._readers):
            threads.shutdown(wait=False, cancel_futures=True)

    def _read(self, number: int) -> ReadLayer:
        self._source.move_to(number)
        layer = ReadLayer({}, dict(self._files.finished(number)))
        list(self._readers.map(partial(self._read_tensor, layer), self._source.stages[number].steps))
        return layer

    def _read_tensor(self, layer: ReadLayer, step: Conversion) -> None:
        if not (step.scales and self._rounder):
            layer.tensors[step.source.name] = self._source.read(step)
            return
        data = self._rounder.take_in(step.source.nbytes, partial(self._source.read, step))
        layer.tensors[step.source.name] = data
        if not self._layout.calibrated and module_of(step) not in layer.packed:
            layer.packed[module_of(step)] = self._rounder.round(step, data)

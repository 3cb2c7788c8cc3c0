"""The threads that convert blocks, and the pool that the blocks come from."""

import math
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np

from slipway.checkpoint.weights.tensors import ITEM_BYTES
from slipway.planning.builds.layout import Conversion, Scheme
from slipway_quantizer.converting.blocks import Block, Converted, all_finite, not_finite
from slipway_quantizer.converting.device import Device

# Large enough to outweigh the calls that a block takes, and on a GPU the launches of their kernels.
_BLOCK_BYTES = 4 << 20
# Past this, the threads only wait for Python's lock, the hashing and the network.
_MAX_WORKERS = 8


def _cores() -> int:
    """A pod sees all of its node's cores, so it is told its share in OMP_NUM_THREADS."""
    if (share := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(1, int(share))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def row_bytes(step: Conversion) -> int:
    return step.source.shape[1] * ITEM_BYTES[step.source.dtype]


class Workers:
    def __init__(self, scheme: Scheme | None, device: str, widest_row: int) -> None:
        self._size = max(_BLOCK_BYTES, 4 * widest_row)
        count = min(_cores(), _MAX_WORKERS)
        self._threads = ThreadPoolExecutor(count, "convert")
        # A GPU takes seconds to open. Meanwhile the embeddings, which come first and stay as they are, go through.
        self._device = scheme and self._threads.submit(Device, device, scheme, self._size)
        self.free: SimpleQueue[Block] = SimpleQueue()
        for _ in range(count + 5):
            self.free.put(Block(self._size))

    def block_bytes(self, step: Conversion) -> int:
        """How much of this tensor goes into a block: whole rows, where they are quantized or merged."""
        if any(update.needs_all_rows for update in step.updates):
            return step.source.nbytes
        row = row_bytes(step) if step.scales or step.updates else 1
        return self._size // row * row

    def submit(
        self, step: Conversion, block: Block, length: int, merge: Callable[[memoryview], None] | None = None
    ) -> Future[Converted]:
        return self._threads.submit(self._convert, step, block, length, merge)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _convert(
        self, step: Conversion, block: Block, length: int, merge: Callable[[memoryview], None] | None
    ) -> Converted:
        source = step.source
        if merge:
            with np.errstate(all="ignore"):  # NaN and infinity are found below.
                merge(block.source[:length])
        if step.scales and self._device:
            converted = self._device.result().quantize(block, length, source.dtype, source.shape[1])
            is_finite = math.isfinite(converted.squared_weight)
        else:
            converted = Converted(block.source[:length])
            is_finite = not step.is_run or all_finite(converted.data, source.dtype)
        if not is_finite:
            raise not_finite(source.name)
        return converted

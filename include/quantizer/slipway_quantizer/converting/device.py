"""Chooses where blocks are quantized."""

import ctypes
import logging
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from slipway.checkpoint.weights.tensors import ITEM_BYTES
from slipway.core.errors import Code, SlipwayError
from slipway.planning.builds.layout import Scheme
from slipway_quantizer.converting.arithmetic import Quantized, Quantizer
from slipway_quantizer.converting.blocks import Block, Converted

log = logging.getLogger(__name__)


class Device:
    """Several threads may call it at once. Each gets buffers of its own."""

    def __init__(self, name: str, scheme: Scheme, block_bytes: int) -> None:
        self._scheme, self._own = scheme, threading.local()
        self._make_quantizer: Callable[[], Callable[..., Quantized]] = partial(Quantizer, scheme, block_bytes, np)
        if (name := choose(name)) != "cpu":
            from slipway_quantizer.converting.cuda import StreamedQuantizer

            self._make_quantizer = partial(StreamedQuantizer, scheme, block_bytes, name)
        log.info("Quantizing on %s", name)

    def quantize(self, block: Block, length: int, dtype: str, columns: int) -> Converted:
        if not hasattr(self._own, "quantize"):
            self._own.quantize = self._make_quantizer()
        stored = block.stored[: length // ITEM_BYTES[dtype] * self._scheme.bits // 8]
        with np.errstate(all="ignore"):  # NaN and infinity show in the sums of squares.
            scales, squares = self._own.quantize(np.asarray(block.source[:length]), dtype, columns, np.asarray(stored))
        return Converted(stored, scales.tobytes(), *squares.tolist())


def choose(name: str) -> str:
    gpus = [] if name == "cpu" else _gpu_names()
    if name == "auto":
        return gpus[0] if gpus else "cpu"
    if name not in ("cpu", *gpus):
        message = f"This machine has no device {name}."
        raise SlipwayError(Code.INTERNAL_ERROR, message, "Use --device auto or cpu.", permanent=True)
    return name


def _gpu_names() -> list[str]:
    """torch takes seconds to load, so it is asked only where there is a driver."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    from slipway_quantizer.converting.cuda import gpu_names

    return gpu_names()

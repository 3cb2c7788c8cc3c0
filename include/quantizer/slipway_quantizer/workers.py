"""The threads that convert blocks, each with its own buffers and, on CUDA, its own stream."""

import math
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from queue import SimpleQueue
from typing import NamedTuple

import torch

from slipway.core.errors import Code, SlipwayError
from slipway.hub.layout import Conversion, Scheme
from slipway.hub.tensors import ITEM_BYTES
from slipway_quantizer.arithmetic import Quantizer

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# Large enough to outweigh the calls that a block takes, and on a GPU the launches of their kernels.
_BLOCK_BYTES = {"cpu": 4 << 20, "cuda": 16 << 20}
# Past this, the threads only wait for Python's lock, the hashing and the network.
_MOST_CPU_WORKERS = 8
_CUDA_WORKERS = 3


class Block:
    """Host memory for one block on its way in and out; pinned, where a GPU copies from it."""

    def __init__(self, size: int, *, pinned: bool) -> None:
        self.source = torch.zeros(size, dtype=torch.uint8, pin_memory=pinned)
        self.stored = torch.zeros(size // 2, dtype=torch.uint8, pin_memory=pinned)
        self.source_bytes, self.stored_bytes = self.source.numpy().data, self.stored.numpy().data


class Converted(NamedTuple):
    data: memoryview
    scales: bytes = b""
    squared_error: float = 0
    squared_weight: float = 0


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name not in ("cpu", *(["cuda"] if torch.cuda.is_available() else []), *_gpus()):
        message = f"This machine has no device {name}."
        raise SlipwayError(Code.INTERNAL_ERROR, message, "Use --device auto or cpu.", permanent=True)
    return torch.device(name)


def _gpus() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def _cores() -> int:
    """A pod sees all of its node's cores, so it is told its share in OMP_NUM_THREADS."""
    if (share := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(1, int(share))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    def __init__(self, scheme: Scheme | None, device: torch.device, widest_row: int) -> None:
        self._scheme, self._device = scheme, device
        self._cuda = device.type == "cuda"
        self._size = max(_BLOCK_BYTES[device.type], 4 * widest_row)
        count = _CUDA_WORKERS if self._cuda else min(_cores(), _MOST_CPU_WORKERS)
        self._own = threading.local()
        # Whole blocks run in parallel, which beats splitting each small operation among cores.
        self._torch_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        self._threads = ThreadPoolExecutor(count, "quantize", self._equip)
        self.free: SimpleQueue[Block] = SimpleQueue()
        for _ in range(count + 5):
            self.free.put(Block(self._size, pinned=self._cuda))

    def block_bytes(self, step: Conversion) -> int:
        """How much of this tensor goes into a block: whole rows, where they are quantized."""
        if not step.scales:
            return self._size
        row = step.source.shape[1] * ITEM_BYTES[step.source.dtype]
        return self._size // row * row

    def submit(self, step: Conversion, block: Block, length: int) -> Future[Converted]:
        return self._threads.submit(self._convert, step, block, length)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        torch.set_num_threads(self._torch_threads)

    def _equip(self) -> None:
        torch.set_num_threads(1)
        self._own.stream = torch.cuda.Stream(self._device) if self._cuda else None
        self._own.quantize = self._scheme and Quantizer(self._scheme, self._size, self._device)

    @torch.inference_mode()
    def _convert(self, step: Conversion, block: Block, length: int) -> Converted:
        if not (dtype := _FLOATS.get(step.source.dtype)):
            return Converted(block.source_bytes[:length])
        values = block.source[:length].view(dtype)
        if step.scales:
            converted = self._quantize(block, values.view(-1, step.source.shape[1]))
            is_finite = math.isfinite(converted.squared_weight)
        else:
            converted = Converted(block.source_bytes[:length])
            # A sum is one vectorized pass. It can overflow where no value does, so the slow test has the last word.
            is_finite = bool(values.sum().isfinite() or values.isfinite().all())
        if not is_finite:
            remedy = "Training or a conversion to fp16 probably overflowed. Submit a sound checkpoint."
            raise SlipwayError(Code.BAD_WEIGHTS, f"{step.source.name} holds NaN or infinite values.", remedy)
        return converted

    def _quantize(self, block: Block, weight: torch.Tensor) -> Converted:
        assert self._scheme
        length = weight.numel() * self._scheme.bits // 8
        stored = block.stored[:length]
        # While this stream copies, the other workers' streams compute.
        with torch.cuda.stream(self._own.stream) if self._cuda else nullcontext():
            out = torch.empty_like(stored, device=self._device) if self._cuda else stored
            scales, squares = self._own.quantize(weight.to(self._device, non_blocking=True), out)
            stored.copy_(out, non_blocking=True)
            # `cpu()` waits for the stream, and so for the copy above.
            scale_bytes = scales.cpu().view(torch.uint8).numpy().tobytes()
            return Converted(block.stored_bytes[:length], scale_bytes, *squares.tolist())

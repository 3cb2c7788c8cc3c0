"""Takes blocks to the device that quantizes them, and back."""

import logging
import threading

import torch
from torch import Tensor

from slipway.core.errors import Code, SlipwayError
from slipway.hub.layout import Scheme
from slipway_quantizer.arithmetic import Quantized, Quantizer
from slipway_quantizer.blocks import Block, Converted

log = logging.getLogger(__name__)

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Device:
    """Several threads may call it at once. Each gets buffers of its own."""

    def __init__(self, name: str, scheme: Scheme, block_bytes: int) -> None:
        self._device, self._scheme, self._block_bytes = _choose(name), scheme, block_bytes
        self._own = threading.local()
        self._torch_threads = torch.get_num_threads()
        log.info("Quantizing on %s", self._device)

    def close(self) -> None:
        torch.set_num_threads(self._torch_threads)

    @torch.inference_mode()
    def quantize(self, block: Block, length: int, dtype: str, columns: int) -> Converted:
        if not hasattr(self._own, "quantize"):
            # Whole blocks run in parallel, which beats splitting each small operation among cores.
            torch.set_num_threads(1)
            kind = _Streamed if self._device.type == "cuda" else Quantizer
            self._own.quantize = kind(self._scheme, self._block_bytes, self._device)
        weight = torch.frombuffer(block.source[:length], dtype=_FLOATS[dtype]).view(-1, columns)
        stored = block.stored[: weight.numel() * self._scheme.bits // 8]
        scales, squares = self._own.quantize(weight, torch.frombuffer(stored, dtype=torch.uint8))
        return Converted(stored, scales.view(torch.uint8).numpy().tobytes(), *squares.tolist())


class _Streamed:
    """A quantizer on a CUDA stream of its own, through pinned memory. While it copies, the other streams compute."""

    def __init__(self, scheme: Scheme, block_bytes: int, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pinned = torch.empty(2, block_bytes, dtype=torch.uint8, pin_memory=True)
        with torch.cuda.stream(self._stream):
            self._quantize = Quantizer(scheme, block_bytes, device)

    def __call__(self, weight: Tensor, out: Tensor) -> Quantized:
        sent = self._pinned[0, : weight.nbytes].view(weight.dtype).view_as(weight).copy_(weight)
        received = self._pinned[1, : len(out)]
        with torch.cuda.stream(self._stream):
            stored = torch.empty_like(out, device=self._device)
            scales, squares = self._quantize(sent.to(self._device, non_blocking=True), stored)
            received.copy_(stored, non_blocking=True)
            # `cpu()` waits for the stream, and so for the copy above.
            quantized = Quantized(scales.cpu(), squares.cpu())
        out.copy_(received)
        return quantized


def _choose(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if gpus else "cpu"
    if name not in ("cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))):
        message = f"This machine has no device {name}."
        raise SlipwayError(Code.INTERNAL_ERROR, message, "Use --device auto or cpu.", permanent=True)
    return torch.device(name)

"""Takes blocks to a GPU and back."""

import numpy as np
import torch

from slipway.planning.builds.layout import Scheme
from slipway_quantizer.converting.arithmetic import Quantized, Quantizer
from slipway_quantizer.converting.floats import Array


def gpu_names() -> list[str]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return ["cuda", *(f"cuda:{index}" for index in range(count))] if count else []


class StreamedQuantizer:
    """Has a CUDA stream and pinned memory of its own. While it copies, other threads' streams compute."""

    def __init__(self, scheme: Scheme, block_bytes: int, device: str) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pinned = torch.empty(2, block_bytes, dtype=torch.uint8, pin_memory=True)
        with torch.cuda.stream(self._stream):
            self._quantize = Quantizer(scheme, block_bytes, torch, device)

    def __call__(self, source: Array, dtype: str, columns: int, out: Array) -> Quantized:
        sent, received = self._pinned[0, : len(source)], self._pinned[1, : len(out)]
        np.copyto(sent.numpy(), source)
        with torch.cuda.stream(self._stream):
            stored = torch.empty(len(out), dtype=torch.uint8, device=self._device)
            scales, squares = self._quantize(sent.to(self._device, non_blocking=True), dtype, columns, stored)
            received.copy_(stored, non_blocking=True)
            # `cpu()` waits for the stream, and so for the copy above.
            quantized = Quantized(scales.cpu().numpy(), squares.cpu().numpy())
        np.copyto(out, received.numpy())
        return quantized

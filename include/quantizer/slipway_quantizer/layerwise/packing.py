"""Between a build's bytes and torch's tensors."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slipway.planning.builds.layout import Conversion, Scheme

TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


class Packed(NamedTuple):
    data: memoryview
    scales: memoryview


def as_tensor(data: memoryview, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """It shares the memory."""
    return torch.from_numpy(np.asarray(data)).view(TYPES[dtype]).view(shape)


def pack_4_bits(codes: Tensor, scales: Tensor) -> Packed:
    """Two to a byte, the first in the low half, each offset by 8."""
    offset = (codes + 8).to(torch.uint8)
    return Packed(_bytes(offset[:, 0::2] | offset[:, 1::2] << 4), _bytes(scales))


def dequantize(packed: Packed, step: Conversion, scheme: Scheme, device: torch.device) -> Tensor:
    """The weight that a loader makes of it, in 32 bits."""
    rows = step.source.shape[0]
    stored = as_tensor(packed.data, "U8", (rows, -1)).to(device)
    if scheme.bits == 4:
        codes = torch.stack([stored & 15, stored >> 4], 2).float().sub_(8)
    elif scheme.packed:
        codes = stored.float().sub_(128)
    else:
        codes = stored.view(torch.float8_e4m3fn if scheme.floating else torch.int8).float()
    scales = as_tensor(packed.scales, step.source.dtype, (rows, -1, 1)).to(device)
    return codes.view(rows, scales.shape[1], -1).mul_(scales).view(rows, -1)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().cpu().flatten().view(torch.uint8).numpy().data

"""Between a build's bytes and torch's tensors."""

import numpy as np
import torch
from torch import Tensor

from slipway.planning.builds.layout import Conversion, Scheme
from slipway_quantizer.layerwise.stage_files import Packed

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


def as_tensor(data: memoryview, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """It shares the memory."""
    return torch.from_numpy(np.asarray(data)).view(TYPES[dtype]).view(shape)


def pack_4_bits(codes: Tensor, scales: Tensor) -> Packed:
    """Two to a byte, the first in the low half, each offset by 8."""
    offset = (codes + 8).to(torch.uint8)
    return Packed(_bytes(offset[:, 0::2] | offset[:, 1::2] << 4), _bytes(scales))


def dequantize(packed: Packed, step: Conversion, scheme: Scheme, out: Tensor) -> None:
    """Writes the weight that a loader makes of it, in 32 bits. A CPU's part stays in its cache."""
    stored = as_tensor(packed.data, "U8", (len(out), -1)).to(out.device)
    scales = as_tensor(packed.scales, step.source.dtype, (len(out), -1, 1)).to(out.device).float()
    rows = max(1, (1 << (18 if out.is_cpu else 26)) // out.shape[1])
    for codes, scale, part in zip(stored.split(rows), scales.split(rows), out.split(rows), strict=True):
        if scheme.bits == 4:
            part.copy_(torch.stack([codes & 15, codes >> 4], 2).flatten(1)).sub_(8)
        elif scheme.packed:
            part.copy_((codes ^ 0x80).view(torch.int8))
        else:
            part.copy_(codes.view(torch.float8_e4m3fn if scheme.floating else torch.int8))
        part.unflatten(1, (scale.shape[1], -1)).mul_(scale)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().cpu().flatten().view(torch.uint8).numpy().data

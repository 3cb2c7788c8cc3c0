"""Quantizes and packs the matrices of the loaded layer. In the model, each is replaced by what the build holds."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from slipway.planning.builds.layout import Conversion, Scheme
from slipway_quantizer.converting.floats import FP8_MAX
from slipway_quantizer.layerwise.gptq import gptq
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
MIN_TOKENS = 128
# Those that take the same input are calibrated as one matrix.
_SAME_INPUT = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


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


class Layer:
    def __init__(self, scheme: Scheme, matrices: dict[str, tuple[Conversion, Tensor]]) -> None:
        """`matrices` has each one's place in the model, by its module's stored name."""
        self._scheme, self._matrices = scheme, matrices
        self._by_address = {matrix.data_ptr(): name for name, (_, matrix) in matrices.items()}
        self.packed: dict[str, Packed] = {}

    @property
    def unfinished(self) -> list[str]:
        return [name for name in self._matrices if name not in self.packed]

    def calibrating_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Quantizes the weight for this input first, so that later matrices make up for its error."""
        name, rows = self._by_address.get(weight.data_ptr()), x.reshape(-1, x.shape[-1])
        if name and name not in self.packed and len(rows) >= MIN_TOKENS:
            with torch.autocast(x.device.type, enabled=False):
                self._calibrate(self._with_same_input(name), rows)
        return linear(x, weight, bias)

    def _with_same_input(self, name: str) -> list[str]:
        def kind(each: str) -> tuple[str, int]:
            source = self._matrices[each][0].source
            return source.dtype, source.shape[1]

        parent, _, word = name.rpartition(".")
        names = (f"{parent}.{each}" for each in next((words for words in _SAME_INPUT if word in words), [word]))
        return [
            each for each in names if each in self._matrices and each not in self.packed and kind(each) == kind(name)
        ]

    def _calibrate(self, names: list[str], rows: Tensor) -> None:
        assert self._scheme.group
        steps, matrices = zip(*(self._matrices[name] for name in names), strict=True)
        if found := gptq(weight := torch.cat(matrices), rows, self._scheme.group, TYPES[steps[0].source.dtype]):
            originals, codes, scales = (each.split([len(matrix) for matrix in matrices]) for each in (weight, *found))
            for name, original, packed in zip(names, originals, map(pack_4_bits, codes, scales), strict=True):
                self.store(name, packed)
                norm, change = float(original.norm()), float(original.sub_(self._matrices[name][1]).norm())
                self.packed[name] = packed._replace(error=change / norm if norm else 0)

    def store(self, name: str, packed: Packed) -> None:
        step, matrix = self._matrices[name]
        dequantize(packed, step, self._scheme, matrix)
        self.packed[name] = packed

    def linear_as_served(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Where the profile has 8-bit activations, it rounds them as vLLM does, with a scale for each token."""
        if not self._scheme.packed and weight.data_ptr() in self._by_address:
            scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / (FP8_MAX if self._scheme.floating else 127)
            x = x / scales
            x = (x.to(torch.float8_e4m3fn).float() if self._scheme.floating else x.round()) * scales
        return linear(x, weight, bias)

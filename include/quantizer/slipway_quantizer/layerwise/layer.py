"""Quantizes and packs the matrices of the loaded layer. In the model, each is replaced by what the build holds."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from slipway.planning.builds.layout import Conversion, Scheme
from slipway.planning.builds.texts import FIRST_TOKEN_WEIGHT
from slipway_quantizer.converting.floats import FP8_MAX, Array
from slipway_quantizer.layerwise.experts import first_weight, inner_inputs, is_experts, samples
from slipway_quantizer.layerwise.gptq import Inputs, gptq
from slipway_quantizer.layerwise.stage_files import Packed
from slipway_quantizer.layerwise.streams import InPlaceOfLinear, in_16_bits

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
# Those that take the same input are calibrated as one matrix.
_SAME_INPUT = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


def as_tensor(data: Array, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """It shares the memory."""
    return (data if isinstance(data, Tensor) else torch.from_numpy(np.asarray(data))).view(TYPES[dtype]).view(shape)


def _pack_4_bits(codes: Tensor) -> Tensor:
    """Two to a byte, the first in the low half, each offset by 8."""
    offset = (codes + 8).view(torch.uint8)
    return offset[..., 0::2] | offset[..., 1::2] << 4


def dequantize(packed: Packed, step: Conversion, scheme: Scheme, out: Tensor) -> None:
    """Writes the weight that a loader makes of it, in 32 bits. A CPU's part stays in its cache."""
    stored = as_tensor(packed.data if packed.resident is None else packed.resident, "U8", (len(out), -1)).to(out.device)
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


def _bytes(tensor: Tensor) -> Array:
    return tensor.contiguous().view(torch.uint8).cpu().numpy()


class Layer:
    def __init__(self, scheme: Scheme, matrices: dict[str, tuple[Conversion, Tensor]]) -> None:
        """`matrices` has each one's place in the model, by its module's stored name."""
        self._scheme, self._matrices = scheme, matrices
        self._by_address = {matrix.data_ptr(): name for name, (_, matrix) in matrices.items()}
        self.packed: dict[str, Packed] = {}

    @property
    def unfinished(self) -> list[str]:
        return [name for name in self._matrices if name not in self.packed]

    @contextmanager
    def calibrating(self, module: torch.nn.Module, rows: Tensor) -> Iterator[None]:
        """Within it, each matrix is quantized when its input arrives, so that later ones make up for its error."""
        weights = torch.ones(rows.shape, device=rows.device)
        weights[:, 0] = FIRST_TOKEN_WEIGHT
        of_linear, of_experts = partial(self._calibrating_linear, weights), partial(self._calibrate_experts, weights)
        with in_16_bits(rows.device), InPlaceOfLinear(of_linear), ExitStack() as hooks:
            for experts in filter(is_experts, module.modules()):
                hooks.enter_context(experts.register_forward_pre_hook(of_experts, with_kwargs=True))
            yield

    def _calibrating_linear(self, weights: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        name, rows = self._by_address.get(weight.data_ptr()), x.reshape(1, -1, x.shape[-1])
        if name and name not in self.packed and rows.numel():
            count = rows.shape[1]
            # Where a family sends a matrix only some tokens, their places are not known.
            weights = weights.view(1, -1) if count == weights.numel() else weights.new_ones(1, count)
            self._calibrate([self._with_same_input(name)], Inputs(rows, weights, weights.new_full((1, 1), count)))
        return linear(x, weight, bias)

    def _calibrate_experts(
        self, weights: Tensor, experts: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
    ) -> None:
        x, chosen, *_ = *args, *kwargs.values()
        firsts, seconds = self._names_in(first_weight(experts)), self._names_in(experts.down_proj.data)
        for batch, inputs in samples(experts, x.flatten(0, -2), chosen.flatten(0, -2), weights.flatten()):
            self._calibrate(firsts[batch], inputs)
            self._calibrate(seconds[batch], inner_inputs(experts, batch, inputs))

    def _names_in(self, fused: Tensor) -> list[list[str]]:
        """Each expert's matrices in it, in order."""
        names: list[list[str]] = [[] for _ in range(len(fused))]
        first, size = fused.data_ptr(), fused.nbytes // len(fused)
        for address, name in sorted(self._by_address.items()):
            if 0 <= (expert := (address - first) // size) < len(names):
                names[expert].append(name)
        return names

    def _with_same_input(self, name: str) -> list[str]:
        def kind(each: str) -> tuple[str, int]:
            source = self._matrices[each][0].source
            return source.dtype, source.shape[1]

        parent, _, word = name.rpartition(".")
        names = (f"{parent}.{each}" for each in next((words for words in _SAME_INPUT if word in words), [word]))
        return [
            each for each in names if each in self._matrices and each not in self.packed and kind(each) == kind(name)
        ]

    def _calibrate(self, batch: list[list[str]], inputs: Inputs) -> None:
        """Each item of the batch has its own inputs, and names the matrices that take them."""
        group = self._scheme.group
        assert group
        if all(name in self.packed for names in batch for name in names):
            return
        steps, matrices = zip(*(self._matrices[name] for names in batch for name in names), strict=True)
        with torch.autocast(inputs.x.device.type, enabled=False):
            weight = torch.cat(matrices).unflatten(0, (len(batch), -1))
            codes, scales, is_sound = gptq(weight, inputs, group, TYPES[steps[0].source.dtype])
            rounded = codes.float().unflatten(2, (-1, group)).mul_(scales[..., None]).flatten(2)
            norms = torch.stack([weight.norm(dim=2), weight.sub_(rounded).norm(dim=2)]).cpu().numpy()
        data, scale_bytes = _bytes(_pack_4_bits(codes)), _bytes(scales)
        for item in np.flatnonzero(is_sound.cpu().numpy()).tolist():
            end = 0
            for name in batch[item]:
                step, matrix = self._matrices[name]
                rows = item, slice(end, end := end + step.source.shape[0])
                if name not in self.packed:  # An earlier try may have finished some.
                    matrix.copy_(rounded[rows])
                    norm, change = (float(np.linalg.norm(each[rows])) for each in norms)
                    parts = data[rows].ravel().data, scale_bytes[rows].ravel().data
                    self.packed[name] = Packed(*parts, change / norm if norm else 0)

    def store(self, name: str, packed: Packed) -> None:
        step, matrix = self._matrices[name]
        dequantize(packed, step, self._scheme, matrix)
        self.packed[name] = packed._replace(resident=None)

    def linear_as_served(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Where the profile has 8-bit activations, it rounds them as vLLM does, with a scale for each token."""
        if not self._scheme.packed and weight.data_ptr() in self._by_address:
            scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / (FP8_MAX if self._scheme.floating else 127)
            x = x / scales
            x = (x.to(torch.float8_e4m3fn).float() if self._scheme.floating else x.round()) * scales
        return linear(x, weight, bias)

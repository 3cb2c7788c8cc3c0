"""Quantizes one block of a weight's rows, on any device, in buffers that are reused."""

from typing import NamedTuple

import torch
from torch import Tensor

from slipway.hub.layout import Scheme

_FP8_MAX = 448.0
# Shares of a group's widest scale that 4 bits try. Clipping the outliers buys finer steps for the rest.
_CLIPS = (0.94, 0.88)


class NotFiniteError(Exception):
    pass


class Quantized(NamedTuple):
    scales: Tensor
    squares: Tensor
    """[2]: the sums of the squared errors and of the squared weights."""


def check_finite(values: Tensor) -> None:
    # A sum is one vectorized pass. It can overflow where no value does, so the slow test has the last word.
    if not values.sum().isfinite() and not values.isfinite().all():
        raise NotFiniteError


class Quantizer:
    def __init__(self, scheme: Scheme, elements: int, device: torch.device) -> None:
        self._scheme = scheme
        self._floats = torch.empty(3, elements, device=device)

    def __call__(self, weight: Tensor, out: Tensor) -> Quantized:
        """weight: [rows, K] of any float type. out: its rows' stored bytes, flat."""
        scheme = self._scheme
        width = scheme.group or weight.shape[1]
        x, q, spare = self._floats[:, : weight.numel()].unflatten(1, (-1, width))  # each [groups, width]
        x.copy_(weight.view(-1, width))
        stored_scale = self._choose_scale(x, q, spare, weight.dtype)  # [groups, 1]
        scale = stored_scale.float()
        x.div_(scale)
        if scheme.floating:
            _round_to_fp8(x, q, spare)
        else:
            self._round(x, q)
        norms = torch.stack([torch.sub(x, q, out=spare).norm(dim=1), x.norm(dim=1)])
        self._pack(q.view(-1), spare.view(-1), out)
        return Quantized(stored_scale, norms.mul_(scale.T).double().square_().sum(1))

    def _round(self, x: Tensor, out: Tensor) -> Tensor:
        half = 1 << (self._scheme.bits - 1)
        return torch.round(x, out=out).clamp_(-half, half - 1)

    def _choose_scale(self, x: Tensor, q: Tensor, spare: Tensor, dtype: torch.dtype) -> Tensor:
        high, low = x.amax(1, keepdim=True), x.amin(1, keepdim=True)
        check_finite(torch.stack([high, low]))
        if self._scheme.floating:
            return _storable(torch.maximum(high, -low) / _FP8_MAX, dtype)
        # There is one more step below zero than above, and rounding reaches half a step past each end.
        half = 1 << (self._scheme.bits - 1)
        widest = torch.maximum(high / (half - 0.5), low / -(half + 0.5))
        best = _storable(widest, dtype)
        if self._scheme.bits > 4:
            return best
        least = self._error(x, best, q, spare)
        for clip in _CLIPS:
            scale = _storable(widest * clip, dtype)
            error = self._error(x, scale, q, spare)
            best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
        return best

    def _error(self, x: Tensor, scale: Tensor, q: Tensor, spare: Tensor) -> Tensor:
        scale = scale.float()
        torch.div(x, scale, out=spare)
        error: Tensor = spare.sub_(self._round(spare, q)).norm(dim=1, keepdim=True).mul_(scale)
        return error

    def _pack(self, q: Tensor, spare: Tensor, out: Tensor) -> None:
        if self._scheme.floating:
            out.view(torch.float8_e4m3fn).copy_(q)
        elif self._scheme.bits == 8:
            out.view(torch.int8).copy_(q)
            if self._scheme.packed:
                out.bitwise_xor_(0x80)  # Packed values are offset by 128.
        else:
            # Two to a byte, the first in the low half, each offset by 8.
            pairs = spare.view(torch.int8)[: q.numel()].copy_(q.add_(8)).view(torch.int16)
            out.copy_(pairs.bitwise_or_(pairs >> 4))


def _storable(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded as it will be stored, and never zero, so that a row of zeros divides to zeros."""
    return scale.clamp_min(2**-24 if dtype == torch.float16 else 1e-30).to(dtype)


def _round_to_fp8(x: Tensor, out: Tensor, spare: Tensor) -> None:
    """Round to E4M3's grid by adding and taking away a number so large that the lower bits fall off."""
    torch.clamp(x, -_FP8_MAX, _FP8_MAX, out=out)
    exponent = torch.bitwise_and(out.view(torch.int32), 0x7F800000, out=spare.view(torch.int32))
    magic = exponent.view(torch.float32).clamp_min_(2**-6)
    out.add_(magic, alpha=1.5 * 2**20).sub_(magic, alpha=1.5 * 2**20)

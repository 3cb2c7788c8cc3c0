"""Quantizes one block of a weight's rows, in buffers that are reused.

Every step that decides a stored byte is exact or correctly rounded, so every device stores the same bytes.
Shapes: G groups of W weights, each with one scale. Counted in its group's scale, a weight x is q plus a residue r.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from slipway.hub.layout import Scheme

_FP8_MAX = 448.0
# How far above and below zero a group's extremes may land, by bits. Integers have one more step below. A scale that is
# rounded to bf16 moves them by up to 0.4%, which leaves them short of the next step, so nothing needs clamping.
_REACH = {8: (127.0, 127.9), 4: (7.25, 8.25)}
# Adding this and taking it away leaves 8 bits after the point.
_TO_FIXED_POINT = 1.5 * 2**15
# A CPU takes a block in tiles whose floats stay in its core's own cache.
_CPU_TILE = 1 << 17
_INTEGERS = {2: torch.int16, 4: torch.int32}


class Quantized(NamedTuple):
    scales: Tensor
    squares: Tensor
    """[2]: the sums of the squared errors and of the squared weights. Not finite if any weight is not."""


class Quantizer:
    def __init__(self, scheme: Scheme, block_bytes: int, device: torch.device) -> None:
        self._scheme = scheme
        self._reach = (_FP8_MAX, _FP8_MAX) if scheme.floating else _REACH[scheme.bits]
        self._tile = _CPU_TILE if device.type == "cpu" else block_bytes // 2
        self._floats = torch.empty(block_bytes // 2 * 3, device=device)
        self._unpacked = torch.empty(block_bytes // 2, dtype=torch.uint8, device=device)

    def __call__(self, weight: Tensor, out: Tensor) -> Quantized:
        """weight: [rows, K] of any float type. out: its rows' stored bytes, flat."""
        scheme = self._scheme
        groups = weight.view(-1, scheme.group or weight.shape[1])
        scales = self._span(groups)
        codes = out if scheme.bits == 8 else self._unpacked[: weight.numel()]
        step = scales.float()
        sums = self._round(groups, step, codes.view(torch.float8_e4m3fn if scheme.floating else torch.int8))
        xx, rr = sums[:2].double().square_()
        if scheme.bits == 4:
            scales, rr = _refit(step, xx, rr, sums[2:], weight.dtype)
            # Two to a byte, the first in the low half, each offset by 8.
            pairs = codes.add_(8).view(torch.int16)
            out.copy_(pairs.bitwise_or_(pairs >> 4))
        elif scheme.packed:
            out.bitwise_xor_(0x80)  # Offset by 128.
        return Quantized(scales, torch.stack([rr, xx]).mul_(step).mul_(step).sum(1))

    def _span(self, groups: Tensor) -> Tensor:
        """Scales that just cover each group: [G]."""
        # Positive floats sort as their bits do, and integers compare several times faster than bf16.
        bits = groups.view(_INTEGERS[groups.itemsize])
        extremes, rows = bits.new_empty(2, len(bits)), _rows_in(2 * self._tile, groups)
        negated, sign = self._floats.view(bits.dtype)[: bits[:rows].numel()].view(rows, -1), torch.iinfo(bits.dtype).min
        for tile, high, low in _tiles(rows, bits, *extremes):
            torch.amax(tile, 1, out=high)
            torch.amax(torch.bitwise_xor(tile, sign, out=negated[: len(tile)]), 1, out=low)
        above, below = extremes.view(groups.dtype).float()
        # Not a division, which CUDA turns into this and a CPU does not.
        widest = torch.maximum(above * (1 / self._reach[0]), below * (1 / self._reach[1]))
        return _storable(widest, groups.dtype)

    def _round(self, groups: Tensor, step: Tensor, codes: Tensor) -> Tensor:
        """Writes each q to `codes`. Gives the norms of x and r and, for 4 bits, what `_refit` needs: [5, G]."""
        rows = _rows_in(self._tile, groups)
        x, q, spare = self._floats[: 3 * groups[:rows].numel()].view(3, rows, -1)
        sums = step.new_empty(5, len(groups))
        whole = (groups, step.reciprocal()[:, None], codes.view_as(groups), *sums)
        for tile, inverse, out, x_norm, r_norm, *for_refit in _tiles(rows, *whole):
            if len(tile) < rows:
                x, q, spare = (buffer[: len(tile)] for buffer in (x, q, spare))
            vector_norm(x.copy_(tile).mul_(inverse), dim=1, out=x_norm)
            out.copy_(_round_to_fp8(x, q, spare) if self._scheme.floating else torch.round(x, out=q))
            vector_norm(x.sub_(q), dim=1, out=r_norm)
            if self._scheme.bits == 4:
                _measure_fit(x, q, *for_refit)
        return sums


def _rows_in(elements: int, groups: Tensor) -> int:
    return min(len(groups), max(1, elements // groups.shape[1]))


def _tiles(rows: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _storable(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded as it will be stored. The extra keeps a subnormal one from rounding down, and any from being zero."""
    return scale.add_(2**-24 if dtype == torch.float16 else 1e-30).to(dtype)


def _round_to_fp8(x: Tensor, out: Tensor, spare: Tensor) -> Tensor:
    """Round to E4M3's grid by adding and taking away a number so large that the lower bits fall off."""
    exponent = torch.bitwise_and(x.view(torch.int32), 0x7F800000, out=spare.view(torch.int32))
    magic = exponent.view(torch.float32).clamp_min_(2**-6)
    return torch.add(x, magic, alpha=1.5 * 2**20, out=out).sub_(magic, alpha=1.5 * 2**20)


def _measure_fit(r: Tensor, q: Tensor, rq: Tensor, rqqq: Tensor, qq_norm: Tensor) -> None:
    """Uses up r and q. In fixed point these sums are exact, in whichever order a device adds."""
    torch.sum(r.add_(_TO_FIXED_POINT).sub_(_TO_FIXED_POINT).mul_(q), 1, out=rq)
    torch.sum(r.mul_(q.mul_(q)), 1, out=rqqq)
    vector_norm(q, dim=1, out=qq_norm)


def _refit(step: Tensor, xx: Tensor, rr: Tensor, fit: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The range that fits each group best by least squares weighted with q², and the squared error that it leaves.

    So the largest weights come back truest. Clipping them lowers the plain error, and yet costs the model accuracy.
    """
    rq, rqqq, qq_norm = fit
    scales = _storable(step * (1 + rqqq / (qq_norm * qq_norm).clamp_min_(1)), dtype)
    stretch, qq = scales / step - 1, xx - 2 * rq - rr
    return scales, (rr - stretch * (2 * rq - stretch * qq)).clamp_min_(0)

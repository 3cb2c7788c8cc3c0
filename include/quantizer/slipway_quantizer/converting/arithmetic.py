"""Quantizes one block of a weight's rows, in buffers that are reused.

It uses only what numpy and torch share, as `xp`: numpy on a CPU, where it starts seconds sooner, and torch on a GPU.
Every step that decides a stored byte is exact or correctly rounded, so both store the same bytes.

Shapes: G groups of W weights, each with one scale. Counted in its group's scale, a weight x is q plus a residue r.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from slipway.planning.builds.layout import Scheme
from slipway_quantizer.converting.floats import FP8_MAX, Array, encode_fp8, from_bits, round_to_fp8, to_bits, widen

# How far above and below zero a group's extremes may land, by bits. Integers have one more step below. A scale that is
# rounded to bf16 moves them by up to 0.4%, which leaves them short of the next step, so nothing needs clamping.
_REACH = {8: (127.0, 127.9), 4: (7.25, 8.25)}
# Adding this and taking it away leaves 8 bits after the point.
_TO_FIXED_POINT = 1.5 * 2**15
# A CPU takes a block in tiles whose floats stay in its core's own cache.
_CPU_TILE = 1 << 17


class Quantized(NamedTuple):
    scales: Array
    """Their bits, in the weight's type."""
    squares: Array
    """[2]: the sums of the squared errors and of the squared weights. Not finite if any weight is not."""


class Quantizer:
    def __init__(self, scheme: Scheme, block_bytes: int, xp: Any, device: str = "cpu") -> None:
        self._scheme, self._xp, self._device = scheme, xp, device
        self._reach = (FP8_MAX, FP8_MAX) if scheme.floating else _REACH[scheme.bits]
        most = block_bytes // 2
        self._tile = _CPU_TILE if device == "cpu" else most
        self._floats = xp.empty(3 * most, dtype=xp.float32, device=device)
        self._unpacked = xp.empty(most, dtype=xp.int8, device=device)

    def __call__(self, source: Array, dtype: str, columns: int, out: Array) -> Quantized:
        """source: the bytes of whole rows. out: their stored bytes."""
        scheme, xp = self._scheme, self._xp
        groups = source.view(xp.int32 if dtype == "F32" else xp.int16).reshape(-1, scheme.group or columns)
        codes = out.view(xp.int8) if scheme.bits == 8 else self._unpacked[: 2 * len(out)]
        scales = self._storable(self._span(groups, dtype), dtype)
        step = from_bits(xp, scales, dtype)
        sums = self._round(groups, dtype, 1 / step, codes.reshape(groups.shape))
        if scheme.bits == 4:
            scales = self._refit(step, sums, dtype)
            # Two to a byte, the first in the low half, each offset by 8.
            codes += 8
            pairs = codes.view(xp.int16)
            pairs |= pairs >> 4
            out[...] = pairs
        elif scheme.packed:
            out ^= 0x80  # Offset by 128.
        return Quantized(scales, (xp.asarray(sums[:2], dtype=xp.float64) * step * step).sum(1))

    def _span(self, groups: Array, dtype: str) -> Array:
        """Scales that just cover each group: [G]. Positive floats sort as their bits do."""
        xp, rows = self._xp, _rows_in(2 * self._tile, groups)
        extremes = xp.empty((2, len(groups)), dtype=groups.dtype, device=self._device)
        negated = self._floats.view(groups.dtype)[: rows * groups.shape[1]].reshape(rows, -1)
        sign = xp.iinfo(groups.dtype).min
        for part in _slices(rows, groups):
            tile = groups[part]
            xp.amax(tile, 1, out=extremes[0, part])
            xp.amax(xp.bitwise_xor(tile, sign, out=negated[: len(tile)]), 1, out=extremes[1, part])
        above, below = from_bits(xp, extremes, dtype)
        # Not a division, which CUDA turns into this and a CPU does not.
        return xp.maximum(above * (1 / self._reach[0]), below * (1 / self._reach[1]))

    def _storable(self, scales: Array, dtype: str) -> Array:
        """Rounds scales to the stored type. The addend keeps a tiny scale from rounding down, or to zero."""
        return to_bits(self._xp, scales + (2**-24 if dtype == "F16" else 1e-30), dtype)

    def _round(self, groups: Array, dtype: str, inverse: Array, codes: Array) -> Array:
        """Writes each q to `codes`. Returns each group's sums of r², x² and, for 4 bits, rq, rq³ and q⁴: [5, G]."""
        xp, dot, rows = self._xp, self._xp.linalg.vecdot, _rows_in(self._tile, groups)
        buffers = self._floats[: 3 * rows * groups.shape[1]].reshape(3, rows, -1)
        sums = xp.empty((5, len(groups)), dtype=xp.float32, device=self._device)
        for part in _slices(rows, groups):
            x, q, spare = buffers[:, : part.stop - part.start]
            widen(xp, groups[part], dtype, x)
            x *= inverse[part, None]
            sums[1, part] = dot(x, x)
            if self._scheme.floating:
                round_to_fp8(xp, x, q, spare)
                x -= q
                encode_fp8(xp, q, codes[part], spare)
            else:
                codes[part] = xp.round(x, out=q)
                x -= q
            r = x
            sums[0, part] = dot(r, r)
            if self._scheme.bits == 4:
                # In fixed point these sums are exact, in whichever order a device adds.
                r += _TO_FIXED_POINT
                r -= _TO_FIXED_POINT
                sums[2, part] = dot(r, q)
                r *= q
                q *= q
                sums[3, part], sums[4, part] = dot(r, q), dot(q, q)
        return sums

    def _refit(self, step: Array, sums: Array, dtype: str) -> Array:
        """The range that fits each group best by least squares weighted with q². Updates the sums of r² to match.

        This favours the largest weights. Clipping them would lower the squared error, but make the model less accurate.
        """
        rr, xx, rq, rqqq, qqqq = sums
        scales = self._storable(step * (1 + rqqq / self._xp.clip(qqqq, 1, None)), dtype)
        stretch, qq = from_bits(self._xp, scales, dtype) / step - 1, xx - 2 * rq - rr
        sums[0] = self._xp.clip(rr - stretch * (2 * rq - stretch * qq), 0, None)
        return scales


def _rows_in(elements: int, groups: Array) -> int:
    rows: int = min(len(groups), max(1, elements // groups.shape[1]))
    return rows


def _slices(rows: int, groups: Array) -> Iterator[slice]:
    return (slice(start, min(start + rows, len(groups))) for start in range(0, len(groups), rows))

"""Merges an adapter's updates into one block of a weight's rows, in place.

The sum is taken in 32 bits and rounded to the weight's own type. Shapes: a block is [N, K], and R is a rank.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from slipway.checkpoint.adapter.merge_plan import LowRank, NewRows, Update
from slipway.planning.builds.layout import Conversion
from slipway_quantizer.converting.floats import Array, bits_type, from_bits
from slipway_quantizer.streaming.readers import TensorFile

_TILE = 1 << 17  # Floats that stay in a core's own cache.

# Changes floats [N, K] in place, given which rows of the weight they are, and a spare buffer of their shape.
_Change = Callable[[Array, slice, Array], None]


class Merge:
    """Holds the adapter's tensors for one weight. Several threads may call it at once."""

    def __init__(self, step: Conversion, adapter: TensorFile) -> None:
        self._dtype, (rows, self._columns) = step.source.dtype, step.source.shape
        self._changes = [_load(update, adapter) for update in step.updates]
        whole = any(update.needs_all_rows for update in step.updates)
        self._tile_rows = rows if whole else max(1, _TILE // self._columns)

    def __call__(self, block: memoryview, first_row: int) -> None:
        bits = np.frombuffer(block, bits_type(self._dtype)).reshape(-1, self._columns)
        buffers = np.empty((2, min(self._tile_rows, len(bits)), self._columns), np.float32)
        for start in range(0, len(bits), self._tile_rows):
            tile = bits[start : start + self._tile_rows]
            x, spare = buffers[:, : len(tile)]
            self._widen(tile, x)
            for change in self._changes:
                change(x, slice(first_row + start, first_row + start + len(tile)), spare)
            self._narrow(x, tile)

    def _widen(self, bits: Array, out: Array) -> None:
        if self._dtype == "BF16":
            np.left_shift(bits, 16, out=out.view(np.int32), dtype=np.int32)
        else:
            out[...] = from_bits(np, bits, self._dtype)

    def _narrow(self, x: Array, out: Array) -> None:
        if self._dtype == "BF16":
            # An exact tie rounds up, not to even. That is one sum in 65,536, and saves three passes.
            wide = x.view(np.uint32)
            wide += 0x8000
            np.right_shift(wide, 16, out=out.view(np.uint16), casting="unsafe")
        else:
            out.view(np.float16 if self._dtype == "F16" else np.float32)[...] = x


def _load(update: Update, adapter: TensorFile) -> _Change:
    if isinstance(update, NewRows):
        return partial(_replace_rows, np.array(update.rows), adapter.read(update.values))
    a, b = adapter.read(update.a), adapter.read(update.b) * np.float32(update.scale)
    left, right = (np.ascontiguousarray(a.T), np.ascontiguousarray(b.T)) if update.transposed else (b, a)
    return partial(_add_product, update, left, right, adapter.read(update.magnitude) if update.magnitude else None)


def _add_product(
    update: LowRank, left: Array, right: Array, magnitude: Array | None, x: Array, rows: slice, spare: Array
) -> None:
    x += np.matmul(left[rows], right, out=spare)  # [N, R] by [R, K]
    if magnitude is not None and update.transposed:
        x *= magnitude / np.linalg.norm(x, axis=0)
    elif magnitude is not None:
        x *= (magnitude[rows] / np.sqrt(np.linalg.vecdot(x, x)))[:, None]


def _replace_rows(tokens: Array, values: Array, x: Array, rows: slice, _spare: Array) -> None:
    inside = (tokens >= rows.start) & (tokens < rows.stop)
    x[tokens[inside] - rows.start] = values[inside]

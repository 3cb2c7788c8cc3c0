"""GPTQ's loop over a block of columns as one Triton kernel. The plain loop launches five for each column."""

import triton
import triton.language as tl
from torch import Tensor

from slipway_quantizer.layerwise.gptq import HIGHEST, LOWEST

TILE = 32
_LOWEST, _HIGHEST = tl.constexpr(float(LOWEST)), tl.constexpr(float(HIGHEST))
_TO_INTEGER = tl.constexpr(1.5 * 2**23)  # Adding this and taking it away rounds as torch does, a tie to the even.


def round_block(targets: Tensor, columns: Tensor, steps: Tensor, feedback: Tensor) -> None:
    """As `gptq.round_block`. The first three have contiguous rows, and `targets` and `columns` the same strides."""
    count, block, outputs = targets.shape
    strides = targets.stride(0), steps.stride(0), *feedback.stride()
    kernel[triton.cdiv(outputs, TILE), count](targets, columns, steps, feedback, outputs, *strides, block, TILE)


@triton.jit  # type: ignore[untyped-decorator]
def kernel(  # type: ignore[no-untyped-def]
    targets,
    columns,
    steps,
    feedback,
    outputs,
    matrix_stride,
    steps_stride,
    feedback_stride,
    taker_stride,
    giver_stride,
    block: tl.constexpr,
    tile: tl.constexpr,
):
    """A program holds a block of one matrix, for a tile of its outputs, in registers. It stores only at its end."""
    matrix = tl.program_id(1).to(tl.int64)
    rows, its_outputs = tl.arange(0, block), tl.program_id(0) * tile + tl.arange(0, tile)
    places, inside = rows[:, None] * outputs + its_outputs[None, :], its_outputs[None, :] < outputs
    held = tl.load(targets + matrix * matrix_stride + places, inside, 0.0)
    errors = tl.load(columns + matrix * matrix_stride + places, inside, 0.0)
    step = tl.load(steps + matrix * steps_stride + places, inside, 1.0)
    shares = feedback + matrix * feedback_stride + rows * taker_stride
    for back in range(block):
        row = block - 1 - back
        is_row = rows[:, None] == row
        codes = tl.minimum(tl.maximum(held / step, _LOWEST), _HIGHEST) + _TO_INTEGER - _TO_INTEGER
        errors = tl.where(is_row, errors - codes * step, errors)
        error = tl.sum(tl.where(is_row, errors, 0.0), 0)
        taken = tl.load(shares + row * giver_stride, rows < row, 0.0)[:, None] * error[None, :]
        held = tl.where(is_row, codes, held + taken)
    tl.store(targets + matrix * matrix_stride + places, held, inside)
    tl.store(columns + matrix * matrix_stride + places, errors, inside)

"""GPTQ: rounds a weight's columns one at a time, and has those that are left make up for each one's error.

Shapes: B matrices of one shape, T tokens, N outputs, K inputs, G groups. It is written as LDLQ, which gives the same
result without inverting the Hessian. Groups stay in their places, so the build needs no `g_idx`.
Nothing here waits for a GPU's result, so the host runs ahead of it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

LOWEST, HIGHEST = -8, 7
# Columns are taken in blocks within blocks, so that nearly all the work is in large matrix products.
_OUTER_BLOCK, _CPU_BLOCK, _GPU_BLOCK = 512, 32, 64
_DAMPING = 0.01
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8)

RoundBlock = Callable[[Tensor, Tensor, Tensor, Tensor], None]


class Inputs(NamedTuple):
    x: Tensor
    """[B, T, K]"""
    weights: Tensor
    """[B, T]: how much each token counts."""
    tokens: Tensor
    """[B, 1]: as how many independent tokens they can be trusted."""


class Rounded(NamedTuple):
    codes: Tensor
    """[B, N, K], as 8-bit integers."""
    scales: Tensor
    """[B, N, G]"""
    is_sound: Tensor
    """[B]. False where the inputs were not finite, and then the rest means nothing."""


def hessian(x: Tensor, weights: Tensor) -> Tensor:
    """In 32 bits, since 16 leave it short of positive definite. It is symmetric, so half is computed."""
    count, _, width = x.shape
    tile, tokens_at_once = (256, 1024) if x.is_cpu else (2048, 8192)
    h, starts = x.new_zeros(count, width, width, dtype=torch.float32), range(0, width, tile)
    for part, factors in zip(x.split(tokens_at_once, 1), weights.sqrt().split(tokens_at_once, 1), strict=True):
        tokens = part * factors[..., None]
        for start in starts:
            end = start + tile
            _add_product(h[:, start:end, :end], tokens[..., start:end].mT, tokens[..., :end])
    for start in starts[1:]:
        h[:, :start, start : start + tile] = h[:, start : start + tile, :start].mT
    return h


def gptq(weight: Tensor, inputs: Inputs, group: int, scale_type: torch.dtype) -> Rounded:
    """weight: [B, N, K]"""
    h, width = hessian(inputs.x, inputs.weights), weight.shape[2]
    energy = h.diagonal(0, 1, 2).clone()
    # The fewer tokens there are for each input, the less the Hessian is to be trusted.
    distrust = (10 * width / inputs.tokens).clamp(min=1)
    h.diagonal(0, 1, 2).add_(energy.mean(1, keepdim=True) * _DAMPING * distrust + 1e-12)
    order = energy.argsort()
    torch.gather(_rows(h, order), 2, order[:, None].expand_as(h), out=h)
    lower, failed = torch.linalg.cholesky_ex(h.mT)
    del h
    diagonal, places = lower.diagonal(0, 1, 2).clone(), order.argsort()
    scales = _best_scales(weight, diagonal.square().gather(1, places), group, scale_type)
    feedback = lower.div_(diagonal[:, None]).mT
    codes = round_in_turn(_rows(weight.mT, order), scales.mT.float(), order // group, feedback, *_rounding(weight))
    is_sound = (failed == 0) & diagonal.isfinite().all(1)
    return Rounded(_rows(codes.to(torch.int8), places).mT.contiguous(), scales, is_sound)


def _rounding(weight: Tensor) -> tuple[RoundBlock, int]:
    if weight.is_cpu:
        return round_block, _CPU_BLOCK
    from slipway_quantizer.layerwise import gptq_kernel  # Triton comes only with torch for CUDA.

    return gptq_kernel.round_block, math.gcd(_GPU_BLOCK, weight.shape[2])


def _rows(matrices: Tensor, chosen: Tensor) -> Tensor:
    """Each matrix's own rows `chosen` [B, R]. On a CPU this is several times as fast as `gather`."""
    count, rows, _ = matrices.shape
    firsts = torch.arange(0, count * rows, rows, device=chosen.device)[:, None]
    return matrices.contiguous().flatten(0, 1).index_select(0, (chosen + firsts).flatten()).view(*chosen.shape, -1)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if len(total) == 1:  # A CPU's batched product is slower.
        total[0].addmm_(left[0], right[0])
    else:
        total.baddbmm_(left, right)


def _best_scales(weight: Tensor, importance: Tensor, group: int, scale_type: torch.dtype) -> Tensor:
    """Of a few ranges, the one whose rounding errors cost least. An input's error costs its `importance` [B, K]."""
    best, at_once = [], 1 << (17 if weight.is_cpu else 26)  # A CPU's part stays in its cache.
    importance = importance.view(len(weight), 1, -1, group)
    for rows in weight.split(max(1, at_once // importance.numel()), 1):
        groups = rows.unflatten(2, (-1, group))
        span = torch.maximum(groups.amax(3) / (HIGHEST + 0.25), groups.amin(3) / (LOWEST - 0.25))
        tried = torch.stack([span * shrink for shrink in _SHRINKS]).clamp_(min=2**-24).to(scale_type).float()
        costs = []
        for scales in tried:
            x = groups / scales[..., None]
            x -= x.round().clamp_(LOWEST, HIGHEST)
            costs.append(x.square_().mul_(importance).sum(3))
        best.append(tried.gather(0, (torch.stack(costs) * tried.square()).min(0, keepdim=True).indices)[0])
    return torch.cat(best, 1).to(scale_type)


def round_in_turn(
    columns: Tensor, scales: Tensor, groups: Tensor, feedback: Tensor, round_block: RoundBlock, block_size: int
) -> Tensor:
    """From the last column, which has the most energy, to the first. Returns the integers, as floats.

    `columns` [B, K, N] become their errors. `groups` [B, K] says which of the `scales` [B, G, N] each one has.
    `feedback[b, i, j]` is how much of column j's error column i takes on.
    """
    targets, scales = columns.clone(), scales.contiguous()
    for end in range(columns.shape[1], 0, -_OUTER_BLOCK):
        low = max(0, end - _OUTER_BLOCK)
        steps = _rows(scales, groups[:, low:end]).split(block_size, 1)
        for start in reversed(range(low, end, block_size)):
            block, its_steps = slice(start, start + block_size), steps[(start - low) // block_size]
            round_block(targets[:, block], columns[:, block], its_steps, feedback[:, block, block])
            if start > low:
                _add_product(targets[:, low:start], feedback[:, low:start, block], columns[:, block])
        if low:
            _add_product(targets[:, :low], feedback[:, :low, low:end], columns[:, low:end])
    return targets


def round_block(targets: Tensor, columns: Tensor, steps: Tensor, feedback: Tensor) -> None:
    """`targets` are the columns with what they must make up for so far, and become the integers."""
    rows = zip(*(each.split(1, 1) for each in (targets, columns, steps, feedback)), strict=True)
    for row, (target, column, step, shares) in reversed(list(enumerate(rows, 1))):
        target.baddbmm_(shares[..., row:], columns[:, row:]).div_(step).round_().clamp_(LOWEST, HIGHEST)
        column.addcmul_(target, step, value=-1)

"""GPTQ: rounds a weight's columns one at a time, and has those that are left make up for each one's error.

Shapes: T tokens, N outputs, K inputs, G groups. It is written as LDLQ, which gives the same result without inverting
the Hessian. Groups stay in their places, so the build needs no `g_idx`.
"""

import torch
from torch import Tensor

_LOWEST, _HIGHEST = -8, 7
_BLOCKS = (512, 32)
"""Columns are taken in blocks within blocks, so that nearly all the work is in large matrix products."""
_TILE = 256
_TOKENS_AT_ONCE = 1024
_DAMPING = 0.01
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8)


def hessian(x: Tensor) -> Tensor:
    """x: [T, K]. In 32 bits, since 16 leave it short of positive definite. It is symmetric, so half is computed."""
    h = x.new_zeros(x.shape[1], x.shape[1], dtype=torch.float32)
    starts = range(0, len(h), _TILE)
    for tokens in map(Tensor.float, x.split(_TOKENS_AT_ONCE)):
        for start in starts:
            h[start : start + _TILE, : start + _TILE].addmm_(
                tokens[:, start : start + _TILE].T, tokens[:, : start + _TILE]
            )
    for start in starts:
        h[:start, start : start + _TILE] = h[start : start + _TILE, :start].T
    return h


def gptq(weight: Tensor, x: Tensor, group: int, scale_type: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """Returns the integers [N, K] and their scales [N, G], or None if the inputs x [T, K] are not finite."""
    h = hessian(x)
    energy = h.diagonal().clone()
    # The fewer tokens there are for each input, the less the Hessian is to be trusted.
    h.diagonal().add_(energy.mean() * _DAMPING * max(1, 10 * len(h) / len(x)) + 1e-12)
    order = energy.argsort()
    torch.gather(h.index_select(0, order), 1, order.expand_as(h), out=h)
    lower, failed = torch.linalg.cholesky_ex(h.T)
    del h
    if failed or not lower.diagonal().isfinite().all():
        return None
    importance = torch.empty_like(energy).index_copy_(0, order, lower.diagonal().square())
    scales = _best_scales(weight, importance, group, scale_type)
    feedback = lower.div_(lower.diagonal().clone()).T
    columns = weight.T.contiguous().index_select(0, order)
    by_group = scales.T.float().contiguous().unbind()
    steps = [by_group[index] for index in (order // group).tolist()]
    codes = columns.clone()
    _round_in_turn(codes, columns, steps, feedback, _BLOCKS)
    return codes.to(torch.int8).index_select(0, order.argsort()).T.contiguous(), scales


def _best_scales(weight: Tensor, importance: Tensor, group: int, scale_type: torch.dtype) -> Tensor:
    """Of a few ranges, the one whose rounding errors cost least. `importance` [K] is what each input's error costs."""
    best, at_once = [], 1 << (17 if weight.is_cpu else 26)  # A CPU's part stays in its cache.
    for rows in weight.split(max(1, at_once // weight.shape[1])):
        groups = rows.unflatten(1, (-1, group))
        span = torch.maximum(groups.amax(2) / (_HIGHEST + 0.25), groups.amin(2) / (_LOWEST - 0.25))
        tried = torch.stack([(span * shrink).clamp(min=2**-24).to(scale_type).float() for shrink in _SHRINKS])
        costs = []
        for scales in tried:
            x = groups / scales[..., None]
            x -= x.round().clamp_(_LOWEST, _HIGHEST)
            costs.append(x.square_().mul_(importance.view(-1, group)).sum(2) * scales.square())
        best.append(tried.gather(0, torch.stack(costs).min(0, keepdim=True).indices)[0])
    return torch.cat(best).to(scale_type)


def _round_in_turn(
    targets: Tensor, columns: Tensor, steps: list[Tensor], feedback: Tensor, blocks: tuple[int, ...]
) -> None:
    """From the last column, which has the most energy, to the first. Each argument has a row for each column.

    `targets` are the columns with what they must make up for so far, and become the integers. `columns` become their
    errors. `feedback[i, j]` is how much of column j's error column i takes on.
    """
    if not blocks:
        for row in reversed(range(len(columns))):
            target, step = targets[row], steps[row]
            target.addmv_(columns[row + 1 :].T, feedback[row, row + 1 :]).div_(step).round_().clamp_(_LOWEST, _HIGHEST)
            columns[row].addcmul_(target, step, value=-1)
        return
    for end in range(len(columns), 0, -blocks[0]):
        block = slice(start := max(0, end - blocks[0]), end)
        _round_in_turn(targets[block], columns[block], steps[block], feedback[block, block], blocks[1:])
        targets[:start].addmm_(feedback[:start, block], columns[block])

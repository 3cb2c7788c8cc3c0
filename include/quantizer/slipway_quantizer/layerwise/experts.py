"""The tokens that a layer's experts are calibrated on: each one's own, and a sample of the others.

A router may send an expert few tokens of the calibration text, or none.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from slipway.planning.builds.estimates import EXPERT_BATCH_FLOATS
from slipway_quantizer.layerwise.gptq import Inputs

_FEWEST_SHOWN = 1024
_OTHERS_WORTH = 256
"""Together, the tokens that were not sent to an expert weigh at most as much as this many of its own."""


def is_experts(module: Any) -> bool:
    """transformers gives this attribute to the modules that hold a layer's experts as one tensor."""
    return hasattr(module, "has_gate")


def first_weight(experts: Any) -> Tensor:
    weight: Tensor = experts.gate_up_proj if experts.has_gate else experts.up_proj
    return weight.data


def inner_inputs(experts: Any, batch: slice, inputs: Inputs) -> Inputs:
    """What the second matrices get."""
    product = inputs.x @ first_weight(experts)[batch].mT
    return inputs._replace(x=experts._apply_gate(product) if experts.has_gate else experts.act_fn(product))


def samples(experts: Any, x: Tensor, chosen: Tensor, token_weights: Tensor) -> Iterator[tuple[slice, Inputs]]:
    """For as many experts at once as memory allows. x: [T, K]. chosen: [T, k], the router's choices."""
    count, (_, outputs, width) = len(experts.down_proj), first_weight(experts).shape
    shown = min(len(x), max(_FEWEST_SHOWN, 2 * chosen.numel() // count))
    floats_each = 3 * width * width + 4 * outputs * width + 3 * shown * max(width, outputs)
    # Loading took room for two more copies of the weights, which is free again.
    at_once = max(1, max(EXPERT_BATCH_FLOATS, 2 * count * outputs * width) // floats_each)
    luck = torch.rand(len(x), generator=torch.Generator().manual_seed(0)).to(x.device)
    for start in range(0, count, at_once):
        numbers = torch.arange(start, end := min(start + at_once, count), device=x.device)
        is_own = (chosen == numbers[:, None, None]).any(2)
        rows = (is_own + luck).topk(shown).indices
        is_own = is_own.gather(1, rows)
        weights = torch.where(is_own, 1, (_OTHERS_WORTH / (~is_own).sum(1, keepdim=True)).clamp(max=1))
        tokens = weights.sum(1, keepdim=True).square() / weights.square().sum(1, keepdim=True)  # By Kish's rule.
        yield slice(start, end), Inputs(x[rows], weights * token_weights[rows], tokens)

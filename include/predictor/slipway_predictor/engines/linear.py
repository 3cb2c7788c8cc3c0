"""Matrix products for the fast path."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Linear = Callable[[Tensor], Tensor]

_FP16_MAX = 65504


def linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """On x86, FBGEMM keeps the weights in 16 bits and computes in 32, which halves what each step reads."""
    if weight.is_cpu and "fbgemm" in torch.backends.quantized.supported_engines and weight.abs().max() < _FP16_MAX:
        try:
            with warnings.catch_warnings(action="ignore"):
                packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
                product = torch.ops.quantized.linear_dynamic_fp16.default
                product(weight[:1], packed)
        except (AttributeError, RuntimeError):
            pass  # These operators are deprecated.
        else:
            return lambda x: product(x, packed)
    return partial(torch.nn.functional.linear, weight=weight, bias=bias)

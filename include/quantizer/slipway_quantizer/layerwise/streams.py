"""Forward passes that advance one layer at a time, so that they can share one layer's weights.

Each is the model's own forward pass, paused before every layer. So nothing here knows how a family calls its layers.
"""

from collections.abc import Callable
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor
from torch.overrides import TorchFunctionMode

from slipway_quantizer.layerwise.model import HollowModel


def add_pauses(model: HollowModel) -> None:
    """Before each layer, and after the last."""

    def pause(*_: object) -> None:
        parent = getcurrent().parent
        assert parent is not None
        parent.switch()

    for layer in model.layers:
        layer.register_forward_pre_hook(pause)
    model.layers[-1].register_forward_hook(pause)


class Stream:
    def __init__(self, model: HollowModel, tokens: Tensor) -> None:
        """Runs up to the first layer."""
        self.tokens = tokens
        self._pass = greenlet(lambda: model.module(input_ids=tokens, use_cache=False).logits)
        self._pass.switch()

    def advance(self) -> None:
        """Runs one layer."""
        self._pass.switch()

    def logits(self) -> Tensor:
        logits: Tensor = self._pass.switch()
        return logits

    def close(self) -> None:
        self._pass.throw()


class InPlaceOfLinear(TorchFunctionMode):
    """Has another function do each `linear(input, weight, bias)`."""

    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self._linear = linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is torch.nn.functional.linear and len(args) > 1 else func)(*args, **kwargs or {})


def in_16_bits(device: torch.device) -> torch.autocast:
    """bf16 is twice as fast where the hardware has it, and many times slower where not."""
    kind = device.type
    has_it = torch.cuda.is_bf16_supported(False) if kind == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(kind, torch.bfloat16, enabled=has_it, cache_enabled=False)

"""The embedding and the head, which can each be larger than a layer. Neither is ever held in 32 bits, or for long."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_ROWS_AT_ONCE = 2048


class VocabularyMatrix(TorchFunctionMode):
    """While it is entered, the module looks rows up in the stored weight, or multiplies by it a part at a time."""

    def __init__(self, module: Any, stored: Tensor, device: str) -> None:
        super().__init__()
        self._stored: Tensor | None = stored
        # It takes no memory. A family that uses the weight in another way gets NaN, which the catalog's trial notices.
        self._placeholder = torch.full((), torch.nan, device=device).expand(stored.shape)
        module.weight = torch.nn.Parameter(self._placeholder, requires_grad=False)

    def __exit__(self, *error: Any) -> None:
        self._stored = None
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_ours = (
            func in (functional.embedding, functional.linear) and args[1].data_ptr() == self._placeholder.data_ptr()
        )
        if not is_ours or self._stored is None:
            return func(*args, **kwargs or {})
        x = args[0]
        if func is functional.embedding:
            return self._stored[x.cpu()].to(self._placeholder)
        logits = torch.cat([x @ rows.to(x).T for rows in self._stored.split(_ROWS_AT_ONCE)], -1)
        return logits if len(args) < 3 or args[2] is None else logits.add_(args[2])

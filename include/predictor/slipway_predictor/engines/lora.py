"""An adapter's build, as the torch engine applies it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from slipway.storage.formats import ADAPTER_WEIGHTS

Lora = Mapping[str, tuple[Tensor, Tensor]]
"""A and B, by the name of the module to whose output it adds B A x. The scale is in B."""


def read_lora(folder: Path) -> Lora:
    """The file is mapped, so an adapter that nobody calls takes no memory."""
    tensors = safetensors.torch.load_file(folder / ADAPTER_WEIGHTS)
    modules = (name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight"))
    return {
        module.removeprefix("base_model.model."): (
            tensors[f"{module}.lora_A.weight"],
            tensors[f"{module}.lora_B.weight"],
        )
        for module in modules
    }


@contextmanager
def hooked(model: Any, lora: Lora) -> Iterator[None]:
    with ExitStack() as hooks:
        for name, (a, b) in lora.items():
            add = partial(_add, a.to(model.device, model.dtype), b.to(model.device, model.dtype))
            hooks.enter_context(model.get_submodule(name).register_forward_hook(add))
        yield


def _add(a: Tensor, b: Tensor, _module: object, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + inputs[0] @ a.T @ b.T

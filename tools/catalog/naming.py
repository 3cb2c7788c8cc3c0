"""How a family's tensors are named in memory and on disk. Random values tell which is which."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from slipway.checkpoint.family.names import split_suffix


def pattern_of(name: str) -> str:
    name = re.sub(r"\.\d+\.", ".{layer}.", name, count=1)
    return re.sub(r"(?<=\.experts)\.\d+\.", ".{expert}.", name, count=1)


def stored_tensors(model: Any) -> dict[str, torch.Tensor]:
    """What `save_pretrained` would write."""
    return dict(revert_weight_conversion(model, model.state_dict()))


class Naming:
    def __init__(self, model: Any, *, is_multimodal: bool) -> None:
        memory, stored = model.state_dict(), stored_tensors(model)
        self._by_values = {_values(tensor): name for name, tensor in stored.items()}
        self.stored_names: dict[str, str] = {}
        """By the name in memory, for each tensor that is stored as it is."""
        self.fused_experts: dict[str, list[str]] = {}
        for name, tensor in memory.items():
            if name in stored and _values(stored[name]) == _values(tensor):
                self.stored_names[name] = name
            elif found := self._by_values.get(_values(tensor)):
                self.stored_names[name] = found
            elif tensor.ndim == 3 and (parts := self._parts(tensor[0])):
                self.fused_experts[pattern_of(name)] = parts
        self.towers = sorted(set(self._towers(model))) if is_multimodal else []

    def is_text(self, name: str) -> bool:
        return set(self.towers).isdisjoint(name.split("."))

    def renames(self) -> dict[str, str]:
        pairs = {
            pattern_of(name): pattern_of(stored) for name, stored in self.stored_names.items() if self.is_text(name)
        }
        modules = {split_suffix(name)[0] for name in pairs if name.endswith(".weight")}
        return {
            name.removesuffix(".weight"): stored.removesuffix(".weight")
            for name, stored in pairs.items()
            if name != stored and not (name.endswith(".bias") and split_suffix(name)[0] in modules)
        }

    def _parts(self, expert: torch.Tensor) -> list[str]:
        for count in (1, 2):
            names = [self._by_values.get(_values(rows), "") for rows in expert.chunk(count)]
            if all(".experts.0." in name and name.endswith(".weight") for name in names):
                return [pattern_of(name).removesuffix(".weight") for name in names]
        return []

    def _towers(self, model: Any) -> Iterator[str]:
        """The modules beside the language model that a text does not pass through, by both of their names."""
        called: set[str] = set()
        hooks = [
            module.register_forward_pre_hook(lambda *_, name=name: called.add(name))
            for name, module in model.named_modules()
        ]
        model(input_ids=torch.arange(5, 9)[None])
        for hook in hooks:
            hook.remove()
        used = {word for name in called for word in name.split(".")}
        for name in model.state_dict():
            if (
                not any(name.startswith(f"{each}.") for each in called if each.count(".") > 1)
                and name.rpartition(".")[0] not in called
            ):
                for spelling in (name, self.stored_names.get(name, name)):
                    yield from [word for word in spelling.split(".")[:-1][:2] if word not in used][:1]


def _values(tensor: torch.Tensor) -> tuple[tuple[int, ...], int]:
    return tuple(tensor.shape), hash(tensor.detach().float().numpy().tobytes())

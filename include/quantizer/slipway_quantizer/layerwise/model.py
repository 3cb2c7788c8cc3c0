"""transformers' own model, which holds only the weights that it has just been given.

The embedding and the head can each be larger than a layer, so neither is held whole.
"""

from collections.abc import Callable, Mapping
from typing import Any

import accelerate
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from slipway.checkpoint.reader import Checkpoint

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


class HollowModel:
    def __init__(self, model_class: Any, config: Any, checkpoint: Checkpoint, device: str) -> None:
        assert checkpoint.architecture
        assert checkpoint.dimensions
        self._architecture, self._device = checkpoint.architecture, device
        with accelerate.init_empty_weights(include_buffers=False):
            # Eager experts multiply one matrix at a time, where measuring can round each one's input.
            self.module = model_class._from_config(config, dtype=torch.float32, experts_implementation="eager").eval()
        for each in self.module.modules():
            for name, buffer in each.named_buffers(recurse=False):
                setattr(each, name, buffer.to(device))
        # A model takes the device of its first parameter for its own, and that may be a tower's.
        for name in [name for name, _ in self.module.named_parameters() if self._architecture.in_tower(name)]:
            owner, _, attribute = name.rpartition(".")
            setattr(self.module.get_submodule(owner), attribute, torch.nn.Parameter(torch.empty(0, device=device)))
        stacks = [
            module
            for name, module in self.module.named_modules()
            if isinstance(module, torch.nn.ModuleList)
            and len(module) == checkpoint.dimensions.layers
            and not self._architecture.in_tower(name)
        ]
        self.layers = list(max(stacks, key=lambda stack: len(list(stack.parameters()))))
        self._conversions = get_model_conversion_mapping(self.module)
        self._memory_names = {stored: name for name, stored in self._architecture.renames.items()}
        self._fused = {
            part: (name, place, len(parts))
            for name, parts in self._architecture.fused_experts.items()
            for place, part in enumerate(parts)
        }

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """By their stored names. transformers renames and joins them as it does for a whole checkpoint."""
        options = LoadStateDictConfig(
            device_map={"": self._device}, dtype=torch.float32, weight_mapping=self._conversions
        )
        loading, _ = convert_and_load_state_dict_in_model(self.module, dict(tensors), options)
        if problems := loading.conversion_errors or loading.mismatched_keys:
            raise ValueError(f"transformers could not load {next(iter(problems))}")

    def matrix(self, stored_name: str) -> Tensor:
        """The part of a loaded parameter that holds a stored weight."""
        pattern, numbers = self._architecture.pattern(stored_name)
        if fused := self._fused.get(module := pattern.removesuffix(".weight")):
            name, place, parts = fused
            experts: Tensor = self.module.get_parameter(name.format_map(numbers)).data
            return experts[numbers["expert"]].chunk(parts)[place]
        weight: Tensor = self.module.get_submodule(
            self._memory_names.get(module, module).format_map(numbers)
        ).weight.data
        return weight


def unload(module: Any) -> None:
    for each in module.modules():
        for name, parameter in each.named_parameters(recurse=False):
            setattr(each, name, torch.nn.Parameter(parameter.to("meta"), requires_grad=False))

"""Experts that were saved as one tensor, as transformers holds them in memory."""

from collections.abc import Iterator
from dataclasses import replace

from slipway.checkpoint.family.architectures import Architecture
from slipway.checkpoint.family.dimensions import Dimensions
from slipway.checkpoint.family.names import Names
from slipway.checkpoint.weights.files import WeightFile
from slipway.checkpoint.weights.tensors import Tensor


def split_experts(file: WeightFile, names: Names, architecture: Architecture, dimensions: Dimensions) -> WeightFile:
    """The same bytes, listed as a tensor for each expert. Only those can be quantized."""

    def split(tensor: Tensor) -> Iterator[Tensor]:
        pattern, numbers = architecture.pattern((len(tensor.shape) == 3 and names.stored(tensor.name)) or "")
        parts = architecture.fused_experts.get(pattern)
        if not parts or tensor.shape[0] != dimensions.experts or tensor.shape[1] % len(parts):
            yield tensor
            return
        experts, rows, columns = tensor.shape
        for expert in range(experts):
            for part in parts:
                name = f"{part.format(expert=expert, **numbers)}.weight"
                yield Tensor(name, tensor.dtype, (rows // len(parts), columns))

    if all(len(tensor.shape) != 3 for tensor in file.tensors):
        return file
    return replace(file, tensors=[part for tensor in file.tensors for part in split(tensor)])

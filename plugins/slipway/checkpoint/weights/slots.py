"""Gives each tensor of a repo its place in the model, and refuses what plainly does not fit.

It checks only what the catalog found true of every config of the family. `inspect` asks transformers about the rest.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from slipway.checkpoint.family.architectures import Architecture, Role
from slipway.checkpoint.family.dimensions import Dimensions
from slipway.checkpoint.family.names import Names, split_suffix
from slipway.checkpoint.weights.quantized import is_companion, unpacked
from slipway.checkpoint.weights.tensors import FLOATS, Tensor
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import list_first

SAME_SAVE = "Upload the config and the weights from one `save_pretrained`."


@dataclass(frozen=True)
class Slot:
    """A tensor that the model expects: its name, role and shape."""

    name: str
    role: Role
    shape: tuple[int, ...]
    required: bool = True
    pattern: str = ""
    """The name with {layer} and {expert} in place of its numbers."""
    layer: int = -1


def is_old_buffer(name: str) -> bool:
    """Old versions of transformers saved these, and new ones compute them."""
    return name.endswith(("inv_freq", "masked_bias", ".attn.bias", ".attention.bias"))


def fill_slots(
    repo: str, tensors: list[Tensor], architecture: Architecture, dimensions: Dimensions, *, compressed: bool = False
) -> dict[str, Slot]:
    """The slot of each tensor that has one, by the tensor's name in the repo."""
    floats = {each.name: unpacked(each, {}) if compressed else each for each in tensors if not is_companion(each.name)}
    slots = place_tensors(repo, floats, architecture, dimensions)
    check_slots(repo, slots.values(), architecture, dimensions, compressed=compressed)
    return slots


def place_tensors(
    repo: str, tensors: Mapping[str, Tensor], architecture: Architecture, dimensions: Dimensions
) -> dict[str, Slot]:
    """`tensors` has the floats that each of the repo's tensors stands for, by its name."""
    names, slots = Names(architecture, tensors), {}
    # Where no option adds a module, one that the catalog lacks is of no use to the model.
    knows_all = not architecture.optional and not architecture.text_type
    for key, tensor in tensors.items():
        name: str | None = tensor.name
        pattern, numbers = architecture.pattern(tensor.name)
        module, suffix = split_suffix(pattern)
        if module not in architecture.modules:  # A large model has 100,000 tensors, and most need no more than that.
            pattern, numbers = architecture.pattern((name := names.stored(tensor.name)) or "")
            module, suffix = split_suffix(pattern)
        layer = numbers.get("layer", -1)
        if not name or is_old_buffer(name) or 0 <= layer - dimensions.layers < dimensions.extra_layers:
            continue
        if module in architecture.modules and tensor.dtype not in FLOATS and pattern not in architecture.parameters:
            message = f"{key} in {repo} is {tensor.dtype}, as in a model that is quantized already."
            raise SlipwayError(Code.UNSUPPORTED_WEIGHTS, message, "Submit the original weights, in bf16, fp16 or fp32.")
        if module in architecture.modules and suffix in ("weight", "bias"):
            role = architecture.modules[module][0] if suffix == "weight" else Role.KEPT
        elif pattern in architecture.parameters or not knows_all:
            role = Role.UNQUANTIZED if suffix == "weight" and len(tensor.shape) == 2 else Role.KEPT
        else:
            continue
        slots[key] = Slot(name, role, tensor.shape, pattern=pattern, layer=layer)
    return _with_embedding(slots, architecture) if dimensions.tied else slots


def _with_embedding(slots: dict[str, Slot], architecture: Architecture) -> dict[str, Slot]:
    """With tied embeddings, some savers keep only the head."""
    keys = {slot.name: key for key, slot in slots.items()}
    embedding, head = f"{architecture.embedding}.weight", keys.get(f"{architecture.head}.weight")
    if head and embedding not in keys:
        slots[head] = Slot(embedding, Role.KEPT, slots[head].shape, pattern=embedding)
    return slots


def check_slots(
    repo: str, slots: Iterable[Slot], architecture: Architecture, dimensions: Dimensions, *, compressed: bool = False
) -> None:
    present: set[str] = set()
    layers, unlike = set(), dict[object, Slot]()
    for slot in slots:
        if slot.name in present:
            message = f"{repo} holds {slot.name} twice, under different names."
            raise SlipwayError(Code.INCONSISTENT_REPO, message, SAME_SAVE)
        present.add(slot.name)
        layers.add(slot.layer)
        unlike[slot.pattern, slot.shape] = slot
    for slot in unlike.values():
        _check_shape(repo, slot, _sizes(slot.pattern, architecture), dimensions, compressed=compressed)
    if (depth := max(layers, default=-1) + 1) not in (0, dimensions.layers):
        message = f"The weights of {repo} have {depth} layers, but config.json says {dimensions.layers}."
        raise SlipwayError(Code.INCONSISTENT_REPO, message, SAME_SAVE)
    if missing := [name for name in _required(architecture, dimensions) if name not in present]:
        message = f"The weights of {repo} lack {list_first(missing)}, which a {architecture.title} model needs."
        raise SlipwayError(Code.INCOMPLETE_REPO, message, SAME_SAVE)


def _sizes(pattern: str, architecture: Architecture) -> list[str]:
    module, suffix = split_suffix(pattern)
    return list(architecture.modules[module][1:]) if suffix == "weight" and module in architecture.modules else []


def _check_shape(repo: str, slot: Slot, sizes: list[str], dimensions: Dimensions, *, compressed: bool) -> None:
    if compressed and slot.role is not Role.KEPT:
        sizes = [*sizes[:1], *("?" for _ in sizes[1:])]  # Packing hides the number of inputs.
    found = [*slot.shape, *(0 for _ in sizes)]
    expected = [found[axis] if size == "?" else getattr(dimensions, size) for axis, size in enumerate(sizes)]
    if sizes and tuple(expected) != slot.shape:
        message = f"{slot.name} in {repo} is {list(slot.shape)}, but config.json calls for {expected}."
        raise SlipwayError(Code.INCONSISTENT_REPO, message, SAME_SAVE)


def _required(architecture: Architecture, dimensions: Dimensions) -> Iterator[str]:
    for pattern in architecture.modules:
        if pattern in architecture.optional or (pattern == architecture.head and dimensions.tied):
            continue
        suffixes = ("weight", "bias") if pattern.endswith(tuple(architecture.biased)) else ("weight",)
        for layer in range(dimensions.layers if "{layer}" in pattern else 1):
            for expert in range(dimensions.experts if "{expert}" in pattern else 1):
                yield from (f"{pattern.format(layer=layer, expert=expert)}.{suffix}" for suffix in suffixes)

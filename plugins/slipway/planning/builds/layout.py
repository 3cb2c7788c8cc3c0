"""A build's layout: which tensors it holds, in what form, and which Linear layers stay unquantized."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from slipway.checkpoint.adapter.merge_plan import Update
from slipway.checkpoint.chat_template import read_chat_template
from slipway.checkpoint.family.architectures import Architecture, Role
from slipway.checkpoint.family.names import without_wrappers
from slipway.checkpoint.reader import Checkpoint
from slipway.checkpoint.weights.quantized import input_group
from slipway.checkpoint.weights.slots import Slot
from slipway.checkpoint.weights.tensors import Tensor
from slipway.core.errors import Code, SlipwayError
from slipway.planning.builds.recipe import Recipe
from slipway.planning.builds.texts import calibration_digest
from slipway.planning.plan import CalibrationSuite
from slipway.submission.model import Profile

_GROUPS = (128, 64, 32)  # All that vLLM's kernels take.
_BYTES_PER_GPU = 32e9  # Not a setting, since a build must be the same on every platform.


def ignore_list(architecture: Architecture, slots: Mapping[str, Slot]) -> list[str]:
    """It matches the ends of names, since transformers and vLLM each put their own prefixes before them."""
    roles = {slot.pattern.removesuffix(".weight"): slot.role for slot in slots.values()}
    in_memory = {stored: name for name, stored in architecture.renames.items()}

    def spellings(quantized: bool) -> set[str]:
        chosen = [name for name, role in roles.items() if role is not Role.KEPT and role.quantized == quantized]
        return {spelling for name in chosen for spelling in (name, in_memory.get(name, name))}

    quantized = spellings(quantized=True)
    endings = {
        _shortest_ending(name, quantized)
        for name in spellings(quantized=False) - {architecture.head, "lm_head"}
        if not architecture.in_tower(name)
    }
    return [
        *sorted({"lm_head", architecture.head}),  # vLLM calls every model's head lm_head.
        *(["re:.*\\.lm_head$"] if architecture.towers and "lm_head" not in endings else []),
        *(f"re:.*\\.{ending}$" for ending in sorted(endings)),
        *(f"re:(.*\\.)?{tower}(\\..*)?$" for tower in architecture.towers),
    ]


def _shortest_ending(name: str, quantized: set[str]) -> str:
    """A regular expression for as much of the name as tells it from every quantized one."""
    parts = name.split(".")
    endings = (".".join(parts[start:]) for start in range(len(parts) - 1, 0, -1))
    ending = next((each for each in endings if not any(other.endswith(f".{each}") for other in quantized)), name)
    return re.sub(r"\\{(layer|expert)\\}", r"\\d+", re.escape(ending))


@dataclass(frozen=True)
class Scheme:
    """A compressed-tensors scheme: symmetric, with one scale for each row or for each `group` of it."""

    format: str
    bits: int
    group: int | None = None
    is_narrowed: bool = False
    """A larger group would divide every width too."""

    @property
    def packed(self) -> bool:
        return self.format == "pack-quantized"

    @property
    def floating(self) -> bool:
        return self.format == "float-quantized"

    def tensors(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The quantized weight, and its scales."""
        rows, columns = weight.shape
        scales = Tensor(f"{weight.name}_scale", weight.dtype, (rows, columns // (self.group or columns)))
        if self.packed:
            return Tensor(f"{weight.name}_packed", "I32", (rows, columns * self.bits // 32)), scales
        return Tensor(weight.name, "F8_E4M3" if self.floating else "I8", weight.shape), scales

    def describe(self, ignore: list[str]) -> dict[str, Any]:
        numbers = {"num_bits": self.bits, "type": "float" if self.floating else "int", "symmetric": True}
        strategy = "group" if self.group else "channel"
        group = {
            "targets": ["Linear"],
            "format": self.format,
            "weights": numbers | {"strategy": strategy, "group_size": self.group, "dynamic": False},
            "input_activations": None if self.packed else numbers | {"strategy": "token", "dynamic": True},
        }
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": self.format,
            "config_groups": {"group_0": group},
            "ignore": ignore,
        }


@dataclass(frozen=True)
class Conversion:
    """What becomes of one source tensor."""

    source: Tensor
    stored: Tensor | None
    """None if the model does not use the tensor, which is then left out."""
    scales: Tensor | None = None
    updates: Sequence[Update] = ()
    """What an adapter changes in it first."""
    is_run: bool = True
    """False in a tower for images or sound. Some of those hold infinite bounds, and the quantizer runs only text."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.stored, self.scales) if tensor)


@dataclass(frozen=True)
class Layout:
    checkpoint: Checkpoint
    profile: Profile
    """The profile that is used. It is `none` if the checkpoint cannot be quantized."""
    scheme: Scheme | None
    conversions: dict[str, list[Conversion]]
    """For each source file, its tensors in file order."""
    calibrated: bool = False
    suite: CalibrationSuite | None = None
    """If it is calibrated, this comes before the package's text."""

    @cached_property
    def recipe(self) -> Recipe:
        checkpoint, scheme = self.checkpoint, self.scheme
        return Recipe(
            commit=checkpoint.submitted.commit,
            profile=self.profile,
            base_commit=checkpoint.repo.commit if checkpoint.adapter else None,
            repairs=tuple(sorted({repair.code for repair in checkpoint.repairs})),
            calibration=calibration_digest(read_chat_template(checkpoint), self.suite) if self.calibrated else None,
            narrow_group=scheme.group if scheme and scheme.is_narrowed and not checkpoint.has_experts else None,
        )

    def config(self) -> dict[str, Any]:
        config = {key: value for key, value in self.checkpoint.config.items() if key != "auto_map"}
        if architecture := self.checkpoint.architecture:
            config["architectures"] = [architecture.class_name]
        if architecture and self.scheme:
            config["quantization_config"] = self.scheme.describe(ignore_list(architecture, self.checkpoint.slots))
        return config

    def max_parallel(self) -> int:
        group = input_group(self.checkpoint.config) if self.checkpoint.compressed else self.scheme and self.scheme.group
        return _max_parallel(self.checkpoint, group or 1)


def lay_out(
    checkpoint: Checkpoint, profile: Profile, *, calibrate: bool = False, suite: CalibrationSuite | None = None
) -> Layout:
    if not checkpoint.quantizable:
        profile = Profile.NONE
    scheme = _scheme(checkpoint, profile)

    def convert(tensor: Tensor) -> Conversion:
        is_run = not (checkpoint.architecture and checkpoint.architecture.in_tower(tensor.name))
        if checkpoint.compressed or not checkpoint.architecture:
            return Conversion(tensor, _named(tensor, without_wrappers(tensor.name)), is_run=is_run)
        if not (slot := checkpoint.slots.get(tensor.name)):
            return Conversion(tensor, None)
        renamed = _named(tensor, slot.name)
        stored, scales = scheme.tensors(renamed) if scheme and slot.role.quantized else (renamed, None)
        return Conversion(tensor, stored, scales, checkpoint.updates.get(slot.name, ()), is_run)

    conversions = {file.name: list(map(convert, file.tensors)) for file in checkpoint.files}
    calibrated = calibrate and profile is Profile.W4A16 and checkpoint.runs_by_layer
    return Layout(checkpoint, profile, scheme, conversions, calibrated, suite)


def _named(tensor: Tensor, name: str) -> Tensor:
    return tensor if name == tensor.name else Tensor(name, tensor.dtype, tensor.shape)


def _max_parallel(checkpoint: Checkpoint, group: int) -> int:
    """The most GPUs, a power of two, among which vLLM can split the heads and the groups evenly."""
    if not (model := checkpoint.dimensions):
        return 1
    widths = {slot.shape[1] for slot in checkpoint.slots.values() if slot.role is Role.ROWS}
    splits = {1 if width % group else width // group for width in widths}
    # Key heads are copied where there are more GPUs than heads, which works only for a power of two.
    keys = [] if model.key_heads.bit_count() == 1 else [model.key_heads]
    common = math.gcd(model.heads, model.inner, model.expert_inner, *splits, *keys)
    return common & -common


def _scheme(checkpoint: Checkpoint, profile: Profile) -> Scheme | None:
    if profile is Profile.NONE:
        return None
    if profile in (Profile.W8A8, Profile.FP8):
        return Scheme("float-quantized" if profile is Profile.FP8 else "int-quantized", 8)
    shapes = [slot.shape for slot in checkpoint.slots.values() if slot.role.quantized]
    width, bits = math.gcd(*(shape[1] for shape in shapes)), 4 if profile is Profile.W4A16 else 8
    # Experts with one scale a row load only with a back end that vLLM does not prefer on every GPU.
    grouped = bits == 4 or checkpoint.has_experts
    units = _GROUPS if grouped else (32 // bits,)
    if not (fitting := [unit for unit in units if width % unit == 0]):
        raise SlipwayError(
            Code.INVALID_SUBMISSION,
            f"{checkpoint.repo.name} has layers whose width is no multiple of {units[-1]}, which {profile} needs.",
            "Choose the profile fp8 or none.",
            field="profile",
        )
    if not grouped:
        return Scheme("pack-quantized", bits)
    # A layer is split only between groups, so large ones can leave a large model too few GPUs.
    gpus = sum(map(math.prod, shapes)) * bits / 8 / _BYTES_PER_GPU
    group = max(fitting, key=lambda unit: min(gpus, _max_parallel(checkpoint, unit)))
    return Scheme("pack-quantized", bits, group, is_narrowed=group != fitting[0])

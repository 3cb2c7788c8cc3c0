"""Checkpoints that come quantized. They are stored as they are."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from slipway.checkpoint.family.dimensions import text_config
from slipway.checkpoint.weights.tensors import FLOATS, Tensor
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import quote

QUANTIZATION_KEYS = ("quantization_config", "quantization")  # The second is MLX's.
# By `quant_method`.
METHODS = {"compressed-tensors": "compressed-tensors", "fp8": "FP8", "gptq": "GPTQ", "awq": "AWQ", "mxfp4": "MXFP4"}

_PACKED = (".weight_packed", ".qweight", "_blocks")
_COMPANIONS = (
    *(f".weight_{part}" for part in ("scale", "scale_inv", "scale_2", "shape", "zero_point", "g_idx", "global_scale")),
    *(f".{owner}_{part}" for owner in ("input", "q", "k", "v") for part in ("scale", "zero_point")),
    *(".input_global_scale", ".activation_scale", ".qzeros", ".scales", ".g_idx", ".absmax", ".SCB"),
    *("_proj_scales", "_proj_scale_inv", "_proj_activation_scale"),
)


def quantization_of(config: Mapping[str, Any]) -> Any:
    return next(
        filter(None, (part.get(key) for part in (config, text_config(config)) for key in QUANTIZATION_KEYS)), None
    )


def method_of(config: Mapping[str, Any]) -> str | None:
    found = quantization_of(config)
    return str(found["quant_method"]).lower() if isinstance(found, dict) and found.get("quant_method") else None


def is_companion(name: str) -> bool:
    """Scales, zero points and the like, which belong to a quantized weight."""
    return name.endswith(_COMPANIONS)


def has_quantized_tensors(tensors: Iterable[Tensor], config: Mapping[str, Any]) -> bool:
    """A method that is not known here may give its tensors any name, so with one, any matrix of integers counts."""
    is_unknown = bool(quantization_of(config)) and (method_of(config) not in METHODS or bool(_sparse_format(config)))
    return any(
        tensor.name.endswith(_PACKED)
        or is_companion(tensor.name)
        or (tensor.dtype not in FLOATS and (tensor.name.endswith(".weight") or (is_unknown and _is_packed(tensor))))
        for tensor in tensors
    )


def _is_packed(tensor: Tensor) -> bool:
    return len(tensor.shape) > 1 and not tensor.name.endswith((".bias", "position_ids"))  # Those are old buffers.


def _sparse_format(config: Mapping[str, Any]) -> object:
    """None unless the zeros were left out of the files."""
    sparsity = found.get("sparsity_config") if isinstance(found := quantization_of(config), dict) else None
    return sparsity.get("format") if isinstance(sparsity, dict) and sparsity.get("format") != "dense" else None


def refuse_unknown_method(repo: str, config: Mapping[str, Any]) -> None:
    if sparse_format := _sparse_format(config):
        message = f"{repo} is stored in the sparse format {quote(sparse_format)}, which cannot be served."
        remedy = (
            "Save it again with llm-compressor's `disable_sparse_compression=True`, or submit the original weights."
        )
        raise SlipwayError(Code.UNSUPPORTED_WEIGHTS, message, remedy)
    if quantization_of(config) and (method := method_of(config)) not in METHODS:
        raise SlipwayError(
            Code.UNSUPPORTED_WEIGHTS,
            f"{repo} is quantized already, with {quote(method) if method else 'a method that it does not name'}.",
            f"Submit the original weights, or a checkpoint in one of these forms: {', '.join(METHODS.values())}.",
        )


def unpacked(tensor: Tensor, config: Mapping[str, Any]) -> Tensor:
    """The float weight that a quantized one stands for. Where layers differ in bits, its inputs are an estimate."""
    name, shape = tensor.name, tensor.shape
    if name.endswith("_blocks") and len(shape) == 4:
        experts, outputs, blocks, block_bytes = shape
        return Tensor(name.removesuffix("_blocks"), "BF16", (experts, blocks * block_bytes * 2, outputs))
    if name.endswith(_PACKED) and len(shape) == 2:
        item_bits, bits = 8 * tensor.nbytes // max(tensor.elements, 1), _bits(quantization_of(config))
        if name.endswith(".weight_packed"):
            shape = (shape[0], shape[1] * item_bits // bits)
        elif method_of(config) == "awq":
            shape = (shape[1] * item_bits // bits, shape[0])
        else:
            shape = (shape[1], shape[0] * item_bits // bits)
        return Tensor(f"{name.rpartition('.')[0]}.weight", "BF16", shape)
    return Tensor(name, "BF16", shape) if name.endswith(".weight") else tensor


def input_group(config: Mapping[str, Any]) -> int:
    """How many of a matrix's inputs share their scales, and so must stay on one GPU."""
    found = quantization_of(config)
    if not isinstance(found, dict):
        return 1
    groups = found.get("config_groups")
    schemes = (
        [each.get("weights") for each in groups.values() if isinstance(each, dict)] if isinstance(groups, dict) else []
    )
    sizes = [
        size
        for scheme in (found, *schemes)
        if isinstance(scheme, dict)
        for key in ("group_size", "q_group_size", "weight_block_size", "block_structure")
        for size in (scheme[key] if isinstance(scheme.get(key), list) else [scheme.get(key)])
    ]
    return math.lcm(*(size for size in sizes if isinstance(size, int) and size > 0))


def reorders_groups(config: Mapping[str, Any]) -> bool:
    """GPTQ's `desc_act`. With one group for each row it changes nothing."""
    found = quantization_of(config)
    return method_of(config) == "gptq" and bool(found.get("desc_act")) and found.get("group_size") != -1


def _bits(quantization: Mapping[str, Any]) -> int:
    try:
        groups = quantization.get("config_groups", {}).values()
        bits = quantization.get("bits") or min(group["weights"]["num_bits"] for group in groups)
        return max(int(bits), 1)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        return 4

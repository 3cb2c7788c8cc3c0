"""What a model remembers of a conversation, in bytes. Each layer's own tensors say what kind it is."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from slipway.checkpoint.family.architectures import Architecture
from slipway.checkpoint.family.dimensions import Dimensions, text_config
from slipway.checkpoint.weights.slots import Slot

_LATENT = "kv_a_proj_with_mqa"
_FUSED_QKV = {"qkv_proj", "query_key_value", "c_attn", "Wqkv", "wqkv"}
_SLIDING = ("sliding_attention", "chunked_attention")


class CacheSize(NamedTuple):
    per_token: int = 0
    """Of the layers that attend to everything."""
    sliding_per_token: int = 0
    """Of the layers that forget what is past their window."""
    state: int = 0
    """Of linear attention and other recurrent layers, whatever the length."""
    max_parallel: int = 1
    """Among how many GPUs it can be split. Further ones hold copies."""


def cache_size(
    config: Mapping[str, Any], slots: Iterable[Slot], architecture: Architecture, dimensions: Dimensions
) -> CacheSize:
    layers: dict[int, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for slot in slots:
        if slot.layer >= 0 and "{expert}" not in slot.pattern and slot.shape:
            layers[slot.layer][slot.name.removesuffix(".weight").rpartition(".")[2]] = slot.shape
    kinds = _layer_types(text_config(config), architecture)
    full = sliding = state = 0
    for index, shapes in layers.items():
        width = 2 * _numbers_per_token(shapes, dimensions)  # In 16 bits.
        if dimensions.sliding_window and kinds[index % len(kinds)] in _SLIDING:
            sliding += width
        else:
            full += width
        if "A_log" in shapes:
            channels = shapes.get("out_proj", shapes.get("o_proj", (dimensions.hidden,)))[-1]
            state += 4 * channels * dimensions.state  # In 32 bits.
    is_latent = any(_LATENT in shapes for shapes in layers.values())
    return CacheSize(full, sliding, state, 1 if is_latent else dimensions.key_heads)


def _numbers_per_token(shapes: Mapping[str, tuple[int, ...]], dimensions: Dimensions) -> int:
    if _LATENT in shapes:
        return shapes[_LATENT][0]
    if "k_conv1d" in shapes:  # Linear attention that names its projections as full attention does.
        return 0
    if "k_proj" in shapes:
        return shapes["k_proj"][0] + shapes.get("v_proj", shapes["k_proj"])[0]
    return 2 * dimensions.keys if _FUSED_QKV & shapes.keys() or "kv_proj" in shapes else 0


def _layer_types(config: Mapping[str, Any], architecture: Architecture) -> Sequence[object]:
    """Where nothing says that a layer slides it counts as full, which can only overstate its cache."""
    if isinstance(listed := config.get("layer_types"), list) and listed:
        return listed
    if isinstance(period := config.get("sliding_window_pattern"), int) and 0 < period < 512:
        return [*["sliding_attention"] * (period - 1), "full_attention"]
    return architecture.layer_types or ["full_attention"]

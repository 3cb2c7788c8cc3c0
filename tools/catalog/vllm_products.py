"""Plain torch in place of the quantized products that vLLM lacks on a CPU.

vLLM's own config, schemes, loaders and routers still take the build. Only the last step, the product, is ours.
"""

import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.platforms import PlatformEnum

_METHODS = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
# The module's ending, its class, and the function with which it would choose a kernel.
_EXPERTS = (
    ("wna16", "CompressedTensorsWNA16MoEMethod", "select_wna16_moe_backend"),
    ("w8a8_fp8", "CompressedTensorsW8A8Fp8MoEMethod", "select_fp8_moe_backend"),
    ("w8a8_int8", "CompressedTensorsW8A8Int8MoEMethod", "select_int8_moe_backend"),
)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
}


def install() -> None:
    linear._POSSIBLE_KERNELS[PlatformEnum.CPU] = [PlainKernel]
    for ending, name, selector in _EXPERTS:
        module = importlib.import_module(_METHODS + ending)
        setattr(module, selector, lambda *_, **__: (None, SimpleNamespace(is_monolithic=lambda: False)))
        method = getattr(module, name)
        method.process_weights_after_loading = method.get_fused_moe_quant_config = lambda *_: None
        method.apply = _apply_experts


def _floats(stored: Tensor, scales: Tensor, packed_type: Any) -> Tensor:
    if packed_type is not None:
        stored = unpack_quantized_values_into_int32(stored, packed_type, packed_dim=1) - packed_type.bias
    return stored.float() * scales.float().repeat_interleave(stored.shape[1] // scales.shape[1], dim=1)


class PlainKernel(linear.MPLinearKernel):  # type: ignore[misc]
    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str]:
        return not config.zero_points, "builds are symmetric"

    def process_weights_after_loading(self, layer: Any) -> None:
        pass

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        packed, scales, _ = self._get_weight_params(layer)
        return functional.linear(x, _floats(packed.data, scales.data, self.config.weight_type).to(x.dtype), bias)


def _apply_experts(method: Any, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: object) -> Tensor:
    """It does not round activations."""
    packed_type, name = getattr(method, "quant_type", None), layer.activation.value
    if not (activate := _ACTIVATIONS.get(name.removesuffix("_no_mul"))) or layer.apply_router_weight_on_input:
        raise NotImplementedError(f"plain experts with {name}")

    def product(inputs: Tensor, matrix: str, expert: int) -> Tensor:
        stored = getattr(layer, f"{matrix}_weight" if packed_type is None else f"{matrix}_weight_packed").data
        return inputs @ _floats(stored[expert], getattr(layer, f"{matrix}_weight_scale").data[expert], packed_type).T

    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        rows, places = torch.where(topk_ids == expert)
        inner = product(x[rows].float(), "w13", expert)
        gate, up = inner.chunk(2, dim=1) if method.moe.is_act_and_mul else (inner, 1)
        total.index_add_(0, rows, product(activate(gate) * up, "w2", expert) * topk_weights[rows, places, None])
    return total.to(x.dtype)

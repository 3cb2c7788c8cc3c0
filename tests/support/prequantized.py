"""The tensors of checkpoints that come quantized, in their publishers' layouts. It takes meta tensors too."""

import re

import torch

_LINEAR = re.compile(r".*layers.*_proj\w*\.weight")
CONFIGS = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    "mxfp4": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
}


def prequantized(tensors, method):
    """Only FP8 keeps the weights' values."""
    return dict(part for name, tensor in tensors.items() for part in _parts(name, tensor, method))


def _parts(name, tensor, method):
    def noise(*shape, dtype=torch.int32, low=0, high=255):
        return torch.randint(low, high, shape, device=tensor.device).to(dtype)

    if method == "mxfp4" and re.search(r"experts\.\w+_proj$", name):
        experts, inputs, outputs = tensor.shape
        yield f"{name}_blocks", noise(experts, outputs, inputs // 32, 16, dtype=torch.uint8)
        yield f"{name}_scales", noise(experts, outputs, inputs // 32, dtype=torch.uint8, low=120, high=123)
    elif method == "mxfp4" or not _LINEAR.fullmatch(name):
        yield name, tensor
    elif method == "fp8":
        yield name, (tensor * 512).to(torch.float8_e4m3fn) if not tensor.is_meta else tensor.to(torch.float8_e4m3fn)
        yield f"{name}_scale_inv", torch.full([-(-size // 128) for size in tensor.shape], 1 / 512, device=tensor.device)
    else:
        module, (outputs, inputs) = name.removesuffix(".weight"), tensor.shape
        yield f"{module}.qweight", noise(inputs // 8, outputs) if method == "gptq" else noise(inputs, outputs // 8)
        yield f"{module}.qzeros", noise(inputs // 128, outputs // 8)
        yield f"{module}.scales", noise(inputs // 128, outputs, dtype=torch.float16)
        yield from [(f"{module}.g_idx", noise(inputs))] if method == "gptq" else []

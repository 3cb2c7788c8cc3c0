"""Current large models, rebuilt from their published figures. Their weight files hold only headers."""

import json
from typing import NamedTuple

import torch
import transformers

from slipway.checkpoint.family.architectures import ARCHITECTURES
from slipway.checkpoint.weights.tensors import Tensor, write_header
from tests.support.prequantized import CONFIGS, prequantized
from tests.support.tokenizers import save_tokenizer
from tools.catalog.naming import stored_tensors

_TYPES = {torch.bfloat16: "BF16", torch.float32: "F32", torch.float8_e4m3fn: "F8_E4M3", torch.uint8: "U8"}
_TENSORS_A_FILE = 2000


class Published(NamedTuple):
    model_type: str
    billions: float
    config: dict
    """Where it differs from transformers' default for the family."""
    quantized_as: str | None = None


def _sizes(hidden, layers, heads, key_heads, head, inner, **others):
    keys = (
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "intermediate_size",
    )
    return dict(zip(keys, (hidden, layers, heads, key_heads, head, inner), strict=True)) | others


_GEMMA_4 = {
    "global_head_dim": 512,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}
LARGE = {
    "Qwen3-235B-A22B": Published("qwen3_moe", 235, _sizes(4096, 94, 64, 4, 128, 12_288, moe_intermediate_size=1536)),
    "Qwen3-Next-80B-A3B": Published("qwen3_next", 80, {}),
    "Qwen3.5-27B": Published(
        "qwen3_5", 27, {"text_config": _sizes(5120, 64, 24, 4, 256, 17_408, linear_num_value_heads=48)}
    ),
    "Gemma 3 27B": Published("gemma3", 27, {"text_config": _sizes(5376, 62, 32, 16, 128, 21_504, sliding_window=1024)}),
    "Gemma 4 31B": Published(
        "gemma4",
        31,
        {"text_config": _sizes(5376, 60, 32, 16, 256, 21_504, sliding_window=1024, **_GEMMA_4), "vision_config": {}},
    ),
    "gpt-oss-120b": Published("gpt_oss", 117, {}, "mxfp4"),
    "Mistral Small 3.1": Published("mistral3", 24, {"tie_word_embeddings": False}),
    "Llama 4 Scout": Published("llama4", 109, {}),
    "DeepSeek V3": Published("deepseek_v3", 671, {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}, "fp8"),
    "GLM-4.5": Published(
        "glm4_moe",
        355,
        _sizes(5120, 92, 96, 8, 128, 12_288, moe_intermediate_size=1536, n_routed_experts=160, first_k_dense_replace=3),
    ),
}


# Its layers are 231 groups of 128 wide, which no two GPUs can share.
ODD = {"Qwen2.5-72B": Published("qwen2", 73, _sizes(8192, 80, 64, 8, 128, 29_568))}


# Those that the quantizer is timed on, on a GPU.
TIMED = {
    "Llama 3 8B": Published("llama", 8, _sizes(4096, 32, 32, 8, 128, 14_336, vocab_size=128_256)),
    "Qwen3-30B-A3B": Published("qwen3_moe", 30.5, _sizes(2048, 48, 32, 4, 128, 6144, moe_intermediate_size=768)),
}


def save_without_weights(folder, name, **changes):
    """Returns the tensors that it lacks, on the meta device."""
    model_type, _, published, method = (LARGE | ODD | TIMED)[name]
    config = transformers.AutoConfig.for_model(model_type, **published | changes)
    config.architectures = [ARCHITECTURES[model_type].class_name]
    with torch.device("meta"):
        stored = stored_tensors(
            getattr(transformers, config.architectures[0])._from_config(config, dtype=torch.bfloat16)
        )
    if getattr(config, "tie_word_embeddings", False):
        del stored[f"{ARCHITECTURES[model_type].head}.weight"]
    if method:
        stored, config.quantization_config = prequantized(stored, method), CONFIGS[method]
    config.save_pretrained(folder)
    save_tokenizer(folder)
    return stored


def save_large_model(folder, name, **changes):
    stored = save_without_weights(folder, name, **changes)
    tensors, places = [Tensor(key, _TYPES[each.dtype], tuple(each.shape)) for key, each in stored.items()], {}
    for start in range(0, len(tensors), _TENSORS_A_FILE):
        held = tensors[start : start + _TENSORS_A_FILE]
        with (folder / f"model-{start}.safetensors").open("wb") as file:
            file.truncate(file.write(write_header(held)) + sum(tensor.nbytes for tensor in held))
        places |= {tensor.name: f"model-{start}.safetensors" for tensor in held}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder

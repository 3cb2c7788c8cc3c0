"""Generates bf16 Llama checkpoints of a given size, without holding one in memory."""

import json
from pathlib import Path

import torch

from slipway.checkpoint.weights.tensors import Tensor, write_header
from tests.support.tokenizers import save_tokenizer

# Hidden size, intermediate size and layers. The middle one is TinyLlama's shape.
SHAPES = {"0.11B": (768, 2048, 9), "1.1B": (2048, 5632, 22), "11B": (4096, 14336, 49)}
_VOCABULARY = 32_000


def _tensors(hidden, inner, layers):
    shapes = {"model.embed_tokens": (_VOCABULARY, hidden), "lm_head": (_VOCABULARY, hidden), "model.norm": (hidden,)}
    keys = hidden // 64 // 4 * 64 if hidden != 2048 else 256
    for layer in range(layers):
        for name, shape in {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    return [Tensor(f"{name}.weight", "BF16", shape) for name, shape in shapes.items()], keys // 64


def generate_llama(folder: Path, size: str, layers: int | None = None, file_bytes: float = 5e9) -> Path:
    hidden, inner, layers = *SHAPES[size][:2], layers or SHAPES[size][2]
    tensors, key_heads = _tensors(hidden, inner, layers)
    files = [[]]
    for tensor in tensors:
        if sum(each.nbytes for each in files[-1]) + tensor.nbytes > file_bytes:
            files.append([])
        files[-1].append(tensor)
    folder.mkdir(parents=True)
    generator = torch.Generator().manual_seed(0)
    noise = (torch.randn(max(t.elements for t in tensors), generator=generator) * 0.02).bfloat16().view(torch.uint8)
    places = {}
    for number, held in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        with (folder / name).open("wb") as file:
            file.write(write_header(held))
            for tensor in held:
                file.write(noise[: tensor.nbytes].numpy().data)
                places[tensor.name] = name
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": _VOCABULARY,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 64,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": 2048,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder)
    return folder

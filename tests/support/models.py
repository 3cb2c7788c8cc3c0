"""Tiny models of every accepted architecture, as transformers saves them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tokenizers import VOCABULARY, save_tokenizer

_SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 2048}
_LLAMA = {"intermediate_size": 256, "num_key_value_heads": 2}
FAMILIES = {
    "llama": ("llama", _LLAMA),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 16}),
    "nemo": ("mistral", _LLAMA | {"head_dim": 64, "sliding_window": None}),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 4}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 32}),
    "gemma2": ("gemma2", _LLAMA | {"head_dim": 32, "sliding_window": 16}),
    "phi3": ("phi3", _LLAMA | {"original_max_position_embeddings": 2048}),
    "gptj": ("gptj", {"rotary_dim": 16}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 256}),
    "gpt2": ("gpt2", {}),
}


def tiny_model(family="llama", *, auto=transformers.AutoModelForCausalLM, dtype=torch.bfloat16, seed=0, **config):
    model_type, extra = FAMILIES.get(family, (family, {}))
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    # Large initial weights make the next token depend on the context, as it does in a trained model.
    settings = _SIZES | tokens | {"initializer_range": 0.08} | extra | config
    torch.manual_seed(seed)
    return auto.from_config(transformers.AutoConfig.for_model(model_type, **settings)).to(dtype).eval()


def save_model(folder, family="llama", *, max_shard_size="1GB", **config):
    transformers.logging.disable_progress_bar()
    tiny_model(family, **config).save_pretrained(folder, max_shard_size=max_shard_size)
    save_tokenizer(folder)
    return folder


def save_reward_model(folder, family="gpt2", **config):
    settings = {"num_labels": 2, "max_position_embeddings": 128, "dtype": torch.float32} | config
    return save_model(folder, family, auto=transformers.AutoModelForSequenceClassification, **settings)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def to_pickle(folder, extra=None, **options):
    torch.save(load_file(folder / "model.safetensors") | (extra or {}), folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()

"""A tiny random model of any family, made by shrinking the family's default config."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from slipway.checkpoint.family.dimensions import TIED

Json = dict[str, Any]

VOCABULARY = 384
_LAYERS = r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|depth"
_HIDDEN = r"hidden_size|d_model|n_embd|embed_dim|word_embed_proj_dim"
_HEADS = r"num_(attention_)?heads|n_heads?|(en|de)coder_attention_heads"
# The most that each size may be, by a pattern for its key. The first pattern that matches counts.
_MOST = {
    r"\w*vocab_size\w*": VOCABULARY,
    r"\w*(moe|expert)\w*_(intermediate|ffn_hidden)_size|intermediate_size_moe": 128,
    r"\w*(intermediate_size|ffn_hidden_size|ffn_dim|ff_dim)\w*|n_inner": 256,
    r"index_topk": 64,
    r"num_experts_per_tok\w*|\w*top_?k(_experts)?|moe_k|num_selected_experts": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"(moe_)?n(um)?_(local_|routed_)?experts|zero_expert_num": 4,
    r"\w*_lora_rank|hidden_size_per_layer_input|\w*state_size|mamba_d_state|(mamba_)?chunk_size": 32,
    r"linear_num_(key_)?heads|num_global_key_value_heads|index_n_heads": 1,
    r"linear_num_value_heads": 2,
    r"sliding_window(_size)?|attention_chunk_size": 8,
    r"num_kv_shared_layers": 0,
    r"max_position_embeddings|n_positions|max_seq_len": 2048,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
# For families whose default config makes no model, or whose sizes depend on each other in ways of their own.
_SPECIAL: dict[str, Json] = {
    "deepseek_v2": {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "falcon_h1": {"mamba_d_ssm": 256, "mamba_d_head": 128},
    "gemma3n_text": {"intermediate_size": 256, "activation_sparsity_pattern": None},
    "glm4v_text": {"rope_parameters": _MROPE | {"mrope_section": [8, 12, 12]}},
    "glm4v_moe_text": {"head_dim": 128},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 1024,
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 4, "moe_topk": 2},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 64},
    "nemotron": {"num_key_value_heads": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
}


def tiny_config(model_type: str, layers: int = 4) -> Json:
    """As config.json would have it."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    sizes = _shrunk(config_class(), layers, is_text=True)
    config = dict(config_class(**sizes).to_dict())
    if TIED in config and TIED in config.get("text_config", {}):  # Some defaults contradict each other.
        config["text_config"][TIED] = config[TIED]
    return config


def _shrunk(config: Any, layers: int, *, is_text: bool) -> Json:
    """Only the keys that change, so that transformers derives the others again."""
    values = {key: value for key, value in vars(config).items() if not key.startswith("_")}
    if "text_config" in values:  # Its towers may be left out by default.
        values |= {
            key: part()
            for key, part in config.sub_configs.items()
            if not values.get(key) and hasattr(part, "model_type")
        }
    sizes = {key: value for key, value in values.items() if type(value) is int}
    changed: Json = {}
    for key, value in sizes.items():
        most = next((most for pattern, most in _MOST.items() if re.fullmatch(pattern, key)), value)
        changed |= {key: most} if most < value else {}
    changed |= {key: layers if is_text else 1 for key in sizes if re.fullmatch(_LAYERS, key)}
    changed |= _narrowed(config, sizes) | _token_ids(values)
    for key, part in values.items():
        if isinstance(part, transformers.PreTrainedConfig):
            shrunk = _shrunk(part, layers, is_text=is_text and part is config.get_text_config(decoder=True))
            changed[key] = _own_choices(part) | shrunk | ({"model_type": part.model_type} if part.model_type else {})
    if width := changed.get("text_config", {}).get("hidden_size"):
        for key, part in values.items():
            for joint in ("out_hidden_size", "text_hidden_size"):  # Where a tower meets the language model.
                if key in changed and hasattr(part, joint):
                    changed[key][joint] = width
    return changed | _SPECIAL.get(config.model_type, {})


def _own_choices(part: Any) -> Json:
    """What a multimodal config sets in its part, unless that is a list with an item for each layer."""
    usual = vars(type(part)())
    differing = {key: value for key, value in vars(part).items() if value != usual.get(key) and not key.startswith("_")}
    return {key: value for key, value in differing.items() if isinstance(value, int | float | str | dict)}


def _narrowed(config: Any, sizes: dict[str, int]) -> Json:
    """Two heads of their usual width, which other keys often depend on."""
    hidden = next((value for key, value in sizes.items() if re.fullmatch(_HIDDEN, key)), 0)
    heads = next((value for key, value in sizes.items() if re.fullmatch(_HEADS, key)), 0)
    width = 2 * hidden // heads if heads and hidden % heads == 0 and (2 * hidden // heads) % 32 == 0 else 128
    changed = {key: width for key in sizes if re.fullmatch(_HIDDEN, key)}
    changed |= {key: 2 for key in sizes if re.fullmatch(_HEADS, key)}
    changed |= {
        key: 2 if value == heads else 1
        for key, value in sizes.items()
        if re.fullmatch(r"num_(key_value|kv)_heads", key)
    }
    return (
        changed
        | {key: 2 for key in sizes if re.fullmatch(r"mamba_n(um)?_heads", key)}
        | {key: width * sizes.get("mamba_expand", 2) // 2 for key in sizes if key == "mamba_d_head"}
    )


def _token_ids(values: Json) -> Json:
    keys = [key for key, value in values.items() if re.search(r"token_(id|index)$", key) and value is not None]
    usual = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    return {key: usual.get(key, VOCABULARY - 1 - place) for place, key in enumerate(keys)}


def make_model(class_name: str, config: Json) -> Any:
    model_class = getattr(transformers, class_name)
    loaded = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    return model_class._from_config(loaded, dtype=torch.float32).eval()


def random_model(class_name: str, config: Json, seed: int = 0) -> Any:
    """Each tensor is unlike any other, and large enough to change the logits. Its values fit bf16."""
    torch.manual_seed(seed)
    model = make_model(class_name, config).requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1 and "A_log" not in name:
            tensor.normal_(std=0.5 / tensor.shape[-1] ** 0.5)
        else:
            tensor.add_(torch.randn_like(tensor), alpha=0.05)
        if re.search(r"[qk]_norm", name):
            tensor.mul_(0.25)  # Attention that is too sharp would magnify rounding.
        tensor.copy_(tensor.bfloat16())
    return model


def save_repo(model: Any, folder: Path) -> Path:
    model.save_pretrained(folder)
    tokens = ["<s>", "</s>", "<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    transformers.TokenizersBackend(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(
        folder
    )
    return folder

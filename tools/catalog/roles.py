"""Which of a family's matrices are worth quantizing. The trial then shows whether that works."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from slipway.checkpoint.family.architectures import Role

# By the last word of a module's name. Routers, gates and indexers are left out: they are small and sensitive.
_ROWS = "o_proj out_proj dense wo down_proj w2 fc2 fc_out c_proj dense_4h_to_h output_linear"
_COLUMNS = (
    "q_proj k_proj v_proj qkv_proj query_key_value c_attn Wqkv q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj "
    "gate_proj up_proj gate_up_proj w1 w3 fc1 fc_in c_fc dense_h_to_4h input_linear"
)
_ROLES = dict.fromkeys(_ROWS.split(), Role.ROWS) | dict.fromkeys(_COLUMNS.split(), Role.COLUMNS)


def role_of(pattern: str, dimensions: int, in_memory: Any, parent: Any) -> Role:
    """`in_memory` is the torch module that holds the weight, if one holds it unchanged, and `parent` holds that."""
    if dimensions != 2 or isinstance(in_memory, torch.nn.Embedding | Conv1D):
        return Role.KEPT
    # Errors add up in a recurrent layer's state, and vLLM loads only some of those layers quantized.
    is_recurrent = any(hasattr(parent, part) for part in ("A_log", "conv", "conv1d"))
    can_be = "{expert}" in pattern or isinstance(in_memory, torch.nn.Linear)
    if "{layer}" not in pattern or "indexer" in pattern or is_recurrent or not can_be:
        return Role.UNQUANTIZED
    return _ROLES.get(pattern.rpartition(".")[2], Role.UNQUANTIZED)

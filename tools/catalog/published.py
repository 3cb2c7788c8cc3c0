"""What makes a family's tiny model more like its published ones, for the trial on vLLM."""

from tools.catalog.tiny import Json

_SIGMOID = {"scoring_func": "sigmoid"}
_DEEPSEEK = _SIGMOID | {"topk_method": "noaux_tc"}
# Keys that publishers write and transformers does not. The values are those that transformers computes with.
# By the `model_type` of the part of the config that holds them.
KEYS: dict[str, Json] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {"first_k_dense_replace": 1} | _DEEPSEEK,
    "glm4v_moe_text": {"use_qk_norm": False},
    "glm4v_text": {"attention_bias": True},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 128, "route_norm": True, "qk_norm": True},
    "lfm2": {"block_dim": 160, "conv_dim": 160},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
    "minimax_m2": {"rotary_dim": 128, "use_routing_bias": True} | _SIGMOID,
}
# Sizes that vLLM does not take as small as the tiny model has them.
SIZES: dict[str, Json] = {
    # vLLM lets these see one token more than the window, as they were trained. That shows only in a tiny window.
    "cohere2": {"sliding_window": 64},
    "cohere2_moe": {"sliding_window": 64},
    "falcon": {"ffn_hidden_size": 512},
    "gemma3n_text": {"sliding_window": 64},
    "glm_ocr_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}},
    "llama4_text": {"attention_chunk_size": 128},
}
# Tensors that are set to zero. On a CPU, vLLM applies a router's bias only where experts come in groups.
ZEROED = {"ernie4_5_moe": "e_score_correction_bias"}

"""Tiny random checkpoints in which every weight matters."""

import copy

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
)

from tests.models import BOS, EOS, PAD, TINY, byte_tokenizer

_TOKENS = {"vocab_size": 259, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
T5 = _TOKENS | {
    "d_model": 48,
    "d_kv": 12,
    "d_ff": 70,
    "num_heads": 5,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
    "decoder_start_token_id": PAD,
}
BART = _TOKENS | {
    "d_model": 48,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "encoder_attention_heads": 3,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 70,
    "decoder_ffn_dim": 50,
    "max_position_embeddings": 256,
    "init_std": 0.2,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3 = WINDOWS | {
    "query_pre_attn_scalar": 24,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 9000.0, "factor": 8.0},
    },
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 20}
_LLAMA4 = {
    "num_local_experts": 3,
    "intermediate_size_mlp": 50,
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 9,
    "floor_scale": 5,
}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 40,
}
_GATED_SHARED = _EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 40}
_NEMOTRON = _EXPERTS | {
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "ME*-M",
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 12,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
    "n_routed_experts": 6,
    "moe_shared_expert_intermediate_size": 40,
    "routed_scaling_factor": 2.5,
}
_GRANITE4 = {
    "layer_types": ["linear_attention", "full_attention"],
    "mamba_n_heads": 8,
    "mamba_d_state": 12,
    "mamba_chunk_size": 16,
    "intermediate_size": 24,
    "shared_intermediate_size": 48,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.5,
}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET | {"attention_bias": True},
    "qwen3_5_moe_text": _DELTA_NET | _GATED_SHARED | {"linear_conv_kernel_dim": 3},
    "qwen3_next": _DELTA_NET | _GATED_SHARED | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "nemotron_h": _NEMOTRON | {"use_bias": True},
    "nemotron_h, latent experts": _NEMOTRON | {"moe_latent_size": 24, "mlp_bias": True},
    "granitemoehybrid": _GRANITE4 | {"num_local_experts": 5, "mamba_proj_bias": True},
    "granitemoehybrid, dense": _GRANITE4
    | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_conv_bias": False},
    "lfm2": _LFM2 | {"conv_bias": True, "block_multiple_of": 8, "block_ffn_dim_multiplier": 1.3},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_experts": 5, "num_dense_layers": 1, "conv_L_cache": 5},
}
# Heads that differ in every size, so that no two can be confused.
_LATENT = _EXPERTS | {
    "q_lora_rank": 20,
    "kv_lora_rank": 26,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 16,
    "v_head_dim": 10,
    "n_routed_experts": 8,
    "routed_scaling_factor": 2.5,
}
_GEMMA4 = {"sliding_window": 9, "global_head_dim": 32, "final_logit_softcapping": 4.0}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
# The families of the fused path, each with all that is particular to it switched on.
CASES = {
    "llama": {"tie_word_embeddings": True},
    "llama, biases": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"},
    "mistral": {"sliding_window": 9},
    "qwen2": SLIDING | {"num_hidden_layers": 3},
    "qwen3": SLIDING | {"head_dim": 24, "attention_bias": True},
    "gemma2": WINDOWS
    | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 24},
    "gemma3_text": _GEMMA3 | {"final_logit_softcapping": 4.0, "attention_bias": True},
    "gemma3": _GEMMA3,
    "phi3": {"sliding_window": 9, "partial_rotary_factor": 0.75},
    "olmo2": {"attention_bias": True},
    "granite": {
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "mlp_bias": True,
    },
    "smollm3": WINDOWS | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
    "mixtral": {"num_local_experts": 4, "sliding_window": 9},
    "qwen3_moe": SLIDING
    | _EXPERTS
    | {"num_experts": 7, "num_hidden_layers": 3, "mlp_only_layers": [1], "attention_bias": True},
    "glm4_moe": _EXPERTS
    | {
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "routed_scaling_factor": 2.5,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "minimax_m2": {"num_local_experts": 5, "num_experts_per_tok": 2, "rotary_dim": 8},
    "gpt_oss": WINDOWS | {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.5},
    "llama4_text": _LLAMA4 | {"num_experts_per_tok": 2, "attention_bias": True},
    "llama4": _LLAMA4 | {"use_qk_norm": False, "interleave_moe_layer_step": 2},
    **HYBRIDS,
    "deepseek_v3": _LATENT
    | {
        "first_k_dense_replace": 1,
        "n_group": 4,
        "topk_group": 2,
        "attention_bias": True,
        "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
    },
    "deepseek_v2": _LATENT
    | {"q_lora_rank": None, "first_k_dense_replace": 1, "attention_bias": True},
    "glm4_moe_lite": _LATENT | {"rope_interleave": False, "rms_norm_eps": 0.1},
    # As E2B and E4B are.
    "gemma4": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": 2 * WINDOWS["layer_types"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 259,
        "rms_norm_eps": 0.01,
    },
    # As 26B-A4B is, and 31B but for the experts.
    "gemma4_text": _GEMMA4
    | WINDOWS
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
        "attention_bias": True,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 20,
    },
}


@torch.no_grad()
def perturb(model):
    """Norms start at one and biases at zero, which would hide a mistake in either."""
    for name, value in model.state_dict().items():
        if value.is_floating_point() and (value.dim() == 1 or name.endswith("bias")):
            value += 0.1 * torch.randn_like(value)
    return model.eval()


def save_family(folder, model_type, **overrides):
    """Save a float32 checkpoint with a tokenizer, and return transformers' model, on eager."""
    torch.manual_seed(0)
    sizes = {"t5": T5, "mt5": T5, "bart": BART, "mbart": BART}.get(model_type, TINY)
    settings = copy.deepcopy(sizes | overrides)
    if "kv_lora_rank" in settings:  # transformers expands the latent to every head
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if model_type in ("gemma3", "llama4"):
        settings = {"text_config": settings, "vision_config": _VISION}
    if model_type == "gemma4":
        settings = {"text_config": settings}
    config = AutoConfig.for_model(model_type, **settings)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    if model_type == "llama4":  # the other class would save only its text decoder
        auto = AutoModelForImageTextToText
    model = perturb(auto.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def save_case(folder, case, **overrides):
    return save_family(folder, case.partition(",")[0], **CASES[case] | overrides)

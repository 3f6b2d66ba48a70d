"""Shrinks any family's default config to a few hundred thousand weights."""

from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

LAYERS = 4
_SIZES: dict[str, Any] = {
    name: value
    for names, value in {
        "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab": 259,
        "hidden_size d_model n_embd emb_dim embed_dim word_embed_proj_dim embedding_size": 96,
        "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim dff ffn_hidden_size": 136,
        "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size": 136,
        "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": LAYERS,
        "num_attention_heads n_head n_heads num_heads attention_heads": 6,
        "decoder_attention_heads encoder_attention_heads swa_num_attention_heads": 6,
        "num_attention_heads_per_layer": 6,
        "num_key_value_heads kv_n_heads swa_num_key_value_heads": 3,
        "head_dim global_head_dim swa_head_dim kv_channels hidden_size_per_layer_input": 16,
        "kv_lora_rank q_lora_rank v_head_dim qk_nope_head_dim": 16,
        "qk_rope_head_dim rotary_dim": 8,
        "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
        "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts": 2,
        "n_group topk_group first_k_dense_replace num_dense_layers n_shared_experts": 1,
        "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size": 24,
        "shared_expert_intermediate_size moe_shared_expert_intermediate_size": 24,
        "sliding_window": 9,
        "initializer_range init_std": 0.1,
        "num_kv_shared_layers": 2,
        "pad_token_id": 0,
        "bos_token_id decoder_start_token_id": 1,
        "eos_token_id": 2,
    }.items()
    for name in names.split()
}
_LATENT_ATTENTION = {"num_key_value_heads": 6, "head_dim": 8}
_REQUIRED = ("num_key_value_heads", "head_dim", "pad_token_id", "num_experts", "n_routed_experts")
_REQUIRED += ("num_experts_per_tok", "n_group", "topk_group", "n_shared_experts")


def tiny_config(model_type: str) -> PreTrainedConfig:
    return _shrink(CONFIG_MAPPING[model_type]())


def _shrink(config: PreTrainedConfig) -> PreTrainedConfig:
    """Rebuilt from its values, so that whatever the class derives from them follows."""
    values = config.to_dict()
    sizes = _SIZES | (_LATENT_ATTENTION if values.get("kv_lora_rank") else {})
    depth = getattr(config, "num_hidden_layers", None)
    for name in ("model_type", "qk_head_dim", "per_layer_config", "num_layers_per_stack"):
        values.pop(name, None)
    for name, value in values.items():
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            values[name] = _shrink(part).to_dict()
        elif isinstance(value, list) and len(value) == depth:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            values[name] = [sizes[name]] * LAYERS if name in sizes else (kinds * LAYERS)[:LAYERS]
        elif name in sizes and (value or name in _REQUIRED):
            values[name] = sizes[name]
    if values.get("is_decoder") is False:
        values["is_decoder"] = True
    return type(config)(**values)

"""Gemma 4: head sizes by layer, and by size shared KV, per-layer embeddings or experts too."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.engine.errors import SetupError
from shoal.worker.models.families import llama
from shoal.worker.models.rotary import Rotary
from shoal.worker.models.sublayers.attention import AttentionPlan
from shoal.worker.models.sublayers.fork import BranchPlan, ForkPlan
from shoal.worker.models.sublayers.interface import Architecture, NotCovered, RmsNorm, SublayerPlan
from shoal.worker.models.sublayers.layer_inputs import GatedInputPlan, PerLayerEmbeddings
from shoal.worker.models.sublayers.mixture import MixturePlan
from shoal.worker.models.sublayers.mlp import MlpPlan, activation_named
from shoal.worker.models.sublayers.router import RouterPlan, RoutingRule


def describe(config: PreTrainedConfig) -> Architecture:
    if config.use_bidirectional_attention == "all":  # "vision" leaves text causal
        raise NotCovered("attention that is not causal")
    if (config.per_layer_attributes or set()) - {"head_dim", "num_key_value_heads"}:
        raise NotCovered("other sizes than the heads' that differ by layer")
    if set(config.layer_types) - {"full_attention", "sliding_attention"}:
        raise NotCovered("a type of layer that the family does not have")
    count, eps, embeddings = config.num_hidden_layers, config.rms_norm_eps, None
    if width := getattr(config, "hidden_size_per_layer_input", 0):
        is_gelu = activation_named(config.hidden_activation) == "gelu_tanh"
        if not is_gelu or config.vocab_size_per_layer_input != config.vocab_size:
            raise NotCovered("per-layer embeddings with another gate, or for only some tokens")
        embeddings = PerLayerEmbeddings(count, width, eps)
    return Architecture(
        config,
        [part for index in range(count) for part in _layer(config, index, width)],
        RmsNorm("norm", eps),
        config.tie_word_embeddings,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        layer_inputs=embeddings,
    )


def _layer(config: PreTrainedConfig, index: int, input_width: int) -> list[SublayerPlan]:
    def norm(name: str) -> RmsNorm:
        return llama.norm(config, index, name)

    name, attention = f"layers.{index}", _attention(config, index)
    doubles = config.use_double_wide_mlp and attention.kv_from is not None
    mlp = MlpPlan(f"{name}.mlp", config.intermediate_size * (1 + doubles), config.hidden_activation)
    before, after = norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")
    parts = [SublayerPlan(norm("input_layernorm"), attention, norm("post_attention_layernorm"))]
    if getattr(config, "enable_moe_block", False):
        dense = BranchPlan(before, mlp, norm("post_feedforward_layernorm_1"))
        sparse = BranchPlan(None, _mixture(config, index), norm("post_feedforward_layernorm_2"))
        parts.append(SublayerPlan(None, ForkPlan(dense, sparse), after))
    else:
        parts.append(SublayerPlan(before, mlp, after))
    if input_width:
        reader = GatedInputPlan(name, index, input_width)
        parts.append(SublayerPlan(None, reader, norm("post_per_layer_input_norm")))
    return [*parts[:-1], replace(parts[-1], scale=f"{name}.layer_scalar")]


def _attention(config: PreTrainedConfig, index: int) -> AttentionPlan:
    sizes, kind = config.per_layer_config[index], config.layer_types[index]
    window = llama.window_by_type(config, index)
    # The one projection is then held twice, which costs little and leaves the kernels as they are.
    values = "k_proj" if config.attention_k_eq_v and not window else "v_proj"
    return AttentionPlan(
        f"layers.{index}.self_attn",
        config.num_attention_heads,
        sizes.num_key_value_heads,
        sizes.head_dim,
        scale=1.0,
        rotary=Rotary(sizes.head_dim, kind),
        window=window,
        projections=("q_proj", "k_proj", values),
        bias=config.attention_bias,
        output_bias=config.attention_bias,
        head_norms=(
            llama.norm(config, index, "self_attn.q_norm"),
            llama.norm(config, index, "self_attn.k_norm"),
        ),
        value_norm=RmsNorm(None, config.rms_norm_eps),
        kv_from=_kv_source(config, index),
    )


def _kv_source(config: PreTrainedConfig, index: int) -> int | None:
    """The last layers read the KV of the latest layer of their type that has its own."""
    storing, kinds = config.num_hidden_layers - config.num_kv_shared_layers, config.layer_types
    if index < storing:
        return None
    sources = [earlier for earlier in range(storing) if kinds[earlier] == kinds[index]]
    if not sources:
        raise SetupError(
            f"layer {index} shares KV, but num_kv_shared_layers leaves no {kinds[index]} layer "
            "before it that has any"
        )
    return sources[-1]


def _mixture(config: PreTrainedConfig, index: int) -> MixturePlan:
    name, eps = f"layers.{index}", config.rms_norm_eps
    rule = RoutingRule(config.num_experts or 0, config.top_k_experts or 0)
    return MixturePlan(
        [name],
        RouterPlan(rule, "router.proj", expert_scales="router.per_expert_scale"),
        config.moe_intermediate_size,
        activation_named(config.hidden_activation),
        norms=(
            RmsNorm(f"{name}.router", eps, tensor="scale", factor=config.hidden_size**-0.5),
            llama.norm(config, index, "pre_feedforward_layernorm_2"),
        ),
    )

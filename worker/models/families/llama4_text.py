"""Llama 4: layers that rotate and see one chunk, layers that do neither, and a shared expert."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama, mixtral
from shoal.worker.models.sublayers.attention import AttentionPlan
from shoal.worker.models.sublayers.interface import Architecture, BodyPlan, NotCovered, RmsNorm
from shoal.worker.models.sublayers.mixture import MixturePlan, SharedExpert, Stacking
from shoal.worker.models.sublayers.mlp import MlpPlan, activation_named
from shoal.worker.models.sublayers.router import RouterPlan


def describe(config: PreTrainedConfig) -> Architecture:
    # It norms heads after it rotates them. Before is the same, unless the rotation also scales.
    if config.use_qk_norm and config.rope_parameters["rope_type"] in ("yarn", "longrope"):
        raise NotCovered("a norm after a rotation that scales")
    return llama.decoder(
        config,
        lambda i: llama.pre_normed(config, i, _attention(config, i), _feed_forward(config, i)),
        layer_types=("full_attention", "chunked_attention"),
    )


def _attention(config: PreTrainedConfig, index: int) -> AttentionPlan:
    plan = llama.attention(
        config, index, bias=config.attention_bias, output_bias=config.attention_bias
    )
    if config.layer_types[index] == "chunked_attention":
        plan = replace(plan, window=config.attention_chunk_size, chunked=True)
    if config.no_rope_layers[index]:  # it rotates, whatever the name says
        norm = RmsNorm(None, config.rms_norm_eps)
        return replace(
            plan, turns_neighbours=True, head_norms=(norm, norm) if config.use_qk_norm else None
        )
    growth = (
        (config.floor_scale, float(config.attn_scale)) if config.attn_temperature_tuning else None
    )
    return replace(plan, rotary=None, query_growth=growth)


def _feed_forward(config: PreTrainedConfig, index: int) -> BodyPlan:
    name = f"layers.{index}.feed_forward"
    if index not in config.moe_layers:
        return MlpPlan(name, config.intermediate_size_mlp, config.hidden_act)
    rule = mixtral.rule(config, scoring="sigmoid", normalize=False, weighs_inputs=True)
    return MixturePlan(
        [name],
        RouterPlan(rule, "router"),
        config.intermediate_size,
        activation_named(config.hidden_act),
        stacking=Stacking(transposed=True),
        shared=SharedExpert("shared_expert", config.intermediate_size),
    )

"""Gemma 2: a norm on both sides of each sublayer, and soft caps on the scores and the logits."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.sublayers.interface import Architecture, RmsNorm, SublayerPlan

NORM_OFFSET = 1.0  # weights are stored as differences from one


def describe(config: PreTrainedConfig) -> Architecture:
    return decoder(config, lambda _: {"softcap": config.attn_logit_softcapping})


def decoder(config: PreTrainedConfig, changes: Callable[[int], dict[str, Any]]) -> Architecture:
    """`changes` gives what is particular to the attention of each layer."""

    def layer(index: int) -> list[SublayerPlan]:
        def norm(name: str) -> RmsNorm:
            return llama.norm(config, index, f"{name}_layernorm", NORM_OFFSET)

        attention = llama.attention(
            config,
            index,
            scale=config.query_pre_attn_scalar**-0.5,
            window=llama.window_by_type(config, index),
            bias=config.attention_bias,
            output_bias=config.attention_bias,
            **changes(index),
        )
        mlp = llama.mlp(config, index, activation=config.hidden_activation)
        return [
            SublayerPlan(norm("input"), attention, norm("post_attention")),
            SublayerPlan(norm("pre_feedforward"), mlp, norm("post_feedforward")),
        ]

    return llama.decoder(
        config,
        layer,
        final_norm=RmsNorm("norm", config.rms_norm_eps, NORM_OFFSET),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )

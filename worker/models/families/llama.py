"""Llama, and the parts of it that other families start from."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from shoal.worker.models.rotary import Rotary
from shoal.worker.models.sublayers.attention import AttentionPlan
from shoal.worker.models.sublayers.interface import (
    Architecture,
    BodyPlan,
    NotCovered,
    RmsNorm,
    SublayerPlan,
)
from shoal.worker.models.sublayers.mlp import MlpPlan


def describe(config: PreTrainedConfig) -> Architecture:
    return decoder(config, lambda index: layer(config, index))


def layer(config: PreTrainedConfig, index: int, **changes: Any) -> list[SublayerPlan]:
    """With the biases that the config asks for, and with `changes` to the attention."""
    biases = dict.fromkeys(("bias", "output_bias"), config.attention_bias)
    own = attention(config, index, **biases | changes)
    return pre_normed(config, index, own, mlp(config, index, bias=config.mlp_bias))


def decoder(
    config: PreTrainedConfig,
    layer: Callable[[int], Sequence[SublayerPlan]],
    layer_types: Sequence[str] = ("full_attention", "sliding_attention"),
    **changes: Any,
) -> Architecture:
    both_ways = getattr(config, "use_bidirectional_attention", False)
    if both_ways or not getattr(config, "is_causal", True):
        raise NotCovered("attention that is not causal")
    if getattr(config, "is_heterogeneous", False):
        raise NotCovered("sizes that differ by layer")
    kinds = set(getattr(config, "layer_types", None) or layer_types)
    if kinds - set(layer_types):
        raise NotCovered("a type of layer that the family does not have")
    if not kinds & {"full_attention", "sliding_attention", "chunked_attention"}:
        raise NotCovered("a model without attention")
    sublayers = [part for index in range(config.num_hidden_layers) for part in layer(index)]
    final_norm = changes.pop("final_norm", None) or RmsNorm("norm", config.rms_norm_eps)
    return replace(
        Architecture(config, sublayers, final_norm, config.tie_word_embeddings), **changes
    )


def pre_normed(
    config: PreTrainedConfig, index: int, attention: BodyPlan, mlp: BodyPlan, offset: float = 0.0
) -> list[SublayerPlan]:
    return [
        SublayerPlan(norm(config, index, "input_layernorm", offset), attention),
        SublayerPlan(norm(config, index, "post_attention_layernorm", offset), mlp),
    ]


def norm(config: PreTrainedConfig, index: int, name: str, offset: float = 0.0) -> RmsNorm:
    return RmsNorm(f"layers.{index}.{name}", config.rms_norm_eps, offset)


def qk_norms(config: PreTrainedConfig, index: int, offset: float = 0.0) -> tuple[RmsNorm, ...]:
    return tuple(norm(config, index, f"self_attn.{side}_norm", offset) for side in "qk")


def attention(config: PreTrainedConfig, index: int, **changes: Any) -> AttentionPlan:
    heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, head_dim(config)
    plan = AttentionPlan(f"layers.{index}.self_attn", heads, kv_heads, dim, dim**-0.5, Rotary(dim))
    return replace(plan, **changes)


def mlp(config: PreTrainedConfig, index: int, **changes: Any) -> MlpPlan:
    activation = changes.pop("activation", None) or config.hidden_act
    return MlpPlan(f"layers.{index}.mlp", config.intermediate_size, activation, **changes)


def head_dim(config: PreTrainedConfig) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def partial_rotary(config: PreTrainedConfig) -> Rotary:
    return Rotary(int(head_dim(config) * config.rope_parameters.get("partial_rotary_factor", 1.0)))


def window_by_type(config: PreTrainedConfig, index: int) -> int | None:
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None

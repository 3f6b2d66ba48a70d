"""One rank's slice of an encoder's layer."""

from collections.abc import Callable

import torch
from torch import Tensor

from shoal.worker.kernels.encoder_pass import EncoderLayer
from shoal.worker.kernels.encoding import LayerNorm, WholeAttention
from shoal.worker.kernels.operands import AttentionSpec, LayerCache, Rotation
from shoal.worker.models.relative_bias import bias_by_distance
from shoal.worker.models.sharding import scaled, split_heads, split_width
from shoal.worker.models.slices import Slices, stacked
from shoal.worker.pooling.encoders.plan import EncoderLayerPlan, EncoderPlan
from shoal.worker.pooling.whole_texts import window_bias

_BUCKETS, _REACH = 32, 128  # MPNet's, whatever its config says


def read_layer(
    plan: EncoderPlan, layer: EncoderLayerPlan, slices: Slices
) -> Callable[[LayerCache, Tensor | None], EncoderLayer]:
    """The result takes the room for keys and values, and the layer's rotary table."""
    rank, size, device = slices.division.rank, slices.division.size, slices.kernels.device
    count = plan.config.num_attention_heads
    heads, dim = [own.kv for own in split_heads(count, count, size)], slices.hidden // count
    shares, columns = [scaled(own, dim) for own in heads], split_width(plan.mlp_width, size)
    bias = window_bias(len(heads[rank]), layer.radius, device) if layer.radius else None
    if plan.distance_buckets:
        bias = _distance_bias(plan, slices, heads[rank])
    kv_head_of = torch.arange(len(heads[rank]), dtype=torch.int32, device=device)
    parts = stacked([layer.up], [columns] * (1 + plan.is_gated), rank)
    up, *factors = (slices.outward(part, bias=plan.mlp_bias) for part in parts)
    qkv = slices.outward(*stacked(layer.projections, [shares] * 3, rank), bias=plan.attention_bias)
    spec = AttentionSpec(kv_head_of, dim, dim**-0.5, causal=False, relative_bias=bias)
    rest = (
        slices.inward(layer.output, shares, bias=plan.attention_bias),
        read_norm(plan, layer.attention_norm, slices),
        up,
        factors[0] if factors else None,
        slices.inward(layer.down, columns, bias=plan.mlp_bias),
        read_norm(plan, layer.mlp_norm, slices),
    )

    def place(cache: LayerCache, table: Tensor | None) -> EncoderLayer:
        attention = WholeAttention(Rotation(None, None, table), spec, cache, layer.radius)
        return EncoderLayer(qkv, attention, *rest)

    return place


def read_norm(plan: EncoderPlan, name: str, slices: Slices) -> LayerNorm:
    dtype = slices.kernels.activation_dtype
    weight = slices.vector(f"{name}.weight").to(dtype)
    bias = slices.vector(f"{name}.bias").to(dtype) if plan.norm_bias else torch.zeros_like(weight)
    return LayerNorm(weight, bias, plan.eps)


def _distance_bias(plan: EncoderPlan, slices: Slices, heads: range) -> Tensor:
    shape = [plan.config.relative_attention_num_buckets, plan.config.num_attention_heads]
    table = slices.weights.read(
        f"{slices.prefix}{plan.distance_buckets}.weight", shape, None, heads
    )
    return bias_by_distance(slices.keep(table), _BUCKETS, _REACH, both_ways=True)

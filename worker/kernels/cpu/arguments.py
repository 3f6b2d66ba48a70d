"""Turns the kernel interface's operands into the library's structures."""

from typing import Any

import torch
from torch import Tensor

from shoal.worker.kernels.cpu.library import GATES, TYPES, constants, ffi, pointer
from shoal.worker.kernels.cpu.packing import PackedLinear
from shoal.worker.kernels.operands import (
    AttentionSpec,
    Batch,
    ClampedGate,
    Convolution,
    ExpertGate,
    ExpertStack,
    LatentRotation,
    LayerCache,
    Norm,
    Recurrence,
    Rotation,
    StatePlace,
)
from shoal.worker.kernels.routing import RoutingRule

Fields = dict[str, Any]  # of a structure

_KV_CODES = {torch.int8: constants.KV_INT8, torch.uint8: constants.KV_FP8}


class Arguments:
    """Keeps all that it has pointed to alive, so it must outlive the calls."""

    __slots__ = ("_held",)

    def __init__(self) -> None:
        self._held: list[object] = []

    def new(self, kind: str, value: object) -> Any:
        self._held.append(made := ffi.new(kind, value))
        return made

    def array(self, tensor: Tensor | None, dtype: torch.dtype) -> Any:
        if tensor is not None and (tensor.dtype != dtype or not tensor.is_contiguous()):
            tensor = tensor.to(dtype).contiguous()
        self._held.append(tensor)
        return pointer(tensor)

    def rows(self, tensor: Tensor) -> Any:
        """Of [rows, width] or [rows, heads, head_dim]. Rows may be strided."""
        strides = tensor.stride()
        if strides[-1] != 1 or (len(strides) == 3 and strides[1] != tensor.shape[2]):
            tensor = tensor.contiguous()
            strides = tensor.stride()
        self._held.append(tensor)
        dtype = tensor.dtype
        return ffi.new("Rows *", (pointer(tensor), strides[0] * dtype.itemsize, TYPES[dtype]))

    def cache(self, cache: LayerCache) -> Fields:
        keys, values, block_size = cache.keys, cache.values, cache.block_size
        (blocks, heads, _), strides, size = keys.shape, keys.stride(), keys.dtype.itemsize
        if values.shape != keys.shape or values.stride() != strides or strides[2] != 1:
            raise ValueError("keys and values must have one shape and layout")
        self._held.append(cache)
        return {
            "keys": pointer(keys),
            "values": pointer(values),
            "block_stride": strides[0] * size,
            "head_stride": strides[1] * size,
            "blocks": blocks,
            "heads": heads,
            "head_dim": cache.head_dim,
            "block_size": block_size,
            "type": constants.INT8 if cache.is_rounded else TYPES[keys.dtype],
            "code": _KV_CODES.get(keys.dtype, constants.KV_FLOATS),
            "least_key_scale": cache.least_scales.keys,
            "least_value_scale": cache.least_scales.values,
        }

    def batch(self, batch: Batch) -> Fields:
        names = ("positions", "slots", "query_starts", "context_lens", "block_ids", "table_starts")
        arrays = {name: self.array(getattr(batch, name), torch.int32) for name in names}
        sizes = {"sequences": batch.context_lens.numel(), "table_entries": batch.block_ids.numel()}
        return arrays | sizes | self._of_images(batch)

    def _of_images(self, batch: Batch) -> Fields:
        fields: Fields = {}
        if batch.rotary_positions is not None:
            fields["rotary_positions"] = self.array(batch.rotary_positions, torch.int32)
        if batch.last_keys is not None:
            fields["last_keys"] = self.array(batch.last_keys, torch.int32)
            fields["only_windows"] = batch.only_windows
        if batch.additions is not None:
            fields["additions"] = self.array(batch.additions, torch.float32)
            fields["addition_count"] = len(batch.additions)
            fields["addition_period"] = batch.addition_period
        return fields

    def spec(self, spec: AttentionSpec) -> Fields:
        bias = spec.relative_bias
        return {
            "kv_head_of": self.array(spec.kv_head_of, torch.int32),
            "sinks": self.array(spec.sinks, torch.float32),
            "relative_bias": self.array(bias, torch.float32),
            "heads": spec.kv_head_of.numel(),
            "window": spec.window or 0,
            "causal": spec.causal,
            "chunked": spec.chunked,
            "reach": 0 if bias is None else bias.shape[1] // 2,
            "latent": spec.latent or 0,
            "scale": spec.scale,
            "softcap": spec.softcap or 0,
        }

    def norm(self, norm: Norm | None) -> Fields:
        return {"weight": self.array(norm.weight, torch.float32), "eps": norm.eps} if norm else {}

    def attention(self, rotation: Rotation, cache: LayerCache, spec: AttentionSpec) -> Fields:
        positions, width = (0, 0) if rotation.table is None else rotation.table.shape
        span, rate = rotation.query_growth or (0, 0)
        turning = {
            "query_norm": self.norm(rotation.query_norm),
            "key_norm": self.norm(rotation.key_norm),
            "value_norm": self.norm(rotation.value_norm),
            "stores_kv": rotation.stores_kv,
            "table": self.array(rotation.table, torch.float32),
            "positions": positions,
            "width": width,
            "growth_span": span,
            "growth_rate": rate,
        }
        return {"rotation": turning, "cache": self.cache(cache), "spec": self.spec(spec)}

    def latent_rotation(self, rotation: LatentRotation) -> Fields:
        (positions, width), table = rotation.table.shape, self.array(rotation.table, torch.float32)
        sizes = {"positions": positions, "width": width}
        return {"norm": self.norm(rotation.norm), "table": table} | sizes

    def rule(self, rule: RoutingRule) -> Fields:
        counts = ("routed", "chosen", "groups", "kept_groups", "shared")
        same = (*counts, "normalize", "scale", "shared_gate", "weighs_inputs")
        return {name: getattr(rule, name) for name in same} | {
            "sigmoid": rule.scoring == "sigmoid",
            "choice_bias": self.array(rule.choice_bias, torch.float32),
            "expert_scales": self.array(rule.expert_scales, torch.float32),
        }

    def stack(self, stack: ExpertStack, gate: ExpertGate | None) -> Fields:
        assert isinstance(stack.linear, PackedLinear)
        fields = {"linear": stack.linear.native[0], "count": stack.count, "outputs": stack.outputs}
        if isinstance(gate, ClampedGate):
            return fields | {"gate": constants.CLAMPED, "clamp": (gate.slope, gate.limit)}
        return fields | {"gate": GATES[gate]}

    def convolution(self, convolution: Convolution, state: StatePlace) -> Fields:
        taps, channels = convolution.weight.shape
        return {
            "weight": self.array(convolution.weight, torch.float32),
            "bias": self.array(convolution.bias, torch.float32),
            "taps": taps,
            "channels": channels,
            "silu": convolution.silu,
            "state": self._state(state),
        }

    def recurrence(self, rule: Recurrence, state: StatePlace) -> Fields:
        vectors, sizes = ("rates", "step_bias", "skip"), ("key_heads", "key_dim", "value_dim")
        return {
            **{name: self.array(getattr(rule, name), torch.float32) for name in vectors},
            **{name: getattr(rule, name) for name in sizes},
            "key_head_of": self.array(rule.key_head_of, torch.int32),
            "heads": len(rule.rates),
            "least_step": rule.step_limits[0],
            "most_step": rule.step_limits[1],
            "state": self._state(state),
        }

    def _state(self, state: StatePlace) -> tuple[Any, ...]:
        if state.pool.dtype != torch.float32 or not state.pool.is_contiguous():
            raise ValueError("states must lie in a dense pool of float32")
        return self.array(state.pool, torch.float32), *state.pool.shape, state.offset

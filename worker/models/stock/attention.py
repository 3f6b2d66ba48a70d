"""Paged attention, behind transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from shoal.engine.cache.kinds import CacheKind, attention_kind
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import AttentionSpec, Batch, LayerCache
from shoal.worker.models.sharding import Heads

PAGED = "shoal"  # it has no mask function, so transformers makes no masks for it

Attend = Callable[..., Tensor]
_attend: ContextVar[Attend] = ContextVar("attend")


@dataclass(frozen=True, slots=True)
class AttentionCall:
    """One use of attention in a forward pass. Each has KV of its own, found by its turn."""

    module: str
    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    window: int | None
    softcap: float | None

    @property
    def head_dim(self) -> int:
        """The narrower of keys and values is padded with zeros."""
        return max(self.key_dim, self.value_dim)

    def cache_group(self, context: int) -> CacheKind:
        return attention_kind(self.window).within(context)

    def spec(self, device: torch.device) -> AttentionSpec:
        heads = Heads(range(self.query_heads), range(self.kv_heads))
        kv_head_of = torch.tensor(heads.kv_head_of, dtype=torch.int32, device=device)
        return AttentionSpec(kv_head_of, self.head_dim, self.scale, self.window, self.softcap)


@dataclass(slots=True)
class PagedLayer:
    spec: AttentionSpec
    cache: LayerCache
    group: int


def dispatch(*arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return _attend.get()(*arguments, **options), None


AttentionInterface.register(PAGED, dispatch)


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """Route this thread's attention. Not every model passes keyword arguments down to it."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


class PagedPass:
    """The attention of one step."""

    def __init__(
        self, layers: Sequence[PagedLayer], batches: Sequence[Batch], kernels: Kernels
    ) -> None:
        self.remaining, self._batches, self._kernels = iter(layers), batches, kernels

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> Tensor:
        layer, kernels = next(self.remaining), self._kernels
        spec, batch = layer.spec, self._batches[layer.group]
        if spec.sinks is None and (sinks := options.get("s_aux")) is not None:
            spec = layer.spec = replace(spec, sinks=sinks.flatten().float())
        queries, keys, values = (self._packed(x, spec.head_dim) for x in (query, key, value))
        kernels.write_kv(keys, values, layer.cache, batch.slots)
        output = kernels.attend(queries, layer.cache, spec, batch)
        return output[None, :, :, : value.shape[-1]].contiguous()

    def _packed(self, x: Tensor, head_dim: int) -> Tensor:
        """[1, heads, T, width] to [T, heads, head_dim]."""
        x = x[0].transpose(0, 1).to(self._kernels.activation_dtype)
        if x.shape[-1] < head_dim:
            x = nn.functional.pad(x, (0, head_dim - x.shape[-1]))
        return x if x.stride(-1) == 1 else x.contiguous()

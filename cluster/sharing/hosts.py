"""Each CPU model's part of one host. It is the same whichever models are awake."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from shoal.cluster.config.model import Config
from shoal.cluster.sharing.lineup import Lineup, ListedModel
from shoal.engine.cache.memory_plan import Memory, format_size
from shoal.engine.cache.memory_shares import MemoryNeed, divide


@dataclass(frozen=True)
class HostShare:
    config: Config  # held to the share
    size: int  # of each replica, in bytes
    refusal: str | None = None


def ranks_on_a_host(config: Config) -> int:
    return min(config.ranks_per_node or config.num_ranks, config.num_ranks)


def share_host(lineup: Lineup, memory: Memory, copies: Sequence[int]) -> list[HostShare]:
    """`memory` is as it was before any model loaded. `copies` may come to run on this host."""
    needs = [
        _need_here(model, memory, count) for model, count in zip(lineup.models, copies, strict=True)
    ]
    budget = lineup.budget(memory, "cpu")
    shares = []
    for model, need, count, size in zip(
        lineup.models, needs, copies, divide(budget, needs, copies), strict=True
    ):
        config, refusal = model.config, None
        fills = config.memory_fraction or lineup.memory_fraction
        limit: int | None = size - (need.beside_plan if need else 0)
        if not size:
            limit, refusal = None, _no_room(model, need, count, budget)
        elif need and size == need.wanted and not (fills or config.memory_limit):
            limit = None  # it would take no more anyway
        # A fraction is of what is free at the time, so the limit stands in for it.
        bounds = {"memory_fraction": 1.0 if fills else None, "memory_limit": limit}
        shares.append(HostShare(config.model_copy(update=bounds), size, refusal))
    return shares


def _need_here(model: ListedModel, memory: Memory, copies: int) -> MemoryNeed | None:
    config, need = model.config, model.need
    beside = need.beside_plan if need else 0
    if config.memory_fraction:
        size = int(config.memory_fraction * memory.available) // max(copies, 1)
        size = min(size, config.memory_limit or size) + beside
        return MemoryNeed(size, size, size, beside)
    if need is not None:
        part = ranks_on_a_host(config) / config.num_ranks
        need = MemoryNeed(*(int(size * part) for size in astuple(need)))
    return within_limit(need, config.memory_limit)


def within_limit(need: MemoryNeed | None, limit: int | None) -> MemoryNeed | None:
    """A model's own `memory_limit` is set aside for it, as far as it can use that."""
    if limit is None:
        return need
    size = min(limit + need.beside_plan, need.wanted) if need else limit
    return MemoryNeed(size, size, size, need.beside_plan if need else 0)


def _no_room(model: ListedModel, need: MemoryNeed | None, copies: int, budget: int) -> str:
    if need is None:
        return (
            f"it has no share of this host's memory, since at the server's start {model.unsized}; "
            "once that is mended, restart the server"
        )
    each = f" for each of {copies} replicas" if copies > 1 else ""
    others = ", less what those listed before it need" if need.least * copies <= budget else ""
    return (
        f"not enough memory on this host: it needs {format_size(need.least)}{each}, and the "
        f"models have {format_size(budget)} in all{others}; use quantization, fewer replicas or "
        "fewer models, or raise memory_fraction"
    )

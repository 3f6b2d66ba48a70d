"""Which models have GPUs to themselves, and what part of one the others reserve from Ray.

Ray puts a fraction on the fullest GPU that has room. Fractions are unequal only when they all
share one GPU, since on several the order of waking could leave the last with no room.
"""

import math
from dataclasses import replace
from operator import mul

from shoal.cluster.config.model import Config
from shoal.cluster.sharing.hosts import within_limit
from shoal.cluster.sharing.lineup import Lineup, ListedModel
from shoal.engine.cache.memory_plan import USUAL_FRACTION, Memory, format_size
from shoal.engine.cache.memory_shares import MemoryNeed, divide

Shares = dict[str, int]  # bytes for each replica, by the name of each model that shares a GPU


def asked_part(config: Config) -> float | None:
    """The part of a GPU that a model's own keys ask for. NCCL needs a GPU for each rank."""
    part = config.rank_resources.get("GPU") or config.memory_fraction
    return part if part and part < 1 and config.num_ranks == 1 else None


def as_asked(lineup: Lineup) -> Lineup:
    """Each model takes whole GPUs, unless its own keys ask for a part."""
    return replace(lineup, models=[_as_asked(lineup, model) for model in lineup.models])


def are_too_few(configs: list[Config], count: int) -> bool:
    on_gpus = [config for config in configs if config.device == "cuda"]
    return sum(_gpus(config, asked_part(config) or 1) for config in on_gpus) > count + 1e-9


def share_gpus(lineup: Lineup, count: int, memory: Memory) -> Lineup:
    """For `count` GPUs that are too few. Models are admitted in order, and the smallest share."""
    budget = lineup.budget(memory, "cuda")
    on_gpus = [m for m in lineup.models if m.config.device == "cuda" and not m.refusal]
    admitted: list[ListedModel] = []
    shares: Shares = {}
    settled: dict[str, ListedModel] = {}
    for model in on_gpus:
        sized = replace(model, need=_need(model, memory))
        if sized.need and (layout := _lay_out([*admitted, sized], count, budget)) is not None:
            admitted, shares = [*admitted, sized], layout
        else:
            settled[model.name] = replace(model, refusal=_no_room(sized, count, budget))
    for model in admitted:
        config = model.config
        if model.need and (size := shares.get(model.name)):
            part = max(math.floor(1e4 * size / budget), 1) / 1e4
            size = min(size, int((asked_part(config) or 1) * memory.total))
            limit = min(max(size - model.need.beside_plan, 1), config.memory_limit or size)
            config = _reserving(config, part, memory_fraction=1.0, memory_limit=limit)
        else:
            config = _reserving(lineup.alone(config), 1.0)
        settled[model.name] = replace(model, config=config)
    return replace(lineup, models=[settled.get(model.name, model) for model in lineup.models])


def _as_asked(lineup: Lineup, model: ListedModel) -> ListedModel:
    config = model.config
    if config.device != "cuda":
        return model
    if (part := asked_part(config)) is None:
        return replace(model, config=lineup.alone(config))
    fraction = config.memory_fraction or part * (lineup.memory_fraction or USUAL_FRACTION["cuda"])
    return replace(model, config=_reserving(config, part, memory_fraction=fraction))


def _reserving(config: Config, part: float, **bounds: float) -> Config:
    resources = config.rank_resources | {"GPU": part}
    return config.model_copy(update={"rank_resources": resources, **bounds})


def _gpus(config: Config, for_each_rank: float = 1) -> float:
    return for_each_rank * config.num_ranks * config.most_replicas


def _need(model: ListedModel, memory: Memory) -> MemoryNeed | None:
    if model.need and (part := asked_part(model.config)):
        return within_limit(model.need, int(part * memory.total) - model.need.beside_plan)
    return model.need and within_limit(model.need, model.config.memory_limit)


def _lay_out(models: list[ListedModel], count: int, budget: int) -> Shares | None:
    """With as many of the largest on GPUs of their own as can be, or None if they cannot fit."""
    needs = {model.name: model.need for model in models if model.need}
    if any(need.least > budget for need in needs.values()):
        return None
    order = sorted(
        models,
        key=lambda m: (
            m.config.num_ranks == 1,
            bool(asked_part(m.config)),
            -needs[m.name].enough,
        ),
    )
    for alone in range(len(order), -1, -1):
        sharers = order[alone:]
        left = count - int(sum(_gpus(model.config) for model in order[:alone]))
        copies = [model.config.most_replicas for model in sharers]
        if any(model.config.num_ranks > 1 for model in sharers):
            break
        if left < bool(sharers):
            continue
        if left == 1:
            sizes = divide(budget, [needs[model.name] for model in sharers], copies)
            # What is spare goes to all, since a forecast may fall short of what a replica measures.
            spare = (budget - sum(map(mul, sizes, copies))) // max(sum(copies), 1)
            sizes = [size and size + spare for size in sizes]
        else:
            sizes = [budget // math.ceil(sum(copies) / left) for _ in sharers]
        shares = {model.name: size for model, size in zip(sharers, sizes, strict=True)}
        if all(size >= needs[name].least for name, size in shares.items()):
            return shares
    return None


def _no_room(model: ListedModel, count: int, budget: int) -> str:
    if model.need is None:
        return f"{model.unsized}; once that is mended, restart the server"
    return (
        f"not enough room on the GPUs: each of its {_gpus(model.config):g} rank(s) needs "
        f"{format_size(model.need.least)}, and {count} GPU(s) with a budget of "
        f"{format_size(budget)} each must also hold the models listed before it; use "
        "quantization, fewer replicas or fewer models, or give one of them device: cpu"
    )

"""`shoal plan` for a config with `models`: what a server on one machine would give each."""

from dataclasses import asdict, dataclass

import torch
from rich.table import Table

from shoal.cluster.config.model import Config
from shoal.cluster.sharing import gpus
from shoal.cluster.sharing.hosts import share_host
from shoal.cluster.sharing.lineup import ListedModel
from shoal.cluster.sharing.planning import assign, prepared, settings_to_size
from shoal.cluster.terminal import console, one_line, to_json
from shoal.engine.cache.memory_plan import Memory, format_size
from shoal.engine.errors import SetupError
from shoal.worker.devices.availability import best_device
from shoal.worker.devices.choice import open_device
from shoal.worker.devices.host import threads_per_rank
from shoal.worker.forecast import forecast
from shoal.worker.needs import sizing_of


@dataclass
class _Row:
    """Sizes are of one replica on the host, or of its largest rank on a GPU."""

    model: str
    device: str
    replicas: int
    gpus: float = 0  # that each replica reserves
    threads: int | None = None
    weights: int = 0
    kv: int = 0
    working: int = 0
    total: int = 0  # with its processes' own memory
    max_model_len: int = 0
    error: str | None = None


def show_models(server: Config, device_memory: int | None, count: int | None, as_json: bool) -> int:
    """Returns the exit status."""
    configs = server.each_model()
    if any(config.device == "auto" for config in configs):
        auto = {"device": "cuda" if device_memory else best_device()}
        configs = [c.model_copy(update=auto) if c.device == "auto" else c for c in configs]
    kinds = sorted({config.device for config in configs})
    given = Memory(device_memory, device_memory) if device_memory else None
    memories = {
        kind: given if given and kind == kinds[-1] else open_device(kind, 0).memory()
        for kind in kinds
    }
    count = count or (1 if given else torch.cuda.device_count())
    models = prepared(configs, lambda config: config)
    configs = [model.config for model in models if not model.refusal]
    sizings = {c.names[0]: sizing_of(settings_to_size(server, c)) for c in configs}
    scarce = count if gpus.are_too_few(configs, count) else None
    lineup = assign(server, models, sizings, scarce, memories.get("cuda"))
    copies = [m.config.most_replicas * (m.config.device == "cpu" and not m.refusal) for m in models]
    shares = share_host(lineup, memories.get("cpu", Memory(0, 0)), copies)
    rows = []
    for model, share, on_host in zip(lineup.models, shares, copies, strict=True):
        if not on_host:
            rows.append(_row(model, model.config, memories[model.config.device], model.refusal))
        elif on_host == sum(copies):
            memory = Memory(memories["cpu"].total, memories["cpu"].available // on_host)
            rows.append(_row(model, lineup.alone(model.config), memory, None))
        else:
            rows.append(_row(model, share.config, memories["cpu"], share.refusal))
    budgets: dict[str, int] = {
        kind: lineup.budget(memory, kind) for kind, memory in memories.items()
    }
    if as_json:
        print(to_json({"models": [*map(asdict, rows)], "budgets": budgets}, indent=2))
    else:
        _show(rows, budgets, count)
    return int(any(row.error for row in rows))


def _row(model: ListedModel, config: Config, memory: Memory, refusal: str | None) -> _Row:
    row = _Row(
        model.name,
        config.device,
        config.most_replicas,
        error=model.refusal or model.unsized or refusal,
    )
    if row.error or model.need is None:
        return row
    try:
        plan = forecast(config.engine_settings(), memory.available).memory_plan
    except SetupError as error:
        row.error = str(error)
        return row
    if config.device == "cuda":
        row.gpus = config.rank_resources.get("GPU", 1) * config.num_ranks
    else:
        ranks = config.num_ranks * config.most_replicas
        row.threads = config.threads or threads_per_rank(ranks)
    uses = plan.usage if config.device == "cpu" else [max(plan.usage, key=lambda use: use.total)]
    row.weights, row.kv = sum(use.weights for use in uses), sum(use.kv for use in uses)
    row.working = sum(use.working for use in uses) + model.need.beside_plan
    row.total, row.max_model_len = row.weights + row.kv + row.working, plan.capacity.max_model_len
    return row


def _show(rows: list[_Row], budgets: dict[str, int], count: int) -> None:
    table, screen = Table(box=None, pad_edge=False), console()
    table.add_column("model", overflow="fold")
    for name in ("replicas", "each on", "weights", "KV", "working", "total", "context"):
        table.add_column(name, justify="right", no_wrap=True)
    for row in rows:
        if not row.error:
            place = f"{row.gpus:.3g} GPU" if row.gpus else f"{row.threads} threads"
            sizes = map(format_size, (row.weights, row.kv, row.working, row.total))
            table.add_row(
                one_line(row.model), str(row.replicas), place, *sizes, str(row.max_model_len)
            )
    screen.print(table, "", sep="\n")
    if "cpu" in budgets:
        used = sum(row.total * row.replicas for row in rows if row.device == "cpu")
        budget = format_size(budgets["cpu"])
        screen.print(f"The host: {format_size(used)} planned, of a budget of {budget}")
    if "cuda" in budgets:
        used_gpus = sum(row.gpus * row.replicas for row in rows)
        budget = format_size(budgets["cuda"])
        screen.print(f"GPUs: {used_gpus:.3g} of {count} reserved, with a budget of {budget} each")
    for row in rows:
        if row.error:
            screen.print(one_line(f"{row.model} would fail: {row.error}"), soft_wrap=True)

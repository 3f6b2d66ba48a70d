"""`shoal simulate`: what a trace would do to a cluster that you do not have to start."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shoal.cluster.cli import flags

if TYPE_CHECKING:
    from shoal.cluster.config import Config
    from shoal.cluster.routing.policies import PolicyName
    from shoal.cluster.simulator.cluster import Setup
    from shoal.cluster.simulator.cost import CostModel


def simulate(
    trace: Annotated[Path, typer.Argument(help="Mooncake's JSON Lines or Azure's CSV.")],
    config: Annotated[
        Path | None, typer.Option(help="A server's config file, for its settings below and more.")
    ] = None,
    replicas: Annotated[
        str | None, typer.Option(metavar="N|MIN:MAX", help="A range autoscales.  [default: 8]")
    ] = None,
    routing: Annotated[
        list[str] | None,
        typer.Option(metavar="POLICY", help="Repeatable. Unset, all policies are compared."),
    ] = None,
    cache_tokens: Annotated[
        str | None, typer.Option(metavar="N", help="KV tokens per replica.  [default: 1M]")
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(min=1, help="Tokens per block.  [default: 512 with hash_ids, else 16]"),
    ] = None,
    max_batch_tokens: Annotated[
        int | None, typer.Option(help="Tokens per step.  [default: 8192]")
    ] = None,
    max_running: Annotated[
        int | None, typer.Option(help="Requests that a replica runs at once.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="fifo|prefill-first|priority", help="As in serve.")
    ] = None,
    cost: Annotated[
        Path | None, typer.Option(help="A YAML cost model. Unset, an 8B model on a large GPU.")
    ] = None,
    speed: Annotated[
        float,
        typer.Option(
            min=1e-3, max=1e6, callback=flags.numeric, help="Make arrivals this many times as fast."
        ),
    ] = 1.0,
    requests: Annotated[
        int | None, typer.Option("--requests", "-n", min=1, help="Replay only the first so many.")
    ] = None,
    as_json: flags.Json = False,
    plot: flags.Plot = None,
) -> None:
    """Replay a trace on a simulated cluster.

    The scheduler, router and autoscaler are the real ones. A cost model stands in for the ranks.
    """
    from dataclasses import replace

    from shoal.cluster.cli import plots
    from shoal.cluster.cli.simulate_report import run_and_report
    from shoal.cluster.config import Config
    from shoal.cluster.config_file import load_config
    from shoal.cluster.simulator.cost import CostModel
    from shoal.cluster.simulator.traces import CHUNK_TOKENS, read_trace

    given = {"replicas": replicas, "scheduler": scheduler, "max_running": max_running}
    settings = load_config(
        Config, config, {**given, "max_batch_tokens": max_batch_tokens, "model": "simulated"}
    )
    policies = _policies(routing, settings)
    cost_model = load_config(CostModel, cost, environ={})
    if plot:
        plots.require_plottable(plot)
    replayed = [replace(r, arrival_s=r.arrival_s / speed) for r in read_trace(trace)[:requests]]
    if block_size is None:
        # Smaller blocks would find no more hits than the trace records, and take much longer.
        is_chunked = any(request.chunk_ids for request in replayed)
        is_free = "block_size" not in settings.model_fields_set
        block_size = CHUNK_TOKENS if is_chunked and is_free else settings.block_size
    setup = _setup(settings, cost_model, block_size, cache_tokens)
    run_and_report(replayed, setup, policies, as_json, plot)


def _policies(names: list[str] | None, settings: "Config") -> list["PolicyName"]:
    from shoal.cluster.routing.policies import POLICIES

    if not names:
        return [settings.routing] if "routing" in settings.model_fields_set else list(POLICIES)
    wanted = {name.replace("_", "-") for listed in names for name in listed.split(",")}
    for name in wanted - set(POLICIES):
        cause = f"{name!r} is not one of {', '.join(POLICIES)}"
        raise typer.BadParameter(cause, param_hint="--routing")
    return [name for name in POLICIES if name in wanted]


def _setup(
    settings: "Config", cost: "CostModel", block_size: int, cache_tokens: str | None
) -> "Setup":
    from shoal.cluster.simulator.cluster import Setup
    from shoal.engine.settings import parse_size

    tokens: object = settings.num_blocks * settings.block_size if settings.num_blocks else 10**6
    with suppress(ValueError):
        tokens = cache_tokens or tokens
        tokens = parse_size(tokens)
    if not isinstance(tokens, int) or not 1 <= tokens // block_size <= 2**24:
        cause = f"write a count like 200k or 1M, of 1 to {2**24} blocks of {block_size}"
        raise typer.BadParameter(cause, param_hint="--cache-tokens")
    has_replicas = "replicas" in settings.model_fields_set
    return Setup(
        min_replicas=settings.min_replicas if has_replicas else 8,
        max_replicas=settings.max_replicas if has_replicas else 8,
        num_blocks=tokens // block_size,
        block_size=block_size,
        max_batch_tokens=settings.max_batch_tokens or 8192,
        max_running=settings.max_running,
        max_queued=settings.max_queued * settings.gateways,
        max_model_len=settings.max_model_len,
        scheduler=settings.scheduler,
        admission_margin=settings.admission_margin,
        prefix_caching=settings.prefix_caching,
        autoscaling=settings.autoscaling,
        cost=cost,
    )

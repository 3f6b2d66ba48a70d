"""`shoal simulate`: what a trace would do to a cluster that you do not have to start."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shoal.cluster.cli import flags

if TYPE_CHECKING:
    from shoal.cluster.config.model import Config
    from shoal.cluster.routing.policies import PolicyName
    from shoal.cluster.simulator.assumptions import AssumedDevice, Assumptions
    from shoal.cluster.simulator.setup import Setup

_MOST_BLOCKS = 2**24


def simulate(
    trace: Annotated[
        Path, typer.Argument(help="Shoal's request log, or Mooncake's or Azure's trace.")
    ],
    config: Annotated[
        Path | None, typer.Option(help="A server's config file, for its settings below and more.")
    ] = None,
    model: Annotated[
        str | None,
        flags.setting("NAME", "A Hub name, or a folder with a config.json. Unset, an 8B model."),
    ] = None,
    tensor_parallel: Annotated[str | None, flags.setting("N", "Ranks per replica.")] = None,
    device: Annotated[str | None, flags.setting("cuda|cpu", "Unset or auto, a large GPU.")] = None,
    device_memory: Annotated[
        str | None, flags.setting("SIZE", "Of each device.  [default: 80GiB, or 16GiB on cpu]")
    ] = None,
    device_bandwidth: Annotated[
        str | None, flags.setting("SIZE", "Read each second.  [default: 2.3TB, or 50GB on cpu]")
    ] = None,
    device_tflops: Annotated[
        str | None, flags.setting("F", "Sustained TFLOP/s.  [default: 500, or 0.5 on cpu]")
    ] = None,
    network_bandwidth: Annotated[
        str | None, flags.setting("SIZE", "Fetched each second.  [default: 10GB, or 1GB on cpu]")
    ] = None,
    replicas: Annotated[
        str | None, typer.Option(metavar="N|MIN:MAX", help="A range autoscales.  [default: 8]")
    ] = None,
    prefill_replicas: Annotated[
        str | None, typer.Option(metavar="N|MIN:MAX", help="As in serve.  [default: 0]")
    ] = None,
    routing: Annotated[
        list[str] | None,
        typer.Option(metavar="POLICY", help="Repeatable. Unset, all policies are compared."),
    ] = None,
    cache_tokens: Annotated[
        str | None,
        typer.Option(metavar="N", help="KV tokens per replica.  [default: the model's, or 1M]"),
    ] = None,
    host_tokens: Annotated[
        str | None,
        typer.Option(metavar="N", help="Of the host tier, or 0.  [default: as a server sizes it]"),
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(min=1, help="Tokens per block.  [default: 512 with hash_ids, else 16]"),
    ] = None,
    max_batch_tokens: Annotated[
        int | None, typer.Option(help="Tokens per step.  [default: the model's, or 8192]")
    ] = None,
    max_running: Annotated[
        int | None, typer.Option(help="Sequences that a replica runs at once.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="fifo|prefill-first|priority", help="As in serve.")
    ] = None,
    target_gap_s: Annotated[
        str | None, typer.Option(metavar="SECONDS|auto|off", help="As in serve.")
    ] = None,
    cost: Annotated[
        Path | None, typer.Option(help="A YAML file of costs, which beat the model's.")
    ] = None,
    time_unit: Annotated[
        str | None,
        flags.setting("s|ms|us|ns|days", "Of timestamps that are numbers. Unset, the trace tells."),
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
    from shoal.cluster.cli import plots
    from shoal.cluster.cli.simulate_report import run_and_report
    from shoal.cluster.config.adapted import with_own_adapter
    from shoal.cluster.config.choice import choose_entry
    from shoal.cluster.config.model import Config
    from shoal.cluster.config.sources import load_config, merge_settings, validate_settings
    from shoal.cluster.simulator.arrivals import UNITS
    from shoal.cluster.simulator.assumptions import assume
    from shoal.cluster.simulator.cost import CostModel
    from shoal.cluster.simulator.traces import CHUNK_TOKENS, read_trace

    given = {"model": model, "tensor_parallel": tensor_parallel, "device": device}
    given |= {"replicas": replicas, "prefill_replicas": prefill_replicas, "scheduler": scheduler}
    given["target_gap_s"] = target_gap_s
    sizes = {"max_running": max_running, "max_batch_tokens": max_batch_tokens}
    merged = merge_settings(Config, config, given | sizes)
    choose_entry(merged)
    has_model = "model" in merged.values
    merged.values.setdefault("model", "simulated")
    settings = validate_settings(Config, merged)
    settings = with_own_adapter(settings) if has_model else settings
    policies = _policies(routing, settings)
    hardware = _device(settings, device_memory, device_bandwidth, device_tflops, network_bandwidth)
    costs = load_config(CostModel, cost, environ={})
    tokens = _tokens(cache_tokens, "--cache-tokens", 1), _tokens(host_tokens, "--host-tokens", 0)
    if time_unit not in (None, *UNITS):
        cause = f"{time_unit!r} is not one of {', '.join(UNITS)}"
        raise typer.BadParameter(cause, param_hint="--time-unit")
    if plot:
        plots.require_plottable(plot)
    trace_notes: list[str] = []
    recorded = read_trace(trace, time_unit, trace_notes.append, settings.names)[:requests]
    replayed = [replace(request, arrival_s=request.arrival_s / speed) for request in recorded]
    assumed = assume(settings, settings.model if has_model else None, hardware, costs, *tokens)
    assumed.notes.extend(trace_notes)
    if block_size is None:
        # Smaller blocks would find no more hits than the trace records, and take much longer.
        is_chunked = any(request.chunk_ids for request in replayed)
        is_free = "block_size" not in settings.model_fields_set
        block_size = CHUNK_TOKENS if is_chunked and is_free else settings.block_size
    setup = _setup(settings, assumed, block_size)
    run_and_report(replayed, setup, assumed, policies, as_json, plot)


def _policies(names: list[str] | None, settings: "Config") -> list["PolicyName"]:
    from shoal.cluster.routing.policies import POLICIES

    if not names:
        return [settings.routing] if "routing" in settings.model_fields_set else list(POLICIES)
    wanted = {name.replace("_", "-") for listed in names for name in listed.split(",")}
    for name in wanted - set(POLICIES):
        cause = f"{name!r} is not one of {', '.join(POLICIES)}"
        raise typer.BadParameter(cause, param_hint="--routing")
    return [name for name in POLICIES if name in wanted]


def _device(
    settings: "Config",
    memory: str | None,
    bandwidth: str | None,
    tflops: str | None,
    network: str | None,
) -> "AssumedDevice":
    """auto does not look at this machine, so that a simulation gives the same figures anywhere."""
    from pydantic import BaseModel, Field

    from shoal.cluster.config.sources import load_config
    from shoal.cluster.simulator.assumptions import DEVICES
    from shoal.engine.settings import Size

    usual = DEVICES["cpu" if settings.device == "cpu" else "cuda"]

    class DeviceFlags(BaseModel):
        device_memory: Size = usual.memory
        device_bandwidth: Size = Field(int(usual.bytes_per_s), ge=10**8)
        device_tflops: float = Field(usual.tflops, ge=1e-3, allow_inf_nan=False)
        network_bandwidth: Size = Field(int(usual.network_bytes_per_s), ge=10**5)

    bandwidth = bandwidth and bandwidth.removesuffix("/s")
    given = {"device_memory": memory, "device_bandwidth": bandwidth, "device_tflops": tflops}
    given["network_bandwidth"] = network and network.removesuffix("/s")
    chosen = load_config(DeviceFlags, None, given, environ={})
    return replace(
        usual,
        memory=chosen.device_memory,
        bytes_per_s=chosen.device_bandwidth,
        tflops=chosen.device_tflops,
        network_bytes_per_s=chosen.network_bandwidth,
    )


def _tokens(text: str | None, flag: str, least: int) -> int | None:
    from shoal.engine.settings import parse_size

    if text is None:
        return None
    with suppress(ValueError):
        if isinstance(tokens := parse_size(text), int) and tokens >= least:
            return tokens
    raise typer.BadParameter("write a count like 200k or 1M", param_hint=flag)


def _setup(settings: "Config", assumed: "Assumptions", block_size: int) -> "Setup":
    from shoal.cluster.simulator.setup import Setup

    num_blocks = assumed.cache_tokens // block_size
    if not 1 <= num_blocks <= _MOST_BLOCKS:
        cause = (
            f"{assumed.cache_tokens:,} tokens are not 1 to {_MOST_BLOCKS} blocks of {block_size}; "
            "write a count like 200k or 1M"
        )
        raise typer.BadParameter(cause, param_hint="--cache-tokens")
    if (host_blocks := assumed.host_tokens // block_size) > 4 * _MOST_BLOCKS:
        cause = f"{assumed.host_tokens:,} tokens are too many for blocks of {block_size}"
        raise typer.BadParameter(cause, param_hint="--host-tokens")
    if settings.max_prefill_replicas and not settings.prefix_caching:
        raise typer.BadParameter("it needs prefix_caching", param_hint="prefill_replicas")
    has_replicas = "replicas" in settings.model_fields_set
    return Setup(
        min_replicas=settings.min_replicas if has_replicas else 8,
        max_replicas=settings.max_replicas if has_replicas else 8,
        num_blocks=num_blocks,
        block_size=block_size,
        max_batch_tokens=assumed.max_batch_tokens,
        max_running=settings.max_running,
        max_queued=settings.max_queued * settings.gateways,
        max_model_len=settings.max_model_len,
        scheduler=settings.scheduler,
        target_gap_s=settings.wanted_gap_s,
        device=assumed.device.kind,
        admission_margin=settings.admission_margin,
        prefix_caching=settings.prefix_caching,
        host_blocks=host_blocks,
        disk_blocks=assumed.disk_tokens // block_size,
        rebalances=settings.rebalancing,
        min_prefill_replicas=settings.of_prefill().min_replicas,
        max_prefill_replicas=settings.max_prefill_replicas,
        prefill_threshold=settings.prefill_threshold,
        weights={name: tenant.weight for name, tenant in settings.tenants.items()},
        autoscaling=settings.autoscaling,
        cost=assumed.cost,
    )

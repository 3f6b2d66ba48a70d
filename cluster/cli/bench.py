"""`shoal bench`: throughput and latency of any OpenAI-compatible server, or of Shoal's gRPC."""

import re
from dataclasses import replace
from itertools import product
from typing import Annotated, Any

import typer

from shoal.cluster.bench.agent import AGENT, Conversations
from shoal.cluster.bench.workloads import PRESETS, Workload
from shoal.cluster.cli import flags

_COUNT = "N|MIN:MAX"
_NAMES = [*PRESETS, "agent"]


def _objective(text: str) -> Any:
    return typer.Option(metavar="SECONDS", min=1e-6, max=1e6, callback=flags.numeric, help=text)


def bench(
    target: Annotated[
        str, typer.Argument(help="An OpenAI-compatible URL, or Shoal's gRPC HOST:PORT.")
    ] = "http://127.0.0.1:8000",
    workload: Annotated[
        list[str] | None,
        typer.Option(
            "--workload",
            "-w",
            metavar="|".join(_NAMES),
            help="Repeatable. Unset, the first three; or chat, if other flags change its shape.",
        ),
    ] = None,
    concurrency: Annotated[
        list[int] | None,
        typer.Option("--concurrency", "-c", min=1, help="Requests open at once. Repeat to sweep."),
    ] = None,
    rate: Annotated[
        list[float] | None,
        typer.Option(
            min=1e-3,
            max=1e6,
            callback=flags.numeric,
            help="Poisson arrivals per second. Repeat to sweep.",
        ),
    ] = None,
    requests: Annotated[
        int | None, typer.Option("--requests", "-n", min=1, max=10**6, help="Requests per run.")
    ] = None,
    prompt_tokens: Annotated[
        str | None, typer.Option(metavar=_COUNT, help="Prompt length, after the shared prefix.")
    ] = None,
    output_tokens: Annotated[
        str | None, typer.Option(metavar=_COUNT, help="Answer length.")
    ] = None,
    shared_prefix: Annotated[
        int | None, typer.Option(min=0, help="Tokens that all prompts begin with.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Unset, the server's first that generates.")
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(
            min=0.1, max=1e6, callback=flags.numeric, help="Seconds that a request may take."
        ),
    ] = 600,
    max_first_token_s: Annotated[
        float | None, _objective("Report goodput: count only requests that begin this soon.")
    ] = None,
    max_gap_s: Annotated[
        float | None, _objective("Report goodput: count only requests with no longer gap.")
    ] = None,
    as_json: flags.Json = False,
    plot: flags.Plot = None,
    api_key: flags.ApiKey = None,
    tls: flags.Tls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Measure a server's throughput and latency."""
    import asyncio

    from shoal.cluster.bench.run import Objectives
    from shoal.cluster.bench.targets import grpc_target, open_ai_target
    from shoal.cluster.cli import plots
    from shoal.cluster.cli.bench_report import measure, report

    shape = {
        "requests": requests,
        "prompt_tokens": _span(prompt_tokens, "--prompt-tokens"),
        "output_tokens": _span(output_tokens, "--output-tokens"),
        "shared_prefix": shared_prefix,
    }
    shape = {name: value for name, value in shape.items() if value is not None}
    names = workload or (["chat"] if shape or concurrency or rate else list(PRESETS))
    workloads = _expand(names, shape, concurrency or [], rate or [])
    if plot:
        plots.require_plottable(plot)
    if (tls or tls_ca) and target.startswith("http://"):
        raise typer.BadParameter("TLS needs a URL that starts with https://")
    opened = (
        open_ai_target(target, model, flags.first_key(api_key), timeout, tls_ca)
        if target.startswith(("http://", "https://"))
        else grpc_target(flags.connection(target, api_key, tls, tls_ca), model, timeout)
    )
    objectives = (
        Objectives(max_first_token_s, max_gap_s) if max_first_token_s or max_gap_s else None
    )
    report(workloads, asyncio.run(measure(opened, workloads)), objectives, as_json, plot)


def _span(text: str | None, flag: str) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,7})(?:[:-](\d{1,7}))?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise typer.BadParameter("write a length like 128, or a range like 32:256", param_hint=flag)
    return int(match[1]), int(match[2] or match[1])


def _expand(
    names: list[str], shape: dict[str, Any], concurrencies: list[int], rates: list[float]
) -> dict[str, Workload | Conversations]:
    """Every workload under every load, by the label that it gets in the results."""
    workloads: dict[str, Workload | Conversations] = {}
    for name in (name for listed in names for name in listed.split(",")):
        if name not in _NAMES:
            cause = f"{name!r} is not one of {', '.join(_NAMES)}"
            raise typer.BadParameter(cause, param_hint="--workload")
        if name == "agent":
            workloads |= _agents(shape, concurrencies, rates)
            continue
        preset = PRESETS[name]
        for rate, limit in product(rates or [0], concurrencies or [0]):
            label = name + (f" c={limit}" if limit else "") + (f" {rate:g}/s" if rate else "")
            concurrency = limit or (None if rate else preset.concurrency)
            # A concurrency is only reached if there are requests enough.
            count = max(preset.requests, 2 * limit)
            workloads[label] = replace(
                preset, **{"requests": count, **shape}, concurrency=concurrency, rate=rate or None
            )
    return workloads


def _agents(
    shape: dict[str, Any], concurrencies: list[int], rates: list[float]
) -> dict[str, Conversations]:
    if rates or shape.keys() - {"requests"}:
        cause = "agent has lengths of its own, and takes only --requests and --concurrency"
        raise typer.BadParameter(cause, param_hint="--workload")
    by_limit = {
        f"agent c={limit}": replace(AGENT, **{"requests": limit, **shape}, concurrency=limit)
        for limit in concurrencies
    }
    return by_limit or {"agent": replace(AGENT, **shape)}

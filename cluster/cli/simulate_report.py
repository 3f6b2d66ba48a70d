"""Runs `shoal simulate`'s policies behind a progress bar, and shows the results."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from shoal.cluster.cli import plots
from shoal.cluster.routing.policies import PolicyName
from shoal.cluster.simulator.assumptions import Assumptions
from shoal.cluster.simulator.run import Outcome, Simulation, Summary
from shoal.cluster.simulator.setup import Setup
from shoal.cluster.simulator.traces import TraceRequest
from shoal.cluster.terminal import (
    console,
    figure,
    figures_table,
    latency_rows,
    one_line,
    progress_bar,
    sparkline,
    to_json,
)

_PLOT_COLUMNS = 60
_TEXT_COLUMNS = 80
_SHOWN_TENANTS = 8  # the busiest; --json has all
_TRANSFERS = {
    "tokens from host": "host_tokens",
    "tokens from disk": "disk_tokens",
    "tokens from peers": "fetched_tokens",
    "moved requests": "moves",
}


def run_and_report(
    trace: Sequence[TraceRequest],
    setup: Setup,
    assumed: Assumptions,
    policies: Sequence[PolicyName],
    as_json: bool,
    plot: Path | None,
) -> None:
    simulation = Simulation(trace, setup)
    with progress_bar(transient=True) as progress:
        bars = {name: progress.add_task(name, total=len(trace)) for name in policies}
        outcomes = [simulation.run(name, partial(progress.advance, bars[name])) for name in bars]
    pooled_hit_rate = simulation.pooled_hit_rate()
    summaries = [outcome.summary for outcome in outcomes]
    notes = [*assumed.notes, *_context_notes(trace, setup, assumed.context)]
    if as_json:
        report = {"pooled_hit_rate": pooled_hit_rate, "results": [*map(asdict, summaries)]}
        print(to_json(report | {"assumed": _as_record(assumed, notes)}, indent=2))
    else:
        screen = console()
        screen.print(_describe(trace, setup), "", sep="\n")
        screen.print(figures_table(policies, _rows(summaries, pooled_hit_rate, setup)))
        screen.print(*_timelines(outcomes, setup), sep="\n")
        print("\nAssumed", *map(_as_item, notes), sep="\n")
    if plot:
        plots.save_simulation_plot(plot, outcomes, pooled_hit_rate)


def _describe(trace: Sequence[TraceRequest], setup: Setup) -> str:
    count = " to ".join(map(str, sorted({setup.min_replicas, setup.max_replicas})))
    return (
        f"{len(trace):,} requests in {trace[-1].arrival_s / 60:.1f} minutes on {count} "
        f"replica{'s' * (count != '1')} of {setup.num_blocks:,} blocks of {setup.block_size}"
        + f", and up to {setup.max_prefill_replicas} for prefill"
        * bool(setup.max_prefill_replicas)
    )


def _context_notes(trace: Sequence[TraceRequest], setup: Setup, context: int | None) -> list[str]:
    limit = setup.capacity.max_model_len
    if context and (count := sum(context <= r.prompt_tokens < limit for r in trace)):
        return [
            f"Prompts beyond the model's context of {context:,} tokens are served all the same "
            f"({count:,} of them). Set max_model_len to refuse them, as a server would."
        ]
    return []


def _as_record(assumed: Assumptions, notes: list[str]) -> dict[str, Any]:
    return asdict(assumed) | {"cost": assumed.cost.model_dump(), "notes": notes}


def _as_item(note: str) -> str:
    return textwrap.fill(
        f"- {one_line(note)}",
        _TEXT_COLUMNS,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _rows(summaries: Sequence[Summary], pooled: float, setup: Setup) -> Iterator[list[str]]:
    if pooled:
        yield ["cache hits", *(f"{s.hit_rate:.1%}" for s in summaries)]
        yield [f"of pooled {pooled:.1%}", *(f"{s.hit_rate / pooled:.0%}" for s in summaries)]
    yield from latency_rows("first token", [s.first_token_ms for s in summaries])
    for name in list(summaries[0].tenants)[:_SHOWN_TENANTS]:
        waits = [s.tenants[name].first_token_ms for s in summaries]
        yield from latency_rows(f"  of {one_line(name):.16}", waits)
    yield from latency_rows("per token", [s.per_token_ms for s in summaries])
    yield ["output tokens/s", *(figure(s.output_tokens_per_s) for s in summaries)]
    yield ["preemptions", *(f"{s.preemptions:,}" for s in summaries)]
    for title, field in _TRANSFERS.items():
        if any(counts := [getattr(s, field) for s in summaries]):
            yield [title, *(f"{count:,}" for count in counts)]
    if any(s.refused for s in summaries):
        yield ["refused: queue full", *(f"{s.refused:,}" for s in summaries)]
    if any(s.too_long for s in summaries):
        yield ["refused: too long", *(f"{s.too_long:,}" for s in summaries)]
    if setup.min_replicas < setup.max_replicas:
        yield ["replicas, mean", *(figure(s.mean_replicas) for s in summaries)]
        yield ["replicas, peak", *(str(s.peak_replicas) for s in summaries)]


def _timelines(outcomes: Sequence[Outcome], setup: Setup) -> Iterator[str]:
    by_policy = {outcome.summary.routing: outcome for outcome in outcomes}
    waits = {name: o.first_token_timeline(_PLOT_COLUMNS) for name, o in by_policy.items()}
    yield from _timeline("First token p99 over time, 0 to {:,.0f} ms", waits)
    if setup.min_replicas < setup.max_replicas:
        sizes = {name: o.replica_timeline(_PLOT_COLUMNS) for name, o in by_policy.items()}
        yield from _timeline("Replicas ready over time, 0 to {:.0f}", sizes)


def _timeline(title: str, series: Mapping[str, Sequence[float | None]]) -> Iterator[str]:
    top = max(value or 0 for values in series.values() for value in values)
    yield "\n" + title.format(top)
    for name, values in series.items():
        yield f"{name:<16}{sparkline(values, top)}"

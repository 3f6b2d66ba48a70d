"""Runs `shoal bench`'s workloads behind a progress bar, and shows the results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from shoal.cluster.bench.agent import Conversations
from shoal.cluster.bench.run import BenchSummary, Objectives, Run, run_jobs, warm_up
from shoal.cluster.bench.targets import Target
from shoal.cluster.bench.workloads import Workload
from shoal.cluster.cli import plots
from shoal.cluster.terminal import (
    complain,
    console,
    figure,
    figures_table,
    latency_rows,
    progress_bar,
    to_json,
)
from shoal.engine.errors import ShoalError


async def measure(
    opened: AbstractAsyncContextManager[Target], workloads: Mapping[str, Workload | Conversations]
) -> dict[str, Run]:
    runs = {}
    async with opened as target:
        dialect = await warm_up(target)
        if dialect.caveat:
            complain(f"a note on this server: {dialect.caveat}")
        # It redraws rarely, since it may share its cores with the server.
        with progress_bar(transient=True, refresh_per_second=1) as progress:
            for label, workload in workloads.items():
                advance = partial(progress.advance, progress.add_task(label, total=workload.calls))
                jobs = workload.jobs(dialect.token_ids)
                runs[label] = await run_jobs(target, dialect, jobs, workload.concurrency, advance)
    return runs


def report(
    workloads: Mapping[str, Workload | Conversations],
    runs: Mapping[str, Run],
    objectives: Objectives | None,
    as_json: bool,
    plot: Path | None,
) -> None:
    """Show the results. Afterwards, raise if any request failed."""
    summaries = {label: run.summary(objectives) for label, run in runs.items()}
    if as_json:
        results = [
            {"workload": label, "shape": asdict(workloads[label]), **asdict(summary)}
            for label, summary in summaries.items()
        ]
        print(to_json({"results": results}, indent=2))
    else:
        console().print(figures_table(list(summaries), _rows(list(summaries.values()))))
    if plot:
        plots.save_bench_plot(plot, runs)
    for label, summary in summaries.items():
        if summary.cut_short:
            complain(f"{label}: {summary.cut_short} answers were shorter than asked for")
    if errors := [error for run in runs.values() for error in run.errors]:
        raise ShoalError(f"{len(errors)} requests failed; the first: {errors[0]}")


def _rows(summaries: Sequence[BenchSummary]) -> Iterator[list[str]]:
    yield ["output tokens/s", *(figure(s.output_tokens_per_s) for s in summaries)]
    yield ["requests/s", *(figure(s.requests_per_s) for s in summaries)]
    if good := [s.goodput for s in summaries if s.goodput]:
        yield ["good output tokens/s", *(figure(each.output_tokens_per_s) for each in good)]
        yield ["good requests/s", *(figure(each.requests_per_s) for each in good)]
        yield ["good requests", *(f"{each.share:.1%}" for each in good)]
    yield from latency_rows("first token", [s.first_token_ms for s in summaries])
    yield from latency_rows("gap", [s.gap_ms for s in summaries])
    yield from latency_rows("whole request", [s.request_ms for s in summaries])
    yield ["prompt cached", *(f"{s.cached_tokens / (s.prompt_tokens or 1):.0%}" for s in summaries)]
    yield ["requests", *(str(s.requests) for s in summaries)]
    yield ["failed", *(str(s.failed) for s in summaries)]
    yield ["seconds", *(figure(s.seconds) for s in summaries)]

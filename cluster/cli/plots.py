"""The image files that `bench` and `simulate` save. matplotlib is an optional dependency."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.cluster.cli.flags import require_writable
from shoal.engine.errors import SetupError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from shoal.cluster.bench.run import Run
    from shoal.cluster.simulator.run import Outcome


def require_plottable(path: Path) -> None:
    if find_spec("matplotlib") is None:
        raise SetupError("--plot needs matplotlib: pip install 'shoal-serve[plot]'")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SetupError(f"cannot save a plot as {path.name}: name a .png, .svg or .pdf file")
    require_writable(path)


def save_bench_plot(path: Path, runs: Mapping[str, "Run"]) -> None:
    figure, (speed, first, gaps) = _new_figure(1, 3)
    rates = {label: run.summary().output_tokens_per_s for label, run in runs.items()}
    _bars(speed, rates, "Output tokens per second", "{:,.0f}")
    _distributions(first, {k: run.first_tokens_s for k, run in runs.items()}, "First token")
    _distributions(gaps, {k: run.gaps_s for k, run in runs.items()}, "Gap between chunks")
    figure.savefig(path)


def save_simulation_plot(path: Path, outcomes: Sequence["Outcome"], pooled_hit_rate: float) -> None:
    figure, (cache, waits, timeline, size) = _new_figure(2, 2)
    by_policy = {outcome.summary.routing: outcome for outcome in outcomes}
    if pooled_hit_rate:
        rates = {name: 100 * outcome.summary.hit_rate for name, outcome in by_policy.items()}
        rates["one pooled cache"] = 100 * pooled_hit_rate
        _bars(cache, rates, "Prompt blocks from a cache (%)", "{:.1f}")
        cache.patches[-1].set_color("lightgray")
    else:
        p99s = {name: o.summary.first_token_ms.p99 for name, o in by_policy.items()}
        _bars(cache, p99s, "First token, p99 (ms)", "{:,.0f}")
    first_tokens = {name: [s for _, s in o.first_tokens] for name, o in by_policy.items()}
    _distributions(waits, first_tokens, "First token")
    scales = any(len({sample.replicas for sample in o.samples}) > 1 for o in outcomes)
    for outcome in outcomes:
        seconds = outcome.summary.seconds
        _over_time(timeline, outcome.first_token_timeline(30), seconds)
        values = outcome.replica_timeline(240) if scales else outcome.utilization_timeline(30)
        _over_time(size, values, seconds)
    timeline.set(title="First token, p99 (ms)", xlabel="minutes", ylim=(0, None))
    title = "Replicas ready" if scales else "Blocks held or waited for (%)"
    size.set(title=title, xlabel="minutes", ylim=(0, None))
    figure.savefig(path)


def _new_figure(rows: int, columns: int) -> tuple["Figure", list["Axes"]]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4 * rows), dpi=120, layout="constrained")
    figure.subplots(rows, columns)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def _bars(axes: "Axes", values: Mapping[str, float], title: str, pattern: str) -> None:
    """In the colours that the other panels give to the same names."""
    colours = [f"C{index}" for index in range(len(values))]
    bars = axes.barh(list(values), list(values.values()), height=0.6, color=colours)
    axes.bar_label(bars, fmt=pattern, padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_title(title)


def _over_time(axes: "Axes", values: Sequence[float | None], seconds: float) -> None:
    slice_minutes = seconds / 60 / len(values)
    points = {(i + 0.5) * slice_minutes: v for i, v in enumerate(values) if v is not None}
    axes.plot(list(points), list(points.values()), marker="." if len(points) < 30 else "")


def _distributions(axes: "Axes", seconds: Mapping[str, Sequence[float]], title: str) -> None:
    from matplotlib.ticker import LogLocator

    for index, (label, values) in enumerate(seconds.items()):
        if values:
            axes.ecdf([max(1000 * value, 0.01) for value in values], label=label, color=f"C{index}")
    axes.set(title=f"{title} (ms)", ylabel="share at or below", xscale="log")
    least, most = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if most < 200 * least else (1,)))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter("")
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend(loc="lower right", fontsize="small")

"""Showing other people's text, a model's included, without letting it drive the terminal."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress
    from rich.table import Table

    from shoal.cluster.latency import Latency

# C0 and C1 controls but tab and newline, the bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LEVELS = "▁▂▃▄▅▆▇█"


def printable(text: str) -> str:
    """`text` with control characters spelt out. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def to_json(value: object, indent: int | None = None) -> str:
    """Exact, readable in any script, and as safe to print as `printable`'s result."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    text = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")


def complain(message: str) -> None:
    print(f"shoal: {one_line(message)}", file=sys.stderr, flush=True)


def console(*, stderr: bool = False) -> "Console":
    """A console that reads no markup in what it prints, and folds no table into a pipe."""
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 200
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def progress_bar(*, hidden: bool = False, **settings: Any) -> "Progress":
    """On standard error, and only if that is a terminal."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    screen = console(stderr=True)
    hidden = hidden or not screen.is_terminal
    return Progress(*columns, console=screen, redirect_stdout=False, disable=hidden, **settings)


def figures_table(names: Sequence[str], rows: Iterable[Sequence[str]]) -> "Table":
    """A label and then one figure for each of `names`, in every row."""
    from rich.table import Table

    table = Table("", box=None, pad_edge=False)
    for name in names:
        table.add_column(name, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def latency_rows(label: str, latencies: Sequence["Latency | None"]) -> Iterator[list[str]]:
    yield [f"{label} p50, ms", *(figure(latency.p50 if latency else None) for latency in latencies)]
    yield [f"{label} p99, ms", *(figure(latency.p99 if latency else None) for latency in latencies)]


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def sparkline(values: Iterable[float | None], top: float) -> str:
    """One character per value, on a scale from 0 to `top`. None leaves a gap."""
    return "".join(
        " " if value is None else _LEVELS[round(7 * min(value / top, 1)) if top else 0]
        for value in values
    )

"""Draws docs/performance.svg from the table on that page: `python -m benchmarks.plot`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/performance.md"
COLOURS = {"Shoal": "#0b6e99", "llama.cpp": "#9aa5b1", "vLLM": "#cbd2d9"}  # as the columns go


def main():
    rows = re.findall(r"^\| `(\w+)` \| Output tokens/s \|(.*)", PAGE.read_text(), re.MULTILINE)
    figure = Figure(figsize=(9, 1.9), layout="constrained")
    for axes, (workload, cells) in zip(figure.subplots(1, len(rows)), rows, strict=True):
        rates = [float(number) for number in re.findall(r"[\d.]+", cells)]
        bars = axes.barh(list(COLOURS), rates, height=0.65, color=list(COLOURS.values()))
        axes.bar_label(bars, padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.set(title=f"{workload}, output tokens/s", xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shoal"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()

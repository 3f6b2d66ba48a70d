"""Draws docs/performance.svg from the table on that page: `python -m benchmarks.plot`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/performance.md"
SERVERS = ("Shoal", "llama.cpp", "ik_llama.cpp", "OpenVINO GenAI", "vLLM")  # as the columns go
COLOURS = ["#0b6e99", *["#9aa5b1"] * (len(SERVERS) - 1)]


def main():
    rows = re.findall(r"^\| `(\w+)` \| Output tokens/s \|(.*)", PAGE.read_text(), re.MULTILINE)
    figure = Figure(figsize=(12, 2.6), layout="constrained")
    figure.suptitle("Output tokens per second")
    for axes, (workload, cells) in zip(figure.subplots(1, len(rows)), rows, strict=True):
        labels = [cell.strip(" *") for cell in cells.strip(" |").split("|")]
        rates = [float(label) if label.isdecimal() else 0 for label in labels]
        bars = axes.barh(SERVERS, rates, height=0.65, color=COLOURS)
        axes.bar_label(bars, labels, padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.set(title=workload, xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shoal"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()

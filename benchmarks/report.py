"""Turns the figures that `run.py --json` wrote into the tables and the chart of docs/speed.md."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
TITLES = {"rnn": "Recurrent layers", "ctc": "CTC", "conv": "Convolution data gradient", "norm": "Normalization"}
NOTES = {
    "rnn": ("us/step", "MB", "torch MB"),
    "ctc": ("MB", "torch MB"),
    "conv": ("MB", "torch MB"),
    "norm": ("share of floor", "MB", "plain JAX MB"),
}


def cell(value: float | None) -> str:
    return (
        "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" if value >= 1 else f"{value:.3f}"
    )


def table(suite: str, rows: list[dict[str, Any]]) -> str:
    times = [row["ours"] | row["peers"] for row in rows]
    names = [name for name in dict.fromkeys(name for row in times for name in row) if name != "fused"]
    lines = [
        ["Row", "Ratio", "Target", *names, *NOTES[suite]],
        ["---", *["--:"] * (2 + len(names) + len(NOTES[suite]))],
    ]
    for row, ms in zip(rows, times):
        figures = [*map(ms.get, names), *map(row["notes"].get, NOTES[suite])]
        lines.append([row["name"], f"**{row['ratio']:,.2f}**", str(row["target"] or ""), *map(cell, figures)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(suites: dict[str, list[dict[str, Any]]], card: str) -> Figure:
    """The rows that have a target, but for alignment, whose peer takes one row at a time."""
    figure = Figure(figsize=(8, 8), layout="constrained")
    axes = figure.subplots()
    for suite, rows in suites.items():
        shown = {row["name"]: row["ratio"] for row in rows if row["target"] and row["name"] != "align"}
        bars = axes.barh(list(shown), list(shown.values()), label=TITLES[suite])
        axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="The fastest peer's time over ours", title=f"jax_cudnn's default on an {card}")
    axes.margins(x=0.06, y=0.01)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="a JSON file from run.py, with all suites")
    run = json.loads(parser.parse_args().figures.read_text())
    suites = {suite: [row for row in run["rows"] if row["suite"] == suite] for suite in TITLES}
    text = (DOCS / "speed.md").read_text()
    for suite, rows in suites.items():
        before, marker, after = text.partition(f"<!-- {suite} -->\n")
        text = before + marker + table(suite, rows) + re.sub(r"\A(\|.*\n)*", "", after)
    (DOCS / "speed.md").write_text(text)
    chart(suites, run["card"]).savefig(DOCS / "speed.png", dpi=90)


if __name__ == "__main__":
    main()

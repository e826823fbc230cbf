"""KL divergence against size and against speed: a mix, llama.cpp's mixtures, and what the search predicts."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from bankml.report.canvas import GGML_COLOUR, MUTED, OUR_COLOURS, Plot, label, legend, noted_canvas, style


def trade_offs(table: pd.DataFrame, by_size: np.ndarray, by_speed: np.ndarray | None, about: str) -> Plot:
    """`table` has the mix first. The curves are rows of (x, KL divergence)."""
    plot, first = noted_canvas("KL divergence on held-out text, with 95% intervals", about, 5.4)
    first.remove()
    size, speed = map(style, plot.subplots(2, sharey=True))
    _panel(size, table, table["file_bytes"] / 1e6, by_size / [1e6, 1], "file, MB (left is better)")
    _panel(speed, table, table["tokens_per_s"], by_speed, "decode, tokens/s (right is better)")
    spread = [
        table["tokens_per_s"] - table["tokens_per_s_low"],
        table["tokens_per_s_high"] - table["tokens_per_s"],
    ]
    speed.errorbar(table["tokens_per_s"], table["kl"], xerr=spread, fmt="none", color=MUTED, zorder=1)
    if (table["kl"] > 0).all():
        size.set(yscale="log", ylim=(table["kl"].min() / 1.8, table["kl_high"].max() * 1.5))
        size.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        size.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        size.yaxis.set_minor_formatter(NullFormatter())
    marks = [
        Line2D([], [], marker="o", linestyle="", color=OUR_COLOURS[0]),
        Line2D([], [], marker="s", linestyle="", color=GGML_COLOUR),
        Line2D([], [], linestyle="--", color=MUTED),
    ]
    legend(plot, marks, ["this mix", "its rivals", "best mixes, predicted"])
    return plot


def _panel(axes: Axes, table: pd.DataFrame, xs: pd.Series, curve: np.ndarray | None, unit: str) -> None:
    for place, (x, row) in enumerate(zip(xs, table.to_dict("records"), strict=True)):
        colour, marker = (GGML_COLOUR, "s") if place else (OUR_COLOURS[0], "o")
        spread = [[row["kl"] - row["kl_low"]], [row["kl_high"] - row["kl"]]]
        axes.errorbar(x, row["kl"], spread, fmt=marker, color=colour, capsize=3)
        name = label(row["name"], 16)
        axes.annotate(name, (x, row["kl"]), (6, 2), textcoords="offset points", color=colour, fontsize=9)
    margin = max(0.3 * (xs.max() - xs.min()), 0.04 * xs.max())
    if curve is not None:
        axes.plot(*curve.T, "--", color=MUTED, linewidth=1.2, zorder=1)
    axes.set(xlim=(xs.min() - margin, xs.max() + margin), xlabel=unit, ylabel="KL, nats (lower is better)")

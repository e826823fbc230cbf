"""KL divergence against size and against speed: a mix, llama.cpp's mixtures, and what the search predicts."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from bankml.report.canvas import FLOOR_COLOUR, MUTED, OUR_COLOURS, Plot, label, legend, noted_panels

_RIVAL_COLOURS, _RIVAL_MARKERS = ("#e69f00", "#8c6d46", "#1a9e77", "#8a5cc2"), "s^Dv<"


def trade_offs(
    table: pd.DataFrame,
    by_size: np.ndarray,
    by_speed: np.ndarray | None,
    budgets: tuple[int | None, float | None],
    about: str,
) -> Plot:
    """`table` has the mix first. The curves are rows of (x, KL divergence)."""
    is_paired = len(table) > 1
    notes = f"{about}\nBars are 95% intervals{'; for KL, paired with the mix' * is_paired}."
    plot, (size, speed) = noted_panels("KL divergence on held-out text", notes, 5.4, nrows=2, sharey=True)
    # A text's hardest passage moves every model's mean alike, so bars of their own would hide the gaps.
    low, high = ((table["kl"][0] / table[f"kl_ratio_{end}"]).fillna(table["kl"]) for end in ("high", "low"))
    kl = np.stack([table["kl"], *((low, high) if is_paired else (table["kl_low"], table["kl_high"]))], axis=1)
    megabytes = np.repeat(table[["file_bytes"]].to_numpy() / 1e6, 3, axis=1)
    _panel(size, megabytes, kl, by_size / [1e6, 1], budgets[0] and budgets[0] / 1e6)
    _panel(
        speed,
        table[["tokens_per_s", "tokens_per_s_low", "tokens_per_s_high"]].to_numpy(),
        kl,
        by_speed,
        budgets[1],
    )
    size.set_xlabel("file, MB (left is better)")
    speed.set_xlabel("decode, tokens/s (right is better)")
    if (kl > 0).all():
        # The curve is from another text, so it may lie well away from the points.
        predicted = np.interp(table["file_bytes"][0], *by_size.T) or kl.min()
        least, most = min(kl.min(), predicted), max(kl.max(), predicted)
        size.set(yscale="log", ylim=(least / 1.8, most * 1.5))
        size.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7) if most < 20 * least else (1,)))
        size.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        size.yaxis.set_minor_formatter(NullFormatter())
    marks = [Line2D([], [], linestyle="", **_look(place)) for place in range(len(table))]  # type: ignore[arg-type]
    marks += [Line2D([], [], linestyle="--", color=MUTED), Line2D([], [], linestyle=":", color=FLOOR_COLOUR)]
    legend(plot, marks, [*(label(name, 16) for name in table["name"]), "best mix, predicted", "budget"])
    return plot


def _look(place: int) -> dict[str, str]:
    if not place:
        return {"color": OUR_COLOURS[0], "marker": "o"}
    return {"color": _RIVAL_COLOURS[(place - 1) % 4], "marker": _RIVAL_MARKERS[(place - 1) % 5]}


def _panel(
    axes: Axes, xs: np.ndarray, kl: np.ndarray, curve: np.ndarray | None, budget: float | None
) -> None:
    """`xs` and `kl` are rows of (value, low, high)."""
    for place, (x, y) in enumerate(zip(xs, kl, strict=True)):
        bars = (np.abs(ends[1:] - ends[0])[:, None] for ends in (y, x))
        axes.errorbar(x[0], y[0], *bars, elinewidth=1, zorder=3 if place else 4, **_look(place))  # type: ignore[arg-type]
    if curve is not None:
        axes.plot(*curve.T, "--", color=MUTED, linewidth=1.2, zorder=1)
    if budget:
        axes.axvline(budget, linestyle=":", color=FLOOR_COLOUR, linewidth=1.2, zorder=2)
    least, most = np.nanmin([*xs.ravel(), budget or np.nan]), np.nanmax([*xs.ravel(), budget or np.nan])
    margin = max(0.15 * (most - least), 0.03 * most)
    axes.locator_params("x", nbins=6)
    axes.set(xlim=(max(0, least - margin), most + margin), ylabel="KL, nats (lower is better)")

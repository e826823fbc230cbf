"""Pictures of a model's matrices, as layers by kinds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullFormatter

from bankml.architectures.storage import place_of
from bankml.gguf import Format
from bankml.report.canvas import INK, Plot, label, layer_grid, legend, noted_canvas, noted_panels

_ROW_INCHES, _DECADES = 0.17, 4


def sensitivity_map(table: pd.DataFrame, subject: str) -> Plot:
    formats, kinds = table["format"].unique(), table["kind"].nunique()
    height = 1.0 + len(formats) * (0.5 + _ROW_INCHES * kinds)
    title = "KL divergence of quantising one matrix"
    plot, panels = noted_panels(title, label(subject, 120), height, nrows=len(formats), sharex=True)
    top = table["kl"].max() or 1
    norm = LogNorm(min(top / 100, max(table["kl"].min(), top / 10**_DECADES)), top)
    for axes, format in zip(panels, formats, strict=True):
        own = table[table["format"] == format]
        mesh = _cells(axes, own.assign(value=own["kl"].clip(lower=norm.vmin)), cmap="magma_r", norm=norm)
        others = own[own["stored_as"] != format]
        rows = {kind: row for row, kind in enumerate(own["kind"].unique())}
        axes.scatter(others["layer"].fillna(0), others["kind"].map(rows), 5, "white", edgecolors=INK, lw=0.3)
        stand_ins = f" (dotted: {', '.join(others['stored_as'].unique())})" if len(others) else ""
        axes.set_title(label(format + stand_ins, 48), loc="left", fontsize=10, color=INK)
    panels[-1].set_xlabel("layer")
    bar = plot.colorbar(
        mesh, ax=panels, location="bottom", pad=0.02, aspect=30, label="nats (darker is more)"
    )
    bar.ax.xaxis.set_minor_formatter(NullFormatter())
    if (table["stored_as"] != table["format"]).any():
        dot = Line2D([], [], marker="o", markersize=4, color="white", markeredgecolor=INK)
        legend(plot, [dot], ["the format does not fit, so a stand-in was tried"])
    return plot


def recipe_map(recipe: Mapping[str, Format], subject: str) -> Plot:
    formats = sorted(set(recipe.values()), key=lambda format: (format.bits_per_weight, str(format)))
    rows = [(*place_of(name), formats.index(format)) for name, format in recipe.items()]
    table = pd.DataFrame(rows, columns=["layer", "kind", "value"]).astype({"layer": "Int64"})
    plot, axes = noted_canvas(
        "Each matrix's format", label(subject, 120), 0.7 + 0.2 * table["kind"].nunique()
    )
    colours = colormaps["turbo"](np.linspace(0.08, 0.95, len(formats)))
    _cells(axes, table, cmap=ListedColormap(colours), vmin=-0.5, vmax=len(formats) - 0.5)
    axes.set_xlabel("layer")
    legend(plot, [Patch(color=colour) for colour in colours], [label(str(format)) for format in formats])
    return plot


def _cells(axes: Axes, table: pd.DataFrame, **colouring: Any) -> Any:
    """A matrix outside the blocks fills its row."""
    kinds, layers = table["kind"].unique(), int(table["layer"].fillna(0).max()) + 1
    values = np.full((len(kinds), layers), np.nan)
    for kind, layer, value in zip(table["kind"], table["layer"], table["value"], strict=True):
        values[list(kinds).index(kind), slice(None) if pd.isna(layer) else layer] = value
    mesh = layer_grid(axes, values, [label(kind, 20) for kind in kinds], **colouring)
    axes.hlines(np.arange(len(kinds)) + 0.5, -0.5, layers - 0.5, "white", linewidth=0.8)
    axes.tick_params("y", labelsize=9)
    axes.set_xlim(table["layer"].fillna(0).min() - 0.5, layers - 0.5)
    return mesh

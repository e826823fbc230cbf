"""The picture of a divergence: a column for each layer, and a row for each step of a layer."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.patches import Patch, Rectangle

from bankml.gate.differences import Difference
from bankml.report.canvas import Plot, label, layer_grid, legend, noted_canvas

_WORST_ULPS = 1e7  # about where an error is as large as the values themselves
_SAME_COLOUR, _FIRST_COLOUR = "#dfe4ea", "#1f6fc5"
_COLOURS = LinearSegmentedColormap.from_list("ulps", colormaps["YlOrRd"](np.linspace(0.2, 1, 9)))


def largest_errors(differences: Sequence[Difference]) -> pd.DataFrame:
    """The embedding is filed under the first layer, and what follows the blocks under the last."""
    rows = [(*_cell(difference, differences), difference.ulps) for difference in differences]
    cells = pd.DataFrame(rows, columns=["step", "layer", "ulps"])
    return cells.pivot_table("ulps", "step", "layer", "max").reindex(cells["step"].unique())


def heat_map(differences: Sequence[Difference], first: Difference | None, subject: str) -> Plot:
    errors = largest_errors(differences)
    plot, axes = noted_canvas("Largest error in each tensor", label(subject, 120), 1.3 + 0.18 * len(errors))
    # The same bits fall below the scale, and so get a colour of their own.
    colours, scale = _COLOURS.with_extremes(under=_SAME_COLOUR, bad="white"), LogNorm(1, _WORST_ULPS)
    values, steps = errors.clip(0.1, _WORST_ULPS), list(errors.index)
    mesh = layer_grid(axes, values, steps, cmap=colours, norm=scale, edgecolor="white", linewidth=0.6)
    marks = [Patch(color=_SAME_COLOUR, label="the same bits")]
    if first:
        step, layer = _cell(first, differences)
        corner = layer - 0.5, steps.index(step) - 0.5
        name = f"first difference: {first.tensor}"
        outline = Rectangle(corner, 1, 1, fill=False, edgecolor=_FIRST_COLOUR, linewidth=2.5, label=name)
        marks.append(axes.add_patch(outline))
    axes.set_xlabel("layer")
    plot.colorbar(mesh, extend="max", location="bottom", pad=0.02, label="units of last place")
    legend(plot, marks, [str(mark.get_label()) for mark in marks])
    return plot


def _cell(difference: Difference, differences: Sequence[Difference]) -> tuple[str, int]:
    if difference.layer is not None:
        return difference.tensor.split(".", 2)[2], difference.layer
    if difference.op == "embedding":
        return difference.tensor, 0
    return difference.tensor, next(d.layer for d in reversed(differences) if d.layer is not None)

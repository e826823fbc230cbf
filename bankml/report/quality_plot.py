"""Decoding speed against KL divergence."""

import pandas as pd

from bankml.report.canvas import GGML_COLOUR, NOTE_COLOUR, OUR_COLOURS, Plot, label, noted_canvas
from bankml.scoring.sides import BANKML, LLAMA_CPP

_STYLES = {BANKML: (OUR_COLOURS[0], "o"), LLAMA_CPP: (GGML_COLOUR, "s")}


def speed_against_quality(rows: pd.DataFrame, subject: str) -> Plot:
    """`rows` are the decode rows of a Quality's table, with the reference first. Some may have no speed."""
    reference, *candidates = rows.to_dict("records")
    threads = "/".join(map(str, sorted(set(rows["threads"]))))
    about = ["synthetic weights"] * bool(rows["synthetic"].any()) + [
        label(subject, 70),
        f"threads: {threads}",
    ]
    plot, axes = noted_canvas("Speed against quality, with 95% intervals", " · ".join(about), 3.4)
    if pd.notna(reference["tokens_per_s"]):
        axes.axvline(reference["tokens_per_s"], color=NOTE_COLOUR, linestyle="--", linewidth=1)
        axes.annotate(
            f"{label(reference['side'])}, the reference",
            (reference["tokens_per_s"], 1),
            (-4, -4),
            ("data", "axes fraction"),
            "offset points",
            rotation=90,
            ha="right",
            va="top",
            color=NOTE_COLOUR,
        )
    fastest = max(rows["tokens_per_s"].dropna(), default=1)
    for row in (row for row in candidates if pd.notna(row["tokens_per_s"])):
        (colour, marker), point = _STYLES[row["runner"]], (row["tokens_per_s"], row["kl"])
        spread = [[row["kl"] - row["kl_low"]], [row["kl_high"] - row["kl"]]]
        axes.errorbar(*point, spread, fmt=marker, color=colour, capsize=3, clip_on=bool(row["kl"]))
        # On one file the two runners land side by side, so their names go different ways.
        rightwards = row["tokens_per_s"] < 0.6 * fastest
        offset = 7 if rightwards else -7, 4 if row["runner"] == BANKML else -12
        name, side = label(row["side"], 24), "left" if rightwards else "right"
        axes.annotate(name, point, offset, textcoords="offset points", color=colour, ha=side)
    divergences = rows["kl"].dropna()
    if (divergences > 0).all():
        axes.set(yscale="log", ylim=(divergences.min() / 3, rows["kl_high"].max() * 3))
    elif divergences.any():  # a side with the reference's own bits is at zero
        axes.set_yscale("symlog", linthresh=divergences[divergences > 0].min())
        axes.set_ylim(0, rows["kl_high"].max() * 3)
    axes.set(
        xlim=(0, 1.1 * fastest),
        xlabel="decode, tokens/s (right is better)",
        ylabel="KL divergence, nats (lower is better)",
    )
    return plot

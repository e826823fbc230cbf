"""The section on the matmuls of decode and prefill, against ggml's."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.records import CEILING, DECODE, GGML, LADDER, OURS, PREFILL, RunRecord
from bankml.report import budget, floor
from bankml.report.canvas import FLOOR_COLOUR, GGML_COLOUR, Plot, canvas, colours_of, label, name_rows
from bankml.report.document import Block, Heading, Paragraph
from bankml.report.frames import figures
from bankml.report.rates import NEAR_FLOOR
from bankml.report.tables import RESULT_COLUMNS, THREADS_COLUMN, extent, results, results_table
from bankml.report.wording import Row, against, best_baseline, counted, size, times

_METHOD = (
    "For matmuls alone, the baseline is one ggml graph of them, on its own threads, with each weight in the "
    "buffer that llama.cpp would choose (repacked or plain). Each side holds its own copy, and asks for huge "
    "pages. Unless the model fits the cache, the cache is emptied before each round.",
    "Quantising activations and building tables is charged to those matmuls. bankml does it once for "
    "matrices that share an input; ggml does it within each node.",
    "A row is memory-bound if its kernel runs faster in cache than memory delivers, or if it reaches "
    f"{NEAR_FLOOR:.0%} of the floor. Otherwise it is compute-bound.",
)


def table(record: RunRecord) -> pd.DataFrame:
    """Each contender's decode and prefill, against ggml's in the same rounds."""
    return results(record, [*record.section(DECODE), *record.section(PREFILL)], CEILING)


def blocks(record: RunRecord, rows: pd.DataFrame) -> Iterator[Block]:
    decode, prefill = (rows[rows["section"] == section] for section in (DECODE, PREFILL))
    yield Heading("Decode matmuls")
    yield Paragraph(f"One token through {extent(record, decode)}.")
    yield results_table(decode, THREADS_COLUMN | RESULT_COLUMNS)
    kernels = dict(zip(decode["contender"], decode["kernels"], strict=True))
    yield Paragraph(" ".join(f"{contender} ran {names}." for contender, names in kernels.items()))
    if not prefill.empty:
        yield Heading("Prefill matmuls")
        yield Paragraph(
            f"{prefill['tokens'].iloc[0]} tokens at once through {extent(record, prefill)}. "
            "Each row counts once for each token."
        )
        columns = RESULT_COLUMNS | {"ns_per_block": ("ns a block and token", "figures")}
        yield results_table(prefill.drop(columns="gb_per_s"), THREADS_COLUMN | columns)


def method(record: RunRecord) -> Sequence[str]:
    return _METHOD if record.section(DECODE, LADDER) else ()


def draw(record: RunRecord, rows: pd.DataFrame) -> Plot:
    rows, floors = rows[rows["section"] == DECODE], floor.table(record).set_index("threads")["token_ms"]
    height = 1.1 + 0.3 * (len(rows) + 1.6 * len(floors))
    plot, axes = canvas(record, "Time for one token's matmuls", height)
    colours, names, places, place = colours_of(record), [], [], 0.0
    for threads, floor_ms in floors.items():
        group = rows[rows["threads"] == threads]
        bars = [(row["contender"], row["ms"], colours[row["contender"]]) for row in group.to_dict("records")]
        for name, ms, colour in [*bars, ("memory floor", floor_ms, FLOOR_COLOUR)]:
            hollow: dict[str, Any] = {"fill": False, "hatch": "////"} if colour == FLOOR_COLOUR else {}
            bar = axes.barh(place, ms, 0.78, color=colour, edgecolor=colour, **hollow)
            axes.bar_label(bar, [f"{figures(ms)} ms"], padding=4)
            names.append(f"{label(name)}, {counted(int(str(threads)), 'thread')}")
            places.append(place)
            place += 1
        place += 0.6
    name_rows(axes, places, names, "milliseconds (shorter is better)")
    return plot


def draw_speedup(record: RunRecord, rows: pd.DataFrame) -> Plot | None:
    if rows["speedup"].isna().all():
        return None
    results = rows.dropna(subset="speedup").to_dict("records")
    plot, axes = canvas(record, "Matmuls against ggml, with 95% intervals", 1.3 + 0.3 * len(results))
    colours = colours_of(record)
    for place, row in enumerate(results):
        colour = colours[row["contender"]]
        low, high = np.nan_to_num([row["speedup_low"], row["speedup_high"]], nan=row["speedup"])
        axes.plot([low, high], [place, place], color=colour, linewidth=2.5, solid_capstyle="butt")
        axes.plot(row["speedup"], place, "o", color=colour, markersize=7)
        text = times(row["speedup"]) + (
            "" if row["verdict"] in ("faster", "slower") else f", {row['verdict']}"
        )
        axes.annotate(text, (high, place), (9, 0), textcoords="offset points", va="center")
    axes.axvline(1, color=GGML_COLOUR, linewidth=2, zorder=1)
    names = [
        f"{row['section']}, {counted(row['threads'], 'thread')}, {label(row['contender'])}" for row in results
    ]
    name_rows(axes, range(len(results)), names, "times ggml's speed (the line at 1 is ggml)")
    axes.set_xlim(0, 1.22 * max(1, rows[["speedup", "speedup_high"]].max().max()))
    return plot


def paragraphs(record: RunRecord) -> list[str]:
    if not record.section(DECODE):
        return []
    race, every = record.section(DECODE)[-1], table(record)
    rows = [row for row in every.to_dict("records") if row["threads"] == race.threads]
    ours = [row for row in rows if row["role"] == OURS and row["section"] == DECODE]
    if not ours:
        timed = any(raw.with_role(OURS) for raw in record.races if raw.section == DECODE)
        outcome = (
            "is right on this model, so none has a speed" if timed else "passed its check, so none was timed"
        )
        return [f"No contender of bankml's {outcome}.", _floor(record, None)]
    baseline = [row for row in rows if row["role"] == GGML and row["section"] == DECODE]
    first = ours[0]
    token = "one token of this synthetic model" if record.model.synthetic else "one token"
    opening = (
        f"On {counted(race.threads, 'thread')}, the {counted(len(race.matmuls), 'matmul')} of {token} alone "
        f"take {_ms(first)} with bankml's {first['contender']} kernels"
    )
    opening += f" and {_ms(baseline[0])} with ggml: {_against(first)}." if baseline else "."
    others = [
        f"The {row['contender']} kernels take {_ms(row)}"
        + (f", {_against(row)}, and {_bits(row)}." if baseline else ".")
        for row in ours[1:]
    ]
    if baseline and not others:
        others = [f"They {_bits(first)}."]
    prefill = [row for row in rows if row["section"] == PREFILL and row["contender"] == first["contender"]]
    prompt = [
        f"On {row['tokens']} tokens at once, the {row['contender']} matmuls are {_against(row)}."
        for row in prefill
        if baseline
    ]
    elsewhere = [
        f"{work},{text}"
        for work, row in zip(("For one token", "For many"), (first, *prefill), strict=False)
        if (text := best_baseline(every[every["section"] == row["section"]], row))
    ]
    return [
        " ".join([opening, *others, *prompt, *elsewhere]),
        f"{_floor(record, first)} {_largest(record, first)}",
    ]


def _ms(row: Row) -> str:
    return f"{'an estimated ' if row['estimated'] else ''}{figures(row['ms'])} ms"


def _against(row: Row) -> str:
    return against(row, GGML)


def _bits(row: Row) -> str:
    return f"give ggml's bits on {row['exact_rows'] or 0:,} of {counted(row['compared_rows'] or 0, 'row')}"


def _floor(record: RunRecord, row: Row | None) -> str:
    race, floors = record.section(DECODE)[-1], floor.table(record).set_index("threads")
    best = floors.loc[race.threads].to_dict()
    text = (
        f"Memory delivers {figures(best['gb_per_s'])} GB/s here, so reading a token's {size(race.nbytes)} "
        f"from it takes at least {figures(best['token_ms'])} ms: a limit of "
        f"{figures(best['tokens_per_s'])} tokens a second."
    )
    if row is None or race.in_cache:
        return text
    if pd.isna(row["bound"]):
        reach = f"the {row['contender']} kernels reach {row['share_of_floor']:.0%}"
        return f"{text} With the GPU's memory, {reach} of their own floor."
    return (
        f"{text} The {row['contender']} kernels reach {row['share_of_floor']:.0%} of that floor and are "
        f"{row['bound']}: on weights that stay in cache they run at {figures(row['in_cache_gb_per_s'])} GB/s."
    )


def _largest(record: RunRecord, row: Row) -> str:
    kinds = budget.by_kind(record)
    kinds = kinds[(kinds["threads"] == row["threads"]) & (kinds["contender"] == row["contender"])]
    top = kinds[kinds["bytes"] > 0].sort_values("ms").iloc[-1]
    return f"The largest of the matmuls is {top['kind']}, at {top['share_of_token']:.0%}."

"""The one row to work on, which is the one with most time above its floor, and the reason."""

import pandas as pd

from bankml.bench.records import DECODE, OURS, TOKEN, Race, RunRecord
from bankml.report import budget, rates, token_budget
from bankml.report.budget import REMAINDER
from bankml.report.frames import Row, figures, share
from bankml.report.tables import on_most_threads

_LARGE_REMAINDER = 0.05  # of a token; noise alone leaves less


def work_on(record: RunRecord, headline: Race) -> str | None:
    """For its first contender: from the token's budget at the nearest depth, or else from the matmuls'."""
    contender, depth = headline.with_role(OURS)[0].label, headline.depth
    kinds = on_most_threads(budget.by_kind(record), contender)
    if not (rows := on_most_threads(token_budget.table(record), contender)).empty:
        depth = min(rows["depth"], key=lambda own: abs(own - depth))
        rows, whole = rows[rows["depth"] == depth], f"a token at depth {depth:,}"
        section = TOKEN
        if not kinds.empty and kinds["threads"].iloc[0] != rows["threads"].iloc[0]:
            kinds = pd.DataFrame()
    elif not kinds.empty:
        above = kinds["ms"] - kinds["floor_ms"].fillna(0)
        rows, whole = (
            kinds.assign(part=kinds["kind"], group="matmuls", above_floor_ms=above),
            "the matmuls' time",
        )
        section = DECODE
    else:
        return None
    race = max(record.section(section), key=lambda race: race.threads)
    in_cache = race.in_cache
    rows = rows.assign(lost=rows["ms" if in_cache else "above_floor_ms"] / rows["ms"].sum())
    row: Row = max(rows[rows["part"] != REMAINDER].to_dict("records"), key=lambda row: row["lost"])
    what = "it takes" if in_cache else "its time above the floor is"
    text = f"No part of {whole} is above its floor."
    if row["lost"] > 0:
        text = f"Work on {row['part']} in {contender}: {what} {row['lost']:.0%} of {whole}. "
        text += _reason(row, kinds, in_cache)
    if (remainder := rows.loc[rows["part"] == REMAINDER, "lost"].sum()) > max(row["lost"], _LARGE_REMAINDER):
        text += f" No part accounts for another {remainder:.0%}, so look for waiting between steps too."
    own, theirs = (rates.floor_rate(record, each) / 1e9 for each in (race, headline))
    if not in_cache and max(own / theirs, theirs / own) > rates.MOVED:
        text += f" Memory read {figures(own)} GB/s for this budget, and {figures(theirs)} GB/s for the table."
    return text


def _reason(row: Row, kinds: pd.DataFrame, in_cache: bool) -> str:
    if pd.isna(row["floor_ms"]):
        return "It reads no weights, so all of it is overhead."
    reads = "" if in_cache else f" at {share(row['share_of_floor'])} of the floor"
    if row["group"] == "attention":
        growth = "up to its window" if row["part"] == "sliding_attention" else "with depth"
        return f"It reads the KV cache{reads}, and grows {growth}."
    if row["group"] == "gated delta":
        return f"It reads its state{reads}, and writes all of it back, whatever the depth."
    for kind in kinds.to_dict("records"):
        if row["part"] in (kind["kind"], kind["kind"].rpartition(".")[2]) and pd.notna(kind["bound_by"]):
            # The matmuls' own section may have had another floor.
            cached_ms = row["ms"] * row["gb_per_s"] / kind["in_cache_gb_per_s"]
            bound = rates.bound(row["ms"], row["floor_ms"], cached_ms, in_cache)
            here = kind | {"bound_by": rates.bound_by(bound, kind["products_share"])}
            return f"It reads its weights{reads}. {what_binds(here)}"
    return f"It reads its weights{reads}. No kernel was timed in cache, which would show what binds it."


def what_binds(row: Row, name: str = "It") -> str:
    """Of a row of matmuls that has a `bound_by`."""
    cached = f"in cache its kernel does {figures(row['in_cache_gb_per_s'])} GB/s"
    if row["bound_by"] == rates.MEMORY:
        return f"{name} is memory-bound: {cached}."
    if row["bound_by"] == rates.COMPUTE:
        return f"{name} is compute-bound: even {cached}."
    products = f"{cached}, which is {share(row['products_share'])} of the int8 roof"
    if row["bound_by"] == rates.PRODUCTS:
        return f"{name} is compute-bound, by its int8 products or the lookups that replace them: {products}."
    return f"{name} is compute-bound, by work other than products, such as unpacking and scales: {products}."


def fastest_rung(rows: pd.DataFrame) -> str:
    best: Row = rows[rows["role"] == OURS].sort_values("ms").to_dict("records")[0]
    reason: str = "" if pd.isna(best["bound_by"]) else f" {what_binds(best)}"
    return f"The shortest median is that of {best['contender']}.{reason}"

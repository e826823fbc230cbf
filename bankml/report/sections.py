"""The benchmark report: the verdict, then plots, then tables, method and provenance."""

from collections.abc import Iterator

import pandas as pd

from bankml.bench.records import DECODE, GGML, HISTORICAL, LADDER, OURS, PREFILL, RunRecord
from bankml.report import budget, gpu, plots, tables, verdict, whole_sections
from bankml.report.document import Block, Bullets, Document, Folded, Heading, Paragraph, Picture, Table
from bankml.report.frames import figures, table_of
from bankml.report.provenance import provenance
from bankml.report.rates import COMPUTE_BOUND, MEMORY_BOUND, NEAR_FLOOR
from bankml.report.wording import Row, counted, ratio_cell, size, subject, times

_THREADS = {"threads": ("Threads", "{}")}
_RESULT = {
    "contender": ("Contender", "text"),
    "time": ("Median ms", "aligned"),
    "p95_ms": ("p95 ms", "figures"),
    "gb_per_s": ("GB/s", "figures"),
    "ns_per_block": ("ns a block", "figures"),
    "share_of_floor": ("Of floor", "{:.0%}"),
    "in_cache_gb_per_s": ("In cache, GB/s", "figures"),
    "bound": ("Bound by", "text"),
    "against": ("Against ggml (95% interval)", "aligned"),
    "exact": ("Bit-exact rows", "aligned"),
}
_BUDGET = {
    "format": ("Format", "text"),
    "matmuls": ("Matmuls", "{:,.0f}"),
    "mb": ("MB", "figures"),
    "ms": ("ms", "{:,.3f}"),
    "preparation_ms": ("of it, preparation", "{:,.3f}"),
    "share_of_token": ("Of token", "{:.1%}"),
    "gb_per_s": ("GB/s", "figures"),
    "ns_per_block": ("ns a block", "figures"),
    "share_of_floor": ("Of floor", "{:.0%}"),
    "bound": ("Bound by", "text"),
    "ggml_ms": ("ggml ms", "{:,.3f}"),
    "against": ("Against ggml", "aligned"),
}
_METHOD = (
    "A contender has no speed if a kernel of its failed the conformance check, or if its results on this "
    "model are far from ggml's.",
    "Contenders and read patterns take turns in rotating order. Each ratio is the median over rounds of the "
    "ratio within a round, with an order-statistic interval from 5 rounds on. The p95 is by nearest rank.",
    "On several threads, a pause lets one side's workers stop spinning before the next side's are woken, and "
    "both sides' workers are kept off the main thread's CPU.",
    "GB/s counts the weights' bytes in the file, and 1 GB is 10^9 bytes. The floor is the best read pattern "
    "in the same rounds.",
)
_MATMUL_METHOD = (
    "For matmuls alone, the baseline is one ggml graph of them, on its own threads, with each weight in the "
    "buffer that llama.cpp would choose (repacked or plain). Each side holds its own copy, and asks for huge "
    "pages. Unless the model fits the cache, the cache is emptied before each round.",
    "Quantising activations and building tables is charged to those matmuls. bankml does it once for "
    "matrices that share an input; ggml does it within each node.",
    "A row is memory-bound if its kernel runs faster in cache than memory delivers, or if it reaches "
    f"{NEAR_FLOOR:.0%} of the floor. Otherwise it is compute-bound.",
)


def summary(record: RunRecord) -> Document:
    """What a notebook shows: the verdict, and the first section that was measured."""
    blocks: list[Block] = []
    for plot, section in (
        ("end_to_end", whole_sections.end_to_end),
        ("token", whole_sections.token),
        ("depth", whole_sections.depth),
        ("matmuls", _ab),
        ("ladder", _ladder),
    ):
        if blocks := list(section(record)):
            blocks = [*_pictures(record, [plot]), *blocks]
            break
    return Document(subject(record), [*_opening(record), *blocks])


def full(record: RunRecord) -> Document:
    matmul_method = _MATMUL_METHOD if record.section(DECODE, LADDER) else ()
    blocks = [
        *_opening(record),
        *_pictures(record, list(plots.PLOTS)),
        *whole_sections.end_to_end(record),
        *whole_sections.token(record),
        *whole_sections.depth(record),
        *_ab(record),
        *_floor(record),
        *_budget(record),
        *_ladder(record),
        *gpu.section(record),
        *_kernels(record),
        *_left_out(record),
        Heading("Method"),
        Bullets([*_METHOD, *whole_sections.method(record), *matmul_method, *record.model.notes]),
        *provenance(record),
    ]
    return Document(f"bankml benchmark: {subject(record)}", blocks)


def _opening(record: RunRecord) -> list[Block]:
    lead = [Paragraph(text, lead=True) for text in verdict.sentences(record)]
    return [*verdict.invalidity(record), *lead, *verdict.cautions(record)]


def _pictures(record: RunRecord, names: list[str]) -> Iterator[Block]:
    for draw, caption in (plots.PLOTS[name] for name in names):
        if plot := draw(record):
            yield Picture(plot.png(), caption)


def _results(rows: pd.DataFrame, columns: dict[str, tuple[str, str]]) -> Table:
    texts = pd.DataFrame(map(_result_texts, rows.to_dict("records")), rows.index)
    return table_of(rows.join(texts).assign(bound=_bound_by(rows)), columns)


def _result_texts(row: Row) -> dict[str, str | None]:
    texts = {"time": f"{'about ' * row['estimated']}{figures(row['ms'])}", "against": ratio_cell(row)}
    if pd.notna(row["exact_rows"]):
        texts["exact"] = f"{row['exact_rows']:,} of {row['compared_rows']:,}"
    return texts


def _bound_by(rows: pd.DataFrame) -> pd.Series:
    return rows["bound"].map({MEMORY_BOUND: "memory", COMPUTE_BOUND: "compute"})


def _extent(record: RunRecord, rows: pd.DataFrame) -> str:
    rounds = " or ".join(map(str, sorted(set(rows["rounds"]))))
    count, every = rows["matmuls"].iloc[0], len(record.model.matmuls)
    part = "all" if count == every else f"{count:,} of"
    return (
        f"{part} the model's {counted(every, 'matmul')} ({size(rows['bytes'].iloc[0])}), in {rounds} rounds"
    )


def _ab(record: RunRecord) -> Iterator[Block]:
    rows = tables.ab(record)
    if rows.empty:
        return
    decode, prefill = (rows[rows["section"] == section] for section in (DECODE, PREFILL))
    yield Heading("Decode matmuls")
    yield Paragraph(f"One token through {_extent(record, decode)}.")
    yield _results(decode, _THREADS | _RESULT)
    kernels = dict(zip(decode["contender"], decode["kernels"], strict=True))
    yield Paragraph(" ".join(f"{contender} ran {names}." for contender, names in kernels.items()))
    if not prefill.empty:
        yield Heading("Prefill matmuls")
        yield Paragraph(
            f"{prefill['tokens'].iloc[0]} tokens at once through {_extent(record, prefill)}. "
            "Each row counts once for each token."
        )
        columns = _RESULT | {"ns_per_block": ("ns a block and token", "figures")}
        yield _results(prefill.drop(columns="gb_per_s"), _THREADS | columns)


def _floor(record: RunRecord) -> Iterator[Block]:
    rows = tables.floor(record)
    if rows.empty:
        return
    yield Heading("Memory floor")
    yield Paragraph(f"The fastest of several ways to read {size(rows['bytes_read'].iloc[0])}.")
    columns = {
        "pattern": ("Best pattern", "text"),
        "gb_per_s": ("GB/s", "figures"),
        "token_ms": ("Shortest token, ms", "figures"),
        "tokens_per_s": ("Most tokens a second", "figures"),
    }
    yield table_of(rows, _THREADS | columns)


def _budget_table(rows: pd.DataFrame, key: str) -> Table:
    sums = rows[["matmuls", "bytes", "ms", "preparation_ms", "share_of_token", "ggml_ms"]].sum(min_count=1)
    rows = pd.concat([rows, pd.DataFrame([{key: "total", **sums}])], ignore_index=True)
    shown = rows.assign(
        mb=rows["bytes"].where(rows["bytes"] > 0) / 1e6,
        matmuls=rows["matmuls"].where(rows["matmuls"] > 0),
        ggml_ms=rows["ggml_ms"] if rows["speedup"].notna().any() else None,
        against=rows["speedup"].map(times, na_action="ignore"),
        bound=_bound_by(rows),
    )
    return table_of(shown, {key: (key.capitalize(), "text")} | _BUDGET)


def _budget(record: RunRecord) -> Iterator[Block]:
    kinds, layers = budget.by_kind(record), budget.by_layer(record)
    if kinds.empty:
        return
    yield Heading("Matmul budget")
    yield Paragraph(
        "Each matmul's median time. The remainder brings their sum to the median token: it holds the start "
        "of the pass and interruptions, and noise can make it negative."
    )
    headline = record.section(DECODE)[-1].with_role(OURS, GGML)[0].label
    folded_kinds, folded_layers = [], []
    for (threads, contender), rows in kinds.groupby(["threads", "contender"], sort=False):
        title = f"{contender}, {counted(int(str(threads)), 'thread')}"
        if contender == headline:
            yield from (Heading(title, 3), _budget_table(rows, "kind"))
        else:
            folded_kinds.append(Folded(f"By kind: {title}", [_budget_table(rows, "kind")]))
        if contender in (headline, GGML):
            own = layers[(layers["threads"] == threads) & (layers["contender"] == contender)]
            folded_layers.append(Folded(f"By layer: {title}", [_budget_table(own, "layer")]))
    yield from (*folded_kinds, *folded_layers)


def _ladder(record: RunRecord) -> Iterator[Block]:
    rows = tables.ladder(record)
    if rows.empty:
        return
    format = record.model.matmuls[record.section(LADDER)[0].matmuls[0]].format
    yield Heading(f"The {format} ladder")
    text = f"Every kernel that this machine runs, on one thread, through {_extent(record, rows)}."
    if (rows["role"] == HISTORICAL).any():
        text += (
            " The historical row is the scalar loop that ggml ran on x86 until llama-cpp-python 0.3.36. "
            "Large speed-ups were once claimed against it; it is not today's baseline."
        )
    yield Paragraph(text)
    yield _results(rows, _RESULT)


def _kernels(record: RunRecord) -> Iterator[Block]:
    yield Heading("Kernels")
    named = {"contender": ("Contender", "text"), "format": ("Format", "text"), "kernel": ("Kernel", "text")}
    if not (ceiling := tables.ceiling(record)).empty:
        yield Paragraph(
            "What ran, and its best speed on weights that stay in cache: its compute ceiling. ggml's figure "
            "includes quantising the activations for each small matrix, so it understates ggml."
        )
        speeds = {"gb_per_s": ("In cache, GB/s", "figures"), "ns_per_block": ("ns a block", "figures")}
        yield table_of(ceiling, _THREADS | named | speeds)
    if not (bits := tables.bits(record)).empty:
        counts = {
            "exact_rows": ("Bit-exact rows", "{:,}"),
            "compared_rows": ("of", "{:,}"),
            "worst_difference": ("Worst difference / RMS", "{:.1e}"),
        }
        table = table_of(bits, {"section": ("Section", "text")} | _THREADS | named | counts)
        yield Folded("Agreement with ggml, by format", [table])
    passed = sum(check.passed for check in record.checks)
    yield Paragraph(f"Kernels that passed the conformance check: {passed} of {len(record.checks)}.")
    named["format"] = "Format or op", "text"
    results = {"passed": ("Passed", "text"), "cases": ("Cases", "{:,}"), "failures": ("Failures", "text")}
    yield Folded("Conformance checks", [table_of(tables.checks(record), named | results)])


def _left_out(record: RunRecord) -> Iterator[Block]:
    rows = tables.left_out(record)
    if rows.empty:
        return
    groups = rows.groupby("reason", sort=False).agg(
        tensors=("tensor", "size"), bytes=("bytes", "sum"), example=("tensor", "first")
    )
    yield Heading("Tensors left out")
    columns = {
        "reason": ("Why", "text"),
        "example": ("For example", "text"),
        "tensors": ("Tensors", "{:,}"),
        "size": ("Size", "aligned"),
    }
    yield table_of(groups.assign(size=groups["bytes"].map(size)).reset_index(), columns)

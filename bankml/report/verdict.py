"""A run in a few plain sentences, and the cautions that go with them."""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd

from bankml.bench.machine import STREAM_FACTOR, last_level_bytes
from bankml.bench.records import DECODE, GGML, LADDER, OURS, PREFILL, WHOLE_MODEL, RunRecord
from bankml.bench.validity import wrong_contenders
from bankml.matmul.generic import GENERIC
from bankml.reference.loading import FOLDER_VARIABLE, INSTALL_COMMAND
from bankml.report import budget, rates, tables, whole_verdict
from bankml.report.document import Notice
from bankml.report.frames import figures
from bankml.report.wording import Row, against, best_baseline, counted, size


def sentences(record: RunRecord) -> list[str]:
    """About the largest thread count. The first contender is the headline."""
    if record.gpu and record.gpu.software:
        return [
            f"GPU kernels ran on {record.gpu.name}, a software renderer, so this run makes no claim of speed."
        ]
    return [*whole_verdict.paragraphs(record), *_matmuls(record)] or _ladder(record)


def _ladder(record: RunRecord) -> list[str]:
    rows = [row for row in tables.ladder(record).to_dict("records") if row["role"] == OURS]
    if not rows:
        return ["No contender of bankml's has a speed in this run."]
    best = min(rows, key=lambda row: row["ms"])
    ratio = f": {_against(best)}" if record.section(LADDER)[0].with_role(GGML) else ""
    return [
        f"On one thread, the fastest rung is {best['kernels']}, at {figures(best['gb_per_s'])} GB/s{ratio}."
    ]


def _matmuls(record: RunRecord) -> list[str]:
    if not record.section(DECODE):
        return []
    race, table = record.section(DECODE)[-1], tables.ab(record)
    rows = [row for row in table.to_dict("records") if row["threads"] == race.threads]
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
        if (text := best_baseline(table[table["section"] == row["section"]], row))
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
    race, floor = record.section(DECODE)[-1], tables.floor(record).set_index("threads")
    best = floor.loc[race.threads].to_dict()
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


def invalidity(record: RunRecord) -> list[Notice]:
    reasons = "; ".join(record.invalid_reasons)
    return [Notice("Invalid run.", f"Do not quote these figures: {reasons}.", severe=True)] if reasons else []


def cautions(record: RunRecord) -> Iterator[Notice]:
    for check in record.checks:
        if not check.passed:
            text = (
                f"{check.kernel} for {check.format} gets no speed: {next(iter(check.failures), 'no reason')}."
            )
            if users := [label for label in check.contenders if label != check.kernel]:
                text += f" Nor does any contender that uses it: {', '.join(users)}."
            yield Notice("A kernel failed its check.", text, severe=True)
    said = {label for check in record.checks for label in check.contenders}
    timed = {entry.label for race in record.races for entry in race.entries}
    for label, reason in wrong_contenders(record).items():
        if label in timed - said:
            yield Notice("A contender is wrong.", f"{label} fails, and gets no speed: {reason}.", severe=True)
    for skipped in record.skipped:
        yield Notice("Not measured.", f"{skipped.subject}: {skipped.reason}.")
    yield from _beaten_floor(record)
    if record.model.synthetic:
        text = "They are random numbers in a model's shape: good for timing, and they say nothing of quality."
        yield Notice("Synthetic weights.", text)
    if record.software.ggml_flags is None:
        text = f"Nothing was compared with it. To add it, run {INSTALL_COMMAND} and measure again."
        yield Notice("ggml is not installed.", text)
    if record.software.custom_build:
        text = f"llama.cpp and ggml ran from the files in {FOLDER_VARIABLE}, and not from the pinned build."
        yield Notice("A custom baseline.", text)
    yield from _unraced_default(record)
    yield from _generic(record)
    yield from _cache(record)


def _unraced_default(record: RunRecord) -> Iterator[Notice]:
    theirs, counts = record.machine.llama_cpp_threads, defaultdict(set)
    for race in record.section(*WHOLE_MODEL, DECODE, PREFILL, LADDER):
        if race.with_role(GGML):
            counts[race.section].add(race.threads)
    if theirs and (
        missed := [name for name, own in counts.items() if theirs not in own and theirs < max(own)]
    ):
        text = (
            f"It would choose {counted(theirs, 'thread')} here, as efficiency cores can slow it. That count "
            f"was not raced in: {', '.join(missed)}."
        )
        yield Notice("llama.cpp ran on more threads than its default.", text)


def _beaten_floor(record: RunRecord) -> Iterator[Notice]:
    winners = [
        f"{entry.label} on {counted(race.threads, 'thread')}"
        for race in record.rated_races
        for entry in race.with_role(OURS, GGML)
        if rates.beats_floor(record, race, entry)
    ]
    if winners:
        text = (
            f"Weights were read faster than by the best read pattern ({', '.join(dict.fromkeys(winners))}). "
            "Memory can deliver more than this report says, so the shares of the floor are too high."
        )
        yield Notice("The floor is wrong.", text)


def _generic(record: RunRecord) -> Iterator[Notice]:
    entries = [entry for race in record.rated_races for entry in race.with_role(OURS)]
    formats = dict.fromkeys(format for entry in entries for format in entry.formats_on(GENERIC))
    if formats:
        text = f"bankml has no tuned kernel for {', '.join(formats)}, which ran on its slow generic kernel."
        if any(entry.timed_rows for entry in entries):
            text += " Only the first rows of those matrices were timed, so the totals are estimates."
        yield Notice("Generic kernel.", text)


def _cache(record: RunRecord) -> Iterator[Notice]:
    nbytes, cache = tables.token_bytes(record), last_level_bytes(record.machine)
    cache_text = (
        f"{'the' if record.machine.last_level_bytes else 'an assumed'} {size(cache)} last-level cache"
    )
    if nbytes <= cache:
        text = (
            f"Its {size(nbytes)} of weights stay in {cache_text}, and were timed there. The memory "
            "floor does not limit it, and these speeds do not carry over to a larger model."
        )
        yield Notice("This model fits the cache.", text)
    elif nbytes < STREAM_FACTOR * cache:
        text = (
            f"Its {size(nbytes)} of weights are under {STREAM_FACTOR} times {cache_text}. That may help the "
            "whole model past the floor. For matmuls alone, the cache is emptied between passes."
        )
        yield Notice("This model partly fits the cache.", text)

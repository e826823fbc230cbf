"""A run's first screen: its setting, decode and prefill on the most threads, and what to work on."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import pandas as pd

from bankml.bench import records
from bankml.bench.records import (
    DECODE,
    DEPTH,
    GGML,
    LADDER,
    OURS,
    PEER,
    PREFILL,
    TOKEN,
    WHOLE_MODEL,
    Race,
    RunRecord,
)
from bankml.bench.statistics import Ratio, median_interval
from bankml.report import advice, end_to_end, ladder, matmuls, ratios, setting, speeds, tables
from bankml.report.cautions import cautions, invalidity
from bankml.report.document import Block, Columns, Facts, Paragraph, Table
from bankml.report.wording import counted, ratio_cell, unverified

# For decode and for prefill, the first of these that a run has is its headline.
_DECODE = records.END_TO_END_DECODE, DEPTH, TOKEN, DECODE, LADDER
_PREFILL = records.END_TO_END_PREFILL, records.PREFILL


def blocks(record: RunRecord) -> list[Block]:
    races = [race for sections in (_DECODE, _PREFILL) if (race := _headline(record, sections))]
    threads = [race.threads for race in races] or [max(race.threads for race in record.races)]
    cpu, build = setting.machine_facts(record.machine, record.software, threads)
    asked = [pair for race in races for pair in _asked(record, race)]
    run = setting.run_fact(record.invalid_reasons, setting.own_conditions(record), asked)
    builds, limits = [build, *setting.build_facts(record.builds)], setting.limit_facts(record, threads[0])
    facts = Facts([cpu, setting.model_fact(record), *builds, run, *limits])
    notices = [*invalidity(record.invalid_reasons), *cautions(record)]
    severe, mild = ([notice for notice in notices if notice.severe == kind] for kind in (True, False))
    return [*severe, facts, *_results(record, races), *mild]


def _headline(record: RunRecord, sections: Sequence[str]) -> Race | None:
    """The ladder does not stand in for contenders that are wrong."""
    timed_a_set = any("ladder" not in race.section for race in record.races)
    for section in (name for name in sections if name != LADDER or not timed_a_set):
        if races := [race for race in record.section(section) if race.with_role(OURS)]:
            most = max(race.threads for race in races)
            own = [race for race in races if race.threads == most]
            return min(own, key=lambda race: (_lead(record, race), -race.depth))
    return None


def _lead(record: RunRecord, race: Race) -> float:
    """The first contender's, over the baseline. The headline is the depth where it is least."""
    ratio = ratios.between(record, race, race.with_role(OURS)[0], next(iter(race.with_role(GGML)), None))
    return ratio.median if ratio else 0


def _asked(record: RunRecord, race: Race) -> list[tuple[float, Ratio]]:
    if race.precision is None:
        return []
    sides = race.with_role(OURS, GGML)
    found = [ratio for a, b in combinations(sides, 2) if (ratio := ratios.between(record, race, a, b))]
    return [(race.precision, ratio) for ratio in found or [median_interval(sides[0].pass_ns)]]


def _results(record: RunRecord, races: Sequence[Race]) -> Iterator[Block]:
    if record.gpu and record.gpu.software:
        where = f"{record.gpu.name}, a software renderer"
        yield Paragraph(f"GPU kernels ran on {where}, so this run makes no claim of speed.")
        return
    if not races:
        yield Paragraph("No contender of bankml's is right on this model, so none has a speed.")
        return
    threads_differ = len({race.threads for race in races}) > 1
    yield Columns([_table(record, race, threads_differ) for race in races])
    if record.builds and races[0].section in WHOLE_MODEL:
        guested = filter(None, (_headline(record, [section]) for section in (DECODE, PREFILL)))
        yield Columns([_table(record, race, threads_differ) for race in guested])
    if notes := " ".join(note for race in races for note in _notes(record, race)) + unverified(record):
        yield Paragraph(notes.strip())
    if record.invalid_reasons:
        return
    if (first := races[0]).section == LADDER:
        yield Paragraph(advice.fastest_rung(ladder.table(record)), lead=True)
    elif text := advice.work_on(record, first):
        yield Paragraph(text, lead=True)
    else:
        yield Paragraph("For the row to work on, measure the token section too.")


def _rows(record: RunRecord, race: Race) -> pd.DataFrame:
    if race.section in (DEPTH, TOKEN):
        return pd.DataFrame(
            speeds.speed_row(record, race, entry) for entry in race.with_role(OURS, GGML, PEER)
        )
    if race.section == LADDER:
        rows = ladder.table(record)
        return pd.concat(
            [rows[rows["role"] == OURS].nsmallest(3, "ms"), rows[rows["role"].isin([GGML, PEER])]]
        )
    rows = (end_to_end if race.section in WHOLE_MODEL else matmuls).table(record)
    return rows[(rows["section"] == race.section) & (rows["threads"] == race.threads)]


def _table(record: RunRecord, race: Race, with_threads: bool) -> Table:
    rows, prefill = _rows(record, race), race.section in _PREFILL
    if race.section in WHOLE_MODEL:
        work = f"Prefill of {race.tokens:,}" if prefill else f"Decode at depth {race.depth:,}"
        rows = speeds.named(rows)
        columns = {"tokens_per_s": ("Tokens/s", "figures")} | speeds.comparison_headers(rows)
    else:
        work = f"Prefill of {race.tokens:,}, matmuls alone" if prefill else "Decode, matmuls alone"
        columns = {"time": ("ms", tables.time_text)} | tables.ratio_headers(rows, GGML) | tables.LIMIT_COLUMNS
    work += f", {counted(race.threads, 'thread')}" * with_threads
    return tables.shown(rows, {"contender": (work, "text")} | columns, race.in_cache)


def _notes(record: RunRecord, race: Race) -> Iterator[str]:
    alike = [other for other in record.section(race.section) if other.threads == race.threads]
    if len(alike) > 1 and race.with_role(GGML):
        yield f"Of the {len(alike)} depths, this is the least favourable to {race.with_role(OURS)[0].label}."
    if race.section == TOKEN:
        yield "That is a whole token, with its sampling."
    if race.section not in WHOLE_MODEL and len(race.matmuls) < (every := len(record.model.matmuls)):
        work = "Prefill" if race.section in _PREFILL else "Decode"
        yield f"{work} is through {len(race.matmuls):,} of the model's {counted(every, 'matmul')}."
    yield from _baseline_at_its_best(record, race) if not record.invalid_reasons else ()


def _baseline_at_its_best(record: RunRecord, race: Race) -> Iterator[str]:
    """If it did this work faster on other threads."""
    same_work = [other for other in record.section(race.section) if other.depth == race.depth]
    baselines = [(other, entry) for other in same_work for entry in other.with_role(GGML)]
    if baselines and race.section != LADDER:
        best, baseline = min(baselines, key=lambda pair: median_interval(pair[1].pass_ns).median)
        if best.threads != race.threads:
            ours = best.with_role(OURS)[0]
            work = "prefill" if race.section in _PREFILL else "decode"
            yield (
                f"{baseline.label}'s {work} is at its best on {counted(best.threads, 'thread')}; "
                f"{ours.label} against it there: {ratio_cell(ratios.columns(record, best, ours))}."
            )

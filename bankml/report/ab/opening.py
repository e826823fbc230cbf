"""The first screen of an A/B run: whether AFTER is right, and then what changed."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from bankml.bench.ab.judging import CHANGES, wrong_builds
from bankml.bench.ab.records import AFTER, BEFORE, WHOLE, AbRecord, Difference
from bankml.bench.statistics import skewed_mean_of
from bankml.reference.placement import PLAIN
from bankml.report import setting
from bankml.report.ab import tables
from bankml.report.ab.tables import ALL
from bankml.report.ab.wording import batch_name, change_cell, differing_flags, row_name, subject
from bankml.report.cautions import invalidity
from bankml.report.document import Block, Facts, Notice, Paragraph, Table
from bankml.report.frames import Headers, Row, estimates_table, figures
from bankml.report.provenance import cpu_name
from bankml.report.wording import counted, span

_NAMED = 6  # types or rows in one sentence
_SPELLED_OUT = 3  # changes, each with its interval
_BY_PLACEMENT = 1.1  # the most that a kernel is taken to gain or lose by where its code lies


def blocks(record: AbRecord, table: pd.DataFrame) -> Iterator[Block]:
    yield from invalidity(record.invalid_reasons)
    yield from _faults(record)
    yield from _unlike_builds(record)
    rated = table[table["speedup"].notna()]
    if len(rated) and not record.invalid_reasons:
        yield Paragraph(" ".join(_conclusion(record, rated)), lead=True)
    if len(whole := table[table["format"] == WHOLE]):
        yield _whole_model(record, whole)
    changed = table[table["format"].isin(rated.loc[rated["verdict"].isin(CHANGES), "format"])]
    alone = table[table["speedup"].isna()]
    few = shows_every_type(record, table)
    if len(
        shown := (table if few else pd.concat([changed, alone]).drop_duplicates()).query("format != @WHOLE")
    ):
        yield by_type(record, shown)
    yield from _moved_code(record, rated)
    yield Facts(list(_facts(record, rated)))


def shows_every_type(record: AbRecord, table: pd.DataFrame) -> bool:
    return bool(record.model) or table["format"].nunique() <= _NAMED


def by_type(record: AbRecord, table: pd.DataFrame) -> Table:
    """A row for each type, and a column for each batch size."""
    own = table[(table["kind"] == ALL) & (table["format"] != WHOLE)]
    batches = sorted(own["batch"].unique())
    cells = {(row["format"], row["batch"]): _cell(row) for row in own.to_dict("records")}
    rows = [
        [format, *(cells.get((format, batch), "") for batch in batches), _bits(record, format)]
        for format in own["format"].unique()
    ]
    if record.model and len(rows) > 1:
        totals = (tables.judged(record, tables.matmul_speedup(record, batch)) for batch in batches)
        rows.insert(0, ["all matmuls", *(change_cell(total) or "" for total in totals), ""])
    headers = [
        "AFTER over BEFORE" if own["speedup"].notna().any() else "Time",
        *map(batch_name, batches),
        "Bits",
    ]
    return Table(headers, rows, [False, *[True] * len(batches), False])


def _cell(row: Row) -> str:
    build: str = AFTER if pd.notna(row["after_ms"]) else BEFORE
    return change_cell(row) or f"{figures(row[f'{build.lower()}_ms'])} ms ({build} alone)"


def _bits(record: AbRecord, format: str) -> str:
    same = next((check.same_bits for check in record.checks if check.format == format), None)
    return {None: "", True: "same", False: "differ"}[same]


def _whole_model(record: AbRecord, whole: pd.DataFrame) -> Table:
    works = {
        race.batch: f"{'Decode' if race.batch == 1 else 'Prefill'} of {race.tokens}"
        for race in record.races
        if race.format == WHOLE
    }
    columns: Headers = {
        "work": ("Whole model, tokens/s", "text"),
        "before_tokens_per_s": (BEFORE, "figures"),
        "after_tokens_per_s": (AFTER, "figures"),
        "change": ("AFTER over BEFORE", change_cell),
    }
    return estimates_table(whole.assign(work=whole["batch"].map(works)).to_dict("records"), columns)


def _listed(names: list[str]) -> str:
    if len(names) > _NAMED:
        names = [*names[: _NAMED - 1], f"{len(names) - _NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _conclusion(record: AbRecord, rated: pd.DataFrame) -> Iterator[str]:
    totals = rated[rated["kind"] == ALL]
    moved = totals[totals["verdict"].isin(CHANGES)]
    for verdict in CHANGES:
        own = moved[moved["verdict"] == verdict]
        if 0 < len(own) <= _SPELLED_OUT:
            each = (f"{row_name(row)}, {change_cell(row)}" for row in own.to_dict("records"))
            yield f"AFTER is {verdict} in {'; and in '.join(each)}."
        elif len(own):
            names = [f"the {name}" if name == WHOLE else name for name in own["format"].unique()]
            ratios = span(own["speedup"], "{:.2f}x")
            yield f"AFTER is {verdict} in {_listed(sorted(names, key=str.isupper))} ({ratios})."
    kinds = rated[rated["verdict"].isin(CHANGES) & ~rated["format"].isin(moved["format"])].to_dict("records")
    if kinds:
        names = [f"{r['format']} {r['kind']} at batch {r['batch']} ({r['speedup']:.2f}x)" for r in kinds]
        yield f"One kind of tensor changed, but not its type's total, in {_listed(names)}."
    if len(level := totals[~totals["format"].isin(moved["format"])]):
        names = list(level["format"].unique())
        which = _listed([f"the {n}" if n == WHOLE else n for n in names])
        if len(names) > _NAMED:
            which = f"{'the other' if len(moved) else 'any of'} {len(names)} types"
        if level["speedup_low"].isna().any():
            yield f"There were too few rounds to judge {which}."
        else:
            widths = (level["speedup_high"] - level["speedup_low"]) / 2
            yield f"No change shows in {which}, where a typical interval is ±{widths.median():.1%}."
            if widths.max() > 2 * widths.median():
                widest = level.to_dict("records")[int(widths.argmax())]
                yield f"The widest is ±{widths.max():.0%}, in {row_name(widest)}."


def _faults(record: AbRecord) -> Iterator[Notice]:
    wrong = wrong_builds(record.checks, record.model_check)
    for build, reason in wrong.items():
        formats = [c.format for c in record.checks if build in c.failures and not c.is_inherited]
        more = f" So is it in {_listed(formats[1:])}." * (len(formats) > 1)
        more += f" {AFTER} does not have this fault." * (AFTER not in wrong)
        yield Notice(
            f"{build} is wrong, and gets no speed.", f"{reason[0].upper()}{reason[1:]}.{more}", severe=True
        )
    for check in (check for check in record.checks if check.is_inherited):
        text = f"They give the same wrong bits, so the change is not to blame: {check.failures[AFTER][0]}."
        yield Notice(f"Both builds are wrong in {check.format}, which gets no speed.", text, severe=True)
    subjects = defaultdict[tuple[str, str, bool], list[str]](list)
    for loss in record.losses:
        subjects[loss.build, loss.reason, loss.is_failure].append(loss.subject)
    for (build, reason, is_failure), lost in subjects.items():
        title = f"{build} failed in" if is_failure else f"{build} has no rows for"
        yield Notice(f"{title} {'; '.join(lost)}:", f"{reason}.", severe=is_failure)


def _unlike_builds(record: AbRecord) -> Iterator[Notice]:
    old, new = record.builds.values()
    if any(differing := differing_flags(record)):
        own = [
            f"Only {name} has {', '.join(flags)}."
            for name, flags in zip(record.builds, differing, strict=True)
            if flags
        ]
        advice = "That, and not the code, is the likely cause of a difference in speed. Build both alike."
        yield Notice("The builds' CPU flags differ.", " ".join([*own, advice]))
    if old.compiler and new.compiler and old.compiler != new.compiler:
        yield Notice(
            "The compilers differ.", f"{BEFORE}'s is {old.compiler}, and {AFTER}'s is {new.compiler}."
        )
    if old.libraries == new.libraries:
        yield Notice("These are the same files.", f"If {AFTER} should have a change, build it again.")


def _moved_code(record: AbRecord, rated: pd.DataFrame) -> Iterator[Notice]:
    """An edit that lengthens one function shifts all those after it."""
    old, new = ({kind.name: kind.line_offset for kind in facts.types} for facts in record.builds.values())
    moved = [name for name in old if new.get(name, old[name]) != old[name]]
    is_small = rated["verdict"].isin(CHANGES) & rated["speedup"].between(1 / _BY_PLACEMENT, _BY_PLACEMENT)
    if moved and is_small.any() and not any(differing_flags(record)):
        yield Notice(
            "The kernels' code has moved.",
            f"In {counted(len(moved), 'type')} it starts elsewhere in its cache line, which alone can change "
            "a type that you did not touch by a few percent. To rule that out, build both with "
            "-falign-functions=64.",
        )


def _facts(record: AbRecord, rated: pd.DataFrame) -> Iterator[setting.Fact]:
    yield from _rightness(record)
    yield from _untimed_paths(record)
    if (ratio := tables.matmul_speedup(record)) and len(record.checks) > 1:
        over = "a token's matmuls" if record.model else "geometric mean over the types"
        yield "Decode", f"{change_cell(tables.judged(record, ratio))}, {over}"
    yield "Weights", subject(record)
    yield from setting.build_facts(record.builds)
    yield "CPU", f"{cpu_name(record.machine)}; {counted(record.threads, 'thread')}"
    if trials := [trial for race in record.races for trial in race.trials]:
        name, run = setting.run_fact(record.invalid_reasons, [trial.conditions for trial in trials], [])
        notes = "; quick" * record.quick, "; the model fits the cache" * record.races[0].in_cache
        yield name, run + "".join(notes)
        yield "Floor", f"memory reads {span(trial.floor.read_rate / 1e9 for trial in trials)} GB/s"


def _untimed_paths(record: AbRecord) -> Iterator[setting.Fact]:
    """An edit to a plain kernel shows no change where llama.cpp repacks the weights."""
    timed = defaultdict[str, set[str]](set)
    for race in record.races:
        timed[race.format].update(race.paths.get(AFTER, ()))
    if formats := [format for format, paths in timed.items() if paths and PLAIN not in paths]:
        yield "Not timed", f"the plain path of {_listed(formats)}; it runs with -DGGML_CPU_REPACK=OFF"


def _rightness(record: AbRecord) -> Iterator[setting.Fact]:
    for build in record.builds:
        checks = [check for check in record.checks if build in check.paths]
        if checks and not any(check.failures.get(build) for check in checks):
            paths = ", ".join(sorted({path for check in checks for path in check.paths[build]}))
            products = counted(sum(check.products for check in checks), "product")
            yield f"{build} check", f"{products} of {counted(len(checks), 'type')} match float64 ({paths})"
    if compared := [check for check in record.checks if check.same_bits is not None]:
        differing = [check.format for check in compared if not check.same_bits]
        yield "Matmuls' bits", f"differ in {_listed(differing)}" if differing else "the same in both builds"
    if not (model := record.model_check):
        return
    if all(each.same_bits for each in model.divergences):
        yield (
            "Logits",
            f"the same bits on {len(model.own_kl)} tokens, in prefill and in decode (KL divergence 0)",
        )
        return
    for each in model.divergences:
        found = (
            f"{_kl(each.kl)}; same top token {sum(each.same_top)} of {len(each.kl)}"
            if each.kl
            else "not finite"
        )
        yield f"KL in {each.path}", "0, with the same bits" if each.same_bits else found
    yield "KL of rounding", f"{_kl(model.own_kl)}, of {BEFORE} from itself"
    yield "First difference", _difference(model.first_difference)


def _kl(scores: tuple[float, ...]) -> str:
    return "{:.2g} nats ({:.2g} to {:.2g})".format(*skewed_mean_of(np.array(scores)))


def _difference(first: Difference | None) -> str:
    if first is None:
        return "none, node by node on a short prompt; look at fused ops, and at longer prompts' paths"
    size = (
        "in its shape or in what is finite"
        if first.relative is None
        else f"by {first.relative:.2g} of its RMS"
    )
    return f"{first.name} ({first.op}) in {first.path}, {size}"

"""The cautions that go with a run's figures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from bankml.bench.machine import STREAM_FACTOR, last_level_bytes
from bankml.bench.records import DECODE, GGML, LADDER, OURS, PREFILL, WHOLE_MODEL, RunRecord
from bankml.bench.validity import wrong_contenders
from bankml.matmul.generic import GENERIC
from bankml.reference.loading import FOLDER_VARIABLE, INSTALL_COMMAND
from bankml.report import rates, ratios, tables
from bankml.report.disagreements import disagreements
from bankml.report.document import Notice
from bankml.report.wording import counted, size


def invalidity(reasons: Sequence[str]) -> list[Notice]:
    text = f"It draws no conclusion, and its figures should not be quoted: {'; '.join(reasons)}."
    return [Notice("Invalid run.", text, severe=True)] if reasons else []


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
    yield from disagreements(record)
    if not record.invalid_reasons:  # a disturbed read is no evidence against the patterns
        yield from _beaten_floor(record)
    yield from _no_shipped_rival(record)
    if record.model.synthetic:
        text = "Random numbers in a model's shape: good for timing, not for quality."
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
        if any(
            rates.beats_floor(record, race, entry, part)
            for part in (None, *(part for part in entry.parts if part.group == "matmuls"))
        )
    ]
    if winners:
        text = (
            f"Weights were read faster than by the best read pattern ({', '.join(dict.fromkeys(winners))}). "
            "Memory can deliver more than this report says, so the shares of the floor are too high."
        )
        yield Notice("The floor is wrong.", text)


def _no_shipped_rival(record: RunRecord) -> Iterator[Notice]:
    labels = {
        entry.label for race in record.races if "ladder" not in race.section for entry in race.with_role(OURS)
    }
    if labels and labels <= ratios.users_contenders(record):
        text = 'For a ratio against it in every table, add "fast" to the kernels.'
        yield Notice("No shipped kernel was raced.", text)


def _generic(record: RunRecord) -> Iterator[Notice]:
    entries = [entry for race in record.rated_races for entry in race.with_role(OURS)]
    untuned = {check.format for check in record.checks if check.kernel == GENERIC}
    formats = dict.fromkeys(format for entry in entries for format in entry.kernels if format in untuned)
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
            "whole model past the floor. Its matmuls alone are still read from memory."
        )
        yield Notice("This model partly fits the cache.", text)

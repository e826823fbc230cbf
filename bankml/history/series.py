"""The timings of any stored run in one shape, so that runs from different programs can meet."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bankml.bench import records
from bankml.bench.records import FLOOR, GGML, OURS, PEER, Entry, Race, RunRecord
from bankml.bench.validity import wrong_contenders
from bankml.history.documents import LLAMA_BENCH, Document, run_records
from bankml.history.llama_bench import LlamaBench
from bankml.report import rates
from bankml.report.wording import counted

_SECTIONS: dict[str, str] = {
    **{section: section for section in (*records.WHOLE_MODEL, records.LADDER)},
    records.DECODE: "decode matmuls",
    records.PREFILL: "prefill matmuls",
}
_SHOW_THE_FLOOR = records.END_TO_END_DECODE, records.DECODE


class Case(NamedTuple):
    """What was timed. Only series of the same case are set against each other."""

    section: str
    threads: int
    tokens: int
    depth: int

    def __str__(self) -> str:
        parts = [self.section, counted(self.threads, "thread")]
        parts += [f"{self.tokens} tokens"] * (self.tokens > 1) + [f"depth {self.depth}"] * (self.depth > 0)
        return ", ".join(parts)


@dataclass(frozen=True, eq=False)
class Series:
    case: Case
    contender: str
    role: str  # "ours" is what the run is about; the rest are baselines
    kernels: dict[str, str]  # what really ran, by format or op
    seconds: np.ndarray  # for one token, in each round
    baseline: np.ndarray | None = None  # ggml's or llama.cpp's, in the same rounds

    @property
    def kernel_names(self) -> str:
        if len(self.kernels) == 1:
            return next(iter(self.kernels.values()))
        return ", ".join(f"{kind} {name}" for kind, name in self.kernels.items())


def series_of(document: Document) -> list[Series]:
    """A contender that is known to be wrong has none."""
    content = document.content
    if isinstance(content, LlamaBench):
        return list(_llama_bench_series(content))
    races = (race for race in content.rated_races if race.section in _SECTIONS)
    return [series for race in races for series in _race_series(content, race)]


def wrong_in(documents: Iterable[Document]) -> dict[str, str]:
    """By label, why each contender that is known to be wrong in any of these runs is so."""
    return {label: why for run in run_records(documents) for label, why in wrong_contenders(run).items()}


def _race_series(record: RunRecord, race: Race) -> Iterator[Series]:
    case = Case(_SECTIONS[race.section], race.threads, race.tokens, race.depth)
    # How many layers a race takes depends on the cache and on `quick`, so each is scaled to the whole model.
    weights = [matmul.rows * matmul.cols for matmul in record.model.matmuls]
    scale = sum(weights) / sum(weights[index] for index in race.matmuls) / race.tokens

    def seconds(entry: Entry) -> np.ndarray:
        return rates.pass_seconds(record, race, entry) * scale

    baseline = next(map(seconds, race.with_role(GGML)), None)
    for entry in race.with_role(OURS, GGML, PEER):
        own = case if entry.depth is None else case._replace(depth=entry.depth)
        paired = baseline if entry.role == OURS else None
        yield Series(own, entry.label, entry.role, entry.kernels, seconds(entry), paired)
    if race.section in _SHOW_THE_FLOOR and (floor := rates.best_floor(record, race)):
        yield Series(case, "memory floor", FLOOR, {"pattern": floor.label}, seconds(floor))


def _llama_bench_series(run: LlamaBench) -> Iterator[Series]:
    for test in (test for test in run.tests if test.tokens):
        _, prompt, decoded, _ = test.work
        section: str = records.END_TO_END_PREFILL if prompt else records.END_TO_END_DECODE
        if prompt and decoded:
            section = f"prefill {prompt}, then decode"
        varied = [f"{name}={value}" for name, value in test.settings.items() if name in run.varied]
        yield Series(
            Case(section, test.n_threads, test.tokens, test.depth),
            " ".join([LLAMA_BENCH, *sorted(varied)]),
            OURS,
            {"build": f"build {test.build_number} ({test.build_commit})"},
            np.array(test.samples_ns) * 1e-9 / test.tokens,
        )

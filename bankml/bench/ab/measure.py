"""A whole comparison of two builds: check everything, time what is right, and return the record."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

import numpy as np

from bankml.bench import baselines, machine
from bankml.bench.ab.judging import wrong_builds
from bankml.bench.ab.matmuls import TypeRaces
from bankml.bench.ab.records import (
    AB,
    AB_VERSION,
    AFTER,
    BEFORE,
    WHOLE,
    AbRecord,
    Loss,
    Model,
    ModelCheck,
    Race,
    TypeCheck,
)
from bankml.bench.ab.trials import Track, best_floor
from bankml.bench.ab.weights import Workload
from bankml.bench.ab.whole import FEWEST_TOKENS, PATHS, Lengths, WholeModel
from bankml.bench.guests import layout_of
from bankml.bench.measure import Source, file_of
from bankml.bench.options import Options, checked_seconds, counts_of, listed, options_of
from bankml.bench.progress import Listener, Progress, following
from bankml.bench.records import DECODE, Machine
from bankml.bench.validity import Timed, invalid_reasons, openmp_reasons
from bankml.bench.workload import Job, formats_by_bytes, token_workload, total_bytes
from bankml.errors import BankmlError
from bankml.gguf import ModelFile
from bankml.matmul.threads import resolve_threads
from bankml.reference.foreign.build import ANSWER_SECONDS, Build, BuildFailedError, Folder, library_folder
from bankml.timing import Contender

Result = TypeVar("Result")
_LLAMA = "libllama.so"
_MOST_BATCHES, _LARGEST_BATCH = 16, 8192
_COPIES = 4  # of the streamed weights: each build's, and what is on its way to them


@dataclass(frozen=True)
class Effort:
    batches: tuple[int, ...]
    scored: int
    all_seconds: float  # which the races of matmuls share, each within the next two limits
    least_seconds: float
    closer_seconds: float
    whole_seconds: float


_FULL = Effort((1, 8, 64, 512), 128, all_seconds=400, least_seconds=4, closer_seconds=20, whole_seconds=40)
_QUICK = Effort((1, 32), FEWEST_TOKENS, all_seconds=30, least_seconds=2, closer_seconds=8, whole_seconds=8)


def ab(
    before: Folder,
    after: Folder,
    model: Source | None = None,
    *,
    threads: int | None = None,
    quick: bool = False,
    types: str | Sequence[str] | None = None,
    batches: int | Sequence[int] | None = None,
    rounds: int | None = None,
    precision: float | str | None = None,
    seconds: float | None = None,
    timeout: float = ANSWER_SECONDS,
    progress: bool | Listener = True,
) -> AbRecord:
    """Checks two builds of ggml against float64 and each other, and races them if AFTER is right.

    `before` and `after` are folders of shared libraries, as a llama.cpp build leaves them. With a `model`,
    its own matrices are timed, and so is the whole of it if both have libllama. Otherwise it is every type,
    at common shapes. `types` picks some, and `batches` are the prefill's sizes.

    A race stops once its ratio is known to within `precision`, by default 1%, or after `seconds`. A build
    that takes over `timeout` seconds for one matmul, or ten times that for a prompt, has hung.
    """
    options = options_of(quick=quick, rounds=rounds, precision=precision, seconds=seconds)
    sizes = () if batches is None else counts_of("batches", batches, 1, _LARGEST_BATCH, _MOST_BATCHES)
    asked = [] if types is None else ",".join(map(str, listed("types", types))).upper().split(",")
    timeout = checked_seconds(timeout, "timeout")
    folders = {BEFORE: library_folder(before, BEFORE), AFTER: library_folder(after, AFTER)}
    start, host = time.perf_counter(), machine.describe_machine()
    threads = resolve_threads(host.llama_cpp_threads if threads is None else threads)
    file = None if model is None else file_of(model, progress is True)
    about, jobs = _workload(file) if file else (None, [])
    lacking = [name for name, folder in folders.items() if not (folder / _LLAMA).exists()]
    opened = partial(Build, threads=threads, seconds=timeout, llama=bool(file and not lacking))
    with (
        opened(BEFORE, folders[BEFORE]) as old,
        opened(AFTER, folders[AFTER]) as new,
        following(progress) as told,
    ):
        run = _Run([old, new], file, jobs, _formats([old, new], jobs, asked), sizes, options, host, told)
        if file and lacking:
            run.losses += [Loss(WHOLE, name, f"its folder has no {_LLAMA}", False) for name in lacking]
        run.check(with_whole=bool(file and not lacking))
        run.time()
    software = machine.describe_software(None)
    timed = [Timed(race.format, threads, (), trial.conditions) for race in run.races for trial in race.trials]
    reasons = (*invalid_reasons(host, software, timed), *openmp_reasons(software, threads)) if timed else ()
    return AbRecord(
        kind=AB,
        version=AB_VERSION,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        seconds=time.perf_counter() - start,
        quick=options.quick,
        threads=threads,
        invalid_reasons=reasons,
        machine=host,
        software=software,
        builds={BEFORE: old.facts, AFTER: new.facts},
        model=about,
        checks=tuple(run.checks.values()),
        model_check=run.model_check,
        races=tuple(run.races),
        losses=tuple(run.losses),
    )


class _Run:
    def __init__(
        self,
        builds: Sequence[Build],
        file: ModelFile | None,
        jobs: Sequence[Job],
        formats: Sequence[str],
        batches: Sequence[int],
        options: Options,
        host: Machine,
        told: Progress,
    ) -> None:
        self.checks: dict[str, TypeCheck] = {}
        self.model_check: ModelCheck | None = None
        self.races: list[Race] = []
        self.losses: list[Loss] = []
        self._builds, self._file, self._host, self._told = builds, file, host, told
        self._options, self._effort = options, _QUICK if options.quick else _FULL
        self._load = Workload(
            jobs,
            sorted({1, *(batches or self._effort.batches)}),
            builds[0].threads,
            machine.streamed_bytes(host),
            options.effort.subset_weights,
            bool(jobs) and total_bytes(jobs) <= machine.last_level_bytes(host),
        )
        self._teams = {format: self._team(format) for format in formats}
        self._pools: dict[str, dict[str, np.ndarray]] = {format: {} for format in self._teams}
        self._matmul_races = len(self._teams) * len(self._load.batches)
        self._whole: WholeModel | None = None
        weights = max(_COPIES * self._load.nbytes, 2 * total_bytes(jobs))  # each build may repack them all
        machine.require_memory(baselines.floor_bytes(host) + weights, "comparison", "Use a smaller model")

    def check(self, with_whole: bool) -> None:
        steps = len(self._teams) + self._matmul_races + 3 * with_whole
        self._told.expect([DECODE] * steps)
        for format, team in self._teams.items():
            self._told.race(f"Checking {format}", DECODE)
            if check := self._surviving(format, team, lambda team, f=format: self._type(f, team).check()):
                self.checks[format] = check
        if self._file and with_whole:
            self._told.race("Comparing the logits", DECODE)
            whole = WholeModel(self._file.path, self._lengths(), self._load.in_cache)
            try:
                self.model_check, self._whole = whole.check(*self._builds), whole
            except BuildFailedError as failure:
                self.losses.append(Loss(WHOLE, failure.build.name, failure.reason))
            for build in self._builds:
                build.close()  # frees the model

    def time(self) -> None:
        wrong = wrong_builds(self.checks.values(), self.model_check)
        if AFTER in wrong:
            return
        effort, patterns = self._effort, baselines.floor_contenders(baselines.floor_bytes(self._host))
        floor, share = best_floor(patterns, self._load.threads), effort.all_seconds / self._matmul_races
        seconds = min(max(share, effort.least_seconds), effort.closer_seconds)
        track = self._track(floor, seconds, effort.closer_seconds)
        for format in (format for format, check in self.checks.items() if not check.failures.get(AFTER)):
            team = [build for build in self._teams[format] if build.name not in wrong]
            for batch in self._load.batches:
                advance = self._told.race(f"Timing {format}, batch {batch}", DECODE)
                self._keep(
                    f"{format}, batch {batch}",
                    team,
                    lambda team, f=format, b=batch, a=advance: self._type(f, team).race(b, track, a),
                )
        if self._whole and not any(AFTER in check.failures for check in self.checks.values()):
            team = [build for build in self._builds if build.name not in wrong]
            track = self._track(floor, effort.whole_seconds, effort.whole_seconds)
            for path in PATHS:
                advance = self._told.race(f"Timing the whole model's {path}", DECODE)
                self._keep(
                    f"{WHOLE}, {path}", team, partial(self._whole.race, path, track=track, advance=advance)
                )

    def _keep(self, subject: str, team: list[Build], race: Callable[..., Race | None]) -> None:
        self.races += filter(None, [self._surviving(subject, list(team), race)])

    def _surviving(self, subject: str, team: list[Build], work: Callable[..., Result]) -> Result | None:
        """A build that fails leaves the team, and the work is done again without it."""
        while team:
            try:
                return work(team)
            except BuildFailedError as failure:
                self.losses.append(Loss(subject, failure.build.name, failure.reason))
                team.remove(failure.build)
        return None

    def _type(self, format: str, team: Sequence[Build]) -> TypeRaces:
        return TypeRaces(format, team, self._load, self._pools[format])

    def _team(self, format: str) -> list[Build]:
        team = []
        for build in self._builds:
            kind = build.facts.type_named(format)
            if self._file and kind and kind.layout != layout_of(format):
                reason = f"its {format} has {kind.block_weights} weights in {kind.block_bytes} bytes"
                self.losses.append(Loss(format, build.name, f"{reason}, and the file's does not"))
            elif kind:
                team.append(build)
            else:
                is_needed = bool(self._file) and build.name == AFTER
                self.losses.append(Loss(format, build.name, "it does not have this type", is_needed))
        return team

    def _track(self, floor: Sequence[Contender], seconds: float, closer_seconds: float) -> Track:
        options, pace = self._options, self._options.pace(DECODE)
        if options.rounds or options.precision or options.seconds:
            return Track(self._load.threads, floor, pace, pace.seconds)
        return Track(self._load.threads, floor, replace(pace, seconds=seconds), closer_seconds)

    def _lengths(self) -> Lengths:
        effort = self._options.effort
        return Lengths(effort.prompt, effort.decode[1], self._effort.scored)


def _workload(file: ModelFile) -> tuple[Model, list[Job]]:
    about, jobs = token_workload(file)
    return Model(
        about.name, about.sha256, about.synthetic, tuple(formats_by_bytes(jobs)), total_bytes(jobs)
    ), jobs


def _formats(builds: Sequence[Build], jobs: Sequence[Job], types: Sequence[str]) -> list[str]:
    offered = formats_by_bytes(jobs) or [kind.name for b in reversed(builds) for kind in b.facts.types]
    offered, asked = list(dict.fromkeys(offered)), [name.strip() for name in types]
    if unknown := [name for name in asked if name not in offered]:
        whose = "the model's matmuls have" if jobs else "the builds have"
        hint = ". A model goes before --types" * bool(set(unknown[0]) & set("./:"))
        raise BankmlError(f"there is no type {unknown[0]!r}; {whose} {', '.join(offered)}{hint}")
    return [name for name in offered if not asked or name in asked]

"""A user's own builds of ggml, raced beside bankml's kernels in the sections that time matmuls alone."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from bankml.bench.contenders import activations, inputs_of, names_by_kind
from bankml.bench.progress import Progress
from bankml.bench.records import PEER, KernelCheck, Race, RunRecord, Skipped
from bankml.bench.workload import Job, formats_by_bytes, of_format
from bankml.conformance.builds import check_builds, pool_of
from bankml.errors import BankmlError
from bankml.gguf import format_named
from bankml.matmul.conformance_cases import Case
from bankml.reference.foreign.build import Build, BuildFailedError, Folder, library_folder
from bankml.reference.foreign.facts import Facts
from bankml.reference.foreign.matmuls import Product
from bankml.timing import Contender

BuildChoice = Folder | Sequence[Folder] | Mapping[str, Folder] | None
_MOST_BUILDS = 8
KEPT_FAILURES = 20
_NAME = r"[\w.+-]{1,64}"


def named_folders(given: BuildChoice) -> dict[str, Path]:
    """Each is "NAME=FOLDER", or a folder, which is then called "build"."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, Sequence) and not isinstance(given, str):
        pairs = list(map(_split, given))
    else:
        pairs = [] if given is None else [_split(given)]
    if len(pairs) > _MOST_BUILDS:
        raise BankmlError(f"{len(pairs)} builds of ggml were given, and the most is {_MOST_BUILDS}")
    for name, _ in pairs:
        if not isinstance(name, str) or not re.fullmatch(_NAME, name):
            raise BankmlError(f"a build's name is up to 64 letters, digits and . + - _, not {name!r}")
        if sum(name == other for other, _ in pairs) > 1:
            raise BankmlError(f"two builds of ggml are called {name!r}; give each as NAME=FOLDER")
    return {name: library_folder(folder, name) for name, folder in pairs}


def _split(given: Folder) -> tuple[str, Folder]:
    is_text = isinstance(given, str) and not os.path.isdir(given)  # noqa: PTH112 (pathlib's can raise)
    named = re.fullmatch(rf"({_NAME})=(.+)", str(given), re.DOTALL) if is_text else None
    return (named[1], named[2]) if named else ("build", given)


class Guests:
    """One that is wrong, or that fails, leaves the races that remain."""

    def __init__(self, folders: Mapping[str, Path]) -> None:
        self._folders = dict(folders)
        self._facts: dict[str, Facts] = {}
        self._checks: list[KernelCheck] = []
        self._skipped: list[Skipped] = []

    def __len__(self) -> int:
        return len(self._folders)

    def check(
        self,
        jobs: Sequence[Job],
        batches: Sequence[int],
        threads: int,
        taken: Collection[str],
        told: Progress,
    ) -> None:
        """`taken` are the other contenders' labels."""
        if clashes := self._folders.keys() & set(taken):
            raise BankmlError(f"another contender is called {min(clashes)!r}; give the build another name")
        for name, folder in list(self._folders.items()):
            told.stage(f"Checking {name}")
            with Build(name, folder, threads) as build:
                self._facts[name] = build.facts
                try:
                    checks = [_checked(build, format, jobs, batches) for format in formats_by_bytes(jobs)]
                except BuildFailedError as failure:
                    self._leave_out(failure, name)
                    continue
            self._checks += checks
            if not all(check.passed for check in checks):
                del self._folders[name]

    def added_to(self, record: RunRecord) -> RunRecord:
        checks, skipped = (*record.checks, *self._checks), (*record.skipped, *self._skipped)
        return replace(record, checks=checks, skipped=skipped, builds=self._facts)

    def surviving(self, subject: str, races: Callable[[], Iterator[Race]]) -> list[Race]:
        """If one fails, they are run again without it."""
        while True:
            try:
                return list(races())
            except BuildFailedError as failure:
                self._leave_out(failure, f"{failure.build.name}, from {subject} on")

    @contextmanager
    def entered(
        self, slices: Sequence[Sequence[Job]], tokens: int, threads: int, advance: Callable[[float], None]
    ) -> Iterator[tuple[list[Contender], Callable[[float], None]]]:
        """Their contenders, and what to call before each round in place of `advance`."""
        with ExitStack() as stack:
            builds = [stack.enter_context(Build(*each, threads)) for each in self._folders.items()]
            sides = [_contender(build, slices, tokens) for build in builds]
            yield sides, partial(refresh, builds, advance)

    def _leave_out(self, failure: BuildFailedError, subject: str) -> None:
        self._skipped.append(Skipped(subject, failure.reason))
        del self._folders[failure.build.name]


def refresh(builds: Sequence[Build], advance: Callable[[float], None], share: float) -> None:
    """Before a round. Pages cannot be exchanged between processes, so each build places its weights anew."""
    advance(share)
    for build in builds:
        build.ask("refresh")


def layout_of(format: str) -> tuple[int, int]:
    known = format_named(format)
    return known.block_weights, known.block_bytes


def _checked(build: Build, format: str, jobs: Sequence[Job], batches: Sequence[int]) -> KernelCheck:
    if not (kind := build.facts.type_named(format)) or kind.layout != layout_of(format):
        raise BuildFailedError(build, f"it has no {format} that is laid out as this model's is")
    shapes = {(job.matmul.rows, job.matmul.cols): job for job in of_format(jobs, format)}
    raced = (
        Case(f"{job.matmul.name}, {batch} tokens", job.blocks, activations(job, batch))
        for job in shapes.values()
        for batch in batches
        if batch == 1 or job.matmul.kind != "output"
    )
    found = check_builds([build], format, pool_of(build, kind), raced)
    failures = found.failures.get(build.name, ())[:KEPT_FAILURES]
    return KernelCheck(
        format, build.name, not failures, failures, found.products, (build.name,) * bool(failures)
    )


def _contender(build: Build, slices: Sequence[Sequence[Job]], tokens: int) -> Contender:
    products = [
        [
            Product(job.matmul.format, job.blocks, x, job.stack)
            for job, x in zip(part, inputs_of(part, tokens), strict=True)
        ]
        for part in slices
    ]
    side, paths = build.stage(products)
    nodes = [(place, node) for place, part in enumerate(slices) for node in range(len(part))]
    kernels = names_by_kind((products[place][node].format, paths[place][node]) for place, node in nodes)
    return replace(side, role=PEER, kernels=kernels, output=lambda at: build.ask("output", *nodes[at]))

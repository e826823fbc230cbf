"""What a benchmark returns and run.json stores: raw samples and provenance, and which samples count."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Annotated, Final, Literal, NamedTuple

from pydantic import Field

from bankml.errors import errors_as
from bankml.files import read_text
from bankml.model.plan import Plan
from bankml.parsing import dump_json, parse_versioned
from bankml.reference.foreign.facts import Facts
from bankml.timing import Role

RUN_VERSION = 1
MAX_RUN_BYTES = 256 * 2**20  # an 8B model at two thread counts takes under 1 MiB
# Of the RMS output. Rounding activations in another way moves an output by about 0.03 at most.
MAX_DIFFERENCE = 0.25
# Of the RMS logit. Roundings compound through the layers. bench.logits looks closer, and may overrule this.
MAX_LOGIT_DIFFERENCE = 1.5

OURS: Final = "ours"
GGML: Final = "ggml"  # the baseline: ggml's matmuls, or llama.cpp on a whole model
HISTORICAL: Final = "historical"  # ggml's old scalar loop, which only stored runs have
FLOOR: Final = "floor"
PEER: Final = "peer"  # a llama-bench program, or in a race of matmuls a user's build of ggml

Section = Literal[
    "end-to-end prefill",
    "end-to-end decode",
    "token",
    "depth",
    "decode",
    "prefill",
    "ladder",
    "ceiling",
    "ladder ceiling",
]
# These run the whole model.
END_TO_END_PREFILL: Final = "end-to-end prefill"
END_TO_END_DECODE: Final = "end-to-end decode"
TOKEN: Final = "token"
DEPTH: Final = "depth"
WHOLE_MODEL = END_TO_END_PREFILL, END_TO_END_DECODE, TOKEN, DEPTH
# These run its matmuls alone.
DECODE: Final = "decode"
PREFILL: Final = "prefill"
LADDER: Final = "ladder"
CEILING: Final = "ceiling"  # one small slice of a matrix, multiplied in cache
LADDER_CEILING: Final = "ladder ceiling"
_WITH_A_FLOOR = END_TO_END_DECODE, TOKEN, DEPTH, DECODE, LADDER


Group = Literal[
    "matmuls",
    "activation preparation",
    "attention",
    "convolution",
    "gated delta",
    "routing",
    "Hadamard rotation",
    "other ops",
    "sampler",
    "Python",
]

Count = Annotated[int, Field(ge=0, lt=2**56)]
Positive = Annotated[int, Field(gt=0, lt=2**56)]
Real = Annotated[float, Field(allow_inf_nan=False)]
Samples = Annotated[tuple[Positive, ...], Field(min_length=1)]


@dataclass(frozen=True)
class Matmul:
    """One weight matrix that a token is multiplied by."""

    name: str
    kind: str  # the name without its layer, such as "ffn_up"
    layer: Count | None
    format: str
    rows: Positive
    cols: Positive
    nbytes: Positive
    blocks: Positive
    input: Count  # neighbours with the same number multiply the same vector
    after_last_cache: bool = False  # its layer keeps nothing, so a prompt needs it only for the last token


@dataclass(frozen=True)
class LeftOut:
    name: str
    nbytes: Count
    reason: str


@dataclass(frozen=True)
class Model:
    name: str
    architecture: str
    synthetic: bool
    sha256: str
    main_format: str  # the one that holds most of a token's bytes
    matmuls: Annotated[tuple[Matmul, ...], Field(min_length=1)]
    left_out: tuple[LeftOut, ...]
    notes: tuple[str, ...]
    mixture: str | None = None  # its name, if the matrices have several types
    bits_per_weight: Real | None = None
    kv: str = "F16"  # the type of every contender's KV cache

    @property
    def has_experts(self) -> bool:
        return any(matmul.kind.endswith("exps") for matmul in self.matmuls)

    @property
    def formats_name(self) -> str:
        return self.mixture if self.mixture and self.bits_per_weight else self.main_format

    @property
    def bits_text(self) -> str:
        """To follow `formats_name`, where that does not imply it."""
        return f", {self.bits_per_weight:.2f} bits a weight" if self.mixture and self.bits_per_weight else ""


@dataclass(frozen=True)
class Machine:
    """None means that this system does not say."""

    cpu: str | None
    system: str
    logical_cpus: int | None
    physical_cores: int | None
    affinity: tuple[int, ...] | None
    memory_bytes: Count
    level_2_bytes: Positive | None  # of one core
    last_level_bytes: Positive | None  # summed over the caches that this process can run on
    governor: str | None
    huge_pages: str | None
    cpu_quota: Real | None = None  # in CPUs, if a cgroup sets one
    llama_cpp_threads: Positive | None = None  # its own choice, if that leaves some cores out
    # A virtual machine gives several generations the same name. On ARM, these are the implementer and part.
    cpu_family: str | None = None
    cpu_model: str | None = None


@dataclass(frozen=True)
class Software:
    versions: dict[str, str]
    kernel_source_sha256: str
    target_features: tuple[str, ...]
    ggml_flags: tuple[str, ...] | None  # None: ggml is not installed
    environment: dict[str, str]  # the variables that change either side's code or threads
    libraries: dict[str, str] = field(default_factory=dict)  # the sha256 of each llama.cpp file that ran
    custom_build: bool = False  # they are the user's, and not llama-cpp-python's own
    source_sha256: str | None = None  # of bankml itself


@dataclass(frozen=True)
class Conditions:
    """What else happened on this process's CPUs during one race. None means that the sensor is absent."""

    seconds: Annotated[Real, Field(gt=0)]
    other_cpu_seconds: Real
    steal_seconds: Real | None
    load: Real | None
    frequency_mhz: Real | None
    temperature_c: Real | None
    major_faults: Count = 0  # times that this process waited for a page from disk
    discarded_seconds: Real = 0  # of disturbed turns, which the figures above leave out
    exchanged_pages: Count = 0  # moves of 2 MiB of weights to another contender's physical memory


@dataclass(frozen=True)
class KernelCheck:
    format: str  # or an op's name
    kernel: str
    passed: bool
    failures: tuple[str, ...]
    cases: Count
    contenders: tuple[str, ...] = ()  # if it failed, those that use this kernel
    sha256: str | None = None  # of a user's code, which keeps its name through edits


@dataclass(frozen=True)
class Agreement:
    """Outputs against ggml's. A row counts once for each token."""

    exact_rows: Count
    compared_rows: Count
    worst_difference: Real | None  # over the RMS of ggml's outputs; None if only one side is finite
    far: bool | None = None  # set where a closer look overruled the limit on that difference

    def is_far(self, section: str) -> bool:
        limit = MAX_LOGIT_DIFFERENCE if section in WHOLE_MODEL else MAX_DIFFERENCE
        over = self.worst_difference is None or self.worst_difference > limit
        return over if self.far is None else self.far

    def judged(self, section: str, far: bool) -> "Agreement":
        return self if far == self.is_far(section) else replace(self, far=far)


@dataclass(frozen=True)
class Part:
    """All the work of one kind in a token."""

    group: Group
    name: str
    kernel: str
    calls: Positive
    nbytes: Count  # of weights as the file stores them, or of the KV cache
    ns: tuple[Count, ...]  # one for each round


class TimelineStep(NamedTuple):
    """A node has one or more steps, and each ends before the next starts."""

    node: str
    op: str
    kernel: str


NOT_KEPT: Final = "not kept"  # the op of a step that stands for the middle of a long timeline


class Slice(NamedTuple):
    """One thread's work on one step."""

    step: Count  # an index into the timeline's
    start_ns: Count  # since the token began
    ns: Count
    items: Count
    stolen: Count  # of those items: dealt to another thread, which had not reached them


@dataclass(frozen=True)
class Timeline:
    """One token, outside the timed rounds."""

    median_of: Positive  # tokens
    steps: tuple[TimelineStep, ...]
    tracks: tuple[tuple[Slice, ...], ...]  # one for each thread


@dataclass(frozen=True)
class Entry:
    """One contender's samples in one race. Inner tuples follow the race's matmuls."""

    label: str
    role: Role
    kernels: dict[str, str]  # what really ran: for each format, and on a whole model for each op too
    bytes_read: Positive  # in one pass, after any repacking
    pass_ns: Samples  # one a round; a peer may stop early
    repeats: Positive = 1  # of the race's matmuls in one pass
    matmul_ns: tuple[tuple[Count, ...], ...] = ()
    preparation_ns: tuple[tuple[Count, ...], ...] = ()  # a shared preparation is divided equally
    timed_rows: tuple[Positive, ...] = ()  # set if only the first rows of some matrices were timed
    agreement: tuple[Agreement, ...] = ()  # a single one in a ladder, and for a whole model's logits
    parts: tuple[Part, ...] = ()
    depth: Count | None = None  # set for a peer that cannot start at the race's
    gpu_shares: tuple[
        Annotated[float, Field(ge=0, le=1)], ...
    ] = ()  # of rows; set if a kernel may use the GPU
    timeline: Timeline | None = None

    @property
    def read_rate(self) -> float:
        """A read pattern's bytes a second."""
        return 1e9 * self.bytes_read / median(self.pass_ns)


@dataclass(frozen=True)
class Peak:
    """int8 products and nothing else, on a race's threads and in its rounds: the roof over a prefill."""

    instruction: str
    products: Positive  # multiplications in one pass, over all threads; each has an addition too
    pass_ns: Samples


@dataclass(frozen=True)
class Race:
    """Contenders timed in the same interleaved rounds, on the same matmuls and threads."""

    section: Section
    threads: Positive
    tokens: Positive
    matmuls: Annotated[tuple[Count, ...], Field(min_length=1)]  # indices into the model's
    nbytes: (
        Positive  # in one pass: weights as the file stores them, and the KV cache where tokens are decoded
    )
    blocks: Positive
    in_cache: bool
    entries: Annotated[tuple[Entry, ...], Field(min_length=1)]
    conditions: Conditions
    depth: Count = 0  # tokens in the KV cache when a pass starts
    synthetic_cache: bool = False  # it was filled with random numbers, and not by a prompt
    precision: Real | None = None  # the half-width asked of its intervals, as a share; None with fixed rounds
    peak: Peak | None = None

    def with_role(self, *roles: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.role in roles]

    def far_from_ggml(self) -> list[Entry]:
        return [entry for entry in self.entries if any(a.is_far(self.section) for a in entry.agreement)]


@dataclass(frozen=True)
class GpuStream:
    """One shader on every row of some matrices."""

    format: str
    rung: str
    matmuls: Positive
    nbytes: Positive
    together_ns: Samples  # in one launch
    apart_ns: Samples  # with a launch and both transfers for each matrix


@dataclass(frozen=True)
class Gpu:
    """The device that a run's GPU kernels used. All its samples are from the same rounds."""

    name: str
    driver: str
    kind: str
    software: bool
    fused_fma: bool
    shader_sha256: str
    read_bytes: Positive
    read_ns: Annotated[dict[str, Samples], Field(min_length=1)]  # for each pattern
    streams: tuple[GpuStream, ...]


@dataclass(frozen=True)
class Skipped:
    subject: str
    reason: str


@dataclass(frozen=True)
class RunRecord:
    version: int
    created: str
    quick: bool
    seconds: Real
    invalid_reasons: tuple[str, ...]
    model: Model
    machine: Machine
    software: Software
    checks: tuple[KernelCheck, ...]
    races: Annotated[tuple[Race, ...], Field(min_length=1)]
    skipped: tuple[Skipped, ...] = ()
    plans: dict[str, Plan] = field(default_factory=dict)  # of each contender that ran the whole model
    gpu: Gpu | None = None
    builds: dict[str, Facts] = field(default_factory=dict)  # the user's own of ggml, by their labels

    @cached_property
    def rated_races(self) -> tuple[Race, ...]:
        """`races` without the contenders that are wrong in any of them. Every speed comes from these."""
        wrong = {entry.label for race in self.races for entry in race.far_from_ggml()}
        wrong |= {label for check in self.checks if not check.passed for label in check.contenders}
        return tuple(
            replace(race, entries=tuple(e for e in race.entries if e.role == FLOOR or e.label not in wrong))
            for race in self.races
        )

    def section(self, *names: str) -> list[Race]:
        """From `rated_races`. A race of the whole model is left out if none of ours remains in it."""
        return [
            race
            for race in self.rated_races
            if race.section in names
            and (race.with_role(OURS) if race.section in WHOLE_MODEL else race.entries)
        ]


def to_json(record: object) -> bytes:
    """For run.json and ab.json alike."""
    return dump_json(record, exclude_defaults=True)


def read_record(path: Path) -> RunRecord:
    return parse_record(read_text(path, MAX_RUN_BYTES), str(path))


def parse_record(text: str, origin: str) -> RunRecord:
    record = parse_versioned(RunRecord, text, origin, "run", RUN_VERSION)
    with errors_as(f"{origin} is damaged or is not a bankml run", ValueError):
        _check_consistent(record)
    return record


def _check_consistent(record: RunRecord) -> None:
    if gpu := record.gpu:
        samples = *gpu.read_ns.values(), *(ns for s in gpu.streams for ns in (s.together_ns, s.apart_ns))
        if len(set(map(len, samples))) > 1:
            raise ValueError("the GPU's samples have different lengths")
    for number, race in enumerate(record.races):
        if max(race.matmuls) >= len(record.model.matmuls):
            raise ValueError(f"race {number} names a matmul that the model lacks")
        if race.section in _WITH_A_FLOOR and not race.with_role(FLOOR):
            raise ValueError(f"race {number} has no floor")
        formats = {record.model.matmuls[index].format for index in race.matmuls}
        for entry in race.entries:
            if not _names_its_kernels(entry, race, formats):
                raise ValueError(f"{entry.label!r} in race {number} does not name a kernel for each format")
            if entry.gpu_shares and not record.gpu:
                raise ValueError(f"{entry.label!r} in race {number} ran on a GPU that is not described")
            if not _samples_fit(entry, race):
                raise ValueError(f"the samples of {entry.label!r} in race {number} have the wrong lengths")
            if (line := entry.timeline) and any(s.step >= len(line.steps) for t in line.tracks for s in t):
                raise ValueError(
                    f"the timeline of {entry.label!r} in race {number} names a step that it lacks"
                )


def _names_its_kernels(entry: Entry, race: Race, formats: set[str]) -> bool:
    if race.section in WHOLE_MODEL:
        return entry.role != OURS or set(entry.kernels) >= formats
    return entry.role == FLOOR or set(entry.kernels) == formats


def _samples_fit(entry: Entry, race: Race) -> bool:
    rounds, width = len(race.entries[0].pass_ns), len(race.matmuls)
    needs_steps = bool(entry.timed_rows) or (race.section == DECODE and entry.role not in (FLOOR, PEER))
    steps = (*entry.matmul_ns, *entry.preparation_ns)
    return (
        (len(entry.pass_ns) <= rounds if entry.role == PEER else len(entry.pass_ns) == rounds)
        and bool(entry.parts) == (race.section == TOKEN and entry.role == OURS)
        and all(len(part.ns) == rounds for part in entry.parts)
        and len(entry.matmul_ns) == (rounds if needs_steps else 0)
        and len(entry.preparation_ns) in (0, len(entry.matmul_ns))
        and all(len(row) == width for row in steps)
        and {len(entry.timed_rows), len(entry.gpu_shares)} <= {0, width}
        and len(entry.agreement) in (0, width if race.section in (DECODE, PREFILL) else 1)
    )

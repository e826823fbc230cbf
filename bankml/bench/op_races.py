"""Times kernels of one op against each other and ggml, for a lone token and for a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bankml.bench import baselines, machine
from bankml.bench.contenders import wake_our_threads
from bankml.bench.options import Options
from bankml.bench.progress import Progress, on_threads
from bankml.bench.races import entry_of, in_cache
from bankml.bench.records import DECODE, FLOOR, GGML, PREFILL, Entry, Machine, Section, Software
from bankml.bench.refereeing import Between, run_refereed
from bankml.bench.validity import Timed
from bankml.conformance.ops import SPECS
from bankml.conformance.ops.calls import OpCall
from bankml.conformance.ops.rope import Rotation
from bankml.conformance.result import Shape
from bankml.matmul.linear import compile_steps
from bankml.reference import library
from bankml.reference.ggml_ops import OpPass
from bankml.timing import Contender
from bankml_kernels import ops
from bankml_kernels.ops import OpKernel
from bankml_kernels.runtime.memory import huge_empty

PREFILL_TOKENS = 64  # from here, ggml's attention takes its form for prompts
_TOKENS: dict[Section, int] = {DECODE: 1, PREFILL: PREFILL_TOKENS}
_MOST_CACHES = 256
# A pass of a small op repeats it on the same buffers, as a model does, until its launch is nothing beside it.
_PASS_BYTES, _MOST_REPEATS = 1 << 24, 1024
# A token's rotations share one table of angles, and ggml makes one in each. LFM2.5 has as few as these.
_CALLS_A_TABLE = 16


@dataclass(frozen=True)
class OpCase:
    """What a pass does: `call` on each of so many copies of its arrays, so many times over."""

    section: Section
    tokens: int
    call: OpCall
    copies: int
    repeats: int
    streamed: bool  # the copies are too many for the last-level cache

    @property
    def calls(self) -> int:
        return self.copies * self.repeats


@dataclass(frozen=True)
class OpRace(Timed):
    section: Section
    tokens: int
    calls: int  # in a pass
    nbytes: int  # that one call must read
    precision: float | None = None  # as in a Race


@dataclass(frozen=True)
class OpRecord:
    """Raw samples and provenance."""

    op: str
    model: str
    shape: Shape
    depth: int | None  # for attention
    threads: int
    created: str
    invalid_reasons: tuple[str, ...]
    machine: Machine
    software: Software
    races: tuple[OpRace, ...]


def planned_cases(op: str, shape: Shape, depth: int, host: Machine) -> list[OpCase]:
    """A lone token walks one KV cache or state after another, as it does a model's layers."""
    cases, stream_bytes = [], machine.streamed_bytes(host)
    for section, tokens in _TOKENS.items():
        call, copies, repeats = SPECS[op].call(shape, tokens, depth), 1, 1
        if not SPECS[op].streams:
            repeats = min(_MOST_REPEATS, -(-_PASS_BYTES // call.nbytes))
        elif tokens == 1:
            copies = min(_MOST_CACHES, -(-stream_bytes // call.nbytes))
        streamed = bool(SPECS[op].streams) and tokens == 1 and copies * call.nbytes >= stream_bytes
        cases.append(OpCase(section, tokens, call, copies, repeats, streamed))
    return cases


def run_op_race(
    case: OpCase,
    kernels: Mapping[str, OpKernel],
    threads: int,
    host: Machine,
    options: Options,
    told: Progress,
) -> OpRace:
    op = next(iter(kernels.values())).op
    told.stage(f"Preparing {op} for {case.section}")
    contenders = [_ours(label, kernel, case, threads) for label, kernel in kernels.items()]
    contenders += _ggml(op, case, threads)
    contenders += baselines.floor_contenders(baselines.floor_bytes(host)) if case.streamed else []
    if case.repeats > 1 and not case.streamed:
        contenders = [in_cache(each) for each in contenders]
    advance = told.race(f"Timing {op} for {case.section} {on_threads(threads)}", case.section)
    pace = options.pace(case.section)
    samples, conditions = run_refereed(contenders, threads, pace, Between(advance))
    entries = tuple(map(entry_of, contenders, samples))
    return OpRace(
        case.section, threads, entries, conditions, case.tokens, case.calls, case.call.nbytes, pace.precision
    )


def call_seconds(race: OpRace, entry: Entry) -> np.ndarray:
    """For each round, the time of one call. For the floor, the time to read a call's bytes."""
    return (
        np.array(entry.pass_ns)
        * 1e-9
        * (race.nbytes / entry.bytes_read if entry.role == FLOOR else 1 / race.calls)
    )


def _ours(label: str, kernel: OpKernel, case: OpCase, threads: int) -> Contender:
    call = case.call
    arrays: list[np.ndarray] = []

    def placed(array: np.ndarray) -> np.ndarray:
        """On huge pages, as a session's caches are, and ggml's buffers here."""
        arrays.append(huge_empty(array.shape, array.dtype))
        arrays[-1][...] = array
        return arrays[-1]

    steps = [step for _ in range(case.copies) for step in call.bind(kernel, placed, threads).steps]
    steps *= case.repeats
    if isinstance(call, Rotation):
        table = ops.rope_table_step(
            call.rope, np.array([call.position]), ops.rope_table(call.rope, case.tokens)
        )
        steps += [table] * -(-case.calls // _CALLS_A_TABLE)
    run, nbytes = compile_steps(steps).run, case.calls * call.nbytes
    kernels = {kernel.op: kernel.name}
    return Contender(label, run, wake_our_threads, streamed=arrays, kernels=kernels, bytes_read=nbytes)


def _ggml(op: str, case: OpCase, threads: int) -> Sequence[Contender]:
    graphs = [case.call.ggml_graph() for _ in range(case.copies)] if library.available() else []
    if not (made := [graph for graph in graphs if graph]):
        return []
    run, nbytes = OpPass(made, case.repeats, threads).run, case.calls * case.call.nbytes
    wake, turn = baselines.ggml_waker(), baselines.ggml_turn
    return [Contender(GGML, lambda _: run(), wake, turn, role=GGML, kernels={op: GGML}, bytes_read=nbytes)]

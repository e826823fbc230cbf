"""A race of one op's kernels: on which shape, against whom, and what each must pass first."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

from bankml import reference
from bankml.bench import baselines, machine, op_races, validity
from bankml.bench.checking import model_shapes
from bankml.bench.op_races import PREFILL_TOKENS, OpRecord
from bankml.bench.options import Options
from bankml.bench.progress import Progress
from bankml.bench.records import DECODE
from bankml.conformance.op_check import SHARING
from bankml.conformance.ops import SPECS
from bankml.conformance.ops.attention import MAX_CELLS
from bankml.conformance.result import Shape
from bankml.conformance.trials import check_shapes
from bankml.errors import BankmlError
from bankml.gguf import ModelFile
from bankml.lab.candidates import Candidate, require_memory
from bankml.lab.op_standings import OpStandings
from bankml.matmul.catalogue import ladder as runnable_rungs
from bankml.text.checks import checked_count

DEFAULT_DEPTH, MAX_DEPTH = 1024, MAX_CELLS - PREFILL_TOKENS


def raced_shapes(op: str, file: ModelFile | None = None, depth: int | None = None) -> list[Shape]:
    """That the kernels are checked on. The first is timed, and is the one that the model has most often."""
    if op == SHARING:
        raise BankmlError(
            f"a {op} kernel computes nothing of its own; race it inside a model, as in "
            "bankml.benchmark(engine, kernels=[engine.with_kernels(mine)])"
        )
    depth = DEFAULT_DEPTH if depth is None else checked_count("depth", depth, 0, MAX_DEPTH)
    shapes = Counter(model_shapes(file, op) if file else [SPECS[op].raced[1]])
    return [SPECS[op].at_depth(shape, depth + PREFILL_TOKENS) for shape, _ in shapes.most_common()]


def op_standings(
    candidates: Sequence[Candidate],
    file: ModelFile | None,
    shape: Shape,
    depth: int | None,
    threads: int,
    ladder: bool,
    options: Options,
    told: Progress,
) -> OpStandings:
    op = candidates[0].kernel.op
    host = machine.describe_machine()
    depth = DEFAULT_DEPTH if depth is None else depth
    cases = op_races.planned_cases(op, shape, depth, host)
    raced = [(f"the race's {case.section} input", case.call) for case in cases]
    candidates = tuple(e.after(raced) if e.check.passed else e for e in candidates)
    if not (
        ours := {candidate.label: candidate.kernel for candidate in candidates if candidate.check.passed}
    ):
        return OpStandings(candidates, None)

    told.stage("Checking the ladder")
    rungs = [rung for rung in runnable_rungs(op)[0 if ladder else -1 :] if rung.name not in ours]
    for rung in rungs:
        if not (result := check_shapes(rung, [shape], usual=False)).passed:
            raise BankmlError(f"one of bankml's own kernels is wrong here, so it is no baseline: {result!r}")
    copies = (len(ours) + len(rungs) + 2) * max(case.copies * case.call.nbytes for case in cases)
    require_memory(baselines.floor_bytes(host) + copies)
    told.expect(case.section for case in cases)
    races = [
        op_races.run_op_race(
            case,
            ours | {rung.name: rung for rung in (rungs if case.section == DECODE else rungs[-1:])},
            threads,
            host,
            options,
            told,
        )
        for case in cases
    ]
    build = reference.build_info() if reference.available() else None
    software = machine.describe_software(build)
    reasons = validity.invalid_reasons(host, software, races)
    record = OpRecord(
        op=op,
        model=file.name if file else SPECS[op].raced[0],
        shape=shape,
        depth=depth if SPECS[op].has_depth else None,
        threads=threads,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        invalid_reasons=(*(build.invalid_reasons if build else ()), *reasons),
        machine=host,
        software=software,
        races=tuple(races),
    )
    return OpStandings(candidates, record)

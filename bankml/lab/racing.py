"""`bankml.race`: checks kernels, and times them against the ladder, ggml and the floor."""

from collections.abc import Sequence
from typing import Any

from bankml.bench.checking import model_shapes
from bankml.bench.guests import BuildChoice, Guests, named_folders
from bankml.bench.measure import Source, file_of
from bankml.bench.options import RACE_SECONDS, Options, options_of
from bankml.bench.progress import Listener, following
from bankml.conformance.draft import AnyKernel
from bankml.conformance.ops import SPECS
from bankml.errors import BankmlError
from bankml.lab.candidates import checked_candidates, raced_kind
from bankml.lab.matmul_racing import matmul_standings, synthetic_shapes
from bankml.lab.op_racing import op_standings, raced_shapes
from bankml.lab.standings import Standings
from bankml.matmul.threads import resolve_threads
from bankml_kernels.ops import LADDERS


def race(
    *kernels: AnyKernel,
    model: Source | None = None,
    threads: int = 1,
    ladder: bool = True,
    depth: int | None = None,
    ggml: BuildChoice = None,
    quick: bool = False,
    rounds: int | None = None,
    precision: float | str | None = None,
    seconds: float | None = None,
    progress: bool | Listener = True,
) -> Standings:
    """Checks each kernel, and races those that pass: matmuls on weights that stream from memory, or ops.

    The weights and shapes are synthetic, or those of `model`. Without `ladder`, the only shipped rival is
    the one that bankml would choose. A matmul's prompts are timed if it has a `matmul`. Attention is timed
    with `depth` tokens in the cache, by default 1,024. `ggml` adds builds to a race of matmuls, each as
    "NAME=FOLDER", or as a dict from names to folders.

    A race stops once every ratio is known to within `precision`, by default 1%, or after `seconds`.
    """
    options = race_options(quick, rounds, precision, seconds)
    return run_race(kernels, model, threads, ladder, depth, options, progress, ggml=ggml)


def race_options(quick: bool, rounds: int | None, precision: Any, seconds: Any) -> Options:
    if not quick and (rounds, precision, seconds) == (None, None, None):
        seconds = RACE_SECONDS
    return options_of(quick=quick, rounds=rounds, precision=precision, seconds=seconds)


def run_race(
    kernels: Sequence[AnyKernel],
    model: Source | None,
    threads: int,
    ladder: bool,
    depth: int | None,
    options: Options,
    progress: bool | Listener,
    swept: Sequence[dict[str, Any]] = (),
    ggml: BuildChoice = None,
) -> Standings:
    """`swept` has each kernel's parameters, if they come from a sweep."""
    kind, threads = raced_kind(kernels), resolve_threads(threads)
    if depth is not None and not (kind in SPECS and SPECS[kind].has_depth):
        raise BankmlError(f"depth is for attention, and these kernels are for {kind}")
    if (guests := Guests(named_folders(ggml))) and kind in LADDERS:
        raise BankmlError(f"builds of ggml race in matmuls only, and these kernels are for {kind}")
    file = None if model is None else file_of(model, progress is True)
    with following(progress) as told:
        if kind in LADDERS:
            shapes = raced_shapes(kind, file, depth)
            candidates = checked_candidates(kernels, shapes, told, swept)
            return op_standings(candidates, file, shapes[0], depth, threads, ladder, options, told)
        candidates = checked_candidates(
            kernels, model_shapes(file, kind) if file else synthetic_shapes(kind), told, swept
        )
        return matmul_standings(candidates, file, threads, ladder, options, guests, told)

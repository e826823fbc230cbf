"""The gate's rows, and the loop that runs them."""

import os
import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime

from bankml import reference
from bankml.bench.machine import describe_machine, describe_software
from bankml.conformance.result import named_with_code
from bankml.errors import BankmlError
from bankml.gate import (
    family_rows,
    generation_rows,
    gpu_rows,
    guard_row,
    hybrid_rows,
    inexact_op_rows,
    model_rows,
    op_rows,
    persona_rows,
    server_rows,
    tensor_rows,
    text_rows,
    type_rows,
)
from bankml.gate.checks import BUILT_IN_SOURCES, Check, NotRunError, Setup, formats_of
from bankml.gate.records import GatedModel, GateRecord, Row, Tally
from bankml.gate.result import GateResult
from bankml.gguf import ModelFile, format_named, open_model
from bankml.hub.sources import resolve_source
from bankml.matmul.threads import resolve_threads
from bankml.model.choice import AnyKernel, Choice, Request, overrides_of, requested
from bankml.progress import Bar
from bankml.reference.loading import INSTALL_COMMAND
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import LADDERS

# To add rows, write a module with CHECKS and list it here.
_MODULES = (
    guard_row,
    text_rows,
    tensor_rows,
    type_rows,
    op_rows,
    model_rows,
    generation_rows,
    hybrid_rows,
    inexact_op_rows,
    family_rows,
    server_rows,
    gpu_rows,
    persona_rows,
)
CHECKS: dict[str, Check] = {check.name: check for module in _MODULES for check in module.CHECKS}


def run_gate(
    source: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    only: str | Iterable[str] | None = None,
    kernels: Request | None = None,
    progress: bool = True,
) -> GateResult:
    """Runs every oracle live, on `source` (by default SmolLM2) and on small synthetic models.

    `only` names rows. `kernels` puts other kernels in the place of the exact ones: a kernel, a set, or a
    dict from formats and ops to what `Engine.with_kernels` takes.
    """
    chosen, threads = _chosen(only), resolve_threads(threads)
    requested(kernels)  # a slip should not wait for a download
    given = None if source is None else open_model(resolve_source(source, progress))
    stand_ins = _stand_ins(kernels, given)  # only now, as the model may declare a kernel's format
    setup, rows = Setup(given, threads, stand_ins, progress), []
    build = reference.build_info() if reference.available() else None
    with Bar(chosen, "gate", unit="row", disable=None if progress else True) as bar:
        for check in bar:
            bar.set_postfix_str(check.name)
            rows.append(run_check(check, setup))
    used = given, *map(setup.opened.get, BUILT_IN_SOURCES)
    files = {file.path: file for file in used if file}.values()
    record = GateRecord(
        version=1,
        rows=tuple(rows),
        left_out=tuple(name for name, check in CHECKS.items() if check not in chosen),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        threads=threads,
        kernels={target: _name(choice) for target, choice in stand_ins.items()},
        models=tuple(
            GatedModel(f.name, f.architecture, formats_of(f), f.synthetic, f.sha256()) for f in files
        ),
        machine=describe_machine(),
        software=describe_software(build),
    )
    return GateResult(record)


def run_check(check: Check, setup: Setup) -> Row:
    started, tallies, not_run = time.perf_counter(), list[Tally](), None
    try:
        if check.needs_llama_cpp and not reference.available():
            raise NotRunError(f"llama.cpp is not installed; add it with: {INSTALL_COMMAND}")
        for tally in check.run(setup):
            tallies.append(tally)  # one at a time, to keep those before an error
    except NotRunError as error:
        not_run = str(error)
    except BankmlError as error:
        tallies.append(Tally("stopped by an error", 0, 1, str(error)))
    if not_run and any(tally.passed < tally.total for tally in tallies):
        tallies.append(Tally("the rest did not run", 0, 0, not_run))
        not_run = None  # a miss is a miss, whatever was lacking afterwards
    passed, total = sum(tally.passed for tally in tallies), sum(tally.total for tally in tallies)
    if not_run:
        passed, total, tallies = 0, check.least, []
    elif passed == total < check.least:
        tallies.append(Tally("too few cases", 0, check.least - total, f"it needs {check.least:,}"))
    seconds = round(time.perf_counter() - started, 2)
    return Row(check.name, passed, max(total, check.least), not_run, check.claim, tuple(tallies), seconds)


def _chosen(only: str | Iterable[str] | None) -> list[Check]:
    def plain(name: str) -> str:
        return re.sub(r"[\s_-]+", " ", name).strip().lower()

    if only is None:
        return list(CHECKS.values())
    wanted = {plain(str(name)) for name in ([only] if isinstance(only, str) else only)}
    if (unknown := wanted - set(map(plain, CHECKS))) or not wanted:
        raise BankmlError(
            f"the gate has no row {min(unknown, default='')!r}; its rows are {', '.join(CHECKS)}"
        )
    return [check for name, check in CHECKS.items() if plain(name) in wanted]


def _stand_ins(kernels: Request | None, given: ModelFile | None) -> dict[str, Choice]:
    stand_ins = {override.target.lower(): override.choice for override in overrides_of(kernels, {})}
    for target in stand_ins.keys() - {"*", *LADDERS}:
        try:
            format_named(target)
        except BankmlError:
            raise BankmlError(
                f"the gate takes kernels by format or by op ({', '.join(LADDERS)}), not for {target!r}"
            ) from None
    built_in = (source.rpartition(":")[2] for source in BUILT_IN_SOURCES)
    formats = dict.fromkeys([*(formats_of(given) if given else ()), *built_in])
    for kernel in stand_ins.values():
        if isinstance(kernel, Kernel) and kernel.format.upper() not in formats:  # or it would pass untried
            raise BankmlError(
                f"kernel {kernel.name!r} is for {kernel.format}, and the gate's models have only "
                f"{', '.join(formats)}; give a model in that format"
            )
    return stand_ins


def _name(choice: Choice) -> str:
    return (
        named_with_code(choice) if isinstance(choice, AnyKernel) else str(getattr(choice, "__name__", choice))
    )

"""Counts how often each of a kernel's instructions runs, so that its hot loop is found and not guessed.

The kernel's assembly is assembled again with a counter at the head of each straight run, and that copy is
called once. It is for a child process: a symbol that the copy cannot find would abort.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numba.core.registry import cpu_target

from bankml_kernels.runtime import program
from bankml_kernels.runtime.pool import pool
from bankml_kernels.runtime.program import Program, Step, native_call, step_table

_BLOCK = re.compile(r"\.LBB(\d+_\d+):|# %bb\.\d+:|[^\s#.]\S*:")
_STRING = re.compile(r"\t\.asci[iz]\b")  # in which a # starts no comment
_INSTRUCTION = re.compile(r"\t[a-z{]")
# These touch neither the flags nor the stack.
_COUNT = "movabsq %rax, {0}; movabsq {1}, %rax; leaq 1(%rax), %rax; movabsq %rax, {1}; movabsq {0}, %rax"


@dataclass(frozen=True)
class Line:
    text: str
    runs: int  # 0 for a label
    loop: str | None  # the label of the innermost loop that holds it
    is_spill: bool = False  # moves a register to or from the stack, for want of registers


def counted_lines(step: Step) -> list[Line]:
    """The labels and instructions of the step's function and of those that it calls."""
    Program([step])
    llvm.initialize_native_asmparser()  # for the copy, and for any inline assembly in the kernel
    function: Any = step.function
    compiled = function.overloads[tuple(program._parameter(arg).kind for arg in step.args)]
    source = _commented_assembly(compiled.library).splitlines()
    counters = np.zeros(len(source) + 1, np.int64)  # the last holds a register meanwhile
    spare, instrumented = counters[-1:].ctypes.data, []
    found: list[tuple[str, int | None, str | None]] = []
    counter = loop = label = None
    for number, line in enumerate(source):
        code, _, comment = (line, "", "") if _STRING.match(line) else line.partition("#")
        if block := _BLOCK.match(line):
            counter, loop, label = None, None, block[1]
            if label:
                found.append((code.strip(), None, None))
        if "Loop Header" in comment:
            loop = label
        elif header := re.search(r"in Loop: Header=BB(\S+)", comment):
            loop = header[1]
        if _INSTRUCTION.match(line):
            if counter is None:
                counter = number
                instrumented.append(_COUNT.format(spare, counters[number:].ctypes.data))
            found.append((line, counter, loop))
            counter = None if code.strip().startswith("j") else counter
        instrumented.append(code)
    _run_instead(step, compiled, instrumented)
    return _lines(found, counters)


def hot_lines(lines: Sequence[Line]) -> list[Line]:
    """Of the loop whose own instructions ran most."""
    runs = Counter[str | None]()
    for line in lines:
        runs[line.loop] += line.runs
    hottest = max(runs, key=lambda loop: (loop is not None and runs[loop] > 0, runs[loop]))
    return [line for line in lines if line.loop == hottest]


def _lines(found: list[tuple[str, int | None, str | None]], counters: np.ndarray) -> list[Line]:
    lines: list[Line] = []
    for text, counter, loop in reversed(found):
        if counter is None:  # a label is in the loop of the instruction after it
            lines.append(Line(text, 0, lines[-1].loop if lines else None))
        else:
            code, _, comment = text.partition("#")
            name, _, operands = code.strip().partition("\t")
            spill = "Spill" in comment or "Reload" in comment
            lines.append(Line(f"{name:<15} {operands}".strip(), int(counters[counter]), loop, spill))
    return lines[::-1]


def _commented_assembly(library: Any) -> str:
    """From the optimised module, which unlike `inspect_asm` survives Numba's cache."""
    machine = cpu_target.target_context.codegen()._tm
    machine.set_asm_verbosity(True)
    return str(machine.emit_assembly(library._get_module_for_linking().clone()))


def _run_instead(step: Step, compiled: Any, assembly: list[str]) -> None:
    machine = cpu_target.target_context.codegen()._tm
    escaped = (line.replace("\\", "\\5C").replace('"', "\\22") for line in assembly)
    module = llvm.parse_assembly("\n".join(f'module asm "{line}"' for line in escaped))
    module.triple = machine.triple
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine.emit_object(module)))
    engine.finalize_object()
    entry, frame = native_call(step)
    frame[0] = engine.get_function_address(compiled.fndesc.llvm_func_name)
    table, _frames = step_table([step], [(entry, frame)])
    pool.run(table, 1)
    engine.detach()  # it must not free the target machine, which is Numba's

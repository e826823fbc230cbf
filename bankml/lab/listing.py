"""`bankml.lab.assembly`: a kernel's hot loop, and the mix of instructions that it really runs."""

import html
import platform
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from numba.extending import is_jitted

from bankml.conformance.check import shaped_case
from bankml.conformance.child import Child, in_child
from bankml.conformance.draft import Version, as_draft
from bankml.conformance.op_calls import Attention, OpCall
from bankml.conformance.op_cases import ordinary_call
from bankml.conformance.op_check import SHARING, aligned, divided
from bankml.conformance.result import kind_of
from bankml.errors import BankmlError
from bankml.gguf import format_named
from bankml.lab.counting import Line, counted_lines
from bankml.lab.op_racing import DEFAULT_DEPTH, raced_shapes
from bankml.matmul.linear import Linear, compile_steps, multiply_step
from bankml.matmul.offload import SharedKernel
from bankml.matmul.rungs import pick_rung
from bankml.report.document import Block, Document, Paragraph, printable, to_html_fragment
from bankml.report.frames import figures, table_of
from bankml.report.wording import counted
from bankml.text.checks import checked_count
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import OpKernel
from bankml_kernels.ops.cache import append
from bankml_kernels.runtime.program import Step

MAX_TOKENS = 256
_TILES, _COLS, _SHOWN_INSTRUCTIONS = 16, 4096, 12
_WIDTHS = {"%zmm": "512-bit", "%ymm": "256-bit", "%xmm": "128-bit"}
_SCALAR = "scalar"
_ONE_LANE = re.compile(r"(?!v?p|vbroadcast)\w*(ss|sd)(2\w+|[lq])?")
_LISTING_STYLE = "max-height:26em;overflow:auto;padding:.6em;background:#f3f6fa;color:#1c2430;font-size:12px"


@dataclass(frozen=True, repr=False)
class Assembly:
    """Counts are exact, for one call on small inputs.

    They leave out preparing a matmul's activations, and writing attention's new keys and values.
    """

    kernel: Kernel | OpKernel
    tokens: int
    blocks: int  # each counted once for each token. An op's are values, and attention's are a head's cells.
    lines: tuple[Line, ...]

    @property
    def text(self) -> str:
        """The whole kernel, in AT&T syntax, with how often each instruction ran."""
        return _listed(self.lines)

    @property
    def hot_loop(self) -> str:
        """The loop whose own instructions ran most, without any loops inside it."""
        return _listed(self._hot_lines)

    @property
    def mix(self) -> pd.DataFrame:
        """A row for each instruction and register width, the commonest first."""
        runs = Counter[tuple[str, str]]()
        for line in self.lines:
            runs[line.text.split()[0], _width(line.text)] += line.runs
        rows = [(*key, count / self.blocks, count / runs.total()) for key, count in (+runs).most_common()]
        return pd.DataFrame(rows, columns=["instruction", "width", "per_block", "share"])

    @property
    def instructions_per_block(self) -> float:
        return sum(line.runs for line in self.lines) / self.blocks

    @property
    def spills_per_block(self) -> float:
        return sum(line.runs for line in self.lines if line.is_spill) / self.blocks

    @property
    def summary(self) -> str:
        mix, hot, total = self.mix, self._hot_lines, sum(line.runs for line in self.lines)
        return (
            f"{printable(self.kernel.name)} runs {figures(self.instructions_per_block)} instructions for "
            f"each {self._block}{' and each token' * (self.tokens > 1)}: "
            f"{mix.loc[mix['width'] != _SCALAR, 'share'].sum():.0%} work on vectors, and "
            f"{self.spills_per_block / self.instructions_per_block:.0%} spill or reload a register. "
            f"Its hot loop of {counted(sum(line.runs > 0 for line in hot), 'instruction')} accounts for "
            f"{sum(line.runs for line in hot) / total:.0%} of them."
        )

    @property
    def _block(self) -> str:
        if isinstance(self.kernel, OpKernel):
            return "cell of a head" if self.kernel.op == "attention" else "value"
        return f"block of {counted(format_named(self.kernel.format).block_weights, 'weight')}"

    @property
    def _hot_lines(self) -> list[Line]:
        runs = Counter[str | None]()
        for line in self.lines:
            runs[line.loop] += line.runs
        hottest = max(runs, key=lambda loop: (loop is not None and runs[loop] > 0, runs[loop]))
        return [line for line in self.lines if line.loop == hottest]

    def __repr__(self) -> str:
        return f"{self.summary}\n\n{self.hot_loop}"

    def _repr_html_(self) -> str:
        columns = {
            "instruction": ("Instruction", "text"),
            "width": ("Width", "text"),
            "per_block": (f"For each {self._block.split()[0]}", "figures"),
            "share": ("Share", "{:.0%}"),
        }
        blocks: list[Block] = [Paragraph(self.summary), table_of(self.mix.head(_SHOWN_INSTRUCTIONS), columns)]
        page = to_html_fragment(Document(f"{kind_of(self.kernel)} {self.kernel.name}: the hot loop", blocks))
        listing = f'<pre style="{_LISTING_STYLE}">{html.escape(self.hot_loop)}</pre>'
        return f'{page}<div class="bankml tex2jax_ignore mathjax_ignore">{listing}</div>'


def assembly(kernel: Kernel | OpKernel, tokens: int = 1) -> Assembly:
    """Of a shipped kernel or your own. More than one token shows its code for prompts."""
    checked_count("tokens", tokens, 1, MAX_TOKENS)
    if not can_count():
        raise BankmlError("instructions can be counted on x86-64 only")
    if isinstance(kernel := as_draft(kernel), SharedKernel):
        raise BankmlError(f"kernel {kernel.name!r} runs on a GPU, whose driver keeps its assembly")
    return _of_op(kernel, tokens) if isinstance(kernel, OpKernel) else _of_matmul(kernel, tokens)


def can_count() -> bool:
    return platform.machine() == "x86_64"


def _of_op(kernel: OpKernel, tokens: int) -> Assembly:
    if kernel.op == SHARING:
        raise BankmlError(f"a {SHARING} kernel computes nothing, so it has no assembly")
    kernel, (shape,) = pick_rung(kernel.op, (), kernel), raced_shapes(kernel.op)
    if isinstance(kernel, Version):
        kernel.trials.meet([shape])
    call = ordinary_call(kernel.op, shape, tokens, DEFAULT_DEPTH)
    if not all(is_jitted(step.function) for step in call.bind(kernel, aligned, 1).steps):
        raise BankmlError(f"kernel {kernel.name!r} runs in Python, so it has no assembly of its own")
    lines = in_child(f"the counting copy of {kernel.name!r}", partial(_count_op, kernel, call))
    if isinstance(call, Attention):
        blocks = call.q.shape[1] * sum(range(DEFAULT_DEPTH + 1, DEFAULT_DEPTH + 1 + tokens))
    else:
        blocks = call.expected()[0][0].size
    return Assembly(kernel, tokens, blocks, tuple(lines))


def _count_op(kernel: OpKernel, call: OpCall, child: Child) -> list[Line]:
    child.stage("counting")
    plain, bound = (divided(call, kernel, aligned, whole=True) for _ in range(2))
    compile_steps(plain.steps).run(1)
    lines: list[Line] = []
    for number, step in enumerate(bound.steps):
        if step.function is append:
            step.call()
        else:  # each function numbers its loops afresh
            lines += (
                replace(line, loop=line.loop and f"{number} {line.loop}") for line in counted_lines(step)
            )
    _require_same(plain.outputs[0].tobytes(), bound.outputs[0])
    return lines


def _of_matmul(kernel: Kernel, tokens: int) -> Assembly:
    case = shaped_case(kernel, _TILES * kernel.tile_rows, _COLS, tokens)
    layer = Linear(case.blocks, kernel.format, kernel, 1)
    if not is_jitted(layer.kernel.matvec):
        raise BankmlError(f"kernel {kernel.name!r} runs in NumPy, so it has no assembly of its own")
    prepared = layer.kernel.activations.allocate(tokens, _COLS)
    compile_steps([layer.kernel.activations.step(case.x, prepared)]).run(1)
    out = np.zeros((tokens, layer.padded_rows), np.float32)
    step = replace(multiply_step(layer, prepared, out), grain=_TILES)
    compile_steps([step]).run(1)
    lines = in_child(f"the counting copy of {kernel.name!r}", partial(_count, step, out))
    blocks = tokens * case.blocks.size // format_named(kernel.format).block_bytes
    return Assembly(layer.kernel, tokens, blocks, tuple(lines))


def _count(step: Step, out: np.ndarray, child: Child) -> list[Line]:
    child.stage("counting")
    expected, out[:] = out.tobytes(), 0
    lines = counted_lines(step)
    _require_same(expected, out)
    return lines


def _require_same(expected: bytes, out: np.ndarray) -> None:
    if out.tobytes() != expected:
        raise BankmlError("the kernel gave other numbers on a second call, so its counts would mean little")


def _width(text: str) -> str:
    if _ONE_LANE.fullmatch(text.split()[0]):
        return _SCALAR
    return next((width for register, width in _WIDTHS.items() if register in text), _SCALAR)


def _listed(lines: tuple[Line, ...] | list[Line]) -> str:
    return "\n".join(
        line.text
        if line.text.endswith(":")
        else f"{line.runs:>12,}  {line.text}{'  # spill or reload' * line.is_spill}"
        for line in lines
    )

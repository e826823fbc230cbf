"""`bankml.lab.assembly`: a kernel's hot loop, the instructions that it really runs, and their cycles."""

import html
import platform
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from bankml.conformance.draft import as_draft
from bankml.conformance.ops import SPECS
from bankml.conformance.result import kind_of
from bankml.errors import BankmlError
from bankml.gguf import format_named
from bankml.lab.counted_calls import counted_call
from bankml.lab.counting import Line, hot_lines
from bankml.lab.cycles import Cycles, cycles_of
from bankml.matmul.offload import SharedKernel
from bankml.report.document import Block, Document, Paragraph, printable, to_html_fragment
from bankml.report.frames import figures, table_of
from bankml.report.wording import counted
from bankml.text.checks import checked_count
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import OpKernel

MAX_TOKENS = 256
_SHOWN_INSTRUCTIONS, _SHOWN_PORTS = 12, 6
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
        return _listed(hot_lines(self.lines))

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

    @cached_property
    def cycles(self) -> Cycles:
        """Measured and predicted when they are first asked for, as a display does."""
        unit = self._block + " and each token" * (self.tokens > 1 and isinstance(self.kernel, Kernel))
        return cycles_of(self.kernel, self.tokens, unit, hot_lines(self.lines)[0].loop)

    @property
    def summary(self) -> str:
        mix, hot, total = self.mix, hot_lines(self.lines), sum(line.runs for line in self.lines)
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
            return SPECS[self.kernel.op].unit
        return f"block of {counted(format_named(self.kernel.format).block_weights, 'weight')}"

    def __repr__(self) -> str:
        return f"{self.summary}\n\n{self.cycles}\n\n{self.hot_loop}"

    def _repr_html_(self) -> str:
        cycles, each = self.cycles, f"For each {self._block}"
        times = {
            "cycles": ("Cycles", "text"),
            "per_block": (each, "figures"),
            "per_iteration": ("For each iteration of the hot loop", "figures"),
        }
        ports = {
            "port": ("Port, as predicted", "text"),
            "cycles": ("Cycles an iteration", "figures"),
            "busy": ("Busy", "{:.0%}"),
            "used_by": ("Most used by", "text"),
        }
        columns = {
            "instruction": ("Instruction", "text"),
            "width": ("Width", "text"),
            "per_block": (each, "figures"),
            "share": ("Share", "{:.0%}"),
        }
        blocks: list[Block] = [
            Paragraph(self.summary),
            Paragraph(cycles.summary),
            table_of(cycles.table, times),
            *([table_of(cycles.ports.head(_SHOWN_PORTS), ports)] if cycles.prediction else []),
            Paragraph(cycles.method),
            table_of(self.mix.head(_SHOWN_INSTRUCTIONS), columns),
        ]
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
    call = counted_call(kernel, tokens)
    return Assembly(call.kernel, tokens, call.blocks, call.lines)


def can_count() -> bool:
    return platform.machine() == "x86_64"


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

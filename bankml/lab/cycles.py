"""A kernel's cycles as measured and as llvm-mca predicts them, and what binds it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import llvmlite.binding as llvm
import pandas as pd

from bankml.bench import machine
from bankml.errors import BankmlError
from bankml.lab.clocking import Clocked, clocked
from bankml.lab.counted_calls import counted_call
from bankml.lab.counting import Line, hot_lines
from bankml.lab.mca import DEPENDENCIES, DISPATCH, Simulation, find_mca
from bankml.report.document import printable
from bankml.report.frames import figures
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import OpKernel
from bankml_kernels.runtime.peak import Product, runnable_products

_AGREEING = 0.9, 1.25  # measured over predicted
_AT_THE_PEAK = 0.8
_REGISTERS = {512: "%zmm", 256: "%ymm"}


@dataclass(frozen=True)
class Prediction:
    program: str  # with its version
    cpu: str
    loop: Simulation  # the hot loop's usual path
    cycles: float  # of the whole call
    leaves_out_calls: bool


@dataclass(frozen=True, repr=False)
class Cycles:
    """Of one call on one thread, with inputs that fit the level 2 cache where they can."""

    unit: str  # what `blocks` counts
    blocks: int
    iterations: int  # of the hot loop
    nbytes: int
    level_2_bytes: int | None
    clock: Clocked
    products: tuple[Product, int] | None  # its commonest int8 instruction, and how often that ran
    prediction: Prediction | None
    unpredicted: str | None  # why there is none

    @property
    def measured(self) -> float:
        """For each block, in the whole kernel."""
        return self.clock.cycles / self.blocks

    @property
    def predicted(self) -> float | None:
        """The same, by llvm-mca."""
        return self.prediction.cycles / self.blocks if self.prediction else None

    @property
    def bound(self) -> tuple[str, ...]:
        """What binds the hot loop in llvm-mca's model: ports, or "dispatch", or "dependencies"."""
        return self.prediction.loop.bound if self.prediction else ()

    @property
    def table(self) -> pd.DataFrame:
        """The call's cycles, divided by its blocks and by the hot loop's iterations."""
        rows = {"Measured, whole kernel": self.clock.cycles}
        if prediction := self.prediction:
            rows["Predicted, whole kernel"] = prediction.cycles
            rows["Predicted, hot loop"] = prediction.loop.cycles * self.iterations
        if self.products:
            rows[f"Its {self.products[0].instruction} alone, at the measured peak"] = self._peak_cycles
        return pd.DataFrame(
            [(name, cycles / self.blocks, cycles / self.iterations) for name, cycles in rows.items()],
            columns=["cycles", "per_block", "per_iteration"],
        )

    @property
    def ports(self) -> pd.DataFrame:
        """The predicted pressure in an iteration of the hot loop, the busiest first."""
        rows = []
        if self.prediction:
            loop = self.prediction.loop
            used = [(port.name, port.cycles, ", ".join(port.users[:3])) for port in loop.ports]
            used.append((DISPATCH, loop.dispatch_cycles, "every micro-op"))
            rows = [(name, cycles, cycles / loop.cycles, users) for name, cycles, users in used]
        frame = pd.DataFrame(rows, columns=["port", "cycles", "busy", "used_by"])
        return frame.sort_values("cycles", ascending=False, kind="stable", ignore_index=True)

    @property
    def summary(self) -> str:
        return " ".join(map(printable, self._sentences()))

    @property
    def method(self) -> str:
        if self.level_2_bytes is None:
            cache = "the level 2 cache's size is unknown"
        else:
            fits = "fits" if self.nbytes < self.level_2_bytes else "does not fit"
            cache = f"it {fits} the level 2 cache"
        slower = self.clock.median_cycles / self.clock.cycles - 1
        return (
            f"Measured on one thread, on {self.nbytes / 1024:,.0f} KiB of data; {cache}. The fastest "
            f"burst of calls counts, and the median was {slower:.0%} slower. A chain of dependent additions "
            f"between bursts put the clock at {self.clock.hertz / 1e9:.2f} GHz."
        )

    @property
    def _peak_cycles(self) -> float:
        return self.products[1] * (self.clock.product_cycles or 0) if self.products else 0

    def _sentences(self) -> Iterator[str]:
        yield f"It takes {figures(self.measured)} cycles for each {self.unit}."
        if self.products:
            share = self._peak_cycles / self.clock.cycles
            binds = ", so the multiplier binds it" * (share >= _AT_THE_PEAK)
            name = self.products[0].instruction
            yield f"It runs {name} at {share:.0%} of this core's measured peak{binds}."
        if not (prediction := self.prediction):
            yield f"Nothing is predicted: {self.unpredicted}."
            return
        predicted = figures(prediction.cycles / self.blocks)
        yield f"{prediction.program} predicts {predicted} on its model of {prediction.cpu}."
        ratio = self.clock.cycles / prediction.cycles
        if ratio < _AGREEING[0]:
            yield "The kernel is faster than that model allows, so do not rely on it here."
        elif ratio > _AGREEING[1]:
            yield (
                f"The kernel takes {ratio:.1f} times that, so something outside the model may bind it: "
                "loads that miss the level 1 cache, branches, or another thread on the core."
            )
        if self.products and (real := self.clock.product_cycles):
            name = self.products[0].instruction
            if real < _AT_THE_PEAK * (modelled := prediction.loop.throughputs.get(name, 0)):
                yield f"The model gives each {name} {modelled:.1f} cycles, and this core takes {real:.1f}."
        yield f"In the model, the hot loop is bound by {_in_words(prediction.loop)}."
        if prediction.leaves_out_calls:
            yield "The hot loop calls a function, which its prediction leaves out."

    def __repr__(self) -> str:
        return f"{self.summary}\n{self.method}"


def cycles_of(kernel: Kernel | OpKernel, tokens: int, unit: str, loop: str | None) -> Cycles:
    """`loop` is the hot one on the usual inputs, which are kept if smaller ones make another hot."""
    level_2 = machine.describe_machine().level_2_bytes
    call = counted_call(kernel, tokens, (level_2 or machine.ASSUMED_LEVEL_2_BYTES) // 2)
    if hot_lines(call.lines)[0].loop != loop:
        call = counted_call(kernel, tokens)
    iterations = max(line.runs for line in hot_lines(call.lines))
    products = _commonest_product(call.lines)
    clock = clocked(call, products[0] if products else None)
    prediction = unpredicted = None
    try:
        prediction = predict(call.lines, llvm.get_host_cpu_name())
    except BankmlError as error:
        unpredicted = str(error)
    return Cycles(
        unit, call.blocks, iterations, call.nbytes, level_2, clock, products, prediction, unpredicted
    )


def predict(lines: Sequence[Line], cpu: str) -> Prediction:
    """Outside the hot loop's usual path, instructions of one loop that ran equally often are one region."""
    mca, hot = find_mca(cpu), hot_lines(lines)
    iterations, usual, leaves_out_calls = max(line.runs for line in hot), list[str](), False
    rest = defaultdict[tuple[str | None, int], list[str]](list)
    for line in lines:
        is_usual = line.loop == hot[0].loop and 2 * line.runs > iterations
        if line.text.startswith("call") and line.runs:  # llvm-mca would guess 100 cycles
            leaves_out_calls |= is_usual
        elif line.runs:
            (usual if is_usual else rest[line.loop, line.runs]).append(line.text)
    (loop,), others = mca.simulate([usual]), mca.simulate(list(rest.values()))
    cycles = sum(runs * other.cycles for (_, runs), other in zip(rest, others, strict=True))
    return Prediction(mca.name, cpu, loop, cycles + iterations * loop.cycles, leaves_out_calls)


def _commonest_product(lines: Sequence[Line]) -> tuple[Product, int] | None:
    """If the hot loop has one."""
    runs, hot = Counter[Product](), hot_lines(lines)
    for product in runnable_products().values():
        own = [
            line
            for line in lines
            if product.instruction in line.text and _REGISTERS[product.bits] in line.text
        ]
        if any(line.runs and line.loop == hot[0].loop for line in own):
            runs[product] = sum(line.runs for line in own)
    return runs.most_common(1)[0] if runs else None


def _in_words(loop: Simulation) -> str:
    if loop.bound == (DEPENDENCIES,):
        return "instructions that wait for each other's results, with no port nearly full"
    if loop.bound == (DISPATCH,):
        return "the number of micro-ops that the core can dispatch in a cycle"
    busiest = loop.ports[0]
    return (
        f"port{'s' * (len(loop.bound) > 1)} {', '.join(loop.bound)} "
        f"({busiest.cycles / loop.cycles:.0%} busy, most of all with {busiest.users[0]})"
    )

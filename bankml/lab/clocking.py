"""Times a call in cycles, against a chain of additions that runs between its bursts."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from bankml.conformance.child import Child, in_child
from bankml.lab.counted_calls import CountedCall
from bankml_kernels.ops.cache import append
from bankml_kernels.runtime.clock import clock_step
from bankml_kernels.runtime.peak import PRODUCTS_PER_SUM, Product, peak_arrays, peak_step
from bankml_kernels.runtime.program import Program, Step

_CLOCK_CYCLES, _PEAK_TURNS = 200_000, 3000
_BURST_SECONDS, _MOST_CALLS = 2e-4, 500
_SECONDS, _FEWEST_BURSTS = 0.3, 5


@dataclass(frozen=True)
class Clocked:
    """The fastest of many bursts: a model of a core knows nothing of interruptions or neighbours."""

    cycles: float  # of a call
    median_cycles: float
    hertz: float
    product_cycles: float | None  # of one int8 instruction, when the core does nothing else


def clocked(call: CountedCall, product: Product | None) -> Clocked:
    """An empty step's time is taken off each step's, as a small op takes little longer than one."""
    others = [clock_step(_CLOCK_CYCLES), *[clock_step(0)] * 20]
    others += [peak_step(product, *peak_arrays(product, 1), _PEAK_TURNS)] if product else []
    Program([*call.steps, *others])  # compiles here, where it lasts
    calls, after = in_child(f"the timed copy of {call.kernel.name!r}", partial(_bursts, call.steps, others))
    counted = [step.function is not append for step in call.steps]
    empty = after[:, 1:21].mean(axis=1).min()
    hertz = _CLOCK_CYCLES / (after[:, 0].min() - empty)
    cycles = np.maximum(1, (calls[:, counted] - empty).sum(axis=1) * hertz)
    each = None
    if product:
        each = float((after[:, -1].min() - empty) * hertz / (_PEAK_TURNS * PRODUCTS_PER_SUM * product.sums))
    return Clocked(float(cycles.min()), float(np.median(cycles)), float(hertz), each)


def _bursts(steps: Sequence[Step], others: Sequence[Step], child: Child) -> tuple[np.ndarray, np.ndarray]:
    """Seconds, as (bursts, steps) and (bursts, others). The clock follows closely, at the kernel's rate."""
    child.stage("timing")
    with child.time_limit():
        once = min(Program(steps).run(1).sum() for _ in range(2))
        calls = int(np.clip(_BURST_SECONDS / once, 1, _MOST_CALLS))
        program, bursts = Program([*steps] * calls + [*others]), list[np.ndarray]()
        end = time.perf_counter() + _SECONDS
        while len(bursts) < _FEWEST_BURSTS or time.perf_counter() < end:
            bursts.append(program.run(1))
    own, after = np.hsplit(np.array(bursts), [calls * len(steps)])
    return own.reshape(len(bursts), calls, len(steps)).mean(axis=1), after

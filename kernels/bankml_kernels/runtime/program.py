"""A Program is a list of calls to jitted functions, bound once and then run natively on several threads.

A function never sees threads. It is handed a slice of each `Split` argument, and must compute each item of
that slice on its own, so the thread count cannot change a bit of the result.
"""

import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numba import typeof, types
from numba.extending import is_jitted

from bankml_kernels.runtime.pool import empty_trace, pool
from bankml_kernels.runtime.sharing import END, SLOTS, START, TAKEN, UPCOMING
from bankml_kernels.simd.entry import Parameter, entry_address

# A long prompt binds thousands of steps anew, and Numba's types take far longer to make than to run them.
_addresses = WeakKeyDictionary[Any, dict[tuple[Any, ...], tuple[int, int]]]()


@dataclass(frozen=True)
class Split:
    """An array that is divided among threads along `axis`, in items of `unit` elements."""

    array: np.ndarray
    axis: int = 0
    unit: int = 1

    @property
    def items(self) -> int:
        return -(-self.array.shape[self.axis] // self.unit)


@dataclass(frozen=True)
class Step:
    """One call. Arguments are arrays, Splits, numbers, and tuples or named tuples of these.

    `grain` is the fewest items worth handing to a thread. A plain Python function is allowed too: it runs
    whole on the calling thread. `label` is for whoever reads the timings. `keeps` holds whatever the
    arguments point to by address alone.

    `streamed` is the split array that it reads from memory, which waiting threads prefetch. Such a step is
    worth a thread for each item. One that is `beside` the step before needs nothing of that, nor of any
    that that is beside, so threads go on to it without waiting.
    """

    function: Callable[..., None]
    args: tuple[Any, ...]
    grain: int = 1
    label: Any = None
    keeps: Any = None
    streamed: np.ndarray | None = None
    beside: bool = False

    def call(self) -> None:
        """The whole step, from Python, on this thread."""
        self.function(*_whole(self.args))


@dataclass(frozen=True)
class Trace:
    """Neighbouring steps that ran, all native or all in Python. `sharing` names the columns of `marks`."""

    steps: tuple[Step, ...]
    marks: np.ndarray  # int64 (threads, steps, columns)


_traces: ContextVar[list[Trace] | None] = ContextVar("traces", default=None)


@contextmanager
def tracing() -> Iterator[list[Trace]]:
    """Gathers what each thread does in the programs that this thread runs meanwhile."""
    traces = list[Trace]()
    token = _traces.set(traces)
    try:
        yield traces
    finally:
        _traces.reset(token)


class Program:
    def __init__(self, steps: Sequence[Step]) -> None:
        """Compiles whatever is not compiled yet, and keeps the steps' arrays alive."""
        self.steps = tuple(steps)
        self._stages: list[Callable[[int], np.ndarray]] = []
        for native, group in groupby(self.steps, lambda step: is_jitted(step.function)):
            stage = _NativeStage if native else _PythonStage
            self._stages.append(stage(tuple(group)).run)

    def run(self, threads: int) -> np.ndarray:
        """Seconds that each step took, waiting for other threads included."""
        seconds = [stage(threads) for stage in self._stages]
        return seconds[0] if len(seconds) == 1 else np.concatenate([np.empty(0), *seconds])


@dataclass(frozen=True)
class _PythonStage:
    steps: tuple[Step, ...]

    def run(self, threads: int) -> np.ndarray:
        finished = [time.monotonic_ns()]
        for step in self.steps:
            step.call()
            finished.append(time.monotonic_ns())
        if (traces := _traces.get()) is not None:
            marks = empty_trace(1, len(self.steps))
            marks[0, :, START], marks[0, :, END], marks[0, :, TAKEN] = finished[:-1], finished[1:], 1
            traces.append(Trace(self.steps, marks))
        return np.diff(finished) * 1e-9


class _NativeStage:
    def __init__(self, steps: tuple[Step, ...]) -> None:
        self._steps = steps
        self._table, self._frames = step_table(steps, [native_call(step) for step in steps])

    def run(self, threads: int) -> np.ndarray:
        marks = None
        if (traces := _traces.get()) is not None:
            marks = empty_trace(threads, len(self._steps))
            traces.append(Trace(self._steps, marks))
        seconds, failed = pool.run(self._table, threads, marks)
        if failed >= 0:
            self._steps[failed].call()  # from Python, the same call raises its own exception
            raise RuntimeError(f"{self._steps[failed].function.__name__} raised an exception on a slice")
        return seconds


def step_table(
    steps: Sequence[Step], calls: Sequence[tuple[int, list[int]]]
) -> tuple[np.ndarray, np.ndarray]:
    """The columns that `sharing` names, and the frames that they point to. `calls` are from `native_call`."""
    frames = np.array(
        [word for _, words in calls for word in words], np.int64
    )  # so that they are read in order
    rows, frame, slot, dealt, was_shared = [], frames.ctypes.data, 0, 0, False
    for place, (step, (entry, words)) in enumerate(zip(steps, calls, strict=True)):
        items, grain, weights = items_of(step), max(1, step.grain), step.streamed
        shares = max(1, items // grain if weights is None else items)
        is_beside = step.beside and was_shared and shares > 1 and slot + 1 < SLOTS
        slot, dealt = (slot + 1, dealt) if is_beside else (0, 0)
        stream = (0, 0, len(steps)) if weights is None else (weights.ctypes.data, weights.strides[0], place)
        rows.append((entry, frame, items, grain, shares, slot, dealt, *stream))
        frame, dealt, was_shared = frame + 8 * len(words), dealt + items, shares > 1
    table = np.array(rows, np.int64)
    upcoming = np.minimum.accumulate(table[::-1, UPCOMING])[::-1]
    table[:, UPCOMING] = np.where(upcoming < len(steps), upcoming, -1)
    return table, frames


def native_call(step: Step) -> tuple[int, list[int]]:
    """The address of an entry, and the frame that makes it call the step's function."""
    words, signature = [0], list[Any]()
    _flatten(step.args, words, signature)
    known, key = _addresses.setdefault(step.function, {}), tuple(signature)
    if key not in known:
        parameters = tuple(map(_parameter, step.args))
        known[key] = _address(step.function, parameters), entry_address(parameters)
    words[0], entry = known[key]
    return entry, words


def _address(function: Any, parameters: tuple[Parameter, ...]) -> int:
    kinds = tuple(parameter.kind for parameter in parameters)
    if kinds not in function.overloads:
        function.compile(kinds)
    compiled = function.overloads[kinds]
    if compiled.signature.return_type != types.none:
        raise TypeError(f"{function.__name__} must write its result into an argument and return nothing")
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def _parameter(value: Any) -> Parameter:
    if isinstance(value, tuple):
        members = tuple(map(_parameter, value))
        return Parameter(types.BaseTuple.from_types([m.kind for m in members], type(value)), None, members)
    if isinstance(value, Split):
        kind = typeof(value.array)
        return Parameter(kind.copy(layout="A") if value.axis or kind.layout != "C" else kind, value.axis)
    if isinstance(value, np.ndarray):
        return Parameter(typeof(value))
    kind = typeof(value)
    if not isinstance(kind, types.Integer | types.Float | types.Boolean):
        raise TypeError(f"a step cannot take {value!r}")
    return Parameter(kind)


def _leaves(values: tuple[Any, ...]) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if isinstance(value, tuple) else [value]


def _flatten(values: tuple[Any, ...], words: list[int], signature: list[Any]) -> None:
    """Adds the values' words, and whatever decides their types."""
    for value in values:
        signature.append(type(value))
        if isinstance(value, np.ndarray):
            signature += value.dtype, value.ndim, value.flags.num
            words += value.ctypes.data, *value.shape, *value.strides
        elif isinstance(value, Split):
            _flatten((value.array,), words, signature)
            signature.append(value.axis)
            words.append(value.unit)
        elif isinstance(value, tuple):
            signature.append(len(value))
            _flatten(value, words, signature)
        elif isinstance(value, float | np.floating):
            words += struct.unpack("q", struct.pack("d", value))
        elif isinstance(value, int | np.integer | np.bool_):
            words.append(int(value))


def items_of(step: Step) -> int:
    counts = {value.items for value in _leaves(step.args) if isinstance(value, Split)}
    if len(counts) > 1:
        raise ValueError(f"the split arguments of {step.function.__name__} disagree: {sorted(counts)} items")
    return counts.pop() if counts else 1


def _whole(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_whole, value))
    return value.array if isinstance(value, Split) else value

"""A step whose calls are chosen as the program runs, such as one matmul for each busy expert.

A call's frame is a linear function of its group's key, first row and count of rows. So one compiled loop can
make the frame of any function, and a kernel is not compiled again in order to serve experts.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import is_jitted

from bankml_kernels.runtime.jit import jit
from bankml_kernels.runtime.program import Split, Step, items_of, native_call
from bankml_kernels.simd import Vec, scratch
from bankml_kernels.simd.threads import call_entry

# Columns of a table of groups. One with no rows is skipped.
KEY, FIRST, COUNT = range(3)
_MOST_WORDS = 256
_FRAME = Vec("i64", _MOST_WORDS)

# From a group's key, first row and count to its step. Every such step has the same items.
Builder = Callable[[int, int, int], Step]


def grouped_step(one: Builder, many: Builder | None, groups: np.ndarray, keys: int, rows: int) -> Step:
    """`one` serves groups of one row, and `many` any others. `keys` and `rows` count all that there are."""
    builders = [one, many] if many else [one]
    samples = [build(0, 0, 1) for build in builders]
    if not all(is_jitted(step.function) for step in samples):
        return Step(_InPython(builders), (groups,), label=samples[0].label)
    frames = np.zeros((2, 4, _MOST_WORDS), np.int64)
    heads = np.zeros((2, 2), np.int64)  # each form's entry, and its count of words
    for form, build in enumerate(builders):
        entry, base = native_call(samples[form])
        if len(base) > _MOST_WORDS:
            raise TypeError(f"{samples[form].function.__name__} takes too many arrays")
        further = (min(1, keys - 1), 0, 1), (0, min(1, rows - 1), 1), (0, 0, min(2, rows))
        slopes = [np.subtract(native_call(build(*place))[1], base) for place in further]
        frames[form, :, : len(base)], heads[form] = [*slopes, base - slopes[COUNT]], (entry, len(base))
    each = items_of(samples[0])
    arguments = heads, frames, groups, each, Split(np.arange(len(groups) * each, dtype=np.int32))
    return Step(_call_groups, arguments, samples[0].grain, samples[0].label, keeps=tuple(samples))


@jit
def _call_groups(
    heads: np.ndarray, frames: np.ndarray, groups: np.ndarray, each: int, items: np.ndarray
) -> None:
    frame, start, end = scratch(_FRAME, 1)[0], np.int64(items[0]), np.int64(items[-1]) + 1
    for index in range(start // each, -(-end // each)):
        key, first, count = groups[index, KEY], groups[index, FIRST], groups[index, COUNT]
        form = min(count - 1, 1)
        if not count:
            continue
        for word in range(heads[form, 1]):
            terms = frames[form, :, word]
            frame[word] = terms[KEY] * key + terms[FIRST] * first + terms[COUNT] * count + terms[3]
        low, high = max(0, start - index * each), min(each, end - index * each)
        if call_entry(heads[form, 0], frame.ctypes.data, low, high):
            raise RuntimeError("a kernel raised an exception on an expert")


class _InPython:
    def __init__(self, builders: list[Builder]) -> None:
        self._builders = builders

    def __call__(self, groups: Any) -> None:
        for key, first, count in groups.tolist():
            if count:
                self._builders[count > 1](key, first, count).call()

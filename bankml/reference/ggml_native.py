"""Stamps the time between a ggml graph's nodes, without Python."""

import time
from functools import cache
from typing import Any

import numba
from numba import types

CLOCK = time.CLOCK_MONOTONIC
_TIMESPEC_BYTES = 16
_clock_gettime = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.intp))


@cache
def stamp_callback() -> Any:
    """A ggml abort callback that never aborts. Its data is int64 (1 + nodes, 2): a count, then timespecs."""

    @numba.cfunc(types.uint8(types.CPointer(types.int64)))
    def stamp(data: Any) -> int:
        data[0] += 1
        _clock_gettime(CLOCK, numba.carray(data, 1).ctypes.data + data[0] * _TIMESPEC_BYTES)
        return 0

    return stamp

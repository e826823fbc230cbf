"""Ways to read memory and do nothing else. The fastest of them is the floor under every kernel.

No one pattern is best everywhere: some cores want several streams at once, and some want prefetch hints.
"""

from collections.abc import Callable

import numpy as np

from bankml_kernels.runtime.jit import jit
from bankml_kernels.runtime.memory import CACHE_LINE, frozen
from bankml_kernels.runtime.program import Split, Step
from bankml_kernels.simd import Vec, load, prefetch, splat, sum_lanes, unrolled

_LINE = Vec("u64", CACHE_LINE // 8)
_ITEM_BYTES = 64 << 10


def _reader(streams: int, ahead: int) -> Callable[..., None]:
    @jit
    def read(data: np.ndarray, checksums: np.ndarray) -> None:
        """The checksums add up to the sum of the data's 64-bit words, which keeps the loads alive."""
        length = len(data) // (streams * CACHE_LINE) * CACHE_LINE
        total = splat(_LINE, 0)
        for offset in range(0, length, CACHE_LINE):
            for stream in unrolled(streams):
                if ahead:
                    prefetch(data, stream * length + offset + ahead)
                total += load(_LINE, data, stream * length + offset)
        for offset in range(streams * length, len(data) - CACHE_LINE + 1, CACHE_LINE):
            total += load(_LINE, data, offset)
        checksums[:] = 0
        checksums[0] = sum_lanes(total)

    return read


READ_PATTERNS = {
    "1 stream": _reader(1, 0),
    "1 stream, prefetched": _reader(1, 4096),
    "2 streams": _reader(2, 0),
    "3 streams": _reader(3, 0),
    "4 streams": _reader(4, 0),
    "4 streams, prefetched": _reader(4, 512),
    "8 streams": _reader(8, 0),
}


def read_step(pattern: str, data: np.ndarray) -> Step:
    """Reads every whole cache line of a contiguous uint8 array."""
    if data.dtype != np.uint8 or not data.flags.c_contiguous:
        raise ValueError("the floor reads contiguous uint8 arrays")
    lines = Split(frozen(data).reshape(-1), unit=_ITEM_BYTES)
    return Step(READ_PATTERNS[pattern], (lines, Split(np.zeros(lines.items, np.uint64))))

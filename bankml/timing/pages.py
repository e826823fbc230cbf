"""Deals the contenders' physical pages out again, so that none gains from where its weights happen to lie.

Pages differ in size, in NUMA node, and in how a hypervisor backs them. Addresses and contents do not change.
"""

import ctypes
import math
import random
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from bankml_kernels.runtime.memory import CACHE_LINE, HUGE_PAGE, huge_empty

# MAYMOVE, FIXED and DONTUNMAP, so that no address is ever free for another thread to take. Needs Linux 5.7.
_MOVE = 1 | 2 | 4
_MOST_PAGES = 16_384  # each becomes a mapping of its own, and a process may have 65,530
_SPARE_PAGES = 8  # enough for `huge_empty` to give them a mapping of their own

_mremap = ctypes.CDLL(None).mremap
_mremap.restype = ctypes.c_size_t
_mremap.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t


class Pages:
    """The whole huge pages that some arrays cover. Nothing else may use those arrays during `exchange`."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        self._arrays, private = list(arrays), list(_private_memory())
        spans = sorted((array.ctypes.data, array.ctypes.data + array.nbytes) for array in self._arrays)
        covered = [
            page
            for start, end in _joined(spans, CACHE_LINE)
            if any(first <= start and end <= last for first, last in private)
            for page in range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE)
        ]
        self._pages = random.sample(covered, min(len(covered), _MOST_PAGES))
        self._spare = huge_empty(_SPARE_PAGES * HUGE_PAGE) if covered else None
        self.moved = 0

    def exchange(self, seconds: float = math.inf) -> None:
        """In a random order, each page is copied to the physical page that the one before it has left."""
        if self._spare is None:
            return
        end, free, left = (
            time.perf_counter() + seconds,
            self._spare.ctypes.data,
            self._spare.ctypes.data + HUGE_PAGE,
        )
        for page in random.sample(self._pages, len(self._pages)):
            ctypes.memmove(free, page, HUGE_PAGE)
            if time.perf_counter() > end or not _moved(page, left):
                return
            if not _moved(free, page):
                ctypes.memmove(page, left, HUGE_PAGE)
                return
            free, left = left, free
            self.moved += 1


def _moved(source: int, target: int) -> bool:
    return bool(_mremap(source, HUGE_PAGE, HUGE_PAGE, _MOVE, target) == target)


def _private_memory() -> Iterator[tuple[int, int]]:
    """What is writable and belongs to no file. A kernel may also read a model's mapped file as it is."""
    lines = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
    spans = (fields[0].split(b"-") for fields in lines if (fields[1], fields[4]) == (b"rw-p", b"0"))
    return _joined([(int(start, 16), int(end, 16)) for start, end in spans], 1)


def _joined(spans: list[tuple[int, int]], gap: int) -> Iterator[tuple[int, int]]:
    """Sorted spans, as one wherever less than `gap` lies between them."""
    start, end = spans[0] if spans else (0, 0)
    for first, last in spans:
        if first - end >= gap:
            yield start, end
            start = first
        end = max(end, last)
    yield start, end

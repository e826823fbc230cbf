"""Arrays on huge pages. Streaming weights through 4 KiB pages costs a TLB miss for each one."""

import ctypes
import math
import mmap
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
SLAB_BYTES = 32 << 20

_libc = ctypes.CDLL(None)


def advise_huge_pages(address: int, nbytes: int) -> None:
    """Takes effect on pages not yet touched, and only where the system has transparent huge pages."""
    start = address - address % mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start), mmap.MADV_HUGEPAGE)


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Starts on a cache line, so that no vector load straddles two."""
    raw = np.zeros(_nbytes(shape, dtype) + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % CACHE_LINE)


def reused(workspace: dict[Any, Any], job: Any, make: Callable[..., Any], *arguments: Any) -> Any:
    """`make(*arguments)`, once for each job: steps that run one after another may share a buffer."""
    if (key := (job, *arguments)) not in workspace:
        workspace[key] = make(*arguments)
    return workspace[key]


def huge_empty(shape: int | tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Fresh from the system, so all zero. Small arrays share a slab, which is freed with the last of them."""
    nbytes = _nbytes(shape, dtype)
    memory, offset = _map(nbytes) if nbytes > SLAB_BYTES // 4 else _slabs.take(nbytes)
    return np.ndarray(shape, dtype, memory, offset)


def frozen(array: np.ndarray) -> np.ndarray:
    """Numba would compile once for mapped files, which are read-only, and again for other arrays."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _nbytes(shape: int | tuple[int, ...], dtype: DTypeLike) -> int:
    return (math.prod(shape) if isinstance(shape, tuple) else shape) * np.dtype(dtype).itemsize


def _map(nbytes: int) -> tuple[np.ndarray, int]:
    """Fresh memory, and the offset of its first huge page."""
    try:
        memory = np.frombuffer(mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE), np.uint8)
    except OSError as error:
        raise MemoryError(f"cannot map {nbytes:,} bytes: {error.strerror}") from error
    offset = -memory.ctypes.data % HUGE_PAGE
    advise_huge_pages(memory.ctypes.data + offset, nbytes)
    return memory, offset


class _Slabs:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._current: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()
        self._next = self._end = 0

    def take(self, nbytes: int) -> tuple[np.ndarray, int]:
        with self._lock:
            slab = self._current.get("slab")
            if slab is None or self._next + nbytes > self._end:
                slab, self._next = _map(SLAB_BYTES)
                self._current["slab"], self._end = slab, self._next + SLAB_BYTES
            offset = self._next
            self._next += nbytes + -nbytes % CACHE_LINE
            return slab, offset


_slabs = _Slabs()

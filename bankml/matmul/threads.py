"""How many threads to use."""

import math
import os
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from bankml.errors import BankmlError
from bankml.matmul.cgroups import cpu_quota
from bankml_kernels.runtime.pool import MAX_THREADS

_CPUS = Path("/sys/devices/system/cpu")
_EFFICIENCY_CPUS = Path("/sys/devices/cpu_atom/cpus")  # only on Intel's hybrid CPUs


@dataclass(frozen=True)
class Threads:
    """Decoding waits for memory and a prompt for arithmetic, so the best counts may differ."""

    decode: int
    prefill: int

    def for_tokens(self, tokens: int) -> int:
        return self.decode if tokens == 1 else self.prefill


def resolve_threads(threads: int | None) -> int:
    """By default, one for each physical core that this process may use and has the quota for."""
    if threads is None:
        return _within_limits(_usable_cores())
    if isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= threads <= MAX_THREADS:
        raise BankmlError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)


def usable_cpus() -> int:
    """As the default count, but with each of a core's siblings."""
    return _within_limits(len(os.sched_getaffinity(0)))


def llama_cpp_threads() -> int:
    """What llama.cpp's programs choose, within this process's limits. They leave efficiency cores out."""
    return min(resolve_threads(None), _performance_cores() or MAX_THREADS)


def _performance_cores() -> int:
    """As llama.cpp's common_cpu_get_num_math counts them. 0 if the cores are of one kind."""
    if not _EFFICIENCY_CPUS.exists():
        return 0
    spans = [span.split("-") for span in _EFFICIENCY_CPUS.read_text().replace(",", " ").split()]
    efficient = {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    counted: set[int] = set()
    for cpu in sorted(os.sched_getaffinity(0) - efficient):
        if cpu - 1 not in counted:  # it takes the CPU after each one that it counts for a sibling
            counted.add(cpu)
    return len(counted)


def _within_limits(count: int) -> int:
    return max(1, math.floor(min(count, cpu_quota(), MAX_THREADS)))


def _usable_cores() -> int:
    """Two threads on one core share its vector units, so siblings count once."""
    siblings = {cpu: _CPUS / f"cpu{cpu}/topology/thread_siblings_list" for cpu in os.sched_getaffinity(0)}
    return len({path.read_text() if path.exists() else cpu for cpu, path in siblings.items()})

"""How many threads to use."""

import math
import os
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import psutil

from bankml.errors import BankmlError
from bankml_kernels.pool import MAX_THREADS

_CPUS = Path("/sys/devices/system/cpu")
_CGROUP = Path("/sys/fs/cgroup")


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
    return _within_limits(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )


def _within_limits(count: int) -> int:
    return max(1, math.floor(min(count, _quota_cores(), MAX_THREADS)))


def _usable_cores() -> int:
    """Two threads on one core share its vector units, so siblings count once."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    siblings = {cpu: _CPUS / f"cpu{cpu}/topology/thread_siblings_list" for cpu in os.sched_getaffinity(0)}
    return len({path.read_text() if path.exists() else cpu for cpu, path in siblings.items()})


def _quota_cores() -> float:
    """A container's limit, under either version of cgroups."""
    for names in ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        if all((_CGROUP / name).exists() for name in names):
            quota, period = " ".join((_CGROUP / name).read_text() for name in names).split()
            return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf

"""What the run was measured on, and what else was going on. Nothing here names a host, a user or a path."""

import hashlib
import importlib.metadata
import math
import operator
import os
import platform
import re
import resource
import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import psutil
from llvmlite.binding import llvm_version_info

from bankml.bench.records import Conditions, Machine, Software
from bankml.errors import BankmlError
from bankml.matmul import cgroups
from bankml.matmul.threads import llama_cpp_threads, resolve_threads
from bankml.reference.library import BuildInfo
from bankml.version import __version__
from bankml.workers import worker_seconds
from bankml_kernels.runtime.cpu import target_features
from bankml_kernels.runtime.sources import source_sha256

STREAM_FACTOR = 4  # weights count as streamed once they are this many times the last-level cache
ASSUMED_LAST_LEVEL_BYTES, ASSUMED_LEVEL_2_BYTES = 64 * 2**20, 512 * 2**10
# These can starve ggml of threads, or make its workers sleep between nodes or spin through our turn.
OPENMP_VARIABLES = ("OMP_WAIT_POLICY", "OMP_THREAD_LIMIT", "OMP_DYNAMIC", "GOMP_SPINCOUNT")
_RECORDED_VARIABLES = (*OPENMP_VARIABLES, "OMP_PROC_BIND", "NUMBA_CPU_NAME", "NUMBA_OPT", "NUMBA_BOUNDSCHECK")
_CPUS = Path("/sys/devices/system/cpu")
_CPU_SENSORS = ("coretemp", "k10temp", "zenpower", "cpu_thermal")


def describe_machine() -> Machine:
    affinity = _affinity()
    level_2, last_level = cache_sizes(_CPUS, affinity)
    quota, theirs = cgroups.cpu_quota(), llama_cpp_threads()
    return Machine(
        cpu=_search(Path("/proc/cpuinfo"), r"model name\s*: (.+)"),
        cpu_family=_search(Path("/proc/cpuinfo"), r"(?m)^(?:cpu family|CPU implementer)\s*: (\S+)"),
        cpu_model=_search(Path("/proc/cpuinfo"), r"(?m)^(?:model|CPU part)\s*: (\S+)"),
        system=f"{platform.system()} {platform.machine()}",
        logical_cpus=psutil.cpu_count(),
        physical_cores=psutil.cpu_count(logical=False),
        affinity=affinity,
        memory_bytes=psutil.virtual_memory().total,
        level_2_bytes=level_2,
        last_level_bytes=last_level,
        governor=_governor(),
        huge_pages=_search(Path("/sys/kernel/mm/transparent_hugepage/enabled"), r"\[(\w+)\]"),
        cpu_quota=quota if math.isfinite(quota) else None,
        llama_cpp_threads=theirs if theirs < resolve_threads(None) else None,
    )


def describe_software(build: BuildInfo | None) -> Software:
    versions = {"bankml": __version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in ("numpy", "numba", "llvmlite")}
    versions["llvm"] = ".".join(map(str, llvm_version_info))
    if build:
        versions |= {"llama-cpp-python": build.version, "ggml": build.ggml_version}
    return Software(
        versions=versions,
        source_sha256=bankml_sha256(),
        kernel_source_sha256=source_sha256(),
        target_features=tuple(sorted(target_features())),
        ggml_flags=build.flags if build else None,
        environment={name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ},
        libraries=build.libraries if build else {},
        custom_build=bool(build and build.custom),
    )


def bankml_sha256() -> str:
    """The engine and the timing loop move a result as much as the kernels do, and within one version."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(root.rglob("[!.]*.py")):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def last_level_bytes(machine: Machine) -> int:
    return machine.last_level_bytes or ASSUMED_LAST_LEVEL_BYTES


def streamed_bytes(machine: Machine) -> int:
    return STREAM_FACTOR * last_level_bytes(machine)


def cache_sizes(root: Path, cpus: Sequence[int]) -> tuple[int | None, int | None]:
    """Bytes of the smallest level 2 cache, and of all last-level caches together, that serve these CPUs."""
    sizes: dict[int, dict[str | None, int]] = {}
    for folder in (folder for cpu in cpus for folder in root.glob(f"cpu{cpu}/cache/index*")):
        level, kibibytes = _search(folder / "level", r"(\d+)"), _search(folder / "size", r"([1-9]\d*)K")
        if level and kibibytes and int(level) > 1:
            sharers = _search(folder / "shared_cpu_list", r"(\S+)")
            sizes.setdefault(int(level), {})[sharers] = int(kibibytes) * 1024
    return min(sizes[2].values()) if 2 in sizes else None, sum(sizes[max(sizes)].values()) if sizes else None


def available_memory_bytes() -> int:
    """What this process can still allocate."""
    return int(min(psutil.virtual_memory().available, cgroups.memory_left_bytes()))


def require_memory(nbytes: float, work: str, advice: str) -> None:
    if nbytes > (free := available_memory_bytes()):
        raise BankmlError(
            f"this {work} needs about {nbytes / 1e9:.1f} GB of memory, as each contender holds its own copy "
            f"of what it reads, and {free / 1e9:.1f} GB is free. {advice}"
        )


@dataclass(frozen=True)
class Usage:
    """Counters of this process's CPUs. Only differences mean anything."""

    seconds: float = 0
    other_cpu_seconds: float = 0
    steal_seconds: float = 0
    major_faults: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.sub, astuple(self), astuple(other)))


def usage(with_children: bool = False) -> Usage:
    """`with_children` counts the time of child processes that have ended as this process's own."""
    times, (busy, steal) = os.times(), _cpu_seconds()
    own = (
        time.process_time() + worker_seconds() + with_children * (times.children_user + times.children_system)
    )
    return Usage(time.perf_counter(), busy - own, steal, resource.getrusage(resource.RUSAGE_SELF).ru_majflt)


def conditions_of(used: Usage) -> Conditions:
    return Conditions(
        seconds=used.seconds,
        other_cpu_seconds=max(0.0, used.other_cpu_seconds),
        steal_seconds=max(0.0, used.steal_seconds),
        load=psutil.getloadavg()[0],
        frequency_mhz=_frequency_mhz(),
        temperature_c=_temperature_c(),
        major_faults=used.major_faults,
    )


def device_state() -> dict[str, Any]:
    """None for a sensor that is absent."""
    return {
        "affinity": _affinity(),
        "governor": _governor(),
        "frequency_mhz": _frequency_mhz(),
        "temperature_c": _temperature_c(),
    }


def _governor() -> str | None:
    return _search(_CPUS / f"cpu{_affinity()[0]}/cpufreq/scaling_governor", r"(\S+)")


def _frequency_mhz() -> float | None:
    frequency = psutil.cpu_freq()
    return frequency.current if frequency and frequency.current else None


def _affinity() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0)))


def _cpu_seconds() -> tuple[float, float]:
    """Time that all processes have run on our CPUs, and time that a hypervisor has kept from them."""
    every, affinity = psutil.cpu_times(percpu=True), _affinity()
    ours = [times for cpu, times in enumerate(every) if cpu in affinity] or every
    return sum(times.user + times.nice + times.system for times in ours), sum(times.steal for times in ours)


def _temperature_c() -> float | None:
    sensors = psutil.sensors_temperatures()
    return max((reading.current for name in _CPU_SENSORS for reading in sensors.get(name, ())), default=None)


def _search(path: Path, pattern: str) -> str | None:
    try:
        match = re.search(pattern, path.read_text())
    except OSError:
        return None
    return match[1] if match else None

"""The limits that a container, systemd or a job scheduler puts on this process, under cgroups v1 or v2."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def cpu_quota() -> float:
    """In CPUs. Infinite if there is none."""
    quotas = [math.inf]
    for folder in _folders("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        match " ".join(_read(folder / name) for name in names).split():
            case [quota, period] if quota.isdigit():  # "max" and "-1" mean none
                quotas.append(int(quota) / int(period))
    return min(quotas)


def memory_left_bytes() -> float:
    """Under the tightest limit, less what that group cannot give back. Infinite if there is none."""
    left = [math.inf]
    for folder in _folders("memory"):
        stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        kept = ("anon", "shmem") if "anon" in stat else ("total_rss", "total_shmem")
        held = sum(int(stat.get(name, 0)) for name in kept)
        # Above memory.high a process is throttled and loses its mapped weights.
        limits = [_read(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        limits.append(stat.get("hierarchical_memory_limit", ""))  # v1's, with ancestors that are not mounted
        left += [max(0, int(limit) - held) for limit in limits if limit.isdigit()]
    return min(left)


def _folders(controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, as far up as they are mounted."""
    groups = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(_PROCESS / "mountinfo").split("\n") if groups else ():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        kind, options = filesystem[0], filesystem[-1].split(",")
        if kind in groups and (kind == "cgroup2" or controller in options):
            root, point = map(_unescaped, mount[3:5])
            inside = groups[kind].is_relative_to(root) and ".." not in groups[kind].parts
            own = groups[kind].relative_to(root) if inside else PurePosixPath()
            yield from (Path(point, group) for group in (own, *own.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read(path: Path) -> str:
    """A group has only the files of its version and its controllers."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""

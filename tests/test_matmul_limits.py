"""Limits and kinds of core, read from made-up copies of the system's files."""

import math
import os
from dataclasses import replace

import pytest

from bankml.bench import machine
from bankml.bench.validity import invalid_reasons, request_disturbances
from bankml.matmul import cgroups, threads
from support.bench import made_up_record

V2 = {"cgroup2": ("", "/")}
V1 = {"cpu,cpuacct": ("cpu,cpuacct", "/"), "cpuset": ("cpuset", "/"), "memory": ("memory", "/")}


@pytest.fixture
def system(tmp_path, monkeypatch):
    """64 cores. `mounts` maps a folder to its controllers and to the group that is mounted there."""
    top = tmp_path / "a mount"
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(threads, "_CPUS", tmp_path)
    monkeypatch.setattr(threads, "_EFFICIENCY_CPUS", tmp_path / "atoms")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))

    def lay_out(mounts, own, files):
        lines = ["22 1 8:1 / / rw - ext4 /dev/root rw"]
        for folder, (controllers, root) in mounts.items():
            point, kind = str(top / folder).replace(" ", r"\040"), "cgroup" if controllers else "cgroup2"
            lines.append(f"30 22 0:26 {root} {point} rw shared:4 - {kind} cgroup rw,{controllers}")
        (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
        (tmp_path / "cgroup").write_text("".join(f"0:{names}:{own}\n" for names, _ in mounts.values()))
        for name, text in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{text}\n")

    return lay_out


def v1_quota(folder, quota):
    return {f"cpu,cpuacct/{folder}/cpu.cfs_{name}_us": n for name, n in (("quota", quota), ("period", 1000))}


@pytest.mark.parametrize(
    ("mounts", "own", "files", "expected"),
    [
        (V2, "/a/b:c", {"cgroup2/a/b:c/cpu.max": "350000 100000"}, 3),
        (V2, "/a/b", {"cgroup2/a/b/cpu.max": "max 100000", "cgroup2/a/cpu.max": "200000 100000"}, 2),
        (V2, "/a/b", {"cgroup2/a/b/cpu.max": "800000 100000", "cgroup2/cpu.max": "400000 100000"}, 4),
        (V2, "/a/b", {"cgroup2/a/other/cpu.max": "100000 100000"}, 64),
        (V2, "/", {"cgroup2/cpu.max": "50000 100000"}, 1),
        (V2, "/../elsewhere", {"cgroup2/cpu.max": "500000 100000", "elsewhere/cpu.max": "1 1"}, 5),
        (V1, "/slurm/job/step", v1_quota("slurm/job/step", -1) | v1_quota("slurm/job", 6000), 6),
        (V1 | V2, "/job", v1_quota("job", 7000), 7),
        ({"cpu,cpuacct": ("cpu,cpuacct", "/docker/1")}, "/docker/1/x", v1_quota("x", 8000), 8),
        ({}, "/", {}, 64),
    ],
)
def test_the_tightest_cpu_quota_sets_the_default_threads(system, mounts, own, files, expected):
    system(mounts, own, files)
    assert threads.resolve_threads(None) == threads.usable_cpus() == expected


@pytest.mark.parametrize(
    ("mounts", "files", "expected"),
    [
        (V2, {"a/b/memory.max": 5000, "a/b/memory.stat": "anon 900\nfile 3000\nshmem 100"}, 4000),
        (V2, {"a/b/memory.max": 5000, "a/memory.max": 9000, "a/memory.stat": "anon 8000"}, 1000),
        (V2, {"a/b/memory.max": "max", "a/b/memory.high": 3000}, 3000),
        (V2, {"a/memory.high": 3000, "a/memory.stat": "anon 3500"}, 0),
        (
            V1,
            {"a/memory.limit_in_bytes": 5000, "a/memory.stat": "rss 1\ntotal_rss 2000\ntotal_cache 9"},
            3000,
        ),
        (V1, {"a/b/memory.limit_in_bytes": 2**63, "a/b/memory.stat": "hierarchical_memory_limit 700"}, 700),
    ],
)
def test_the_tightest_memory_limit_bounds_what_is_available(system, mounts, files, expected):
    folder = "cgroup2" if mounts is V2 else "memory"
    system(mounts, "/a/b", {f"{folder}/{name}": text for name, text in files.items()})
    assert machine.available_memory_bytes() == expected


def test_no_limit_leaves_the_systems_memory(system):
    system(V2, "/a", {"cgroup2/a/memory.max": "max"})
    assert cgroups.memory_left_bytes() == math.inf
    assert machine.available_memory_bytes() > 10**8


def test_more_threads_than_the_quota_make_a_run_invalid(system):
    system(V2, "/a", {"cgroup2/a/cpu.max": "150000 100000"})
    record, host = made_up_record(), machine.describe_machine()
    assert "quota of 1.5 CPUs" in " ".join(invalid_reasons(host, record.software, record.races))
    assert not invalid_reasons(replace(host, cpu_quota=2.0), record.software, record.races)
    assert "quota of 1.5 CPUs" in " ".join(request_disturbances(record.races[0].conditions, 2, 64))


@pytest.mark.parametrize(
    ("allowed", "atoms", "ours", "theirs"),
    [(range(20), "12-19", 14, 6), (range(8, 14), "12-15,16-19", 4, 2), (range(12, 20), "12-19", 8, None)],
)
def test_llama_cpp_would_leave_efficiency_cores_out(
    system, tmp_path, monkeypatch, allowed, atoms, ours, theirs
):
    """A Core i7-12700H: 6 performance cores of two CPUs each, then 8 efficiency cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    (tmp_path / "atoms").write_text(f"{atoms}\n")
    for cpu in range(20):
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu & ~1}-{cpu | 1}" if cpu < 12 else str(cpu))
    assert (threads.resolve_threads(None), machine.describe_machine().llama_cpp_threads) == (ours, theirs)

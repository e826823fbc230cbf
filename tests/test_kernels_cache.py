"""Compiled kernels on disk: reused wherever they can be, and never stale, damaged or unbounded."""

import os
import shutil
import subprocess
import sys
from collections import namedtuple
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

import bankml_kernels
from bankml.matmul.catalogue import all_rungs
from bankml_kernels.formats.grids import signs_and_scales
from bankml_kernels.formats.q5_0 import five_bits
from bankml_kernels.formats.record import bit_pairs, joined, nibbles, packed, sign_flipped
from bankml_kernels.formats.tq1_0 import trits
from bankml_kernels.runtime.jit import jit

# It prints the value that it computes, and whether it had to be compiled.
PROBE = """
import numpy as np
from bankml_kernels.blocks import read_scale
from bankml_kernels.runtime.jit import jit

@jit
def scale(blocks):
    return read_scale(blocks, 0, 0)

def run():
    print(scale(np.float16([[3]]).view(np.uint8)), sum(scale.stats.cache_misses.values()))
"""
RUN = "from bankml_kernels import probe; probe.run()"
COMPILED, REUSED = "3.0 1", "3.0 0"
DOUBLING = "return sum_lanes(", "return np.float32(2) * sum_lanes("


class Install:
    """A copy of the package, with a cache folder of its own."""

    def __init__(self, folder, cache):
        self.package, self.cache = folder / "bankml_kernels", cache
        source, litter = Path(bankml_kernels.__file__).parent, shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, self.package, ignore=litter, copy_function=shutil.copy)
        (self.package / "probe.py").write_text(PROBE)

    def start(self, code=RUN, **more):
        environment = os.environ | {"PYTHONPATH": str(self.package.parent), "BANKML_CACHE": str(self.cache)}
        environment.pop("NUMBA_CACHE_DIR", None)
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(
            [sys.executable, "-P", "-c", code], env=environment | more, text=True, **pipes
        )

    def run(self, code=RUN, **more):
        return self.finish(self.start(code, **more))

    def finish(self, process):
        printed, self.errors = process.communicate()
        assert process.returncode == 0, self.errors
        return printed.strip()

    def edit(self, name, old, new):
        path = self.package / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def compiled_files(self):
        return [*self.cache.glob("kernels/*"), *self.package.rglob("*.nb[ic]")]


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path / "first", tmp_path / "cache")


def test_a_kernel_is_compiled_again_only_when_what_it_imports_changes(install, tmp_path):
    assert install.run() == COMPILED
    clone = Install(tmp_path / "clone", install.cache)
    clone.edit("matmul/q8_0.py", "exact = 0", "exact = 1")
    assert clone.run() == REUSED
    clone.edit("blocks.py", *DOUBLING)
    assert clone.run() == "6.0 1"
    install.edit("simd/half.py", "import ir", "import ir  # two imports away")
    assert install.run() == COMPILED


def test_code_that_was_edited_after_its_import_is_not_kept_for_either_text(install):
    edit_between = f"""
import pathlib, bankml_kernels
path = pathlib.Path(bankml_kernels.__file__).with_name("blocks.py")
text = path.read_text()
path.write_text(text.replace(*{DOUBLING}))
import bankml_kernels.blocks
path.write_text(text)
{RUN}
"""
    assert install.run(edit_between) == "6.0 1"
    assert install.run() == COMPILED


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:2000] + bytes(64) + data[2064:],
    ],
    ids=["empty", "cut", "overwritten"],
)
def test_a_damaged_file_is_compiled_again_and_replaced(install, damage):
    assert install.run() == COMPILED
    whole = {path: path.read_bytes() for path in install.compiled_files()}
    for path, data in whole.items():
        path.write_bytes(damage(data))
    assert install.run() == COMPILED
    assert all(path.read_bytes() != damage(data) for path, data in whole.items())


@pytest.mark.slow
def test_a_read_only_install_keeps_its_kernels_in_bankmls_cache_folder(install, tmp_path):
    """Root may write anywhere, but nobody can make a folder where there is a file."""
    (home := tmp_path / "home").touch()
    for folder in [install.package, *filter(Path.is_dir, install.package.iterdir())]:
        (folder / "__pycache__").touch()
    no_home = {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
    assert [install.run(**no_home), install.run(**no_home)] == [COMPILED, REUSED]
    assert install.run(BANKML_CACHE="", **no_home) == COMPILED
    assert "set BANKML_CACHE" in install.errors


def test_processes_that_compile_at_once_for_other_targets_each_get_their_own(install):
    settings = [{}, {}, {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}, {"NUMBA_OPT": "0"}]
    results = [install.finish(process) for process in [install.start(**more) for more in settings]]
    assert set(results) <= {COMPILED, REUSED}
    assert len(install.compiled_files()) == 3


@pytest.fixture
def disk_cache(tmp_path, monkeypatch):
    from bankml_kernels.runtime import disk_cache

    monkeypatch.setattr(disk_cache, "FOLDER", tmp_path / "kernels")
    return disk_cache


def as_shipped(function):
    function.__module__ = "bankml_kernels.blocks"
    return jit(function)


def times(factor):
    return as_shipped(lambda x: x * factor)


def test_a_closures_values_and_their_types_tell_kernels_apart(disk_cache):
    assert [times(factor)(np.float32(1)) for factor in (2, 3)] == [2, 3]
    third = np.float32(1 / 3)
    assert [times(factor)(np.float32(3)) for factor in (third, float(third))] == [1, 3 * float(third)]
    again = times(3)
    assert (again(np.float32(1)), sum(again.stats.cache_hits.values())) == (3, 1)


def test_each_argument_of_a_fields_factory_tells_its_reader_apart():
    low, high = packed(0, 4), packed(16, 4)
    fields = [
        *(make(at) for make in (nibbles, bit_pairs, five_bits) for at in (2, 4)),
        *(joined(*parts) for parts in [(low, high), (high, low), (low._replace(bits=2), high)]),
        *map(sign_flipped, [low, high, low._replace(bits=2)]),
        *(trits(*runs) for runs in permutations([16, 8, 2])),
        *(field for words in [(6, 8), (6, 4), (8, 6)] for field in signs_and_scales(*words)),
    ]
    assert len({field.read.content_digest for field in fields}) == len(fields)


def test_records_with_one_name_and_other_fields_tell_kernels_apart(disk_cache):
    for fields, expected in ("a b", 1), ("b a", 2), ("a b", 1):
        assert as_shipped(lambda x: x.a)(namedtuple("Pair", fields)(1, 2)) == expected


def test_the_files_used_longest_ago_go_and_nobody_elses(disk_cache, monkeypatch):
    for factor in 1, 2, 3:
        times(factor)(1)
    files = list(disk_cache.FOLDER.iterdir())
    monkeypatch.setattr(disk_cache, "MOST_BYTES", sum(path.stat().st_size for path in files) * 5 // 6)
    (notes := disk_cache.FOLDER / "notes.kernel").write_bytes(bytes(disk_cache.MOST_BYTES))
    for path in [*files, notes]:
        os.utime(path, (1, 1))
    times(1)(1)
    times(4)(1)
    assert notes.exists()
    assert len(list(disk_cache.FOLDER.iterdir())) == 3
    for kernel in times(1), times(4):
        kernel(1)
        assert sum(kernel.stats.cache_hits.values()) == 1


def test_a_function_with_a_stated_signature_is_cached_too(disk_cache):
    def halve(x):
        return x / 2

    first, second = (disk_cache.cached_njit("float32(float32)")(halve) for _ in range(2))
    assert (first(3), second(3), sum(second.stats.cache_hits.values())) == (1.5, 1.5, 1)


def test_every_shipped_matmul_can_be_cached():
    formats = (
        "Q1_0",
        "Q2_0",
        "Q4_0",
        "Q8_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "F16",
        "BF16",
        "F32",
    )
    for kernel in (kernel for format in formats for kernel in all_rungs(format)):
        for function in kernel.matvec, kernel.matmul or kernel.matvec, kernel.activations.prepare:
            assert function.stats.cache_path, (kernel, function)

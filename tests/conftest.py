import gc
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from bankml.gguf import resolve_source
from bankml.reference.llama_server import find_llama_server
from support.builds import planted


def pytest_configure(config):
    """Keeps tests off the user's own files. It is a hook, as nbval's kernels inherit no fixtures."""
    folder, patch = tempfile.TemporaryDirectory(prefix="bankml-tests-"), pytest.MonkeyPatch()
    patch.setenv("BANKML_STORE", f"{folder.name}/runs.sqlite")
    patch.setenv("BANKML_MODELS", f"{folder.name}/models")
    patch.setenv("BANKML_LOCK", f"{folder.name}/measuring.lock")
    patch.setenv("BANKML_TUNING", f"{folder.name}/tuning.json")
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Numba keeps all that it compiles, which would soon make every collection take seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def small_floor():
    """For races whose speeds no test reads. Filling and streaming real sizes would be most of their time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bankml.bench.baselines.MIN_FLOOR_BYTES", 2**20)
        patch.setattr("bankml.bench.machine.last_level_bytes", lambda host: 2**21)
        yield


@pytest.fixture(scope="session")
def llama_bench():
    if not (server := find_llama_server()):
        pytest.skip("needs llama.cpp's programs, on PATH or beside BANKML_LLAMA_SERVER")
    return Path(server).with_name("llama-bench")


@pytest.fixture(scope="session")
def llama_program(llama_bench):
    """`llama_program("quantize", ...)` runs llama-quantize, and returns all that it printed."""

    def run(name, *words, cwd=None):
        command = [llama_bench.with_name(f"llama-{name}"), *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=cwd)
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="session")
def smollm2():
    """`smollm2(format)` is the path of the real model, converted once and kept in bankml's cache."""
    return lambda format="Q8_0": resolve_source(
        f"HuggingFaceTB/SmolLM2-135M-Instruct:{format}", progress=False
    )


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """`build(change)` is a folder of the pinned llama.cpp's libraries, with a change planted in it."""
    return cache(lambda change: planted(change, tmp_path_factory.mktemp("build") / "bin"))

"""Which llama.cpp runs, and on what. A process loads one build for good, so most tests start their own."""

import ctypes
import hashlib
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import llama_cpp
import pytest

from bankml import Run, reference
from bankml.bench import machine
from bankml.bench.records import parse_record, to_json
from bankml.gguf import resolve_source
from bankml.reference import library, threadpools
from bankml.reference.llama import LlamaCpp
from bankml.report.document import Document
from bankml.report.markdown import to_markdown
from bankml.report.provenance import provenance
from support.bench import made_up_record

INSTALLED = Path(llama_cpp.__file__).parent / "lib"
NAMES = "libggml-base", "libggml-cpu", "libggml", "libllama"
PRELUDE = """
import json, os, sys
from bankml import BankmlError, reference
from bankml.reference.llama import LlamaCpp
def mapped():
    names = (line.split(maxsplit=5)[-1].strip() for line in open("/proc/self/maps"))
    return sorted({os.path.dirname(name) for name in names if "/libggml" in name or "/libllama" in name})
"""


@pytest.fixture(scope="module")
def path():
    return resolve_source("synthetic:tiny-qwen3:Q8_0", progress=False)


@pytest.fixture
def theirs(tmp_path):
    """A build whose every file differs from the installed one, by a byte that the loader ignores."""
    for file in INSTALLED.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes() + b"\0")
    return tmp_path


def hashes(folder):
    return {name: hashlib.sha256((folder / f"{name}.so").read_bytes()).hexdigest() for name in NAMES}


def python(code, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = sys.executable, "-P", "-c", PRELUDE + code
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False, timeout=200)


def test_the_users_build_runs_whole_and_is_named_by_hash(theirs, path):
    code = f"LlamaCpp({str(path)!r}).feed([1]); print(json.dumps(mapped())); i = reference.build_info()\n"
    code += "print(json.dumps([i.libraries, i.custom]))"
    done = python(code, LLAMA_CPP_LIB_PATH=theirs, LD_LIBRARY_PATH=INSTALLED)
    assert list(map(json.loads, done.stdout.splitlines())) == [[str(theirs)], [hashes(theirs), True]]


def test_a_report_names_the_files_and_says_when_they_are_not_the_pinned_ones():
    build = reference.build_info()
    assert (build.libraries, build.custom) == (hashes(INSTALLED), False)
    for custom in False, True:
        software = machine.describe_software(replace(build, custom=custom))
        run = Run(parse_record(to_json(replace(made_up_record(), software=software)).decode(), "stored"))
        assert ("not from the pinned build" in run.verdict) == custom
    text = to_markdown(Document("", list(provenance(run.record))))
    assert all(sha256 in text for sha256 in hashes(INSTALLED).values())


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import llama_cpp; os.environ['LLAMA_CPP_LIB_PATH'] = folder", "would run in place of"),
        ("reference.build_info(); os.environ['LLAMA_CPP_LIB_PATH'] = folder", "has changed since llama.cpp"),
        ("os.environ['LLAMA_CPP_LIB_PATH'] = folder; os.remove(cpu)", "must name a folder with"),
        (
            "os.environ['LLAMA_CPP_LIB_PATH'] = folder; import llama_cpp\n"
            "for name in cpu, cpu + '.1': old = open(name, 'rb').read(); os.remove(name); "
            "open(name, 'wb').write(old + b'1')",
            "has changed since it was loaded",
        ),
    ],
    ids=["imported first", "named too late", "half a build", "rebuilt"],
)
def test_a_build_that_would_not_be_the_one_to_run_is_refused(theirs, code, message):
    done = python(
        f"folder = {str(theirs)!r}; cpu = folder + '/libggml-cpu.so'\n{code}\nreference.build_info()"
    )
    assert "BankmlError" in done.stderr
    assert message in done.stderr


def test_a_preloaded_ggml_is_not_taken_for_the_installed_one(theirs):
    done = python("reference.build_info()", LD_PRELOAD=theirs / "libggml-base.so")
    assert f"{theirs}/libggml-base.so is already in this process" in done.stderr


def test_llama_cpp_is_given_no_gpu(path, monkeypatch):
    seen, load = [], llama_cpp.llama_model_load_from_file
    monkeypatch.setattr(llama_cpp, "llama_model_load_from_file", lambda f, p: seen.append(p) or load(f, p))
    LlamaCpp(path).close()
    assert seen[0].n_gpu_layers == 0
    assert seen[0].devices  # a null list would mean every device
    assert ctypes.c_void_p.from_address(seen[0].devices).value is None


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("ids", [[1], [1, 2, 3]], ids=["decode", "prefill"])
def test_llama_cpp_computes_on_the_lasting_pool(path, monkeypatch, ids):
    """With or without OpenMP, ggml pins the calling thread as a pool says, which shows whose it used."""
    ggml, masks = library.load(), []
    parameters = ggml.threadpool_params_default(2)
    parameters.strict_cpu = parameters.paused = True
    for cpu in os.sched_getaffinity(0):
        parameters.cpumask[cpu] = True
    monkeypatch.setattr(threadpools, "_pools", {2: ggml.threadpool_new(parameters)})
    with LlamaCpp(path, 2) as llama:
        thread = threading.Thread(target=lambda: (llama.feed(ids), masks.append(os.sched_getaffinity(0))))
        thread.start()
        thread.join()
    assert [len(mask) for mask in masks] == [1]


TURNS = """
import time
from bankml.bench import baselines, whole_contenders
from bankml.matmul.threads import Threads

def others():
    threads = set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}
    return {each: int(open(f"/proc/self/task/{each}/schedstat").read().split()[0]) / 1e9 for each in threads}

def turn(run):
    with baselines.ggml_turn(2):
        start, before = time.process_time() - time.thread_time(), others()
        while time.process_time() - time.thread_time() - start < 0.1:
            run(2)
        mine, after = os.sched_getaffinity(0), others()
        apart = sum(after[t] - before.get(t, 0) for t in after if not os.sched_getaffinity(t) & mine)
    time.sleep(0.025)
    start = time.process_time()
    time.sleep(0.1)
    return apart, time.process_time() - start

results = [turn(baselines.ggml_waker())]
llama = whole_contenders.llama_model(LlamaCpp(os.environ["MODEL"]), Threads(2, 2)).session
results.append(turn(lambda _: (llama.rewind(0), llama.feed([1]))))
print(json.dumps([reference.build_info().flags, results]))
"""


@pytest.mark.skipif("BANKML_GGML_WITHOUT_OPENMP" not in os.environ, reason="needs a build without OpenMP")
def test_without_openmp_workers_have_their_own_cpus_and_stop_after_their_turn(path):
    done = python(TURNS, LLAMA_CPP_LIB_PATH=os.environ["BANKML_GGML_WITHOUT_OPENMP"], MODEL=path)
    flags, (graph, llama) = json.loads(done.stdout)
    assert "OPENMP" not in flags
    for seconds_apart, seconds_spinning in graph, llama:
        assert seconds_apart > 0.05  # of the 0.1 that workers ran for
        assert seconds_spinning < 0.01

"""Other CPUs. Each needs its own process: Numba fixes its target at import."""

import os
import subprocess
import sys

import pytest

from bankml_kernels.runtime.cpu import target_features

pytestmark = pytest.mark.slow

AVX2 = "+sse2,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512vl,+avx512dq"


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_cpu_without_avx2_runs_the_portable_kernels_and_names_them():
    code = """
import bankml, numpy as np
for format in "Q1_0", "Q2_0", "Q4_0", "Q8_0", "F16":
    kernel = bankml.ladder(format)[-1]
    print(kernel.name, bankml.check(kernel).passed)
try:
    bankml.Linear(np.zeros((1, 18), np.uint8), "Q1_0", "exact")
except bankml.BankmlError as error:
    print(error)
"""
    *results, refusal = python(code, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="+sse2")
    assert results == ["reference True"] * 5
    assert "needs avx2" in refusal


def test_half_precision_without_f16c_equals_numpys():
    code = """
import numba, numpy as np
from bankml_kernels.simd import Vec, convert, load, store
f16, f32 = Vec("f16", 8), Vec("f32", 8)

@numba.njit
def cast(source_type, target_type, source, target):
    for i in range(0, len(source), 8):
        store(target, i, convert(target_type, load(source_type, source, i)))

halves, floats = np.arange(65536).astype(np.uint16), np.empty(65536, np.float32)
cast(f16, f32, halves, floats)
print(np.array_equal(floats, halves.view(np.float16).astype(np.float32), equal_nan=True))
near = (floats.view(np.uint32)[:, None] + np.uint32([0, 0xFFF, 0x1000, 0x1001])).view(np.float32).ravel()
anything = np.random.default_rng(0).integers(0, 2**32, 10**6, np.uint32).view(np.float32)
values = np.concatenate([near, anything])
ours = np.empty(len(values), np.uint16)
cast(f32, f16, values, ours)
print(np.array_equal(ours.view(np.float16), values.astype(np.float16), equal_nan=True))
"""
    assert python(code, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="+sse2") == ["True", "True"]


def test_avx2_alone_is_chosen_and_conforms_whatever_the_host():
    code = """
import bankml
from bankml.matmul.catalogue import resolve_kernel
for format, name in ("Q1_0", "fast"), ("Q1_0", "exact"), ("Q2_0", "exact"), ("Q4_0", "fast"):
    kernel = resolve_kernel(format, name)
    print(kernel.name.endswith("_avx2"), bankml.check(kernel).passed)
"""
    # A host that has no more is that target already, and its kernels are compiled.
    is_wider = any(name.startswith(("avx512", "avxvnni")) for name in target_features())
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": AVX2} if is_wider else {}
    assert python(code, **target) == ["True True"] * 4


@pytest.mark.parametrize(
    ("cpu", "features", "expected"),
    [
        (
            "icelake-server",
            AVX512 + ",+avx512vnni",
            {
                "Q1_0 exact": "ordered_avx512 vpermps zmm",
                "Q4_0 fast": "interleaved_avx512 vpdpbusd zmm",
                "BF16 fast": "interleaved_avx512 vfmadd zmm",
            },
        ),
        (
            "skylake-avx512",
            AVX512,
            {
                "Q1_0 fast": "permute_avx512 vpermw zmm",
                "Q8_0 exact": "ordered_avx512bw vpmaddubsw zmm",
                "IQ4_XS fast": "interleaved_avx512bw vpmaddubsw zmm",
            },
        ),
        ("alderlake", AVX2 + ",+avxvnni", {"Q4_0 fast": "interleaved_avxvnni vpdpbusd ymm"}),
        ("cooperlake", AVX512 + ",+avx512bf16", {"BF16 fast": "paired_avx512bf16 vdpbf16ps zmm"}),
    ],
    ids=lambda value: value if isinstance(value, str) and "+" not in value else "",
)
def test_each_cpu_gets_the_rungs_that_use_its_instructions_whatever_the_host(
    cpu, features, expected, tmp_path
):
    """Nothing is run, so the weights are not packed."""
    code = f"""
import re, numpy as np
from bankml.matmul.catalogue import resolve_kernel
from bankml_kernels.runtime.program import Program, Step
for choice, wanted in {expected}.items():
    kernel, (_, instruction, _) = resolve_kernel(*choice.split()), wanted.split()
    x = kernel.activations.allocate(1, 256)
    arguments = np.zeros((1, 1), np.uint8), x._make(a[0] for a in x), np.zeros(64, np.float32)
    Program([Step(kernel.matvec, arguments)])
    (assembly,) = kernel.matvec.inspect_asm().values()
    print(kernel.name, instruction, *set(re.findall(instruction + ".*%(.mm)", assembly)))
"""
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    assert python(code, NUMBA_CACHE_DIR=str(tmp_path), **target) == list(expected.values())

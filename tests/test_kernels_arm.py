"""The ARM kernels under emulation, which says whether they are right and nothing of their speed."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import bankml
from bankml.gguf import resolve_source
from support.engine import relative_rms

ROOT = Path(__file__).parents[1]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("BANKML_ARM_ROOT" not in os.environ, reason="needs an ARM Python; see .ci/run"),
]
WHOLE_MODEL = """
import sys, bankml, numpy as np
engine = bankml.load(sys.argv[1], threads=2, context=128)
session = engine.session()
np.save(sys.argv[2], [session.feed(range(70)), session.feed([3, 4]), session.feed([5])])
print(*sorted({kernel.name for kernel in engine.model.kernels.values()}))
kernel = bankml.ladder("Q4_0")[-1]
for function in kernel.matvec, kernel.matmul:
    text = "".join(function.inspect_asm().values())
    print(*(name for name in ("sdot", "smmla") if f"\\t{name}\\t" in text))
for kernel in kernel, bankml.ladder("Q2_K")[-1]:
    print(kernel.format, kernel.name, bankml.check(kernel).failures)
"""
PEAKS = """
import sys; sys.path.append(sys.argv[1])
from bankml_kernels.runtime.peak import peak_arrays, peak_step, runnable_products
from support.peak import expected_totals
for product in runnable_products().values():
    totals, operands = peak_arrays(product, 2)
    expected, _ = expected_totals(product, totals, operands, 11)
    (step := peak_step(product, totals, operands, 11)).call()
    (text,) = step.function.inspect_asm().values()
    print(product.instruction, (totals == expected).all(), text.count(f"\\t{product.instruction}\\t"))
"""


def emulated(cpu, cache, code, *arguments):
    root = Path(os.environ["BANKML_ARM_ROOT"])
    command = [
        "qemu-aarch64",
        "-cpu",
        cpu,
        "-L",
        root / "aarch64-conda-linux-gnu/sysroot",
        root / "bin/python3.11",
    ]
    paths = os.pathsep.join(map(str, (root / "site", ROOT, ROOT / "kernels")))
    environment = os.environ | {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": str(cache)}
    done = subprocess.run(
        [*command, "-P", "-c", code, *arguments], env=environment, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert "warning:" not in done.stderr  # as when LLVM could not unroll a loop
    return done.stdout.splitlines()


def test_arms_own_instructions_conform_and_a_whole_model_gives_this_cpus_logits(tmp_path):
    """Each kernel's logic is tested on any CPU. These use every verb that ARM has its own form of."""
    path, saved = resolve_source("synthetic:tiny-lfm2:Q4_0"), tmp_path / "logits.npy"
    kernels, matvec, matmul, *verdicts = emulated("max", tmp_path, WHOLE_MODEL, path, saved)
    assert verdicts == ["Q4_0 interleaved_i8mm ()", "Q2_K interleaved_sdot ()"]
    assert (
        kernels
        == "bracketed_neon fused_neon history_first interleaved_i8mm polynomial_neon shared tiled_neon"
    )
    assert (matvec, matmul) == ("sdot", "sdot smmla")
    session = bankml.load(path, threads=1, context=128).session()
    for theirs, ids in zip(np.load(saved), (range(70), [3, 4], [5]), strict=True):
        assert relative_rms(theirs, session.feed(ids)) < 0.03


def test_the_roof_makes_every_product_with_arms_own_instructions(tmp_path):
    assert emulated("max", tmp_path, PEAKS, ROOT / "tests") == ["smmla True 96", "sdot True 96"]


@pytest.mark.parametrize(
    ("cpu", "chosen"), [("cortex-a53", "reference"), ("neoverse-n1", "interleaved_sdot")]
)
def test_kernels_are_chosen_from_the_cpus_features(tmp_path, cpu, chosen):
    assert emulated(cpu, tmp_path, 'import bankml; print(bankml.ladder("Q4_0")[-1].name)') == [chosen]

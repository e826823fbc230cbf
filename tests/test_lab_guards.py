"""A mistake in a kernel from a cell gives a message. Were it to kill the process, pytest would die here."""

import threading

import numpy as np
import psutil
import pytest

import bankml
from bankml.conformance import child
from support.lab import PLAIN, VECTORS, Notebook, edited, some_blocks

pytestmark = pytest.mark.slow

RAW_POINTER = """
from bankml_kernels.simd.threads import int64_pointer

@bankml.kernel("Q8_0")
def mine(blocks, x, out):
    out[0] = int64_pointer(x.q.ctypes.data + OFFSET)[0]
"""
UNKNOWN_INSTRUCTION = """
from llvmlite import ir

@numba.extending.intrinsic
def from_another_cpu(_):
    def emit(context, builder, signature, values):
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(32)])
        hint = ir.Function(builder.module, kind, "llvm.aarch64.hint")
        builder.call(hint, [ir.IntType(32)(1)])
    return numba.void(), emit

@bankml.kernel("Q8_0")
def mine(blocks, x, out):
    from_another_cpu()
"""
MISTAKES = {
    "index in a helper": (
        edited(PLAIN, "+ 2 + i]", "+ 3 + i]"),
        "index 34 is outside axis 1, of length 34, on line 3: "
        "return np.int8(blocks[row, 34 * block + 3 + i])",
    ),
    "wild write": (edited(PLAIN, "out[row] =", "out[row + 10**9] ="), "index 1000000000 is outside axis 0"),
    "vector load": (
        edited(VECTORS, "x.q, 32 * block", "x.q, 32 * block + 1"),
        "a vector of 32 bytes at element 1 leaves an array of 32 int8, on line 9",
    ),
    "vector store": (
        edited(VECTORS, "out[row] = total", "store(out, row - 1, convert(Vec1, splat(Vec1, total)))")
        + "Vec1 = Vec('f32', 1)",
        "a vector of 4 bytes at element -1",
    ),
    "bankml's helper": (
        edited(VECTORS, "row, 34 * block)", "row, 34 * block + 33)"),
        "2 bytes at element 33",
    ),
    "scratch too small for a vocabulary": (
        edited(VECTORS, "out[row] = total", "scratch(i32x32, 4096)[row, 0] = 1"),
        "index 4096 is outside axis 0",
    ),
    "pointer past the end": (RAW_POINTER + "OFFSET = 32", "read or wrote outside its arrays"),
    "pointer before the start": (RAW_POINTER + "OFFSET = -8", "read or wrote outside its arrays"),
    "compiler abort": (UNKNOWN_INSTRUCTION, "compiling: ended its process"),
    "pack raises": (
        edited(PLAIN, '"Q8_0"', '"Q8_0", pack=lambda blocks: blocks.reshape(5, 5)'),
        "packing 1 rows, 1 blocks, 1 tokens: raised ValueError",
    ),
}


@pytest.mark.parametrize(("cell", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named(cell, message):
    children = psutil.Process().children()
    result = bankml.check(Notebook(cell)["mine"])
    assert not result.passed
    assert message in result.failures[0]
    assert set(psutil.Process().children()) <= set(children)


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(child, "CPU_LIMIT_SECONDS", 0.5)
    cell = edited(PLAIN, "out[row] = total", "while x.d[0] != 12345:\n            out[row] += total")
    assert "did not finish" in bankml.check(Notebook(cell)["mine"]).failures[0]


def test_a_child_that_waits_for_ever_is_stopped(monkeypatch):
    monkeypatch.setattr(child, "_SLEEPING_POLLS", 3)
    with pytest.raises(bankml.BankmlError, match="never came"):
        child.in_child("it", lambda _: threading.Event().wait())


def test_an_unchecked_kernel_meets_the_guards_wherever_it_is_used():
    wild = Notebook(MISTAKES["wild write"][0])["mine"]
    engine = bankml.load("synthetic:tiny-llama:Q8_0", threads=1)
    for use in (
        lambda: bankml.Linear(some_blocks()[0], "Q8_0", wild),
        lambda: engine.with_kernels(wild),
        lambda: bankml.benchmark("synthetic:tiny-llama:Q8_0", 1, quick=True, kernels=wild, progress=False),
    ):
        with pytest.raises(bankml.BankmlError, match="'mine' is not safe to run"):
            use()


def test_rows_longer_than_any_case_are_guarded_when_they_come():
    cell = edited(VECTORS, "prefetch(blocks, (row, 34 * block + 4096))", "scratch(i32x32, 896)[block, 0] = 1")
    mine = Notebook(cell)["mine"]
    assert bankml.check(mine).passed
    bankml.Linear(some_blocks(blocks=896)[0], "Q8_0", mine)
    with pytest.raises(bankml.BankmlError, match="28704 columns, 1 tokens: index 896 is outside"):
        bankml.Linear(some_blocks(blocks=897)[0], "Q8_0", mine)


def test_guarding_works_while_other_threads_multiply():
    blocks, x = some_blocks(rows=512, blocks=16)
    layer, done, results = bankml.Linear(blocks, "Q8_0", threads=2), threading.Event(), []
    expected = layer(x)

    def keep_busy():
        while not done.wait(0.01):
            results.append(np.array_equal(layer(x), expected))

    thread = threading.Thread(target=keep_busy)
    thread.start()
    try:
        assert bankml.check(Notebook(VECTORS)["mine"]).passed
    finally:
        done.set()
        thread.join()
    assert set(results) == {True}


def test_numbas_own_threads_are_refused():
    cell = edited(PLAIN, "def mine", "@numba.njit(parallel=True)\ndef mine")
    with pytest.raises(bankml.BankmlError, match="parallel=True"):
        bankml.check(Notebook(cell)["mine"])

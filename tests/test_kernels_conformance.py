"""The conformance check must catch kernels that are broken on purpose."""

from dataclasses import replace

import numba
import numpy as np
import pytest

import bankml
from bankml.conformance.check import check_on_any_cpu
from bankml_kernels.blocks import read_scale
from bankml_kernels.matmul import q8_0
from bankml_kernels.matmul.kernel import GGML_ORDER
from bankml_kernels.simd import Vec, splat, store

REFERENCE = bankml.ladder("Q8_0")[0]
right, f32x1 = q8_0.reference, Vec("f32", 1)


def skips_the_last_row(blocks, x, out):
    right(blocks[:-1], x, out[:-1])


def overflows_16_bits(blocks, x, out):
    for row in range(len(out)):
        out[row] = 0
        for block in range(len(x.d)):
            for part in range(8):
                total = 0
                for i in range(4 * part, 4 * part + 4):
                    total += np.int8(blocks[row, 34 * block + 2 + i]) * x.q[32 * block + i]
                out[row] += np.int16(total) * read_scale(blocks, row, 34 * block) * x.d[block]


def flushes_subnormal_scales(blocks, x, out):
    right(blocks, x, out)
    for row in range(len(out)):
        if 0 < abs(read_scale(blocks, row, 0)) < 6e-5:
            out[row] = 0


def is_slightly_off(blocks, x, out):
    right(blocks, x, out)
    out *= np.float32(1.0001)


def writes_past_the_end(blocks, x, out):
    right(blocks, x, out)
    store(out, len(out), splat(f32x1, 0))


def depends_on_its_slice(blocks, x, out):
    right(blocks, x, out)
    out[0] = np.nextafter(out[0], np.float32(0))


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (skips_the_last_row, "never written"),
        (overflows_16_bits, "extreme codes against +127"),
        (flushes_subnormal_scales, "subnormal weight scales"),
        (is_slightly_off, "times the bound"),
        (writes_past_the_end, "leaves an array of 1 float32"),
        (depends_on_its_slice, "how rows are divided"),
    ],
)
def test_a_broken_kernel_fails_with_its_symptom(function, complaint):
    result = bankml.check(replace(REFERENCE, name=function.__name__, matvec=numba.njit(function)))
    assert not result.passed
    assert any(complaint in failure for failure in result.failures)
    assert "FAILS" in repr(result)


def test_a_shipped_kernel_which_meets_no_guards_is_caught_writing_past_its_output():
    result = check_on_any_cpu(replace(REFERENCE, matvec=numba.njit(writes_past_the_end)))
    assert "wrote outside its output" in repr(result)


def test_a_false_claim_to_ggmls_order_fails():
    assert bankml.check(REFERENCE).passed
    assert "claims ggml's order" in bankml.check(replace(REFERENCE, order=GGML_ORDER)).failures[0]


def test_a_kernel_that_does_not_compile_gets_a_clear_error():
    def misspelt(blocks, x, out):
        out[0] = x.scale[0]

    with pytest.raises(bankml.BankmlError, match=r"(?s)does not compile.*scale"):
        bankml.check(replace(REFERENCE, matvec=numba.njit(misspelt)))

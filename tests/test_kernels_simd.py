"""The SIMD verbs against NumPy, under a plain numba.njit as users call them."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

from bankml_kernels import simd
from bankml_kernels.runtime.jit import jit
from bankml_kernels.simd import Vec, load, store, unrolled

f32x8, i32x8, u8x32, i8x32, i16x16 = (
    Vec("f32", 8),
    Vec("i32", 8),
    Vec("u8", 32),
    Vec("i8", 32),
    Vec("i16", 16),
)
rng = np.random.default_rng(0)
FLOATS = rng.standard_normal((2, 8), np.float32)
UNSIGNED, SIGNED = rng.integers(0, 128, 32).astype(np.uint8), rng.integers(-127, 128, 32).astype(np.int8)


def apply(expression, a, b, dtype, lanes):
    """`expression` of two whole arrays, each loaded as one vector."""
    a_type, b_type = (Vec(f"{array.dtype.kind}{8 * array.itemsize}", len(array)) for array in (a, b))
    compiled, out = numba.njit(expression), np.zeros(lanes, dtype)
    numba.njit(lambda a, b, out: store(out, 0, compiled(load(a_type, a, 0), load(b_type, b, 0))))(a, b, out)
    return out


def test_float_operators_round_each_step_as_numpy_does():
    def expression(a, b):
        return (a * b + 3) / b - 2 * a

    assert apply(expression, *FLOATS, np.float32, 8).tobytes() == expression(*FLOATS).tobytes()


@pytest.mark.parametrize("values", [UNSIGNED * 2, SIGNED])
def test_integer_operators_wrap_and_follow_the_sign(values):
    def expression(a, b):
        return ((a >> 2) ^ (b << 1) | 1) * a - (b & 15)

    other = values[::-1].copy()
    assert np.array_equal(apply(expression, values, other, values.dtype, 32), expression(values, other))


def test_comparisons_select_lanes():
    ours = apply(lambda a, b: simd.select(a > b, simd.absolute(a), simd.rint(b * 4)), *FLOATS, np.float32, 8)
    assert np.array_equal(ours, np.where(FLOATS[0] > FLOATS[1], np.abs(FLOATS[0]), np.rint(FLOATS[1] * 4)))


def test_byte_dot_products():
    products = UNSIGNED.astype(int) * SIGNED
    pairs = apply(lambda a, b: simd.dot_byte_pairs(a, b), UNSIGNED, SIGNED, np.int16, 16)
    quads = apply(lambda a, b: simd.dot_byte_quads(simd.splat(i32x8, 5), a, b), UNSIGNED, SIGNED, np.int32, 8)
    assert np.array_equal(pairs, products.reshape(-1, 2).sum(1))
    assert np.array_equal(quads, products.reshape(-1, 4).sum(1) + 5)


def test_lookups_stay_within_their_16_bytes():
    ours = apply(lambda table, at: simd.lookup_bytes(table, at & 15), SIGNED, UNSIGNED, np.int8, 32)
    assert np.array_equal(ours, SIGNED[(UNSIGNED & 15) + np.repeat([0, 16], 16)])


@pytest.mark.parametrize("entries", [32, 64])
def test_word_lookups_cross_the_register_and_ignore_the_higher_bits(entries):
    table, places = rng.integers(-(2**15), 2**15, entries, np.int16), rng.integers(0, 2**16, 32, np.uint16)
    ours = apply(lambda table, at: simd.lookup_words(table, at), table, places, np.int16, 32)
    assert np.array_equal(ours, table[places % entries])


def test_lanes_fold_in_ggmls_order():
    v = FLOATS[0] * np.logspace(0, 7, 8, dtype=np.float32)
    ours = numba.njit(lambda v: simd.sum_lanes(load(f32x8, v, 0)))(v)
    assert ours == ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda a: load(f32x8, a, 0) + load(i32x8, a, 0),
        lambda a: load(f32x8, a, 0) >> 1,
        lambda a: load(f32x8, a, (0, 1)),
        lambda a: simd.lookup_words(load(i16x16, a, 0), load(i16x16, a, 0)),
        lambda a: simd.bitcast(i16x16, simd.concat(load(f32x8, a, 0), load(f32x8, a, 0))),
        lambda a: simd.dot_byte_pairs(load(i8x32, a, 0), load(u8x32, a, 0)),
    ],
)
def test_a_misused_verb_is_a_typing_error_and_not_an_abort(misuse):
    with pytest.raises(TypingError):
        numba.njit(misuse)(FLOATS[0])


def test_unrolled_loops_disappear_and_others_stay():
    @jit
    def repeat(values, count):
        total = load(f32x8, values, 0)
        for _ in range(count):
            for _ in unrolled(150):
                total = simd.rint(total * total)
        store(values, 0, total)

    repeat(FLOATS[0].copy(), 1)
    assert repeat.inspect_llvm(repeat.signatures[0]).split("define")[1].count("fmul <8 x float>") == 150

import numba
import numpy as np
import pytest

from bankml.conformance.ops.attention import Attention
from bankml.errors import BankmlError
from bankml.gate.op_calls import attention_inputs, result_of
from bankml.reference.ggml_ops import attention_graph
from bankml_kernels import ops
from bankml_kernels.ops import key_at, value_at
from bankml_kernels.runtime.program import Program
from support.ops import assert_same_bits, attention_in_float64, every_rung, exact_rung

RUNGS = every_rung("attention")
FAST = [kernel for kernel in RUNGS if kernel.name.startswith("tiled")]
EXACT = exact_rung("attention")
SMOL = 9, 3, 64


def attention(kernel, q, k, v, threads=2):
    return result_of(Attention(q, k, v, must_append=True), kernel, threads)


def assert_close(kernel, inputs, threads=2):
    expected = attention_in_float64(*inputs)
    np.testing.assert_allclose(attention(kernel, *inputs, threads), expected, 0, 2e-5, equal_nan=False)


def assert_is_ggml(inputs, threads):
    assert_same_bits(attention(EXACT, *inputs, threads), attention_graph(*inputs).evaluate(threads))


@pytest.mark.parametrize("kernel", RUNGS, ids=repr)
def test_every_rung_matches_float64(kernel):
    for tokens, cells in (
        (1, 1),
        (1, 64),
        (1, 65),
        (1, 700),
        (2, 129),
        (3, 2200),
        (17, 135),
        (70, 70),
        (65, 200),
    ):
        assert_close(kernel, attention_inputs(tokens, cells, *SMOL), threads=3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 2, 128), (4, 2, 80), (7, 1, 20), (30, 1, 16), (2, 1, 256)], ids=str)
def test_other_head_sizes_and_groups(shape):
    for kernel in (*FAST, RUNGS[0]):
        assert_close(kernel, attention_inputs(1, 300, *shape))
    assert_close(FAST[0], attention_inputs(40, 150, *shape))


@pytest.mark.parametrize("kernel", RUNGS, ids=repr)
def test_scores_that_would_overflow_a_plain_softmax(kernel):
    q, k, v = attention_inputs(1, 300, *SMOL)
    q = np.float32(64) * np.round(q)
    np.testing.assert_allclose(attention(kernel, q, k, v), attention_in_float64(q, k, v), 0, 1e-3)


@pytest.mark.parametrize("tokens", [1, 3, 100])
def test_the_thread_count_changes_no_bit_of_the_fast_kernel(tokens):
    inputs = attention_inputs(tokens, 900, *SMOL)
    for threads in 2, 5:
        assert_same_bits(attention(FAST[0], *inputs, threads), attention(FAST[0], *inputs, 1))


@pytest.mark.parametrize(
    ("tokens", "cells"),
    [(1, 1), (1, 17), (1, 256), (2, 600), (28, 28), (63, 300), (64, 64), (100, 333), (512, 600)],
)
def test_exact_is_ggml_in_one_chunk_and_in_tiles(tokens, cells):
    for scale in 0.3, 1.5, 40:
        assert_is_ggml(attention_inputs(tokens, cells, *SMOL, scale), 2)


@pytest.mark.parametrize("threads", [1, 2, 3, 4])
def test_exact_is_ggml_when_threads_split_the_cache(threads):
    for cells in 257, 342, 343, 384, 385, 512, 513, 684, 768, 769, 1000:
        assert_is_ggml(attention_inputs(1, cells, *SMOL), threads)


def test_ggml_itself_depends_on_the_thread_count_only_when_it_splits():
    for cells, differs in (256, False), (257, True):
        two, three = (attention_graph(*attention_inputs(1, cells, *SMOL)).evaluate(n) for n in (2, 3))
        assert (two != three).any() == differs


@pytest.mark.slow
@pytest.mark.parametrize("head_size", [16, 20, 48, 80, 128, 256])
def test_exact_is_ggml_at_other_head_sizes(head_size):
    for tokens, cells in (1, 600), (5, 90), (64, 130):
        assert_is_ggml(attention_inputs(tokens, cells, 4, 2, head_size), 3)


def decode_program(kernel, capacity=128):
    q, k, v = attention_inputs(1, 1, *SMOL)
    out, position = np.empty_like(q), np.array([0])
    steps = ops.attention_steps(kernel, q, k, v, ops.kv_cache(3, 64, capacity), position, out, 2, {})
    return Program(steps), (q, k, v), position, out


@pytest.mark.parametrize("kernel", [FAST[0], EXACT], ids=repr)
def test_one_program_serves_every_position_and_a_rewind(kernel):
    program, buffers, position, out = decode_program(kernel, 320)
    for cells in 300, 140:
        q, k, v = (x + np.float32(cells / 1000) for x in attention_inputs(cells, cells, *SMOL))
        for position[0] in range(cells):
            for buffer, source in zip(buffers, (q, k, v), strict=True):
                buffer[:] = source[position]
            program.run(2)
        assert_same_bits(out, attention(kernel, q[-1:], k, v))


@pytest.mark.parametrize("outside", [-1, 128, 2**62])
def test_a_position_outside_the_cache_raises(outside):
    program, _, position, _ = decode_program(FAST[0])
    position[0] = outside
    with pytest.raises(ValueError, match="do not fit in the KV cache"):
        program.run(2)


def test_a_kernel_from_a_notebook_cell():
    @numba.njit
    def attend(q, places, cache, position, out):
        for row, (token, kv_head) in enumerate(places):
            cells, dims = range(position[0] + token + 1), range(q.shape[1])
            keys = np.array([[key_at(cache, cell, kv_head, dim) for dim in dims] for cell in cells])
            weights = np.exp((keys * q[row]).sum(1) / np.sqrt(len(dims)))
            for dim in dims:
                out[row, dim] = (
                    sum([weights[c] * value_at(cache, c, kv_head, dim) for c in cells]) / weights.sum()
                )

    assert_close(ops.OpKernel("mine", "attention", attend), attention_inputs(3, 70, *SMOL))


def test_wrong_shapes_are_refused():
    q, k, v = attention_inputs(2, 2, *SMOL)
    good = {
        "q": q,
        "k": k,
        "v": v,
        "cache": ops.kv_cache(3, 64, 64),
        "position": np.array([0]),
        "out": q.copy(),
    }
    many = dict(zip("qkv", attention_inputs(65, 65, *SMOL), strict=True))
    for change, message in [
        ({"cache": ops.kv_cache(3, 60, 64)}, "not made for 3 KV heads of size 64"),
        ({"k": k[:1]}, "k must be"),
        ({"k": k[:, :2].copy(), "v": v[:, :2].copy()}, "cannot share 2 KV heads"),
        ({"out": q}, "over q"),
        ({"position": 0}, "position must be"),
        (many | {"out": many["q"].copy()}, "65 tokens do not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.attention_steps(FAST[0], **good | change, threads=1, workspace={})
    with pytest.raises(ValueError, match="head size from 1 to 1024"):
        ops.kv_cache(1, 2048, 1)
    with pytest.raises(BankmlError, match="not shapes"):
        attention_graph(q, k[:1], v[:1])

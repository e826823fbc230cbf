"""Norm, RoPE, SwiGLU and addition."""

import dataclasses

import numpy as np
import pytest

from bankml.conformance.ops.gates import Gate
from bankml.conformance.ops.norm import Norm
from bankml.conformance.ops.rope import Rotation
from bankml.conformance.ops.spec import normal
from bankml.errors import BankmlError
from bankml.gate.op_calls import result_of
from bankml.gate.op_rows import SWIGLU_VALUES
from bankml.reference.ggml_ops import gate_graph, norm_graph, rope_graph
from bankml_kernels import ops
from bankml_kernels.ops import Rope
from bankml_kernels.ops.rope import EXACT_MULTIPLE
from bankml_kernels.runtime.cpu import AVX2
from bankml_kernels.runtime.program import Program
from support.ops import assert_same_bits, every_rung, exact_rung

WIDTHS = 1, 7, 16, 64, 100, 576, 4099
YARN = {"frequency_scale": 0.25, "ext_factor": 1.0, "original_context": 16384}
ROPES = [
    Rope(64, 1e5),
    Rope(128, 1e6, **YARN),
    Rope(128, 5e5, frequency_factors=tuple(np.geomspace(1, 32, 64))),
    Rope(96, 1e4, frequency_scale=0.3, ext_factor=0.7, attn_factor=0.9, original_context=4096),
    *(Rope(dims, frequency_scale=1 / 3) for dims in (4, 6, 8, 20, 40, 46)),
]


@pytest.mark.parametrize("kernel", every_rung("norm"), ids=repr)
def test_norm_matches_float64(kernel):
    for width in WIDTHS:
        x, weight = normal(0, 5, width, scale=0.01), normal(1, width)
        expected = x / np.sqrt(np.mean(x.astype(float) ** 2, 1, keepdims=True) + 1e-5) * weight
        np.testing.assert_allclose(result_of(Norm(x, weight, 1e-5), kernel), expected, 5e-7)


@pytest.mark.parametrize("width", WIDTHS)
def test_exact_norm_is_ggml(width):
    x, weight = (
        normal(0, 100, width) * np.geomspace(1e-25, 1e15, 100, dtype=np.float32)[:, None],
        normal(1, width),
    )
    x[0] = 0
    assert_same_bits(
        result_of(Norm(x, weight, 1e-6), exact_rung("norm")), norm_graph(x, weight, 1e-6).evaluate()
    )


def test_exact_norm_is_ggml_where_the_order_of_the_sum_decides():
    # The first squares make a tie between two floats. Added one by one, the tiny ones never break it.
    x, weight = np.full((64, 1024), 2.0**-27, np.float32), np.ones(1024, np.float32)
    x[:, 0], x[:, 1], x[:, 2] = 1 + np.arange(64) / 256, 0.5, 2.0**-12
    forwards, backwards = (norm_graph(rows, weight, 0).evaluate() for rows in (x, x[:, ::-1]))
    assert (forwards != backwards[:, ::-1]).any()
    assert_same_bits(result_of(Norm(x, weight, 0), exact_rung("norm")), forwards)
    assert_same_bits(result_of(Norm(x[:, ::-1].copy(), weight, 0), exact_rung("norm")), backwards)


def rope_in_float64(x, position, rope):
    pairs = np.arange(rope.dims // 2)
    frequencies = rope.base ** (-2 * pairs / rope.dims) / np.array(rope.frequency_factors or 1)
    kept, magnitude = 0, rope.attn_factor
    if rope.ext_factor:
        wavelengths = rope.original_context / (2 * np.pi * np.array([rope.beta_fast, rope.beta_slow]))
        low, high = rope.dims / 2 * np.log(wavelengths) / np.log(rope.base)
        kept = np.interp(pairs, [np.floor(low), np.ceil(high)], [rope.ext_factor, 0])
        magnitude *= 1 - 0.1 * np.log(rope.frequency_scale)
    angles = np.outer(position + np.arange(len(x)), frequencies * (kept + (1 - kept) * rope.frequency_scale))
    first, second = (2 * pairs, 2 * pairs + 1) if rope.pairing == "adjacent" else (pairs, pairs + len(pairs))
    out = x.astype(float)
    turned = (out[..., first] + 1j * out[..., second]) * magnitude * np.exp(1j * angles)[:, None]
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


@pytest.mark.parametrize("pairing", ["adjacent", "halves"])
@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: f"{rope.dims}-{rope.base:g}")
def test_rope_matches_float64_and_exact_is_ggml(rope, pairing):
    rope, x = dataclasses.replace(rope, pairing=pairing), normal(0, 50, 3, 128)
    for kernel in every_rung("rope"):
        np.testing.assert_allclose(
            result_of(Rotation(x, rope, 3), kernel), rope_in_float64(x, 3, rope), 0, 5e-5
        )
    for position in () if rope.dims % EXACT_MULTIPLE else (0, 1000, 16_380, 65_000):
        expected = rope_graph(x, position, rope).evaluate()
        assert_same_bits(result_of(Rotation(x, rope, position), exact_rung("rope")), expected)


@pytest.mark.parametrize("kernel", every_rung("swiglu"), ids=repr)
def test_swiglu_matches_float64(kernel):
    gate = np.linspace(-150, 150, 3 * 4099, dtype=np.float32).reshape(3, -1)
    up = normal(0, *gate.shape)
    expected = gate / (1 + np.exp(-gate.astype(float))) * up
    np.testing.assert_allclose(result_of(Gate(gate, up), kernel), expected, 6e-7, 1e-35)


@pytest.mark.parametrize("width", WIDTHS)
def test_exact_swiglu_is_ggml(width):
    values = np.concatenate([SWIGLU_VALUES, np.linspace(-135, 135, 999)])
    gate = np.resize(values.astype(np.float32), (len(values) // width + 1, width))
    up = normal(0, *gate.shape)
    assert_same_bits(
        result_of(Gate(gate, up), exact_rung("swiglu")), gate_graph("swiglu", gate, up).evaluate()
    )


@pytest.mark.parametrize("width", WIDTHS)
def test_adding_a_residual_and_a_bias(width):
    x, residual, bias = normal(0, 3, width), normal(1, 3, width), normal(2, width)
    expected = x + residual + bias
    Program([ops.add_step(x, residual), ops.add_step(x, bias)]).run(2)
    assert_same_bits(x, expected)


@pytest.mark.parametrize("op", ["attention", "swiglu"])
def test_the_exact_rung_follows_the_width_of_ggmls_build(op):
    assert exact_rung(op, AVX2.features | {"avxvnni"}).name.endswith("avx2")
    assert exact_rung(op, AVX2.features | {"avx512f"}).name.endswith("avx512")


def test_bad_input_is_refused():
    x, (norm, rope, swiglu) = normal(0, 2, 8), (ops.LADDERS[op][0] for op in ("norm", "rope", "swiglu"))
    frozen, heads = np.frombuffer(x.tobytes(), np.float32).reshape(2, 8), x.reshape(2, 2, 4)
    foreign = dataclasses.replace(norm, features=frozenset({"sve9"}))
    for call, message in [
        (lambda: ops.norm_steps(norm, x, x[0, :7], 0, x), r"weight must be .* \(8\)"),
        (lambda: ops.norm_steps(norm, x, x[0], np.nan, x), "epsilon"),
        (lambda: ops.norm_steps(norm, x, x[0], 0, frozen), "writable"),
        (lambda: ops.norm_steps(rope, x, x[0], 0, x), "is for rope, not norm"),
        (lambda: ops.norm_steps(foreign, x, x[0], 0, x), "needs sve9"),
        (lambda: ops.gate_steps(swiglu, x, x.astype(float), x), "not float64"),
        (lambda: ops.add_step(x[:, ::2], x[:, ::2]), "contiguous"),
        (lambda: ops.rope_steps(rope, heads, ops.rope_table(Rope(8), 2), Rope(8)), "head of 4"),
        (lambda: Rope(7), "even"),
        (lambda: Rope(8, pairing="neox"), "adjacent or halves"),
        (lambda: Rope(8, ext_factor=1), "original_context"),
        (lambda: Rope(8, frequency_factors=(1, 2)), "4 positive factors"),
        (lambda: ops.OpKernel("mine", "gelu", print), "no op named"),
        (lambda: ops.OpKernel("mine", "norm"), "needs a function"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    for call in (
        lambda: norm_graph(x, x, 0),
        lambda: rope_graph(heads, 0, Rope(8)),
        lambda: gate_graph("swiglu", x, x.T),
    ):
        with pytest.raises(BankmlError, match="not shapes"):
            call()

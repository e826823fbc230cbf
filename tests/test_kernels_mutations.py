"""The check on every format: right kernels pass it, and each of many small faults is caught."""

from dataclasses import dataclass
from functools import cached_property

import gguf.quants
import ml_dtypes
import numpy as np
import pytest

import bankml
from bankml.gguf import can_dequantise, dequantise, format_named
from bankml.gguf.formats import FORMATS_BY_ID
from bankml.matmul import conformance_cases
from bankml.matmul.conformance_oracle import error_shares
from bankml.matmul.generic import generic_kernel
from bankml.reference import ggml
from bankml_kernels.activations import FLOAT32, Q8
from bankml_kernels.blocks import read_scale
from bankml_kernels.matmul.bf16 import PAIRED
from bankml_kernels.matmul.summed import Q8_1, Q8_K

FORMATS = [format.name for format in FORMATS_BY_ID.values() if can_dequantise(format.name)]
IQ4_LEVELS = np.array(gguf.quants.IQ4_NL.kvalues, np.int8)


@dataclass(frozen=True)
class Layout:
    """From ggml-common.h, by hand: the check finds these for itself, and must not be asked."""

    scale_bytes: tuple[int, ...]  # the byte that holds each float factor's sign and high exponent bits
    code_byte: int  # its lowest bit belongs to a code
    extremes: tuple[float, float]  # the least and the largest mean of a block's weights, at factors of one
    exponent: int = 0x7C  # in those bytes


def fullest(grid):
    kind = getattr(gguf.quants, grid)
    kind.init_grid()
    return float(kind.grid.mean(axis=-1).max())


def either_sign(size):
    return -size, size


LAYOUTS = {
    "F32": Layout((3,), 2, (1, 1), 0x7F),
    "F16": Layout((1,), 0, (1, 1)),
    "BF16": Layout((1,), 0, (1, 1), 0x7F),
    "Q1_0": Layout((1,), 17, (-1, 1)),
    "Q2_0": Layout((1,), 17, (-1, 2)),
    "Q4_0": Layout((1,), 17, (-8, 7)),
    "Q4_1": Layout((1, 3), 19, (1, 16)),
    "Q5_0": Layout((1,), 21, (-16, 15)),
    "Q5_1": Layout((1, 3), 23, (1, 32)),
    "Q8_0": Layout((1,), 33, (-128, 127)),
    "Q2_K": Layout((81, 83), 79, (-15, 15 * 3)),
    "Q3_K": Layout((109,), 95, (31 * -4, -32 * -4)),
    "Q4_K": Layout((1, 3), 143, (-63, 63 * 15)),
    "Q5_K": Layout((1, 3), 175, (-63, 63 * 31)),
    "Q6_K": Layout((209,), 127, (127 * -32, -128 * -32)),
    "IQ1_S": Layout((1,), 33, either_sign(15 * 1.125)),
    "IQ1_M": Layout((55,), 31, either_sign(15 * 1.125), 0x70),
    "IQ2_XXS": Layout((1,), 58, either_sign(31 / 8 * fullest("IQ2_XXS"))),
    "IQ2_XS": Layout((1,), 64, either_sign(31 / 8 * fullest("IQ2_XS"))),
    "IQ2_S": Layout((1,), 33, either_sign(31 / 8 * fullest("IQ2_S"))),
    "IQ3_XXS": Layout((1,), 65, either_sign(31 / 4 * fullest("IQ3_XXS"))),
    "IQ3_S": Layout((1,), 65, either_sign(31 * fullest("IQ3_S"))),
    "IQ4_NL": Layout((1,), 17, (-127, 113)),
    "IQ4_XS": Layout((1,), 135, (31 * -127, -32 * -127)),
    "TQ1_0": Layout((53,), 47, (-1, 1)),
    "TQ2_0": Layout((65,), 63, (-1, 2)),
    "PQ2_0": Layout((1,), 33, (-1, 2)),
    "PTQ1_0": Layout((27,), 23, (-1, 1)),
    "MXFP4": Layout((0,), 16, (-6, 6), 0xFE),
    "NVFP4": Layout((0, 1, 2, 3), 35, (-6, 6), 0x78),
}


def activations_of(format):
    if not format_named(format).is_in_ggml:
        return Q8
    return {"Q8_0": Q8, "Q8_1": Q8_1, "Q8_K": Q8_K}.get(ggml.activation_format(format), FLOAT32)


class Product:
    """A right kernel in NumPy, on ggml's type of activations, and the ways in which one goes wrong."""

    def __init__(self, format, case):
        self.format, self.layout, self.activations = (
            format_named(format),
            LAYOUTS[format],
            activations_of(format),
        )
        self.blocks = case.blocks.reshape(len(case.blocks), -1, self.format.block_bytes)
        self.prepared, self.cols = self.activations.allocate(*case.x.shape), case.x.shape[1]
        self.activations.step(case.x, self.prepared).call()
        self.x = self.values(self.prepared.d) if self.activations.quantised else case.x.astype(float)

    def values(self, scales):
        return self.prepared.q * np.repeat(scales.astype(float), self.activations.span, axis=1)

    def decoded(self, blocks):
        return dequantise(blocks.reshape(len(blocks), -1), self.format.name).astype(float)

    @cached_property
    def weights(self):
        return self.decoded(self.blocks)

    @cached_property
    def correction(self):
        """With Q8_1, a block's min meets the activations' rounded sum."""
        if self.activations is not Q8_1:
            return 0
        mins = self.blocks[..., 2:4].copy().view(np.float16)[..., 0].astype(float)
        return (self.prepared.s - self.x.reshape(len(self.x), -1, 32).sum(axis=2)) @ mins.T

    def of(self, weights=None, x=None):
        return (self.x if x is None else x) @ (
            self.weights if weights is None else weights
        ).T + self.correction

    def one_by_one_in_float32(self):
        terms = self.x.astype(np.float32)[:, None] * self.weights.astype(np.float32)
        return terms.cumsum(axis=2, dtype=np.float32)[..., -1] + self.correction

    def with_scales(self, change):
        blocks, places = self.blocks.copy(), list(self.layout.scale_bytes)
        blocks[..., places] = change(blocks[..., places], self.layout.exponent)
        return self.of(self.decoded(blocks))

    def without(self, columns, when=True):
        x = self.x.copy()
        x[:, columns] *= not when
        return self.of(x=x)

    def with_a_wrong_code(self, when):
        weights, last = self.weights.copy(), self.blocks[:, -1:].copy()
        last[..., self.layout.code_byte] ^= when
        weights[:, -self.format.block_weights :] = self.decoded(last)
        return self.of(weights)

    def with_sums_that_stop_short_of(self, end):
        """As a narrow integer does, which holds the sums of any block but the most extreme."""
        weights = self.weights.reshape(len(self.weights), -1, self.format.block_weights)
        extreme = np.isclose(weights.mean(axis=2, keepdims=True), self.layout.extremes[end] / 64, rtol=1e-6)
        overflows = extreme.all(axis=1, keepdims=True) & (self.cols > 1000)
        return self.of(np.where(overflows, weights * 0.99, weights).reshape(self.weights.shape))

    def with_subnormal_scales_flushed(self):
        blocks, weights = self.blocks, self.weights.reshape(*self.blocks.shape[:2], -1)
        subnormal = blocks[..., self.layout.scale_bytes[0]] & self.layout.exponent == 0
        return self.of(np.where(subnormal[..., None], 0, weights).reshape(self.weights.shape))

    def with_the_largest_scales_halved(self):
        """Beyond 32,768, where a scale times two is no f16; or in the top octave of an 8-bit float."""
        size = max(map(abs, self.layout.extremes)) * (256 if self.format.name == "NVFP4" else 2**15)
        return self.of(np.where(np.abs(self.weights) >= size / 2, self.weights / 2, self.weights))


FAULTS = {
    "drops the last block from 1,536 columns": lambda p: p.without(
        np.s_[-p.format.block_weights :], p.cols >= 1536
    ),
    "drops one value of the longest rows": lambda p: p.without(np.s_[-1:], p.cols >= 28672),
    "drops the odd block of a long row": lambda p: p.without(
        np.s_[-p.format.block_weights :], p.cols > 4096 and p.blocks.shape[1] % 2
    ),
    "counts columns in 14 bits": lambda p: p.of(x=p.x[:, np.arange(p.cols) % 2**14]),
    "one wrong code in a short row": lambda p: p.with_a_wrong_code(p.cols <= 4096),
    "one wrong code in the longest rows": lambda p: p.with_a_wrong_code(p.cols >= 28672),
    "overflows on the least weights": lambda p: p.with_sums_that_stop_short_of(0),
    "overflows on the largest weights": lambda p: p.with_sums_that_stop_short_of(1),
    "flushes subnormal scales": Product.with_subnormal_scales_flushed,
    "overflows on the largest scales": Product.with_the_largest_scales_halved,
    "loses a scale's top bit": lambda p: p.with_scales(lambda byte, _: byte & 0x7F),
    "keeps its input in f16's range": lambda p: p.of(x=p.x.clip(-65504, 65504)),
    "repeats a batch's last token but one": lambda p: p.of(x=p.x[[*range(len(p.x) - 1), len(p.x) - 2]]),
    "is off by 1 in 10,000": lambda p: p.of() * 1.0001,
}


def faults_of(format):
    if format == "NVFP4":  # its scales have no sign
        return FAULTS | {"loses a scale's top bit": lambda p: p.with_scales(lambda byte, _: byte & 0x3F)}
    return FAULTS


@pytest.mark.parametrize("format", FORMATS)
def test_right_kernels_pass_and_every_fault_is_caught(format):
    uncaught, activations = dict(faults_of(format)), activations_of(format)
    for case in conformance_cases.cases(format, 1):
        product = Product(format, case)
        right = [product.of(), product.one_by_one_in_float32()]
        with np.errstate(all="ignore"):
            outs = np.array([*right, *(fault(product) for fault in uncaught.values())], np.float32)
        shares = error_shares(outs, case.blocks, format, case.x, activations).max(axis=(1, 2))
        assert shares[:2].max() <= 1, case.name
        uncaught = {
            name: uncaught[name] for name, share in zip(uncaught, shares[2:], strict=True) if share <= 1
        }
    assert list(uncaught) == []


@pytest.mark.parametrize("format", [name for name in FORMATS if format_named(name).is_in_ggml])
def test_ggmls_own_kernel_passes_wherever_it_is_finite(format):
    activations = PAIRED.activations if format == "BF16" else activations_of(format)
    for case in conformance_cases.cases(format, 1):
        # ggml rounds them for a lone token, and in a batch only on some CPUs.
        x = case.x.astype(ml_dtypes.bfloat16).astype(np.float32) if format == "BF16" else case.x
        out = ggml.mul_mat(case.blocks, format, x)
        shares = error_shares(out, case.blocks, format, x, activations)
        overflows = activations_of(format) is Q8_1 and case.name.startswith("large input")
        assert shares[np.isfinite(out) | (not overflows)].max(initial=0) <= 1, case.name


def test_every_format_gets_as_many_cases():
    assert len({sum(1 for _ in conformance_cases.cases(format, 1)) for format in FORMATS}) == 1


@pytest.mark.parametrize(
    ("format", "cols"), [("IQ4_NL", 32), ("IQ4_NL", 1536), ("Q2_K", 53248), ("F16", 577)]
)
def test_row_cases_have_that_length_and_the_generic_kernel_passes_them(format, cols):
    found = list(conformance_cases.row_cases(format, 1, cols))
    assert {case.x.shape for case in found} == {(1, cols), (13, cols)}
    for case in found:
        out = bankml.Linear(case.blocks, format, generic_kernel(format))(case.x)
        assert error_shares(out, case.blocks, format, case.x, FLOAT32).max() <= 1, case.name


@pytest.mark.parametrize("cols", [0, 48])
def test_row_cases_refuse_a_length_that_is_not_whole_blocks(cols):
    with pytest.raises(bankml.BankmlError, match=f"blocks of 32, not {cols}"):
        next(conformance_cases.row_cases("Q4_0", 1, cols))


def iq4_nl(narrow=False, drops_from=2**30):
    @bankml.kernel("IQ4_NL")
    def mine(weights, x, out):
        blocks = len(x.d) - (len(x.q) >= drops_from)
        for row in range(len(out)):
            total = np.float32(0)
            for block in range(blocks):
                exact = 0
                for half in range(2):
                    sixteen = 0
                    for i in range(16):
                        code = weights[row, 18 * block + 2 + i] >> 4 * half & 15
                        sixteen += IQ4_LEVELS[code] * x.q[32 * block + 16 * half + i]
                    exact += np.int16(sixteen) if narrow else sixteen
                total += read_scale(weights, row, 18 * block) * x.d[block] * np.float32(exact)
            out[row] = total

    return mine


@pytest.mark.slow
def test_a_right_iq4_nl_kernel_from_a_cell_passes():
    assert bankml.check(iq4_nl()).failures == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "complaint"), [({"narrow": True}, "extreme codes"), ({"drops_from": 1536}, "28672 columns")]
)
def test_a_wrong_iq4_nl_kernel_from_a_cell_fails(fault, complaint):
    assert any(complaint in failure for failure in bankml.check(iq4_nl(**fault)).failures)

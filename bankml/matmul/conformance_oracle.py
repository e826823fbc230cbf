"""What a kernel should give, in float64. Worked out here in NumPy, and not by the code under test."""

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf import Format, dequantise, format_named
from bankml.gguf.formats import record_of
from bankml.gguf.quants import float_type
from bankml.matmul.anatomy import factors_of
from bankml_kernels.activations import Activations
from bankml_kernels.blocks import SPAN
from bankml_kernels.formats.record import SUPERBLOCK
from bankml_kernels.matmul import bf16, w4a32

_ROUNDING = 2.0**-24
# Of the sum of absolute terms. Reordered float32 sums stay well inside it, and one wrong code does not.
TOLERANCE = 32 * _ROUNDING
_WEIGHTS_AT_A_TIME = 1 << 18


def error_shares(
    out: np.ndarray, blocks: np.ndarray, format: str, x: np.ndarray, activations: Activations
) -> np.ndarray:
    """Each output's error over its bound."""
    expected, bound = expected_product(blocks, format, x, activations)
    return np.nan_to_num(np.abs(out - expected) / bound, nan=np.inf, posinf=np.inf)


def expected_product(
    blocks: np.ndarray, format: str, x: np.ndarray, activations: Activations
) -> tuple[np.ndarray, np.ndarray]:
    """(tokens, rows) twice: the product, and how far from it float32 sums in any order may be."""
    layout, cols = format_named(format), x.shape[1]
    expected = np.zeros((len(x), len(blocks)))
    bound = np.full_like(expected, cols * float(np.finfo(np.float32).smallest_subnormal))
    step = max(1, _WEIGHTS_AT_A_TIME // cols)
    for part, values, sizes in _terms(blocks, layout, x, activations):
        for rows in (slice(first, first + step) for first in range(0, len(blocks), step)):
            weights = dequantise(part[rows], format).astype(np.float64).T
            total, absolute = values @ weights, sizes @ np.abs(weights, out=weights)
            # Terms of one sign can round the same way at every step, against a sum that only grows.
            # `alike` is 1 for those, and about 1 / cols where the signs are random.
            alike = np.divide(total, absolute, out=np.zeros_like(total), where=absolute > 0) ** 2
            expected[:, rows] += total
            if activations.scheme == bf16.SCHEME:
                bound[:, rows] += _flushed(sizes, weights)
            bound[:, rows] += (TOLERANCE + alike * cols / 2 * _ROUNDING) * absolute
    return expected, bound


def _flushed(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """What the CPU's BF16 product may lose of these sizes: it takes subnormal factors and sums for zero."""
    least = float(np.finfo(np.float32).smallest_normal)
    lost = (values * (values < least)) @ weights + values @ (weights * (weights < least))
    return np.asarray(lost + len(weights) * least)


def _terms(
    blocks: np.ndarray, format: Format, x: np.ndarray, activations: Activations
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The products that a kernel may sum apart: blocks, the values that they meet, and the sizes of those."""
    if activations.scheme == w4a32.SCHEME:
        codes, zero, scale = asymmetric(x)
        # The zero point meets a row's sum apart from the codes, so each is a term of its own.
        return [(blocks, (codes - zero) * scale, (np.abs(codes) + np.abs(zero)) * scale)]
    inputs = _inputs(x, activations)
    if not getattr(record_of(format), "has_mins", False):
        return [(blocks, inputs[0], np.abs(inputs[0]))]
    factors, each = factors_of(format), blocks.reshape(-1, format.block_bytes)
    parts = (factors.written(each, factors.read(each) * kept) for kept in np.eye(2))
    return [(part.reshape(blocks.shape), a, np.abs(a)) for part, a in zip(parts, inputs, strict=True)]


def asymmetric(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """KleidiAI's qai8dx, in its float32 steps: codes, and each token's zero point and scale, as float64."""
    low, high = x.min(axis=1, keepdims=True, initial=0), x.max(axis=1, keepdims=True, initial=0)
    factor = np.divide(255, high - low, out=np.ones_like(low), where=high - low > 1e-30)
    low, high, scaled = low * factor, high * factor, (x * factor).astype(np.float64)
    zero = np.rint(np.where((low - 128) + (high + 127) > 0, -128 - low, 127 - high).clip(-128, 127))
    codes = (np.trunc(scaled + np.copysign(0.5, scaled)) + zero).clip(-128, 127)
    return codes, zero.astype(np.float64), (1 / factor).astype(np.float64)


def _inputs(x: np.ndarray, activations: Activations) -> tuple[np.ndarray, np.ndarray]:
    """The values that meet the codes, and those that meet the offsets. Only in Q8_1 do they differ."""
    if not activations.quantised:
        return x.astype(np.float64), x.astype(np.float64)
    if activations.scheme == bf16.SCHEME:
        rounded = x.astype(float_type("bfloat16")).astype(np.float64)
        return rounded, rounded
    if activations.scheme not in ("Q8_0", "Q8_1", "Q8_K"):
        raise BankmlError(f"activations are Q8_0, Q8_1, Q8_K, BF16 or QA8DX, not {activations.scheme!r}")
    is_superblock = activations.scheme == "Q8_K"
    runs = x.reshape(-1, SUPERBLOCK if is_superblock else SPAN)
    largest = np.abs(runs).max(axis=1, keepdims=True)
    factor = np.divide(127, largest, out=np.zeros_like(largest), where=largest > 1e-30)
    codes = np.rint(runs * factor)
    if is_superblock:
        scale = np.divide(1, factor, out=np.zeros_like(factor), where=factor > 0)
    else:
        scale = _half_where_finite(largest / 127)
    values = (codes * scale.astype(np.float64)).reshape(x.shape)
    if activations.scheme != "Q8_1":
        return values, values
    # Offsets meet a block's sum, which is rounded apart from its values: here each stands for an equal share.
    sums = _half_where_finite(largest / 127 * codes.sum(axis=1, keepdims=True)).astype(np.float64)
    return values, np.repeat(sums / SPAN, SPAN, axis=1).reshape(x.shape)


def _half_where_finite(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    return np.where(np.isfinite(halves), halves, values)

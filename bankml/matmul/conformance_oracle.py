"""What a kernel should give, in float64. Worked out here in NumPy, and not by the code under test."""

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf import dequantise, format_named
from bankml_kernels import w4a32
from bankml_kernels.activations import Activations
from bankml_kernels.blocks import SPAN
from bankml_kernels.summed_activations import SUPERBLOCK

# Their blocks open with two f16s: one scales the codes, and the other an offset.
WITH_MINS = ("Q4_1", "Q5_1", "Q4_K", "Q5_K")
# Of the sum of absolute terms. Reordered float32 sums stay well inside it, and one wrong code does not.
TOLERANCE = 32 * 2.0**-24


def error_shares(
    out: np.ndarray, blocks: np.ndarray, format: str, x: np.ndarray, activations: Activations
) -> np.ndarray:
    """Each output's error over its bound."""
    expected, absolute_terms = expected_product(blocks, format, x, activations)
    bound = TOLERANCE * absolute_terms + np.finfo(np.float32).smallest_subnormal
    return np.nan_to_num(np.abs(out - expected) / bound, nan=np.inf, posinf=np.inf)


def expected_product(
    blocks: np.ndarray, format: str, x: np.ndarray, activations: Activations
) -> tuple[np.ndarray, np.ndarray]:
    """(tokens, rows) twice: the product, and the sum of its absolute terms."""
    if activations.scheme == w4a32.SCHEME:
        codes, zero, scale = asymmetric(x)
        weights = dequantise(blocks, format).astype(np.float64).T
        # The zero point meets a row's sum apart from the codes, so each is a term of its own.
        return (codes - zero) * scale @ weights, (np.abs(codes) + np.abs(zero)) * scale @ np.abs(weights)
    for_codes, for_offsets = _inputs(x, activations)
    terms = [(for_codes, blocks)]
    if format.upper() in WITH_MINS:
        terms = [
            (for_codes, _without_factor(blocks, format, 1)),
            (for_offsets, _without_factor(blocks, format, 0)),
        ]
    pairs = [(values, dequantise(part, format).astype(np.float64).T) for values, part in terms]
    return np.sum([a @ b for a, b in pairs], axis=0), np.sum(
        [np.abs(a) @ np.abs(b) for a, b in pairs], axis=0
    )


def asymmetric(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """KleidiAI's qai8dx, in its float32 steps: codes, and each token's zero point and scale, as float64."""
    low, high = x.min(axis=1, keepdims=True, initial=0), x.max(axis=1, keepdims=True, initial=0)
    factor = np.divide(255, high - low, out=np.ones_like(low), where=high - low > 1e-30)
    low, high, scaled = low * factor, high * factor, (x * factor).astype(np.float64)
    zero = np.rint(np.where((low - 128) + (high + 127) > 0, -128 - low, 127 - high).clip(-128, 127))
    codes = (np.trunc(scaled + np.copysign(0.5, scaled)) + zero).clip(-128, 127)
    return codes, zero.astype(np.float64), (1 / factor).astype(np.float64)


def _without_factor(blocks: np.ndarray, format: str, which: int) -> np.ndarray:
    cleared = blocks.copy()
    cleared.reshape(-1, format_named(format).block_bytes)[:, 2 * which : 2 * which + 2] = 0
    return cleared


def _inputs(x: np.ndarray, activations: Activations) -> tuple[np.ndarray, np.ndarray]:
    """The values that meet the codes, and those that meet the offsets. Only in Q8_1 do they differ."""
    if not activations.quantised:
        return x.astype(np.float64), x.astype(np.float64)
    if activations.scheme not in ("Q8_0", "Q8_1", "Q8_K"):
        raise BankmlError(f"activations are Q8_0, Q8_1, Q8_K or QA8DX, not {activations.scheme!r}")
    is_superblock = activations.scheme == "Q8_K"
    runs = x.reshape(-1, SUPERBLOCK if is_superblock else SPAN)
    largest = np.abs(runs).max(axis=1, keepdims=True)
    factor = np.divide(127, largest, out=np.zeros_like(largest), where=largest > 1e-30)
    codes = np.rint(runs * factor)
    if is_superblock:
        scale = np.divide(1, factor, out=np.zeros_like(factor), where=factor > 0)
    else:
        scale = (largest / 127).astype(np.float16)
    values = (codes * scale.astype(np.float64)).reshape(x.shape)
    if activations.scheme != "Q8_1":
        return values, values
    # Offsets meet a block's sum, which is rounded apart from its values: here each stands for an equal share.
    sums = (largest / 127 * codes.sum(axis=1, keepdims=True)).astype(np.float16).astype(np.float64)
    return values, np.repeat(sums / SPAN, SPAN, axis=1).reshape(x.shape)

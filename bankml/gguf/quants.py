"""Floats to blocks and back, with the same bytes and bits as ggml.

Every step is a float32 operation in the order of ggml's portable quantisers.
"""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from bankml.errors import BankmlError
from bankml.gguf.formats import format_named, record_of
from bankml_kernels.formats.decoding import dequantiser
from bankml_kernels.formats.record import Plain
from bankml_kernels.runtime.memory import frozen

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_CACHED_WEIGHTS = 1 << 16  # NumPy's temporaries stay in the L2 cache
_JUST_BELOW_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def quantise(values: Floats, format: str) -> Bytes:
    """(rows, cols) float32 to (rows, bytes a row), as `ggml_quantize_chunk` writes them."""
    kind = format_named(format)
    if kind.name not in _QUANTISERS:
        raise BankmlError(f"cannot quantise to {kind.name}; choose one of {', '.join(_QUANTISERS)}")
    values = np.ascontiguousarray(values, dtype=np.float32)
    if values.ndim != 2:
        raise BankmlError(f"values to quantise must have shape (rows, cols), not {values.shape}")
    out = np.empty((len(values), kind.row_bytes(values.shape[1])), np.uint8)
    source, target = values.reshape(-1, kind.block_weights), out.reshape(-1, kind.block_bytes)
    step = _CACHED_WEIGHTS // kind.block_weights
    with np.errstate(all="ignore"):
        for start in range(0, len(source), step):
            target[start : start + step] = _QUANTISERS[kind.name](source[start : start + step])
    return out


def dequantise(blocks: Bytes, format: str) -> Floats:
    """(rows, bytes a row) to a new (rows, cols) float32 array."""
    kind, record = format_named(format), record_of(format)
    if record is None:
        raise BankmlError(f"cannot dequantise {kind.name}")
    blocks = np.ascontiguousarray(blocks)
    if blocks.dtype != np.uint8 or blocks.ndim != 2 or blocks.shape[1] % kind.block_bytes:
        raise BankmlError(
            f"{kind.name} blocks must be uint8 (rows, a multiple of {kind.block_bytes} bytes), "
            f"not {blocks.dtype} {blocks.shape}"
        )
    if isinstance(record, Plain):
        return blocks.view(float_type(record.dtype)).astype(np.float32)
    out = np.empty((len(blocks), blocks.shape[1] // kind.block_bytes * kind.block_weights), np.float32)
    dequantiser(record)(frozen(blocks.reshape(-1, kind.block_bytes)), out.reshape(-1, kind.block_weights))
    return out


def can_dequantise(format: str) -> bool:
    return record_of(format) is not None


def float_type(name: str) -> Any:
    return getattr(ml_dtypes, name, None) or getattr(np, name)


def _q1_0(x: Floats) -> Bytes:
    # cumsum adds one by one, as ggml does; sum would add pairwise.
    scale = np.abs(x).cumsum(axis=1)[:, -1:] / np.float32(128)
    return _with_scale(scale, np.packbits(x >= 0, axis=1, bitorder="little"))


def _q2_0(x: Floats) -> Bytes:
    scale = np.abs(x).max(axis=1, keepdims=True)
    inverse = _inverse(scale)
    codes = _codes(_round_away(x * inverse) + 1, inverse)
    return _with_scale(
        scale, codes[:, 0::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6
    )


def _q4_0(x: Floats) -> Bytes:
    # The first of the largest magnitudes gives the sign. Adding zero turns -0.0 into ggml's +0.0.
    extreme = np.take_along_axis(x, np.abs(x).argmax(axis=1, keepdims=True), axis=1) + np.float32(0)
    scale = extreme / np.float32(-8)
    inverse = _inverse(scale)
    codes = np.minimum(_codes(x * inverse + np.float32(8.5), inverse), 15)
    return _with_scale(scale, codes[:, :16] | codes[:, 16:] << 4)


def _q8_0(x: Floats) -> Bytes:
    scale = np.abs(x).max(axis=1, keepdims=True) / np.float32(127)
    inverse = _inverse(scale)
    return _with_scale(scale, _codes(_round_away(x * inverse), inverse))


def _inverse(scale: Floats) -> Floats:
    return np.where(scale == 0, np.float32(0), np.float32(1) / scale)


def _round_away(x: Floats) -> Floats:
    """C's roundf. Adding a full half would carry 0.49999997 up to 1."""
    return np.trunc(x + np.copysign(_JUST_BELOW_HALF, x))


def _codes(scaled: Floats, inverse: Floats) -> Bytes:
    """Truncates. A scale too small to invert is stored as zero, and ggml on x86 then writes zero codes."""
    codes = scaled.astype(np.int8).view(np.uint8)
    codes[np.isinf(inverse[:, 0])] = 0
    return codes


def _with_scale(scale: Floats, codes: NDArray[np.integer]) -> Bytes:
    return np.concatenate([scale.astype("<f2").view(np.uint8), codes], axis=1)


_QUANTISERS: dict[str, Callable[[Floats], Bytes]] = {
    "F32": lambda x: x.view(np.uint8),
    "F16": lambda x: x.astype("<f2").view(np.uint8),
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q2_0": _q2_0,
    "Q1_0": _q1_0,
}

"""Floats to blocks and back, with the same bytes and bits as ggml.

Every step of the quantisers here is a float32 operation in the order of ggml's portable ones. ggml itself
quantises to its other types.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bankml import hooks
from bankml.errors import BankmlError
from bankml.gguf.declared_quants import declared_blocks, opaque_weights
from bankml.gguf.formats import Declared, Format, format_named, record_of
from bankml_kernels.formats.declared import Opaque
from bankml_kernels.formats.decoding import dequantiser
from bankml_kernels.formats.record import Coded, Plain
from bankml_kernels.runtime.memory import frozen

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

NEED_IMPORTANCE = "IQ1_S", "IQ2_XXS", "IQ2_XS"  # ggml aborts without one

_CACHED_WEIGHTS = 1 << 16  # NumPy's temporaries stay in the L2 cache
_SEARCHED_WEIGHTS, _GGML_WEIGHTS = 1 << 18, 1 << 15  # a thread's share at a time
_MAX_SEARCHED = 1e12  # a search sums squares in float32
_LEAST_IMPORTANCE = 1e-6  # of the largest. A group with none at all would have no best scale.
_SMALLEST_GROUP, _PLAIN_IMPORTANCE = 16, (1e-20, 1e12)
_JUST_BELOW_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def quantise(values: Floats, format: str | Format, importance: Floats | None = None) -> Bytes:
    """(rows, cols) float32 to (rows, bytes a row). ggml's types get `ggml_quantize_chunk`'s bytes.

    `importance` weights each column's squared error, as a row of llama.cpp's importance matrix does.
    """
    kind = format_named(format)
    if not can_dequantise(kind):
        raise BankmlError(f"cannot quantise to {kind.name}, which is not a format of weights")
    values = np.ascontiguousarray(values, dtype=np.float32)
    if values.ndim != 2:
        raise BankmlError(f"values to quantise must have shape (rows, cols), not {values.shape}")
    out = np.empty((len(values), kind.row_bytes(values.shape[1])), np.uint8)
    if importance is not None:
        importance = _checked_importance(importance, values.shape[1], kind.is_in_ggml)
    # Of the quantisers here, only Q4_0's has a weighted form in ggml.
    if kind.name not in _QUANTISERS or (importance is not None and kind.name == "Q4_0"):
        return _searched(values, kind, importance, out) if values.size else out
    source, target = values.reshape(-1, kind.block_weights), out.reshape(-1, kind.block_bytes)
    step = _CACHED_WEIGHTS // kind.block_weights
    with np.errstate(all="ignore"):
        for start in range(0, len(source), step):
            target[start : start + step] = _QUANTISERS[kind.name](source[start : start + step])
    return out


def _checked_importance(importance: Floats, cols: int, is_for_ggml: bool) -> Floats:
    given = np.asarray(importance)
    if given.shape != (cols,) or given.dtype.kind not in "fiub":
        raise BankmlError(
            f"importance must be a number for each of {cols} columns, not {given.dtype} {given.shape}"
        )
    if not (np.isfinite(given).all() and (given >= 0).all() and given.any()):
        raise BankmlError("importance must be finite, not negative, and not all zero")
    groups = np.maximum.reduceat(given, np.arange(0, cols, _SMALLEST_GROUP))
    if (
        is_for_ggml
        and _PLAIN_IMPORTANCE[0] <= float(groups.min()) <= float(groups.max()) <= _PLAIN_IMPORTANCE[1]
    ):
        return np.ascontiguousarray(given, np.float32)  # as llama-quantize passes it
    # By a power of two, which changes no rounding.
    scaled = np.ldexp(given.astype(np.float64), -np.frexp(float(given.max()))[1])
    return np.maximum(scaled, _LEAST_IMPORTANCE).astype(np.float32)


def _searched(values: Floats, kind: Format, importance: Floats | None, out: Bytes) -> Bytes:
    if not (largest := np.abs(values).max()) <= _MAX_SEARCHED:
        raise BankmlError(f"values to quantise to {kind.name} must be finite and at most {_MAX_SEARCHED:g}")
    if importance is None and kind.name in NEED_IMPORTANCE:
        raise BankmlError(f"ggml quantises to {kind.name} only with an importance for each column")
    step = max(1, (_GGML_WEIGHTS if kind.is_in_ggml else _SEARCHED_WEIGHTS) // values.shape[1])

    def fill(start: int) -> None:
        rows, target = values[start : start + step], out[start : start + step]
        if not isinstance(kind, Declared):
            target[:] = hooks.ggml_quantise(rows, kind.name, importance)
            return
        with np.errstate(all="ignore"):
            target[:] = declared_blocks(kind, rows, importance).reshape(target.shape)
        if not np.isfinite(dequantise(target, kind)).all():
            raise BankmlError(f"values of up to {largest:g} in size become NaN or infinity in {kind.name}")

    first, *others = range(0, len(values), step)
    fill(first)  # alone, as it may compile, or build ggml's grids
    if not others or getattr(kind, "quantiser", None):  # a user's function may not be safe on threads
        list(map(fill, others))
    else:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(fill, others))
    return out


def dequantise(blocks: Bytes, format: str | Format) -> Floats:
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
    source, target = blocks.reshape(-1, kind.block_bytes), out.reshape(-1, kind.block_weights)
    if isinstance(record, Coded):
        dequantiser(record)(frozen(source), target)
    elif isinstance(record, Opaque) and out.size:
        target[:] = opaque_weights(record, source)
    return out


def can_dequantise(format: str | Format) -> bool:
    return record_of(format) is not None


def float_type(name: str) -> Any:
    """ml_dtypes takes a second to import, so it waits until one of its types is wanted."""
    return getattr(np, name, None) or getattr(import_module("ml_dtypes"), name)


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


def _ptq1_0(x: Floats) -> Bytes:
    scale = np.abs(x).max(axis=1, keepdims=True)
    inverse = _inverse(scale)
    trits, parts = _codes(_round_away(x * inverse) + 1, inverse).astype(np.int32), []
    for first, last, run in (0, 80, 16), (80, 120, 8), (120, 128, 2):
        digits = trits[:, first:last].reshape(len(x), -1, run)
        number = (digits * np.array([81, 27, 9, 3, 1])[: digits.shape[1], None]).sum(axis=1)
        parts.append(((256 * number + 242) // 243).astype(np.uint8))
    return np.concatenate([*parts, scale.astype("<f2").view(np.uint8)], axis=1)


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
    "PQ2_0": _q2_0,
    "PTQ1_0": _ptq1_0,
}

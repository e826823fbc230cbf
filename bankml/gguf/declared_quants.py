"""Quantises to a declared format: by a search for its scales, or by the user's function, whose results are
checked."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf.declarations import ByLevels
from bankml.gguf.formats import Declared
from bankml_kernels.formats import search
from bankml_kernels.formats.declared import Opaque
from bankml_kernels.runtime.memory import frozen

Fields = dict[str, np.ndarray]  # codes and d, and those of scales, mins and dmin that the format has
_table_of = cache(search.table_of)
_LEAST_HALF = 2.0**-24


def declared_blocks(format: Declared, values: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
    """uint8 (blocks, bytes a block) from finite float32 (rows, cols), and an importance for each column."""
    layout, x = format.declaration, values.reshape(-1, format.block_weights)
    if format.quantiser is None:
        assert isinstance(layout, ByLevels)
        # As in ggml, a large weight's error counts for more. That raises the RMS error, and lowers the KL.
        squares = np.square(x)
        weights = np.sqrt(1 + squares / np.maximum(squares.mean(axis=1, keepdims=True), np.float32(1e-30)))
        if importance is not None:
            weights = weights.reshape(values.shape) * importance
        return _packed(layout, _searched(layout, x, weights))
    more = {}
    if importance is not None:
        if "importance" not in inspect.signature(format.quantiser).parameters:
            raise BankmlError(f"{format.name}'s quantise has no parameter named importance")
        more["importance"] = np.tile(importance, len(values)).reshape(x.shape)
    result = _called(format.name, "quantise", format.quantiser, x.copy(), **more)
    if isinstance(layout, ByLevels) and isinstance(result, Mapping):
        return _packed(layout, _checked_fields(layout, result, len(x)))
    if not _is_array(result, (len(x), format.block_bytes)) or result.dtype != np.uint8:
        fields = f", or a dict of {', '.join(_ranges(layout))}" if isinstance(layout, ByLevels) else ""
        raise BankmlError(
            f"for values of shape {x.shape}, {format.name}'s quantise must return uint8 "
            f"{(len(x), format.block_bytes)}{fields}; not {_described(result)}"
        )
    return result


def opaque_weights(record: Opaque, blocks: np.ndarray) -> np.ndarray:
    shape = len(blocks), record.block_weights
    result = _called(record.name, "dequantise", record.dequantise, blocks.copy())
    if not _is_array(result, shape) or result.dtype.kind not in "fiu":
        raise BankmlError(
            f"for blocks of shape {blocks.shape}, {record.name}'s dequantise must return numbers of shape "
            f"{shape}, not {_described(result)}"
        )
    return result


def _searched(layout: ByLevels, blocks: np.ndarray, importance: np.ndarray) -> Fields:
    """Each group gets its best scale and min. Those are then counted in the block's d and dmin."""
    x, w = (frozen(array.reshape(-1, layout.group)) for array in (blocks, importance))
    table, ranges = _table_of(layout.levels), _ranges(layout)
    scales, mins = np.zeros((2, len(x)))
    if layout.mins:
        search.fit_scales_and_mins(x, w, table, 0.0 if layout.scale_bits else -np.inf, scales, mins)
    else:
        search.fit_scales(x, w, table, scales)
    d, scale_counts = _counted(scales.reshape(len(blocks), -1), ranges.get("scales"))
    dmin, min_counts = _counted(mins.reshape(len(blocks), -1), ranges.get("mins"))
    pairs = list(product(scale_counts, min_counts))
    scales, mins = (np.stack(counts, axis=2) for counts in zip(*pairs, strict=True))
    steps, offsets = (
        (unit.astype(np.float32)[:, None, None] * counts).reshape(len(x), -1)
        for unit, counts in ((d, scales), (dmin, mins))
    )
    chosen, codes = np.empty(len(x), np.int64), np.empty(x.shape, np.uint8)
    search.choose(x, w, table, steps, offsets, chosen, codes)
    scales, mins = (counts.reshape(len(x), -1)[np.arange(len(x)), chosen] for counts in (scales, mins))
    return {"codes": codes, "scales": scales, "mins": mins, "d": d, "dmin": dmin}


def _counted(sizes: np.ndarray, ends: tuple[int, int] | None) -> tuple[np.ndarray, list[np.ndarray]]:
    """An f16 unit for each block, and the whole numbers of it on either side of (blocks, groups) `sizes`."""
    if ends is None:
        return sizes[:, 0].astype(np.float16), [np.ones(sizes.shape, np.float32)]
    largest = np.take_along_axis(sizes, np.abs(sizes).argmax(axis=1, keepdims=True), axis=1)
    exact = largest / max(ends, key=abs)
    # Rounding down among the subnormals would leave the largest far out of reach.
    unit = np.copysign(np.ceil(np.abs(exact) / _LEAST_HALF) * _LEAST_HALF, exact).astype(np.float16)
    below = np.floor(np.divide(sizes, unit, out=np.zeros_like(sizes), where=unit != 0))
    return unit[:, 0], [(below + up).clip(*ends).astype(np.float32) for up in (0, 1)]


def _ranges(layout: ByLevels) -> dict[str, Any]:
    """A block's fields in their order, each with its least and largest whole number, or None for an f16."""
    top = 1 << layout.scale_bits
    scales = (
        {"scales": (0, top - 1), "mins": (0, top - 1)}
        if layout.mins
        else {"scales": (-top // 2, top // 2 - 1)}
    )
    floats = dict.fromkeys(["d", "dmin"] if layout.mins else ["d"])
    return {"codes": (0, len(layout.levels) - 1)} | (scales if layout.scale_bits else {}) | floats


def _packed(layout: ByLevels, fields: Fields) -> np.ndarray:
    count, parts = len(fields["d"]), []
    for name, ends in _ranges(layout).items():
        if ends is None:
            parts.append(fields[name].astype("<f2").view(np.uint8))
            continue
        numbers = (fields[name].astype(np.int16).ravel() - ends[0]).astype(np.uint8)
        bits = layout.bits if name == "codes" else layout.scale_bits
        parts.append(np.empty(len(numbers) * bits // 8, np.uint8))
        search.pack_bits(numbers, bits, parts[-1])
    return np.hstack([part.reshape(count, -1) for part in parts])


def _checked_fields(layout: ByLevels, result: Mapping[str, Any], count: int) -> Fields:
    ranges, fields, whose = _ranges(layout), {}, f"{layout.name}'s quantise"
    if set(result) != set(ranges):
        raise BankmlError(f"{whose} must return {', '.join(ranges)}; not {', '.join(map(str, result))}")
    for name, ends in ranges.items():
        each = layout.block if name == "codes" else layout.block // layout.group if ends else 1
        array = result[name]
        fits = _is_array(array, (count, each)) or (each == 1 and _is_array(array, (count,)))
        if not fits or array.dtype.kind not in "fiub":
            raise BankmlError(f"{whose} must return {name} of shape {(count, each)}, not {_described(array)}")
        if ends and not ((array >= ends[0]) & (array <= ends[1]) & (array % 1 == 0)).all():
            raise BankmlError(
                f"{whose} must return {name} that are whole numbers from {ends[0]} to {ends[1]}; "
                f"they run from {array.min()} to {array.max()}"
            )
        fields[name] = array.ravel()
    return fields


def _called(name: str, job: str, function: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
    try:
        with np.errstate(all="ignore"):
            return function(*arguments, **more)
    except Exception as error:
        raise BankmlError(f"{name}'s {job} raised {type(error).__name__}: {error}") from error


def _is_array(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, np.ndarray) and value.shape == shape


def _described(value: Any) -> str:
    return f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__

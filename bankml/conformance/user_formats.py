"""`bankml.define_format`: a weight format from a cell."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from bankml.conformance.references import digest
from bankml.conformance.snapshot import Copier
from bankml.errors import BankmlError, errors_as, log
from bankml.gguf import formats, quants
from bankml.gguf.declarations import ByFunctions, ByLevels, check_sizes, sample_sums
from bankml.gguf.formats import Declared, Format
from bankml.text.checks import is_integer
from bankml_kernels.formats.record import centred, unsigned

_SAMPLE_WEIGHTS = 8192
_SAMPLE_SIZE = 0.05  # about that of trained weights


def define_format(
    name: str,
    *,
    block: int,
    bits: int | None = None,
    levels: Sequence[float] | np.ndarray | None = None,
    group: int | None = None,
    scale_bits: int = 0,
    mins: bool = False,
    block_bytes: int | None = None,
    quantise: Callable[..., Any] | None = None,
    dequantise: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Format:
    """Declares a format, whose name then works wherever one of ggml's does.

    With `bits`, a weight is `d * scale[group] * levels[code] - dmin * min[group]`, and it gets a quantiser
    and tuned kernels. Levels that are not whole numbers are scaled so that the largest is 127, and rounded.
    Any other format is declared by `block_bytes`, `quantise` and `dequantise`.

    `quantise` gets float32 (blocks, block), and returns uint8 (blocks, block_bytes). With `bits` it may
    return a dict of the fields instead: `codes`, `d`, and any `scales`, `mins` and `dmin`. `dequantise` does
    the reverse. Both are copied as they are now, with the helpers and arrays that they use.
    """
    with errors_as(f"cannot define {name!r:.40}", BankmlError):
        if not isinstance(name, str):
            raise BankmlError("its name must be text")
        _check_types(block=block, bits=bits, group=group, scale_bits=scale_bits, block_bytes=block_bytes)
        for job, function in ("quantise", quantise), ("dequantise", dequantise):
            if function is not None and not callable(function):
                raise BankmlError(f"{job} must be a function, not {function!r:.40}")
        if not isinstance(mins, bool | np.bool_):
            raise BankmlError("mins must be True or False")
        if bits is not None and block_bytes is None and dequantise is None:
            check_sizes(block := int(block), bits := int(bits))
            table = _whole_levels(name, levels, bits, mins)
            group = block if group is None else int(group)
            layout = ByLevels(name.upper(), block, bits, table, group, int(scale_bits), bool(mins))
            format = _by_levels(layout, quantise)
        elif bits is not None or (block_bytes and (levels is not None or group or scale_bits or mins)):
            raise BankmlError(
                "bits, levels, group, scale_bits and mins do not go with block_bytes or dequantise"
            )
        elif block_bytes is None or quantise is None or dequantise is None:
            raise BankmlError("give bits, or else all of block_bytes, quantise and dequantise")
        else:
            format = _by_functions(
                ByFunctions(name.upper(), int(block), int(block_bytes)), quantise, dequantise
            )
    formats.define(format)
    return format


def _check_types(**sizes: Any) -> None:
    for name, size in sizes.items():
        if not is_integer(size) and (size is not None or name in ("block", "scale_bits")):
            raise BankmlError(f"{name} must be a whole number, not {size!r:.40}")


def _whole_levels(name: str, levels: Any, bits: int, mins: bool) -> tuple[int, ...]:
    if levels is None:
        return unsigned(bits) if mins else centred(bits) if bits > 1 else (-1, 1)
    try:
        given = np.array(levels, np.float64)
    except (TypeError, ValueError, OverflowError):
        given = np.array(np.nan)
    if given.ndim != 1 or not np.isfinite(given).all():
        raise BankmlError(f"levels must be a list of finite numbers, not {levels!r:.60}")
    if (given % 1 == 0).all():
        return tuple(map(int, given))
    whole = tuple(map(int, np.rint(given / np.abs(given).max() * 127)))
    if len(set(whole)) < len(set(given)):
        raise BankmlError("kernels multiply int8, and some of these levels are too close to stay apart in it")
    log.warning("%s: the levels were scaled to int8, as %s", name.upper(), list(whole))
    return whole


def _by_levels(layout: ByLevels, quantise: Any) -> Declared:
    layout.check()
    if quantise is None:
        return formats.by_levels(layout)
    format = formats.by_levels(layout, _copies(quantise)[0], digest(quantise))
    _sample(format)
    return format


def _by_functions(sizes: ByFunctions, quantise: Any, dequantise: Any) -> Declared:
    sizes.check_sizes()
    digests = digest(quantise), digest(dequantise)
    quantise, dequantise = _copies(quantise, dequantise)
    blocks, weights = _sample(formats.by_functions(sizes, quantise, dequantise, digests))
    sampled = replace(sizes, sample=blocks.tobytes().hex(), sums=tuple(sample_sums(weights).tolist()))
    return formats.by_functions(sampled, quantise, dequantise, digests)


@global_compiler_lock
def _copies(*functions: Any) -> Any:
    """A later cell may edit what they use, and an engine must go on reading its weights as it did."""
    return Copier(allocates=True).copy(functions)


def _sample(format: Declared) -> tuple[np.ndarray, np.ndarray]:
    """Some blocks and their weights, so that functions which cannot work are refused at once."""
    shape = max(3, _SAMPLE_WEIGHTS // format.block_weights), format.block_weights
    values = np.random.default_rng(0).normal(0, _SAMPLE_SIZE, shape).astype(np.float32)
    values[-1] = 0
    blocks = quants.quantise(values, format)
    weights = quants.dequantise(blocks, format)
    # A likeness, and not an error, as a format may be made for weights of another size.
    if not (weights * values).sum() > 0.1 * np.linalg.norm(weights) * np.linalg.norm(values):
        raise BankmlError("what its quantise writes does not read back as anything like the weights")
    return blocks, weights

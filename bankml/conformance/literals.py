"""Numbers, text and arrays as Python that gives them back to the bit, and the layout of long lines."""

import base64
import json
import math
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

from bankml.conformance.refusals import RefusedError

PLAIN = bool, int, float, complex, str, bytes, range, slice, type(None), type(...)
MAX_ARRAY_BYTES = 8 << 20
_MAX_LISTED = 4096  # values; nobody reads more
_WIDTH = 100


def plain(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'{"-" * (math.copysign(1, value) < 0)}float("{abs(value)}")'
    if isinstance(value, complex):
        return f"complex({plain(value.real)}, {plain(value.imag)})"
    return (
        json.dumps(value, ensure_ascii=False)
        if isinstance(value, str) and value.isprintable()
        else repr(value)
    )


def enclosed(opening: str, items: Iterable[str], closing: str) -> str:
    """On one line if it fits. Otherwise short items fill lines, and long ones get a line each."""
    items = list(items)
    if len(line := f"{opening}{', '.join(items)}{closing}") <= _WIDTH and "\n" not in line:
        return line
    if any(" " in item or "=" in item for item in items):
        body = "\n".join(f"{item}," for item in items)
    else:
        body = textwrap.fill(", ".join(items) + ",", _WIDTH, break_long_words=False, break_on_hyphens=False)
    return f"{opening}\n{textwrap.indent(body, '    ')}\n{closing.lstrip(',')}"


def dtype_text(dtype: np.dtype, numpy: str) -> str:
    """What `np.dtype` takes. `numpy` is the name that NumPy is imported under."""
    if dtype.hasobject:
        raise RefusedError("an array of Python objects")
    if dtype.kind in "biufc" and dtype.isnative and hasattr(np, dtype.name):
        return f"{numpy}.{dtype.name}"
    if dtype.isbuiltin == 2:
        raise RefusedError(f"of {dtype}, which is not one of NumPy's own types. Keep its bits as integers")
    return repr(dtype).replace("dtype", f"{numpy}.dtype", 1)


def array_text(value: np.ndarray | np.generic, numpy: str) -> str:
    array, dtype = np.asarray(value), dtype_text(value.dtype, numpy)
    if array.nbytes > MAX_ARRAY_BYTES:
        raise RefusedError(f"an array of {array.nbytes:,} bytes, and the most is {MAX_ARRAY_BYTES >> 20} MiB")
    if _survives_listing(array):
        if isinstance(value, np.generic):
            return f"{dtype}({_listed(value)})"
        text = enclosed(f"{numpy}.array(", [_listed(array), dtype], ")")
    else:
        lines = "\n".join(
            f'    "{line}"' for line in base64.encodebytes(array.tobytes()).decode().split() or [""]
        )
        decoded = f'__import__("base64").b64decode(\n{lines}\n)'
        text = enclosed(f"{numpy}.frombuffer(", [decoded, dtype], f").reshape({array.shape}).copy()")
    if isinstance(value, np.generic):
        return f"{text}[()]"
    return f'{text}.copy("F")' if np.isfortran(array) else text


def _survives_listing(array: np.ndarray) -> bool:
    """A NaN may carry bits that its name does not."""
    if array.dtype.kind not in "biuf" or array.itemsize > 8 or not 0 < array.size <= _MAX_LISTED:
        return False
    numbers = [float(_number(each)) if array.dtype.kind == "f" else each for each in array.flat]
    return np.array(numbers, array.dtype).tobytes() == array.tobytes()


def _number(value: Any) -> str:
    """The fewest digits for its own width."""
    return str(value) if np.isfinite(value) or value.dtype.kind != "f" else repr(float(value))


def _listed(array: Any) -> str:
    if array.ndim:
        return enclosed("[", map(_listed, array), "]")
    return _number(array[()]) if np.isfinite(array) else plain(float(array))

"""The pinned llama.cpp's saved form of one sequence's KV cache, which is the quick way to fill that cache."""

import struct

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf import quantise
from bankml.gguf.formats import FORMATS_BY_ID

_HEAD = struct.Struct("=Ii")  # magic and sequence
_CACHE = struct.Struct("=II")  # streams and cells
_CELL = struct.Struct("=iI")  # position, and how many sequences hold it. Then which, after any `_PLACE`.
_PLACE = struct.Struct("=iii")  # where RoPE has several axes: two more positions, and the token
_LAYOUT = struct.Struct("=IIII")  # whether values are transposed, layers, and two rotations
_TENSOR = struct.Struct("=iQ")  # type and bytes a cell; each layer's keys follow one, then its values
_RECURRENT = struct.Struct("=Ii")  # cells, and the position of the one; a hybrid's other states follow
_BLOCK = 32  # of a quantised cache
_UNKNOWN = "llama.cpp keeps this model's KV cache in a form that bankml cannot fill"


def stretched_state(
    one_token: bytes, cells: int, halves: np.ndarray, is_hybrid: bool, window: int, has_axes: bool
) -> np.ndarray:
    """From the state after one token, uint8 for `cells` tokens whose keys and values repeat `halves`.

    The layers that have a `window` keep a second cache.
    """
    pieces, start = [one_token[: _HEAD.size]], _HEAD.size
    for first in [0, max(0, cells - window)][: 1 + bool(window)]:
        start = _stretch_cache(one_token, start, range(first, cells), halves, has_axes, pieces)
    if is_hybrid and _RECURRENT.unpack_from(one_token, start) == (1, 0):
        pieces += [_RECURRENT.pack(1, cells - 1), one_token[start + _RECURRENT.size :]]
    elif start != len(one_token):
        raise BankmlError(_UNKNOWN)
    return np.frombuffer(b"".join(pieces), np.uint8)


def _stretch_cache(
    one_token: bytes, start: int, positions: range, halves: np.ndarray, has_axes: bool, pieces: list[bytes]
) -> int:
    """Adds to `pieces`, and returns where the cache ends in `one_token`."""
    layout = start + _CACHE.size + _CELL.size + _PLACE.size * has_axes + 4
    transposed, layers, *_ = _LAYOUT.unpack_from(one_token, layout)
    if _CACHE.unpack_from(one_token, start) != (1, 1) or transposed:
        raise BankmlError(_UNKNOWN)
    sequence, start = one_token[layout - 4 : layout], layout + _LAYOUT.size
    pieces.append(_CACHE.pack(1, len(positions)))
    pieces += (_CELL.pack(at, 1) + _PLACE.pack(at, at, 0) * has_axes + sequence for at in positions)
    pieces.append(one_token[layout:start])
    rows: dict[int, bytes] = {}
    for _ in range(2 * layers):
        type_id, row_bytes = _TENSOR.unpack_from(one_token, start)
        if row_bytes not in rows:
            values = np.resize(halves, (1, _BLOCK * len(halves))).view(np.float16).astype(np.float32)
            blocks = quantise(values, FORMATS_BY_ID[type_id])
            rows[row_bytes] = np.resize(blocks, len(positions) * row_bytes).tobytes()
        pieces += [_TENSOR.pack(type_id, row_bytes), rows[row_bytes]]
        start += _TENSOR.size + row_bytes
    return start

"""The pinned llama.cpp's saved form of one sequence's KV cache, which is the quick way to fill that cache."""

import struct

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf import quantise
from bankml.gguf.formats import FORMATS_BY_ID

_HEAD = struct.Struct("=IiII")  # magic, sequence, streams, cells
_CELL = struct.Struct("=iIi")  # position, how many sequences hold it, and which
_LAYOUT = struct.Struct("=IIII")  # whether values are transposed, layers, and two rotations
_TENSOR = struct.Struct("=iQ")  # type and bytes a cell; each layer's keys follow one, then its values
_RECURRENT = struct.Struct("=Ii")  # cells, and the position of the one; a hybrid's other states follow
_BLOCK = 32  # of a quantised cache
_UNKNOWN = "llama.cpp keeps this model's KV cache in a form that bankml cannot fill"


def stretched_state(one_token: bytes, cells: int, halves: np.ndarray, is_hybrid: bool) -> np.ndarray:
    """From the state after one token, uint8 for `cells` tokens whose keys and values repeat `halves`."""
    magic, sequence, streams, count = _HEAD.unpack_from(one_token)
    start = _HEAD.size + _CELL.size
    transposed, layers, *_ = _LAYOUT.unpack_from(one_token, start)
    if (streams, count, transposed) != (1, 1, 0):
        raise BankmlError(_UNKNOWN)
    pieces = [
        _HEAD.pack(magic, sequence, streams, cells),
        b"".join(_CELL.pack(position, 1, sequence) for position in range(cells)),
        one_token[start : start + _LAYOUT.size],
    ]
    start += _LAYOUT.size
    rows: dict[int, bytes] = {}
    for _ in range(2 * layers):
        type_id, row_bytes = _TENSOR.unpack_from(one_token, start)
        if row_bytes not in rows:
            values = np.resize(halves, (1, _BLOCK * len(halves))).view(np.float16).astype(np.float32)
            rows[row_bytes] = np.resize(quantise(values, FORMATS_BY_ID[type_id]), cells * row_bytes).tobytes()
        pieces += [_TENSOR.pack(type_id, row_bytes), rows[row_bytes]]
        start += _TENSOR.size + row_bytes
    if is_hybrid and _RECURRENT.unpack_from(one_token, start) == (1, 0):
        pieces += [_RECURRENT.pack(1, cells - 1), one_token[start + _RECURRENT.size :]]
    elif start != len(one_token):
        raise BankmlError(_UNKNOWN)
    return np.frombuffer(b"".join(pieces), np.uint8)

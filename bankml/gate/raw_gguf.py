"""GGUF files built byte by byte, so that they can be wrong in ways that the writer would refuse."""

import struct
from collections.abc import Sequence
from math import prod
from typing import Any

UINT16, UINT32, INT32, FLOAT32, STRING, ARRAY, UINT64 = 2, 4, 5, 6, 8, 9, 10
F32, Q8_0, Q2_0 = 0, 8, 42
_BLOCKS = {F32: (1, 4), Q8_0: (32, 34), Q2_0: (64, 18)}
_CODES = {UINT16: "H", UINT32: "I", INT32: "i", FLOAT32: "f", UINT64: "Q"}


def string(text: str | bytes) -> bytes:
    raw = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(raw)) + raw


def key(name: str | bytes, value: Any, kind: int | None = None) -> bytes:
    kind = kind or (STRING if isinstance(value, str | bytes) else UINT32)
    encode: Any = string if kind == STRING else struct.Struct("<" + _CODES[kind]).pack
    if isinstance(value, list):
        return string(name) + struct.pack("<IIQ", ARRAY, kind, len(value)) + b"".join(map(encode, value))
    return string(name) + struct.pack("<I", kind) + encode(value)


TENSORS = (("a.weight", (16, 128), Q2_0), ("b.weight", (3, 64), Q8_0), ("c.weight", (5,), F32))


def raw_gguf(
    keys: Sequence[bytes] = (),
    tensors: Sequence[tuple[str, tuple[int, ...], int]] = TENSORS,
    *,
    version: int = 3,
    alignment: int = 32,
    offsets: Sequence[int] | None = None,
    blocks: dict[int, tuple[int, int]] | None = None,
) -> bytes:
    """`tensors` are (name, NumPy shape, type id). Every byte of tensor i is i + 1; the last is not padded."""
    entries, data = b"", b""
    for index, (name, shape, type_id) in enumerate(tensors):
        data += bytes(-len(data) % alignment)
        offset = offsets[index] if offsets else len(data)
        entries += string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset)
        weights, nbytes = (_BLOCKS | (blocks or {})).get(type_id, (1, 1))
        data += bytes([index + 1]) * min(prod(shape) // weights * nbytes, 1 << 20)
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join(keys) + entries
    return header + bytes(-len(header) % alignment if tensors else 0) + data

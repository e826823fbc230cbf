"""The blocks that conformance cases are made of. They follow from a format's record; none is named here."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import product
from typing import Any

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf import Format, quantise
from bankml.gguf.fields import Bits, bits_of, levels_by_code
from bankml.gguf.formats import record_of
from bankml.gguf.quants import float_type
from bankml_kernels.formats.declared import Opaque
from bankml_kernels.formats.record import Coded, Plain

_PLAIN_FACTOR = 2.0**-6
_QUANTISED_WEIGHTS = 1 << 16  # a user's quantiser may be slow


@dataclass(frozen=True, eq=False)
class Factors:
    """The floats in a block that its weights are proportional to: each `d`, and then `dmin`.

    A float format has no `fields`, as its one factor is the weight.
    """

    dtype: Any
    fields: tuple[Bits, ...] = ()

    def __len__(self) -> int:
        return sum(map(len, self.fields)) or 1

    def read(self, blocks: np.ndarray) -> np.ndarray:
        """(blocks, factors), of `dtype`."""
        return np.hstack([bits.read(blocks) for bits in self.fields]).astype(self._stored).view(self.dtype)

    def written(self, blocks: np.ndarray, values: Any) -> np.ndarray:
        """A copy of uint8 (blocks, bytes a block) with the factors nearest to `values`."""
        values = np.broadcast_to(values, (len(blocks), len(self)))
        if np.dtype(self.dtype).itemsize == 1:  # ggml's 8-bit scales have no sign, and one type has no zero
            least = float(np.zeros(1, np.uint8).view(self.dtype)[0])
            values = np.maximum(np.abs(values), least)
        floats, result = np.ascontiguousarray(values, self.dtype), blocks.copy()
        if not self.fields:
            return floats.view(np.uint8)
        parts = np.hsplit(floats.view(self._stored), len(self.fields))
        for bits, numbers in zip(self.fields, parts, strict=True):
            bits.write(result, numbers)
        return result

    @property
    def _stored(self) -> str:
        return f"u{np.dtype(self.dtype).itemsize}"


def is_opaque(format: Format) -> bool:
    """Then it has no factors, and only its quantiser knows which bytes are blocks."""
    return isinstance(record_of(format), Opaque)


@cache
def factors_of(format: Format) -> Factors:
    record = record_of(format)
    if isinstance(record, Plain):
        return Factors(float_type(record.dtype))
    if not isinstance(record, Coded):
        raise BankmlError(f"cannot check {format.name} kernels: it is not a format of weights")
    fields = (bits_of(record, field) for field in (record.d, record.dmin) if field.bits)
    # As they are stored: a record negates an offset that the file adds.
    return Factors(float_type(record.d_type), tuple(replace(f, flipped=(0,) * len(f)) for f in fields))


@lru_cache(maxsize=64)
def quantised_noise(format: Format, size: float) -> np.ndarray:
    """uint8 (many, bytes a block), from normal weights of about this size."""
    shape = _QUANTISED_WEIGHTS // format.block_weights, format.block_weights
    return quantise(np.random.default_rng(0).normal(0, size, shape).astype(np.float32), format)


@cache
def extreme_blocks(format: Format) -> np.ndarray:
    """uint8 (a few, bytes a block): no bits set, all set, and either end of the codes, scales and mins."""
    record = record_of(format)
    if is_opaque(format):
        return quantise(np.repeat(np.array([[1], [-1]], np.float32), format.block_weights, axis=1), format)
    # These two are already the ends of base 3 codes, and of a grid's signs.
    found = [starts := np.repeat(np.array([[0x00], [0xFF]], np.uint8), format.block_bytes, axis=1)]
    if isinstance(record, Coded):
        sums = levels_by_code(record).sum(axis=1)
        ends = {field: (0, (1 << field.bits) - 1) for field in (record.scales, record.mins) if field.bits}
        ends |= {} if record.is_base_3 else {record.codes: (sums.argmin(), sums.argmax())}
        for numbers in product(*ends.values()):
            found.append(starts.copy())
            for field, number in zip(ends, numbers, strict=True):
                bits_of(record, field).write(found[-1], number)
    blocks = np.unique(factors_of(format).written(np.concatenate(found), _PLAIN_FACTOR), axis=0)
    blocks.flags.writeable = False
    return blocks

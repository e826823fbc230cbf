"""Random blocks of any format, whose weights have a mean of about zero and a given size.

They are random bytes under a chosen `d`. Quantising would take minutes for a large model.
"""

import math
from collections.abc import Iterator

import numpy as np

from bankml.gguf.fields import bits_of, levels_by_code
from bankml.gguf.formats import Format, record_of
from bankml.gguf.quants import Bytes, float_type, quantise
from bankml.gguf.writer import row_ranges
from bankml_kernels.formats.record import Coded, Field, Plain

_EVEN = np.linspace(-1, 1, 1 << 16)
_TERNARY_LEVELS, _TERNARY_RMS = (-1, 0, 1, 2), math.sqrt(0.5)
_LOW_BITS = np.uint64(0x5555_5555_5555_5555)
_QUANTISED_WEIGHTS = 1 << 16
# Reports name models by hash, so these types keep the sizes and the touches that they were first drawn with.
_PINNED_RMS = {"Q5_0": 9.25, "Q8_0": 73.9, "Q4_K": 4.61 * 48.4, "Q6_K": 18.5 * 97.8}


def random_matrix(
    bits: np.random.PCG64, shape: tuple[int, ...], format: Format, rms: float, ternary: bool
) -> Iterator[Bytes]:
    """With `ternary`, a format of the levels -1, 0, 1 and 2 leaves out the last."""
    record = record_of(format)
    ternary = ternary and isinstance(record, Coded) and record.levels == _TERNARY_LEVELS
    table = _table(bits, format, rms, ternary)
    for start, stop in row_ranges(shape):
        nbytes = (stop - start) * format.row_bytes(shape[-1])
        if not isinstance(record, Coded | Plain):
            yield table[bits.random_raw(nbytes // format.block_bytes) % len(table)]
            continue
        words = bits.random_raw(-(-nbytes // 8))
        if ternary:
            words &= ~((words & _LOW_BITS) << np.uint64(1))  # code 3 becomes code 1, a zero
        blocks = words.view(np.uint8)[:nbytes].reshape(-1, format.block_bytes)
        if isinstance(record, Plain):
            yield table.take(blocks.view("<u2")[:, 0]).view(np.uint8)
        else:
            yield _scaled(record, blocks, table)


def _table(bits: np.random.PCG64, format: Format, rms: float, ternary: bool) -> np.ndarray:
    """What a random number picks from: floats, the bits of a `d`, or the blocks of the user's quantiser."""
    record = record_of(format)
    if isinstance(record, Plain):
        return (_EVEN * math.sqrt(3) * rms).astype(float_type(record.dtype))
    if not isinstance(record, Coded):
        picks = bits.random_raw((_QUANTISED_WEIGHTS // format.block_weights, format.block_weights)) >> 48
        return quantise((_EVEN[picks] * math.sqrt(3) * rms).astype(np.float32), format)
    levels = levels_by_code(record)
    spread = levels.std() if record.has_mins else _rms(levels)
    code_rms = _TERNARY_RMS if ternary else spread
    unit = _PINNED_RMS.get(record.name) or code_rms * _rms(_numbers(record.scales)) * record.d_unit
    if record.d.bits == 8:
        return _coarse_table(record, rms / unit)
    scales = (1 + 0.25 * _EVEN) * rms / unit
    is_balanced = record.has_mins or record.signs.bits or record.scales.offset < 0 or record.name == "Q8_0"
    if levels.mean() and not (is_balanced or ternary):
        scales[1::2] *= -1  # these codes are lopsided; signed scales keep the weights' mean at zero
    return scales.astype("<f2").view("<u2")


def _coarse_table(record: Coded, wanted: float) -> np.ndarray:
    """The 8-bit floats on either side, in the shares that give the mean square."""
    sizes = np.arange(256, dtype=np.uint8).view(float_type(record.d_type)).astype(np.float64)
    below = np.flatnonzero(sizes > wanted)[0] - 1
    share = (wanted**2 - sizes[below] ** 2) / (sizes[below + 1] ** 2 - sizes[below] ** 2)
    return below + (np.arange(256) < 256 * share)


def _scaled(record: Coded, blocks: Bytes, table: np.ndarray) -> Bytes:
    if record.name == "Q8_0":
        codes = blocks.view(np.int8)
        codes += codes == -128  # no quantiser writes it
    d = table.take(bits_of(record, record.d).read(blocks))
    bits_of(record, record.d).write(blocks, d)
    if record.name == "Q6_K":
        scales = blocks[:, 192:208]
        scales[:] = scales & 0xBF | ~scales >> 1 & 0x40  # of either sign, and at least 64 in size
    elif record.name == "Q4_K":  # scales from 32 to 63, and mins that share all but their two lowest bits
        _, scales, mins, nibbles = blocks.view("<u4").T[:4]
        scales |= 0xA0A0A0A0
        mins[:] = scales & 0xFCFCFCFC | mins & 0x03030303
        nibbles[:] = nibbles & 0x3F3F3F3F | nibbles << 4 & 0xC0C0C0C0
    elif record.mins.bits:
        bits_of(record, record.mins).write(blocks, bits_of(record, record.scales).read(blocks))
    if record.has_mins:  # each min is its scale, so this takes the mean level away
        dmin = float(np.mean(record.levels)) * d.view("<f2")
        bits_of(record, record.dmin).write(blocks, dmin.view("<u2"))
    return blocks


def _numbers(field: Field) -> np.ndarray:
    return field.step * np.arange(1 << field.bits) + field.offset


def _rms(numbers: np.ndarray) -> float:
    return math.sqrt(np.square(numbers).mean())

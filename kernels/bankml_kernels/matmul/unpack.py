"""From a record's tile to the operands of the int8 dot product."""

from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from bankml_kernels.blocks import SPAN
from bankml_kernels.formats.decoding import float_decoder, group_of
from bankml_kernels.formats.record import SUPERBLOCK
from bankml_kernels.matmul.dot import EACH_BYTE, QUAD, int8_dot
from bankml_kernels.matmul.grid_lookup import GridLookup, grid_lookup
from bankml_kernels.matmul.planes import TRITS, Piece, Planes, Quads
from bankml_kernels.runtime.cpu import InstructionSet
from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import (
    Vec,
    Vector,
    Vectors,
    absolute,
    bitcast,
    convert,
    interleave,
    load,
    load_repeated,
    lookup_bytes,
    pin,
    splat,
    unrolled,
)

_TRANSPOSE = np.arange(16, dtype=np.uint8).reshape(4, 4).T.flatten()
_NOTHING = 0x80  # as a byte's place, for `lookup_bytes`
_LONGEST_RUN = 128


class Sums(NamedTuple):
    """How a block's products are added up. The lengths are in weights, and each divides the chunk."""

    chunk: int  # shares a weight's float and an activation's, so is summed wholly in integers
    group: int  # shares a min
    run: int  # shares a scale, and fits one partial sum
    zero: int  # what is added to a level, to make it an operand
    digits: int  # 2 where products would saturate 16 bits, so activations are taken a nibble at a time


class State(NamedTuple):
    """What readers keep from one call to the next. LLVM would load and unpack it again after every `pin`."""

    held: Vectors  # a word of codes, and a quad of scales
    places: Vectors  # in memory: what a `GridLookup` keeps


class Operands(NamedTuple):
    """Each is `read(source, at, ...)`. The first four give an i32 lane for each row of the block at `at`."""

    codes: Callable[..., Vector]  # (quad, state), in order
    scale: Callable[..., Vector]  # (run, state), in order
    mins: Callable[..., Vector]  # (chunk, pair): two, of 16 bits each
    factor: Callable[..., Vector]  # (chunk, which): the bits of d, or with 1 of dmin, as float32
    start: Callable[..., None]  # (state), before a block's first quad
    places: int


def sums_of(planes: Planes, isa: InstructionSet) -> Sums:
    format, lowest, highest = planes.format, min(planes.levels), max(planes.levels)
    chunk = gcd(format.d.span, SUPERBLOCK if format.activations == "Q8_K" else SPAN)
    shared, zero = gcd(chunk, group_of(format)), max(0, -lowest)
    sums = Sums(chunk, gcd(shared, SPAN), gcd(shared, SPAN), zero, 1)
    if isa.has_sdot:  # its operands are signed, so only codes that need no table are worth a bias
        is_plain = _are_consecutive(planes.levels) and highest + zero < 128
        return sums._replace(zero=zero if is_plain else -128 * (highest > 127))
    if isa.has_vnni:
        return sums
    # A partial sum starts at its bias and may wrap around, so only its last value has to fit 16 bits.
    quads = 2**15 // (2 * 127 * max(zero, highest, 1))
    if quads < 2 or highest + zero > 128:
        return sums._replace(zero=zero + -zero % 16, digits=2)
    return sums._replace(run=gcd(shared, _LONGEST_RUN, QUAD << quads.bit_length() - 1))


def tile_operands(planes: Planes, isa: InstructionSet, sums: Sums) -> Operands:
    scale, mins = _scale_readers(planes, isa, sums)
    grid = None if planes.format.grid is None else grid_lookup(planes.format, isa)
    codes, factor = _operand_reader(planes, isa.rows, sums, grid), _factor_reader(planes, isa.rows, sums)
    start, places = _starter(planes, isa.rows, grid) if grid else (_no_start, 1)
    return Operands(codes, scale, mins, factor, start, places)


def _are_consecutive(levels: Any) -> bool:
    return bool((np.diff(levels) == 1).all())


@inline
def _moved(word: Vector, source: int, target: int, count: int) -> Vector:
    """In each byte, `count` bits from bit `source` go to bit `target`, and the rest are cleared."""
    mask = ((1 << count) - 1 << target) * EACH_BYTE
    return word >> max(source - target, 0) << max(target - source, 0) & mask


def _quad_reader(quads: Quads, rows: int) -> Callable[..., Vector]:
    period = quads.period() if quads.bits else [[]]
    most, length, words = max(1, *map(len, period)), len(period), Vec("u32", rows)
    pieces = np.array([some + [Piece(0, 0, 0, 0)] * (most - len(some)) for some in period])
    first, period_bytes = quads.at, length * quads.bits // 2

    @inline
    def read(weights: np.ndarray, at: int, quad: int, _: Any = None) -> Vector:
        value, start = splat(words, 0), at + rows * (first + quad // length * period_bytes)
        for i in unrolled(most):
            piece = pieces[quad % length, i]
            value |= _moved(load(words, weights, start + 4 * rows * piece[0]), piece[1], piece[2], piece[3])
        return value

    return read


def _trit_reader(planes: Planes, rows: int) -> Callable[..., Vector]:
    """A byte is a fraction, less a half. A trit is which third it lies in, and tripling brings the next."""
    words, signed, first = Vec("u32", rows), Vec("i8", 4 * rows), planes.codes.at

    @inline
    def read(weights: np.ndarray, at: int, quad: int, state: State) -> Vector:
        if quad % TRITS:
            fraction = bitcast(signed, state.held[0])
            fraction = pin(pin(fraction + fraction) + fraction)
        else:
            fraction = load(signed, weights, at + rows * (first + 4 * (quad // TRITS)))
        state.held[0] = bitcast(words, fraction)
        return bitcast(words, absolute(pin((fraction > -43) + (fraction > 42))))

    return read


@inline
def _no_start(weights: np.ndarray, at: int, state: State) -> None:
    pass


def _starter(planes: Planes, rows: int, grid: GridLookup) -> tuple[Callable[..., None], int]:
    """A grid's codes are all widened to 16 bits first, so that no gather has to wait for its own."""
    words, octets = Vec("u32", rows), Vec("u8", 4 * rows)
    read_low, read_top = _quad_reader(planes.codes, rows), _quad_reader(planes.tops, rows)
    quads, keep = planes.codes.count // QUAD, grid.keep

    @inline
    def by_code(quad: Vector) -> Vector:
        return lookup_bytes(bitcast(octets, quad), load_repeated(octets, _TRANSPOSE, 0, 16))

    @inline
    def start(weights: np.ndarray, at: int, state: State) -> None:
        for i in unrolled(quads):
            front, back = interleave(by_code(read_low(weights, at, i)), by_code(read_top(weights, at, i)))
            keep(state.places, 2 * i, bitcast(words, front))
            keep(state.places, 2 * i + 1, bitcast(words, back))

    return start, 2 * quads * grid.places_a_pair


def _grid_reader(planes: Planes, rows: int, entry_of: Callable[..., Vector]) -> Callable[..., Vector]:
    format, ints, words = planes.format, Vec("i32", rows), Vec("u32", rows)
    quads, sign_span, signs_at = format.codes.span // QUAD, format.signs.span, planes.signs_at

    @inline
    def signs(weights: np.ndarray, at: int, eight: int) -> Vector:
        """In the top bit of each nibble."""
        if sign_span == 1:
            return load(words, weights, at + rows * (signs_at + 4 * (eight // 4))) << 3 - eight % 4
        bit = 8 * eight // sign_span
        return bitcast(
            words, load(ints, weights, at + rows * (signs_at + 4 * (bit // 32))) << 31 - bit % 32 >> 31
        )

    @inline
    def read(weights: np.ndarray, at: int, quad: int, state: State) -> Vector:
        code = quad // quads
        if quads == 1:
            entry = entry_of(state.places, code)
            return entry | signs(weights, at, quad // 2) >> 4 * (quad % 2) & 8 * EACH_BYTE
        if quad % 2 == 0:
            entry = entry_of(state.places, code)
            state.held[0] = pin(entry | signs(weights, at, code) & 0x88 * EACH_BYTE)
        return _moved(state.held[0], 4 * (quad % 2), 0, 4)

    return read


def _code_reader(planes: Planes, rows: int, grid: GridLookup | None) -> Callable[..., Vector]:
    if grid:
        return _grid_reader(planes, rows, grid.entry)
    if planes.format.is_base_3:
        return _trit_reader(planes, rows)
    return _quad_reader(planes.codes, rows)


def _operand_reader(planes: Planes, rows: int, sums: Sums, grid: GridLookup | None) -> Callable[..., Vector]:
    """A table of levels is a byte shuffle for each 16."""
    ints, octets = Vec("i32", rows), Vec("u8", 4 * rows)
    read_codes, operands = _code_reader(planes, rows, grid), np.array(planes.levels) + sums.zero
    is_plain, lift, parts = _are_consecutive(operands), int(operands[0]) & 255, -(-len(operands) // 16)
    table = np.resize(operands, 16 * parts).astype(np.uint8)

    @inline
    def read(weights: np.ndarray, at: int, quad: int, state: State) -> Vector:
        codes, values = bitcast(octets, read_codes(weights, at, quad, state)), splat(octets, 0)
        if is_plain:
            return bitcast(ints, codes + lift)
        for part in unrolled(parts):  # any other part's codes get their top bit set, and so find zero
            places = codes if parts == 1 else (codes ^ 16 * part) + 0x70
            values |= lookup_bytes(load_repeated(octets, table, 16 * part, 16), places)
        return bitcast(ints, values)

    return read


def _scale_readers(planes: Planes, isa: InstructionSet, sums: Sums) -> tuple[Callable[..., Vector], ...]:
    format, rows, dot = planes.format, isa.rows, int8_dot(isa)
    ints, octets = Vec("i32", rows), Vec("u8", 4 * rows)
    numbers, in_pairs, unit = Vec("i16", 2 * rows) if dot.in_pairs else ints, dot.in_pairs, dot.unit
    read_quad, lane_starts = (
        _quad_reader(planes.scales, rows),
        np.arange(rows, dtype=np.int32) % 4 * 4 * EACH_BYTE,
    )
    (bits, span, _, step, offset), first_min = format.scales, format.count(format.scales)
    run, chunk, group, groups = sums.run, sums.chunk, sums.group, sums.chunk // sums.group
    early, has_min_bits = max(offset, 0), format.mins.bits > 0

    @inline
    def pick(quad: Vector, low: int, high: int) -> Vector:
        """Those bytes of each lane, as its two 16-bit halves."""
        places = load(ints, lane_starts, 0) + (low | _NOTHING << 8 | high << 16 | _NOTHING << 24)
        return bitcast(ints, lookup_bytes(bitcast(octets, quad), bitcast(octets, places)))

    @inline
    def scale(weights: np.ndarray, at: int, index: int, state: State) -> Vector:
        if bits == 0:
            return splat(ints, unit)
        number = index * run // span
        if index * run % (QUAD * span) == 0:
            state.held[1] = read_quad(weights, at, number // QUAD) * step + early * EACH_BYTE
        picked = pick(state.held[1], number % QUAD, number % QUAD if in_pairs else _NOTHING)
        return bitcast(ints, bitcast(numbers, picked) + (offset - early))

    @inline
    def mins(weights: np.ndarray, at: int, index: int, pair: int) -> Vector:
        if not has_min_bits:
            return splat(ints, 0x10001 if groups > 1 else 1)
        start = chunk * index + 2 * group * pair
        low, high = first_min + start // span, first_min + (start + group) // span
        return pick(read_quad(weights, at, low // QUAD), low % QUAD, high % QUAD if groups > 1 else _NOTHING)

    return scale, mins


def _factor_reader(planes: Planes, rows: int, sums: Sums) -> Callable[..., Vector]:
    format, ints, shorts = planes.format, Vec("i32", rows), Vec("u16", rows)
    stored, decode = Vec(f"u{format.d.bits}", rows), float_decoder(format.d_type, format.d_unit, rows)
    chunks, size, dmin_at = format.d.span // sums.chunk, format.d.bits // 8, planes.dmin_at

    @inline
    def read(weights: np.ndarray, at: int, chunk: int, which: int) -> Vector:
        bits = load(stored, weights, at + rows * (dmin_at if which else size * (chunk // chunks)))
        return bitcast(ints, decode(convert(shorts, bits)))

    return read

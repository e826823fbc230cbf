"""The packer for every record. It finds where a decoder's bits come from, and moves them 32 at a time."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import pairwise

import numpy as np

from bankml_kernels.formats.record import Coded
from bankml_kernels.matmul.dot import QUAD
from bankml_kernels.matmul.planes import TRITS, Planes, field_places, is_recoded, planes_of
from bankml_kernels.matmul.repack import packer
from bankml_kernels.runtime.jit import jit
from bankml_kernels.runtime.memory import frozen
from bankml_kernels.simd import Vec, convert, load, scratch, splat, store, unrolled
from bankml_kernels.simd.shapes import u8x4

_MOST_WORDS = 512  # of a block and its recoded codes


@cache
def record_packer(format: Coded, rows: int) -> Callable[[np.ndarray], np.ndarray]:
    planes, nbytes = planes_of(format), format.block_bytes
    recode, wider = (_recoder(planes), nbytes + planes.codes.count) if is_recoded(format) else (None, nbytes)
    plan = cache(lambda: _plan(planes, wider))

    def fill(blocks: np.ndarray, tiles: np.ndarray) -> None:
        if recode:
            both = np.empty((len(blocks), blocks.shape[1] // nbytes * wider), np.uint8)
            recode(blocks.reshape(-1, nbytes), both.reshape(-1, wider))
            blocks = frozen(both)
        _shuffler(rows)(blocks, wider, *plan(), tiles)

    return packer(fill, rows, lambda row_bytes: row_bytes // nbytes * planes.nbytes)


def _recoder(planes: Planes) -> Callable[[np.ndarray, np.ndarray], None]:
    """Copies each block, and puts after it a byte for each of the tile's codes."""
    format, count = planes.format, planes.codes.count
    read, weights, nbytes, base_3 = (
        format.codes.read,
        format.block_weights,
        format.block_bytes,
        format.is_base_3,
    )
    table = np.array(format.levels) - planes.levels[0]

    @jit
    def recode(blocks: np.ndarray, both: np.ndarray) -> None:
        for index in range(len(blocks)):
            block = blocks[index]
            for byte in range(nbytes):
                both[index, byte] = block[byte]
            for byte in range(count):
                if base_3:
                    value = 0
                    for place in unrolled(TRITS):
                        i = QUAD * (TRITS * (byte // QUAD) + place) + byte % QUAD
                        value = 3 * value + (read(block, i) if i < weights else 0)
                    both[index, nbytes + byte] = (256 * value + 242) // 243 - 128
                else:
                    both[index, nbytes + byte] = table[read(block, byte)]

    return recode


def _plan(planes: Planes, nbytes: int) -> tuple[np.ndarray, np.ndarray]:
    """A row for each float or word of the tile, and one for each of its moves.

    The first has its byte, its size, its bits for a block of zeros, and where its moves end. A move has a
    word of the block, its shifts right and then left, and a mask. Moves are combined by exclusive or.
    """
    format, size = planes.format, planes.format.d.bits // 8
    sources, flips = np.zeros((8 * planes.nbytes, 8 * nbytes), bool), np.zeros(8 * planes.nbytes, bool)
    fields, own = field_places(planes), 8 * format.block_bytes
    if is_recoded(format):
        sources[fields.pop()[1].ravel(), np.arange(own, 8 * nbytes)] = True
    for field, places in fields:
        bits, constant = format.bit_map(field)
        sources[places.ravel(), :own], flips[places.ravel()] = bits.reshape(-1, own), constant.ravel()
    starts = [*range(0, planes.scales.at, size), *range(planes.scales.at, planes.nbytes + 1, 4)]
    targets, moves = [], []
    for start, end in pairwise(starts):
        masks = defaultdict[tuple[int, int], int](int)
        for bit, source in np.argwhere(sources[8 * start : 8 * end]).tolist():
            word = source // 32  # the last may overlap the one before it
            masks[word, source - 8 * min(4 * word, nbytes - 4) - bit] |= 1 << bit
        moves += [(word, max(shift, 0), max(-shift, 0), mask) for (word, shift), mask in masks.items()]
        flip = int.from_bytes(np.packbits(flips[8 * start : 8 * end], bitorder="little").tobytes(), "little")
        targets.append((start, end - start, flip, len(moves)))
    return np.array(targets), np.array(moves)


@cache
def _shuffler(rows: int) -> Callable[..., None]:
    words, shorts, octets = Vec("u32", rows), Vec("u16", rows), Vec("u8", rows)

    @jit
    def shuffle(
        blocks: np.ndarray, nbytes: int, targets: np.ndarray, moves: np.ndarray, tiles: np.ndarray
    ) -> None:
        columns, packed_bytes = scratch(words, _MOST_WORDS), targets[-1, 0] + targets[-1, 1]
        for tile in range(len(tiles)):
            for block in range(blocks.shape[1] // nbytes):
                for word in range((nbytes + 3) // 4):
                    at = nbytes * block + min(4 * word, nbytes - 4)
                    for row in unrolled(rows):
                        store(columns, (word, row), load(u8x4, blocks, (rows * tile + row, at)))
                move = 0
                for target in range(len(targets)):
                    value, size = splat(words, targets[target, 2]), targets[target, 1]
                    while move < targets[target, 3]:
                        column = load(words, columns, (moves[move, 0], 0))
                        value ^= column >> moves[move, 1] << moves[move, 2] & moves[move, 3]
                        move += 1
                    place = tile, rows * (packed_bytes * block + targets[target, 0])
                    if size == 4:
                        store(tiles, place, value)
                    elif size == 2:
                        store(tiles, place, convert(shorts, value))
                    else:
                        store(tiles, place, convert(octets, value))

    return shuffle

"""A prompt's integer sums by ARM's i8mm, which multiplies two tokens by two rows in one instruction.

The weights are `interleaved`'s own tiles, so decoding and prompts share one copy of them, and their bits.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bankml_kernels.blocks import SPAN
from bankml_kernels.runtime.jit import inline
from bankml_kernels.simd import (
    Vec,
    Vector,
    bitcast,
    dot_signed_squares,
    interleave,
    load,
    load_repeated,
    scratch,
    splat,
    store,
    unrolled,
)

_EIGHTS = SPAN // 8


def i8mm_summer(
    rows: int, read_word: Callable[..., Vector], codes_of: Callable[..., Vector], tokens: int
) -> Callable[..., None]:
    """Fills each token's row of `partials` with the sums of one span. `places` has their spans in `x`."""
    ints, longs, signed, pairs = Vec("i32", rows), Vec("i64", rows // 2), Vec("i8", 4 * rows), tokens // 2

    @inline
    def sum_span(
        weights: np.ndarray, at: int, span: int, x: Any, places: np.ndarray, partials: np.ndarray
    ) -> None:
        squares = scratch(ints, tokens)  # for each pair: of every four rows, the first two and the last two
        for square in unrolled(tokens):
            store(squares, (square, 0), splat(ints, 0))
        for eight in unrolled(_EIGHTS):
            words = interleave(read_word(weights, at, 2 * eight), read_word(weights, at, 2 * eight + 1))
            for pair in unrolled(pairs):
                one = load_repeated(longs, x.q, SPAN * places[2 * pair, 0] + 8 * eight, 8)
                other = load_repeated(longs, x.q, SPAN * places[2 * pair + 1, 0] + 8 * eight, 8)
                both = bitcast(signed, interleave(one, other)[0])
                for half in unrolled(2):
                    codes, slot = bitcast(signed, codes_of(words[half], span)), (2 * pair + half, 0)
                    store(squares, slot, dot_signed_squares(load(ints, squares, slot), both, codes))
        for pair in unrolled(pairs):
            by_token = interleave(
                load(longs, squares, (2 * pair, 0)), load(longs, squares, (2 * pair + 1, 0))
            )
            for half in unrolled(2):
                store(partials, (2 * pair + half, 0), by_token[half])

    return sum_span

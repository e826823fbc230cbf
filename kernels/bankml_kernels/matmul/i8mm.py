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
    Vectors,
    bitcast,
    dot_signed_squares,
    interleave,
    load_repeated,
    unrolled,
    vectors,
)

_EIGHTS = SPAN // 8


def i8mm_summer(
    rows: int, read_word: Callable[..., Vector], codes_of: Callable[..., Vector], tokens: int
) -> Callable[..., None]:
    """Fills each token's `partials` with the sums of one span. `places` has their spans in `x`."""
    ints, longs, signed, pairs = Vec("i32", rows), Vec("i64", rows // 2), Vec("i8", 4 * rows), tokens // 2

    @inline
    def sum_span(
        weights: np.ndarray, at: int, span: int, x: Any, places: np.ndarray, partials: Vectors
    ) -> None:
        squares = vectors(ints, tokens)  # for each pair: of every four rows, the first two and the last two
        for eight in unrolled(_EIGHTS):
            words = interleave(read_word(weights, at, 2 * eight), read_word(weights, at, 2 * eight + 1))
            for pair in unrolled(pairs):
                one = load_repeated(longs, x.q, SPAN * places[2 * pair, 0] + 8 * eight, 8)
                other = load_repeated(longs, x.q, SPAN * places[2 * pair + 1, 0] + 8 * eight, 8)
                both = bitcast(signed, interleave(one, other)[0])
                for half in unrolled(2):
                    codes, slot = bitcast(signed, codes_of(words[half], span)), 2 * pair + half
                    squares[slot] = dot_signed_squares(squares[slot], both, codes)
        for pair in unrolled(pairs):
            by_token = interleave(bitcast(longs, squares[2 * pair]), bitcast(longs, squares[2 * pair + 1]))
            for half in unrolled(2):
                partials[2 * pair + half] = bitcast(ints, by_token[half])

    return sum_span

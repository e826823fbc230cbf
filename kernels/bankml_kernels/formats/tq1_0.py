"""TQ1_0: 256 ternary weights, five to a byte, and an f16."""

import numpy as np

from bankml_kernels.formats.record import Coded, Field, packed
from bankml_kernels.runtime.jit import inline


@inline
def _trit(byte: int, place: int) -> int:
    """A byte is a fraction of 256, and its weights are that fraction's digits in base 3."""
    return (byte * (1, 3, 9, 27, 81)[place] & 255) * 3 >> 8


def trits(first: int, second: int, third: int) -> Field:
    """Three runs of so many bytes. A run gives the first digit of each byte, then the second, and so on."""
    second_from, third_at, third_from = 5 * first, first + second, 5 * (first + second)

    @inline
    def read(block: np.ndarray, i: int) -> int:
        if i < second_from:
            return _trit(block[i % first], i // first)
        if i < third_from:
            return _trit(block[first + i % second], (i - second_from) // second)
        return _trit(block[third_at + i % third], (i - third_from) // third)

    return Field(2, 1, read)


TQ1_0 = Coded(
    "TQ1_0",
    34,
    256,
    54,
    levels=(-1, 0, 1),
    codes=trits(32, 16, 4),
    d=packed(52, 16, 256),
    activations="Q8_K",
)

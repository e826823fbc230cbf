"""The sampler's passes over logits, rounding where llama.cpp rounds.

Jitting also reaches the C library's expf and logf, which llama.cpp calls; NumPy's differ in the last bit.
"""

import numpy as np
from numpy.typing import NDArray

from bankml_kernels.runtime.disk_cache import cached_njit

Floats = NDArray[np.float32]

# Signatures are stated so that nothing is compiled during the first token.
_ROW = "Array(float32, 1, 'C', readonly=True)"
_COLUMNS = 1024
_BLOCK = 64


@cached_njit(f"intp[::1]({_ROW}, float32)")
def _not_below(values: Floats, bound: np.float32) -> NDArray[np.intp]:
    found = np.empty(values.size, np.intp)
    count = 0
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        below = 0
        for index in range(block.size):  # no branch, so it is vectorised, and most blocks end here
            below += block[index] < bound
        if below < block.size:
            for index in range(block.size):
                found[count] = start + index
                count += not block[index] < bound
    return found[:count]


def contenders(logits: Floats, count: int) -> NDArray[np.intp]:
    """Ascending ids that include the best `count` tokens, all that tie with them, and any NaN."""
    if count > _COLUMNS // 2 or logits.size < 2 * _COLUMNS:
        return np.arange(logits.size)
    # Each column holds a value as large as its maximum, so `count` values reach this bound.
    maxima = logits[: logits.size // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
    return _not_below(logits, np.partition(maxima, -count)[-count])


def descending(values: Floats, count: int) -> Floats:
    return np.sort(values)[: -count - 1 : -1].copy()


@cached_njit(f"float32({_ROW}, float32)")
def softmax_total(values: Floats, largest: np.float32) -> np.float32:
    total = np.float32(0)
    for value in values:
        total += np.exp(value - largest)
    return total


@cached_njit(f"intp({_ROW}, float32, float32)")
def top_p_end(best: Floats, total: np.float32, top_p: np.float32) -> int:
    """The rank in `best`, descending, at which the probability reaches `top_p`, or else its length."""
    held = np.float32(0)
    for rank in range(best.size):
        held += np.exp(best[rank] - best[0]) / total
        if held >= top_p:
            return rank
    return best.size


@cached_njit(f"intp({_ROW}, float32, float32, float32, float64)", error_model="numpy")
def draw(
    values: Floats, largest: np.float32, min_p: np.float32, temperature: np.float32, uniform: float
) -> int:
    """Min-p, temperature and the draw. Gives a position in `values`, whose maximum is `largest`."""
    peak = largest / temperature
    if not np.isfinite(peak):  # temperature 0, or so near it that the division overflows
        return int(values.argmax())
    kept = _not_below(values, largest + np.log(min_p))
    running = np.empty(kept.size, np.float64)
    total = 0.0
    for index in range(kept.size):
        total += np.exp(values[kept[index]] / temperature - peak)
        running[index] = total
    return kept[np.searchsorted(running, total * uniform)]

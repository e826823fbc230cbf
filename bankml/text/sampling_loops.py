"""The sampler's passes over logits, rounding where llama.cpp rounds.

Jitting also reaches the C library's expf and logf, which llama.cpp calls; NumPy's differ in the last bit.
"""

import numpy as np
from numpy.typing import NDArray

from bankml_kernels.runtime.disk_cache import cached_njit

Floats = NDArray[np.float32]

# Signatures are stated so that nothing is compiled during the first token. NumPy's searches and `full` are
# written as loops, as Numba takes seconds to compile its own.
_ROW = "Array(float32, 1, 'C', readonly=True)"
MOST_BEST = 512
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


@cached_njit("float32[::1](intp)")
def _lowest(count: int) -> Floats:
    values = np.empty(count, np.float32)
    for index in range(count):
        values[index] = -np.inf
    return values


@cached_njit("void(float32[::1], float32)")
def _replace_least(heap: Floats, value: np.float32) -> None:
    place = 0
    while 2 * place + 1 < heap.size:
        child = 2 * place + 1
        child += heap[min(child + 1, heap.size - 1)] < heap[child]
        if heap[child] >= value:
            break
        heap[place], place = heap[child], child
    heap[place] = value


@cached_njit(f"intp[::1]({_ROW}, intp)")
def _near_the_best(logits: Floats, count: int) -> NDArray[np.intp]:
    """In one pass. `best` is a heap of the largest values so far, and most blocks have none to add."""
    best, found, kept = _lowest(count), np.empty(logits.size, np.intp), 0
    for start in range(0, logits.size, _BLOCK):
        block, bound, below = logits[start : start + _BLOCK], best[0], 0
        for index in range(block.size):
            below += block[index] < bound
        for index in range(block.size * (below < block.size)):
            value = block[index]
            if value < best[0]:
                continue
            found[kept], kept = start + index, kept + 1
            if value > best[0]:
                _replace_least(best, value)
    still = 0
    for index in range(kept):
        found[still] = found[index]
        still += not logits[found[index]] < best[0]
    return found[:still]


def contenders(logits: Floats, count: int) -> NDArray[np.intp]:
    """Ascending ids that include the best `count` tokens, all that tie with them, and any NaN."""
    return _near_the_best(logits, count) if 0 < count <= MOST_BEST else np.arange(logits.size)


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
    peak, place = largest / temperature, 0
    if not np.isfinite(peak):  # temperature 0, or so near it that the division overflows
        while place < values.size - 1 and values[place] < largest:
            place += 1
        return place
    kept = _not_below(values, largest + np.log(min_p))
    running = np.empty(kept.size, np.float64)
    total = 0.0
    for index in range(kept.size):
        total += np.exp(values[kept[index]] / temperature - peak)
        running[index] = total
    while place < kept.size - 1 and running[place] < total * uniform:
        place += 1
    return kept[place]


@cached_njit(f"UniTuple(intp, 3)({_ROW}, intp, float32, float32, float32, float64)")
def draw_from_best(
    logits: Floats, count: int, top_p: np.float32, min_p: np.float32, temperature: np.float32, uniform: float
) -> tuple[int, int, int]:
    """Top-k and all after it, in one call: a token leaves the caches cold, and each NumPy call then is slow.

    Gives the drawn rank, the first token with that logit, and how many have it. That is 0 for a bad maximum.
    """
    ids, best = _near_the_best(logits, count), _lowest(count)
    for token in ids:
        value, place = logits[token], count
        if np.isnan(value):
            return 0, 0, 0
        while place and best[place - 1] < value:
            place -= 1
            best[min(place + 1, count - 1)], best[place] = best[place], value
    if not np.isfinite(best[0]):
        return 0, 0, 0
    end = top_p_end(best, softmax_total(best, best[0]), top_p) if top_p < 1 else count
    rank, first, ties = draw(best[: end + 1], best[0], min_p, temperature, uniform), 0, 0
    for token in ids[::-1]:
        if logits[token] == best[rank]:
            first, ties = token, ties + 1
    return rank, first, ties

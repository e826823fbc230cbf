"""Which of several tokens with equal logits llama.cpp's sort leaves at a given rank.

Its sorts are unstable, so the answer depends on every move that GNU's std::partial_sort and std::sort
make. They are replayed here, and only when the drawn logit is tied.
"""

import numpy as np
from numpy.typing import NDArray

Candidate = tuple[float, int]  # logit, token; only the logit is ever compared

_BUCKETS = 128
_INSERTION_SORT_LIMIT = 16


def token_at_rank(logits: NDArray[np.float32], tied: int, rank: int, sorted_count: int) -> int:
    """The token at `rank` once the best `sorted_count` are sorted. Its logit equals that of token `tied`."""
    if sorted_count <= _BUCKETS:
        return _partial_sort(_candidates(logits, _heap_entrants(logits, sorted_count)), sorted_count)[rank][1]
    # Longer sorts first deal the logits into buckets over -10 to 10, and sort each by itself.
    scaled = np.clip(logits, -11, 11) * np.float32(_BUCKETS / 20) + np.float32(_BUCKETS / 2)
    buckets = np.clip(scaled.astype(np.int32), 0, _BUCKETS - 1)
    ahead = int(np.count_nonzero(buckets > buckets[tied]))
    bucket = _candidates(logits, np.flatnonzero(buckets == buckets[tied]))
    if ahead + len(bucket) >= sorted_count:
        return _partial_sort(bucket, sorted_count - ahead)[rank - ahead][1]
    return _sorted_item(bucket, rank - ahead)[1]


def _candidates(logits: NDArray[np.float32], tokens: NDArray[np.intp]) -> list[Candidate]:
    return list(zip(logits[tokens].tolist(), tokens.tolist(), strict=True))


def _heap_entrants(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """All tokens but those that are sure to leave the heap untouched, to save a walk over the rest."""
    head = min(logits.size, 32 * count)
    bound = np.partition(logits[:head], -count)[-count]
    return np.concatenate([np.arange(head), head + np.flatnonzero(logits[head:] > bound)])


def _partial_sort(items: list[Candidate], count: int) -> list[Candidate]:
    """The best `count`, descending: selected through a heap with the worst on top, then heap-sorted."""
    heap = items[:count]
    for parent in reversed(range(count // 2)):
        _sift(heap, parent, count, heap[parent])
    for item in items[count:]:
        if item[0] > heap[0][0]:
            _sift(heap, 0, count, item)
    for end in range(count - 1, 0, -1):
        item, heap[end] = heap[end], heap[0]
        _sift(heap, 0, end, item)
    return heap


def _sift(heap: list[Candidate], top: int, size: int, item: Candidate) -> None:
    """Sinks the hole at `top` all the way to a leaf, then lets `item` rise from there."""
    hole = top
    while (child := 2 * hole + 1) < size:
        if child + 1 < size and heap[child + 1][0] <= heap[child][0]:
            child += 1
        heap[hole], hole = heap[child], child
    while hole > top and heap[parent := (hole - 1) // 2][0] > item[0]:
        heap[hole], hole = heap[parent], parent
    heap[hole] = item


def _sorted_item(items: list[Candidate], rank: int) -> Candidate:
    """What introsort leaves at `rank`, following only the side of each split that holds it."""
    depth_left = 2 * (len(items).bit_length() - 1)
    while len(items) > _INSERTION_SORT_LIMIT:
        if depth_left == 0:
            return _partial_sort(items, len(items))[rank]
        depth_left -= 1
        cut = _split(items)
        items, rank = (items[:cut], rank) if rank < cut else (items[cut:], rank - cut)
    return sorted(items, key=lambda item: -item[0])[rank]


def _split(items: list[Candidate]) -> int:
    """Hoare's partition about a median of three, which is first moved to the front."""
    places = (1, len(items) // 2, len(items) - 1)
    a, b, c = (items[place][0] for place in places)
    median = places[(1 if b > c else 2 if a > c else 0) if a > b else (0 if a > c else 2 if b > c else 1)]
    items[0], items[median] = items[median], items[0]
    pivot, left, right = items[0][0], 1, len(items) - 1
    while True:
        while items[left][0] > pivot:
            left += 1
        while pivot > items[right][0]:
            right -= 1
        if left >= right:
            return left
        items[left], items[right] = items[right], items[left]
        left, right = left + 1, right - 1

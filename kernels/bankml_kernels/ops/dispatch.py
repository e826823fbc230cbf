"""Moves tokens to their experts and back.

A slot is one token at one of its experts. Slots are sorted by expert, so each expert multiplies one run of
rows, and reads its weights once for all of them.
"""

from typing import NamedTuple

import numpy as np

from bankml_kernels.ops.elementwise import by_columns, grain_of_columns
from bankml_kernels.ops.record import FLOATS, LANES, grain_of
from bankml_kernels.runtime.groups import COUNT, FIRST, KEY
from bankml_kernels.runtime.jit import jit
from bankml_kernels.runtime.memory import CACHE_LINE
from bankml_kernels.runtime.program import Split, Step
from bankml_kernels.simd import Vec, fma, load, splat, store, sum_lanes

_BYTES = Vec("u8", CACHE_LINE)


class Routes(NamedTuple):
    """Steps fill these as a pass runs."""

    chosen: np.ndarray  # int64 (tokens, used)
    weights: np.ndarray  # float32 (tokens, used)
    slots: np.ndarray  # int64 (tokens, used): where each choice went
    tokens: np.ndarray  # int64 (slots,): whose each is
    experts: np.ndarray  # int64 (slots,)
    groups: np.ndarray  # int64 (the most experts that can be busy, 3): as `runtime.groups` reads them


def empty_routes(tokens: int, experts: int, used: int) -> Routes:
    chosen, slots = np.zeros((2, tokens, used), np.int64)
    weights, groups = np.zeros(chosen.shape, np.float32), np.zeros((min(experts, slots.size), 3), np.int64)
    return Routes(
        chosen, weights, slots, np.zeros(slots.size, np.int64), np.zeros(slots.size, np.int64), groups
    )


def grouping_step(routes: Routes, experts: int) -> Step:
    return Step(_group, (routes, np.zeros(experts, np.int64)))


def gather_step(x: np.ndarray, routes: Routes, out: np.ndarray, label: object) -> Step:
    """Each slot's row of `out` becomes its token's row of `x`. Both are contiguous, and of any one type."""
    source, target = x.view(np.uint8), out.view(np.uint8)
    return Step(
        _gather, (source, Split(routes.tokens), Split(target)), grain_of(1 + source.shape[1] // 16), label
    )


def adjust_step(x: np.ndarray, routes: Routes, scales: np.ndarray, biases: np.ndarray) -> Step:
    """x = x * scale + bias, with those of each slot's expert: (experts,) and (experts or 1, width)."""
    return Step(_adjust, (Split(x), Split(routes.experts), scales, biases), grain_of(x.shape[1]))


def mix_step(results: np.ndarray, routes: Routes, out: np.ndarray) -> Step:
    """Adds each token's weighted results, best expert first, from (slots, width) into (tokens, width)."""
    if len(out) > 1:
        by_token = results, Split(routes.slots), Split(routes.weights), Split(out)
        return Step(_mix, by_token, grain_of(results.size // len(out)))
    arguments = by_columns(results), routes.slots, routes.weights, by_columns(out)
    return Step(_mix, arguments, grain_of_columns(len(results)))


def shared_step(shared: np.ndarray, x: np.ndarray, gate: np.ndarray, out: np.ndarray) -> Step:
    """out += shared * sigmoid(x @ gate), for the expert that every token uses."""
    return Step(_add_shared, (Split(shared), Split(x), gate, Split(out)), grain_of(2 * len(gate)))


@jit
def _group(routes: Routes, counts: np.ndarray) -> None:
    """A counting sort. A Program runs on after a step has raised, so a bad choice changes nothing."""
    counts[:] = 0
    for own in routes.chosen:
        for rank, expert in enumerate(own):
            if not 0 <= expert < len(counts):
                raise ValueError("the routing kernel chose an expert that does not exist")
            for earlier in range(rank):
                if own[earlier] == expert:
                    raise ValueError("the routing kernel chose one expert twice for a token")
            counts[expert] += 1
    routes.groups[:, COUNT] = 0
    busy = first = 0
    for expert in range(len(counts)):
        count, counts[expert] = counts[expert], first
        if count:
            routes.groups[busy, KEY], routes.groups[busy, FIRST] = expert, first
            routes.groups[busy, COUNT] = count
            busy, first = busy + 1, first + count
    for token in range(len(routes.chosen)):
        for rank, expert in enumerate(routes.chosen[token]):
            slot = counts[expert]
            routes.slots[token, rank], routes.tokens[slot], routes.experts[slot] = slot, token, expert
            counts[expert] += 1


@jit
def _gather(x: np.ndarray, tokens: np.ndarray, out: np.ndarray) -> None:
    whole = x.shape[1] - x.shape[1] % CACHE_LINE
    for slot, token in enumerate(tokens):
        for i in range(0, whole, CACHE_LINE):
            store(out, (slot, i), load(_BYTES, x, (token, i)))
        for i in range(whole, x.shape[1]):
            out[slot, i] = x[token, i]


@jit
def _adjust(x: np.ndarray, experts: np.ndarray, scales: np.ndarray, biases: np.ndarray) -> None:
    for slot, expert in enumerate(experts):
        row, scale, bias = x[slot], scales[expert], biases[expert % len(biases)]
        for i in range(len(row)):
            row[i] = row[i] * scale + bias[i]


@jit
def _mix(results: np.ndarray, slots: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    whole, used = out.shape[1] - out.shape[1] % LANES, slots.shape[1]
    for token in range(len(out)):
        for i in range(0, whole, LANES):
            sums = splat(FLOATS, 0)
            for rank in range(used):
                result = load(FLOATS, results, (slots[token, rank], i))
                sums = fma(result, splat(FLOATS, weights[token, rank]), sums)
            store(out, (token, i), sums)
        for i in range(whole, out.shape[1]):
            out[token, i] = 0
            for rank in range(used):
                out[token, i] = fma(results[slots[token, rank], i], weights[token, rank], out[token, i])


@jit
def _add_shared(shared: np.ndarray, x: np.ndarray, gate: np.ndarray, out: np.ndarray) -> None:
    whole = len(gate) - len(gate) % LANES
    for token in range(len(out)):
        sums = splat(FLOATS, 0)
        for i in range(0, whole, LANES):
            sums = fma(load(FLOATS, x, (token, i)), load(FLOATS, gate, i), sums)
        logit = sum_lanes(sums)
        for i in range(whole, len(gate)):
            logit += x[token, i] * gate[i]
        weight, row, own = np.float32(1) / (np.float32(1) + np.exp(-logit)), out[token], shared[token]
        for i in range(len(row)):
            row[i] += own[i] * weight

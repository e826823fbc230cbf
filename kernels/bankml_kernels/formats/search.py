"""Finds scales, mins and codes for any table of levels, by least weighted squares.

Weights `x` are float32 (groups, weights a group). `w` has the importance of each.
"""

from typing import NamedTuple

import numpy as np

from bankml_kernels.runtime.jit import inline, jit

_TRIES = 16
_REFINEMENTS = 6
_ZERO = np.float32(0)


class Table(NamedTuple):
    """Levels are whole numbers, so the nearest one changes only at halves: these have an entry for each."""

    levels: np.ndarray  # float32
    codes: np.ndarray  # uint8
    spacing: float  # of the levels, on average
    is_symmetric: bool


def table_of(levels: tuple[int, ...]) -> Table:
    given, low, high = np.array(levels, np.float32), min(levels), max(levels)
    codes = np.abs(np.arange(low, high + 0.5, 0.5)[:, None] + 0.25 - given).argmin(axis=1)
    spacing = (high - low) / (len(set(levels)) - 1)
    return Table(given[codes], codes.astype(np.uint8), spacing, set(levels) == {-level for level in levels})


@inline
def _grid(levels: np.ndarray, scale: float, minimum: float) -> tuple[np.float32, np.float32, np.float32]:
    """What `_entry` needs, for weights that are `scale * level - minimum`."""
    inverse = 2 / scale if abs(scale) > 1e-30 else 0.0
    return np.float32(inverse), np.float32(minimum * inverse - 2 * levels[0]), np.float32(len(levels) - 1)


@inline
def _entry(value: np.float32, grid: tuple[np.float32, np.float32, np.float32]) -> np.uint32:
    place = value * grid[0] + grid[1]
    place = place if place > _ZERO else _ZERO  # NaN too
    return np.uint32(np.int32(place if place < grid[2] else grid[2]))


@inline
def _refit_scale(x: np.ndarray, w: np.ndarray, levels: np.ndarray, scale: float) -> tuple[float, float]:
    """Rounds with `scale`. Gives the squared error that the best scale for those codes removes, and that."""
    grid, xl, ll = _grid(levels, scale, 0.0), _ZERO, _ZERO
    for i in range(len(x)):
        level = levels[_entry(x[i], grid)]
        xl += w[i] * level * x[i]
        ll += w[i] * level * level
    best = np.float64(xl) / ll if ll > 0 else 0.0
    return best * np.float64(xl), best


@jit
def fit_scales(x: np.ndarray, w: np.ndarray, table: Table, scales: np.ndarray) -> None:
    """Tries the largest weight at about either end of the table: a scale may have either sign."""
    levels = table.levels
    ends = 1 if table.is_symmetric or levels[0] == 0 or levels[-1] == 0 else 2
    tries = _TRIES if ends == 1 else _TRIES * 3 // 4
    for group in range(len(x)):
        values, importance, extreme = x[group], w[group], _ZERO
        for value in values:
            extreme = value if abs(value) > abs(extreme) else extreme
        gain, scale = 0.0, 0.0
        for side in range(ends):
            end = levels[-1] if side or levels[0] == 0 else levels[0]
            for step in range(tries):
                beyond = np.sign(end) * min(table.spacing, abs(end)) * (1.5 * step / tries - 0.5)
                found = _refit_scale(values, importance, levels, extreme / (end + beyond))
                gain, scale = found if found[0] > gain else (gain, scale)
        for _ in range(_REFINEMENTS):
            found = _refit_scale(values, importance, levels, scale)
            if not found[0] > gain:
                break
            gain, scale = found
        scales[group] = scale


@inline
def _refit_both(
    x: np.ndarray, w: np.ndarray, levels: np.ndarray, scale: float, minimum: float, least_min: float
) -> tuple[float, float, float]:
    """As `_refit_scale`, with a min. In float64, as the determinant is a small difference."""
    grid, total, sx, sl, xl, ll = _grid(levels, scale, minimum), 0.0, 0.0, 0.0, 0.0, 0.0
    for i in range(len(x)):
        level, weight = np.float64(levels[_entry(x[i], grid)]), np.float64(w[i])
        total += weight
        sx += weight * x[i]
        sl += weight * level
        xl += weight * level * x[i]
        ll += weight * level * level
    determinant = total * ll - sl * sl
    scale = max(0.0, (total * xl - sx * sl) / determinant) if determinant > 1e-12 * total * ll else 0.0
    minimum = (scale * sl - sx) / total
    if minimum < least_min:
        scale, minimum = max(0.0, xl / ll) if ll > 0 else 0.0, 0.0
    return scale * xl - minimum * sx, scale, minimum


@jit
def fit_scales_and_mins(
    x: np.ndarray, w: np.ndarray, table: Table, least_min: float, scales: np.ndarray, mins: np.ndarray
) -> None:
    """Tries the weights' range at about that of the table. `least_min` is zero or minus infinity."""
    levels = table.levels
    for group in range(len(x)):
        values, importance = x[group], w[group]
        low, high = values[0], values[0]
        for value in values:
            low, high = min(low, value), max(high, value)
        low = min(low, _ZERO) if least_min == 0 else low
        best = 0.0, 0.0, 0.0
        for step in range(_TRIES + _TRIES // 4):
            below, above = table.spacing * 0.2 * (step % 4 - 1), table.spacing * 0.2 * (step // 4 - 2)
            scale = (high - low) / (levels[-1] - levels[0] + below + above)
            minimum = scale * (levels[0] - below) - low
            found = _refit_both(values, importance, levels, scale, minimum, least_min)
            best = found if found[0] > best[0] else best
        for _ in range(_REFINEMENTS):
            found = _refit_both(values, importance, levels, best[1], best[2], least_min)
            if not found[0] > best[0]:
                break
            best = found
        scales[group], mins[group] = best[1], best[2]


@jit
def choose(
    x: np.ndarray,
    w: np.ndarray,
    table: Table,
    scales: np.ndarray,
    mins: np.ndarray,
    chosen: np.ndarray,
    codes: np.ndarray,
) -> None:
    """`scales` and `mins` are (groups, candidates) that can be stored. Rounds with each group's best."""
    levels = table.levels
    for group in range(len(x)):
        values, importance, least, best = x[group], w[group], np.float32(np.inf), 0
        for candidate in range(scales.shape[1] if scales.shape[1] > 1 else 0):
            scale, minimum = scales[group, candidate], mins[group, candidate]
            grid, error = _grid(levels, scale, minimum), _ZERO
            for i in range(len(values)):
                miss = scale * levels[_entry(values[i], grid)] - minimum - values[i]
                error += importance[i] * miss * miss
            if error < least:
                least, best = error, candidate
        chosen[group], grid = best, _grid(levels, scales[group, best], mins[group, best])
        for i in range(len(values)):
            codes[group, i] = table.codes[_entry(values[i], grid)]


@jit
def pack_bits(numbers: np.ndarray, bits: int, out: np.ndarray) -> None:
    """Lays uint8 `numbers` of `bits` bits end to end, with their low bits first. They fill `out` exactly."""
    held, count, at = 0, 0, 0
    for number in numbers:
        held, count = held | int(number) << count, count + bits
        if count >= 8:
            out[at] = held & 0xFF
            held, count, at = held >> 8, count - 8, at + 1

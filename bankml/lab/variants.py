"""`bankml.lab.sweep`: a kernel for each combination of parameters, all checked and raced together."""

import math
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import replace
from itertools import product
from typing import Any

from bankml.bench.measure import Source
from bankml.bench.progress import Listener
from bankml.conformance.draft import AnyKernel
from bankml.errors import BankmlError
from bankml.lab.candidates import MAX_KERNELS
from bankml.lab.racing import race_options, run_race
from bankml.lab.standings import Standings


def sweep(
    factory: Callable[..., AnyKernel],
    grid: Mapping[str, Iterable[Any]],
    *,
    model: Source | None = None,
    threads: int = 1,
    depth: int | None = None,
    quick: bool = False,
    rounds: int | None = None,
    precision: float | str | None = None,
    seconds: float | None = None,
    progress: bool | Listener = True,
) -> Standings:
    """Calls `factory` with every combination from `grid`, such as {"rows": [2, 4], "ahead": [0, 512]}.

    A variant that is wrong, unsafe or does not compile is reported and gets no speed. The rest are timed
    in the same rounds as ggml, the floor and the kernel that bankml would choose.
    """
    options, combinations = race_options(quick, rounds, precision, seconds), _combinations(grid)
    kernels = [_variant(factory, parameters) for parameters in combinations]
    return run_race(kernels, model, threads, False, depth, options, progress, combinations)


def _combinations(grid: Any) -> list[dict[str, Any]]:
    if not isinstance(grid, Mapping) or not grid:
        raise BankmlError(f'the grid gives each parameter its values, as in {{"rows": [2, 4]}}; not {grid!r}')
    for name, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Sized) or not len(values):
            raise BankmlError(f"the values of {name!r} must be a list of at least one, not {values!r}")
    if (count := math.prod(map(len, grid.values()))) > MAX_KERNELS:
        raise BankmlError(f"this grid has {count:,} variants, and the most in one sweep is {MAX_KERNELS}")
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def _variant(factory: Callable[..., AnyKernel], parameters: dict[str, Any]) -> AnyKernel:
    settings = ", ".join(f"{name}={getattr(value, 'name', value)}" for name, value in parameters.items())
    if not isinstance(kernel := factory(**parameters), AnyKernel):
        raise BankmlError(f"with {settings}, the factory must return a kernel, not {kernel!r}")
    return replace(kernel, name=f"{kernel.name}({settings})")

"""The peak int8 rate, which is to a prefill what the floor is to decoding."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from bankml.bench.contenders import wake_our_threads
from bankml.bench.records import Peak
from bankml.timing import Contender, Sample
from bankml_kernels.runtime.peak import Product, peak_arrays, peak_step, runnable_products
from bankml_kernels.runtime.program import Program

PASS_SECONDS = 0.003
_ITEMS = 256  # for each thread: so many that cores of unequal speed finish together
_TRIAL_TURNS, _TRIALS = 50, 15
_CLEAR_LEAD = 1.03  # instructions often tie, and noise should not choose the name in a report


def peak_contender(threads: int) -> Contender | None:
    """A pass of about 3 ms on that many threads. None on a CPU with neither AVX2 nor sdot."""
    if not runnable_products():
        return None
    product, turns = _fastest()
    run = _program(product, threads, turns).run
    return Contender(
        product.name, run, wake_our_threads, is_rival=False, native_seconds=np.sum, repeats=turns
    )


def peak_of(contender: Contender, samples: Sequence[Sample], threads: int) -> Peak:
    """`threads` is what `peak_contender` was given, and each sample is one pass."""
    turns = threads * _ITEMS * contender.repeats
    products = turns * runnable_products()[contender.label].products_per_turn
    return Peak(contender.label, products, tuple(sample.ns for sample in samples))


def _program(product: Product, threads: int, turns: int) -> Program:
    return Program([peak_step(product, *peak_arrays(product, threads * _ITEMS), turns)])


@cache
def _fastest() -> tuple[Product, int]:
    """On one thread, and the turns of its loop that make a pass."""
    products = list(runnable_products().values())
    programs = [_program(product, 1, _TRIAL_TURNS) for product in products]
    # Twice in a row, as a core may take a millisecond to change its clock for a width.
    trials = [[min(program.run(1)[0] for _ in range(2)) for program in programs] for _ in range(_TRIALS)]
    seconds = np.min(trials, axis=0)
    rates = [product.products_per_turn for product in products] / seconds
    best = int(np.argmax(rates * _CLEAR_LEAD >= rates.max()))
    return products[best], max(1, round(_TRIAL_TURNS * PASS_SECONDS / seconds[best]))

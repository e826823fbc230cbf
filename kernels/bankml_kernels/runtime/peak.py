"""Ways to multiply int8 and do nothing else. The fastest of them is the roof over every dot-product kernel.

The operands stay in registers, and there are more sums than a core has products in flight.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from bankml_kernels.runtime.cpu import target_features
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.program import Split, Step
from bankml_kernels.simd import (
    Vec,
    Vector,
    bitcast,
    dot_byte_pairs,
    dot_byte_quads,
    dot_signed_quads,
    dot_signed_squares,
    load,
    pin,
    store,
    unrolled,
    vectors,
)

PRODUCTS_PER_SUM = 4  # instructions for each sum in one turn of the loop, which hide the loop's own two


@dataclass(frozen=True)
class Product:
    """One instruction at one width."""

    instruction: str
    bits: int
    sums: int  # registers: at least its latency times the number that can start in a cycle
    features: frozenset[str]

    @property
    def name(self) -> str:
        return f"{self.instruction}, {self.bits}-bit"

    @property
    def products_per_turn(self) -> int:
        each = self.bits // 8 * (2 if self.instruction == "smmla" else 1)
        return each * self.sums * PRODUCTS_PER_SUM


# The likeliest to be fastest comes first. Some cores slow their clock for 512 bits, and gain nothing by them.
PRODUCTS = (
    Product("vpdpbusd", 512, 16, frozenset({"avx512vnni"})),
    Product("vpdpbusd", 256, 12, frozenset({"avx512vnni", "avx512vl"})),
    Product("vpdpbusd", 256, 12, frozenset({"avxvnni"})),
    Product("vpmaddubsw", 512, 6, frozenset({"avx512bw"})),
    Product("vpmaddubsw", 256, 6, frozenset({"avx2"})),
    Product("smmla", 128, 24, frozenset({"i8mm"})),
    Product("sdot", 128, 24, frozenset({"dotprod"})),
)


def runnable_products() -> dict[str, Product]:
    """By name. Empty on a CPU with neither AVX2 nor sdot."""
    return {product.name: product for product in PRODUCTS if product.features <= target_features()}


@cache
def _multiplier(instruction: str, bits: int, count: int) -> Callable[..., None]:
    ints, shorts = Vec("i32", bits // 32), Vec("i16", bits // 16)
    i8s, u8s = Vec("i8", bits // 8), Vec("u8", bits // 8)
    vnni, sdot, in_pairs = (instruction == name for name in ("vpdpbusd", "sdot", "vpmaddubsw"))

    @inline
    def add(total: Vector, a: Vector, b: Vector) -> Vector:
        if vnni:
            return dot_byte_quads(total, bitcast(u8s, a), b)
        if sdot:
            return dot_signed_quads(total, a, b)
        return dot_signed_squares(total, a, b)

    @jit
    def multiply(totals: np.ndarray, operands: np.ndarray, turns: int) -> None:
        a, b, sums = load(i8s, operands, (0, 0)), load(i8s, operands, (1, 0)), vectors(ints, count)
        pairs = vectors(shorts, count)
        for item in range(len(totals)):
            for i in unrolled(count):
                sums[i] = load(ints, totals, (item, i, 0))
            for _turn in range(turns):
                for _repeat in unrolled(PRODUCTS_PER_SUM):
                    for i in unrolled(count):
                        a = pin(a)  # or LLVM would multiply once, before the loop
                        if in_pairs:
                            pairs[i] = pin(dot_byte_pairs(bitcast(u8s, a), b))
                        else:
                            sums[i] = add(sums[i], a, b)
                    # Added afterwards, as Zen 4 is slower when the two alternate. Never widened, as a kernel
                    # with small codes adds many of these before it widens them once.
                    if in_pairs:
                        for i in unrolled(count):
                            sums[i] = bitcast(ints, pin(bitcast(shorts, sums[i]) + pairs[i]))
            for i in unrolled(count):
                store(totals, (item, i, 0), sums[i])

    return multiply


def peak_arrays(product: Product, items: int) -> tuple[np.ndarray, np.ndarray]:
    """Random int32 totals (items, sums, lanes), and two registers of int8. The first is from 0 to 127."""
    rng = np.random.default_rng(0)
    totals = rng.integers(-(2**31), 2**31, (items, product.sums, product.bits // 32), np.int32)
    return totals, rng.integers([[0], [-128]], 128, (2, product.bits // 8), np.int8)


def peak_step(product: Product, totals: np.ndarray, operands: np.ndarray, turns: int) -> Step:
    """Each item makes `turns * product.products_per_turn` products, and adds them to its totals."""
    multiply = _multiplier(product.instruction, product.bits, product.sums)
    return Step(multiply, (Split(totals), operands, turns))

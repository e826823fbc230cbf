"""Vectors as Numba values, with operators and a small vocabulary of verbs. All LLVM IR lives in here.

f32x8 = Vec("f32", 8)

@numba.njit
def double(x):
    for i in range(0, len(x), 8):
        store(x, i, load(f32x8, x, i) * 2)
"""

from bankml_kernels.simd import operators  # noqa: F401  (importing it teaches Numba the operators)
from bankml_kernels.simd.access import load, load_repeated, prefetch, scratch, store
from bankml_kernels.simd.arm import dot_signed_quads, dot_signed_squares
from bankml_kernels.simd.lanes import (
    absolute,
    bitcast,
    concat,
    convert,
    fma,
    halves,
    interleave,
    max_lanes,
    maximum,
    rint,
    select,
    splat,
    sum_lanes,
)
from bankml_kernels.simd.loops import unrolled
from bankml_kernels.simd.registers import vectors
from bankml_kernels.simd.vector import Vec, Vector, Vectors
from bankml_kernels.simd.x86 import (
    copy_sign,
    dot_bf16_pairs,
    dot_byte_pairs,
    dot_byte_quads,
    dot_word_pairs,
    lookup_bytes,
    lookup_floats,
    lookup_words,
    pin,
)

__all__ = [
    "Vec",
    "Vector",
    "Vectors",
    "absolute",
    "bitcast",
    "concat",
    "convert",
    "copy_sign",
    "dot_bf16_pairs",
    "dot_byte_pairs",
    "dot_byte_quads",
    "dot_signed_quads",
    "dot_signed_squares",
    "dot_word_pairs",
    "fma",
    "halves",
    "interleave",
    "load",
    "load_repeated",
    "lookup_bytes",
    "lookup_floats",
    "lookup_words",
    "max_lanes",
    "maximum",
    "pin",
    "prefetch",
    "rint",
    "scratch",
    "select",
    "splat",
    "store",
    "sum_lanes",
    "unrolled",
    "vectors",
]

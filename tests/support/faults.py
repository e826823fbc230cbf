"""Exact kernels with one bit wrong."""

import dataclasses

import numpy as np

from bankml.matmul.catalogue import resolve_kernel
from bankml_kernels.runtime.program import Step
from support.ops import exact_rung

_OUTPUT = {"norm": -1, "rope": 0, "swiglu": -1, "convolution": -1}  # which argument


def flip(values):
    """The last bit of one float32."""
    values.view(np.uint32).flat[5 % values.size] ^= 1
    return values


def faulty_op(op):
    exact = exact_rung(op)

    def function(*arguments):
        exact.function(*arguments)
        flip(arguments[_OUTPUT[op]])

    return dataclasses.replace(exact, name="faulty", function=function)


def faulty_attention(when):
    """`when(tokens, cells)` says which calls go wrong."""
    exact = exact_rung("attention")

    def plan(q, cache, position, out, *rest):
        def spoil():
            if when(len(q), position[0] + len(q)):
                flip(out)

        return [*exact.plan(q, cache, position, out, *rest), Step(spoil, ())]

    return dataclasses.replace(exact, name="faulty", plan=plan)


def faulty_matmul(format, name="exact"):
    """It misreads one bit of the last row's last weights."""
    exact = resolve_kernel(format, name)

    def pack(blocks):
        blocks = blocks.copy()
        blocks[-1, -1] ^= 1
        return exact.pack(blocks)

    return dataclasses.replace(exact, name="faulty", pack=pack)

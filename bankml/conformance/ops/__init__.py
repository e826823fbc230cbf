"""Each op that computes something has a module here, with its call, its seeded cases and its spec."""

from collections.abc import Iterable, Iterator

import numpy as np

from bankml.conformance.ops import (
    attention,
    convolution,
    gated_delta,
    gates,
    hadamard,
    norm,
    rope,
    routing,
    sliding_attention,
    softcap,
    ssm_conv,
)
from bankml.conformance.ops.spec import NamedCall, OpSpec
from bankml.conformance.result import Shape

SPECS: dict[str, OpSpec] = {
    "norm": norm.SPEC,
    "rope": rope.SPEC,
    "attention": attention.SPEC,
    "sliding_attention": sliding_attention.SPEC,
    **gates.SPECS,
    "softcap": softcap.SPEC,
    "convolution": convolution.SPEC,
    "ssm_conv": ssm_conv.SPEC,
    "gated_delta": gated_delta.SPEC,
    "routing": routing.SPEC,
    "hadamard": hadamard.SPEC,
}


def op_cases(op: str, shapes: Iterable[Shape]) -> Iterator[NamedCall]:
    for shape in shapes:
        yield from SPECS[op].cases(np.random.default_rng(shape), *shape)

"""Each op that has no exact kernel, against float64 and against the graph that llama.cpp builds for it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from bankml.conformance import draft as conformance
from bankml.conformance.ops import SPECS
from bankml.conformance.ops.routing import Routing
from bankml.conformance.ops.spec import NamedCall, normal
from bankml.gate.bits import relative_errors
from bankml.gate.checks import INEXACT_OPS, Check, Outcome, Setup, tally, tally_of_check
from bankml.gate.op_calls import beside_ggml
from bankml.gate.records import Tally

_TOKENS, _DEPTH, _LEAST = (1, 7, 67), 700, 100
_CLOSE = 1e-4  # of a row's length
_LOOSER = {"geglu": 2e-3}  # ggml looks GELU up in a table of f16


def _calls(op: str) -> Iterator[NamedCall]:
    # A row of one value has no length to be measured by but its own, which may be next to nothing.
    for shape, tokens in product((s for s in SPECS[op].usual_shapes if s[0] > 1 or len(s) > 2), _TOKENS):
        name, call = (
            f"{tokens} tokens, {SPECS[op].words.format(*shape)}",
            SPECS[op].call(shape, tokens, _DEPTH),
        )
        yield name, call
        if isinstance(call, Routing):
            bias = normal(0, len(call.bias), scale=0.1)
            yield f"{name}, by sigmoid and a bias", replace(call, is_sigmoid=True, bias=bias)


def _op(op: str, setup: Setup) -> Iterator[Tally]:
    kernel: Any = setup.kernel(op, "fast")

    def against_ggml() -> Iterator[Outcome]:
        for name, call in _calls(op):
            with np.errstate(all="ignore"):  # for a kernel in NumPy
                ours, theirs = beside_ggml(call, kernel, setup.threads)
            yield name, relative_errors(ours, theirs) < _LOOSER.get(op, _CLOSE)

    yield tally_of_check(f"{kernel.name} against float64", conformance.check(kernel))
    yield tally(f"{kernel.name} against ggml", against_ggml())


CHECKS = tuple(
    Check(
        op.replace("_", " "),
        f"it passes the conformance check, and each row is within {_LOOSER.get(op, _CLOSE):.2%} of ggml's",
        _LEAST,
        partial(_op, op),
    )
    for op in INEXACT_OPS
)

"""Every one of ggml's weight types, whether or not a model holds it, and the `fast` kernel for each."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bankml.conformance.ops.spec import normal
from bankml.gate.bits import same_bits
from bankml.gate.checks import Check, NotRunError, Outcome, Setup, tally
from bankml.gate.records import Tally
from bankml.gguf import Format, dequantise
from bankml.gguf.formats import FORMATS_BY_ID, record_of
from bankml.matmul.conformance_cases import random_blocks
from bankml.matmul.conformance_oracle import expected_product
from bankml.matmul.linear import Linear
from bankml.reference import ggml
from bankml_kernels.formats.record import Coded

_ROWS, _COLS, _TOKENS = 72, 1024, 9
_CASES = 3 * _ROWS  # for each type
_TYPES = [f for f in FORMATS_BY_ID.values() if f.is_in_ggml and isinstance(record_of(f.name), Coded)]


def _outcomes(format: Format, kernel: Any, threads: int) -> Iterator[Outcome]:
    name, x = format.name, normal(format.type_id, _TOKENS, _COLS)
    blocks = random_blocks(format, _ROWS, _COLS // format.block_weights, np.random.default_rng(0))
    yield "dequantised", same_bits(dequantise(blocks, name), ggml.dequantise(blocks, name)).all(axis=1)
    layer = Linear(blocks, name, kernel, threads)
    for subject, batch in ("one token", x[:1]), ("a prompt", x):
        # Each side may be off by the bound. Any other activations than ggml's would be off by far more.
        _, bound = expected_product(blocks, name, batch, kernel.activations)
        yield subject, (np.abs(layer(batch) - ggml.mul_mat(blocks, name, batch, threads)) <= 2 * bound).all(0)


def _one_type(format: Format, setup: Setup) -> Tally:
    subject = format.name
    try:
        kernel = setup.kernel(format.name, "fast")
        subject += f" ({kernel.name})"
        return tally(subject, _outcomes(format, kernel, setup.threads))
    except NotRunError:
        raise
    except Exception as error:  # of any kind: a new record's kernel may not even compile
        return Tally(subject, 0, _CASES, f"stopped by {type(error).__name__}: {error}")


CHECKS = (
    Check(
        "every type",
        "each type dequantises to ggml's bits, and its fast kernel has ggml's products but for rounding",
        _CASES * len(_TYPES),
        lambda setup: (_one_type(format, setup) for format in _TYPES),
    ),
)

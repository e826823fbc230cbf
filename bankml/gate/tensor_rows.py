"""Every tensor of each model, against ggml's own functions."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from bankml.architectures.config import is_kept_as_floats
from bankml.conformance.ops.spec import normal
from bankml.gate.bits import same_bits, same_rows
from bankml.gate.checks import Check, NotRunError, Outcome, Setup, decoder_of, formats_of, tally, title
from bankml.gate.records import Tally
from bankml.gguf import ModelFile, Tensor, can_dequantise, dequantise
from bankml.gguf.writer import row_ranges
from bankml.matmul.linear import Linear
from bankml.model.embeddings import Embeddings
from bankml.reference import ggml
from bankml.reference.ggml_graph import Graph, Weights
from bankml.reference.ggml_ops import embedding_graph
from bankml_kernels.activations import Q8

_EMBEDDED_ROWS = 200


def _every_tensor(holds: Callable[[Setup, Tensor], bool], file: ModelFile, setup: Setup) -> Iterator[Outcome]:
    for tensor in file.tensors.values():
        if not can_dequantise(tensor.format.name):
            raise NotRunError(f"{tensor.name} is of type {tensor.format.name}, which bankml cannot read")
        if holds is _dequantises or not is_kept_as_floats(tensor.name, tensor.shape):
            yield tensor.name, holds(setup, tensor)
            tensor.release()


def _dequantises(_: Setup, tensor: Tensor) -> bool:
    format, pieces = tensor.format.name, (tensor.blocks[a:b] for a, b in row_ranges(tensor.shape))
    return all(same_bits(dequantise(rows, format), ggml.dequantise(rows, format)).all() for rows in pieces)


def _inputs(tensor: Tensor) -> np.ndarray:
    """Noise of three sizes, then the tensor's own values, which have ties and zeros to round."""
    own = dequantise(tensor.blocks[[0, -1]], tensor.format.name)
    noise = normal(tensor.rows, 3, tensor.cols) * np.array([[1], [1e-3], [300]], np.float32)
    return np.stack([*noise, own[0], own[0] * own[1]])


def _quantises(_: Setup, tensor: Tensor) -> bool:
    x = _inputs(tensor)[:, : tensor.cols - tensor.cols % Q8.span].copy()
    ours, theirs = Q8.allocate(*x.shape), ggml.quantise_activations(x).reshape(-1, 2 + Q8.span)
    Q8.step(x, ours).call()
    scales = theirs[:, :2].copy().view(np.float16).astype(np.float32).reshape(ours.d.shape)
    return ours.q.tobytes() == theirs[:, 2:].tobytes() and bool(same_bits(ours.d, scales).all())


def _multiplies(setup: Setup, tensor: Tensor) -> bool:
    kernel: Any = setup.kernel(tensor.format.name)
    layer, x = Linear(tensor.blocks, tensor.format.name, kernel, setup.threads), _inputs(tensor)
    batches = x[:1], x  # both sides have one kernel for a lone token and another for several
    graph = Graph(Weights([(tensor.blocks, tensor.format.name)]), batches, [0, 0])
    graph.run(setup.threads)
    return all(same_bits(layer(batch), graph.output(node)).all() for node, batch in enumerate(batches))


def _each_model(holds: Callable[[Setup, Tensor], bool], setup: Setup) -> Iterator[Tally]:
    for file in setup.models:
        yield tally(title(file), _every_tensor(holds, file, setup))


def _dot_product(setup: Setup) -> Iterator[Tally]:
    for file in setup.models:
        kernels = ", ".join(setup.kernel(format).name for format in formats_of(file))
        yield tally(f"{title(file)} ({kernels})", _every_tensor(_multiplies, file, setup))


def _embedding(setup: Setup) -> Iterator[Tally]:
    for file in setup.models:
        decoder = decoder_of(file)
        table = decoder.token_embd
        ids = np.linspace(0, decoder.vocabulary_size - 1, _EMBEDDED_ROWS, dtype=int)
        theirs = embedding_graph(table.blocks, table.format.name, ids).evaluate(setup.threads)
        ours = Embeddings(table)(ids.tolist())  # as stored, before any scale or rotation
        yield tally(title(file), [(table.name, same_rows(ours, theirs))])


CHECKS = (
    Check("dequantise", "every tensor's values have ggml's bits", 1, partial(_each_model, _dequantises)),
    Check(
        "Q8_0 activations",
        "five inputs to every matrix quantise to ggml's bytes",
        1,
        partial(_each_model, _quantises),
    ),
    Check("dot product", "every matrix, times one token and times five, gives ggml's bits", 1, _dot_product),
    Check("embedding", "rows from across the vocabulary have ggml's bits", 100, _embedding),
)

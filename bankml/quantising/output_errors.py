"""How far each format moves a matrix's output, from a few of its rows and real activations.

That costs a hundredth of a trial, and KL divergence grows in proportion to it.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np

from bankml.engine import Engine
from bankml.gguf import Format, Tensor, dequantise, quantise
from bankml.gguf.importance import Imatrix
from bankml.hub.requantising import Original
from bankml.matmul.linear import Linear
from bankml.model.graph import MATMUL
from bankml.quantising.activations import watched

_ROWS, _TOKENS = 64, 128


class OutputErrors:
    def __init__(self, engine: Engine, ids: np.ndarray, imatrix: Imatrix) -> None:
        self._engine, self._ids, self._imatrix = engine, ids, imatrix

    def of(self, tensor: Tensor, format: Format) -> np.ndarray:
        """The squared error, through the real kernel, so that its rounding of activations counts too."""
        rows = np.random.default_rng(0).choice(tensor.rows, min(_ROWS, tensor.rows), replace=False)
        values = dequantise(tensor.blocks[rows], tensor.format)
        importance = Original.of(tensor).importance(format, self._imatrix)
        # Experts' rows are drawn from them all, and so get their mean importance.
        blocks = quantise(values, format, None if importance is None else importance.mean(axis=0))
        if (x := self._inputs.get(tensor.name)) is None:  # the embedding, which is only looked up
            return np.array(np.square(dequantise(blocks, format) - values).mean())
        exact = np.einsum("tc,rc->tr", x, values)
        squared = np.square(Linear(blocks, format.name, threads=1)(x) - exact).sum(axis=1)
        # A few tokens have activations thousands of times the rest's, and matter no more for that.
        sizes = np.square(exact).sum(axis=1)
        return np.array(np.mean(squared / np.maximum(sizes, np.median(sizes) or 1)))

    @cached_property
    def _inputs(self) -> dict[str, np.ndarray]:
        matrices, stride = self._engine.model.decoder.matrices_by_node, max(1, self._ids.size // _TOKENS)
        parts = defaultdict(list)
        for ids in self._ids:
            for _, node in watched(self._engine, ids.tolist()):
                if node.op == MATMUL and (x := node.input) is not None:
                    parts[matrices[node.name].name].append(x[:: -stride * (len(x) // len(ids) or 1)].copy())
        return {name: np.concatenate(arrays) for name, arrays in parts.items()}

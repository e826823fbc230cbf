"""From token ids to what enters the blocks."""

from dataclasses import dataclass

import numpy as np

from bankml.gguf import Tensor, dequantise
from bankml.model.graph import Graph, Norm, Projection
from bankml_kernels.ops.hadamard import butterflies


@dataclass(frozen=True, eq=False)
class Embeddings:
    table: Tensor
    scale: float = 1.0
    rotation: tuple[int, np.ndarray] | None = None  # the block and the signs that its rows were stored with

    def __call__(self, ids: list[int]) -> np.ndarray:
        rows = dequantise(self.table.blocks[ids], self.table.format.name)
        if self.rotation:
            block, signs = self.rotation
            butterflies(rows, np.ones_like(signs), block, rows)
            rows *= signs
        return rows if self.scale == 1 else rows * np.float32(self.scale)


@dataclass(frozen=True)
class PerLayerEmbeddings:
    """Each block's own: a row of a second table, and a projection of the usual embedding."""

    rows: Embeddings
    projection: Projection
    norm: Norm

    def __call__(self, graph: Graph) -> None:
        """The graph's `per_layer` holds the rows already."""
        (projected,) = graph.project(graph.embedded, self.projection)
        graph.add("per_layer_inputs", graph.per_layer, graph.norm(self.norm, projected))

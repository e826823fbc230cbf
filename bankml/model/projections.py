"""Matrices that take the same input, which a file may hold apart or as one."""

from dataclasses import dataclass

import numpy as np

from bankml.model.choice import Site
from bankml.model.graph import Graph, Projection


@dataclass(frozen=True)
class Separate:
    sharing: Site | None  # its kernel says which share a preparation. Without one, all do.
    projections: tuple[Projection, ...]

    def __call__(self, graph: Graph, x: np.ndarray) -> list[np.ndarray]:
        if self.sharing:
            return graph.project_each(self.sharing, x, *self.projections)
        return graph.project(x, *self.projections)


@dataclass(frozen=True)
class Fused:
    projection: Projection
    rows: dict[str, int]  # of each part, by the name that it would have on its own

    def __call__(self, graph: Graph, x: np.ndarray) -> list[np.ndarray]:
        return graph.split(graph.project(x, self.projection)[0], self.rows)


Inputs = Separate | Fused

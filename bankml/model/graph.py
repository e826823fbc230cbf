"""Writes down a forward pass as nodes of steps over buffers that are made once. Nothing runs here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bankml.architectures.config import Config
from bankml.errors import BankmlError
from bankml.gguf import Tensor
from bankml.matmul.linear import PREPARE, Linear, Workspace, projection_steps
from bankml.model.choice import Site
from bankml.model.scaling import scale_step
from bankml_kernels import ops
from bankml_kernels.ops.quantised_cache import AnyCache
from bankml_kernels.runtime.memory import aligned_zeros
from bankml_kernels.runtime.program import Step

MATMUL, ADD, SCALE, COPY = "matmul", "add", "scale", "copy"


@dataclass(frozen=True, eq=False)
class Projection:
    site: Site
    tensor: Tensor
    scale: np.float32 | None  # of the product, before the bias
    bias: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Norm:
    site: Site
    weight: np.ndarray


@dataclass(frozen=True, eq=False)
class Node:
    """`op` is "matmul", "prepare" (of a matmul's input), "add", "scale", "copy", or an op that has kernels.

    `output` holds the node's result until a later node reuses the buffer. A preparation or a copy has none.
    `input` is a matmul's, or an op's first. It holds only until the node runs.
    """

    name: str
    op: str
    kernel: str
    steps: tuple[Step, ...]
    output: np.ndarray | None
    input: np.ndarray | None = None

    @property
    def layer(self) -> int | None:
        return int(self.name.split(".")[1]) if self.name.startswith("blk.") else None


class Graph:
    """`bound` holds a Linear for each matmul's site, and a kernel for each op's."""

    def __init__(self, config: Config, bound: Mapping[Site, Any], tokens: int, threads: int) -> None:
        self._config, self._bound, self._threads = config, bound, threads
        self._workspace: Workspace = {}
        self.nodes: list[Node] = []
        self.embedded = self._buffer("embedded", (tokens, config.width))
        self.position = np.zeros(1, np.int64)  # of the first token
        self._angles = ops.rope_table(config.rope, tokens)
        self._record(
            "rope_angles", "rope", "table", [ops.rope_table_step(config.rope, self.position, self._angles)]
        )

    def norm(self, norm: Norm, x: np.ndarray) -> np.ndarray:
        out, width = self._buffer(norm.site.name, x.shape), len(norm.weight)
        rows = x.reshape(-1, width), norm.weight, self._config.norm_epsilon, out.reshape(-1, width)
        return self._apply(norm.site, ops.norm_steps, rows, out)

    def project(self, x: np.ndarray, *projections: Projection) -> list[np.ndarray]:
        layers: list[Linear] = [self._bound[projection.site] for projection in projections]
        outs = [self._buffer(p.site.name, (len(x), p.tensor.rows)) for p in projections]
        steps = projection_steps(layers, x, outs, self._workspace)
        for projection, layer, out in zip(projections, layers, outs, strict=True):
            name, own = (
                projection.site.name.removesuffix(".weight"),
                [s for s in steps if s.label[1] is layer],
            )
            if own[0].label[0] == PREPARE:
                self._record(f"{name}.input", PREPARE, layer.kernel.activations.name, [own.pop(0)])
            self._record(name, MATMUL, layer.kernel.name, own, out, x)
            if projection.scale is not None:
                self._record(f"{name}.scale", SCALE, SCALE, [scale_step(out, projection.scale, out)], out)
            if projection.bias is not None:
                self.add(f"{name}.bias", out, projection.bias)
        return outs

    def project_each(self, site: Site, x: np.ndarray, *projections: Projection) -> list[np.ndarray]:
        """The site's kernel says which of them share a preparation of `x`."""
        try:
            groups = ops.sharing_groups(self._bound[site], len(projections))
        except (TypeError, ValueError) as error:
            raise BankmlError(f"{site.name}: {error}") from error
        return [out for group in groups for out in self.project(x, *(projections[at] for at in group))]

    def split(self, x: np.ndarray, widths: Mapping[str, int]) -> list[np.ndarray]:
        """The columns of `x`, each part in a buffer of its own: the ops take no strides."""
        outs, start = [], 0
        for name, width in widths.items():
            out = self._buffer(name, (len(x), width))
            self._record(name, COPY, COPY, [scale_step(x[:, start : start + width], np.float32(1), out)])
            outs.append(out)
            start += width
        return outs

    def convolve(self, site: Site, bcx: np.ndarray, taps: np.ndarray, history: np.ndarray) -> np.ndarray:
        out = self._buffer(site.name, (len(bcx), taps.shape[1]))
        return self._apply(site, ops.convolution_steps, (bcx, taps, history, out), out)

    def rotate(self, site: Site, x: np.ndarray, which: str) -> None:
        self._apply(site, ops.rope_steps, (x, self._angles, self._config.rope), x, f"_{which}")

    def attend(self, site: Site, q: np.ndarray, k: np.ndarray, v: np.ndarray, cache: AnyCache) -> np.ndarray:
        out = self._buffer(site.name, q.shape)
        arguments = q, k, v, cache, self.position, out, self._threads, self._workspace
        return self._apply(site, ops.attention_steps, arguments, out).reshape(len(q), -1)

    def swiglu(self, site: Site, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
        out = self._buffer(site.name, gate.shape)
        return self._apply(site, ops.swiglu_steps, (gate, up, out), out)

    def add(self, name: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """In place."""
        self._record(name, ADD, ADD, [ops.add_step(x, y)], x)
        return x

    def _apply(
        self, site: Site, build: Any, arguments: tuple[Any, ...], out: np.ndarray, suffix: str = ""
    ) -> np.ndarray:
        kernel = self._bound[site]
        try:
            steps = build(kernel, *arguments)
        except ValueError as error:
            raise BankmlError(f"{site.name}: {error}") from error
        self._record(site.name + suffix, site.kind, kernel.name, steps, out, arguments[0])
        return out

    def _record(
        self,
        name: str,
        op: str,
        kernel: str,
        steps: Sequence[Step],
        output: np.ndarray | None = None,
        input: np.ndarray | None = None,
    ) -> None:
        self.nodes.append(Node(name, op, kernel, tuple(steps), output, input))

    def _buffer(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Every block uses the same one for the same job."""
        key = name.removesuffix(".weight").rpartition(".")[2], shape
        if key not in self._workspace:
            self._workspace[key] = aligned_zeros(shape, np.float32)
        return self._workspace[key]

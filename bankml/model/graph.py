"""Writes down a forward pass as nodes of steps over buffers that are made once. Nothing runs here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from bankml.architectures.config import Config
from bankml.errors import errors_as
from bankml.gguf import Tensor
from bankml.matmul.experts import expert_steps
from bankml.matmul.linear import PREPARE, Workspace, projection_steps
from bankml.model.choice import Site
from bankml.model.scaling import regroup_step, scale_step
from bankml_kernels import ops
from bankml_kernels.ops import dispatch
from bankml_kernels.ops.dispatch import Routes
from bankml_kernels.ops.hadamard import hadamard_steps
from bankml_kernels.ops.online_softmax import Sight
from bankml_kernels.ops.quantised_cache import AnyCache
from bankml_kernels.ops.routing import routing_steps
from bankml_kernels.runtime.memory import aligned_zeros, reused
from bankml_kernels.runtime.program import Step

MATMUL, ADD, SCALE, COPY = "matmul", "add", "scale", "copy"
GROUP, MIX, SHARED = "group", "mix", "shared_gate"  # on the way to the experts, and back


@dataclass(frozen=True, eq=False)
class Hadamard:
    """Of one input, for every matrix that takes it."""

    site: Site
    block: int
    signs: np.ndarray
    heads: tuple[int, int] | None = None  # a row is first seen as this grid of heads, and transposed


@dataclass(frozen=True, eq=False)
class Projection:
    """For experts, `scale` and `bias` have a first axis of experts."""

    site: Site
    tensor: Tensor
    scale: np.ndarray | None  # of the product, before the bias
    bias: np.ndarray | None
    hadamard: Hadamard | None = None


@dataclass(frozen=True, eq=False)
class Norm:
    site: Site
    weight: np.ndarray


@dataclass(frozen=True, eq=False)
class Node:
    """`op` is "matmul", "prepare" (of a matmul's input), an op that has kernels, or a small fixed step.

    `output` holds the node's result until a later node reuses the buffer. A preparation or a copy has none.
    `input` is a matmul's, or an op's first. It holds only until the node runs. Among experts, they have a row
    for each slot of `output_routes` and `input_routes`.
    """

    name: str
    op: str
    kernel: str
    steps: tuple[Step, ...]
    output: np.ndarray | None
    input: np.ndarray | None = None
    output_routes: Routes | None = None
    input_routes: Routes | None = None

    @property
    def layer(self) -> int | None:
        return int(self.name.split(".")[1]) if self.name.startswith("blk.") else None

    def by_token(self, which: str) -> np.ndarray:
        """The "input" or "output" as (tokens, values). A token's experts follow each other, best first."""
        array, routes = getattr(self, which), getattr(self, f"{which}_routes")
        own: np.ndarray = array[routes.slots] if routes else array
        return own.reshape(len(own), -1)


class Graph:
    """`bound` holds a Linear for each matmul's site, and a kernel for each op's."""

    def __init__(self, config: Config, bound: Mapping[Site, Any], tokens: int, threads: int) -> None:
        self._bound, self._threads, self.norm_epsilon = bound, threads, config.norm_epsilon
        self._workspace: Workspace = {}
        self._rotated: dict[Hadamard, np.ndarray] = {}
        # From `route` to `mix`, matmuls are the experts'. The first of them turns tokens into slots.
        self._routes: Routes | None = None
        self._slots: Routes | None = None
        self.nodes: list[Node] = []
        self.embedded = self._buffer("embedded", (tokens, config.width))
        self.per_layer = self._buffer("per_layer", (tokens, config.layers * config.per_layer_width))
        self.position = np.zeros(1, np.int64)  # of the first token
        self._angles = {rope: ops.rope_table(rope, tokens) for rope in config.ropes}
        steps = [ops.rope_table_step(rope, self.position, table) for rope, table in self._angles.items()]
        self.record("rope_angles", "rope", steps, kernel="table")

    def norm(self, norm: Norm | None, x: np.ndarray) -> np.ndarray:
        if norm is None:
            return x
        out, width = self._buffer(norm.site.name, x.shape), len(norm.weight)
        rows = x.reshape(-1, width), norm.weight, self.norm_epsilon, out.reshape(-1, width)
        return self._apply(norm.site, ops.norm_steps, rows, out)

    def project(self, x: np.ndarray, *projections: Projection) -> list[np.ndarray]:
        outs = []
        for hadamard, group in groupby(projections, lambda projection: projection.hadamard):
            outs += self._project(self._rotate_input(hadamard, x) if hadamard else x, list(group))
        self._slots = self._routes
        return outs

    def _project(self, x: np.ndarray, projections: list[Projection]) -> list[np.ndarray]:
        layers, routes = [self._bound[projection.site] for projection in projections], self._routes
        rows = len(routes.tokens if routes else x)
        outs = [self._buffer(p.site.name, (rows, p.tensor.shape[-2])) for p in projections]
        if routes:
            steps = expert_steps(layers, x, outs, routes, self._slots is None, self._workspace)
        else:
            steps = projection_steps(layers, x, outs, self._workspace)
        for projection, layer, out in zip(projections, layers, outs, strict=True):
            name, own = (
                projection.site.name.removesuffix(".weight"),
                [s for s in steps if s.label[1] is layer],
            )
            # Only those that lead: a GPU's share may prepare again, between its launch and its end.
            if leading := next(at for at, step in enumerate(own) if step.label[0] != PREPARE):
                self.record(f"{name}.input", PREPARE, own[:leading], kernel=layer.kernel.activations.name)
            self.nodes.append(
                Node(name, MATMUL, layer.kernel.name, tuple(own[leading:]), out, x, routes, self._slots)
            )
            self._adjust(name, projection, out)
        return outs

    def _adjust(self, name: str, projection: Projection, out: np.ndarray) -> None:
        scale, bias = projection.scale, projection.bias
        if not self._routes:
            if scale is not None:
                self.scale(f"{name}.scale", out, scale[0])
            if bias is not None:
                self.add(f"{name}.bias", out, bias)
        elif scale is not None or bias is not None:
            count, op = projection.tensor.shape[0], SCALE if bias is None else ADD
            scale = np.ones(count, np.float32) if scale is None else scale
            bias = np.zeros((1, out.shape[1]), np.float32) if bias is None else bias
            step = dispatch.adjust_step(out, self._routes, scale, bias)
            self.nodes.append(Node(f"{name}.{op}", op, op, (step,), out, None, self._routes))

    def _rotate_input(self, hadamard: Hadamard, x: np.ndarray) -> np.ndarray:
        if hadamard not in self._rotated:
            if hadamard.heads:
                regrouped = self._buffer("regrouped", x.shape)
                self.record(f"{hadamard.site.name}.heads", COPY, [regroup_step(x, hadamard.heads, regrouped)])
                x = regrouped
            arguments = x, hadamard.signs, hadamard.block
            self._rotated[hadamard] = self.apply(hadamard.site, hadamard_steps, x.shape, *arguments)
        return self._rotated[hadamard]

    def project_each(self, site: Site, x: np.ndarray, *projections: Projection) -> list[np.ndarray]:
        """The site's kernel says which of them share a preparation of `x`."""
        with errors_as(site.name, TypeError, ValueError):
            groups = ops.sharing_groups(self._bound[site], len(projections))
        return [out for group in groups for out in self.project(x, *(projections[at] for at in group))]

    def route(self, site: Site, logits: np.ndarray, bias: np.ndarray, is_sigmoid: bool, used: int) -> None:
        routes = dispatch.empty_routes(len(logits), len(bias), used)
        self._apply(
            site, routing_steps, (logits, bias, is_sigmoid, routes.chosen, routes.weights), routes.weights
        )
        self.record(f"{site.name}.group", GROUP, [dispatch.grouping_step(routes, len(bias))])
        self._routes = routes

    def mix(self, name: str, results: np.ndarray) -> np.ndarray:
        routes = self._routes
        assert routes
        self._routes = self._slots = None
        out = self._buffer(name, (len(routes.chosen), results.shape[1]))
        self.record(name, MIX, [dispatch.mix_step(results, routes, out)], out)
        return out

    def copy(self, name: str, x: np.ndarray) -> np.ndarray:
        """Into a buffer of its own: the ops take no strides."""
        out = self._buffer(name, x.shape)
        self.record(name, COPY, [scale_step(x, np.float32(1), out)])
        return out

    def split(self, x: np.ndarray, widths: Mapping[str, int]) -> list[np.ndarray]:
        parts = np.split(x, np.cumsum(list(widths.values()))[:-1], axis=1)
        return [self.copy(name, part) for name, part in zip(widths, parts, strict=True)]

    def rotate(self, site: Site, rope: ops.Rope, x: np.ndarray, which: str) -> None:
        self._apply(site, ops.rope_steps, (x, self._angles[rope][-len(x) :], rope), x, f"_{which}")

    def attend(
        self, site: Site, q: np.ndarray, k: Any, v: Any, cache: AnyCache, sight: Sight | None
    ) -> np.ndarray:
        out, skipped = self._buffer(site.name, q.shape), len(self.embedded) - len(q)
        arguments = q, k, v, cache, self.position, out, self._threads, self._workspace, sight, skipped
        return self._apply(site, ops.attention_steps, arguments, out).reshape(len(q), -1)

    def gate(self, site: Site, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
        return self.apply(site, ops.gate_steps, gate.shape, gate, up)

    def add(self, name: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """In place."""
        self.record(name, ADD, [ops.add_step(x, y)], x)
        return x

    def scale(self, name: str, x: np.ndarray, factor: np.float32) -> None:
        """In place."""
        self.record(name, SCALE, [scale_step(x, factor, x)], x)

    def apply(
        self, site: Site, build: Callable[..., Any], shape: tuple[int, ...], *inputs: Any
    ) -> np.ndarray:
        """For a builder whose last argument is its result, which has this shape."""
        out = self._buffer(site.name, shape)
        return self._apply(site, build, (*inputs, out), out)

    def _apply(
        self, site: Site, build: Any, arguments: tuple[Any, ...], out: np.ndarray, suffix: str = ""
    ) -> np.ndarray:
        kernel = self._bound[site]
        with errors_as(site.name, ValueError):
            steps = tuple(build(kernel, *arguments))
        name, slots = site.name + suffix, self._slots
        self.nodes.append(Node(name, site.kind, kernel.name, steps, out, arguments[0], slots, slots))
        return out

    def record(
        self, name: str, op: str, steps: Sequence[Step], output: np.ndarray | None = None, kernel: str = ""
    ) -> None:
        """Steps that no kernel stands in for."""
        self.nodes.append(Node(name, op, kernel or op, tuple(steps), output))

    def _buffer(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Every block uses the same one for the same job."""
        job = name.removesuffix(".weight").rpartition(".")[2]
        return reused(self._workspace, job, aligned_zeros, shape, np.float32)

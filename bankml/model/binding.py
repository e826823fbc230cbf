"""A decoder with a kernel at every site and its weights packed for them, and the passes that run it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from bankml.conformance.draft import AnyKernel, Version
from bankml.conformance.result import named_with_code
from bankml.errors import BankmlError
from bankml.matmul.experts import ExpertLinear
from bankml.matmul.linear import Linear, compile_steps
from bankml.model.choice import Override, Site, apply_overrides, overridden
from bankml.model.decoder import Decoder
from bankml.model.graph import Graph, Node
from bankml.progress import DELAY_SECONDS, Bar
from bankml_kernels.ops.record import ATTENTIONS
from bankml_kernels.ops.rope import EXACT_MULTIPLE


@dataclass(frozen=True, eq=False)
class BoundModel:
    decoder: Decoder
    kernels: dict[Site, AnyKernel]
    layers: dict[Site, Linear]

    @property
    def faults(self) -> dict[str, str]:
        """The first failure of each kernel that is known to give wrong answers, by its name."""
        results = (kernel.conformance for kernel in users_kernels(self.kernels))
        return {result.kernel.name: result.failures[0] for result in results if not result.passed}

    def refuse_to_time_faults(self) -> None:
        for name, failure in self.faults.items():
            raise BankmlError(f"{name} gives wrong answers, so it gets no speed: {failure}")

    @property
    def summary(self) -> str:
        """The kernels of each format and op. A user's has its digest."""
        names: dict[str, dict[str, None]] = {}
        for site, kernel in self.kernels.items():
            names.setdefault(site.kind, {})[named_with_code(kernel)] = None
        cache = "" if self.decoder.kv == "F16" else f", {self.decoder.kv} KV cache"
        return ", ".join(f"{kind} {'+'.join(own)}" for kind, own in names.items()) + cache


def users_kernels(kernels: Mapping[Site, AnyKernel]) -> dict[Any, list[Site]]:
    """Each with the sites where it runs."""
    sites: dict[Any, list[Site]] = {}
    for site, kernel in kernels.items():
        if isinstance(kernel, Version):
            sites.setdefault(kernel, []).append(site)
    return sites


def bind(
    decoder: Decoder,
    overrides: Sequence[Override],
    threads: int,
    previous: BoundModel | None = None,
    planned: Mapping[Site, str] | None = None,
) -> BoundModel:
    """Overrides go on top of `previous` or `planned`. Weights that `previous` packed alike are shared."""
    _refuse_inexact_rope(decoder, overrides)
    if previous:
        kernels = kernels_like(previous, decoder, overrides)
    else:
        kernels = apply_overrides(decoder.sites, planned or {}, overrides)
    _refuse_another_cache(decoder, kernels)
    for version, sites in users_kernels(kernels).items():
        version.trials.meet([site.checked_shape for site in sites])
        version.trials.warn_if_wrong()

    def pack(site: Site) -> Linear:
        kernel: Any = kernels[site]
        is_same = previous and previous.decoder.matrices.get(site) is decoder.matrices[site]
        if previous and is_same and previous.layers[site].fits(kernel):
            return previous.layers[site].with_kernel(kernel)
        layer = packed_layer(decoder, site, kernel, threads)
        decoder.matrices[site].release()  # or the file's pages would be a second resident copy
        return layer

    # A matrix is in memory twice while it is packed, so the largest go while little else is there.
    order = sorted(decoder.matrices, key=lambda site: -decoder.matrices[site].nbytes)
    with ThreadPoolExecutor(threads) as packers:
        bar = Bar(packers.map(pack, order), "packing weights", len(order), delay=DELAY_SECONDS)
        packed = dict(zip(order, bar, strict=True))
    return BoundModel(decoder, kernels, {site: packed[site] for site in decoder.matrices})


def packed_layer(decoder: Decoder, site: Site, kernel: Any, threads: int) -> Linear:
    matrix, experts = decoder.matrices[site], decoder.config.experts
    if experts and len(matrix.shape) == 3:
        return ExpertLinear(matrix.blocks, site.kind, kernel, threads, experts.count, experts.used)
    return Linear(matrix.blocks, site.kind, kernel, threads)


def kernels_like(
    previous: BoundModel, decoder: Decoder, overrides: Sequence[Override]
) -> dict[Site, AnyKernel]:
    """A matrix in a new format gets the kernel that all others of that format have, if there is one."""
    used: dict[str, set[AnyKernel]] = {}
    for site, kernel in previous.kernels.items():
        used.setdefault(site.kind, set()).add(kernel)
    agreed = {kind: kernels.pop() for kind, kernels in used.items() if len(kernels) == 1}
    carried = {site: agreed[site.kind] for site in decoder.sites if site.kind in agreed}
    return apply_overrides(decoder.sites, carried | previous.kernels, overrides)


def _refuse_another_cache(decoder: Decoder, kernels: Mapping[Site, Any]) -> None:
    for site, kernel in kernels.items():
        if site.kind in ATTENTIONS and decoder.kv not in kernel.caches:
            raise BankmlError(
                f"the attention kernel {kernel.name!r} cannot read a {decoder.kv} KV cache; "
                "use the 'fast' one for attention, or an F16 cache"
            )


def _refuse_inexact_rope(decoder: Decoder, overrides: Sequence[Override]) -> None:
    if (dims := decoder.config.rope.dims) % EXACT_MULTIPLE:
        for site, choice in overridden(decoder.sites, overrides).items():
            if site.kind == "rope" and str(choice).lower() == "exact":
                raise BankmlError(
                    f"rope has no exact kernel for heads of {dims}, only for multiples of "
                    f"{EXACT_MULTIPLE}; use 'fast' or 'reference' for it"
                )


class Pass:
    """A compiled forward pass over a fixed number of tokens, on one session's states."""

    # A longer pass returns to Python after each block, so that an interrupt is heard.
    _UNINTERRUPTED_TOKENS = 4

    def __init__(self, model: BoundModel, states: list[Any], tokens: int, outputs: int, threads: int) -> None:
        self._decoder, self._threads = model.decoder, threads
        self._graph = Graph(model.decoder.config, model.kernels | model.layers, tokens, threads)
        self.logits = model.decoder(self._graph, states, outputs)
        self.nodes, self.residual = self._graph.nodes, self._graph.embedded  # blocks update it in place
        parts = groupby(self.nodes, lambda node: tokens > self._UNINTERRUPTED_TOKENS and node.layer)
        self._programs = [
            (compile_steps([step for node in nodes for step in node.steps]), nodes[0].layer is not None)
            for nodes in (list(part) for _, part in parts)
        ]
        self._step_seconds: list[np.ndarray] = []

    def run(self, ids: list[int], position: int, after_block: Callable[[], object] | None = None) -> None:
        self.run_from(self._embed(ids), position, after_block)

    def run_from(self, x: np.ndarray, position: int, after_block: Callable[[], object] | None = None) -> None:
        """`x` is what enters the first block: (tokens, width)."""
        self._load(x, position)
        self._step_seconds = []
        for program, is_block in self._programs:
            self._step_seconds.append(program.run(self._threads))
            if after_block and is_block:
                after_block()

    def node_seconds(self) -> np.ndarray:
        """What each of `nodes` took in the latest run."""
        starts = np.cumsum([0, *(len(node.steps) for node in self.nodes[:-1])])
        return np.add.reduceat(np.concatenate(self._step_seconds), starts)

    def trace(self, ids: list[int], position: int) -> Iterator[tuple[Node, np.ndarray]]:
        """Runs a node at a time, and yields a copy of each result as (tokens, values)."""
        nodes = self.node_by_node(ids, position)
        yield Node("token_embd", "embedding", "dequantise", (), None), self._decoder.embed(ids)
        for node, run in nodes:
            run()
            if node.output is not None:
                yield node, node.by_token("output").copy()

    def node_by_node(self, ids: list[int], position: int) -> Iterator[tuple[Node, Callable[[], object]]]:
        """Each node with what runs it, which the caller does before taking the next."""
        self._load(self._embed(ids), position)
        for node in self.nodes:
            yield node, partial(compile_steps(node.steps).run, self._threads)

    def _embed(self, ids: list[int]) -> np.ndarray:
        if per_layer := self._decoder.per_layer:
            self._graph.per_layer[:] = per_layer.rows(ids)
        return self._decoder.embed(ids)

    def _load(self, x: np.ndarray, position: int) -> None:
        self.residual[:] = x
        self._graph.position[0] = position

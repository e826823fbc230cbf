"""A build's matmuls, through the back end interface alone, which changes least between releases."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from ctypes import c_int, c_void_p
from itertools import groupby
from typing import NamedTuple

import numpy as np

from bankml.errors import BankmlError
from bankml.reference.foreign.facts import Facts
from bankml.reference.foreign.loading import Libraries
from bankml.reference.ggml_types import F32, Matrix, Stack
from bankml.reference.library import Tensor, backend_function
from bankml.reference.placement import Context, Placed, Products
from bankml.timing import Contender, take_turn, workers_apart

_REFRESHED_BYTES = 256 << 20
_M_MMAP_THRESHOLD = -3
_SHORT_NS = 50_000_000


class Product(NamedTuple):
    format: str
    blocks: np.ndarray  # uint8 (rows, row_bytes)
    x: np.ndarray  # float32 (tokens, cols). Products that have the same array share one input tensor.
    stack: Stack | None = None


class _Graph:
    """With its own weights, back ends and work buffers."""

    def __init__(self, matmuls: "Matmuls", products: Sequence[Product]) -> None:
        ggml, accelerators = matmuls.ggml, matmuls.libraries.accelerators
        self.products, self._context = products, Products(ggml, len(products))
        self.weights = Placed(
            ggml, [matmuls.matrix(each.blocks, each.format, each.stack) for each in products]
        )
        pairs = zip(self.weights.tensors, products, strict=True)
        self._nodes = [self._context.node(weight, each.x, each.stack) for weight, each in pairs]
        self._context.allocate(nan=True)

        def accelerator(node: int, home: int) -> str | None:
            """llama.cpp's scheduler offers a node to these before the CPU."""
            for name, device in accelerators.items():
                if ggml.backend_dev_supports_buft(device, home) and ggml.backend_dev_supports_op(
                    device, node
                ):
                    return name
            return None

        takers = list(map(accelerator, self._nodes, self.weights.homes))
        self.paths = [taker or name for taker, name in zip(takers, self.weights.placements, strict=True)]
        self.is_accelerated = any(takers)
        backends = {taker: matmuls.backend(taker) for taker in set(takers)}
        for backend in backends.values():
            self._context.owned.callback(ggml.backend_free, backend)
        self._splits = []
        for taker, own in groupby(zip(takers, self._nodes, strict=True), lambda pair: pair[0]):
            nodes = [node for _, node in own]
            graph = self._context.graph(nodes, Products.TENSORS_EACH * len(nodes))
            self._splits.append((backends[taker], graph))

    def run(self, _threads: int = 0) -> None:
        for backend, graph in self._splits:
            if status := self._context.ggml.backend_graph_compute(backend, graph):
                raise BankmlError(f"it could not compute the graph (status {status})")

    def output(self, node: int) -> np.ndarray:
        product = self.products[node]
        return self._context.read(self._nodes[node], (len(product.x), len(product.blocks)))


class Matmuls:
    def __init__(self, libraries: Libraries, facts: Facts, threads: int) -> None:
        self.libraries, self.ggml, self.threads = libraries, libraries.ggml, threads
        self._types = {kind.name: kind for kind in facts.types}
        self._slices: list[_Graph] = []
        self._costs: dict[int, int] = {}  # of each slice's latest turn
        self._stalest = 0
        self._require_known_tensors()
        x = np.zeros((1, 16), np.float32)
        self._busywork = _Graph(self, [Product("F32", np.zeros((16, x.nbytes), np.uint8), x)])
        self._busywork.run()  # its workers must exist before this thread is kept to one CPU

    def matrix(self, blocks: np.ndarray, format: str, stack: Stack | None = None) -> Matrix:
        return Matrix(np.ascontiguousarray(blocks), self._types[format], stack)

    def backend(self, accelerator: str | None) -> int:
        ggml = self.ggml
        device = self.libraries.accelerators.get(accelerator or "")
        registry = ggml.backend_dev_backend_reg(device) if device else ggml.backend_cpu_reg()
        backend: int = ggml.backend_dev_init(device or ggml.backend_reg_dev_get(registry, 0), None)
        set_threads = backend_function(ggml, "ggml_backend_set_n_threads", None, c_void_p, c_int, of=registry)
        set_threads(backend, self.threads)
        if not device:
            attach = backend_function(ggml, "ggml_backend_cpu_set_threadpool", None, c_void_p, c_void_p)
            attach(backend, self.libraries.threadpool(self.threads))
        return backend

    def timed(
        self, run: Callable[[int], object], warm_up: Callable[[int], object] | None, pinned: bool
    ) -> int:
        """Nanoseconds. An accelerator may start threads as it runs, and they would inherit one pinned CPU."""
        turn = workers_apart if pinned else nullcontext
        return take_turn(Contender("", run, warm_up or self._busywork.run, turn), self.threads).ns

    def quantise(self, values: np.ndarray, format: str) -> np.ndarray:
        kind, (rows, cols) = self._types[format], values.shape
        out = np.zeros((rows, cols // kind.block_weights * kind.block_bytes), np.uint8)
        importance = np.ones(cols, np.float32)
        weights = importance.ctypes.data if self.ggml.quantize_requires_imatrix(kind.type_id) else None
        self.ggml.quantize_chunk(kind.type_id, values.ctypes.data, out.ctypes.data, 0, rows, cols, weights)
        return out

    def dequantise(self, blocks: np.ndarray, format: str) -> np.ndarray:
        return self.matrix(blocks, format).dequantised(self.ggml)

    def multiply(self, product: Product) -> tuple[np.ndarray, str]:
        """The product, and the path that it took."""
        graph = _Graph(self, [product])
        graph.run()
        return graph.output(0), graph.paths[0]

    def unstage(self) -> None:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)  # or a new buffer would get the old one's pages
        self._slices, self._costs, self._stalest = [], {}, 0

    def stage(self, products: Sequence[Product]) -> list[str]:
        self._slices.append(_Graph(self, products))
        return self._slices[-1].paths

    def refresh(self) -> None:
        """Places the stalest slices anew, so that no build gains all race long from where its memory lies."""
        left = _REFRESHED_BYTES
        for _ in self._slices:
            place, old = self._stalest, self._slices[self._stalest]
            if (left := left - sum(each.blocks.nbytes for each in old.products)) < 0:
                break
            self._slices[place] = _Graph(self, old.products)
            if self._costs.get(place, 0) < _SHORT_NS:  # its work buffer's page faults would show
                self._slices[place].run()
            self._stalest = (place + 1) % len(self._slices)

    def run_slice(self, place: int, in_cache: bool = False) -> int:
        graph = self._slices[place]
        self._costs[place] = self.timed(graph.run, graph.run if in_cache else None, not graph.is_accelerated)
        return self._costs[place]

    def output(self, place: int, node: int) -> np.ndarray:
        """From a run of its own, as the graph may be new."""
        self._slices[place].run()
        return self._slices[place].output(node)

    def _require_known_tensors(self) -> None:
        context = Context(self.ggml, 1)
        tensor = Tensor.from_address(context.input(np.zeros((5, 3))))
        if (tensor.type, tensor.buffer, *tensor.lengths) != (F32, None, 3, 5, 1, 1):
            raise BankmlError("its ggml_tensor is laid out in a way that bankml does not know")

"""Single ggml ops, each run as the graph that llama.cpp builds for it: oracles, and the baselines of races.

Arrays have the shapes that the builders in bankml_kernels.ops take.
"""

from collections.abc import Sequence
from ctypes import c_float, c_int, c_int64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from bankml.errors import BankmlError
from bankml.reference.ggml_graph import Computation
from bankml.reference.ggml_types import checked_matrix
from bankml.reference.library import Tensor, function, load
from bankml.reference.placement import Context
from bankml_kernels.ops import Rope
from bankml_kernels.ops.gates import OAI_LIMIT, OAI_SLOPE
from bankml_kernels.ops.online_softmax import Sight, full_sight
from bankml_kernels.ops.routing import LEAST_TOTAL

_P = c_void_p
# The arguments that follow the context. Each function returns a tensor.
_NODES: dict[str, tuple[Any, ...]] = {
    "permute": (_P, c_int, c_int, c_int, c_int),
    "get_rows": (_P, _P),
    "rms_norm": (_P, c_float),
    **dict.fromkeys(["sigmoid", "silu", "tanh", "soft_max", "sum_rows"], (_P,)),
    **dict.fromkeys(["add", "mul", "div", "mul_mat", "swiglu_split", "geglu_split"], (_P, _P)),
    "reshape_2d": (_P, c_int64, c_int64),
    "reshape_3d": (_P, c_int64, c_int64, c_int64),
    "scale": (_P, c_float),
    "clamp": (_P, c_float, c_float),
    "argsort_top_k": (_P, c_int),
    "rope_ext": (_P, _P, _P, c_int, c_int, c_int, *[c_float] * 6),
    "ssm_conv": (_P, _P),
    "swiglu_oai": (_P, _P, c_float, c_float),
    "gated_delta_net": (*[_P] * 6, c_int64),
    "flash_attn_ext": (_P, _P, _P, _P, c_float, c_float, c_float),
}
_ROPE_MODES = {"adjacent": 0, "halves": 2}
_MOST_TENSORS = 16
_IS_HADAMARD = 1  # ggml_op_hint
_CELL_PADDING = 256  # llama_kv_cache::get_n_kv


@cache
def _node_function(name: str) -> Any:
    return function(f"ggml_{name}", _P, _P, *_NODES[name])


class OpGraph(Context):
    """A small graph, which can be evaluated once, or timed in an `OpPass`."""

    def __init__(self) -> None:
        super().__init__(load(), _MOST_TENSORS)

    def node(self, name: str, *arguments: Any) -> int:
        tensor: int = _node_function(name)(self.address, *arguments)
        return tensor

    def finish(self, result: int, shape: tuple[int, ...]) -> "OpGraph":
        self._result, self._shape = result, shape
        self.allocate()
        return self

    def evaluate(self, threads: int = 1) -> np.ndarray:
        Computation(self.graph([self._result], _MOST_TENSORS), threads).run()
        return self.read(self._result, self._shape)


class OpPass(Computation):
    """Each of `graphs` in turn, `repeats` times over, in one launch, as ggml runs a token.

    They are alike, and all write to the first one's result, as a model's layers share a buffer.
    """

    def __init__(self, graphs: Sequence[OpGraph], repeats: int, threads: int) -> None:
        ggml, results = load(), [graph._result for graph in graphs]
        self._graphs, self._context = graphs, Context(ggml, 0)  # they own the tensors, and it the whole graph
        for result in results:
            Tensor.from_address(result).data = Tensor.from_address(results[0]).data
        whole = self._context.graph(results, _MOST_TENSORS * len(graphs) * repeats)
        nodes = [ggml.graph_node(whole, place) for place in range(ggml.graph_n_nodes(whole))]
        for node in nodes * (repeats - 1):
            ggml.graph_add_node(whole, node)
        super().__init__(whole, threads)


def _require(fits: bool, wanted: str, *arrays: np.ndarray) -> None:
    """ggml aborts the process on shapes that it does not like."""
    if not fits or not all(array.size for array in arrays):
        raise BankmlError(f"expected {wanted}, not shapes {', '.join(str(array.shape) for array in arrays)}")


def embedding_graph(blocks: np.ndarray, format: str, ids: np.ndarray) -> OpGraph:
    matrix, graph = checked_matrix(blocks, format), OpGraph()
    _require(ids.ndim == 1 and all(0 <= row < matrix.rows for row in ids), "a list of the matrix's rows", ids)
    rows = graph.node("get_rows", graph.matrix(matrix), graph.input(ids, "int32"))
    return graph.finish(rows, (len(ids), matrix.cols))


def norm_graph(x: np.ndarray, weight: np.ndarray, epsilon: float) -> OpGraph:
    fits = x.ndim == 2 and weight.shape == x.shape[1:] and epsilon >= 0
    _require(fits, "(rows, width), (width,) and an epsilon from 0", x, weight)
    graph = OpGraph()
    normed = graph.node("rms_norm", graph.input(x), epsilon)
    return graph.finish(graph.node("mul", normed, graph.input(weight)), x.shape)


def convolution_graph(products: np.ndarray, taps: np.ndarray, silu: bool = False) -> OpGraph:
    """Without the gates. `products` (tokens, channels) begins with the history."""
    fits = (
        products.ndim == taps.ndim == 2 and products.shape[1] == taps.shape[1] and len(products) >= len(taps)
    )
    _require(fits, "(history and tokens, channels) and (taps, channels)", products, taps)
    graph = OpGraph()
    result = graph.node("ssm_conv", graph.input(products.T), graph.input(taps.T))
    result = graph.node("silu", result) if silu else result
    return graph.finish(result, (len(products) - len(taps) + 1, taps.shape[1]))


def rope_graph(x: np.ndarray, position: int, rope: Rope) -> OpGraph:
    """`position` is that of the first token."""
    fits = x.ndim == 3 and x.shape[2] >= rope.dims and x.shape[2] % 2 == 0
    _require(fits, f"(tokens, heads, an even head size from {rope.dims})", x)
    graph, factors = OpGraph(), None
    if rope.frequency_factors:
        # ggml reads a factor for every pair of the head, rotated or not.
        factors = graph.input(np.resize(rope.frequency_factors, x.shape[2] // 2))
    tensors = graph.input(x), graph.input(position + np.arange(len(x)), "int32"), factors
    layout = rope.dims, _ROPE_MODES[rope.pairing], rope.original_context
    yarn = rope.frequency_scale, rope.ext_factor, rope.attn_factor, rope.beta_fast, rope.beta_slow
    return graph.finish(graph.node("rope_ext", *tensors, *layout, rope.base, *yarn), x.shape)


def gate_graph(op: str, gate: np.ndarray, up: np.ndarray) -> OpGraph:
    _require(gate.ndim == 2 and gate.shape == up.shape, "two of (tokens, width)", gate, up)
    graph = OpGraph()
    gates, ups = graph.input(gate), graph.input(up)
    if op == "sigmoid_gate":
        result = graph.node("mul", ups, graph.node("sigmoid", gates))
    elif op == "swiglu_oai":
        result = graph.node(op, gates, ups, OAI_SLOPE, OAI_LIMIT)
    else:
        result = graph.node(f"{op}_split", gates, ups)
    return graph.finish(result, gate.shape)


def softcap_graph(x: np.ndarray, cap: float) -> OpGraph:
    _require(x.ndim == 2, "(tokens, width)", x)
    graph = OpGraph()
    squashed = graph.node("tanh", graph.node("scale", graph.input(x), 1 / cap))
    return graph.finish(graph.node("scale", squashed, cap), x.shape)


def hadamard_signs(block: int) -> np.ndarray:
    from scipy.linalg import hadamard  # loading a model imports this module, and needs no SciPy

    return np.asarray(hadamard(block, np.int8))


def hadamard_graph(x: np.ndarray, signs: np.ndarray, block: int) -> OpGraph:
    """The hint makes ggml use its fast transform, and not the matrix."""
    fits = x.ndim == 2 and signs.shape == x.shape[1:] and block.bit_count() == 1 and len(signs) % block == 0
    _require(fits, "(tokens, whole blocks of a power of two) and (width,)", x, signs)
    graph = OpGraph()
    flipped = graph.node("mul", graph.input(x), graph.input(signs))
    matrix = graph.input(hadamard_signs(block) * np.float32(block**-0.5))
    result = graph.node("mul_mat", matrix, graph.node("reshape_2d", flipped, block, x.size // block))
    function("ggml_mul_mat_set_hint", None, _P, c_int)(result, _IS_HADAMARD)
    return graph.finish(result, x.shape)


def routing_graph(logits: np.ndarray, bias: np.ndarray, is_sigmoid: bool, used: int) -> OpGraph:
    """Of the weights, best first. A bias of zeros is not added, as in a model that has none."""
    fits = logits.ndim == 2 and bias.shape == logits.shape[1:] and 0 < used <= len(bias)
    _require(fits, f"(tokens, at least {used} experts) and (experts,)", logits, bias)
    graph, (tokens, experts) = OpGraph(), logits.shape
    scores = graph.node("sigmoid" if is_sigmoid else "soft_max", graph.input(logits))
    keys = graph.node("add", scores, graph.input(bias)) if bias.any() else scores
    chosen = graph.node("argsort_top_k", keys, used)
    picked = graph.node("get_rows", graph.node("reshape_3d", scores, 1, experts, tokens), chosen)
    picked = graph.node("reshape_2d", picked, used, tokens)
    total = graph.node("clamp", graph.node("sum_rows", picked), LEAST_TOTAL, np.inf)
    return graph.finish(graph.node("div", picked, total), (tokens, used))


def gated_delta_graph(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, decay: np.ndarray, beta: np.ndarray, state: np.ndarray
) -> OpGraph:
    """ggml scales the queries itself, takes the decay's logarithm, and keeps each state transposed."""
    alike = q.ndim == v.ndim == 3 and q.shape == k.shape and q.shape[::2] == v.shape[::2] and q.size > 0
    fits = alike and v.shape[1] % q.shape[1] == 0 and decay.shape == beta.shape == v.shape[:2]
    wanted = "three of (tokens, heads, head_size), two of (tokens, heads) and (heads, head_size, head_size)"
    _require(fits and state.shape == (*v.shape[1:], v.shape[2]), wanted, q, k, v, decay, beta, state)
    with np.errstate(divide="ignore"):
        gates = np.log(decay)[..., None], beta[..., None]
    graph = OpGraph()
    inputs = map(graph.input, (q * np.sqrt(v.shape[2]), k, v, *gates, state.swapaxes(1, 2)))
    return graph.finish(graph.node("gated_delta_net", *inputs, 1), v.shape)


def seen_cells(tokens: int, cells: int, window: int) -> np.ndarray:
    """(tokens, cells), for the last tokens of a context."""
    past = cells - tokens
    return np.tri(tokens, cells, past, bool) & ~np.tri(tokens, cells, past - min(window, cells), bool)


def attention_graph(q: np.ndarray, k: np.ndarray, v: np.ndarray, sight: Sight | None = None) -> OpGraph:
    """`k` and `v` are the whole context, (cells, kv_heads, head_size), and `q` belongs to its last tokens."""
    alike = q.ndim == k.ndim == 3 and k.shape == v.shape and q.shape[2] == k.shape[2] and k.size > 0
    fits = alike and len(q) <= len(k) and q.shape[1] % k.shape[1] == 0
    _require(fits, "(tokens, heads, head_size) and two of (cells, kv_heads, head_size)", q, k, v)
    graph, padding = OpGraph(), -len(k) % _CELL_PADDING
    cached = (graph.input(np.pad(x, [(0, padding), (0, 0), (0, 0)]), "float16") for x in (k, v))
    by_head = [graph.node("permute", tensor, 0, 2, 1, 3) for tensor in (graph.input(q), *cached)]
    window, sinks = sight or full_sight(q.shape[1])
    seen = np.pad(seen_cells(len(q), len(k), window), [(0, 0), (0, padding)])
    mask = graph.input(np.where(seen, 0, -np.inf), "float16")
    scale = np.float32(1) / np.sqrt(np.float32(q.shape[2]))
    result = graph.node("flash_attn_ext", *by_head, mask, scale, 0, 0)
    if np.isfinite(sinks).any():
        _require(sinks.shape == q.shape[1:2], "a sink for each head", q, sinks)
        function("ggml_flash_attn_ext_add_sinks", None, _P, _P)(result, graph.input(sinks))
    return graph.finish(result, q.shape)

"""llama.cpp's intermediate tensors, under the names that bankml's own nodes have."""

import numpy as np

from bankml.engine import Engine
from bankml.gate.checks import llama_beside
from bankml.reference.llama import LlamaCpp
from bankml.reference.llama_capture import Node

# Not "norm-*": asking for the bare RMS norm would stop ggml from fusing it with its weight.
_CAPTURED = (
    "embd",
    "node_*",
    "[QKV]cur*",
    "wqkv*",
    "kqv_*",
    "attn_out-*",
    "*_norm-*",
    "ffn_*",
    "l_out-*",
    "result_*",
    "model.*",
)
_UNWEIGHTED = {
    "wqkv_b": "attn_qkv.bias",
    "kqv_out": "attention",
    "ffn_inp": "mixed",
    "ffn_swiglu": "swiglu",
    "l_out": "out",
}
_ROTATED = {"Qcur": "rope_q", "Kcur": "rope_k"}
_OUTSIDE_BLOCKS = {"embd": "token_embd", "model.embed_tokens": "token_embd", "result_output": "output"}


def traced_llama(engine: Engine, context: int) -> LlamaCpp:
    return llama_beside(engine, context, capture=_CAPTURED)


def llama_tensors(llama: LlamaCpp, ids: list[int]) -> dict[str, np.ndarray]:
    """Feeds `ids`, and gives those of the last batch, each flat."""
    llama.feed(ids)
    tensors, layer = {}, ""
    for node in llama.nodes:
        if name := _our_name(node) or _unnamed_in_lfm2(node, layer):
            tensors[name], layer = node.values.reshape(-1), name.partition("blk.")[2].partition(".")[0]
    return tensors


def _unnamed_in_lfm2(node: Node, layer: str) -> str | None:
    """Its graph numbers these, so they are known by their inputs. `layer` is that of the tensor before."""
    kind = None
    if node.op == "ADD":
        kind = "mixed"
    elif node.op == "MUL" and ".conv.conv" in node.sources[1]:
        kind = "shortconv.conv"
    elif node.op == "ROPE":
        kind = "rope_q" if "q_layernorm" in node.sources[0] else "rope_k"
    return f"blk.{layer}.{kind}" if kind and layer and node.name.startswith("node_") else None


def _our_name(node: Node) -> str | None:
    if node.op in ("MUL", "ADD") and node.sources[1].endswith((".scale", ".bias")):
        return node.sources[1]
    if node.name in _OUTSIDE_BLOCKS:
        return _OUTSIDE_BLOCKS[node.name]
    weights = [name for name in node.sources if name.endswith(".weight")]
    if weights and node.op in ("MUL_MAT", "MUL"):
        return weights[0].removesuffix(".weight")
    stem, _, layer = node.name.partition("-")
    kind = (_ROTATED if node.op == "ROPE" else _UNWEIGHTED).get(stem)
    return f"blk.{layer}.{kind}" if kind and layer.isdigit() else None

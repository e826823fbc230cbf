"""The decoder that a file describes: embeddings, blocks, a last norm and the output matrix."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf import ModelFile, Tensor, can_dequantise, dequantise
from bankml.gguf.cache import Hold
from bankml.gguf.geometry import QKV, last_norm
from bankml.model.choice import Site
from bankml.model.config import Config, read_config
from bankml.model.graph import Graph, Norm, Projection
from bankml.model.layers import Attention, Block, FeedForward, FusedQKV, SeparateQKV, ShortConvolution
from bankml_kernels.ops.convolution import TAPS

_EMBEDDINGS = "token_embd.weight"
# Heads for reranking and for embeddings. llama.cpp loads them, and leaves them out of the logits.
_OTHER_HEADS = "cls.output.weight", "dense_2.weight", "dense_2.bias"


@dataclass(frozen=True, eq=False)
class Decoder:
    """It holds no kernels, so several engines can share it. `sites` are in the order that they run."""

    config: Config
    token_embd: Tensor
    blocks: tuple[Block, ...]
    output_norm: Norm
    output: Projection
    sites: tuple[Site, ...]
    shapes: dict[Site, tuple[int, ...]]
    matrices: dict[Site, Tensor]
    hold: Hold  # llama.cpp and the server open the file again by its path

    @property
    def vocabulary_size(self) -> int:
        return self.token_embd.rows

    def embed(self, ids: list[int]) -> np.ndarray:
        return dequantise(self.token_embd.blocks[ids], self.token_embd.format.name)

    def new_states(self, context: int) -> list[Any]:
        return [block.mixer.new_state(context) for block in self.blocks]

    def __call__(self, graph: Graph, states: list[Any], outputs: int) -> np.ndarray:
        """Logits (outputs, vocabulary) for the last `outputs` of the graph's tokens."""
        x = graph.embedded
        for block, state in zip(self.blocks, states, strict=True):
            x = block(graph, x, state, outputs if block is self.blocks[-1] else len(x))
        (logits,) = graph.project(graph.norm(self.output_norm, x), self.output)
        return logits


def read_decoder(file: ModelFile, context: int | None = None) -> Decoder:
    config = read_config(file, context)
    parts = _Parts(file, config)
    vocabulary = file.tensors[_EMBEDDINGS].rows if _EMBEDDINGS in file.tensors else 0
    token_embd = parts.tensor(_EMBEDDINGS, (vocabulary, config.width))
    blocks = tuple(parts.block(layer) for layer in range(config.layers))
    output_norm = parts.norm(last_norm(config.architecture), config.width)
    tied = None if "output.weight" in file.tensors else token_embd
    output = parts.projection("output", vocabulary, config.width, tied)
    if strays := [name for name in parts.unused if name not in (*config.rope_tensors, *_OTHER_HEADS)]:
        raise BankmlError(f"cannot run this model: bankml does not implement the tensor {strays[0]!r}")
    sites, hold = tuple(parts.shapes), Hold(file.path)
    return Decoder(config, token_embd, blocks, output_norm, output, sites, parts.shapes, parts.matrices, hold)


class _Parts:
    """Takes each tensor from the file once, checking its shape, since no kernel checks bounds."""

    def __init__(self, file: ModelFile, config: Config) -> None:
        self._config = config
        self.unused = dict(file.tensors)
        self.shapes: dict[Site, tuple[int, ...]] = {}
        self.matrices: dict[Site, Tensor] = {}

    def block(self, layer: int) -> Block:
        name, width, hidden = f"blk.{layer}", self._config.width, self._config.feed_forward
        kv_heads = self._config.layer_kv_heads[layer]
        return Block(
            name=name,
            attn_norm=self.norm(f"{name}.attn_norm", width),
            mixer=self._attention(name, kv_heads) if kv_heads else self._convolution(name),
            ffn_norm=self.norm(f"{name}.ffn_norm", width),
            feed_forward=FeedForward(
                ffn_gate_up=self._site(f"{name}.ffn_gate_up", "parallel_linear", 2 * hidden, width),
                ffn_gate=self.projection(f"{name}.ffn_gate", hidden, width),
                ffn_up=self.projection(f"{name}.ffn_up", hidden, width),
                swiglu=self._site(f"{name}.swiglu", "swiglu", hidden),
                ffn_down=self.projection(f"{name}.ffn_down", width, hidden),
            ),
        )

    def _attention(self, name: str, kv_heads: int) -> Attention:
        config, width, head = self._config, self._config.width, self._config.head_size
        for kind in "kv":  # for an 8-bit cache
            self._optional(f"{name}.attn_{kind}.{kind}_scale", 1)
        return Attention(
            kv_heads=kv_heads,
            head_size=head,
            qkv=self._qkv(name, (config.heads * head, kv_heads * head, kv_heads * head)),
            attn_q_norm=self.norm(f"{name}.attn_q_norm", head) if config.normalises_heads else None,
            attn_k_norm=self.norm(f"{name}.attn_k_norm", head) if config.normalises_heads else None,
            rope=self._site(f"{name}.rope", "rope", head),
            attention=self._site(f"{name}.attention", "attention", config.heads, kv_heads, head),
            attn_output=self.projection(f"{name}.attn_output", width, config.heads * head),
        )

    def _qkv(self, name: str, rows: tuple[int, ...]) -> SeparateQKV | FusedQKV:
        width, parts = (
            self._config.width,
            {f"{name}.{kind}": count for kind, count in zip(QKV, rows, strict=True)},
        )
        if f"{name}.attn_qkv.weight" not in self.unused:
            site = self._site(f"{name}.attn_qkv", "parallel_linear", sum(rows), width)
            return SeparateQKV(site, tuple(self.projection(*part, width) for part in parts.items()))
        fused = self.projection(f"{name}.attn_qkv", sum(rows), width)
        if fused.bias is None and any(f"{part}.bias" in self.unused for part in parts):
            biases = [self.tensor(f"{part}.bias", (count,)).values() for part, count in parts.items()]
            fused = replace(fused, bias=np.concatenate(biases))
        return FusedQKV(fused, parts)

    def _convolution(self, name: str) -> ShortConvolution:
        width = self._config.width
        return ShortConvolution(
            in_proj=self.projection(f"{name}.shortconv.in_proj", 3 * width, width),
            conv=self._site(f"{name}.shortconv.conv", "convolution", width, TAPS),
            taps=self.tensor(f"{name}.shortconv.conv.weight", (width, TAPS)).values().T.copy(),
            out_proj=self.projection(f"{name}.shortconv.out_proj", width, width),
        )

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self._site(name, "norm", width), self.tensor(f"{name}.weight", (width,)).values())

    def projection(self, name: str, rows: int, cols: int, tied: Tensor | None = None) -> Projection:
        tensor = tied or self.tensor(f"{name}.weight", (rows, cols))
        scale, bias = self._optional(f"{name}.scale", 1), self._optional(f"{name}.bias", rows)
        self._optional(f"{name}.input_scale", 1)  # for 4-bit activations, which ggml does not use on a CPU
        site = self._site(f"{name}.weight", tensor.format.name, rows, cols)
        self.matrices[site] = tensor
        return Projection(site, tensor, None if scale is None else scale[0], bias)

    def _optional(self, name: str, length: int) -> np.ndarray | None:
        return self.tensor(name, (length,)).values() if name in self.unused else None

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.unused:
            raise BankmlError(f"cannot run this model: the tensor {name!r} is missing")
        tensor = self.unused.pop(name)
        if tensor.shape != shape:
            raise BankmlError(
                f"cannot run this model: {name!r} is {tensor.shape}, and the header implies {shape}"
            )
        if not can_dequantise(tensor.format.name):
            raise BankmlError(f"cannot run this model: {name!r} is of type {tensor.format.name}")
        return tensor

    def _site(self, name: str, kind: str, *shape: int) -> Site:
        self.shapes[site := Site(name, kind)] = shape
        return site

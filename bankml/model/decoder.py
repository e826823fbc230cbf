"""The decoder that a file describes: embeddings, blocks, a last norm and the output matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf import ModelFile, Tensor, can_dequantise, dequantise
from bankml.gguf.geometry import last_norm
from bankml.model.choice import Site
from bankml.model.config import FREQUENCY_FACTORS, Config, read_config
from bankml.model.graph import Graph, Norm, Projection
from bankml.model.layers import Attention, Block, FeedForward, ShortConvolution
from bankml_kernels.ops.convolution import TAPS

_EMBEDDINGS = "token_embd.weight"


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


def read_decoder(file: ModelFile) -> Decoder:
    config = read_config(file)
    parts = _Parts(file, config)
    vocabulary = file.tensors[_EMBEDDINGS].rows if _EMBEDDINGS in file.tensors else 0
    token_embd = parts.tensor(_EMBEDDINGS, (vocabulary, config.width))
    blocks = tuple(parts.block(layer) for layer in range(config.layers))
    output_norm = parts.norm(last_norm(config.architecture), config.width)
    tied = None if "output.weight" in file.tensors else token_embd
    output = parts.projection("output", vocabulary, config.width, tied)
    if strays := [name for name in parts.unused if name != FREQUENCY_FACTORS]:
        raise BankmlError(f"cannot run this model: bankml does not implement the tensor {strays[0]!r}")
    return Decoder(
        config, token_embd, blocks, output_norm, output, tuple(parts.shapes), parts.shapes, parts.matrices
    )


class _Parts:
    """Takes each tensor from the file once, checking its shape, since no kernel checks bounds."""

    def __init__(self, file: ModelFile, config: Config) -> None:
        self._config = config
        self.unused = dict(file.tensors)
        self.shapes: dict[Site, tuple[int, ...]] = {}
        self.matrices: dict[Site, Tensor] = {}

    def block(self, layer: int) -> Block:
        name, width, hidden = f"blk.{layer}", self._config.width, self._config.feed_forward
        mixer = self._convolution if layer in self._config.convolution_layers else self._attention
        return Block(
            name=name,
            attn_norm=self.norm(f"{name}.attn_norm", width),
            mixer=mixer(name),
            ffn_norm=self.norm(f"{name}.ffn_norm", width),
            feed_forward=FeedForward(
                ffn_gate_up=self._site(f"{name}.ffn_gate_up", "parallel_linear", 2 * hidden, width),
                ffn_gate=self.projection(f"{name}.ffn_gate", hidden, width),
                ffn_up=self.projection(f"{name}.ffn_up", hidden, width),
                swiglu=self._site(f"{name}.swiglu", "swiglu", hidden),
                ffn_down=self.projection(f"{name}.ffn_down", width, hidden),
            ),
        )

    def _attention(self, name: str) -> Attention:
        config, width, head = self._config, self._config.width, self._config.head_size
        return Attention(
            config=config,
            attn_qkv=self._site(
                f"{name}.attn_qkv", "parallel_linear", (config.heads + 2 * config.kv_heads) * head, width
            ),
            attn_q=self.projection(f"{name}.attn_q", config.heads * head, width),
            attn_k=self.projection(f"{name}.attn_k", config.kv_heads * head, width),
            attn_v=self.projection(f"{name}.attn_v", config.kv_heads * head, width),
            attn_q_norm=self.norm(f"{name}.attn_q_norm", head) if config.normalises_heads else None,
            attn_k_norm=self.norm(f"{name}.attn_k_norm", head) if config.normalises_heads else None,
            rope=self._site(f"{name}.rope", "rope", head),
            attention=self._site(f"{name}.attention", "attention", config.heads, config.kv_heads, head),
            attn_output=self.projection(f"{name}.attn_output", width, config.heads * head),
        )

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
        bias = self.tensor(f"{name}.bias", (rows,)).values() if f"{name}.bias" in self.unused else None
        site = self._site(f"{name}.weight", tensor.format.name, rows, cols)
        self.matrices[site] = tensor
        return Projection(site, tensor, bias)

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

"""The decoder that a file describes: embeddings, blocks, a last norm and the output matrix."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bankml.architectures.config import Config, weight_shapes
from bankml.architectures.record import QKV
from bankml.errors import BankmlError
from bankml.gguf import ModelFile, Tensor, can_dequantise, dequantise
from bankml.hub.cache import Hold
from bankml.model.choice import Site
from bankml.model.config import EMBEDDINGS, read_config, rope_tensors
from bankml.model.graph import Graph, Norm, Projection
from bankml.model.layers import Attention, Block, FeedForward, FusedQKV, SeparateQKV, ShortConvolution
from bankml_kernels.ops.quantised_cache import BLOCK as KV_BLOCK
from bankml_kernels.ops.quantised_cache import KV_TYPES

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
    kv: str  # the type of its KV cache
    hold: Hold  # llama.cpp and the server open the file again by its path

    @property
    def vocabulary_size(self) -> int:
        return self.token_embd.rows

    @property
    def weights(self) -> dict[str, Tensor]:
        """Every matrix that it uses, by name, the embedding first."""
        return {tensor.name: tensor for tensor in (self.token_embd, *self.matrices.values())}

    @property
    def matrices_by_node(self) -> dict[str, Tensor]:
        """By the name of the matmul in a pass."""
        return {site.name.removesuffix(".weight"): tensor for site, tensor in self.matrices.items()}

    def embed(self, ids: list[int]) -> np.ndarray:
        return dequantise(self.token_embd.blocks[ids], self.token_embd.format.name)

    def new_states(self, context: int) -> list[Any]:
        return [block.mixer.new_state(context, self.kv) for block in self.blocks]

    def __call__(self, graph: Graph, states: list[Any], outputs: int) -> np.ndarray:
        """Logits (outputs, vocabulary) for the last `outputs` of the graph's tokens."""
        x = graph.embedded
        for block, state in zip(self.blocks, states, strict=True):
            x = block(graph, x, state, outputs if block is self.blocks[-1] else len(x))
        (logits,) = graph.project(graph.norm(self.output_norm, x), self.output)
        return logits


def checked_kv(kv: object) -> str:
    if not isinstance(kv, str) or kv.upper() not in KV_TYPES:
        raise BankmlError(f"kv is the KV cache's type, one of {', '.join(KV_TYPES)}; not {kv!r}")
    return kv.upper()


def read_decoder(file: ModelFile, context: int | None = None, kv: str = "F16") -> Decoder:
    config = read_config(file, context)
    if kv != "F16" and config.head_size % KV_BLOCK:
        raise BankmlError(
            f"a {kv} KV cache needs a head size that is a multiple of {KV_BLOCK}, not {config.head_size}"
        )
    parts = _Parts(file, config)
    token_embd = parts.tensor(EMBEDDINGS)
    blocks = tuple(parts.block(layer) for layer in range(config.layers))
    output_norm = parts.norm(config.architecture.last_norm)
    output = parts.projection("output", token_embd if config.tied else None)
    known = *rope_tensors(config.rope_scaling), *_OTHER_HEADS
    if strays := [name for name in parts.unused if name not in known]:
        raise BankmlError(f"cannot run this model: bankml does not implement the tensor {strays[0]!r}")
    sites, hold = tuple(parts.shapes), Hold(file.paths[0])
    return Decoder(
        config, token_embd, blocks, output_norm, output, sites, parts.shapes, parts.matrices, kv, hold
    )


class _Parts:
    """Takes each tensor from the file once, checking its shape, since no kernel checks bounds."""

    def __init__(self, file: ModelFile, config: Config) -> None:
        self._config, self._implied = config, weight_shapes(config)
        self.unused = dict(file.tensors)
        self.shapes: dict[Site, tuple[int, ...]] = {}
        self.matrices: dict[Site, Tensor] = {}

    def block(self, layer: int) -> Block:
        name, width, hidden = f"blk.{layer}", self._config.width, self._config.feed_forward
        return Block(
            name=name,
            attn_norm=self.norm(f"{name}.attn_norm"),
            mixer=self._attention(layer) if self._config.layer_kv_heads[layer] else self._convolution(name),
            ffn_norm=self.norm(f"{name}.ffn_norm"),
            feed_forward=FeedForward(
                ffn_gate_up=self._site(f"{name}.ffn_gate_up", "parallel_linear", 2 * hidden, width),
                ffn_gate=self.projection(f"{name}.ffn_gate"),
                ffn_up=self.projection(f"{name}.ffn_up"),
                swiglu=self._site(f"{name}.swiglu", "swiglu", hidden),
                ffn_down=self.projection(f"{name}.ffn_down"),
            ),
        )

    def _attention(self, layer: int) -> Attention:
        name, config, architecture = f"blk.{layer}", self._config, self._config.architecture
        kv_heads, head = config.layer_kv_heads[layer], config.head_size
        for kind in "kv":  # for an 8-bit cache
            self._optional(f"{name}.attn_{kind}.{kind}_scale", 1)
        return Attention(
            kv_heads=kv_heads,
            head_size=head,
            qkv=self._qkv(name),
            attn_q_norm=self.norm(f"{name}.attn_q_norm") if architecture.head_norms else None,
            attn_k_norm=self.norm(f"{name}.attn_k_norm") if architecture.head_norms else None,
            rope=self._site(f"{name}.rope", "rope", head) if architecture.has_rope(layer) else None,
            attention=self._site(f"{name}.attention", "attention", config.heads, kv_heads, head),
            attn_output=self.projection(f"{name}.attn_output"),
        )

    def _qkv(self, name: str) -> SeparateQKV | FusedQKV:
        rows = {f"{name}.{kind}": self._implied[f"{name}.{kind}.weight"][0] for kind in QKV}
        whole, shape = f"{name}.attn_qkv", (sum(rows.values()), self._config.width)
        if f"{whole}.weight" not in self.unused:
            return SeparateQKV(
                self._site(whole, "parallel_linear", *shape), tuple(map(self.projection, rows))
            )
        fused = self.projection(whole, self.tensor(f"{whole}.weight", shape))
        if fused.bias is None and any(f"{part}.bias" in self.unused for part in rows):
            biases = [self.tensor(f"{part}.bias", (count,)).values() for part, count in rows.items()]
            fused = replace(fused, bias=np.concatenate(biases))
        return FusedQKV(fused, rows)

    def _convolution(self, name: str) -> ShortConvolution:
        taps = f"{name}.shortconv.conv.weight"
        return ShortConvolution(
            in_proj=self.projection(f"{name}.shortconv.in_proj"),
            conv=self._site(f"{name}.shortconv.conv", "convolution", *self._implied[taps]),
            taps=self.tensor(taps).values().T.copy(),
            out_proj=self.projection(f"{name}.shortconv.out_proj"),
        )

    def norm(self, name: str) -> Norm:
        tensor = self.tensor(f"{name}.weight")
        return Norm(self._site(name, "norm", tensor.cols), tensor.values())

    def projection(self, name: str, taken: Tensor | None = None) -> Projection:
        tensor = taken or self.tensor(f"{name}.weight")
        scale, bias = self._optional(f"{name}.scale", 1), self._optional(f"{name}.bias", tensor.rows)
        self._optional(f"{name}.input_scale", 1)  # for 4-bit activations, which ggml does not use on a CPU
        site = self._site(f"{name}.weight", tensor.format.name, *tensor.shape)
        self.matrices[site] = tensor
        return Projection(site, tensor, None if scale is None else scale[0], bias)

    def _optional(self, name: str, length: int) -> np.ndarray | None:
        return self.tensor(name, (length,)).values() if name in self.unused else None

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self.unused:
            raise BankmlError(f"cannot run this model: the tensor {name!r} is missing")
        tensor, shape = self.unused.pop(name), shape or self._implied[name]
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

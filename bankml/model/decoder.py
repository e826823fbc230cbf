"""The decoder that a file describes: embeddings, blocks, a last norm and the output matrix."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bankml.architectures.blocks import Attention
from bankml.architectures.config import Config, is_kept_as_floats
from bankml.errors import BankmlError
from bankml.gguf import ModelFile, Tensor
from bankml.hub.cache import Hold
from bankml.model.building import build_block
from bankml.model.choice import Site
from bankml.model.config import EMBEDDINGS, read_config, rope_tensors
from bankml.model.embeddings import Embeddings, PerLayerEmbeddings
from bankml.model.graph import Graph, Norm, Projection
from bankml.model.layers import Block
from bankml.model.states import BATCH_TOKENS
from bankml.model.tensors import Tensors
from bankml_kernels.ops.gates import softcap_steps
from bankml_kernels.ops.quantised_cache import BLOCK as KV_BLOCK
from bankml_kernels.ops.quantised_cache import KV_TYPES

# Heads for reranking and for embeddings. llama.cpp loads them, and leaves them out of the logits.
_OTHER_HEADS = "cls.output.weight", "cls.output.bias", "dense_2.weight", "dense_2.bias", "dense_3.weight"


@dataclass(frozen=True, eq=False, kw_only=True)
class Decoder:
    """It holds no kernels, so several engines can share it. `sites` are in the order that they run."""

    config: Config
    embed: Embeddings
    per_layer: PerLayerEmbeddings | None
    blocks: tuple[Block, ...]
    output_norm: Norm
    output: Projection
    softcap: Site | None
    sites: tuple[Site, ...]
    matrices: dict[Site, Tensor]
    kv: str  # the type of its KV cache
    hold: Hold  # llama.cpp and the server open the file again by its path

    @property
    def token_embd(self) -> Tensor:
        return self.embed.table

    @property
    def vocabulary_size(self) -> int:
        return self.token_embd.rows

    @property
    def weights(self) -> dict[str, Tensor]:
        """Every matrix that it uses but the routers, which stay floats. By name, the embeddings first."""
        tables = [self.token_embd, *([self.per_layer.rows.table] if self.per_layer else [])]
        every = *tables, *self.matrices.values()
        return {each.name: each for each in every if not is_kept_as_floats(each.name, each.shape)}

    @property
    def matrices_by_node(self) -> dict[str, Tensor]:
        """By the name of the matmul in a pass."""
        return {site.name.removesuffix(".weight"): tensor for site, tensor in self.matrices.items()}

    def share_read(self, matrix: Tensor) -> float:
        """By one token: of a stack of experts, only those that it uses."""
        experts = self.config.experts
        return experts.used / experts.count if experts and len(matrix.shape) == 3 else 1.0

    def read_bytes(self, matrix: Tensor) -> int:
        return round(matrix.nbytes * self.share_read(matrix))

    def state_bytes(self, cells: int) -> Counter[str]:
        """That the last of so many tokens reads of caches and other states, by op."""
        total = Counter[str]()
        for block in self.blocks:
            total[block.mixer.site.kind] += block.mixer.read_bytes(cells, self.kv)
        return total

    def new_states(self, context: int, batch: int = BATCH_TOKENS) -> list[Any]:
        """One for each block, for passes of up to `batch` tokens."""
        states: list[Any] = []
        for block in self.blocks:
            is_own = block.cache_of is None
            states.append(
                block.mixer.new_state(context, batch, self.kv) if is_own else states[block.cache_of or 0]
            )
        return states

    def __call__(self, graph: Graph, states: list[Any], outputs: int) -> np.ndarray:
        """Logits (outputs, vocabulary) for the last `outputs` of the graph's tokens."""
        x, stateful = graph.embedded, [block for block in self.blocks if block.cache_of is None]
        if self.per_layer:
            self.per_layer(graph)
        for block, state in zip(self.blocks, states, strict=True):
            # Past the last block that keeps anything, the other tokens have no effect.
            x = block(graph, x, state, outputs if block is stateful[-1] else len(x))
        (logits,) = graph.project(graph.norm(self.output_norm, x), self.output)
        if self.softcap:
            return graph.apply(self.softcap, softcap_steps, logits.shape, logits, self.config.softcap)
        return logits


def checked_kv(kv: object) -> str:
    if not isinstance(kv, str) or kv.upper() not in KV_TYPES:
        raise BankmlError(f"kv is the KV cache's type, one of {', '.join(KV_TYPES)}; not {kv!r}")
    return kv.upper()


def read_decoder(file: ModelFile, context: int | None = None, kv: str = "F16") -> Decoder:
    config = read_config(file, context)
    for size in {block.mixer.head_size for block in config.blocks if isinstance(block.mixer, Attention)}:
        if kv != "F16" and size % KV_BLOCK:
            raise BankmlError(
                f"a {kv} KV cache needs a head size that is a multiple of {KV_BLOCK}, not {size}"
            )
    tensors = Tensors(file, config)
    table, is_rotated = tensors.take(EMBEDDINGS), config.rotation and config.rotation.embeddings
    embed = Embeddings(table, config.embedding_scale, tensors.signs(table) if is_rotated else None)
    per_layer = _per_layer(tensors) if config.per_layer_width else None
    blocks = tuple(build_block(tensors, layer) for layer in range(config.layers))
    output_norm = tensors.norm(config.architecture.last_norm)
    output = tensors.projection("output", table if config.tied else None)
    softcap = tensors.site("softcap", "softcap", table.rows) if config.softcap else None
    known = *rope_tensors(config.rope_scaling), *_OTHER_HEADS
    drafts = tuple(f"blk.{layer}." for layer in range(config.layers, config.layers + config.draft_layers))
    if strays := [name for name in tensors.unused if name not in known and not name.startswith(drafts)]:
        raise BankmlError(f"cannot run this model: bankml does not implement the tensor {strays[0]!r}")
    return Decoder(
        config=config,
        embed=embed,
        per_layer=per_layer,
        blocks=blocks,
        output_norm=output_norm,
        output=output,
        softcap=softcap,
        sites=tuple(tensors.sites),
        matrices=tensors.matrices,
        kv=kv,
        hold=Hold(file.paths[0]),
    )


def _per_layer(tensors: Tensors) -> PerLayerEmbeddings:
    """The two terms are added and divided by sqrt(2), which is folded into each."""
    config, projection = tensors.config, tensors.projection("per_layer_model_proj")
    scale = (1 if projection.scale is None else projection.scale) * np.ones(1) / math.sqrt(config.width)
    return PerLayerEmbeddings(
        Embeddings(tensors.take("per_layer_token_embd.weight"), math.sqrt(config.per_layer_width / 2)),
        replace(projection, scale=scale.astype(np.float32)),
        tensors.norm("per_layer_proj_norm", math.sqrt(1 / 2)),
    )

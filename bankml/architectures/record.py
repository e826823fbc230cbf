"""How an architecture differs from the plain decoder: RMS norms, grouped-query attention, RoPE and SwiGLU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from bankml.architectures.blocks import Block
from bankml.architectures.keys import Keys
from bankml.architectures.settings import Settings
from bankml.architectures.storage import EXPERT, Storage

if TYPE_CHECKING:
    from bankml.architectures.config import Config

Shapes = Mapping[str, tuple[int, ...]]

QKV = ("attn_q", "attn_k", "attn_v")
PRE_TOKENIZER_KEY = "tokenizer.ggml.pre"
# What a checkpoint calls each of GGUF's tensors. Those of a block follow "model.layers.N.".
# Both sides leave out ".weight" or ".bias", unless a key is all of GGUF's name: its value is then whole too.
CHECKPOINT_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{kind}_exps": f"mlp.experts.{EXPERT}.{kind}_proj" for kind in ("gate", "up", "down")},
}


class Corrections(NamedTuple):
    keys: Mapping[str, int | str] = {}
    tensor_names: Mapping[str, str] = {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Architecture:
    name: str  # GGUF's `general.architecture`

    # A block
    rope_pairing: str  # where it is "adjacent", converting permutes the rows of Q and K
    has_rope: Callable[[int], bool] = lambda layer: True
    partial_rope: bool = False  # may rotate only the start of each head
    head_norms: bool = False  # on Q and K, before RoPE
    biased: tuple[str, ...] = ()  # the projections that always have a bias
    has_convolutions: bool = False  # in the layers that have no KV heads
    last_norm: str = "output_norm"
    scales_embeddings: bool = False  # by the square root of their width
    may_be_rotated: bool = False  # as Bonsai 2 is. llama.cpp allows that only where it has been tried.
    # From a layer's plain block, which the fields above describe, to its own.
    block: Callable[["Config", int, Block], Block] = lambda config, layer, plain: plain

    # The header. These keys follow the architecture's name and a dot.
    read_header: Callable[[Keys, "Config"], "Config"] = lambda keys, config: config  # adds to the usual sizes
    own_keys: Callable[["Config"], Mapping[str, Any]] = lambda config: {}  # that `read_header` reads
    fixed_keys: Mapping[str, int] = field(default_factory=dict)  # written, and the only value that runs
    refused_keys: Mapping[str, str] = field(default_factory=dict)  # and what each asks for, unless it is 0
    # What Ollama's loader changes in a file with this metadata and these tensors.
    ollama_corrections: Callable[[Mapping[str, Any], Shapes], Corrections] = lambda *file: Corrections()

    # A checkpoint
    model_types: tuple[str, ...] = ()  # config.json's, if they are not just the name
    # For one that may be wrapped, with its settings in `text_config`: how the other parts' tensors start.
    other_parts: tuple[str, ...] = ()
    checkpoint_names: Mapping[str, str] = field(default_factory=CHECKPOINT_NAMES.copy)
    # From the usual way to store one of GGUF's tensors, to all the ways in which it is published.
    # A tensor of which each expert has its own goes by `expert_storages` instead.
    storages: Callable[["Config", str, Storage], Sequence[Storage]] = lambda config, tensor, usual: [usual]
    unused_tensors: Callable[["Config"], Sequence[str]] = lambda config: ()  # GGUF's names; they may be there
    # Gives config.json under Llama's names, and refuses what llama.cpp would compute differently.
    usual_settings: Callable[[Settings], Settings] = lambda settings: settings
    read_settings: Callable[[Settings, "Config"], "Config"] = lambda settings, config: config  # adds to those
    default_rope_base: float | None = None
    default_rotary_factor: float | None = None  # None if `partial_rotary_factor` must be 1
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    free_head_size: bool = False  # the heads together need not be as wide as the model
    optional_biases: bool = False  # `attention_bias` and `mlp_bias`
    suppresses_tokens: bool = False  # generation_config.json's `suppress_tokens` are carried over
    tokenizer_class: str = ""  # where tokenizer_config.json names none
    pre_tokenizer_names: Mapping[str, str] = field(default_factory=dict)  # llama.cpp's, for the usual one

    # A synthetic model's vocabulary
    pre_tokenizer: str = "llama-bpe"
    adds_bos: bool = False

    def checkpoint_name(self, tensor: str) -> str:
        parts = tensor.split(".")
        start, own = (f"model.layers.{parts[1]}.", parts[2:]) if parts[0] == "blk" else ("", parts)
        whole = self.checkpoint_names.get(".".join(own))
        return start + (whole or f"{self.checkpoint_names[own[-2]]}.{own[-1]}")

"""What a block is made of. Its tensors follow from this, and `bankml.model` builds the layers that run it."""

from dataclasses import dataclass

from bankml_kernels.ops import Rope

Tensors = dict[str, tuple[int, ...]]  # by what follows "blk.N."
SHORT_TAPS = 3


def _weights(**shapes: tuple[int, ...]) -> Tensors:
    return {f"{kind}.weight": shape for kind, shape in shapes.items()}


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    head_norms: bool = False  # on Q and K, before RoPE
    query_gain: float = 1.0  # on top of the usual 1 / sqrt(head_size). It is folded into Q's norm.
    window: int = 0  # the tokens that one sees, its own included; 0 for all
    sinks: bool = False
    gated: bool = False  # each head of Q is followed by a gate for that head's result
    value_norm: bool = False  # with no weight
    keys_are_values: bool = False  # before their norms
    cache_of: int | None = None  # the earlier layer whose keys and values it reads, having none of its own

    def tensors(self, width: int) -> Tensors:
        queries, keys, head = self.heads * self.head_size, self.kv_heads * self.head_size, (self.head_size,)
        has_keys = self.cache_of is None
        shapes = {
            "attn_q": (queries * (1 + self.gated), width),
            "attn_k": has_keys and (keys, width),
            "attn_v": has_keys and not self.keys_are_values and (keys, width),
            "attn_q_norm": self.head_norms and head,
            "attn_k_norm": has_keys and self.head_norms and head,
            "attn_sinks": self.sinks and (self.heads,),
            "attn_output": (width, queries),
        }
        return {f"{kind}.weight": shape for kind, shape in shapes.items() if isinstance(shape, tuple)}


@dataclass(frozen=True)
class ShortConvolution:
    def tensors(self, width: int) -> Tensors:
        own = _weights(in_proj=(3 * width, width), conv=(width, SHORT_TAPS), out_proj=(width, width))
        return {f"shortconv.{name}": shape for name, shape in own.items()}


@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    key_heads: int
    value_heads: int
    head_size: int
    taps: int

    @property
    def channels(self) -> int:
        """Of Q, K and V together."""
        return (2 * self.key_heads + self.value_heads) * self.head_size

    def tensors(self, width: int) -> Tensors:
        heads, values = self.value_heads, self.value_heads * self.head_size
        return {
            **_weights(attn_qkv=(self.channels, width), attn_gate=(values, width)),
            **_weights(ssm_beta=(heads, width), ssm_alpha=(heads, width)),
            **_weights(ssm_conv1d=(self.channels, self.taps)),
            **{"ssm_dt.bias": (heads,), "ssm_a": (heads,)},
            **_weights(ssm_norm=(self.head_size,), ssm_out=(width, values)),
        }


@dataclass(frozen=True)
class Dense:
    hidden: int
    gate: str = "swiglu"  # the op

    def tensors(self, width: int, suffix: str = "", stack: tuple[int, ...] = ()) -> Tensors:
        up, down = (*stack, self.hidden, width), (*stack, width, self.hidden)
        return _weights(**{f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down})


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    used: int
    each: Dense
    is_sigmoid: bool = False  # or else the router's scores are a softmax
    choice_bias: bool = False  # it steers which experts are chosen, and not their weights
    biased: bool = False  # the router, and every expert's matrices
    shared: Dense | None = None  # every token's, behind a gate of its own

    def tensors(self, width: int) -> Tensors:
        shapes = _weights(ffn_gate_inp=(self.count, width)) | self.each.tensors(width, "_exps", (self.count,))
        if self.biased:
            shapes |= {name.replace(".weight", ".bias"): shape[:-1] for name, shape in shapes.items()}
        if self.choice_bias:
            shapes["exp_probs_b.bias"] = (self.count,)
        if self.shared:
            shapes |= _weights(ffn_gate_inp_shexp=(width,)) | self.shared.tensors(width, "_shexp")
        return shapes


@dataclass(frozen=True)
class DenseAndExperts:
    """Side by side, each between norms of its own. The router has a third."""

    dense: Dense
    experts: Experts

    def tensors(self, width: int) -> Tensors:
        norms = dict.fromkeys(["post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"], (width,))
        scales: Tensors = {"ffn_gate_inp.scale": (width,), "ffn_down_exps.scale": (self.experts.count,)}
        return self.dense.tensors(width) | _weights(**norms) | self.experts.tensors(width) | scales


@dataclass(frozen=True)
class Block:
    mixer: Attention | ShortConvolution | GatedDelta
    feed_forward: Dense | Experts | DenseAndExperts
    ffn_norm: str = "ffn_norm"  # GGUF's name for the norm before the feed-forward
    post_norms: bool = False  # on each half's result, before it is added
    per_layer_width: int = 0  # of an input that the block gets straight from the token
    scaled: bool = False  # its whole output, by a learnt number

    def tensors(self, width: int) -> Tensors:
        vector, own = (width,), self.per_layer_width
        return {
            "attn_norm.weight": vector,
            **self.mixer.tensors(width),
            **(_weights(post_attention_norm=vector) if self.post_norms else {}),
            f"{self.ffn_norm}.weight": vector,
            **self.feed_forward.tensors(width),
            **(_weights(post_ffw_norm=vector) if self.post_norms else {}),
            **(_weights(inp_gate=(own, width), proj=(width, own), post_norm=vector) if own else {}),
            **(_weights(layer_output_scale=(1,)) if self.scaled else {}),
        }

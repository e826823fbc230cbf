"""The decoder's kernels other than matmul. Each op has a ladder of kernels, and a builder of their steps."""

from bankml_kernels.ops import (
    attention,
    convolution,
    elementwise,
    gated_delta,
    gates,
    hadamard,
    norm,
    parallel_linear,
    rope,
    routing,
    ssm_conv,
)
from bankml_kernels.ops.attention import attention_steps
from bankml_kernels.ops.cache import KVCache, key_at, kv_cache, value_at
from bankml_kernels.ops.convolution import convolution_steps
from bankml_kernels.ops.elementwise import add_step, gate_steps
from bankml_kernels.ops.norm import norm_steps
from bankml_kernels.ops.ordered_attention import ordered
from bankml_kernels.ops.parallel_linear import sharing_groups
from bankml_kernels.ops.record import OPS, WIDTHS, OpKernel
from bankml_kernels.ops.rope import Rope, rope_steps, rope_table, rope_table_step
from bankml_kernels.ops.tiled_attention import tiled
from bankml_kernels.runtime.cpu import NEON

_ISAS = NEON, *WIDTHS
# Of the rungs that a CPU can run, the last is the fastest, and the last in ggml's order matches its ggml.
LADDERS: dict[str, tuple[OpKernel, ...]] = {
    "norm": norm.LADDER,
    "rope": rope.LADDER,
    "attention": (attention.REFERENCE, *map(ordered, WIDTHS), *(tiled("attention", isa) for isa in _ISAS)),
    "sliding_attention": (attention.SLIDING_REFERENCE, *(tiled("sliding_attention", isa) for isa in _ISAS)),
    "swiglu": elementwise.LADDER,
    **gates.LADDERS,
    "convolution": convolution.LADDER,
    "ssm_conv": ssm_conv.LADDER,
    "gated_delta": gated_delta.LADDER,
    "routing": routing.LADDER,
    "hadamard": hadamard.LADDER,
    "parallel_linear": parallel_linear.LADDER,
}

__all__ = [
    "LADDERS",
    "OPS",
    "KVCache",
    "OpKernel",
    "Rope",
    "add_step",
    "attention_steps",
    "convolution_steps",
    "gate_steps",
    "key_at",
    "kv_cache",
    "norm_steps",
    "rope_steps",
    "rope_table",
    "rope_table_step",
    "sharing_groups",
    "value_at",
]

"""The record that describes one kernel of an op other than matmul, and the checks that builders share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bankml_kernels.runtime.cpu import AVX2, InstructionSet, target_features
from bankml_kernels.runtime.program import Step
from bankml_kernels.simd import Vec

GATES = "swiglu", "geglu", "swiglu_oai", "sigmoid_gate"  # each makes one array of a gate and another
ATTENTIONS = "attention", "sliding_attention"
OPS = (
    "norm",
    "rope",
    *ATTENTIONS,
    *GATES,
    "softcap",
    "convolution",
    "ssm_conv",
    "gated_delta",
    "routing",
    "hadamard",
    "parallel_linear",
)

# ggml's float ops take their 16-lane path wherever there is AVX-512F, with or without VNNI.
WIDTHS = AVX2, InstructionSet("avx512", 16, AVX2.features | {"avx512f"})

# The vector of a kernel that is the same on every CPU. It takes as many registers as it needs.
LANES = 16
FLOATS = Vec("f32", LANES)

# Handing a thread fewer values than this costs more than it saves.
GRAIN_VALUES = 2048


@dataclass(frozen=True)
class OpKernel:
    """`function` takes what the `reference` function in its op's module takes, and never sees threads.

    An attention kernel that divides its own work has a `plan` instead, which returns its steps.
    A parallel_linear kernel has only a `plan`.
    """

    name: str
    op: str
    function: Callable[..., None] | None = None
    features: frozenset[str] = frozenset()
    order: str = "its own"
    plan: Callable[..., list[Any]] | None = None
    caches: tuple[str, ...] = ("F16",)  # the types of KV cache that an attention kernel reads

    def __post_init__(self) -> None:
        if self.op not in OPS:
            raise ValueError(f"there is no op named {self.op!r}; choose from {', '.join(OPS)}")
        if self.op == "parallel_linear":
            if not callable(self.plan):
                raise ValueError(f"{self.op} kernel {self.name!r} needs a plan, not a function")
        elif not callable(self.function) and not (self.op in ATTENTIONS and self.plan):
            raise ValueError(f"{self.op} kernel {self.name!r} needs a function, not {self.function!r}")

    def __repr__(self) -> str:
        return f"<OpKernel {self.op} {self.name}>"

    def require(self, *ops: str) -> None:
        if self.op not in ops:
            raise ValueError(f"kernel {self.name!r} is for {self.op}, not {' or '.join(ops)}")
        if missing := ", ".join(sorted(self.features - target_features())):
            raise ValueError(f"{self.op} kernel {self.name!r} needs {missing}, which this CPU lacks")

    def step(self, *args: object, grain: int = 1) -> Step:
        assert self.function is not None
        return Step(self.function, args, grain)


def require_floats(name: str, array: np.ndarray, *shape: int | str, written: bool = False) -> None:
    """A word in `shape` stands for any length."""
    fits = array.ndim == len(shape) and all(
        length > 0 if isinstance(wanted, str) else length == wanted
        for length, wanted in zip(array.shape, shape, strict=True)
    )
    if not fits or array.dtype != np.float32 or not array.flags.c_contiguous:
        wanted = f"contiguous float32 of shape ({', '.join(map(str, shape))})"
        raise ValueError(f"{name} must be {wanted}, not {array.dtype} of shape {array.shape}")
    if written and not array.flags.writeable:
        raise ValueError(f"{name} must be writable")


def require_position(position: np.ndarray) -> None:
    if not isinstance(position, np.ndarray) or position.dtype != np.int64 or position.shape != (1,):
        raise ValueError(f"position must be an int64 array of one element, not {position!r}")


def grain_of(values_an_item: int) -> int:
    return -(-GRAIN_VALUES // values_an_item)

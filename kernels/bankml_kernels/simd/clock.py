"""Work that takes a known number of cycles, as a virtual machine has no cycle counter."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from bankml_kernels.runtime.cpu import target_features
from bankml_kernels.simd.vector import Typed, require

CHAIN_CYCLES = 100


@intrinsic
def chain_of_adds(_: Any, total: Any, step: Any) -> Typed:
    """chain_of_adds(total, step): adds `step` CHAIN_CYCLES times. Each takes a cycle, and needs the last.

    From a register, because Intel's recent cores add a small constant in no time at all.
    """
    require("sse2" in target_features(), "chain_of_adds needs x86-64")

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        binding.initialize_native_asmparser()
        word = ir.IntType(64)
        text = "\n".join(["addq $2, $0"] * CHAIN_CYCLES)
        return builder.asm(ir.FunctionType(word, [word, word]), text, "=&r,0,r,~{flags}", values, True)

    return types.int64(types.int64, types.int64), emit

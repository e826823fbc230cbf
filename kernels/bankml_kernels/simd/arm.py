"""Verbs that are one ARM instruction. Elsewhere they are spelled out, which tests a kernel's logic anywhere.

They are emitted as assembly. LLVM learns of these extensions only from a CPU's name, and its intrinsics abort
the process on a core that is newer than it is.
"""

from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba.extending import intrinsic

from bankml_kernels.runtime.cpu import target_features
from bankml_kernels.simd.vector import Typed, Vec, pick, piecewise, require, same_vec
from bankml_kernels.simd.x86 import spelled_out_quads

_LANES = 4  # of 32 bits in a register
_SUMS, _BYTES = Vec("i32", _LANES).llvm, Vec("i8", 4 * _LANES).llvm
_INSTRUCTION = ir.FunctionType(_SUMS, [_SUMS, _BYTES, _BYTES])


def _accumulate(
    instruction: str, feature: str, terms: list[tuple[list[int], list[int]]], *operands: Any
) -> Typed:
    """A term gives, for each lane of a register, the two quads of bytes whose dot product it gains."""
    vec, octets = same_vec(operands[0], elements=("i32",)), same_vec(*operands[1:], elements=("i8",))
    registers = vec.lanes // _LANES
    fits = vec.lanes == _LANES * registers and registers.bit_count() == 1 and octets.lanes == 4 * vec.lanes
    require(fits, f"{instruction} needs as many bytes as sums, in whole registers; not {operands}")

    def native(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        binding.initialize_native_asmparser()
        text = f".arch_extension {feature}\n{instruction} $0.4s, $2.16b, $3.16b"
        one = partial(builder.asm, _INSTRUCTION, text, "=w,0,w,w", side_effect=False)
        return piecewise(builder, registers, values, one)

    def spelled_out(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        total, *quads = (builder.bitcast(value, vec.llvm) for value in values)
        for term in terms:
            orders = ([_LANES * n + quad for n in range(registers) for quad in side] for side in term)
            factors = [pick(builder, order, value) for order, value in zip(orders, quads, strict=True)]
            total = spelled_out_quads(vec, octets, octets)(context, builder, None, [total, *factors])
        return total

    return vec(vec, octets, octets), native if feature in target_features() else spelled_out


@intrinsic
def dot_signed_quads(_: Any, total: Any, a: Any, b: Any) -> Typed:
    """dot_signed_quads(i32s, i8s, i8s): each lane gains four products (sdot)."""
    return _accumulate("sdot", "dotprod", [([0, 1, 2, 3], [0, 1, 2, 3])], total, a, b)


@intrinsic
def dot_signed_squares(_: Any, total: Any, a: Any, b: Any) -> Typed:
    """dot_signed_squares(i32s, i8s, i8s): each 16 bytes are two rows of 8; four sums gain a @ b.T (smmla)."""
    terms = [([0, 0, 2, 2], [0, 2, 0, 2]), ([1, 1, 3, 3], [1, 3, 1, 3])]
    return _accumulate("smmla", "i8mm", terms, total, a, b)

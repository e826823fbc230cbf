"""Verbs that are one ARM instruction. Elsewhere they are spelled out, which tests a kernel's logic anywhere.

They are emitted as assembly. LLVM learns of these extensions only from a CPU's name, and its intrinsics abort
the process on a core that is newer than it is.
"""

from typing import Any

from llvmlite import binding, ir
from numba.extending import intrinsic

from bankml_kernels.runtime.cpu import target_features
from bankml_kernels.simd.vector import Typed, join, pick, require, same_vec

_LANES = 4  # of 32 bits in a register


def _accumulate(instruction: str, feature: str, pairs: list[list[tuple[int, int]]], *operands: Any) -> Typed:
    """`pairs` gives, for each lane of a register, the bytes whose products it gains."""
    vec, octets = same_vec(operands[0], elements=("i32",)), same_vec(*operands[1:], elements=("i8",))
    registers = vec.lanes // _LANES
    fits = vec.lanes == _LANES * registers and registers.bit_count() == 1 and octets.lanes == 4 * vec.lanes
    require(fits, f"{instruction} needs as many bytes as sums, in whole registers; not {operands}")

    def native(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        binding.initialize_native_asmparser()
        text, results = f".arch_extension {feature}\n{instruction} $0.4s, $2.16b, $3.16b", []
        for index in range(registers):
            sizes = (value.type.count // registers for value in values)
            parts = [
                pick(builder, range(size * index, size * (index + 1)), value)
                for size, value in zip(sizes, values, strict=True)
            ]
            kind = ir.FunctionType(parts[0].type, [part.type for part in parts])
            results.append(builder.asm(kind, text, "=w,0,w,w", parts, side_effect=False))
        return join(builder, results)

    def spelled_out(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        total = values[0]
        for term in zip(*pairs, strict=True):
            places = ([16 * n + pair[side] for n in range(registers) for pair in term] for side in (0, 1))
            factors = (
                builder.sext(pick(builder, order, value), vec.llvm)
                for order, value in zip(places, values[1:], strict=True)
            )
            total = builder.add(total, builder.mul(*factors))
        return total

    return vec(vec, octets, octets), native if feature in target_features() else spelled_out


@intrinsic
def dot_signed_quads(_: Any, total: Any, a: Any, b: Any) -> Typed:
    """dot_signed_quads(i32s, i8s, i8s): each lane gains four products (sdot)."""
    pairs = [[(4 * lane + i, 4 * lane + i) for i in range(4)] for lane in range(_LANES)]
    return _accumulate("sdot", "dotprod", pairs, total, a, b)


@intrinsic
def dot_signed_squares(_: Any, total: Any, a: Any, b: Any) -> Typed:
    """dot_signed_squares(i32s, i8s, i8s): each 16 bytes are two rows of 8; four sums gain a @ b.T (smmla)."""
    pairs = [[(8 * (lane // 2) + i, 8 * (lane % 2) + i) for i in range(8)] for lane in range(_LANES)]
    return _accumulate("smmla", "i8mm", pairs, total, a, b)

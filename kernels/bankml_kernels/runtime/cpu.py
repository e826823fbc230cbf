"""What the CPU that Numba compiles for can do."""

import ctypes
import platform
from dataclasses import dataclass
from functools import cache

from numba.core import config
from numba.core.registry import cpu_target

# Linux's auxiliary vector has a bit for each, in AT_HWCAP (16) or AT_HWCAP2 (26).
_ARM_BITS = {"dotprod": (16, 20), "i8mm": (26, 13)}


@cache
def target_features() -> frozenset[str]:
    """LLVM's names. These are the host's, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES narrow them."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    named = {name[1:] for name in features.split(",") if name.startswith("+")}
    if platform.machine() == "aarch64" and config.CPU_FEATURES is None:
        named |= {"neon", *filter(_arm_has, _ARM_BITS)}  # LLVM's list of the host's leaves these out
    return frozenset(named)


def target_core() -> str:
    """LLVM's name, such as "znver5"."""
    return str(cpu_target.target_context.codegen().magic_tuple()[1])


# Most cores read several streams faster than one. Zen 5 is slow to start a stream, and only a lone one runs
# on from a thread's slice of tiles into its next.
LIKES_ONE_STREAM = target_core() == "znver5"


def _arm_has(feature: str) -> bool:
    entry, bit = _ARM_BITS[feature]
    return bool(ctypes.CDLL(None).getauxval(entry) >> bit & 1)


@dataclass(frozen=True)
class InstructionSet:
    """A target that a kernel is shaped for. `lanes` counts the 32-bit values in one register.

    NEON has 32 registers that are half as wide as AVX2's 16, so there a pair of them counts as one.
    """

    name: str
    lanes: int
    features: frozenset[str]

    @property
    def rows(self) -> int:
        """Of a tile, where a lane is a row: two registers of them."""
        return 2 * self.lanes

    @property
    def has_vnni(self) -> bool:
        return not self.features.isdisjoint({"avxvnni", "avx512vnni"})

    @property
    def tokens(self) -> int:
        """Whose byte products a prompt sums at once. Six hide VNNI's latency, where registers allow."""
        return 6 if "avx512vnni" in self.features else 4

    @property
    def has_sdot(self) -> bool:
        return "dotprod" in self.features


AVX2 = InstructionSet("avx2", 8, frozenset({"avx2", "fma", "f16c"}))
AVXVNNI = InstructionSet("avxvnni", 8, AVX2.features | {"avxvnni"})
AVX512BW = InstructionSet("avx512bw", 16, AVX2.features | {"avx512f", "avx512bw", "avx512vl"})
AVX512 = InstructionSet("avx512", 16, AVX512BW.features | {"avx512vnni"})
# For kernels that are the same with VNNI and without, as they have no byte products.
ANY_AVX512 = InstructionSet("avx512", 16, AVX512BW.features)
AVX512BF16 = InstructionSet("avx512bf16", 16, AVX512BW.features | {"avx512bf16"})
NEON = InstructionSet("neon", 8, frozenset({"neon"}))
DOTPROD = InstructionSet("sdot", 8, NEON.features | {"dotprod"})
I8MM = InstructionSet("i8mm", 8, DOTPROD.features | {"i8mm"})

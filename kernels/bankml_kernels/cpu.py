"""What the CPU that Numba compiles for can do."""

from dataclasses import dataclass
from functools import cache

from numba.core.registry import cpu_target


@cache
def target_features() -> frozenset[str]:
    """LLVM's names. These are the host's, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES narrow them."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return frozenset(name[1:] for name in features.split(",") if name.startswith("+"))


@dataclass(frozen=True)
class InstructionSet:
    """A target that a kernel is shaped for. `lanes` counts the 32-bit values in one register."""

    name: str
    lanes: int
    features: frozenset[str]

    @property
    def has_vnni(self) -> bool:
        return "avx512vnni" in self.features


AVX2 = InstructionSet("avx2", 8, frozenset({"avx2", "fma", "f16c"}))
AVX512 = InstructionSet("avx512", 16, AVX2.features | {"avx512f", "avx512bw", "avx512vl", "avx512vnni"})

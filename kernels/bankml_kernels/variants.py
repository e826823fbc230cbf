"""The fast kernels again, walking memory in other ways. Which way is best depends on the core."""

from dataclasses import replace
from functools import cache

from bankml_kernels.blocks import Q1_0, Q2_0, Q4_0, Q8_0
from bankml_kernels.cpu import AVX2, AVX512
from bankml_kernels.interleaved import interleaved
from bankml_kernels.kernel import Kernel
from bankml_kernels.lookup import lookup
from bankml_kernels.walks import Walk

WALKS = Walk(1, 8192), Walk(2, 1024), Walk(4, 2048), Walk(8, 512)
_FAMILIES = {Q1_0: (lookup, interleaved), Q2_0: (interleaved,), Q4_0: (interleaved,), Q8_0: (interleaved,)}


@cache
def variants(format_name: str) -> tuple[Kernel, ...]:
    """Named for the rung whose bits they share, then streams by prefetch bytes: lookup_avx2_4x2048."""
    return tuple(
        replace(kernel, name=f"{kernel.name}_{walk.streams}x{walk.prefetch_bytes}")
        for format, families in _FAMILIES.items()
        if format.name == format_name
        for family in families
        for isa in (AVX2, AVX512)
        for walk in WALKS
        for kernel in [family(format, isa, walk)]
    )

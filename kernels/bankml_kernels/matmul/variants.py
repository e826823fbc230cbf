"""The fast kernels again, walking memory in other ways. Which way is best depends on the core."""

from dataclasses import replace
from functools import cache

from bankml_kernels.blocks import Q1_0, Q2_0, Q4_0, Q8_0
from bankml_kernels.matmul.interleaved import interleaved
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.lookup import lookup
from bankml_kernels.matmul.schedule import Schedule
from bankml_kernels.runtime.cpu import AVX2, AVX512

SCHEDULES = Schedule(1, 8192), Schedule(2, 1024), Schedule(4, 2048), Schedule(8, 512)
_FAMILIES = {Q1_0: (lookup, interleaved), Q2_0: (interleaved,), Q4_0: (interleaved,), Q8_0: (interleaved,)}


@cache
def variants(format_name: str) -> tuple[Kernel, ...]:
    """Named for the rung whose bits they share, then streams by prefetch bytes: lookup_avx2_4x2048."""
    return tuple(
        replace(kernel, name=f"{kernel.name}_{schedule.streams}x{schedule.prefetch_bytes}")
        for format, families in _FAMILIES.items()
        if format.name == format_name
        for family in families
        for isa in (AVX2, AVX512)
        for schedule in SCHEDULES
        for kernel in [family(format, isa, schedule)]
    )

"""A record's kernels, from the plainest to the fastest. They are generated, unless hand-written ones win."""

from dataclasses import replace
from functools import cache

from bankml_kernels.formats.record import Coded, Plain, Record
from bankml_kernels.matmul import dense, q1_0, q2_0, q4_0, q8_0
from bankml_kernels.matmul.generated import generated
from bankml_kernels.matmul.interleaved import interleaved
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.lookup import lookup
from bankml_kernels.matmul.reference import reference
from bankml_kernels.matmul.schedule import Schedule, for_this_core
from bankml_kernels.runtime.cpu import ANY_AVX512, AVX2, AVX512, AVX512BW, AVXVNNI, DOTPROD

_BY_HAND: dict[Record, tuple[Kernel, ...]] = {
    q1_0.Q1_0: q1_0.LADDER,
    q2_0.Q2_0: q2_0.LADDER,
    q4_0.Q4_0: q4_0.LADDER,
    q8_0.Q8_0: q8_0.LADDER,
}
# The near one is best on Zen 3, and the far one on Zen 4, where a superblock's tile is twice as wide.
_NEAR, _FAR = Schedule(2, 1024), Schedule(2, 6144)
_SCHEDULES = {DOTPROD: _NEAR, AVX2: _NEAR, AVXVNNI: _NEAR, AVX512BW: _FAR, AVX512: _FAR}
_X86 = AVX2, AVXVNNI, AVX512BW, AVX512
OTHER_SCHEDULES = Schedule(1, 8192), Schedule(2, 1024), Schedule(4, 2048), Schedule(8, 512)


@cache
def rungs_of(format: Coded | Plain) -> tuple[Kernel, ...]:
    if isinstance(format, Plain):
        return dense.ladder(format)
    if format in _BY_HAND:
        return _BY_HAND[format]
    return reference(format), *(
        generated(format, isa, for_this_core(usual, isa.rows * format.block_bytes))
        for isa, usual in _SCHEDULES.items()
    )


@cache
def variants_of(format: Coded) -> tuple[Kernel, ...]:
    """Which schedule is best depends on the core.

    Each is named for the rung whose bits it shares, then streams by prefetch bytes: lookup_avx2_4x2048.
    """
    families = [(interleaved if format in _BY_HAND else generated, isa) for isa in _X86]
    families += [(lookup, isa) for isa in (AVX2, ANY_AVX512) if format == q1_0.Q1_0]
    rungs = {rung.name: rung for rung in rungs_of(format)}
    return tuple(
        replace(rung, name=f"{rung.name}_{schedule.streams}x{schedule.prefetch_bytes}", matvec=other.matvec)
        for family, isa in families
        for schedule in OTHER_SCHEDULES
        for other in [family(format, isa, schedule)]
        if (rung := rungs.get(other.name))
    )

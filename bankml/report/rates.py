"""The quantities that several tables derive from a race's raw samples."""

import numpy as np

from bankml.bench.machine import streamed_bytes
from bankml.bench.records import (
    CEILING,
    END_TO_END_PREFILL,
    FLOOR,
    WHOLE_MODEL,
    Entry,
    Gpu,
    Part,
    Race,
    RunRecord,
)
from bankml.bench.statistics import paired_ratio

MEMORY_BOUND, COMPUTE_BOUND = "memory-bound", "compute-bound"
NEAR_FLOOR = 0.85
MOVED = 1.05  # of a floor or a roof, for its range to need explaining
# What a row's time is bound by.
MEMORY, OTHER_INSTRUCTIONS, COMPUTE = "memory", "other instructions", "compute"
PRODUCTS = "products or lookups"  # a record does not say whether a kernel multiplies, or looks its sums up
_FLOAT_FORMATS = ("F64", "F32", "F16", "BF16")


def matmul_seconds(record: RunRecord, race: Race, entry: Entry) -> np.ndarray:
    """(rounds, matmuls), without preparation. A matrix timed in part is scaled up to all its rows."""
    rows = np.array([record.model.matmuls[index].rows for index in race.matmuls])
    return np.array(entry.matmul_ns) * 1e-9 * (rows / entry.timed_rows if entry.timed_rows else 1)


def pass_seconds(record: RunRecord, race: Race, entry: Entry) -> np.ndarray:
    """For each round, the time for the race's matmuls. For the floor, the time to read that many bytes."""
    seconds = np.array(entry.pass_ns) * 1e-9 / entry.repeats
    if entry.role == FLOOR:
        return seconds * race.nbytes / entry.bytes_read
    if entry.timed_rows:
        return seconds + (matmul_seconds(record, race, entry) - np.array(entry.matmul_ns) * 1e-9).sum(axis=1)
    return seconds


def median_seconds(record: RunRecord, race: Race, entry: Entry) -> float:
    return float(np.median(pass_seconds(record, race, entry)))


def best_floor(record: RunRecord, race: Race) -> Entry | None:
    return min(race.with_role(FLOOR), key=lambda entry: median_seconds(record, race, entry), default=None)


def floor_rate(record: RunRecord, race: Race) -> float:
    """Bytes a second. A section's depths share the best read of any of them, so that they can be compared."""
    alike = (each for each in record.races if (each.section, each.threads) == (race.section, race.threads))
    return max((entry.read_rate for each in alike for entry in each.with_role(FLOOR)), default=np.nan)


def read_range(record: RunRecord, threads: int) -> list[float]:
    """The lowest and the highest of the races' best reads, in bytes a second; empty if none has a floor."""
    floors = (race.with_role(FLOOR) for race in record.races if race.threads == threads)
    best = [max(entry.read_rate for entry in patterns) for patterns in floors if patterns]
    return [min(best), max(best)] if best else []


def products(record: RunRecord, race: Race, int8: bool = True) -> int:
    """Multiplications by weights in a pass; with `int8`, only those by quantised weights."""
    is_prompt = race.section == END_TO_END_PREFILL  # only its last token needs logits
    matmuls = (record.model.matmuls[index] for index in race.matmuls)
    return sum(
        m.rows * m.cols * (1 if is_prompt and (m.kind == "output" or m.after_last_cache) else race.tokens)
        for m in matmuls
        if not (int8 and is_float(m.format))
    )


def is_float(format: str) -> bool:
    return format in _FLOAT_FORMATS


def roof_rate(race: Race) -> float:
    """int8 products a second, or NaN if they were not timed in this race."""
    return float(1e9 * race.peak.products / np.median(race.peak.pass_ns)) if race.peak else np.nan


def roof_range(record: RunRecord, threads: int) -> list[float]:
    """As `read_range`, in products a second."""
    peaks = [roof_rate(race) for race in record.races if race.peak and race.threads == threads]
    return [min(peaks), max(peaks)] if peaks else []


def roof_seconds(record: RunRecord, race: Race, entry: Entry) -> float:
    """For a prefill's int8 products alone. NaN if it has none, or if a GPU does some of them."""
    return np.nan if any(entry.gpu_shares) else (products(record, race) or np.nan) / roof_rate(race)


def gpu_rate(gpu: Gpu) -> float:
    """Bytes a second, by its best read pattern."""
    return float(1e9 * gpu.read_bytes / min(map(np.median, gpu.read_ns.values())))


def on_software(record: RunRecord, *entries: Entry) -> bool:
    """Whether any ran on a software renderer, and so gets no ratio and no floor."""
    return bool(record.gpu and record.gpu.software and any(entry.gpu_shares for entry in entries))


def matmul_floors(record: RunRecord, race: Race, entry: Entry) -> np.ndarray:
    """Seconds just to read each matmul. The CPU and a GPU read their rows at once, each at its own rate."""
    nbytes = np.array([record.model.matmuls[index].nbytes for index in race.matmuls])
    if on_software(record, entry):
        return nbytes * np.nan
    seconds = nbytes / floor_rate(record, race)
    if not (record.gpu and entry.gpu_shares):
        return seconds
    shares = np.array(entry.gpu_shares)
    return np.maximum((1 - shares) * seconds, shares * nbytes / gpu_rate(record.gpu))


def floor_seconds(record: RunRecord, race: Race, entry: Entry) -> float:
    """For a whole pass, with its KV cache if it has one. NaN where there is no floor."""
    if (floor := best_floor(record, race)) is None:
        return np.nan
    moved = matmul_floors(record, race, entry) - matmul_floors(record, race, floor)
    return race.nbytes / floor_rate(record, race) + race.tokens * float(moved.sum())


def beats_floor(record: RunRecord, race: Race, entry: Entry, part: Part | None = None) -> bool:
    """Whether a contender, or a part of its token, outran the best read. Then the floor is wrong."""
    floor = best_floor(record, race)
    # On a whole model the cache is not emptied between tokens, so a small one may rightly beat the floor.
    helped = race.nbytes / race.tokens < streamed_bytes(record.machine)
    if floor is None or race.in_cache or any(entry.gpu_shares) or (helped and race.section in WHOLE_MODEL):
        return False
    nbytes, ns = (part.nbytes, np.maximum(part.ns, 1)) if part else (entry.bytes_read, entry.pass_ns)
    floor_ns = np.array(floor.pass_ns) * (nbytes / floor.bytes_read)
    outran = 1e9 * nbytes / np.median(ns) > floor_rate(record, race)
    return bool(outran) and paired_ratio(floor_ns, ns).verdict == "faster"


def ceiling_rate(record: RunRecord, race: Race, entry: Entry) -> float:
    """In-cache bytes a second. A ceiling is the best that was seen: anything else running only lowers it."""
    return float(race.nbytes / pass_seconds(record, race, entry).min())


def ceilings(record: RunRecord, section: str = CEILING) -> dict[tuple[int, str, str], float]:
    """By (threads, contender, format)."""
    return {
        (race.threads, entry.label, format): ceiling_rate(record, race, entry)
        for race in record.section(section)
        for entry in race.entries
        for format in entry.kernels
    }


def bound(seconds: float, floor_seconds: float, in_cache_seconds: float, in_cache: bool) -> str | None:
    """The roofline's answer: which would take longer, the reading alone or the arithmetic alone."""
    if np.isnan(in_cache_seconds):
        return None
    if not in_cache and (floor_seconds >= in_cache_seconds or floor_seconds >= NEAR_FLOOR * seconds):
        return MEMORY_BOUND
    return COMPUTE_BOUND


def bound_by(bound: object, products_share: float) -> str | None:
    """`products_share` is what the row's int8 products would take at the roof, of its time in cache."""
    if bound != COMPUTE_BOUND:
        return MEMORY if bound == MEMORY_BOUND else None
    if np.isnan(products_share):
        return COMPUTE
    return PRODUCTS if products_share >= 0.5 else OTHER_INSTRUCTIONS


def best_roof(record: RunRecord, threads: int) -> float:
    """For decode, whose own rounds do not time it. NaN if no race on these threads did."""
    return max(roof_range(record, threads), default=np.nan)

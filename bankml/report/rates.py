"""The quantities that several tables derive from a race's raw samples."""

import numpy as np

from bankml.bench.machine import STREAM_FACTOR, last_level_bytes
from bankml.bench.records import CEILING, FLOOR, GGML, WHOLE_MODEL, Entry, Gpu, Race, RunRecord
from bankml.bench.statistics import Ratio, paired_ratio

MEMORY_BOUND, COMPUTE_BOUND = "memory-bound", "compute-bound"
NEAR_FLOOR = 0.85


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


def gpu_rate(gpu: Gpu) -> float:
    """Bytes a second, by its best read pattern."""
    return float(1e9 * gpu.read_bytes / min(map(np.median, gpu.read_ns.values())))


def on_software(record: RunRecord, *entries: Entry) -> bool:
    """Whether any ran on a software renderer, and so gets no ratio and no floor."""
    return bool(record.gpu and record.gpu.software and any(entry.gpu_shares for entry in entries))


def matmul_floors(record: RunRecord, race: Race, entry: Entry) -> np.ndarray:
    """Seconds just to read each matmul. The CPU and a GPU read their rows at once, each at its own rate."""
    floor, nbytes = best_floor(record, race), np.array([record.model.matmuls[i].nbytes for i in race.matmuls])
    if floor is None or on_software(record, entry):
        return nbytes * np.nan
    seconds = nbytes * median_seconds(record, race, floor) / race.nbytes
    if not (record.gpu and entry.gpu_shares):
        return seconds
    shares = np.array(entry.gpu_shares)
    return np.maximum((1 - shares) * seconds, shares * nbytes / gpu_rate(record.gpu))


def floor_seconds(record: RunRecord, race: Race, entry: Entry) -> float:
    """For a whole pass, with its KV cache if it has one. NaN where there is no floor."""
    if (floor := best_floor(record, race)) is None:
        return np.nan
    moved = matmul_floors(record, race, entry) - matmul_floors(record, race, floor)
    return median_seconds(record, race, floor) + race.tokens * float(moved.sum())


def against_ggml(record: RunRecord, race: Race, entry: Entry) -> Ratio | None:
    baseline = race.with_role(GGML)
    if not baseline or entry.role == GGML or on_software(record, entry):
        return None
    seconds = pass_seconds(record, race, entry)  # a peer may have stopped early
    return paired_ratio(pass_seconds(record, race, baseline[0])[: len(seconds)], seconds)


def beats_floor(record: RunRecord, race: Race, entry: Entry) -> bool:
    """Whether a contender read memory faster than the best pattern did, which shows the floor to be wrong."""
    floor = best_floor(record, race)
    # On a whole model the cache is not emptied between tokens, so a small one may rightly beat the floor.
    helped = race.nbytes / race.tokens < STREAM_FACTOR * last_level_bytes(record.machine)
    if floor is None or race.in_cache or any(entry.gpu_shares) or (helped and race.section in WHOLE_MODEL):
        return False
    floor_ns = np.array(floor.pass_ns) * (entry.bytes_read / floor.bytes_read)
    return paired_ratio(floor_ns, entry.pass_ns).verdict == "faster"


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

"""The facts that open a page: what ran where, and how far its figures can be trusted."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from bankml.bench.records import CEILING, LADDER_CEILING, Conditions, Machine, RunRecord, Software
from bankml.bench.statistics import Ratio
from bankml.reference.foreign.facts import Facts
from bankml.report import rates, tables
from bankml.report.frames import figures
from bankml.report.provenance import cpu_name
from bankml.report.wording import counted, size, span

Fact = tuple[str, str]
# The first that a CPU or a build has says most about it. Numba's names, and ggml's.
_INSTRUCTIONS = {
    "AVX-512 VNNI": ("avx512vnni", "AVX512_VNNI"),
    "AVX-512": ("avx512f", "AVX512"),
    "AVX-VNNI": ("avxvnni", "AVX_VNNI"),
    "AVX2": ("avx2", "AVX2"),
    "i8mm": ("i8mm", "MATMUL_INT8"),
    "dotprod": ("dotprod", "DOTPROD"),
}


def machine_facts(machine: Machine, software: Software, threads: Iterable[int]) -> list[Fact]:
    used = " and ".join(counted(count, "thread") for count in sorted(set(threads)))
    cpu = "; ".join([cpu_name(machine), *_instructions(software.target_features), used])
    return [("CPU", cpu), ("llama.cpp", _build(software))]


def _instructions(features: Sequence[str]) -> list[str]:
    return [name for name, spellings in _INSTRUCTIONS.items() if set(spellings) & set(features)][:1]


def _build(software: Software) -> str:
    if software.ggml_flags is None:
        return "not installed"
    version = software.versions.get("llama-cpp-python", "of unknown version")
    parts = ["your own build" if software.custom_build else f"llama-cpp-python {version}"]
    parts += _instructions(software.ggml_flags)
    parts += [f"{name} {sha256[:8]}" for name, sha256 in software.libraries.items() if "ggml-cpu" in name]
    return "; ".join(parts)


def build_facts(builds: Mapping[str, Facts]) -> Iterator[Fact]:
    """Of a user's own builds of ggml."""
    for name, facts in builds.items():
        parts = [f"ggml {facts.version}"] * bool(facts.version) + [f"commit {facts.commit or 'not recorded'}"]
        vectors = _instructions(facts.flags) or ["no AVX2 or dotprod"]
        yield name, "; ".join([*parts, *vectors, *facts.accelerators, facts.cpu_library])


def model_fact(record: RunRecord) -> Fact:
    model = record.model
    weights = f"{size(tables.token_bytes(record))} of {'synthetic ' * model.synthetic}weights"
    weights += " for a token and its experts" * model.has_experts
    cache = f"; {model.kv} KV cache" * (model.kv != "F16")
    return "Model", f"{model.name}; {model.formats_name}{model.bits_text}; {weights}{cache}"


def run_fact(
    invalid_reasons: Sequence[str], conditions: Iterable[Conditions], asked: Sequence[tuple[float, Ratio]]
) -> Fact:
    """`asked` has the precision that was asked of each ratio on the first screen, and that ratio."""
    parts = ["INVALID" if invalid_reasons else "valid"]
    if asked:
        missed = [ratio.half_width for precision, ratio in asked if not ratio.half_width <= precision]
        goal = f"±{100 * max(precision for precision, _ in asked):.3g}%"
        if not missed:
            parts.append(f"within the {goal} that was asked")
        elif np.isnan(missed).any():
            parts.append(f"{goal} was asked, but there was no time for an interval")
        else:
            parts.append(f"{goal} was asked, and the widest headline interval is ±{max(missed):.1%}")
    if discarded := sum(each.discarded_seconds for each in conditions):
        parts.append(f"{figures(discarded)} s of disturbed turns were taken again")
    return "Run", "; ".join(parts)


def own_conditions(record: RunRecord) -> list[Conditions]:
    """A ceiling is timed in another race's rounds, and repeats its conditions."""
    return [race.conditions for race in record.races if race.section not in (CEILING, LADDER_CEILING)]


def limit_facts(record: RunRecord, threads: int) -> Iterator[Fact]:
    """The floor and the roof, each as a range if it moved."""
    if reads := rates.read_range(record, threads):
        yield "Floor", f"memory reads {_range(reads, 'GB/s')}"
    peaks = [race for race in record.races if race.peak and race.threads == threads]
    if any(rates.products(record, race) for race in peaks):
        instructions = " and ".join(dict.fromkeys(race.peak.instruction for race in peaks if race.peak))
        yield "Roof", _range(rates.roof_range(record, threads), f"G int8 products/s with {instructions}")


def _range(ends: Sequence[float], unit: str) -> str:
    moved = "; it moved, and each section is held to its own" * (ends[1] > rates.MOVED * ends[0])
    return f"{span(end / 1e9 for end in ends)} {unit}{moved}"

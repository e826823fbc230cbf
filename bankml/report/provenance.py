"""The section that says what was measured, on what, and under which conditions."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from bankml.bench.records import Machine, RunRecord, Software
from bankml.conformance.result import named_with_code
from bankml.reference.foreign.facts import Facts
from bankml.reference.loading import FOLDER_VARIABLE
from bankml.report import tables
from bankml.report.document import Block, Heading, Table
from bankml.report.frames import figures
from bankml.report.wording import span

ABSENT = "absent"
_VECTOR_FEATURES = ("avx", "fma", "f16c", "ssse3", "amx", "neon", "dotprod", "i8mm", "sve")


def provenance(record: RunRecord) -> Iterator[Block]:
    model, conditions = record.model, tables.conditions(record)
    others, steal = (
        conditions[name] / conditions["seconds"].sum() for name in ("other_cpu_seconds", "steal_seconds")
    )
    rows = [
        ("Model", f"{model.name} ({model.architecture}{', synthetic weights' * model.synthetic})"),
        ("Model sha256", model.sha256),
        ("Measured", f"{record.created}, in {record.seconds:.0f} s{', quick' * record.quick}"),
        validity_row(record.invalid_reasons),
        *machine_rows(record.machine),
        ("Frequency", _span(conditions["frequency_mhz"], " MHz")),
        ("Temperature", _span(conditions["temperature_c"], " °C")),
        ("Load average", _span(conditions["load"], "")),
        ("Other processes", f"{others.sum():.2f} CPUs on average"),
        ("Hypervisor steal", f"{steal.sum():.2f} CPUs on average" if steal.notna().any() else ABSENT),
        *software_rows(record.software),
        *build_rows(record.builds),
        *((f"{c.format} kernel {c.kernel} sha256", c.sha256) for c in record.checks if c.sha256),
    ]
    if gpu := record.gpu:
        fma = f"fma is {'fused' if gpu.fused_fma else 'not fused'}"
        rows += ("GPU", f"{gpu.name} ({gpu.kind}; {gpu.driver}; {fma})"), ("Shader sha256", gpu.shader_sha256)
    return provenance_blocks(rows)


def users_code(record: RunRecord) -> list[str]:
    """Each kernel that a user wrote, with its digest."""
    return [f"{c.format} {named_with_code(c, c.kernel)}" for c in record.checks if c.sha256]


def provenance_blocks(rows: Sequence[tuple[str, str]]) -> Iterator[Block]:
    yield Heading("Provenance")
    yield Table(("Item", "Value"), rows, (False, False))


def validity_row(invalid_reasons: Sequence[str]) -> tuple[str, str]:
    return "Valid", f"no: {'; '.join(invalid_reasons)}" if invalid_reasons else "yes"


def cpu_name(machine: Machine) -> str:
    """A virtual machine gives several generations the same name, so this has their numbers too."""
    name = machine.cpu or "an unnamed CPU"
    if not machine.cpu_family:
        return f"{name}, family not recorded"
    family, model = ("implementer", "part") if machine.cpu_family.startswith("0x") else ("family", "model")
    return f"{name}, {family} {machine.cpu_family}, {model} {machine.cpu_model or ABSENT}"


def machine_rows(machine: Machine) -> list[tuple[str, str]]:
    cores = f"{machine.physical_cores or ABSENT} physical, {machine.logical_cpus or ABSENT} logical"
    level_2, last_level = _mebibytes(machine.level_2_bytes), _mebibytes(machine.last_level_bytes)
    return [
        ("CPU", f"{cpu_name(machine)} ({machine.system})"),
        ("Cores", cores),
        ("Affinity", ", ".join(map(str, machine.affinity or [ABSENT]))),
        *([("CPU quota", f"{machine.cpu_quota:.3g} CPUs")] if machine.cpu_quota else []),
        ("Caches", f"level 2: {level_2}; last level: {last_level}"),
        (
            "Memory",
            f"{figures(machine.memory_bytes / 2**30)} GiB; huge pages: {machine.huge_pages or ABSENT}",
        ),
        ("Governor", machine.governor or ABSENT),
    ]


def software_rows(software: Software) -> list[tuple[str, str]]:
    vector = [name for name in software.target_features if name.startswith(_VECTOR_FEATURES)]
    return [
        ("Versions", ", ".join(f"{name} {version}" for name, version in software.versions.items())),
        ("Kernel source sha256", software.kernel_source_sha256),
        ("Numba's target", " ".join(vector) or "no vector extensions"),
        ("ggml's build", "not installed" if software.ggml_flags is None else " ".join(software.ggml_flags)),
        *[("llama.cpp's files", f"a custom build, from {FOLDER_VARIABLE}")] * software.custom_build,
        *((f"{name} sha256", sha256) for name, sha256 in software.libraries.items()),
        *software.environment.items(),
    ]


def build_rows(builds: Mapping[str, Facts]) -> Iterator[tuple[str, str]]:
    for name, facts in builds.items():
        yield f"{name}'s ggml", f"version {facts.version or ABSENT}, commit {facts.commit or ABSENT}"
        yield f"{name}'s compiler", facts.compiler or ABSENT
        yield f"{name}'s flags", " ".join([*facts.flags, *facts.accelerators]) or "none"
        yield from ((f"{name}'s {file} sha256", sha256) for file, sha256 in facts.libraries.items())


def _mebibytes(nbytes: int | None) -> str:
    return f"{nbytes / 2**20:g} MiB" if nbytes else ABSENT


def _span(readings: pd.Series, unit: str) -> str:
    if readings.isna().all():
        return ABSENT
    return span(readings.dropna()) + unit

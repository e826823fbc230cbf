"""Everything in a run that can move a time, by name.

Machines and software are read field by field, so that whatever a record gains is compared too.
"""

import hashlib
from dataclasses import asdict
from typing import Any

import numpy as np

from bankml.bench.records import Machine, RunRecord, Software
from bankml.history.documents import Document

Value = str | frozenset[str]
Facts = dict[str, dict[str, Value | None]]  # by topic, then by name; None where a run cannot say
MACHINES, MODELS, SOFTWARE, SETTINGS = "Machines", "Models", "Software", "Settings"
TOPICS = {MACHINES: "differ", MODELS: "differ", SOFTWARE: "differs", SETTINGS: "differ"}
NOT_RECORDED = "not recorded"
_HASH_DIGITS = 12

_WORDS = {
    "cpu": "the CPU",
    "cpu_family": "the CPU's family",
    "cpu_model": "the CPU's model",
    "cpu_quota": "the CPU quota",
    "logical_cpus": "the number of CPUs",
    "physical_cores": "the number of cores",
    "memory_bytes": "the memory",
    "level_2_bytes": "the level 2 cache",
    "last_level_bytes": "the last-level cache",
    "huge_pages": "the huge page setting",
    "llama_cpp_threads": "llama.cpp's own thread count",
    "kernel_source_sha256": "the kernels' source hash",
    "source_sha256": "bankml's source hash",
    "target_features": "Numba's target",
    "ggml_flags": "ggml's build",
    "custom_build": "a custom llama.cpp",
    "numba": "Numba",
    "numpy": "NumPy",
    "python": "Python",
    "llvm": "LLVM",
    "llvmlite": "LLVM's llvmlite",
}


def facts(document: Document) -> Facts:
    content, summary = document.content, document.summary
    # llama-bench lists its accelerators first, as in "MKL, AMD EPYC".
    cpu = summary.cpu and summary.cpu.rpartition(", ")[2]
    if not isinstance(content, RunRecord):
        first = content.tests[0]
        return {
            MACHINES: {"the host": summary.host, "the CPU": cpu},
            MODELS: {
                "the file": first.file_name,
                "the type": first.model_type,
                "the size": str(first.model_size),
                "the number of weights": str(first.model_n_params),
            },
            SOFTWARE: {},  # each row names its build
            SETTINGS: {**content.settings},
        }
    gpu = content.gpu
    return {
        MACHINES: {
            "the host": summary.host,
            **machine_facts(content.machine),
            "the CPU": cpu,
            "the GPU": f"{gpu.name} ({gpu.driver})" if gpu else "unused",
        },
        MODELS: {"the name": summary.model, "the sha256": content.model.sha256[:_HASH_DIGITS]},
        SOFTWARE: {
            **software_facts(content.software),
            **_code_facts(content),
            "the shaders' hash": gpu.shader_sha256[:_HASH_DIGITS] if gpu else None,
        },
        SETTINGS: {
            "the effort": "quick" if content.quick else "full",
            "the KV cache": content.model.kv,
            **_contender_facts(content),
        },
    }


def machine_facts(machine: Machine) -> dict[str, Value]:
    return {_worded(name): _value(name, value) for name, value in asdict(machine).items()}


def software_facts(software: Software) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for name, value in asdict(software).items():
        if name == "environment":
            found["the environment"] = " ".join(f"{k}={v}" for k, v in sorted(value.items())) or "plain"
        elif name == "versions":
            found |= {_WORDS.get(package, package): version for package, version in value.items()}
        elif isinstance(value, dict):
            found |= {f"the hash of {file}": digest[:_HASH_DIGITS] for file, digest in value.items()}
        else:
            found[_worded(name)] = _value(name, value)
    return found


def of_one_contender(record: RunRecord) -> set[str]:
    """The names of facts that another run lacks if it lacks that contender."""
    return {*_code_facts(record), *_contender_facts(record)}


def _code_facts(record: RunRecord) -> dict[str, Value]:
    return {
        f"the code of {c.kernel} for {c.format}": c.sha256[:_HASH_DIGITS] for c in record.checks if c.sha256
    }


def _contender_facts(record: RunRecord) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for label, plan in record.plans.items():
        # Two plans can use the same kernels, and at different tensors.
        digest = hashlib.sha256(ascii([(op.site, op.kernel, op.custom) for op in plan.ops]).encode())
        found[f"the plan of {label}"] = digest.hexdigest()[:_HASH_DIGITS]
    for race in record.races:
        for entry in (entry for entry in race.entries if entry.gpu_shares):
            name = f"the GPU's share of {entry.label} in {race.section} at {race.threads} threads"
            found[name] = f"{np.mean(entry.gpu_shares):.0%}"
    return found


def _worded(name: str) -> str:
    return _WORDS.get(name) or f"the {name.replace('_', ' ')}"


def _value(name: str, value: Any) -> Value:
    if value is None:
        return NOT_RECORDED
    if name == "affinity":
        return _ranges(value)
    if isinstance(value, tuple):
        return frozenset(map(str, value))
    if isinstance(value, bool):
        return "used" if value else "not used"
    if name == "memory_bytes":  # the exact figure moves from one boot to the next
        return f"{value / 2**30:.0f} GiB"
    if name.endswith("_bytes"):
        return f"{value / 2**20:g} MiB"
    return str(value)[: _HASH_DIGITS if name.endswith("sha256") else None]


def _ranges(cpus: tuple[int, ...]) -> str:
    """As taskset writes them: 0-3,8."""
    given = set(cpus)
    firsts, lasts = (sorted(cpu for cpu in given if cpu + step not in given) for step in (-1, 1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))

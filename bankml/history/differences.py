"""What, other than speed, sets two groups of runs apart."""

from collections.abc import Iterator, Sequence

from bankml.bench.records import RunRecord
from bankml.history.documents import Document

Facts = dict[str, dict[str, object]]  # by topic, then by name; None where a run does not say
MACHINES, MODELS, SETTINGS = "Machines", "Models", "Settings"


def differences(a: Sequence[Document], b: Sequence[Document]) -> Iterator[str]:
    """A fact that only one side states is no difference."""
    sides = [[facts(document) for document in side] for side in (a, b)]
    for topic in (MACHINES, MODELS, SETTINGS):
        found = []
        for name in dict.fromkeys(name for side in sides for run in side for name in run[topic]):
            in_a, in_b = (
                dict.fromkeys(str(run[topic][name]) for run in side if run[topic].get(name) is not None)
                for side in sides
            )
            if len(in_a | in_b) > 1:
                values = (" or ".join(side) or "not stated" for side in (in_a, in_b))
                found.append("{} is {} in A, and {} in B".format(name, *values))
        if found:
            yield f"{topic} differ: {'; '.join(found)}."
    if len({document.summary.kind for document in (*a, *b)}) > 1:
        yield (
            "llama-bench records neither the model's hash nor its own build's instructions. Check that both "
            "sides measured the same file, and that llama-bench was built for this CPU."
        )
    for letter, side in zip("AB", (a, b), strict=True):
        for document in side:
            if isinstance(document.content, RunRecord) and (reasons := document.content.invalid_reasons):
                yield f"Run {document.short_id} in {letter} is invalid: {'; '.join(reasons)}."
    if {document.summary.id for document in a} & {document.summary.id for document in b}:
        yield "The same run is on both sides."


def failed_checks(documents: Sequence[Document]) -> list[str]:
    records = [document.content for document in documents if isinstance(document.content, RunRecord)]
    failed = (f"{c.format} {c.kernel}" for record in records for c in record.checks if not c.passed)
    return list(dict.fromkeys(failed))


def facts(document: Document) -> Facts:
    content, summary = document.content, document.summary
    # llama-bench lists its accelerators first, as in "MKL, AMD EPYC".
    place = {"the host": summary.host, "the CPU": summary.cpu and summary.cpu.rpartition(", ")[2]}
    if not isinstance(content, RunRecord):
        first = content.tests[0]
        return {
            MACHINES: {**place},
            MODELS: {"the file": first.file_name, "the type": first.model_type, "the size": first.model_size},
            SETTINGS: {**content.shared_settings},
        }
    machine, software = content.machine, content.software
    return {
        MACHINES: {
            **place,
            "the system": machine.system,
            "the number of usable CPUs": len(machine.affinity or ()) or machine.logical_cpus,
            "the memory": f"{machine.memory_bytes / 2**30:.0f} GiB",
            "the last-level cache": machine.last_level_bytes and f"{machine.last_level_bytes / 2**20:g} MiB",
            "the governor": machine.governor,
            "the huge page setting": machine.huge_pages,
        },
        MODELS: {"the name": summary.model, "the sha256": content.model.sha256[:12]},
        SETTINGS: {
            "the effort": "quick" if content.quick else "full",
            "llama-cpp-python": software.versions.get("llama-cpp-python"),
            "ggml's build": software.ggml_flags and " ".join(software.ggml_flags),
            "the environment": " ".join(f"{k}={v}" for k, v in sorted(software.environment.items()))
            or "plain",
        },
    }

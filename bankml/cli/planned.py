"""`bench --plan`, whose own kernels come from the files that `--kernels` names."""

from collections.abc import Sequence
from pathlib import Path

from bankml.conformance.kernel_files import KernelFile, names_a_file
from bankml.conformance.result import kind_of
from bankml.gguf import open_model
from bankml.hub.sources import resolve_source
from bankml.model.choice import Choice
from bankml.model.plan import Plan


def stand_ins(
    source: str, plan_file: Path | None, words: Sequence[str]
) -> tuple[dict[str, Choice], list[str]]:
    """A kernel for each site where the plan has one of that name, and the words that gave none."""
    files = {word: KernelFile.named(word) for word in words if names_a_file(word)}
    if not (plan_file and files):
        return {}, list(words)
    custom, sites, used = [op for op in Plan.load(plan_file).ops if op.custom], dict[str, Choice](), set()
    open_model(resolve_source(source))  # which may declare a kernel's format
    for word, file in files.items():
        kernel = file.load()
        for op in custom:
            if (op.op, op.kernel) == (kind_of(kernel), kernel.name) and op.site not in sites:
                sites[op.site] = kernel
                used.add(word)
    return sites, [word for word in words if word not in used]

"""A host's setup: a digest of all that decides a cell's result there, and that the cell itself does not name.

That is the machine, the software, the tuning, the environment and the host's own copy of the model.
The heavy imports are late, as in `cell`.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Sequence

from bankml.history.cell import DASK_VARIABLES, Outcome, answer_under_lock, run_apart
from bankml.history.hosts import host_name

# By prefix: what steers Numba, OpenMP, ggml, the choice of GPU, the allocator and the loader.
_VARIABLES = ("NUMBA_", "OMP_", "GOMP_", "KMP_", "GGML_", "BANKML_GPU", "VK_", "GLIBC_TUNABLES", "LD_PRELOAD")
_WITHOUT_EFFECT = (*DASK_VARIABLES, "NUMBA_CACHE_DIR")


class Setups:
    """What the hosts that have been asked are like. One that has not is taken to be as it was."""

    ANY_HOST = ""

    def __init__(self) -> None:
        self._known: dict[str, set[str]] = {}

    def add(self, host: str, setups: Iterable[str]) -> None:
        self._known.setdefault(host, set()).update(setups)

    def still_hold(self, host: str, setup: str) -> bool:
        known = self._known.get(host, self._known.get(self.ANY_HOST))
        return known is None or setup in known


def setup_here(models: Iterable[str]) -> dict[str, str]:
    """By model."""
    from bankml import reference
    from bankml.bench.machine import describe_machine, describe_software
    from bankml.history.facts import machine_facts, software_facts
    from bankml.history.model_state import model_state
    from bankml.matmul.threads import resolve_threads
    from bankml.matmul.tuned import winners

    software = describe_software(reference.build_info() if reference.available() else None)
    host = [
        machine_facts(describe_machine()) | software_facts(software),
        resolve_threads(None),
        {format: winner.kernel for format, winner in winners().items()},
        {k: v for k, v in os.environ.items() if k.startswith(_VARIABLES) and k not in _WITHOUT_EFFECT},
    ]

    def digest(model: str) -> str:
        text = json.dumps([model, model_state(model), host], sort_keys=True, default=sorted)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    return {model: digest(model) for model in dict.fromkeys(models)}


def ask_setup(models: Sequence[str], code: str) -> tuple[str, Outcome]:
    """For a worker: its host's name, and `setup_here` as JSON, from a process like a cell's."""
    return host_name(), run_apart("bankml.history.setups", json.dumps([models, code]))


if __name__ == "__main__":
    _models, _code = json.loads(sys.argv[1])
    sys.exit(answer_under_lock(lambda: json.dumps(setup_here(_models)).encode(), _code))

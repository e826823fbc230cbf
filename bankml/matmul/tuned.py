"""The kernels and thread counts that `bankml bench --tune` found best on this machine."""

import hashlib
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from llvmlite.binding import get_host_cpu_name
from pydantic import Field

from bankml import outputs
from bankml.errors import BankmlError
from bankml.files import cache_folder
from bankml.matmul.threads import resolve_threads
from bankml.outputs import Output, json_kind
from bankml.parsing import dump_json, read_versioned
from bankml_kernels.runtime.cpu import target_features
from bankml_kernels.runtime.pool import MAX_THREADS

_MAX_BYTES = 2**20
_Count = Annotated[int, Field(ge=1, le=MAX_THREADS)]


@dataclass(frozen=True)
class Winner:
    kernel: str
    threads: _Count
    prefill_threads: _Count


@dataclass(frozen=True)
class _Tuning:
    version: Literal[1]
    formats: dict[str, Winner]


def tuning_path() -> Path:
    return Path(os.environ.get("BANKML_TUNING") or cache_folder() / "tuning" / f"{_machine_name()}.json")


def tuning_output() -> Output:
    return Output(tuning_path(), json_kind("tuning file", "version", "formats", more=False))


@cache
def _machine_name() -> str:
    """Machines that share a home folder, and containers with other quotas, each have their own winners."""
    features = hashlib.sha256(",".join(sorted(target_features())).encode()).hexdigest()[:8]
    return f"{get_host_cpu_name()}-{features}-{resolve_threads(None)}-cores"


def winners() -> dict[str, Winner]:
    """By format."""
    if not (path := tuning_path()).exists():
        return {}
    try:
        return read_versioned(_Tuning, path, _MAX_BYTES, "tuning").formats
    except BankmlError as error:
        raise BankmlError(f"{error}. To go on untuned, delete it") from error


def save_winners(found: dict[str, Winner]) -> None:
    """Those of other formats stay."""
    outputs.write({tuning_output(): dump_json(_Tuning(1, winners() | found), indent=2)})

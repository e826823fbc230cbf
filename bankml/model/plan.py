"""What a bound model computes and with which kernels, as a record that can be saved and run again."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from bankml import outputs
from bankml.outputs import Output, json_kind
from bankml.parsing import dump_json, read_versioned

PLAN_VERSION = 1
MAX_PLAN_BYTES = 16 * 2**20  # 512 layers take about 1 MiB
_KIND = json_kind("plan", "version", "threads", "prefill_threads", "context", "options", "ops")

Option = str | int | float | tuple[float, ...] | None
_Count = Annotated[int, Field(ge=1)]


@dataclass(frozen=True)
class PlannedOp:
    """`op` is a matmul's format, or another op. `custom` marks a kernel that bankml does not ship."""

    site: str
    op: str
    shape: tuple[int, ...]
    kernel: str
    custom: bool = False


@dataclass(frozen=True, repr=False)
class Plan:
    """`options` are the header's settings that reach the arithmetic. It holds no weights and no code."""

    version: Literal[1]
    threads: _Count
    prefill_threads: _Count
    context: _Count
    options: dict[str, Option]
    ops: tuple[PlannedOp, ...]
    kv: Literal["F16", "Q8_0", "Q4_0"] = "F16"

    def save(self, path: str | os.PathLike[str]) -> None:
        outputs.write({Output(Path(path).expanduser(), _KIND): to_json(self)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        return read_versioned(cls, Path(path).expanduser(), MAX_PLAN_BYTES, "plan", PLAN_VERSION)

    def __repr__(self) -> str:
        return f"<Plan of {len(self.ops)} ops; {self.threads} threads, context {self.context:,}>"


def to_json(plan: Plan) -> bytes:
    return dump_json(plan, indent=1, exclude_defaults=True)

"""GPU kernels as rungs: a CPU kernel, a shader to go with it, and the device's share of the rows."""

import threading
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache
from numbers import Real

import numpy as np

from bankml.errors import BankmlError
from bankml.gguf import format_named
from bankml.gpu.device import Device, can_offer, candidates, default_device
from bankml.gpu.layout import FORMATS
from bankml.gpu.resident import ResidentRows
from bankml.gpu.sharing import best_share, token_timer
from bankml.matmul.catalogue import resolve_kernel
from bankml.matmul.offload import GPU_NAME, SharedKernel
from bankml_kernels.matmul.kernel import GGML_ORDER, Kernel

RUNGS = "exact", "fast"
_measuring = threading.Lock()  # matrices are packed on several threads, which must not time each other


@dataclass(frozen=True, repr=False, kw_only=True)
class GpuKernel(SharedKernel):
    device: Device
    # The share that was measured for each (rows, bytes a row, threads).
    measured: dict[tuple[int, int, int], float] = field(default_factory=dict, compare=False)

    def offload(self, blocks: np.ndarray, threads: int) -> ResidentRows | None:
        first_row = self.first_row(len(blocks), self.share_of(blocks, threads))
        if first_row == len(blocks):
            return None
        # The shaders are for lone tokens. A measured share must never slow a prompt, so it takes none of one.
        takes_prompts, exact = self.share is not None, self.order == GGML_ORDER
        return ResidentRows(self.device, FORMATS[self.format], exact, blocks, first_row, takes_prompts)

    def share_of(self, blocks: np.ndarray, threads: int) -> float:
        if self.share is not None:
            return self.share
        with _measuring:
            if (key := (len(blocks), blocks.shape[1], threads)) not in self.measured:
                self.measured[key] = best_share(
                    lambda share: token_timer(blocks, replace(self, share=share), threads)
                )
            return self.measured[key]

    def first_row(self, rows: int, share: float) -> int:
        """The CPU keeps whole tiles. A share above none takes at least one tile."""
        tiles = min(round(rows * (1 - share) / self.tile_rows), (rows - 1) // self.tile_rows)
        return tiles * self.tile_rows if share else rows


def kernel(
    format: str, rung: str = "fast", *, share: float | None = None, device: Device | None = None
) -> Kernel:
    """`rung` is "fast" or "exact". The GPU takes `share` of each matrix's rows, from 0 to 1, and the CPU the
    rest meanwhile. By default the share is measured for each shape, and the device is the best real GPU.
    """
    format = _supported(format)
    if str(rung).lower() not in RUNGS:
        raise BankmlError(f"a GPU kernel is 'fast' or 'exact', not {rung!r}")
    if share is not None and (isinstance(share, bool) or not isinstance(share, Real) or not 0 <= share <= 1):
        raise BankmlError(f"share must be from 0 to 1, or None to measure it; not {share!r}")
    if not isinstance(device, Device | None):
        raise BankmlError(f"device must be one of bankml.gpu.devices(), not {device!r}")
    share = None if share is None else round(float(share), 6)  # as its name spells it
    return _built(resolve_kernel(format, rung), rung.lower(), share, device or default_device())


def named(format: str, name: str) -> Kernel:
    parts = GPU_NAME.fullmatch(name)
    if not parts or (parts["percent"] and (parts["family"] == "gpu" or float(parts["percent"]) > 100)):
        raise BankmlError(f"{name!r} is not a GPU kernel; a share of 30% is written split_fast_30")
    share = 1.0 if parts["family"] == "gpu" else float(parts["percent"]) / 100 if parts["percent"] else None
    return kernel(
        _supported(format), parts["rung"], share=share, device=default_device(bool(parts["software"]))
    )


def rungs(format: str) -> list[Kernel]:
    """On the best GPU, and then on a software renderer. None without the extra."""
    if format not in FORMATS or not can_offer():
        return []
    return [
        rung for kind in (False, True) for device in candidates(kind)[:1] for rung in rungs_on(device, format)
    ]


def rungs_on(device: Device, format: str) -> list[Kernel]:
    found = []
    for share in 1.0, None:
        for rung in RUNGS:
            with suppress(BankmlError):  # where the CPU has no exact kernel, there are no bits to match
                found.append(kernel(format, rung, share=share, device=device))
    return found


def _supported(format: str) -> str:
    if (name := format_named(format).name) not in FORMATS:
        raise BankmlError(f"{name} has no GPU kernel; only {' and '.join(FORMATS)} have")
    return name


@cache
def _built(on_cpu: Kernel, rung: str, share: float | None, device: Device) -> GpuKernel:
    family = "gpu" if share == 1 else "split"
    percent = "" if share in (1, None) else f"_{100 * (share or 0):g}"
    parts = {part.name: getattr(on_cpu, part.name) for part in fields(Kernel)}
    parts["name"] = f"{family}_{rung}{percent}{'_software' * device.software}"
    parts["order"] = GGML_ORDER if rung == "exact" else Kernel.order
    return GpuKernel(**parts, share=share, device=device)

"""This machine's GPUs: finding them, choosing one, and starting it."""

import os
import threading
from functools import cache
from typing import Any

from bankml.errors import BankmlError, log
from bankml.gpu.connection import Connection
from bankml.gpu.link import Link, installed
from bankml.gpu.self_test import first_failure
from bankml_kernels.formats.record import Coded

CHOICE_VARIABLE = "BANKML_GPU"
SOFTWARE = "software renderer"
# By wgpu's names, in the order of preference.
_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "Unknown": "unknown", "CPU": SOFTWARE}


class Device:
    """It starts on first use, and again after it has been lost."""

    def __init__(self, index: int, info: dict[str, Any]) -> None:
        self.index = index
        self.name: str = info["device"]
        self.driver: str = f"{info['backend_type']}, {info['description']}".removesuffix(", ")
        self.kind = _KINDS.get(info["adapter_type"], "unknown")
        self._lock = threading.RLock()
        self._open: Connection | None = None
        self._failures: dict[tuple[Coded, bool], str | None] = {}

    @property
    def software(self) -> bool:
        """Whether it is the CPU imitating a GPU."""
        return self.kind == SOFTWARE

    @property
    def fused_fma(self) -> bool:
        """Whether the driver's fma rounds once. Where it does not, exact shaders compute that themselves."""
        return self._connection().fused

    def __repr__(self) -> str:
        return f"<GPU {self.index}: {self.name}; {self.kind}; {self.driver}>"

    def _connection(self) -> Connection:
        with self._lock:
            if self._open is None or not self._open.link.usable:
                self._open, self._failures = Connection(f"the GPU {self.name!r}", self.index), {}
            return self._open

    def _self_tested(self, format: Coded, exact: bool) -> Connection:
        """The only way to a shader. Each is checked once after each start."""
        with self._lock:
            connection = self._connection()
            if (format, exact) not in self._failures:
                self._failures[format, exact] = first_failure(connection, format, exact)
            if failure := self._failures[format, exact]:
                raise BankmlError(
                    f"the GPU {self.name!r} ({self.driver}) fails conformance for the "
                    f"{'exact' if exact else 'fast'} {format.name} kernel, so it is not used: {failure}"
                )
            return connection


@cache
def devices() -> tuple[Device, ...]:
    """All that wgpu finds through Vulkan, software renderers too."""
    link = Link("the search for GPUs")
    try:
        return tuple(Device(index, info) for index, info in enumerate(link.ask("adapters")))
    finally:
        link.close()


@cache
def can_offer() -> bool:
    """Where GPU kernels are offered unasked, a driver that breaks the search must not stop the CPU's work."""
    try:
        return installed() and bool(devices())
    except BankmlError as error:
        log.warning("No GPU kernels are offered: %s", error)
        return False


def candidates(software: bool) -> list[Device]:
    """The best first. BANKML_GPU narrows them to an index, or to a part of a name or driver."""
    wanted, found = os.environ.get(CHOICE_VARIABLE, "").strip().lower(), devices()
    if wanted in (str(device.index) for device in found):
        named = [found[int(wanted)]]
    elif not (named := [d for d in found if wanted in f"{d.name} {d.driver}".lower()]) and wanted:
        raise BankmlError(f"{CHOICE_VARIABLE}={wanted!r} matches no GPU; `bankml gpu` lists them")
    order = list(_KINDS.values())
    return sorted((d for d in named if d.software == software), key=lambda d: order.index(d.kind))


def default_device(software: bool = False) -> Device:
    if found := candidates(software):
        return found[0]
    if software:
        raise BankmlError("no software renderer was found; Mesa's lavapipe is one")
    hint = (
        ", only a software renderer, which is never chosen automatically. To check results on it, add "
        "_software to the kernel's name"
    )
    raise BankmlError(f"no GPU was found{hint if candidates(True) else '; is its driver installed?'}")

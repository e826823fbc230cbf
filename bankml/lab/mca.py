"""Runs llvm-mca, which simulates a loop on LLVM's model of a core, and reads its JSON."""

import json
import os
import re
import shutil
import subprocess
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bankml.errors import BankmlError, errors_as

VARIABLE = "BANKML_LLVM_MCA"
DISPATCH, DEPENDENCIES = "dispatch", "dependencies"
_NAME = re.compile(r"llvm-mca(-\d+)?")
_OLDEST = 13  # the first whose JSON is one document
_SIMULATED_INSTRUCTIONS, _FEWEST_ITERATIONS = 50_000, 100  # enough that filling the pipeline is lost in them
_SECONDS = 60
_NEARLY_FULL = 0.85


@dataclass(frozen=True)
class Port:
    name: str  # LLVM's
    cycles: float  # for which it is busy in an iteration
    users: tuple[str, ...]  # instructions, the heaviest first


@dataclass(frozen=True)
class Simulation:
    """Of instructions that repeat, with every load from the level 1 cache and every branch foreseen."""

    cycles: float  # for an iteration
    dispatch_cycles: float  # its micro-ops over those that the core takes in a cycle
    ports: tuple[Port, ...]  # the busiest first
    throughputs: dict[str, float]  # the least cycles between two instructions of this name

    @property
    def bound(self) -> tuple[str, ...]:
        """The ports that are as busy as any, or else DISPATCH, or DEPENDENCIES if nothing is nearly full."""
        busiest = max((port.cycles for port in self.ports), default=0)
        if max(busiest, self.dispatch_cycles) < _NEARLY_FULL * self.cycles:
            return (DEPENDENCIES,)
        if self.dispatch_cycles > busiest:
            return (DISPATCH,)
        return tuple(sorted(port.name for port in self.ports if port.cycles >= 0.95 * busiest))


@dataclass(frozen=True)
class Mca:
    path: str
    version: tuple[int, ...]
    cpu: str  # LLVM's name

    @property
    def name(self) -> str:
        return f"llvm-mca {'.'.join(map(str, self.version))}"

    def simulate(self, regions: Sequence[Sequence[str]]) -> list[Simulation]:
        """Each region is x86-64 instructions in AT&T syntax, and is taken as a loop of its own."""
        if not regions:
            return []
        iterations = max(_FEWEST_ITERATIONS, _SIMULATED_INSTRUCTIONS // sum(map(len, regions)))
        source = "".join("# LLVM-MCA-BEGIN\n" + "\n".join(lines) + "\n# LLVM-MCA-END\n" for lines in regions)
        options = "-mtriple=x86_64-linux-gnu", f"-mcpu={self.cpu}", f"-iterations={iterations}", "-json"
        done = _run(self.path, options, source)
        if done.returncode:
            raise BankmlError(f"{self.name} failed for {self.cpu}: {' '.join(done.stderr.split())[:300]}")
        try:
            report = json.loads(done.stdout)
            names = [_port_name(name) for name in report["TargetInfo"]["Resources"]]
            pairs = zip(regions, report["CodeRegions"], strict=True)
            return [_simulation(region, names, len(lines)) for lines, region in pairs]
        except (ValueError, LookupError, TypeError) as error:
            raise BankmlError(f"the output of {self.name} cannot be used: {error!r}") from error


def find_mca(cpu: str) -> Mca:
    """The one that the variable names, or else the newest on PATH. Raises if it has no model of `cpu`."""
    if named := os.environ.get(VARIABLE):
        if not (path := shutil.which(named)):
            raise BankmlError(f"{VARIABLE} is {named!r}, which is not a program")
        paths = [path]
    else:
        found = (path for folder in os.get_exec_path() for path in Path(folder).glob("llvm-mca*"))
        paths = [str(path) for path in found if _NAME.fullmatch(path.name) and shutil.which(path)]
    if not paths:
        raise BankmlError(
            f"llvm-mca is not on PATH, and {VARIABLE} is not set. "
            "It comes with Debian's llvm and conda-forge's llvm-tools"
        )
    mca = max((Mca(path, _version(path), cpu) for path in paths), key=lambda each: each.version)
    if not mca.version:
        raise BankmlError(f"{mca.path} gives no LLVM version, so it is not a working llvm-mca")
    if mca.version[0] < _OLDEST:
        raise BankmlError(f"{mca.name} is too old; version {_OLDEST} is the first that will do")
    if cpu == "generic":
        raise BankmlError("LLVM does not know this CPU, so llvm-mca has no model of it")
    try:
        mca.simulate([["nop"]])
    except BankmlError as error:
        raise BankmlError(f"{mca.name} does not know this CPU, {cpu}; a newer one may") from error
    return mca


def _run(path: str, options: Sequence[str], source: str = "") -> subprocess.CompletedProcess[str]:
    with errors_as(f"{path} did not run", OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            [path, *options], input=source, capture_output=True, errors="replace", timeout=_SECONDS
        )


def _version(path: str) -> tuple[int, ...]:
    found = re.search(r"LLVM version (\d+(?:\.\d+)*)", _run(path, ["--version"]).stdout)
    return tuple(map(int, found[1].split("."))) if found else ()


def _port_name(name: str) -> str:
    """The number of one of several like units is written as a raw byte."""
    return re.sub(r"[\x00-\x1f]", lambda unit: str(ord(unit[0])), name)


def _simulation(region: dict[str, Any], ports: Sequence[str], given: int) -> Simulation:
    summary, names = region["SummaryView"], [text.split()[0] for text in region["Instructions"]]
    if len(names) < given:  # some versions go on without a line that they cannot parse
        raise ValueError(f"it read {len(names)} of {given} instructions")
    usage = defaultdict[int, Counter[str]](Counter)
    totals: dict[int, float] = {}
    for cell in region["ResourcePressureView"]["ResourcePressureInfo"]:
        if cell["InstructionIndex"] == len(names):  # the row after the last holds the sums
            totals[cell["ResourceIndex"]] = cell["ResourceUsage"]
        else:
            usage[cell["ResourceIndex"]][names[cell["InstructionIndex"]]] += cell["ResourceUsage"]
    throughputs: dict[str, float] = {}
    for name, info in zip(names, region["InstructionInfoView"]["InstructionList"], strict=True):
        throughputs[name] = min(info["RThroughput"], throughputs.get(name, info["RThroughput"]))
    return Simulation(
        cycles=summary["TotalCycles"] / summary["Iterations"],
        dispatch_cycles=summary["TotaluOps"] / summary["Iterations"] / summary["DispatchWidth"],
        ports=tuple(
            Port(ports[index], cycles, tuple(name for name, _ in usage[index].most_common()))
            for index, cycles in sorted(totals.items(), key=lambda pair: -pair[1])
        ),
        throughputs=throughputs,
    )

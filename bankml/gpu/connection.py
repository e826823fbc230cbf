"""A device that is open: its limits, what its fma does, and the jobs that it holds."""

import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from bankml.errors import BankmlError
from bankml.gpu import layout, shaders
from bankml.gpu.layout import TILE_ROWS
from bankml.gpu.link import Link
from bankml_kernels.activations import Biased
from bankml_kernels.formats.record import Coded

_PROBE_OPERANDS = np.array([1 + 2.0**-12, 1 + 2.0**-12, -1 - 2.0**-11], np.float32)
_PART_BYTES = 32 << 20  # bounds the copies that are made while packing, whatever the device could bind
_READ_WIDTH, _READ_LOADS = 256, (1, 4, 16, 64)  # invocations in a workgroup, and 16-byte loads for each


class Connection:
    def __init__(self, subject: str, index: int) -> None:
        self.link = Link(subject)
        limits = self.link.ask("open", index)
        self.binding_bytes: int = limits["binding_bytes"]
        self.most_groups: int = limits["most_groups"]
        self.staging_bytes: int = limits["staging_bytes"]
        self.fused: bool = self.link.ask("evaluate", shaders.source("probe.wgsl"), _PROBE_OPERANDS) != 0

    def read_patterns(self, nbytes: int) -> dict[str, "Job"]:
        """Each reads the same `nbytes`, which is a power of two."""
        jobs = {loads: Job(self) for loads in _READ_LOADS}
        part_bytes = min(_PART_BYTES, nbytes)
        patterns = [
            (
                job.number,
                shaders.source("read.wgsl.jinja", width=_READ_WIDTH, loads=loads),
                part_bytes // (16 * loads * _READ_WIDTH),
            )
            for loads, job in jobs.items()
        ]
        for _ in range(nbytes // part_bytes):
            self.link.ask("add_reads", patterns, part_bytes)
        return {f"{16 * loads} bytes an invocation": job for loads, job in jobs.items()}

    def run(self, jobs: Sequence["Job"]) -> None:
        self.link.ask("run", [job.number for job in jobs])


class Job:
    """Memory on the device, which is freed with this object."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.number: int = connection.link.ask("new_job")
        weakref.finalize(self, connection.link.release, self.number)


class Matrix(Job):
    """It is cut by rows into parts that each fit one binding."""

    def __init__(self, connection: Connection, blocks: np.ndarray, format: Coded, exact: bool) -> None:
        super().__init__(connection)
        count, self.rows = blocks.shape[1] // format.block_bytes, len(blocks) + -len(blocks) % TILE_ROWS
        fitting = min(connection.binding_bytes, _PART_BYTES) // (16 * count * TILE_ROWS)
        if not fitting or max(4 * self.rows, 2 * count * format.block_weights) > connection.staging_bytes:
            raise BankmlError(
                f"{len(blocks):,} rows of {count * format.block_weights:,} are too many for a GPU"
            )
        part_rows = min(fitting, connection.most_groups) * TILE_ROWS
        source, self.nbytes, self.parts = shaders.matvec_source(format, exact, connection.fused), 0, 0
        for first in range(0, len(blocks), part_rows):
            tiles = layout.pack(blocks[first : first + part_rows], format)
            shape = np.array([count, first, self.rows, 0], np.uint32)
            connection.link.ask("add_tiles", self.number, source, shape, *tiles)
            self.nbytes, self.parts = self.nbytes + sum(array.nbytes for array in tiles), self.parts + 1

    def multiply(self, x: Biased) -> Future[Any]:
        """Will give float32 (tokens, rows), padding included."""
        return self.connection.link.post("multiply", self.number, layout.token_rows(x), self.rows)

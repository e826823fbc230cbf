"""The process that talks to wgpu, and the only code that imports it.

wgpu aborts its process when it finds the device lost during a submit or a wait, and a driver can crash or
hang. So each device gets a process that can be thrown away, and the notebook survives.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

_STAGING_BYTES = 16 << 20  # for one launch's input, and as much again for its output
_TOKENS_A_LAUNCH = 32  # systems reset a GPU that is busy with one job for seconds
_STORAGE = wgpu.BufferUsage.STORAGE


@dataclass(frozen=True)
class _Dispatch:
    pipeline: Any
    bindings: Any
    groups: int


class Worker:
    """Its public methods are the requests. A job is a matrix or a read pattern, and is named by a number."""

    def __init__(self) -> None:
        set_instance_extras(backends=["Primary"])  # Vulkan, without OpenGL
        self._adapters = wgpu.gpu.enumerate_adapters_sync()
        self._pipelines: dict[str, Any] = {}
        self._jobs: dict[int, list[_Dispatch]] = {}
        self._numbers = count()

    def adapters(self) -> list[dict[str, Any]]:
        return [dict(adapter.info) for adapter in self._adapters]

    def open(self, index: int) -> dict[str, int]:
        self._device = self._adapters[index].request_device_sync()
        usage, create = wgpu.BufferUsage, self._device.create_buffer
        self._input = create(size=_STAGING_BYTES, usage=_STORAGE | usage.COPY_DST)
        self._output = create(size=_STAGING_BYTES, usage=_STORAGE | usage.COPY_SRC)
        self._readback = create(size=_STAGING_BYTES, usage=usage.MAP_READ | usage.COPY_DST)
        limits = self._device.limits
        return {
            "binding_bytes": min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]),
            "most_groups": limits["max-compute-workgroups-per-dimension"],
            "staging_bytes": _STAGING_BYTES,
        }

    def evaluate(self, source: str, operands: np.ndarray) -> float:
        self._device.queue.write_buffer(self._input, 0, operands)
        return float(self._launch([self._dispatch(source, [self._input, self._output], 1)], 1, 1)[0])

    def new_job(self) -> int:
        self._jobs[job := next(self._numbers)] = []
        return job

    def add_tiles(
        self, job: int, source: str, shape: np.ndarray, codes: np.ndarray, scales: np.ndarray
    ) -> None:
        weights = self._upload(shape, wgpu.BufferUsage.UNIFORM), self._upload(codes), self._upload(scales)
        buffers = [*weights, self._input, self._input, self._output]
        self._jobs[job].append(self._dispatch(source, buffers, len(codes)))

    def add_reads(self, patterns: Sequence[tuple[int, str, int]], nbytes: int) -> None:
        """One buffer for every (job, source, workgroups). It is noise, as some devices compress zeros."""
        data = self._upload(np.frombuffer(np.random.default_rng().bytes(nbytes), np.uint8))
        for job, source, groups in patterns:
            self._jobs[job].append(self._dispatch(source, [data, self._output], groups))

    def multiply(self, job: int, tokens: np.ndarray, rows: int) -> np.ndarray:
        """float32 (tokens, rows)."""
        return np.concatenate(list(self._batches(self._jobs[job], tokens, rows))).reshape(-1, rows)

    def run(self, jobs: Sequence[int]) -> None:
        """All in one launch, on whatever the input holds. It returns when they are done."""
        self._launch([dispatch for job in jobs for dispatch in self._jobs[job]], 1, 1)

    def free(self, jobs: Sequence[int]) -> None:
        for job in jobs:
            del self._jobs[job]

    def _batches(self, dispatches: list[_Dispatch], tokens: np.ndarray, rows: int) -> Iterator[np.ndarray]:
        together = min(_TOKENS_A_LAUNCH, _STAGING_BYTES // max(4 * rows, tokens.shape[1]))
        for first in range(0, len(tokens), together):
            batch = tokens[first : first + together]
            self._device.queue.write_buffer(self._input, 0, batch)
            yield self._launch(dispatches, len(batch), len(batch) * rows)

    def _launch(self, dispatches: Sequence[_Dispatch], tokens: int, floats: int) -> np.ndarray:
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for dispatch in dispatches:
            compute.set_pipeline(dispatch.pipeline)
            compute.set_bind_group(0, dispatch.bindings)
            compute.dispatch_workgroups(dispatch.groups, tokens)
        compute.end()
        encoder.copy_buffer_to_buffer(self._output, 0, self._readback, 0, 4 * floats)
        self._device.queue.submit([encoder.finish()])
        self._readback.map_sync("READ", 0, 4 * floats)
        try:
            return np.frombuffer(self._readback.read_mapped(), np.float32)
        finally:
            self._readback.unmap()

    def _dispatch(self, source: str, buffers: Sequence[Any], groups: int) -> _Dispatch:
        if source not in self._pipelines:
            module = self._device.create_shader_module(code=source)
            self._pipelines[source] = self._device.create_compute_pipeline(
                layout="auto", compute={"module": module}
            )
        pipeline = self._pipelines[source]
        entries = [{"binding": at, "resource": {"buffer": buffer}} for at, buffer in enumerate(buffers)]
        bindings = self._device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        return _Dispatch(pipeline, bindings, groups)

    def _upload(self, data: np.ndarray, usage: int = _STORAGE) -> Any:
        buffer = self._device.create_buffer(size=data.nbytes, usage=usage | wgpu.BufferUsage.COPY_DST)
        self._device.queue.write_buffer(buffer, 0, data)
        self._launch([], 1, 1)  # or every matrix would wait in a staging copy of its own
        return buffer


def serve(connection: Connection) -> None:
    """Any error ends the process. Even one failed allocation can leave the device lost."""
    worker = Worker()
    while True:
        try:
            released, request, arguments = connection.recv()
        except EOFError:
            return
        worker.free(released)
        connection.send(getattr(worker, request)(*arguments))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))

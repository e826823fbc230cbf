"""Q1_0 and Q2_0 matmuls on a GPU, through wgpu. Most uses need only a kernel's name, such as "split_fast"."""

from bankml.lazy import exports

# Imported on first use: the worker process is in this package, and needs no compiler.
_HOMES = {"devices": "bankml.gpu.device", "kernel": "bankml.gpu.rungs"}

__all__, __getattr__, __dir__ = exports(__name__, _HOMES)

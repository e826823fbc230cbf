"""Small models for the engine's tests. Each head size and format costs a compile, so they are few."""

import traceback

import numpy as np

import bankml
from bankml.gguf import open_model, resolve_source
from bankml.gguf.writer import PendingTensor, pending_values, write_gguf
from bankml.model.binding import Pass

TINY = "synthetic:tiny-llama:Q8_0"
HELLO = [{"role": "user", "content": "Hello"}]


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 990, count).tolist()


def relative_rms(ours, theirs):
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def edited(source, path, metadata=None, tensors=None):
    """A copy of a model. None drops a key or a tensor; a tensor is otherwise float32 values."""
    file = open_model(resolve_source(source, progress=False))
    keys = {name: value for name, value in (file.metadata | (metadata or {})).items() if value is not None}
    pending = {
        name: PendingTensor(name, tensor.format, tensor.shape, lambda tensor=tensor: [tensor.blocks])
        for name, tensor in file.tensors.items()
    }
    for name, values in (tensors or {}).items():
        pending[name] = None if values is None else pending_values(name, np.float32(values))
    write_gguf(path, keys, [tensor for tensor in pending.values() if tensor])
    return path


def in_a_forward_pass():
    """And not in the check that comes before a swap."""
    passes = Pass.run.__code__, Pass.trace.__code__
    return any(frame.f_code in passes for frame, _ in traceback.walk_stack(None))


def python_swiglu(before_each_call):
    """A kernel in plain Python, through which a test can act in the middle of a forward pass."""

    def swiglu(gate, up, out):
        if in_a_forward_pass():
            before_each_call()
        out[:] = gate / (1 + np.exp(-gate)) * up

    return bankml.OpKernel("python", "swiglu", swiglu)

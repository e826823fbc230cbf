"""The exact shaders, on every GPU and software renderer that is found."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bankml.conformance.ops.spec import normal
from bankml.engine import Engine
from bankml.gate.bits import same_bits
from bankml.gate.checks import (
    Check,
    NotRunError,
    Outcome,
    Setup,
    formats_of,
    needed,
    random_ids,
    tally,
    title,
)
from bankml.gate.records import Tally
from bankml.gguf import format_named
from bankml.gpu.device import devices
from bankml.gpu.rungs import kernel
from bankml.matmul.conformance_cases import random_blocks
from bankml.matmul.linear import Linear
from bankml.reference import ggml
from bankml_kernels.matmul.kernel import Kernel

SHAPES = (64, 128), (1000, 512), (4096, 4096), (1024, 12288), (12288, 4096)
_SHARE, _PROMPT_TOKENS, _DECODED_TOKENS = 0.3, 5, 3


def _matrices(on_gpu: Kernel, threads: int) -> Iterator[Outcome]:
    layout = format_named(on_gpu.format)
    for rows, cols in SHAPES:
        blocks = random_blocks(layout, rows, cols // layout.block_weights, np.random.default_rng(rows))
        x = normal(cols, 1, cols)
        ours = Linear(blocks, layout.name, on_gpu, threads)(x)
        yield f"{rows}x{cols}", same_bits(ours, ggml.mul_mat(blocks, layout.name, x))


def _logits(on_cpu: Engine, shared: Kernel) -> Iterator[Outcome]:
    sessions = on_cpu.session(), on_cpu.with_kernels({shared.format: shared}).session()
    ids = random_ids(on_cpu, _PROMPT_TOKENS + _DECODED_TOKENS)
    for step, feed in enumerate([ids[:_PROMPT_TOKENS], *([token] for token in ids[_PROMPT_TOKENS:])]):
        yield f"the logits of step {step}", same_bits(*(session.feed(feed) for session in sessions)).all()


def _each_device(format: str, setup: Setup) -> Iterator[Tally]:
    with needed():
        shaders = [kernel(format, "exact", share=1, device=device) for device in devices()]
    if not shaders:
        raise NotRunError("wgpu finds no GPU and no software renderer")
    files = [file for file in (setup.given, *setup.small_models) if file and format in formats_of(file)]
    for device, on_gpu in zip(devices(), shaders, strict=True):
        fma = "fused" if device.fused_fma else "computed"
        where = f"{device.name} ({device.kind}; {device.driver}; fma {fma})"
        yield tally(f"{on_gpu.name} on {where}", _matrices(on_gpu, setup.threads))
        shared = kernel(format, "exact", share=_SHARE, device=device)
        for file in {file.path: file for file in files}.values():
            yield tally(f"{title(file)} with {shared.name} on {where}", _logits(setup.engine(file), shared))


CHECKS = tuple(
    Check(
        f"gpu_{format.lower()}",
        f"on each device, every row of five {format} matrices has ggml's bits, and a model with 30% of its "
        "rows there has the CPU's logits",
        sum(rows for rows, _ in SHAPES) + 1 + _DECODED_TOKENS,
        partial(_each_device, format),
    )
    for format in ("Q1_0", "Q2_0")
)

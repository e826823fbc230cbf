"""One weight matrix, packed for one kernel."""

import copy
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numba.core.errors import NumbaError
from numba.extending import is_jitted

from bankml.errors import BankmlError, errors_as
from bankml.gguf import format_named
from bankml.matmul.catalogue import resolve_kernel
from bankml.matmul.offload import SharedKernel
from bankml.matmul.threads import resolve_threads
from bankml_kernels.activations import Activations
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.matmul.repack import drop_padding
from bankml_kernels.matmul.schedule import each_token
from bankml_kernels.runtime.memory import aligned_zeros, frozen, reused
from bankml_kernels.runtime.program import Program, Split, Step

# A thread takes at least this many bytes of weights, so that taking them costs little beside using them.
_GRAIN_BYTES = 32 << 10
_GRAIN_TILES = 4  # and enough tiles to walk side by side
_TOKENS_AT_A_TIME = 256  # bounds the prepared activations, whatever the input's length
PREPARE, MULTIPLY = "prepare", "multiply"

# Buffers that steps may share because they run one after another. Start with an empty one.
Workspace = dict[Any, Any]


class Linear:
    """`layer(x)` is `x @ weights.T`, for GGUF blocks as uint8 (rows, bytes a row)."""

    def __init__(
        self, blocks: np.ndarray, format: str, kernel: str | Kernel = "fast", threads: int | None = None
    ) -> None:
        self.kernel = resolve_kernel(format, kernel)
        self.threads = resolve_threads(threads)
        self.rows, self.cols = _shape_of(blocks, format)
        if self.cols % self.kernel.activations.span:
            raise BankmlError(
                f"{self.kernel.name} needs a multiple of {self.kernel.activations.span} columns"
            )
        shared = self.kernel if isinstance(self.kernel, SharedKernel) else None
        self.offload = shared.offload(blocks, self.threads) if shared else None
        if self.offload and self.offload.takes_prompts:
            blocks = blocks[: self.offload.first_row]
        self.weights = _packed(self.kernel, blocks)
        self._lock = threading.Lock()
        self._bound: tuple[np.ndarray, np.ndarray, Program] | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """float32 (rows,) for (cols,), and (tokens, rows) for (tokens, cols)."""
        values = self._checked(x)
        batch = values.reshape(-1, self.cols)
        result = np.empty((len(batch), self.rows), np.float32)
        with self._lock:
            for first in range(0, len(batch), _TOKENS_AT_A_TIME):
                part = slice(first, first + _TOKENS_AT_A_TIME)
                result[part] = self._multiply(batch[part])
        return result.reshape(*values.shape[:-1], self.rows)

    def __repr__(self) -> str:
        return f"<Linear {self.rows}x{self.cols} {self.kernel.format} on {self.kernel.name}>"

    @property
    def padded_rows(self) -> int:
        return len(self.weights) * self.kernel.tile_rows

    @property
    def nbytes(self) -> int:
        """Of packed weights that a lone token reads, wherever they are."""
        if self.offload is None:
            return int(self.weights.nbytes)
        return (
            int(self.weights[: self.offload.first_row // self.kernel.tile_rows].nbytes) + self.offload.nbytes
        )

    @property
    def gpu_share(self) -> float:
        """Of the rows, for a lone token."""
        return 1 - self.offload.first_row / self.rows if self.offload else 0.0

    def fits(self, kernel: Kernel) -> bool:
        """Whether `kernel` takes the weights as they are packed here."""
        ours, span = self.kernel, kernel.activations.span
        if self.offload or isinstance(kernel, SharedKernel):
            return kernel == ours
        return (kernel.pack, kernel.tile_rows) == (ours.pack, ours.tile_rows) and self.cols % span == 0

    def with_kernel(self, kernel: Kernel) -> "Linear":
        """Shares the weights, which `kernel` must fit."""
        twin = copy.copy(self)
        twin.kernel, twin._bound = kernel, None
        return twin

    def _checked(self, x: np.ndarray) -> np.ndarray:
        values = np.asarray(x)
        if values.ndim not in (1, 2) or values.shape[-1] != self.cols or values.dtype.kind not in "fiu":
            raise BankmlError(
                f"x must be real numbers of shape ({self.cols},) or (tokens, {self.cols}), "
                f"not {values.dtype} {values.shape}"
            )
        if not np.isfinite(values).all():
            raise BankmlError("x holds NaN or infinity, which quantising would turn into a wrong number")
        return values

    def _multiply(self, batch: np.ndarray) -> np.ndarray:
        if self._bound is None or len(self._bound[0]) != len(batch):
            x, out = (
                aligned_zeros(batch.shape, np.float32),
                aligned_zeros((len(batch), self.rows), np.float32),
            )
            self._bound = x, out, compile_steps(projection_steps([self], x, [out], {}))
        x, out, program = self._bound
        x[:] = batch
        program.run(self.threads)
        return out


def compile_steps(steps: Sequence[Step]) -> Program:
    with errors_as("a kernel does not compile", NumbaError, TypeError):
        return Program(steps)


def projection_steps(
    layers: Sequence[Linear], x: np.ndarray, outs: Sequence[np.ndarray], workspace: Workspace
) -> list[Step]:
    """Multiplies float32 `x` (tokens, cols) by each layer, into its own of `outs` (tokens, rows).

    Layers that take the same activations share one preparation, and run side by side unless outputs repeat.
    Each step is labelled (PREPARE or MULTIPLY, its layer).
    """
    tokens, steps, ready = len(x), list[Step](), set()

    def prepared(activations: Activations, layer: Linear) -> Any:
        buffer = reused(workspace, activations, activations.allocate, *x.shape)
        if activations not in ready:
            ready.add(activations)
            steps.append(activations.step(x, buffer, (PREPARE, layer)))
        return buffer

    for place, (layer, out) in enumerate(zip(layers, outs, strict=True)):
        require_shape(layer, x, tokens, layer.cols)
        require_shape(layer, out, tokens, layer.rows)
        if (offload := layer.offload) and (tokens == 1 or offload.takes_prompts):
            launch, collect = offload.calls(prepared(offload.activations, layer), out[:, offload.first_row :])
            steps.append(Step(launch, (), label=(MULTIPLY, layer)))
            if offload.first_row:
                ours = prepared(layer.kernel.activations, layer)
                steps.append(multiply_step(layer, ours, out[:, : offload.first_row]))
            steps.append(Step(collect, (), label=(MULTIPLY, layer)))
            continue
        ours = prepared(layer.kernel.activations, layer)
        if layer.padded_rows == layer.rows:
            is_free = steps[-1].streamed is not None and all(out is not other for other in outs[:place])
            steps.append(replace(multiply_step(layer, ours, out), beside=is_free))
        else:
            padded, unpad = padding(layer, layer.padded_rows, out, workspace)
            steps += multiply_step(layer, ours, padded), unpad
    return steps


def require_shape(layer: Linear, array: np.ndarray, *shape: int) -> None:
    if array.shape != shape or array.dtype != np.float32 or not array.flags.c_contiguous:
        raise ValueError(f"{layer} needs contiguous float32 {shape}, not {array.shape}")


def padding(layer: Linear, rows: int, out: np.ndarray, workspace: Workspace) -> tuple[np.ndarray, Step]:
    """Room for a product of `rows`, whose last tile is padded, and the step that copies it to `out`."""
    padded = reused(workspace, "padded", aligned_zeros, (len(out), rows), np.float32)
    return padded, Step(drop_padding, (Split(padded), Split(out)), label=(MULTIPLY, layer))


def multiply_step(layer: Linear, prepared: Any, out: np.ndarray) -> Step:
    """`out` is (tokens, rows), for as many whole tiles as are to be multiplied."""
    tiles = layer.weights[: out.shape[1] // layer.kernel.tile_rows]
    return (matvec_step if len(out) == 1 else matmul_step)(layer, tiles, prepared, out)


def matvec_step(layer: Linear, tiles: np.ndarray, prepared: Any, out: np.ndarray) -> Step:
    token = prepared._make(array[0] for array in prepared)
    arguments = Split(tiles), token, Split(out[0], 0, layer.kernel.tile_rows)
    return Step(layer.kernel.matvec, arguments, _grain(tiles), (MULTIPLY, layer), streamed=tiles)


def matmul_step(layer: Linear, tiles: np.ndarray, prepared: Any, out: np.ndarray) -> Step:
    kernel = layer.kernel
    if kernel.matmul is None and not is_jitted(kernel.matvec):
        raise BankmlError(f"kernel {kernel.name!r} is plain Python, so it needs a matmul of its own")
    arguments = Split(tiles), prepared, Split(out, 1, kernel.tile_rows)
    matmul = kernel.matmul or each_token(kernel.matvec)
    return Step(matmul, arguments, max(_grain(tiles), kernel.matmul_tiles), (MULTIPLY, layer), streamed=tiles)


def _grain(tiles: np.ndarray) -> int:
    return max(_GRAIN_TILES, _GRAIN_BYTES // tiles.strides[0])


def _shape_of(blocks: np.ndarray, format: str) -> tuple[int, int]:
    layout = format_named(format)
    if not isinstance(blocks, np.ndarray) or blocks.dtype != np.uint8 or blocks.ndim != 2 or not blocks.size:
        found = f"{blocks.dtype} {blocks.shape}" if isinstance(blocks, np.ndarray) else type(blocks).__name__
        raise BankmlError(f"blocks must be a uint8 array of shape (rows, bytes a row), not {found}")
    count, extra = divmod(blocks.shape[1], layout.block_bytes)
    if extra:
        raise BankmlError(
            f"a {layout.name} row is a multiple of {layout.block_bytes} bytes, not {blocks.shape[1]}"
        )
    return len(blocks), count * layout.block_weights


def _packed(kernel: Kernel, blocks: np.ndarray) -> np.ndarray:
    weights, tiles = kernel.pack(blocks), -(-len(blocks) // max(1, kernel.tile_rows))
    if kernel.tile_rows < 1 or np.shape(weights)[:1] != (tiles,) or not weights.flags.c_contiguous:
        raise BankmlError(
            f"kernel {kernel.name!r} must pack {len(blocks)} rows as a contiguous array of {tiles} tiles "
            f"of {kernel.tile_rows} rows, not as {np.shape(weights)}"
        )
    return frozen(weights)

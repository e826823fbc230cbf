"""What a mix may spend, and what each matrix costs in each format: bytes of the file, and seconds a token."""

import math
import re
from dataclasses import dataclass
from numbers import Real

import numpy as np

from bankml.engine import Engine
from bankml.errors import BankmlError
from bankml.gguf import Format, Tensor
from bankml.gguf.header import DEFAULT_ALIGNMENT, aligned
from bankml.gguf.importance import Imatrix
from bankml.gguf.mixtures import is_mixture
from bankml.gguf.quants import NEED_IMPORTANCE
from bankml.gguf.writer import PendingTensor, file_bytes
from bankml.hub.requantising import Layout, Source
from bankml.quantising.allocation import Budget, allocate, cheapest, total
from bankml.quantising.speeds import KernelTimes

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SIZE = re.compile(r"(\d{1,3}(?:,\d{3})+|[\d_]{1,20}(?:\.\d{1,20})?(?:e\d{1,2})?)\s*([kmg]i?)?b?", re.ASCII)
_LEAST_BYTES = 1000  # anything less has lost its unit
_HEADROOM = 0.98  # of a token's time, or noise alone would put half of all mixes under their speed


def checked_size(size: object) -> int | str:
    """Bytes, or the name of a mixture whose size is meant."""
    if is_mixture(size):
        return str(size).upper()
    if isinstance(size, str) and (parts := _SIZE.fullmatch(size.strip().lower())):
        size = float(re.sub("[,_]", "", parts[1]) or 0) * _UNITS[parts[2] or ""]
    if not isinstance(size, Real) or isinstance(size, bool) or not _LEAST_BYTES <= float(size) < 2**63:
        raise BankmlError(
            "size is a number of bytes, such as 270000000 or '270MB', or a mixture, such as 'Q4_K_M' or "
            f"'Q4_0_MIX'; not {size!r}"
        )
    return int(float(size))


def checked_rate(rate: object) -> float:
    if not isinstance(rate, Real) or isinstance(rate, bool) or not 0 < float(rate) < math.inf:
        raise BankmlError(f"tokens_per_s must be a number over 0, not {rate!r}")
    return float(rate)


def layout_bytes(source: Source, layout: Layout, more: tuple[Format, ...] = ()) -> int:
    """Of its file. `more` are formats whose declarations the header might carry too."""
    originals = source.originals
    tensors = [PendingTensor(name, f, originals[name].shape, list) for name, f in layout.formats.items()]
    tensors += [PendingTensor(str(f), f, (0, f.block_weights), list) for f in more if not f.is_in_ggml]
    return file_bytes(layout.metadata, tensors, layout.value_types, mark=not layout.is_llama_cpps)


@dataclass(frozen=True, eq=False)
class Options:
    """Tables have a row for each of `tensors`, and a column for each of `formats`."""

    tensors: list[Tensor]
    formats: list[Format]
    allowed: np.ndarray
    nbytes: np.ndarray
    multiplied: np.ndarray  # which of `tensors`; an embedding that is not tied is only looked up

    @classmethod
    def of(cls, engine: Engine, formats: list[Format], important: set[str]) -> "Options":
        """A matrix may also stay as it is. `important` are those that the importance matrix has."""
        decoder = engine.model.decoder
        alignment = engine.file.metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        tensors = list(decoder.weights.values())
        every = sorted({*formats, *(t.format for t in tensors)}, key=lambda f: (f.bits_per_weight, str(f)))

        def allows(tensor: Tensor, format: Format) -> bool:
            can = format.fits(tensor.cols) and (
                format.name not in NEED_IMPORTANCE or tensor.name in important
            )
            is_narrower = format.bits_per_weight < tensor.format.bits_per_weight
            return format == tensor.format or (format in formats and can and is_narrower)

        return cls(
            tensors,
            every,
            np.array([[allows(tensor, format) for format in every] for tensor in tensors]),
            np.array(
                [
                    [aligned(t.rows * t.cols * f.block_bytes // f.block_weights, alignment) for f in every]
                    for t in tensors
                ]
            ),
            np.array([tensor in decoder.matrices.values() for tensor in tensors]),
        )

    def recipe(self, choice: np.ndarray) -> dict[str, Format]:
        return {tensor.name: self.formats[at] for tensor, at in zip(self.tensors, choice, strict=True)}

    def in_use(self) -> list[Format]:
        return [self.formats[column] for column in np.flatnonzero(self.allowed.any(axis=0))]

    def uniform(self, column: int) -> np.ndarray:
        """That format throughout, or for a matrix that cannot take it, the next that it can."""
        gaps = np.arange(len(self.formats)) - column
        return cheapest(np.where(gaps < 0, len(gaps) - gaps, gaps)[None], self.allowed)

    def fixed_bytes(self, source: Source, imatrix: Imatrix) -> int:
        """Of the header, and of the tensors that are no matrices."""
        choice = self.uniform(0)
        rules = [(name, name.__eq__, format) for name, format in self.recipe(choice).items()]
        whole = layout_bytes(source, source.layout(None, rules, imatrix), tuple(self.formats))
        return whole - round(total(self.nbytes, choice))

    def seconds(self, times: KernelTimes) -> np.ndarray:
        table = [[times.matmuls.get((t.shape, format), 0.0) for format in self.formats] for t in self.tensors]
        return np.array(table) * self.multiplied[:, None]


def size_budget(options: Options, size: int, fixed: int) -> Budget:
    least = round(total(options.nbytes, cheapest(options.nbytes, options.allowed))) + fixed
    if size < least:
        raise BankmlError(
            f"no mix of these formats is as small as {size:,} bytes; the nearest is {least:,} bytes"
        )
    return Budget(options.nbytes, size - fixed)


def speed_budget(options: Options, rate: float, times: KernelTimes, size: Budget | None) -> Budget:
    seconds = options.seconds(times)
    fastest = allocate(np.where(options.allowed, seconds, np.inf), [size]) if size else None
    least = total(seconds, cheapest(seconds, options.allowed) if fastest is None else fastest)
    if 1 / rate < least + times.rest:
        busy = f". But {'; '.join(times.disturbances)}, so try again when it is idle"
        raise BankmlError(
            f"no mix of these formats{' and that size' * bool(size)} decodes {rate:,.10g} tokens/s on this "
            f"machine; the nearest is {math.floor(10 / (least + times.rest)) / 10:,.10g} tokens/s"
            + busy
            * bool(times.disturbances)
        )
    return Budget(seconds, max(1.001 * least, _HEADROOM / rate - times.rest))

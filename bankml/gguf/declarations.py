"""What declares a format, as plain data. A user's call and a file's header are held to the same rules."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
from gguf.constants import GGMLQuantizationType, LlamaFileType

from bankml.errors import BankmlError
from bankml_kernels.formats.registry import RECORDS
from bankml_kernels.ops import LADDERS

MAX_BLOCK, MAX_OPAQUE_BLOCK = 512, 4096
_TAKEN = {
    *GGMLQuantizationType.__members__,
    *RECORDS,
    "F8_E4M3",
    *(name.removeprefix("MOSTLY_") for name in LlamaFileType.__members__),
}
_MIXTURE = re.compile(r"Q\d_K_(XX?S|S|M|L|XL)")


@dataclass(frozen=True)
class ByLevels:
    name: str
    block: int
    bits: int
    levels: tuple[int, ...]
    group: int
    scale_bits: int
    mins: bool
    kind: Literal["levels"] = "levels"

    def check(self) -> None:
        check_name(self.name)
        check_sizes(self.block, self.bits)
        block, group, levels = self.block, self.group, self.levels
        if not 2 <= len(levels) <= 1 << self.bits:
            raise BankmlError(
                f"{self.bits}-bit codes pick from 2 to {1 << self.bits} different levels; "
                f"there are {len(levels)}"
            )
        for place, level in enumerate(levels):
            if (first := levels.index(level)) < place:
                raise BankmlError(
                    f"levels[{first}] and levels[{place}] are both {level}, which wastes a code; "
                    "change one or leave it out"
                )
        low, high = min(levels), max(levels)
        if not (low >= -128 and high <= 127) and not (low >= 0 and high <= 255):
            raise BankmlError(f"whole levels must lie in -128 to 127, or in 0 to 255; not {low} to {high}")
        if group != block and (group < 8 or group.bit_count() != 1 or block % group):
            raise BankmlError(
                f"group must be the whole block, or a power of two from 8 that divides {block}; not {group}"
            )
        if not 0 <= self.scale_bits <= 8:
            raise BankmlError(f"scale_bits must be from 0 to 8, not {self.scale_bits}")
        if group != block and not self.scale_bits:
            raise BankmlError(f"groups of {group} need scale_bits, or they would all have the block's scale")
        if (total := block // group * self.scale_bits) % 8:
            fitting = (str(bits) for bits in range(group != block, 9) if block // group * bits % 8 == 0)
            raise BankmlError(
                "a block's scales must fill whole bytes, but block / group * scale_bits is "
                f"{block} / {group} * {self.scale_bits} = {total} bits; "
                f"use more groups, or scale_bits={' or '.join(fitting)}"
            )


@dataclass(frozen=True)
class ByFunctions:
    """The functions are code, which no file holds. A sample tells whether a dequantiser is the same one."""

    name: str
    block: int
    block_bytes: int
    sample: str = ""  # some blocks, in hexadecimal
    sums: tuple[float, ...] = ()  # `sample_sums` of their weights
    kind: Literal["functions"] = "functions"

    def check_sizes(self) -> None:
        check_name(self.name)
        if not 2 <= self.block <= MAX_OPAQUE_BLOCK:
            raise BankmlError(f"block must be from 2 to {MAX_OPAQUE_BLOCK} weights, not {self.block}")
        if not 1 <= self.block_bytes <= 4 * self.block:
            raise BankmlError(
                f"block_bytes must be from 1 to float32's {4 * self.block}, not {self.block_bytes}"
            )

    def check(self) -> None:
        self.check_sizes()
        is_whole = len(self.sample) == 2 * self.block_bytes * len(self.sums)
        if not (is_whole and re.fullmatch("[0-9a-f]+", self.sample) and np.isfinite(self.sums).all()):
            raise BankmlError("its sample is not whole blocks in hexadecimal, with a finite sum for each")


Declaration = ByLevels | ByFunctions


def sample_sums(weights: np.ndarray) -> np.ndarray:
    """One number for each block, which moves if any weight does, or if two change places."""
    return (weights.astype(np.float64) * np.cos(np.arange(weights.shape[1]))).sum(axis=1)


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Z][A-Z0-9_]{0,23}", name):
        raise BankmlError(f"a name is a letter and up to 23 letters, digits or underscores, not {name!r:.40}")
    if name in _TAKEN or _MIXTURE.fullmatch(name):
        raise BankmlError(f"{name} is the name of one of ggml's types or mixtures; choose another")
    if name.lower() in LADDERS:
        raise BankmlError(f"{name} is the name of an op; choose another")


def check_sizes(block: int, bits: int) -> None:
    if not 32 <= block <= MAX_BLOCK or block % 32:
        raise BankmlError(f"block must be a multiple of 32 up to {MAX_BLOCK}, not {block}")
    if not 1 <= bits <= 8:
        raise BankmlError(f"bits must be from 1 to 8, not {bits}")

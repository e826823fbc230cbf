"""ggml's tensor types, and the size of their blocks."""

from dataclasses import dataclass

from gguf.constants import GGML_QUANT_SIZES

from bankml.errors import BankmlError
from bankml_kernels.formats.record import Record
from bankml_kernels.formats.registry import RECORDS


@dataclass(frozen=True)
class Format:
    name: str
    type_id: int
    block_weights: int
    block_bytes: int

    def fits(self, cols: int) -> bool:
        return cols % self.block_weights == 0

    def row_bytes(self, cols: int) -> int:
        if not self.fits(cols):
            raise BankmlError(
                f"a {self.name} row holds a multiple of {self.block_weights} weights, not {cols}"
            )
        return cols // self.block_weights * self.block_bytes


# Types that no kernel multiplies. The gguf package lacks the newest, and still gives Q8_1 two float32 scales.
_OTHERS = [Format(kind.name, int(kind), *sizes) for kind, sizes in GGML_QUANT_SIZES.items()]
_OTHERS += [Format("Q8_1", 9, 32, 36), Format("F8_E4M3", 43, 1, 1)]
_RECORDED = [Format(r.name, r.type_id, r.block_weights, r.block_bytes) for r in RECORDS.values()]
FORMATS_BY_ID = {format.type_id: format for format in _OTHERS + _RECORDED}
_BY_NAME = {format.name: format for format in FORMATS_BY_ID.values()}

# What a whole model can be written as, narrowest first, with llama.cpp's `general.file_type` for each.
FILE_TYPES = {"Q1_0": 40, "Q2_0": 41, "Q4_0": 2, "Q8_0": 7, "F16": 1}
QUANTISATION_VERSION = 2  # `general.quantization_version` of today's block layouts


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name.upper() not in _BY_NAME:
        raise BankmlError(f"unknown tensor format {name!r}; the formats are {', '.join(_BY_NAME)}")
    return _BY_NAME[name.upper()]


def record_of(name: str) -> Record | None:
    """How a format's bytes become weights. Integers and ggml's activation types have none."""
    return RECORDS.get(format_named(name).name)


def model_format_named(name: str) -> Format:
    """One of the formats that bankml writes whole models in."""
    if not isinstance(name, str) or name.upper() not in FILE_TYPES:
        raise BankmlError(f"cannot write a model as {name!r}; choose one of {', '.join(FILE_TYPES)}")
    return format_named(name)

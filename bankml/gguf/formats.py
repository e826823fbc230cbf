"""Tensor types and the size of their blocks: ggml's, a fork's, and those that users declare."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from gguf.constants import GGML_QUANT_SIZES, LlamaFileType

from bankml.errors import BankmlError
from bankml.gguf.declarations import ByFunctions, ByLevels, Declaration
from bankml_kernels.formats.declared import Opaque, declared
from bankml_kernels.formats.record import Record
from bankml_kernels.formats.registry import RECORDS

LAST_GGML_TYPE = 43  # in the pinned version, which asserts on any id past its own
WITHDRAWN_TYPES = 4, 5, 31, 32, 33, 36, 37, 38
FIRST_DECLARED_TYPE = 4096  # a file numbers its declared formats from here
AFTER_REDEFINING = (
    "Each keeps the definition that it was made with, so make the older one again: "
    "run the kernel's cell or call `bankml.ladder` again, or load or quantise the weights again"
)


@dataclass(frozen=True)
class Format:
    name: str
    type_id: int
    block_weights: int
    block_bytes: int

    def __str__(self) -> str:
        return str(self.name)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_weights

    @property
    def is_in_ggml(self) -> bool:
        return self.type_id <= LAST_GGML_TYPE

    def fits(self, cols: int) -> bool:
        return cols % self.block_weights == 0

    def row_bytes(self, cols: int) -> int:
        if not self.fits(cols):
            raise BankmlError(
                f"a {self.name} row holds a multiple of {self.block_weights} weights, not {cols}"
            )
        return cols // self.block_weights * self.block_bytes


class DeclaredName(str):
    """A name can be defined again, and two files may use it differently. This one knows which it means.

    Tensors and kernels pass it on as any other format's name. It equals its text, but not the same name of
    another layout, so neither a cache nor a comparison takes one for the other.
    """

    meaning: "Declared"
    layout: object

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and getattr(other, "layout", self.layout) == self.layout

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


@dataclass(frozen=True, repr=False)
class Declared(Format):
    """Two are equal if they read bytes alike, whatever their quantisers."""

    declaration: Declaration = field(compare=False)
    record: Record | None = field(compare=False)  # None for a file's, whose functions this process lacks
    quantiser: Callable[..., Any] | None = field(compare=False)  # the user's own
    digest: str = field(compare=False)  # of all that decides the bytes which it writes

    def __repr__(self) -> str:
        sizes = f"{self.block_weights} weights in {self.block_bytes} bytes"
        return f"<Format {self.name}: {sizes}, {self.bits_per_weight:.4g} bits a weight>"


def formats_by_id(known: Iterable[Format], records: Iterable[Record]) -> dict[int, Format]:
    """A record may describe a known type, but not take just its name or just its id, or resize it."""
    by_id = {format.type_id: format for format in known}
    for record in records:
        name, type_id = record.name, record.type_id
        whose = f"the format record {name} has the type id {type_id}"
        if not 0 <= type_id < FIRST_DECLARED_TYPE:
            raise ValueError(f"{whose}; it must be from 0 to {FIRST_DECLARED_TYPE - 1}")
        if type_id in WITHDRAWN_TYPES:
            raise ValueError(f"{whose}, which ggml has withdrawn")
        for other in by_id.values():
            if (other.name == name) != (other.type_id == type_id):
                raise ValueError(f"{whose}, but ggml's {other.name} has the id {other.type_id}")
        own = Format(name, type_id, record.block_weights, record.block_bytes)
        if (its := by_id.setdefault(type_id, own)) != own:
            raise ValueError(
                f"{whose}, but ggml's has {its.block_weights} weights in {its.block_bytes} bytes"
            )
    return by_id


# Types that no kernel multiplies. The gguf package lacks the newest, and still gives Q8_1 two float32 scales.
_OTHERS = [Format(kind.name, int(kind), *sizes) for kind, sizes in GGML_QUANT_SIZES.items()]
_OTHERS += [Format("Q8_1", 9, 32, 36), Format("F8_E4M3", 43, 1, 1)]
FORMATS_BY_ID = formats_by_id(_OTHERS, RECORDS.values())
_BY_NAME = {format.name: format for format in FORMATS_BY_ID.values()}
_DEFINED: dict[str, list[Declared]] = defaultdict(list)  # by the user, the latest last
_OPENED: dict[str, set[Declared]] = defaultdict(set)  # by files

# What bankml's own quantisers write for llama.cpp, narrowest first, with `general.file_type` for each.
FILE_TYPES = {"Q1_0": 40, "Q2_0": 41, "Q4_0": 2, "Q8_0": 7, "F16": 1}
_OTHER_FILE_TYPES = {"F32": 0, "MXFP4": 38, "NVFP4": 39, "PQ2_0": 141, "PTQ1_0": 143}
SEARCH_VERSION = 1  # raise it whenever the search writes other bytes: conversions are cached under it
QUANTISATION_VERSION = 2  # `general.quantization_version` of today's block layouts


def format_named(name: str | Format) -> Format:
    """Plain text means the user's latest definition of it, or else the one that opened files agree on."""
    if isinstance(name, Format | DeclaredName):
        return name if isinstance(name, Format) else name.meaning
    key = name.upper() if isinstance(name, str) else ""
    if key in _BY_NAME or key in _DEFINED:
        return _BY_NAME.get(key) or _DEFINED[key][-1]
    if key not in _OPENED:
        known = dict.fromkeys([*_BY_NAME, *_DEFINED, *_OPENED])
        raise BankmlError(f"unknown tensor format {name!r}; the formats are {', '.join(known)}")
    if len(_OPENED[key]) > 1:
        raise BankmlError(
            f"the files opened so far declare {key} in different ways; define it, or pass a tensor's `format`"
        )
    return next(iter(_OPENED[key]))


def record_of(name: str | Format) -> Record | None:
    """How a format's bytes become weights. Integers and ggml's activation types have none."""
    format = format_named(name)
    return format.record if isinstance(format, Declared) else RECORDS.get(format.name)


def is_model_format(name: str | Format) -> bool:
    return isinstance(name, Format) or (isinstance(name, str) and name.upper() in _model_names())


def model_format_named(name: str | Format) -> Format:
    """One that a model's matrices can all have."""
    if not is_model_format(name):
        raise BankmlError(f"cannot write a model as {name!r}; choose one of {', '.join(_model_names())}")
    return format_named(name)


def file_type_of(format: Format) -> int:
    """`general.file_type`. A K-quant throughout is nearest to llama.cpp's small mixture of it."""
    names = LlamaFileType.__members__
    theirs = names.get(f"MOSTLY_{format.name}") or names.get(f"MOSTLY_{format.name}_S")
    usual = theirs if theirs and format.is_in_ggml else LlamaFileType.GUESSED
    return (FILE_TYPES | _OTHER_FILE_TYPES).get(format.name, int(usual))


def missing_from_ggml(formats: Iterable[str | Format]) -> str | None:
    """Why ggml and llama.cpp cannot be given weights in these formats, if they cannot."""
    names = sorted({str(format) for format in map(format_named, formats) if not format.is_in_ggml})
    return f"the pinned ggml has no type {' or '.join(names)}" if names else None


def by_levels(declaration: ByLevels, quantiser: Any = None, code_digest: str = "") -> Declared:
    plain = _coded(declaration)
    if quantiser is None:
        return plain
    name = _name(declaration, layout=declaration)
    return _declared(name, plain.block_bytes, declaration, plain.record, quantiser, code_digest)


def by_functions(
    declaration: ByFunctions, quantiser: Any = None, dequantiser: Any = None, digests: tuple[str, ...] = ("",)
) -> Declared:
    """`digests` are of the functions. The last is the dequantiser's, which alone gives bytes a meaning."""
    sizes = declaration.block, declaration.block_bytes
    name = _name(declaration, layout=(*sizes, digests[-1] or declaration))
    record = Opaque(name, FIRST_DECLARED_TYPE, *sizes, dequantiser) if dequantiser else None
    return _declared(name, declaration.block_bytes, declaration, record, quantiser, "".join(digests))


def define(format: Declared) -> None:
    _DEFINED[str(format.name)].append(format)


def definitions(name: str) -> list[Declared]:
    """The user's, the latest first."""
    return _DEFINED.get(name, [])[::-1]


def note_opened(formats: Iterable[Format]) -> None:
    for format in formats:
        if isinstance(format, Declared):
            _OPENED[str(format.name)].add(format)


@cache  # kernels are compiled once for each record
def _coded(declaration: ByLevels) -> Declared:
    name, d = _name(declaration, layout=declaration), declaration
    levels = d.levels + (0,) * ((1 << d.bits) - len(d.levels))
    record = declared(name, FIRST_DECLARED_TYPE, d.block, d.bits, levels, d.group, d.scale_bits, d.mins)
    return _declared(name, record.block_bytes, declaration, record, None, "")


def _name(declaration: Declaration, layout: object) -> DeclaredName:
    name = DeclaredName(declaration.name)
    name.layout = layout
    return name


def _declared(
    name: DeclaredName,
    nbytes: int,
    declaration: Declaration,
    record: Record | None,
    quantiser: Any,
    code: str,
) -> Declared:
    digest = hashlib.sha256(f"{SEARCH_VERSION}{declaration}{code}".encode()).hexdigest()[:12]
    sizes = FIRST_DECLARED_TYPE, declaration.block, nbytes
    name.meaning = Declared(name, *sizes, declaration, record, quantiser, digest)
    return name.meaning


def _model_names() -> list[str]:
    return list(dict.fromkeys([*FILE_TYPES, *RECORDS, *_DEFINED, *_OPENED]))

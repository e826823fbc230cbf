"""The declarations that a file carries in its metadata: JSON, and never code."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from bankml.errors import BankmlError, errors_as
from bankml.gguf.declarations import ByFunctions, ByLevels, Declaration, sample_sums
from bankml.gguf.formats import FIRST_DECLARED_TYPE, Declared, Format, by_functions, by_levels, definitions
from bankml.gguf.quants import dequantise
from bankml.parsing import dump_json, parse_versioned

FORMATS_KEY = "bankml.formats"
MAX_FORMATS = 16
_MAX_CHARACTERS = 1 << 21


@dataclass(frozen=True)
class _Carried:
    """The first of `formats` has the type id FIRST_DECLARED_TYPE, and so on."""

    version: Literal[1]
    formats: Annotated[
        tuple[Annotated[ByLevels | ByFunctions, Field(discriminator="kind")], ...],
        Field(max_length=MAX_FORMATS),
    ]


def carrying(
    metadata: Mapping[str, Any], formats: Iterable[Format]
) -> tuple[dict[str, Any], dict[Format, int]]:
    """`metadata` with the declarations of just these formats, and the type ids that those then have."""
    declared = [format for format in dict.fromkeys(formats) if isinstance(format, Declared)]
    kept = {key: value for key, value in metadata.items() if key != FORMATS_KEY}
    if declared:
        carried = _Carried(1, tuple(format.declaration for format in declared))
        kept[FORMATS_KEY] = dump_json(carried).decode().strip()
    return kept, {format: type_id for type_id, format in enumerate(declared, FIRST_DECLARED_TYPE)}


def carried_formats(metadata: Mapping[str, Any]) -> dict[int, Format]:
    """By type id."""
    if (text := metadata.get(FORMATS_KEY)) is None:
        return {}
    if not isinstance(text, str) or len(text) > _MAX_CHARACTERS:
        raise BankmlError(f"{FORMATS_KEY} must be text of at most {_MAX_CHARACTERS} characters")
    declarations = parse_versioned(_Carried, text, FORMATS_KEY, "list of formats", newest=1).formats
    for declaration in declarations:
        with errors_as(f"{FORMATS_KEY} declares {declaration.name!r:.40} wrongly", BankmlError):
            declaration.check()
    if len({declaration.name for declaration in declarations}) < len(declarations):
        raise BankmlError(f"{FORMATS_KEY} declares one name twice")
    return dict(enumerate(map(_format_of, declarations), FIRST_DECLARED_TYPE))


def lacks_functions(format: Format | None) -> str | None:
    """Why a file's format cannot be read here, if it cannot."""
    if not isinstance(format, Declared) or format.record:
        return None
    call = (
        f'bankml.define_format("{format.name}", block={format.block_weights}, '
        f"block_bytes={format.block_bytes}, quantise=..., dequantise=...)"
    )
    differs = f" The {format.name} defined here reads its bytes differently." * bool(definitions(str(format)))
    return (
        f"its format {format.name} is defined by two functions, and a file holds no code.{differs} "
        f"First call {call} with those that wrote it"
    )


def _format_of(declaration: Declaration) -> Declared:
    """The user's own where that reads the bytes alike, so that their quantiser and functions serve."""
    theirs = definitions(declaration.name)
    if isinstance(declaration, ByLevels):
        return next((own for own in theirs if own.declaration == declaration), by_levels(declaration))
    return next((own for own in theirs if _reads_sample(own, declaration)), by_functions(declaration))


def _reads_sample(own: Declared, declaration: ByFunctions) -> bool:
    sizes = declaration.block, declaration.block_bytes
    if not isinstance(own.declaration, ByFunctions) or (own.block_weights, own.block_bytes) != sizes:
        return False
    blocks = np.frombuffer(bytes.fromhex(declaration.sample), np.uint8).reshape(-1, own.block_bytes)
    try:
        weights = dequantise(blocks, own)
    except BankmlError:  # another format's bytes may be no blocks of this one
        return False
    # Another CPU or NumPy may round differently.
    return bool((np.abs(sample_sums(weights) - declaration.sums) <= 1e-6 * np.abs(weights).sum(axis=1)).all())

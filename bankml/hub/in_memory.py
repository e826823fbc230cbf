"""Quantises some of an open model's matrices again, without writing a file."""

import os
from collections.abc import Mapping
from weakref import WeakValueDictionary

from bankml.errors import BankmlError, log
from bankml.gguf import Format, ModelFile, Tensor
from bankml.gguf.importance import Imatrix
from bankml.gguf.mixtures import RECIPE_KEY, target_named
from bankml.gguf.requantised import Requantised, origin_of, requantised
from bankml.hub.recipes import asked_formats, rules_of
from bankml.hub.requantising import Original, Source
from bankml.progress import DELAY_SECONDS, Bar

Formats = Mapping[str, str | Format] | str | os.PathLike[str] | Format
# Models that live side by side, such as a mix and its rivals, have many tensors in common.
_alive = WeakValueDictionary[tuple[object, ...], Tensor]()


def with_formats(file: ModelFile, formats: Formats, imatrix: Imatrix | None) -> Requantised:
    source = Source.of(origin_of(file))
    if isinstance(formats, Mapping | os.PathLike) or (isinstance(formats, str) and "." in formats):
        if not (rules := rules_of(formats)):
            raise BankmlError("formats is empty; give a pattern and a format, as in {'ffn_down': 'Q4_K'}")
        layout, names = source.layout(None, rules, imatrix), list(asked_formats(rules, source.widths))
        metadata = layout.metadata
    else:
        layout = source.layout(target := target_named(formats), (), imatrix)
        names, metadata = list(layout.formats), layout.metadata
        if layout.is_llama_cpps:  # it will have our mark, which says that a file is not llama-quantize's
            metadata = metadata | {RECIPE_KEY: str(target).removesuffix("_MIX")}
    for note in layout.notes:
        log.warning("%s: %s", file.name, note)
    bar = Bar(names, "quantising", unit="tensor", delay=DELAY_SECONDS)
    tensors = {name: quantised(source.originals[name], layout.formats[name], imatrix) for name in bar}
    return requantised(file, tensors, metadata, layout.value_types)


def quantised(original: Original, format: Format, imatrix: Imatrix | None) -> Tensor:
    if original.stored and format == original.format:
        return original.stored
    key = original.stored, format, getattr(format, "digest", None), imatrix and imatrix.digest
    if (tensor := _alive.get(key)) is None:
        blocks = b"".join(piece.tobytes() for piece in original.pending(format, imatrix).pieces())
        tensor = _alive[key] = Tensor(original.name, format, original.shape, blocks, 0)
    return tensor

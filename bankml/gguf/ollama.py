"""The corrections that Ollama's loader makes to files that its own earlier converters wrote."""

from dataclasses import replace

from bankml.architectures import ARCHITECTURES
from bankml.gguf.header import Header, TensorEntry, ValueType


def corrected(header: Header, tensors: tuple[TensorEntry, ...]) -> Header:
    """The first shard's header, with the `tensors` of all shards, as llama.cpp expects them."""
    if not (architecture := ARCHITECTURES.get(header.metadata.get("general.architecture", ""))):
        return replace(header, tensors=tensors)
    keys, names = architecture.ollama_corrections(header.metadata, {t.name: t.shape for t in tensors})
    types = {key: ValueType("STRING" if isinstance(value, str) else "UINT32") for key, value in keys.items()}
    return replace(
        header,
        metadata={**header.metadata, **keys},
        value_types=header.value_types | types,
        tensors=tuple(replace(t, name=names[t.name]) if t.name in names else t for t in tensors),
    )

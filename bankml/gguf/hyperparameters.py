"""The sizes that a header states: whether they make sense, and the KV cache that they imply.

Only what is present is judged. The benchmark needs none of it, and the engine asks for what it needs.
"""

from collections.abc import Iterator
from typing import Any

from bankml.architectures import ARCHITECTURES
from bankml.gguf.header import Header, ValueType

MAX_LAYERS = 512  # llama.cpp's own limit
_F16_BYTES = 2
_HEADS, _KV_HEADS = "attention.head_count", "attention.head_count_kv"
_PER_LAYER = (_HEADS, _KV_HEADS, "feed_forward_length")
_POSITIVE = ("block_count", "embedding_length")
_HEAD_SIZES = ("attention.key_length", "attention.value_length")
_WHOLE = (*_POSITIVE, *_PER_LAYER, "context_length", *_HEAD_SIZES)


def size_faults(header: Header, tensor_names: list[str]) -> list[str]:
    architecture = header.metadata.get("general.architecture", "")
    if not isinstance(architecture, str):
        return [f"general.architecture must be a STRING, not {header.value_types['general.architecture']}"]
    sizes = _sizes(header.metadata)
    # Recurrent architectures rightly have no heads.
    attends = architecture in ARCHITECTURES or any(".attn_q." in name for name in tensor_names)
    faults = (
        list(_type_faults(header, architecture))
        or list(_range_faults(sizes))
        or (list(_head_faults(sizes)) if attends else [])
    )
    return [f"{f'{architecture}.{name}'!r} {fault}" for name, fault in faults]


def kv_bytes_per_token(metadata: dict[str, Any]) -> int | None:
    """For an f16 cache; None if the header does not say. Expects sizes without faults."""
    sizes = _sizes(metadata)
    if "block_count" not in sizes or _HEADS not in sizes:
        return None
    heads = max(_per_layer(sizes, _HEADS))
    if heads == 0:
        return 0
    head_size = sizes.get("embedding_length", 0) // heads
    key_size = sizes.get("attention.key_length", head_size)
    # Latent attention reads its values out of the keys.
    value_size = 0 if "attention.key_length_mla" in sizes else sizes.get("attention.value_length", head_size)
    kv_heads = _per_layer(sizes, _KV_HEADS if _KV_HEADS in sizes else _HEADS)
    widths = [heads * (key_size + value_size) for heads in kv_heads]
    sliding, narrower = sizes.get("attention.sliding_window_pattern"), sizes.get("attention.key_length_swa")
    if isinstance(sliding, list) and type(narrower) is int:
        layers = zip(kv_heads, widths, sliding, strict=False)
        widths = [2 * heads * narrower if slides else usual for heads, usual, slides in layers]
    if type(shared := sizes.get("attention.shared_kv_layers")) is int and shared > 0:
        widths = widths[:-shared]
    if type(interval := sizes.get("full_attention_interval")) is int and interval > 0:
        widths = widths[interval - 1 :: interval]
    return sum(widths) * _F16_BYTES if key_size else None


def _sizes(metadata: dict[str, Any]) -> dict[str, Any]:
    prefix = f"{metadata.get('general.architecture', '')}."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _per_layer(sizes: dict[str, Any], name: str) -> list[int]:
    value = sizes[name]
    return value if isinstance(value, list) else [value] * sizes.get("block_count", 1)


def _type_faults(header: Header, architecture: str) -> Iterator[tuple[str, str]]:
    for name in _WHOLE:
        kind = header.value_types.get(f"{architecture}.{name}", ValueType("UINT32"))
        per_layer = name in _PER_LAYER and kind in (ValueType("INT32", True), ValueType("UINT32", True))
        if kind != ValueType("UINT32") and not per_layer:
            yield name, f"must be a UINT32 integer, not {kind}"


def _range_faults(sizes: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from ((name, "is zero") for name in _POSITIVE if sizes.get(name) == 0)
    layers = sizes.get("block_count")
    if layers and layers > MAX_LAYERS:
        yield "block_count", f"is {layers}; the limit is {MAX_LAYERS}"
    for name in _PER_LAYER:
        if isinstance(values := sizes.get(name), list):
            if len(values) != layers:
                yield name, f"has {len(values)} entries, but block_count is {layers}"
            elif min(values, default=0) < 0:
                yield name, "has a negative entry"


def _head_faults(sizes: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name in (_HEADS, _KV_HEADS):
        if name in sizes and not any(_per_layer(sizes, name)):
            yield name, "is zero, but attention needs heads"
    yield from ((name, "is zero") for name in _HEAD_SIZES if sizes.get(name) == 0)
    if _HEADS in sizes and _KV_HEADS in sizes:
        for heads, kv_heads in sorted(
            {*zip(_per_layer(sizes, _HEADS), _per_layer(sizes, _KV_HEADS), strict=True)}
        ):
            if kv_heads and heads % kv_heads:
                yield _KV_HEADS, f"is {kv_heads}, which does not divide the {heads} heads"

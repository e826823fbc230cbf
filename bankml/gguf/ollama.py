"""The corrections that Ollama's loader makes to files that its own earlier converters wrote."""

from dataclasses import replace

from bankml.gguf.geometry import last_norm
from bankml.gguf.header import Header, TensorEntry, ValueType

_PRE, _FEED_FORWARD = "tokenizer.ggml.pre", "lfm2.feed_forward_length"
_USUAL_NORM, _LFM2_NORM = (f"{last_norm(architecture)}.weight" for architecture in ("llama", "lfm2"))
_LLAMA3_TOKENS = {128006: "<|start_header_id|>", 128009: "<|eot_id|>"}


def corrected(header: Header, tensors: tuple[TensorEntry, ...]) -> Header:
    """The first shard's header, with the `tensors` of all shards, as llama.cpp expects them."""
    architecture, header = header.metadata.get("general.architecture"), replace(header, tensors=tensors)
    if architecture == "lfm2":
        return _lfm2(header)
    if architecture == "llama" and _is_unnamed_llama3(header):
        return _with_key(header, _PRE, "llama-bpe", "STRING")
    return header


def _lfm2(header: Header) -> Header:
    shapes = {tensor.name: tensor.shape for tensor in header.tensors}
    # The header may give the length from before LFM2 takes two thirds of it.
    if gate := shapes.get("blk.0.ffn_gate.weight"):
        header = _with_key(header, _FEED_FORWARD, gate[0], "UINT32")
    if _USUAL_NORM not in shapes or _LFM2_NORM in shapes:
        return header
    renamed = tuple(replace(t, name=_LFM2_NORM) if t.name == _USUAL_NORM else t for t in header.tensors)
    return _with_key(replace(header, tensors=renamed), _PRE, "lfm2", "STRING")


def _is_unnamed_llama3(header: Header) -> bool:
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    return (
        header.metadata.get(_PRE, "") in ("", "default")
        and isinstance(tokens, list)
        and all(tokens[index : index + 1] == [text] for index, text in _LLAMA3_TOKENS.items())
    )


def _with_key(header: Header, key: str, value: object, kind: str) -> Header:
    return replace(
        header,
        metadata=header.metadata | {key: value},
        value_types=header.value_types | {key: ValueType(kind)},
    )

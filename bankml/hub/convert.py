"""Writes a checkpoint or a GGUF file in another format, a few million weights at a time."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bankml.architectures.config import Config, derived_tensors, header_keys, is_kept_as_floats
from bankml.architectures.record import PRE_TOKENIZER_KEY
from bankml.errors import BankmlError
from bankml.gguf.formats import (
    FILE_TYPES,
    QUANTISATION_VERSION,
    Format,
    file_type_of,
    format_named,
    model_format_named,
)
from bankml.gguf.header import ValueType
from bankml.gguf.quants import Bytes, Floats, can_dequantise, dequantise, quantise
from bankml.gguf.reader import Tensor, open_model
from bankml.gguf.writer import PendingTensor, pending_values, row_ranges, write_gguf
from bankml.hub.hf_config import checkpoint_config
from bankml.hub.hf_generation import SAMPLING_TYPES, sampling_metadata
from bankml.hub.hf_vocabulary import tokenizer_metadata
from bankml.hub.hf_weights import Weight, checkpoint_weights
from bankml.hub.mixes import fitting, require_a_fit

_F32 = format_named("F32")
_PROJECTION = re.compile(
    r"token_embd|output|attn_(q|k|v|qkv|output)|ffn_(gate|up|down)(_exps|_shexp)?|(in|out)_proj"
)


@dataclass(frozen=True)
class _Plan:
    metadata: dict[str, Any]
    tensors: list[PendingTensor]
    value_types: dict[str, ValueType]
    notes: list[str]


def convert(
    source: Path, out: Path, format: str | Format, name: str | None = None, progress: bool = False
) -> list[str]:
    """`source` is a checkpoint's folder or a GGUF file. Returns what the user should be told."""
    target = model_format_named(format)
    plan = _plan_checkpoint(source, out, target, name) if source.is_dir() else _plan_gguf(source, out, target)
    stamps = {
        "general.file_type": file_type_of(target),
        "general.quantization_version": QUANTISATION_VERSION,
    }
    value_types = plan.value_types | dict.fromkeys(stamps, ValueType("UINT32"))
    write_gguf(out, plan.metadata | stamps, plan.tensors, value_types, progress)
    return plan.notes


def check_settings(folder: Path) -> None:
    """Raises whatever converting a checkpoint would, as far as that shows without its weights."""
    _checkpoint_metadata(folder, checkpoint_config(folder / "config.json"), None)


def _checkpoint_metadata(folder: Path, config: Config, name: str | None) -> dict[str, Any]:
    metadata = {
        **header_keys(config),
        "general.name": name or folder.resolve().name,
        **sampling_metadata(folder),
        **tokenizer_metadata(folder, config.vocabulary),
    }
    usual = metadata[PRE_TOKENIZER_KEY]
    return metadata | {PRE_TOKENIZER_KEY: config.architecture.pre_tokenizer_names.get(usual, usual)}


def _plan_checkpoint(folder: Path, out: Path, target: Format, name: str | None) -> _Plan:
    config = checkpoint_config(folder / "config.json")
    _refuse_overwrite(out, [path for path in folder.iterdir() if path.suffix.lower() != ".gguf"])
    weights = checkpoint_weights(folder, config)
    metadata = _checkpoint_metadata(folder, config, name)
    tensors = [pending_values(*item) for item in derived_tensors(config).items()]
    for weight in weights:
        kept = is_kept_as_floats(weight.name, weight.shape)
        tensors.append(_quantised(weight, _F32 if kept else fitting(target, weight.shape[-1])))
    matrices = [tensor for tensor in tensors if not is_kept_as_floats(tensor.name, tensor.shape)]
    return _Plan(metadata, tensors, SAMPLING_TYPES, _width_notes(matrices, target))


def _plan_gguf(path: Path, out: Path, target: Format) -> _Plan:
    model = open_model(path)
    _refuse_overwrite(out, model.paths)
    metadata = {key: value for key, value in model.metadata.items() if not key.startswith("split.")}
    metadata.setdefault("general.name", model.name)
    tensors, matrices, requantised = [], [], set()
    for tensor in model.tensors.values():
        format = fitting(target, tensor.cols) if _is_matrix(tensor) else tensor.format
        tensors.append(_recoded(tensor, format))
        matrices += tensors[-1:] if _is_matrix(tensor) else []
        if format != tensor.format and tensor.format.block_weights > 1:
            requantised.add(tensor.format.name)
    notes = _width_notes(matrices, target)
    if requantised:
        notes.append(
            f"the source is already quantised ({', '.join(sorted(requantised))}), and that loss stays"
        )
    return _Plan(metadata, tensors, model.value_types, notes)


def source_weights(source: Path) -> list[Weight]:
    """The values that a conversion starts from. A tensor that cannot be dequantised has none."""
    if source.is_dir():
        return checkpoint_weights(source, checkpoint_config(source / "config.json"))
    tensors = open_model(source).tensors.values()
    return [_as_weight(tensor) for tensor in tensors if can_dequantise(tensor.format.name)]


def _as_weight(tensor: Tensor) -> Weight:
    return Weight(tensor.name, tensor.name, tensor.shape, partial(_float_pieces, tensor))


def _refuse_overwrite(out: Path, sources: Iterable[Path]) -> None:
    if not out.exists():
        return
    if not out.is_file():
        raise BankmlError(f"cannot write {out}: it is a folder or a device; give the name of a file")
    if any(source.exists() and out.samefile(source) for source in sources):
        raise BankmlError(f"cannot write {out}: it is part of the source")


def _is_matrix(tensor: Tensor) -> bool:
    """Routers, convolutions and the like stay as they are; llama.cpp's converter marks most by F32."""
    *_, kind, suffix = f".{tensor.name}".split(".")
    if len(tensor.shape) < 2 or suffix != "weight" or not all(tensor.shape):
        return False
    if _PROJECTION.fullmatch(kind):
        return True
    special = any(word in kind for word in ("norm", "conv", "gate_inp", "pos", "token_types"))
    return not special and tensor.format != _F32 and can_dequantise(tensor.format.name)


def _width_notes(matrices: list[PendingTensor], target: Format) -> list[str]:
    if target.name not in FILE_TYPES:
        require_a_fit(target, (tensor.shape[-1] for tensor in matrices))
    widened = defaultdict(list)
    for tensor in matrices:
        if tensor.format != target:
            widened[tensor.shape[-1], tensor.format.name].append(tensor.name)
    return [
        f"rows of {cols} weights do not fit {target.name}'s blocks of {target.block_weights}, so "
        f"{len(names)} of {len(matrices)} matrices are {format} instead, starting with {names[0]!r}"
        for (cols, format), names in widened.items()
    ]


def _recoded(tensor: Tensor, format: Format) -> PendingTensor:
    if format == tensor.format:  # copied: quantising twice is not always the identity
        return PendingTensor(tensor.name, format, tensor.shape, partial(_copied_pieces, tensor))
    if not can_dequantise(tensor.format.name):
        raise BankmlError(f"tensor {tensor.name!r} is {tensor.format.name}, which cannot be dequantised")
    return _quantised(_as_weight(tensor), format)


def _block_pieces(tensor: Tensor) -> Iterator[Bytes]:
    for start, stop in row_ranges(tensor.shape):
        yield tensor.blocks[start:stop]
        tensor.release()


def _float_pieces(tensor: Tensor) -> Iterator[Floats]:
    return (dequantise(blocks, tensor.format.name) for blocks in _block_pieces(tensor))


def _copied_pieces(tensor: Tensor) -> Iterator[Bytes]:
    for blocks in _block_pieces(tensor):
        if can_dequantise(tensor.format.name):
            _refuse_non_finite(dequantise(blocks, tensor.format.name), tensor.name)
        yield blocks


def _quantised(weight: Weight, format: Format) -> PendingTensor:
    def pieces() -> Iterator[Bytes]:
        for values in weight.pieces():
            _refuse_non_finite(values, weight.label)
            try:
                blocks = quantise(values, format)
            except BankmlError as error:
                raise BankmlError(f"tensor {weight.label!r}: {error}") from error
            if not np.isfinite(dequantise(blocks, format)).all():
                largest = np.abs(values).max()
                raise BankmlError(f"tensor {weight.label!r} reaches {largest:g}, too large for {format.name}")
            yield blocks

    return PendingTensor(weight.name, format, weight.shape, pieces)


def _refuse_non_finite(values: Floats, label: str) -> None:
    if not np.isfinite(values).all():
        raise BankmlError(f"tensor {label!r} holds NaN or infinity")

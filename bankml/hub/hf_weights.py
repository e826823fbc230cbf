"""Holds a checkpoint's tensors against its config, and reads them in GGUF's layout."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from bankml.architectures import Architecture
from bankml.architectures.config import Config, weight_shapes
from bankml.architectures.experts import expert_storages
from bankml.architectures.storage import EXPERT, WRAPPED_PREFIXES, Storage, kind_of, swapped
from bankml.errors import BankmlError
from bankml.gguf.formats import format_named
from bankml.gguf.quants import Bytes, Floats
from bankml.gguf.writer import row_ranges
from bankml.hub.hf_tensors import Matrix, Stored, stored_tensors
from bankml.hub.requantising import Original

_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_MXFP4 = format_named("MXFP4")
_CODE_BYTES = _MXFP4.block_weights // 2  # of a block
Shape = tuple[int, ...]


def checkpoint_weights(folder: Path, config: Config) -> dict[str, Original]:
    architecture = config.architecture
    stored = _index(folder, architecture)
    for name in architecture.unused_tensors(config):
        stored.pop(architecture.checkpoint_name(name), None)
    if config.tied:
        _drop_tied_copy(stored)
    shapes = weight_shapes(config)
    storages = {name: _storage(name, shape, config, stored) for name, shape in shapes.items()}
    labels = {name: _labels(storages[name], shape) for name, shape in shapes.items()}
    wanted = dict.fromkeys(label for own in labels.values() for label in own)
    _refuse_names(folder, "lacks", [label for label in wanted if label not in stored])
    _refuse_names(folder, "has the unexpected", sorted(stored[key].name for key in stored.keys() - wanted))
    return {
        name: _weight(name, shape, storages[name], [stored[label] for label in labels[name]])
        for name, shape in shapes.items()
    }


def _index(folder: Path, architecture: Architecture) -> dict[str, Stored]:
    """The language model's tensors, by the names that they have without a wrapper."""
    stored: dict[str, Stored] = {}
    for tensor in stored_tensors(folder):
        name = tensor.name
        for prefix, plain in WRAPPED_PREFIXES.items() if architecture.other_parts else ():
            name = plain + name.removeprefix(prefix) if name.startswith(prefix) else name
        if name in stored:
            raise BankmlError(f"tensor {name!r} is in both {stored[name].path} and {tensor.path}")
        is_other = name.removeprefix("model.").startswith(architecture.other_parts)
        # Old checkpoints saved RoPE's frequencies, which follow from the config.
        if not is_other and not name.endswith(".rotary_emb.inv_freq"):
            stored[name] = tensor
    return stored


def _storage(name: str, shape: Shape, config: Config, stored: Mapping[str, Stored]) -> Storage:
    """The first way to store it that the checkpoint shows any sign of."""
    ways = _storages(name, shape, config)
    return next((way for way in ways if any(label in stored for label in _labels(way, shape))), ways[0])


def _storages(name: str, shape: Shape, config: Config) -> Sequence[Storage]:
    usual = Storage(config.architecture.checkpoint_name(name), shape)
    if EXPERT in usual.name:
        return expert_storages(config, name, Storage(usual.name, shape[1:]))
    if name.endswith((".conv.weight", "_conv1d.weight")):
        # torch gives a depthwise convolution an axis for its one input channel.
        usual = Storage(usual.name, (shape[0], 1, shape[1]))
    elif config.rope.pairing == "adjacent" and kind_of(name) in ("attn_q", "attn_k"):
        # transformers rotates row i of a head with row i + half; llama.cpp rotates neighbouring rows.
        usual = usual.with_outputs(swapped(2, config.head_size // 2))
    return config.architecture.storages(config, name, usual)


def _labels(storage: Storage, shape: Shape) -> list[str]:
    if storage.is_mxfp4:
        return [f"{storage.name}_blocks", f"{storage.name}_scales"]
    if EXPERT in storage.name:
        return [storage.name.replace(EXPERT, str(expert)) for expert in range(shape[0])]
    return [storage.name]


def _weight(name: str, shape: Shape, storage: Storage, parts: Sequence[Stored]) -> Original:
    if storage.is_mxfp4:
        return _mxfp4_weight(name, shape, storage, *parts)
    for part in parts:
        _require(part, storage.shape, _FLOAT_TYPES)
    label = parts[0].name
    if len(shape) == 1:
        return Original(name, label, shape, partial(_vector_pieces, parts[0], storage))
    if EXPERT in storage.name:
        label, matrices = ".*.".join(label.rsplit(".0.", 1)), [*map(Matrix, parts)]
    else:
        experts = range(shape[0]) if len(shape) == 3 else [None]
        matrices = [Matrix(parts[0], expert, storage.transposed) for expert in experts]
    return Original(name, label, shape, partial(_pieces, matrices, shape, storage))


def _mxfp4_weight(name: str, shape: Shape, storage: Storage, codes: Stored, scales: Stored) -> Original:
    if not _MXFP4.fits(shape[-1]):
        raise BankmlError(
            f"tensor {codes.name!r} cannot hold the rows of {shape[-1]} that config.json implies"
        )
    blocks = (*storage.shape[:-1], shape[-1] // _MXFP4.block_weights)
    _require(codes, (*blocks, _CODE_BYTES), ["U8"])
    _require(scales, blocks, ["U8"])
    return Original(name, codes.name, shape, partial(_mxfp4_pieces, codes, scales, shape, storage), _MXFP4)


def _require(stored: Stored, shape: Shape, dtypes: Sequence[str]) -> None:
    if stored.shape != shape:
        raise BankmlError(f"tensor {stored.name!r} has shape {stored.shape}, but config.json implies {shape}")
    if stored.dtype not in dtypes:
        raise BankmlError(f"tensor {stored.name!r} is {stored.dtype}, not one of {', '.join(dtypes)}")


def _refuse_names(folder: Path, verb: str, names: list[str]) -> None:
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise BankmlError(f"going by its config.json, {folder} {verb} tensor {names[0]!r}{more}")


def _drop_tied_copy(stored: dict[str, Stored]) -> None:
    """A tied checkpoint may store its one matrix under either name, or under both."""
    if _OUTPUT not in stored:
        return
    output = stored.pop(_OUTPUT)
    embedding = stored.setdefault(_EMBEDDING, output)
    if embedding is not output and not _same_values(embedding, output):
        raise BankmlError(
            f"tie_word_embeddings is set, but {_OUTPUT!r} differs from {_EMBEDDING!r}; "
            "set it to false in config.json to keep both"
        )


def _same_values(a: Stored, b: Stored) -> bool:
    if a.shape != b.shape or len(a.shape) != 2 or not {a.dtype, b.dtype} <= {*_FLOAT_TYPES}:
        return False
    both = (_pieces([Matrix(each)], each.shape, Storage(each.name, each.shape)) for each in (a, b))
    return all(map(partial(np.array_equal, equal_nan=True), *both))


def _row_pieces(shape: Shape, storage: Storage) -> Iterator[np.ndarray]:
    """Of one matrix, the stored rows that make each piece."""
    for start, stop in row_ranges(shape[-2:]):
        rows = np.arange(start, stop)
        yield storage.rows(rows) if storage.rows else rows


def _pieces(matrices: Sequence[Matrix], shape: Shape, storage: Storage) -> Iterator[Floats]:
    for matrix in matrices:
        for rows in _row_pieces(shape, storage):
            yield _floats(matrix.rows(rows), shape[-1], storage)


def _vector_pieces(stored: Stored, storage: Storage) -> Iterator[Floats]:
    yield _floats(stored.read(slice(None)).reshape(1, -1), stored.shape[-1], storage)


def _floats(rows: np.ndarray, cols: int, storage: Storage) -> Floats:
    with np.errstate(over="ignore"):  # an infinity is refused later, by name
        own = rows[:, storage.columns(np.arange(cols))] if storage.columns else rows
        values = np.ascontiguousarray(own, np.float32)
        return storage.values(values) if storage.values else values


def _mxfp4_pieces(codes: Stored, scales: Stored, shape: Shape, storage: Storage) -> Iterator[Bytes]:
    """A checkpoint's byte holds weights 2i and 2i + 1 of a block. ggml's holds i and i + 16."""
    for expert in range(shape[0]):
        for rows in _row_pieces(shape, storage):
            pairs = Matrix(codes, expert).rows(rows).reshape(-1, _CODE_BYTES)
            each = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(-1, 2, _CODE_BYTES)
            exponents = Matrix(scales, expert).rows(rows).reshape(-1, 1)
            yield np.hstack([exponents, each[:, 0] | each[:, 1] << 4]).reshape(len(rows), -1)

"""Finds a checkpoint's safetensors, holds them against its config, and reads them in GGUF's layout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - gives NumPy the bfloat16 that safetensors asks it for
import numpy as np
from safetensors import SafetensorError, safe_open

from bankml.architectures.config import Config, weight_shapes
from bankml.errors import BankmlError
from bankml.gguf.quants import Floats
from bankml.gguf.writer import row_ranges
from bankml.hub.hf_files import weight_files

_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


@dataclass(frozen=True)
class Weight:
    """`pieces` yields (rows, cols) floats, in order. `label` is the name that the user knows."""

    name: str
    label: str
    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[Floats]]


@dataclass(frozen=True)
class _Stored:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def checkpoint_weights(folder: Path, config: Config) -> list[Weight]:
    stored = _index(folder)
    if config.tied:
        _drop_tied_copy(stored)
    shapes = weight_shapes(config)
    labels = {name: config.architecture.checkpoint_name(name) for name in shapes}
    _refuse_names(folder, "lacks", [label for label in labels.values() if label not in stored])
    _refuse_names(folder, "has the unexpected", sorted(stored.keys() - labels.values()))
    return [_weight(name, shape, stored[labels[name]], config) for name, shape in shapes.items()]


def _weight(name: str, shape: tuple[int, ...], stored: _Stored, config: Config) -> Weight:
    # torch gives a depthwise convolution an axis for its one input channel.
    wanted = (shape[0], 1, shape[1]) if name.endswith(".conv.weight") else shape
    if stored.shape != wanted:
        raise BankmlError(
            f"tensor {stored.name!r} has shape {stored.shape}, but config.json implies {wanted}"
        )
    if stored.dtype not in _FLOAT_TYPES:
        raise BankmlError(f"tensor {stored.name!r} is {stored.dtype}, not one of {', '.join(_FLOAT_TYPES)}")
    if config.rope.pairing == "adjacent" and name.split(".")[-2] in ("attn_q", "attn_k"):
        return Weight(name, stored.name, shape, partial(_paired_pieces, stored, config.head_size))
    return Weight(name, stored.name, shape, partial(_pieces, stored))


def _refuse_names(folder: Path, verb: str, names: list[str]) -> None:
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise BankmlError(f"going by its config.json, {folder} {verb} tensor {names[0]!r}{more}")


def _drop_tied_copy(stored: dict[str, _Stored]) -> None:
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


def _same_values(a: _Stored, b: _Stored) -> bool:
    comparable = a.shape == b.shape and len(a.shape) == 2 and {a.dtype, b.dtype} <= {*_FLOAT_TYPES}
    return comparable and all(map(partial(np.array_equal, equal_nan=True), _pieces(a), _pieces(b)))


def _index(folder: Path) -> dict[str, _Stored]:
    stored: dict[str, _Stored] = {}
    for path in weight_files(folder):
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 - not a mapping
                if name in stored:
                    raise BankmlError(f"tensor {name!r} is in both {stored[name].path} and {path}")
                view = file.get_slice(name)
                stored[name] = _Stored(path, name, tuple(view.get_shape()), view.get_dtype())
    # Old checkpoints saved RoPE's frequencies, which follow from the config.
    return {name: tensor for name, tensor in stored.items() if not name.endswith(".rotary_emb.inv_freq")}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise BankmlError(f"cannot read {path}: {error}") from error


def _pieces(stored: _Stored, rows_multiple: int = 1) -> Iterator[Floats]:
    ranges = row_ranges(stored.shape, rows_multiple) if len(stored.shape) == 2 else [(0, stored.shape[0])]
    for start, stop in ranges:
        # Opened for each piece, so that the pages already read leave this process.
        with _opened(stored.path) as file, np.errstate(over="ignore"):
            piece = file.get_slice(stored.name)[start:stop].astype(np.float32)
        yield piece.reshape(-1, piece.shape[-1])


def _paired_pieces(stored: _Stored, head_size: int) -> Iterator[Floats]:
    """transformers rotates row i of a head with row i + half; llama.cpp may rotate neighbouring rows."""
    row_length = stored.shape[1] if len(stored.shape) == 2 else 1
    for piece in _pieces(stored, rows_multiple=head_size):
        yield piece.reshape(-1, 2, head_size // 2, row_length).swapaxes(1, 2).reshape(piece.shape)

"""Writes a checkpoint or a GGUF file in another format or mixture."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bankml.architectures.config import Config, derived_tensors, header_keys
from bankml.architectures.record import PRE_TOKENIZER_KEY
from bankml.errors import BankmlError
from bankml.gguf.authorship import remember
from bankml.gguf.formats import Format
from bankml.gguf.importance import Imatrix
from bankml.gguf.mixtures import target_named
from bankml.gguf.quants import can_dequantise
from bankml.gguf.reader import open_model
from bankml.gguf.writer import write_gguf
from bankml.hub.hf_config import checkpoint_config
from bankml.hub.hf_files import ROTATIONS
from bankml.hub.hf_generation import SAMPLING_TYPES, sampling_metadata, suppressed_metadata
from bankml.hub.hf_vocabulary import tokenizer_metadata
from bankml.hub.hf_weights import checkpoint_weights
from bankml.hub.recipes import Rule
from bankml.hub.requantising import Original, Source
from bankml.outputs import same_file


def convert(
    source: Path,
    out: Path,
    format: str | Format,
    name: str | None = None,
    progress: bool = False,
    imatrix: Imatrix | None = None,
    rules: Sequence[Rule] = (),
) -> list[str]:
    """`source` is a checkpoint's folder or a GGUF file. Returns what the user should be told."""
    target = target_named(format)
    model = _checkpoint(source, out, name) if source.is_dir() else _gguf(source, out, isinstance(target, str))
    layout = model.layout(target, rules, imatrix)
    tensors = [model.originals[name].pending(own, imatrix) for name, own in layout.formats.items()]
    if layout.is_llama_cpps:
        tensors = [replace(tensor, shape=ggml_shape(tensor.shape)) for tensor in tensors]
    write_gguf(out, layout.metadata, tensors, layout.value_types, progress, mark=not layout.is_llama_cpps)
    if layout.is_llama_cpps:
        remember(out)
    return list(layout.notes)


def ggml_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """ggml writes no leading axis of 1, so a matrix of one row becomes a vector."""
    return ggml_shape(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def check_settings(folder: Path) -> None:
    """Raises whatever converting a checkpoint would, as far as that shows without its weights."""
    _checkpoint_metadata(folder, checkpoint_config(folder / "config.json"), None)


def _checkpoint_metadata(folder: Path, config: Config, name: str | None) -> dict[str, Any]:
    if (folder / ROTATIONS).exists():
        raise BankmlError(f"{folder} has {ROTATIONS}; rotated weights are read only from a GGUF file")
    metadata = {
        **header_keys(config),
        "general.name": name or folder.resolve().name,
        **sampling_metadata(folder),
        **tokenizer_metadata(folder, config.vocabulary),
        **(suppressed_metadata(folder, config.vocabulary) if config.architecture.suppresses_tokens else {}),
    }
    usual = metadata[PRE_TOKENIZER_KEY]
    return metadata | {PRE_TOKENIZER_KEY: config.architecture.pre_tokenizer_names.get(usual, usual)}


def _checkpoint(folder: Path, out: Path, name: str | None) -> Source:
    config = checkpoint_config(folder / "config.json")
    _refuse_overwrite(out, [path for path in folder.iterdir() if path.suffix.lower() != ".gguf"])
    weights = checkpoint_weights(folder, config)
    derived = {
        key: Original(key, key, values.shape, partial(iter, [values.reshape(1, -1)]))
        for key, values in derived_tensors(config).items()
    }
    return Source(_checkpoint_metadata(folder, config, name), SAMPLING_TYPES, derived | weights)


def _gguf(path: Path, out: Path, keeps_keys: bool) -> Source:
    file = open_model(path)
    _refuse_overwrite(out, file.paths)
    source = Source.of(file)
    if keeps_keys or "general.name" in source.metadata:
        return source
    return replace(source, metadata=source.metadata | {"general.name": file.name})


def source_originals(source: Path) -> Mapping[str, Original]:
    """What a conversion starts from, but for any tensor that cannot be dequantised."""
    if source.is_dir():
        return checkpoint_weights(source, checkpoint_config(source / "config.json"))
    originals = Source.of(open_model(source)).originals
    return {name: each for name, each in originals.items() if can_dequantise(each.format.name)}


def _refuse_overwrite(out: Path, sources: Iterable[Path]) -> None:
    if out.exists() and not out.is_file():
        raise BankmlError(f"cannot write {out}: it is a folder or a device; give the name of a file")
    if any(same_file(out, source) for source in sources):
        raise BankmlError(f"cannot write {out}: it is part of the source")

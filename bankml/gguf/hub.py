"""Fetches the files of a Hugging Face checkpoint that a conversion reads."""

from pathlib import Path

from huggingface_hub import snapshot_download
from tqdm.auto import tqdm

from bankml.errors import BankmlError
from bankml.gguf.hf_config import read_geometry

CHECKPOINT_FILES = [
    "config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


class _Silent(tqdm):
    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[call-overload]


def download_checkpoint(repository: str, progress: bool) -> Path:
    """The config comes first, so that a model which cannot be converted costs no gigabytes."""
    config = _download(repository, ["config.json"], progress=False) / "config.json"
    if not config.exists():
        raise BankmlError(
            f"{repository} has no config.json, so it is not a checkpoint; "
            "if it holds GGUF files, import one with `bankml pull`"
        )
    read_geometry(config)
    return _download(repository, CHECKPOINT_FILES, progress)


def _download(repository: str, patterns: list[str], progress: bool) -> Path:
    try:
        return Path(
            snapshot_download(repository, allow_patterns=patterns, tqdm_class=None if progress else _Silent)
        )
    except Exception as error:  # the hub's client lets its transport's own errors through
        cause = " ".join(str(error).split())
        raise BankmlError(
            f"{repository!r} is not a local path, and fetching it from Hugging Face failed: {cause:.400}"
        ) from error

"""The tokenizer against llama.cpp's, and chat templates against llama-server's."""

import os
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from bankml.architectures.config import Config, header_keys, weight_shapes
from bankml.architectures.llama import LLAMA
from bankml.gate.checks import Check, NotRunError, Outcome, Setup, needed, tally
from bankml.gate.records import Tally
from bankml.gate.texts import seeded_conversations, seeded_texts
from bankml.gguf import ModelFile
from bankml.gguf.writer import pending_values, write_gguf
from bankml.reference.llama import LlamaCpp
from bankml.reference.llama_server import LlamaServer, llama_server, require_llama_server
from bankml.text.chat import ChatTemplate
from bankml.text.tokenizer import Tokenizer
from bankml_kernels.ops import Rope

_TEXTS, _CONVERSATIONS = 4258, 317
_TEMPLATE_KEY = "tokenizer.chat_template"


def _vectors(pattern: str) -> list[Path]:
    if not (folder := os.environ.get("BANKML_VECTORS")):
        return []
    if not Path(folder).is_dir():
        raise NotRunError(f"BANKML_VECTORS is {folder!r}, which is not a folder")
    return sorted(Path(folder).glob(pattern))


def _tokenized(path: Path) -> Iterator[Outcome]:
    with needed():
        ours = Tokenizer.from_gguf(path)
    with LlamaCpp(path, vocab_only=True) as theirs:
        for text in seeded_texts(_TEXTS, markers=ours.control_texts[:16]):
            yield repr(text), all(ours.encode(text, s) == theirs.tokenize(text, s) for s in (False, True))


def _tokenizer(setup: Setup) -> Iterator[Tally]:
    yield tally(setup.model.name, _tokenized(setup.model.path))
    for path in _vectors("ggml-vocab-*.gguf"):
        yield tally(path.name, _tokenized(path))


def _write_carrier(path: Path, file: ModelFile, vocabulary: int) -> None:
    """The file's vocabulary on one empty layer, which any llama-server loads, and loads at once."""
    config = Config(LLAMA, 1, 32, 32, 1, 1, 32, vocabulary, 4096, Rope(32), tied=True)
    metadata = {key: value for key, value in file.metadata.items() if key.startswith("tokenizer.")}
    tensors = [pending_values(name, np.zeros(s, np.float32)) for name, s in weight_shapes(config).items()]
    types = {key: file.value_types[key] for key in metadata}
    write_gguf(path, header_keys(config) | metadata, tensors, types)


def _rendered(metadata: dict[str, Any], tokenizer: Tokenizer, server: LlamaServer) -> Iterator[Outcome]:
    template = ChatTemplate(metadata, tokenizer)
    # The server leaves a leading BOS to its tokenizer.
    bos = tokenizer.decode(tokenizer.with_bos([]))
    for number, chat in enumerate(seeded_conversations(_CONVERSATIONS)):
        chat["date_string"] = "01 Jan 2026"  # or the two sides could straddle midnight
        chat.setdefault("enable_thinking", True)  # the server's default, and not Gemma 4's
        for before, message in pairwise(chat["messages"]):
            if message["role"] == "tool":  # Gemma 4's template needs it
                message["tool_call_id"] = before["tool_calls"][0]["id"]
        ours = template.render(**chat).removeprefix(bos)
        yield f"conversation {number}", ours == server.apply_template(**chat)


def _chat_template(setup: Setup) -> Iterator[Tally]:
    file = setup.model
    with needed():
        tokenizer = Tokenizer(file.metadata)
        require_llama_server()
    if not file.metadata.get(_TEMPLATE_KEY):
        raise NotRunError(f"{file.name} has no chat template")
    others = {path.name: path.read_text(encoding="utf-8-sig") for path in _vectors("*.jinja")}
    with tempfile.TemporaryDirectory() as folder:
        carrier = Path(folder, "vocabulary.gguf")
        _write_carrier(carrier, file, tokenizer.size)
        for name, source in {file.name: None, **others}.items():
            metadata = file.metadata if source is None else {_TEMPLATE_KEY: source}
            with llama_server(carrier, source, ["--threads", "1", "--no-warmup"]) as server:
                yield tally(name, _rendered(metadata, tokenizer, server))


CHECKS = (
    Check(
        "tokenizer",
        "texts give llama.cpp's ids, with and without special tokens",
        _TEXTS,
        _tokenizer,
    ),
    Check(
        "chat template",
        "conversations render to llama-server's bytes",
        _CONVERSATIONS,
        _chat_template,
        needs_llama_cpp=False,
    ),
)

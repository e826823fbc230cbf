"""Text to token ids and back, from the vocabulary in a GGUF's header."""

import os
import string
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bankml.errors import BankmlError
from bankml.text import bpe
from bankml.text.checks import checked_id, checked_ids, checked_text
from bankml.text.pretokenizers import pre_tokenizer_named
from bankml.text.vocabulary import (
    BYTE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    USER_DEFINED,
    array,
    read_vocabulary,
    setting,
)


class Tokenizer:
    """Gives llama.cpp's token ids. It never changes, so threads can share one.

    `size` counts the tokens. `bos` and `eos` are ids or None, and `add_bos` says whether a prompt starts
    with `bos`. Any id in `end_of_generation` ends a reply, and those in `suppressed` are never to be drawn.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        if not isinstance(metadata, Mapping):
            raise BankmlError("Tokenizer takes a GGUF's metadata; for a file, use Tokenizer.from_gguf(path)")
        self._sentencepiece = _is_sentencepiece(metadata)
        if self._sentencepiece:
            vocabulary = read_vocabulary(metadata, default_bos=1, default_eos=2)
            self._add_space = setting(metadata, "add_space_prefix", True)
            self._model = bpe.sentencepiece_model(metadata, vocabulary, self._add_space)
            add_bos = True
        else:
            pre = pre_tokenizer_named(setting(metadata, "pre", ""))
            vocabulary = read_vocabulary(metadata, default_bos=pre.default_bos, default_eos=11)
            self._add_space = False
            self._model = bpe.byte_level_model(metadata, vocabulary, pre)
            add_bos = pre.add_bos
        self._texts, self._types = vocabulary.texts, vocabulary.types
        self.size = len(self._texts)
        self.bos, self.eos = vocabulary.bos, vocabulary.eos
        self.add_bos: bool = setting(metadata, "add_bos_token", add_bos) and self.bos is not None
        self.end_of_generation = vocabulary.end_of_generation
        self.suppressed = _suppressed(metadata, self.size)
        # llama.cpp cuts these out before anything else, longest first.
        whole = [token for token, kind in enumerate(self._types) if kind in (CONTROL, UNKNOWN, USER_DEFINED)]
        whole.sort(key=lambda token: -len(self._texts[token].encode()))
        self._special = {self._texts[token]: token for token in whole}
        self._user_defined = {self._texts[token]: token for token in whole if not self.is_control(token)}
        self.control_texts = tuple(text for text in self._special if text not in self._user_defined)
        self._eats_space_before, self._eats_space_after = _space_eaters(metadata, self._special)

    @classmethod
    def from_gguf(cls, path: str | os.PathLike[str]) -> "Tokenizer":
        """The tokenizer of a model or of a vocabulary-only file."""
        from bankml.gguf import read_metadata

        return cls(read_metadata(path))

    def __repr__(self) -> str:
        return f"<Tokenizer: {self.size:,} {'SentencePiece' if self._sentencepiece else 'BPE'} tokens>"

    def encode(self, text: str, special: bool = False) -> list[int]:
        """Token ids, with no BOS. The text of a control token becomes that token only if `special`."""
        ids: list[int] = []
        for part in self.partition(checked_text(text), special):
            ids += [part] if isinstance(part, int) else self._encode_plain(part)
        return ids

    def with_bos(self, ids: list[int]) -> list[int]:
        """A prompt's ids, starting with one BOS if the model takes one."""
        return [self.bos, *ids] if self.add_bos and self.bos is not None and ids[:1] != [self.bos] else ids

    def decode(self, ids: Iterable[int], special: bool = True) -> str:
        """The text that `ids` encode. Control tokens are spelt out only if `special`."""
        tokens = checked_ids(ids, self.size)
        pieces = [self.token_bytes(token, special) for token in tokens]
        if self._add_space:
            # Encoding put a space at the start of the text and after each special token.
            for index in range(len(tokens)):
                if index == 0 or self._texts[tokens[index - 1]] in self._special:
                    pieces[index] = pieces[index].removeprefix(b" ")
        return b"".join(pieces).decode(errors="replace")

    def token_bytes(self, token: int, special: bool = True) -> bytes:
        """One token's bytes, which may be part of a character. A control token has none unless `special`."""
        token = checked_id(token, self.size)
        text, kind = self._texts[token], self._types[token]
        if kind == NORMAL and self._sentencepiece:
            return text.replace(bpe.SPACE_MARK, " ").encode()
        if kind == NORMAL:
            return bpe.byte_level_bytes(text)
        if kind == BYTE:
            return bpe.byte_token_bytes(text)
        return text.encode() if kind == USER_DEFINED or (special and self.is_control(token)) else b""

    def is_control(self, token: int) -> bool:
        return self._types[checked_id(token, self.size)] in (CONTROL, UNKNOWN)

    def partition(self, text: str, special: bool) -> list[str | int]:
        """`text` as the ids of its user-defined tokens, control tokens too if `special`, and the rest."""
        parts: list[str | int] = [text] if text else []
        for marker, token in (self._special if special else self._user_defined).items():
            if marker in text:
                parts = list(self._cut_out(parts, marker, token))
        return parts

    def _cut_out(self, parts: list[str | int], marker: str, token: int) -> Iterator[str | int]:
        for part in parts:
            if isinstance(part, int) or marker not in part:
                yield part
                continue
            pieces = part.split(marker)
            for index, piece in enumerate(pieces):
                if index > 0:
                    yield token
                    piece = piece.lstrip(string.whitespace) if marker in self._eats_space_after else piece
                if index < len(pieces) - 1 and marker in self._eats_space_before:
                    piece = piece.rstrip(string.whitespace)
                if piece:
                    yield piece

    def _encode_plain(self, text: str) -> list[int]:
        ids = self._model.encode(text, add_special_tokens=False).ids
        if self._sentencepiece and self.size in ids:
            raise BankmlError("the text has a character for which the vocabulary has no token or byte tokens")
        return [token for token in ids if token < self.size]


def _is_sentencepiece(metadata: Mapping[str, Any]) -> bool:
    model = setting(metadata, "model", "none")
    if model in ("none", "no_vocab"):
        raise BankmlError("the file has no vocabulary (tokenizer.ggml.model)")
    if model not in ("gpt2", "llama"):
        raise BankmlError(
            f"tokenizer model {model!r} is not supported; 'gpt2' (byte-level BPE) and 'llama' "
            "(SentencePiece) are"
        )
    if model == "gpt2" and setting(metadata, "metaspace.prepend_scheme", "never") != "never":
        raise BankmlError("tokenizer.ggml.metaspace.prepend_scheme is not supported with byte-level BPE")
    return model == "llama"


def _suppressed(metadata: Mapping[str, Any], size: int) -> tuple[int, ...]:
    if "tokenizer.ggml.suppress_tokens" not in metadata:
        return ()
    return tuple(token for token in array(metadata, "suppress_tokens", int) if 0 <= token < size)


def _space_eaters(metadata: Mapping[str, Any], special: Iterable[str]) -> tuple[set[str], set[str]]:
    """Tokens that swallow the white space before, and after, them. GGUF omits this, so it goes by name."""
    name = str(metadata.get("general.name", "")).lower()
    if setting(metadata, "pre", "").startswith("jina-v2-"):
        return {"<mask>"}, set()
    if "phi-3" in name or "phi3" in name:
        return set(), set(special) - {"<unk>", "<s>", "<|endoftext|>"}
    return {"[MASK]"} if "modern-bert" in name else set(), set()

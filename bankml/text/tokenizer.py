"""Text to token ids and back, from the vocabulary in a GGUF's header."""

import os
import re
import string
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bankml.errors import BankmlError
from bankml.text import bpe
from bankml.text.checks import checked_id, checked_ids, checked_text
from bankml.text.markers import Markers, grouped
from bankml.text.pretokenizers import pre_tokenizer_named
from bankml.text.vocabulary import (
    BYTE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    USER_DEFINED,
    listed_ids,
    read_vocabulary,
    setting,
)

_KINDS = {"gpt2": "BPE", "llama": "SentencePiece", "gemma4": "BPE"}
_NEWLINES = re.compile("(\n+)")


class Tokenizer:
    """Gives llama.cpp's token ids. It never changes, so threads can share one.

    `size` counts the tokens. `bos` and `eos` are ids or None, and `add_bos` says whether a prompt starts
    with `bos`. Any id in `end_of_generation` ends a reply, and those in `suppressed` are never to be drawn.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        if not isinstance(metadata, Mapping):
            raise BankmlError("Tokenizer takes a GGUF's metadata; for a file, use Tokenizer.from_gguf(path)")
        self._kind = _model_name(metadata)
        self._add_space, self._newline_runs = False, dict[str, int]()
        if self._kind == "llama":
            vocabulary = read_vocabulary(metadata, default_bos=1, default_eos=2)
            self._add_space = setting(metadata, "add_space_prefix", True)
            merges = bpe.merges_from_scores(metadata, vocabulary)
            self._model = bpe.character_model(vocabulary, merges, self._add_space)
            add_bos = setting(metadata, "add_bos_token", True)
        elif self._kind == "gemma4":
            vocabulary = read_vocabulary(metadata, default_bos=-1, default_eos=-1)
            self._model = bpe.character_model(vocabulary, bpe.listed_merges(metadata), add_space=False)
            self._newline_runs = {text: at for text, at in vocabulary.ids.items() if not text.strip("\n")}
            add_bos = True  # early files say otherwise, and llama.cpp overrules them
        else:
            pre = pre_tokenizer_named(setting(metadata, "pre", ""))
            vocabulary = read_vocabulary(metadata, default_bos=pre.default_bos, default_eos=11)
            self._model = bpe.byte_level_model(metadata, vocabulary, pre)
            add_bos = setting(metadata, "add_bos_token", pre.add_bos)
        self._texts, self._types = vocabulary.texts, vocabulary.types
        self.size = len(self._texts)
        self.bos, self.eos = vocabulary.bos, vocabulary.eos
        self.add_bos: bool = add_bos and self.bos is not None
        self.end_of_generation = vocabulary.end_of_generation
        self.suppressed = listed_ids(metadata, "suppress_tokens", self.size)
        # llama.cpp cuts these out before anything else, longest first.
        whole = [token for token, kind in enumerate(self._types) if kind in (CONTROL, UNKNOWN, USER_DEFINED)]
        whole.sort(key=lambda token: -len(self._texts[token].encode()))
        self._special = {self._texts[token]: token for token in whole}
        user_defined = [self._texts[token] for token in whole if not self.is_control(token)]
        in_messages = dict.fromkeys(text for text in user_defined if text not in vocabulary.shown_controls)
        self.control_texts = tuple(text for text in self._special if text not in in_messages)
        self._markers = {True: grouped(self._special), False: grouped(user_defined)}
        self._message_markers = grouped(in_messages)
        self._eats_space_before, self._eats_space_after = _space_eaters(metadata, self._special)

    @classmethod
    def from_gguf(cls, path: str | os.PathLike[str]) -> "Tokenizer":
        """The tokenizer of a model or of a vocabulary-only file."""
        from bankml.gguf import read_metadata

        return cls(read_metadata(path))

    def __repr__(self) -> str:
        return f"<Tokenizer: {self.size:,} {_KINDS[self._kind]} tokens>"

    def encode(self, text: str, special: bool = False) -> list[int]:
        """Token ids, with no BOS. The text of a control token becomes that token only if `special`."""
        return self._encode_parts(self.partition(checked_text(text), special))

    def encode_message(self, text: str) -> list[int]:
        """Like `encode`, but none of `control_texts` becomes a token, not even gpt-oss's <|start|>."""
        return self._encode_parts(self._partition(checked_text(text), self._message_markers))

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
        if kind == NORMAL and self._kind != "gpt2":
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
        return self._partition(text, self._markers[bool(special)])

    def _partition(self, text: str, groups: list[Markers]) -> list[str | int]:
        parts: list[str | int] = [text] if text else []
        for markers in groups:
            if markers.prefix in text:
                parts = list(self._cut_out(parts, markers))
        return parts

    def _cut_out(self, parts: list[str | int], markers: Markers) -> Iterator[str | int]:
        for part in parts:
            if isinstance(part, int) or markers.prefix not in part:
                yield part
                continue
            done, previous = 0, ""
            for at in *markers.starts(part), len(part):
                piece, marker = part[done:at], part[at : at + markers.length]
                piece = piece.lstrip(string.whitespace) if previous in self._eats_space_after else piece
                piece = piece.rstrip(string.whitespace) if marker in self._eats_space_before else piece
                if piece:
                    yield piece
                if marker:
                    yield self._special[marker]
                done, previous = at + markers.length, marker

    def _encode_parts(self, parts: list[str | int]) -> list[int]:
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            elif self._kind == "gemma4":  # no merge crosses a line's end, and a run of newlines stays whole
                for piece in _NEWLINES.split(part):
                    ids += [self._newline_runs[piece]] if piece in self._newline_runs else self._merged(piece)
            else:
                ids += self._merged(part)
        return ids

    def _merged(self, text: str) -> list[int]:
        ids = self._model.encode(text, add_special_tokens=False).ids
        if self._kind != "gpt2" and self.size in ids:
            raise BankmlError("the text has a character for which the vocabulary has no token or byte tokens")
        return [token for token in ids if token < self.size]


def _model_name(metadata: Mapping[str, Any]) -> str:
    model: str = setting(metadata, "model", "none")
    if model in ("none", "no_vocab"):
        raise BankmlError("the file has no vocabulary (tokenizer.ggml.model)")
    if model not in _KINDS:
        raise BankmlError(
            f"tokenizer model {model!r} is not supported; 'gpt2' (byte-level BPE), 'llama' "
            "(SentencePiece) and 'gemma4' are"
        )
    if model == "gpt2" and setting(metadata, "metaspace.prepend_scheme", "never") != "never":
        raise BankmlError("tokenizer.ggml.metaspace.prepend_scheme is not supported with byte-level BPE")
    return model


def _space_eaters(metadata: Mapping[str, Any], special: Iterable[str]) -> tuple[set[str], set[str]]:
    """Tokens that swallow the white space before, and after, them. GGUF omits this, so it goes by name."""
    name = str(metadata.get("general.name", "")).lower()
    if setting(metadata, "pre", "").startswith("jina-v2-"):
        return {"<mask>"}, set()
    if "phi-3" in name or "phi3" in name:
        return set(), set(special) - {"<unk>", "<s>", "<|endoftext|>"}
    return {"[MASK]"} if "modern-bert" in name else set(), set()

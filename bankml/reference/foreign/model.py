"""A whole model in a build's libllama.

Its parameter structures change with most releases. So they stay at the build's own defaults, but for a few
fields that are found by their place or their default, and confirmed by their effect.
"""

import ctypes
import hashlib
import os
import re
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int32, c_uint32, c_void_p
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from greenlet import greenlet

from bankml.errors import BankmlError
from bankml.reference.foreign.loading import Libraries, Opaque, log_errors
from bankml.reference.foreign.matmuls import Matmuls
from bankml.reference.ggml_types import F32
from bankml.reference.library import NO_DEVICES, Tensor

_P = c_void_p
_CALLBACK = ctypes.CFUNCTYPE(c_bool, _P, c_bool, _P)
# cb_eval and its data are null, and the KV cache's two types, which are F16, follow them.
_CALLBACK_DEFAULTS = struct.pack("=QQii", 0, 0, 1, 1)
_BATCH_POSITIONS, _BATCH_LOGITS = 3, 6  # in words; the tokens are the second
_MOST_AXES = 4  # of a position, in multimodal RoPE
_SPECIAL_TOKENS = 8  # that a tokenizer may add to a text
_NAMELESS = re.compile(r"(node|leaf)_\d+|^ ")

TensorKey = tuple[str, str, int]  # its name, its op, and how many such came before it


class Model:
    """The callback slows every node, so single tokens are timed in a context that has none."""

    def __init__(self, libraries: Libraries, matmuls: Matmuls) -> None:
        self._libraries, self._ggml, self._matmuls = libraries, libraries.ggml, matmuls
        self._listener: Callable[[int, bool], bool] = lambda tensor, asking: False
        self._callback = _CALLBACK(lambda tensor, asking, _: self._listener(tensor, asking))
        self._feeding = greenlet()

    def open_model(self, path: Path, cells: int) -> int:
        """The number of its blocks."""
        self._call("log_set", None, (_P, log_errors), (_P, None))
        self._call("backend_init", None)
        parameters = self._call("model_default_params", Opaque)
        if parameters.words[0]:
            raise BankmlError("its llama_model_params does not start with a list of devices")
        parameters.words[0] = ctypes.addressof(NO_DEVICES)
        model = self._call("model_load_from_file", _P, (c_char_p, os.fsencode(path)), (Opaque, parameters))
        if not model:
            raise BankmlError("its libllama could not load this model")
        self._vocabulary = _P, self._call("model_get_vocab", _P, (_P, model))
        self._size = self._call("vocab_n_tokens", c_int32, self._vocabulary)
        self._plain, self._watched = (self._context(model, cells, watched) for watched in (False, True))
        self._decode = self._libraries.function("llama_decode", c_int32, _P, Opaque)
        return int(self._call("model_n_layer", c_int32, (_P, model)))

    def tokenize(self, text: bytes) -> list[int]:
        ids = (c_int32 * (len(text) + _SPECIAL_TOKENS))()
        words = (c_char_p, text), (c_int32, len(text)), (_P, ids), (c_int32, len(ids))
        count = self._call("tokenize", c_int32, self._vocabulary, *words, (c_bool, True), (c_bool, False))
        return list(ids[: max(0, count)])

    def logits(self, ids: Sequence[int], first: int, stepwise: bool, origin: int = 0) -> np.ndarray:
        """After each token from `first` on. Those go in one batch, or else one by one."""
        self._clear(self._plain)
        prompt, _kept = self._batch(ids[:first])
        positions = np.tile(np.arange(origin, origin + first, dtype=np.int32), _MOST_AXES)
        prompt.words[_BATCH_POSITIONS] = positions.ctypes.data
        self._run(self._plain, prompt)
        batches = [[token] for token in ids[first:]] if stepwise else [ids[first:]]
        rows = []
        for batch in batches:
            self._feed(self._plain, batch, every=True)
            address = self._call("get_logits", POINTER(c_float), (_P, self._plain))
            rows.append(np.ctypeslib.as_array(address, (len(batch), self._size)).copy())
        return np.concatenate(rows)

    def digests(self, ids: Sequence[int], first: int) -> dict[TensorKey, bytes]:
        """Of every named float tensor, in the order computed. Tokens from `first` on are a second batch."""
        found: dict[TensorKey, bytes] = {}
        self._watch(ids, first, lambda key, data: found.update({key: hashlib.sha256(data).digest()}))
        if not found:
            raise BankmlError("its llama_context_params has no evaluation callback where bankml looks")
        return found

    def tensor(self, ids: Sequence[int], first: int, wanted: TensorKey) -> np.ndarray:
        found: list[bytes] = []
        self._watch(ids, first, lambda key, data: found.append(data) if key == wanted else None)
        return np.frombuffer(found[0], np.float32)

    def time_tokens(self, ids: Sequence[int], restart: bool, rehearse: bool) -> int:
        """With `rehearse`, an untimed token first fills the CPU's cache as usual."""
        if restart:
            self._clear(self._plain)
        batches = [self._batch([token]) for token in ids]
        if rehearse:
            self._feed(self._plain, ids[:1])

        def run(_threads: int) -> None:
            for batch, _ in batches:
                self._run(self._plain, batch)

        return self._timed(run)

    def time_prompt(self, ids: Sequence[int], stops: Sequence[int], restart: bool) -> int:
        """Until the next of `stops`, which count the blocks that are done, or else to the prompt's end."""
        if restart:
            server, done = greenlet.getcurrent(), count(1)

            def listener(tensor: int, asking: bool) -> bool:
                if asking:
                    return self._ggml.get_name(tensor).startswith(b"l_out-") and next(done) in stops
                server.switch()
                return True

            self._clear(self._watched)
            self._listener, self._feeding = listener, greenlet(lambda: self._feed(self._watched, ids))
        return self._timed(lambda _: self._feeding.dead or self._feeding.switch())

    def _timed(self, run: Callable[[int], object]) -> int:
        return self._matmuls.timed(run, None, pinned=not self._libraries.accelerators)

    def _call(self, name: str, result: Any, *arguments: tuple[Any, Any]) -> Any:
        """Each argument is its C type and its value."""
        function = self._libraries.function(f"llama_{name}", result, *(kind for kind, _ in arguments))
        return function(*(value for _, value in arguments))

    def _context(self, model: int, cells: int, watched: bool) -> int:
        parameters = self._call("context_default_params", Opaque)
        c_uint32.from_buffer(parameters).value = cells
        if watched:
            defaults = bytes(parameters)
            places = [n for n in range(0, len(defaults), 8) if defaults.startswith(_CALLBACK_DEFAULTS, n)]
            if not places:
                raise BankmlError("its llama_context_params is laid out in a way that bankml does not know")
            parameters.words[places[0] // 8] = ctypes.cast(self._callback, _P).value
        context = self._call("init_from_model", _P, (_P, model), (Opaque, parameters))
        if not context or not cells <= self._call("n_ctx", c_uint32, (_P, context)) < cells + 1024:
            raise BankmlError(f"its libllama could not make a context of {cells} tokens")
        threads = self._matmuls.threads
        self._call("set_n_threads", None, (_P, context), (c_int, threads), (c_int, threads))
        self._call("attach_threadpool", None, (_P, context), *[(_P, self._libraries.threadpool(threads))] * 2)
        return int(context)

    def _clear(self, context: int) -> None:
        if self._libraries.has("llama_get_memory"):
            self._call(
                "memory_clear", None, (_P, self._call("get_memory", _P, (_P, context))), (c_bool, False)
            )
        else:
            older = "kv_self_clear" if self._libraries.has("llama_kv_self_clear") else "kv_cache_clear"
            self._call(older, None, (_P, context))

    def _batch(self, ids: Sequence[int], every: bool = False) -> tuple[Opaque, object]:
        """And the arrays that it points to."""
        tokens, wanted = (c_int32 * len(ids))(*ids), (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        batch = self._call("batch_get_one", Opaque, (_P, tokens), (c_int32, len(ids)))
        if batch.words[1] != ctypes.addressof(tokens) or any(batch.words[2 : _BATCH_LOGITS + 1]):
            raise BankmlError("its llama_batch is laid out in a way that bankml does not know")
        batch.words[_BATCH_LOGITS] = ctypes.addressof(wanted) if every else 0
        return batch, (tokens, wanted)

    def _run(self, context: int, batch: Opaque) -> None:
        if status := self._decode(context, batch):
            raise BankmlError(f"its llama_decode failed with status {status}")

    def _feed(self, context: int, ids: Sequence[int], every: bool = False) -> None:
        if ids:
            batch, _kept = self._batch(ids, every)
            self._run(context, batch)

    def _watch(self, ids: Sequence[int], first: int, take: Callable[[TensorKey, bytes], object]) -> None:
        ggml, seen = self._ggml, Counter[tuple[str, str]]()

        def listener(tensor: int, asking: bool) -> bool:
            name, op = (get(tensor).decode(errors="replace") for get in (ggml.get_name, ggml.op_desc))
            if asking:
                is_floats = Tensor.from_address(tensor).type == F32 and ggml.is_contiguous(tensor)
                # A view has no values of its own, and a cache holds those of earlier runs.
                return is_floats and not _NAMELESS.match(name) and op != "VIEW" and "cache" not in name
            take((name, op, seen[name, op]), ctypes.string_at(ggml.get_data(tensor), ggml.nbytes(tensor)))
            seen[name, op] += 1
            return True

        self._clear(self._watched)
        self._feed_watched(ids[:first], lambda tensor, asking: False)
        self._feed_watched(ids[first:], listener)

    def _feed_watched(self, ids: Sequence[int], listener: Callable[[int, bool], bool]) -> None:
        self._listener = listener
        self._feed(self._watched, ids)

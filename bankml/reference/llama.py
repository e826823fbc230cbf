"""llama.cpp on the CPU, at its own defaults, as an oracle for tokens, logits and draws.

llama_cpp.Llama is not used, because it changes the batch size and turns flash attention off.
"""

import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bankml.errors import BankmlError
from bankml.gguf import format_named, inspect
from bankml.gguf.formats import missing_from_ggml
from bankml.reference import library
from bankml.reference.llama_capture import Node, Recorder
from bankml.reference.llama_pauses import Pauses
from bankml.reference.llama_state import stretched_state
from bankml.reference.loading import build
from bankml.reference.threadpools import computing, threadpool
from bankml.text.checks import checked_count, checked_id, checked_ids, checked_text, is_integer
from bankml.text.sampling_settings import Sampling

_PARTIAL_ONLY = 1  # of a sequence's state, what cannot be rewound
_ROPES_WITH_AXES = 8, 40  # M-RoPE, plain and interleaved
_ANY_SEED = 2**32 - 1
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
recent_errors: deque[str] = deque(maxlen=4)
_keep_errors = library.log_to(lambda text: recent_errors.append(text.decode(errors="replace").strip()))


@cache
def llama_api() -> Any:
    library.load()  # explains a missing or broken installation
    build()  # or the import might load another libllama
    import llama_cpp

    llama_cpp.llama_log_set(_keep_errors, None)
    llama_cpp.llama_backend_init()
    return llama_cpp


def failure(action: str) -> BankmlError:
    return BankmlError(f"llama.cpp could not {action}: {'; '.join(recent_errors)!r}")


def reads_header(path: str | os.PathLike[str]) -> bool:
    """Whether the first stage of llama.cpp's loader accepts the file. It does not look at tensor data."""
    llama_api()  # or ggml would print why not
    return library.accepts_header(library.function, path)


class _Native:
    """Owns C objects. Calls take turns, and none gets through once the objects are freed."""

    def __init__(self) -> None:
        self._api = llama_api()
        self._lock = threading.RLock()
        self._owned = ExitStack()
        self._release = weakref.finalize(self, self._owned.close)
        self._release.atexit = False  # another thread may still be inside a call

    @contextmanager
    def _in_use(self) -> Iterator[Any]:
        with self._lock:
            if not self._release.alive:
                raise BankmlError(f"this {type(self).__name__} is closed")
            yield self._api

    def close(self) -> None:
        with self._lock:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _bytes_at(array: NDArray[np.uint8]) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


class LlamaCpp(_Native):
    """One model and one sequence of at most `context` tokens.

    `capture` holds shell-style patterns for llama.cpp's tensor names, such as "l_out-*". After a `feed`,
    `nodes` lists the matching tensors in the order computed and `captured` has the last of each name.
    Capturing splits the graph, so do not time it. `feed_in_blocks` needs a model that is `pausable`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        threads: int = 1,
        context: int = 512,
        vocab_only: bool = False,
        capture: str | Iterable[str] = (),
        pausable: bool = False,
        kv: str = "F16",
    ) -> None:
        self.threads = checked_count("threads", threads, 1, library.MAX_THREADS)
        self.context, self.kv = checked_count("context", context, 1, 2**24), kv
        if not Path(path).is_file():
            raise BankmlError(f"there is no file {str(path)!r}")
        if unreadable := missing_from_ggml(t.format for t in inspect(path).tensors if t.format):
            raise BankmlError(f"llama.cpp cannot load {str(path)!r}: {unreadable}")
        super().__init__()
        self.position = self._origin = 0
        self._checkpoint: tuple[int, Any] | None = None
        self._recorder = Recorder([capture] if isinstance(capture, str) else list(capture))
        self._pauses = Pauses() if pausable else None
        self._model = self._load(Path(path), vocab_only)
        self._vocabulary = self._api.llama_model_get_vocab(self._model)
        self.size: int = self._api.llama_vocab_n_tokens(self._vocabulary)
        bos, eos = self._api.llama_vocab_bos(self._vocabulary), self._api.llama_vocab_eos(self._vocabulary)
        self.bos, self.eos = (None if token < 0 else token for token in (bos, eos))
        self.add_bos: bool = self._api.llama_vocab_get_add_bos(self._vocabulary)
        self._context = None if vocab_only else self._new_context()
        if not vocab_only:
            self.use_threads(self.threads, self.threads)

    def _load(self, path: Path, vocab_only: bool) -> Any:
        parameters = self._api.llama_model_default_params()
        parameters.vocab_only = vocab_only
        # With no layers on it, a GPU that stayed listed would still get a prompt's matmuls.
        parameters.n_gpu_layers, parameters.devices = 0, ctypes.addressof(library.NO_DEVICES)
        recent_errors.clear()
        model = self._api.llama_model_load_from_file(os.fsencode(path), parameters)
        if not model:
            raise failure(f"load {str(path)!r}")
        self._owned.callback(self._api.llama_model_free, model)
        return model

    def _new_context(self) -> Any:
        parameters = self._api.llama_context_default_params()
        parameters.n_ctx = self.context
        parameters.swa_full = False  # as its programs have it. A whole cache for each window would slow it.
        parameters.type_k = parameters.type_v = format_named(self.kv).type_id
        parameters.n_threads = parameters.n_threads_batch = self.threads
        if self._recorder.patterns:
            parameters.cb_eval = self._callback = self._api.ggml_backend_sched_eval_callback(self._recorder)
        elif self._pauses:
            parameters.cb_eval = self._api.ggml_backend_sched_eval_callback(self._pauses.address)
            parameters.cb_eval_user_data = self._pauses.data
        context = self._api.llama_init_from_model(self._model, parameters)
        if not context:
            self.close()
            raise failure(f"make a context of {self.context} tokens")
        self._owned.callback(self._api.llama_free, context)
        return context

    @contextmanager
    def _with_text(self) -> Iterator[Any]:
        with self._in_use() as api:
            if api.llama_vocab_type(self._vocabulary) == api.LLAMA_VOCAB_TYPE_NONE:
                raise BankmlError("the file has no vocabulary (tokenizer.ggml.model)")
            yield api

    def tokenize(self, text: str, special: bool = False) -> list[int]:
        """Token ids, with no BOS."""
        data = checked_text(text).encode()
        # SentencePiece can spend three byte tokens on a space, and adds one space to each fragment.
        ids = (ctypes.c_int32 * (4 * len(data) + 4))()
        with self._with_text() as api:
            return ids[: api.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), False, special)]

    def token_bytes(self, token: int, special: bool = True) -> bytes:
        token = checked_id(token, self.size)
        with self._with_text() as api:
            length = -api.llama_token_to_piece(self._vocabulary, token, None, 0, 0, special)
            piece = ctypes.create_string_buffer(length)
            api.llama_token_to_piece(self._vocabulary, token, piece, length, 0, special)
        return piece.raw

    def end_of_generation(self) -> frozenset[int]:
        with self._in_use() as api:
            return frozenset(n for n in range(self.size) if api.llama_vocab_is_eog(self._vocabulary, n))

    def feed(self, ids: Iterable[int], every: bool = False) -> NDArray[np.float32]:
        """Appends `ids`, in batches as llama.cpp's own programs do, and gives the logits after the last.

        With `every`, it gives those after each, as (len(ids), vocabulary).
        """
        tokens = checked_ids(ids, self.size)
        with self._in_use() as api:
            self._check_room(len(tokens))
            self._recorder.clear()
            batch_size = api.llama_n_batch(self._context)
            try:
                starts = range(0, len(tokens), batch_size)
                rows = [self._decode(tokens[start : start + batch_size], every) for start in starts]
            except BaseException:
                self.reset()  # the cache may hold part of the batch
                raise
            return np.concatenate(rows) if every else rows[-1][0]

    def feed_in_blocks(self, ids: Iterable[int], after_block: Callable[[], object]) -> NDArray[np.float32]:
        """As `feed`, with a call after each of the model's blocks, in each batch."""
        assert self._pauses
        with self._pauses.calling(after_block):
            return self.feed(ids)

    def _check_room(self, count: int) -> None:
        if self._context is None:
            raise BankmlError("this model was opened with vocab_only, so it cannot compute logits")
        if count == 0:
            raise BankmlError("feed needs at least one token")
        if self.position + count > self.context:
            raise BankmlError(f"{self.position} + {count} tokens do not fit a context of {self.context}")

    def _decode(self, tokens: list[int], every: bool) -> NDArray[np.float32]:
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        batch = self._api.llama_batch_get_one(ids, len(ids))
        if every:
            batch.logits = (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        if first := self._origin + self.position:
            batch.pos = (ctypes.c_int32 * len(ids))(*range(first, first + len(ids)))
        recent_errors.clear()
        with computing:
            if self._api.llama_decode(self._context, batch) != 0:
                raise failure("decode")
        self._recorder.raise_any_failure()
        self.position += len(tokens)
        shape = len(tokens) if every else 1, self.size
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), shape).copy()

    def rewind(self, length: int) -> None:
        """Forgets all but the first `length` tokens.

        A hybrid model, or one that has left its window, goes back only to the start, or to where the last
        `rewind` or `fill` left it.
        """
        with self._in_use() as api:
            if not is_integer(length) or not 0 <= length <= self.position:
                raise BankmlError(f"cannot rewind {self.position} tokens to {length!r}")
            window = api.llama_model_n_swa(self._model)
            if length < self.position:
                if self._checkpoint and self._checkpoint[0] == length:
                    self._restore(self._checkpoint[1], _PARTIAL_ONLY)
                memory, first = api.llama_get_memory(self._context), length and self._origin + length
                oldest = api.llama_memory_seq_pos_min(memory, 0) if length and window else 0
                is_lost = oldest > self._origin + max(0, length + 1 - window)
                if is_lost or not api.llama_memory_seq_rm(memory, 0, first, -1):
                    raise BankmlError(f"llama.cpp cannot rewind this model's state to {length} tokens")
            self.position = length
            keeps_one = length and (window or api.llama_model_is_hybrid(self._model))
            self._checkpoint = (length, self._saved(_PARTIAL_ONLY)) if keeps_one else None

    def _saved(self, flags: int) -> NDArray[np.uint8]:
        state = np.empty(self._api.llama_state_seq_get_size_ext(self._context, 0, flags), np.uint8)
        self._api.llama_state_seq_get_data_ext(self._context, _bytes_at(state), len(state), 0, flags)
        return state

    def _restore(self, state: NDArray[np.uint8], flags: int) -> None:
        taken = self._api.llama_state_seq_set_data_ext(self._context, _bytes_at(state), len(state), 0, flags)
        if taken != len(state):
            raise failure("restore a saved state")

    def reset(self, origin: int = 0) -> None:
        """The next token is rotated as if it came after `origin` others, which the cache does not hold."""
        with self._in_use() as api:
            if self._context is not None:
                api.llama_memory_clear(api.llama_get_memory(self._context), True)
            self.position, self._origin, self._checkpoint = 0, origin, None

    def use_threads(self, decode: int, prefill: int) -> None:
        with self._in_use() as api:
            self._check_room(1)
            api.llama_set_n_threads(self._context, decode, prefill)
            attach = library.function("llama_attach_threadpool", None, *[ctypes.c_void_p] * 3)
            attach(self._context, threadpool(decode), threadpool(prefill))

    def fill(self, length: int, halves: NDArray[np.uint16]) -> None:
        """Replaces the cache with `length` tokens, whose keys and values repeat these f16 bits."""
        with self._in_use() as api:
            self.reset()
            self._check_room(length)
            self.feed([0])
            saved = self._saved(0).tobytes()
            self.rewind(0)
            is_hybrid, window = api.llama_model_is_hybrid(self._model), api.llama_model_n_swa(self._model)
            has_axes = api.llama_model_rope_type(self._model) in _ROPES_WITH_AXES
            self._restore(stretched_state(saved, length, halves, is_hybrid, window, has_axes), 0)
            self.position = length
            self.rewind(length)

    @property
    def nodes(self) -> list[Node]:
        return list(self._recorder.nodes)

    @property
    def captured(self) -> dict[str, NDArray[Any]]:
        return {node.name: node.values for node in self._recorder.nodes}


class LlamaSampler(_Native):
    """llama.cpp's default sampler chain, on logits of length `size` from anywhere."""

    def __init__(self, sampling: Sampling, size: int, prompt_ids: Iterable[int] = ()) -> None:
        prompt = checked_ids(prompt_ids, size)
        super().__init__()
        api, self.size = self._api, size
        self._chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        self._owned.callback(api.llama_sampler_free, self._chain)
        penalties = sampling.repeat_penalty, sampling.frequency_penalty, sampling.presence_penalty
        for stage in (
            # The window is allocated up front, so one that means "everything" is capped.
            api.llama_sampler_init_penalties(size, min(sampling.repeat_last_n, 2**24), *penalties),
            api.llama_sampler_init_top_k(sampling.top_k),
            api.llama_sampler_init_top_p(sampling.top_p, 0),
            api.llama_sampler_init_min_p(sampling.min_p, 0),
            api.llama_sampler_init_temp_ext(sampling.temperature, 0.0, 1.0),
            api.llama_sampler_init_dist(_ANY_SEED if sampling.seed is None else sampling.seed),
        ):
            api.llama_sampler_chain_add(self._chain, stage)
        for token in prompt:
            api.llama_sampler_accept(self._chain, token)

    def sample(self, logits: NDArray[np.float32]) -> int:
        """Draws a token and counts it as said."""
        if np.shape(logits) != (self.size,) or not np.isfinite(np.max(logits)):
            raise BankmlError(f"logits must have shape ({self.size},), with a finite maximum and no NaN")
        candidates = np.zeros(self.size, _CANDIDATE)
        candidates["id"], candidates["logit"] = np.arange(self.size), logits
        with self._in_use() as api:
            pointer = candidates.ctypes.data_as(api.llama_token_data_p)
            array = api.llama_token_data_array(pointer, self.size, -1, False)
            api.llama_sampler_apply(self._chain, ctypes.byref(array))
            token = int(candidates["id"][array.selected])
            api.llama_sampler_accept(self._chain, token)
        return token

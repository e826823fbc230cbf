"""Runs every side over the same tokens in step, and keeps a few numbers for each token."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax

from bankml.engine import Session
from bankml.errors import BankmlError
from bankml.matmul.threads import resolve_threads
from bankml.model.choice import Request, requested
from bankml.model.decoder import checked_kv
from bankml.progress import Bar, quiet_unless
from bankml.reference.llama import LlamaCpp
from bankml.reference.threadpools import pause_threadpools
from bankml.scoring.sides import LLAMA_CPP, Located, ScoredContender, SideChoice, locate, start
from bankml.scoring.texts import Text, text_of, windows_of
from bankml.text.checks import checked_count
from bankml.text.tokenizer import Tokenizer

PREFILL, DECODE = PATHS = "prefill", "decode"
DEFAULT_WINDOW, MIN_WINDOW, MAX_WINDOW = 512, 32, 1 << 17
MAX_SIDES = 16
# Logits are held for this many tokens at a time. From 64, attention takes its form for prompts.
_BATCH_TOKENS = 64
SCORE = np.dtype([("surprise", float), ("kl", float), ("same_top", bool), ("seconds", float)])

Candidates = SideChoice | Sequence[SideChoice] | Mapping[str, SideChoice]


@dataclass(frozen=True, eq=False)
class Scores:
    """The first of `sides` is the reference. `scores` has a SCORE for each of `tokens`, by (side, path).

    `surprise` is minus the log-probability of the text's token. It and `kl` are in nats.
    """

    sides: dict[str, ScoredContender]
    window: int
    windows: int
    tokens: list[str]
    scores: dict[tuple[str, str], np.ndarray]


def quality(
    reference: SideChoice,
    candidates: Candidates,
    text: Text = None,
    *,
    window: int = DEFAULT_WINDOW,
    windows: int | None = None,
    paths: str | Sequence[str] = PATHS,
    threads: int | None = None,
    progress: bool = True,
    kernels: Request | None = None,
    kv: str | None = None,
) -> Scores:
    """Perplexity, KL divergence from `reference` and same-top-token rate, through prefill and decode.

    A side is an engine or a model's source. "llama.cpp:SOURCE" is run by llama.cpp, and "exact:SOURCE" by
    that set of kernels. `candidates` is one side, a list of them, or a dict from labels to sides.
    `text` is a string, a pathlib.Path, or by default a sample. It is cut into windows of `window` tokens, of
    which at most `windows` are used. `threads` is for sides that are not engines already.
    `kernels`, as `Engine.with_kernels` takes them, go into every candidate that bankml runs.
    `kv` is the type of every candidate's KV cache.
    """
    swaps, kv = requested(kernels), None if kv is None else checked_kv(kv)
    window = checked_count("window", window, MIN_WINDOW, MAX_WINDOW)
    windows = None if windows is None else checked_count("windows", windows, 1)
    paths, threads, content = _checked_paths(paths), resolve_threads(threads), text_of(text)
    given, choices = zip((None, reference), *_named(candidates), strict=True)
    located = [locate(choice, progress) for choice in choices]
    if swaps and all(side.runner == LLAMA_CPP for side in located[1:]):
        raise BankmlError("kernels are for the candidates that bankml runs, and llama.cpp runs all of these")
    located[1:] = [replace(side, kernels=kernels if swaps else None, kv=kv) for side in located[1:]]
    tokenizer = _shared_tokenizer(located)
    ids = windows_of(content, tokenizer, window, windows)
    with ExitStack() as stack:
        stack.enter_context(quiet_unless(progress))
        sides, sessions = zip(*(start(side, window, threads, stack) for side in located), strict=True)
        labels = _labels(given, sides)
        running = dict(zip(labels, sessions, strict=True))
        parts: dict[tuple[str, str], list[np.ndarray]] = {(n, path): [] for n in labels for path in paths}
        for one in Bar(ids, "scoring", unit="window", disable=not progress):
            for key, scores in _score_window(running, one.tolist(), paths):
                parts[key].append(scores)
    return Scores(
        sides=dict(zip(labels, sides, strict=True)),
        window=window,
        windows=len(ids),
        tokens=[tokenizer.token_bytes(n).decode(errors="replace") for n in ids[:, window // 2 + 1 :].ravel()],
        scores={key: np.concatenate(arrays) for key, arrays in parts.items()},
    )


def _score_window(
    sessions: Mapping[str, Session | LlamaCpp], ids: list[int], paths: Sequence[str]
) -> Iterator[tuple[tuple[str, str], np.ndarray]]:
    """The first half is a prompt, as it would be in use. The sides take turns, which pairs their times."""
    half = len(ids) // 2
    for session in sessions.values():
        session.reset()
        session.feed(ids[:half])
    for path in paths:
        for session in sessions.values():
            session.rewind(half)
        for at in range(half, len(ids) - 1, _BATCH_TOKENS):
            batch = ids[at : at + _BATCH_TOKENS]
            following = ids[at + 1 : at + 1 + _BATCH_TOKENS]
            expected = None
            for label, session in sessions.items():
                pause_threadpools()  # or llama.cpp's idle workers would spin through this side's turn
                logits, seconds = _run(session, batch, path)
                if not np.isfinite(logits).all():
                    raise BankmlError(f"{label!r} gave logits that are NaN or infinite in {path}")
                expected = logits if expected is None else expected
                rows = zip(expected, logits, following, seconds, strict=False)  # the last may have no next
                yield (label, path), np.array([(*score(p, q, n), took) for p, q, n, took in rows], SCORE)


def _run(session: Session | LlamaCpp, ids: list[int], path: str) -> tuple[np.ndarray, list[float]]:
    if path == PREFILL:  # not timed: a real prompt needs only its last token's logits
        return session.feed(ids, every=True), [np.nan] * len(ids)
    rows, seconds = [], []
    for token in ids:
        started = time.perf_counter()
        rows.append(session.feed([token]))
        seconds.append(time.perf_counter() - started)
    return np.stack(rows), seconds


def score(expected: np.ndarray, logits: np.ndarray, token: int) -> tuple[float, float, bool]:
    """In float64, since two kernels' divergence can be far below float32's rounding of these sums."""
    log_p, log_q = (log_softmax(row.astype(np.float64)) for row in (expected, logits))
    return (
        -log_q[token],
        max(0.0, (np.exp(log_p) * (log_p - log_q)).sum()),
        expected.argmax() == logits.argmax(),
    )


def _checked_paths(paths: str | Sequence[str]) -> list[str]:
    asked = [str(path).lower() for path in (paths if isinstance(paths, list | tuple) else [paths])]
    if not asked or not set(asked) <= set(PATHS):
        raise BankmlError(f"paths must be {PREFILL!r}, {DECODE!r} or a list of both, not {paths!r}")
    return [path for path in PATHS if path in asked]


def _named(candidates: Candidates) -> list[tuple[str | None, SideChoice]]:
    named: list[tuple[str | None, SideChoice]]
    if isinstance(candidates, Mapping):
        named = [(str(name), choice) for name, choice in candidates.items()]
    elif isinstance(candidates, Sequence) and not isinstance(candidates, str):
        named = [(None, choice) for choice in candidates]
    else:
        named = [(None, candidates)]
    if not 1 <= len(named) < MAX_SIDES:
        raise BankmlError(f"give from 1 to {MAX_SIDES - 1} sides beside the reference, not {len(named)}")
    return named


def _labels(given: Sequence[str | None], sides: Sequence[ScoredContender]) -> list[str]:
    labels: list[str] = []
    for number, (name, side) in enumerate(zip(given, sides, strict=True), 1):
        label = name or f"{side.format} {side.runner}" + f", {side.kv} cache" * (side.kv != "F16")
        while label in labels or (not name and label in given):
            label += f" ({number})"
        labels.append(label)
    return labels


def _shared_tokenizer(sides: Sequence[Located]) -> Tokenizer:
    first = sides[0].file
    for file in (side.file for side in sides[1:]):
        if file.metadata.get("tokenizer.ggml.tokens") != first.metadata.get("tokenizer.ggml.tokens"):
            raise BankmlError(
                f"{first.name!r} and {file.name!r} have different vocabularies, so their predictions "
                "cannot be compared token by token"
            )
    tokenizer = Tokenizer(first.metadata)
    for file in (side.file for side in sides):
        if (embedded := file.tensors.get("token_embd.weight")) and embedded.rows != tokenizer.size:
            raise BankmlError(f"{file.name!r} has {tokenizer.size:,} tokens, but embeds {embedded.rows:,}")
    return tokenizer

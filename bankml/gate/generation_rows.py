"""Continuations against llama.cpp's. Each side generates on its own, and feeds back what it chose."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import product

import numpy as np

from bankml.engine import Engine, Session
from bankml.gate.checks import Check, Outcome, each_engine, llama_beside, needed
from bankml.gate.texts import seeded_story
from bankml.reference.llama import LlamaCpp, LlamaSampler
from bankml.text.sampling_settings import Sampling
from bankml.text.tokenizer import Tokenizer

_CONTEXT, _DEEP_TOKENS, _OWN_TOKENS = 1024, 200, 3
_SHORT_LENGTHS = 1, 2, 3, 5, 8, 13
# Longest first, so that each can keep the start of the one before.
_LONG_LENGTHS, _DEPTHS = (520, 448, 384, 256, 130, 70), (510, 400, 300)
# Past this size llama.cpp takes minutes over the prompts, so replies are shorter and prompts share a start.
_LARGE_WEIGHTS = 10**9
_SAMPLINGS = [
    Sampling(temperature, top_k, top_p, min_p, seed=seed)
    for seed, (temperature, top_k, top_p, min_p) in enumerate(
        product((0.4, 0.8, 1.0, 1.3, 2.0), (0, 40), (0.9, 1.0), (0.0, 0.05))
    )
]


@dataclass(frozen=True)
class _Job:
    name: str
    kept: int  # tokens of the job before
    ids: list[int]
    length: int


def _is_large(engine: Engine) -> bool:
    return sum(tensor.rows * tensor.cols for tensor in engine.file.tensors.values()) > _LARGE_WEIGHTS


def story_ids(engine: Engine, seed: int, length: int) -> list[int]:
    with needed():
        tokenizer = engine.tokenizer
    return tokenizer.with_bos(tokenizer.encode(seeded_story(length, seed)))[:length]


def _jobs(engine: Engine) -> Iterator[_Job]:
    large, rewinds = _is_large(engine), engine.model.decoder.config.rewinds_freely
    reply, story = 4 if large else 8, story_ids(engine, 0, max(_LONG_LENGTHS))
    for length in _SHORT_LENGTHS:
        yield _Job(f"the short prompt of {length}", 0, story_ids(engine, length, length), reply)
    for length in sorted(_LONG_LENGTHS + _DEPTHS, reverse=True):
        deep = length in _DEPTHS
        kept = length - _OWN_TOKENS if rewinds and (deep or large) and length < len(story) else 0
        name = f"the continuation from {length}" if deep else f"the long prompt of {length}"
        yield _Job(name, kept, story[kept:length], _DEEP_TOKENS if deep else reply)


def _continue(side: Session | LlamaCpp, job: _Job) -> list[tuple[int, bytes]]:
    """Each token, with a digest of the logits that chose it: a small error seldom changes the token."""
    side.rewind(job.kept)
    said, ids = [], job.ids
    for _ in range(job.length):
        logits = side.feed(ids)
        ids = [int(logits.argmax())]
        said.append((ids[0], hashlib.sha256(logits.data).digest()))
    return said


def _greedy(engine: Engine) -> Iterator[Outcome]:
    jobs, session = list(_jobs(engine)), engine.session()
    ours = [_continue(session, job) for job in jobs]
    with llama_beside(engine, _CONTEXT) as llama:
        for job, said in zip(jobs, ours, strict=True):
            wrong = [at for at, step in enumerate(_continue(llama, job)) if step != said[at]]
            yield f"{job.name}, from step {min(wrong, default=0)}", not wrong


def _draws(
    llama: LlamaCpp, tokenizer: Tokenizer, sampling: Sampling, logits: np.ndarray, length: int
) -> list[int]:
    tokens: list[int] = []
    with LlamaSampler(sampling, llama.size) as sampler:
        while len(tokens) < length and not tokenizer.end_of_generation.intersection(tokens):
            logits = llama.feed(tokens[-1:]) if tokens else logits
            logits[list(tokenizer.suppressed)] = -np.inf
            tokens.append(sampler.sample(logits))
    return tokens


def _sampled(engine: Engine) -> Iterator[Outcome]:
    prompt, length = story_ids(engine, 1, 9), 4 if _is_large(engine) else 12
    ours = [engine.complete(prompt, max_tokens=length, **asdict(s)).tokens for s in _SAMPLINGS]
    with llama_beside(engine, _CONTEXT) as llama:
        logits = llama.feed(prompt)
        for sampling, tokens in zip(_SAMPLINGS, ours, strict=True):
            llama.rewind(len(prompt))
            yield str(sampling), tokens == _draws(llama, engine.tokenizer, sampling, logits, length)


CHECKS = (
    Check(
        "greedy",
        "six short prompts, six long ones and three 200-token continuations at depth give llama.cpp's "
        "tokens, from logits with the same bits",
        len(_SHORT_LENGTHS + _LONG_LENGTHS + _DEPTHS),
        lambda setup: each_engine(setup, setup.models, _greedy),
    ),
    Check(
        "seeded sampling",
        "continuations across top-k, top-p, min-p and temperature give llama.cpp's tokens",
        len(_SAMPLINGS),
        lambda setup: each_engine(setup, setup.models, _sampled),
    ),
)

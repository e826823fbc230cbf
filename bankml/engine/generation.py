"""From a prompt's ids to a reply, whole or piece by piece."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any, NamedTuple

from bankml.engine.prompt_cache import PromptCache
from bankml.engine.receipt import Provenance, Receipt, Usage
from bankml.errors import BankmlError
from bankml.text import LogProbabilities, Sampler, Sampling, TextStream, Tokenizer, log_probabilities
from bankml.text.checks import is_integer
from bankml.text.stream import checked_stops

_SAMPLING_OPTIONS = [setting.name for setting in fields(Sampling)]


@dataclass(frozen=True)
class Settings:
    """`logprobs` is None for none, or how many alternatives to give beside each token's own."""

    sampling: Sampling
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None

    def __post_init__(self) -> None:
        for name, least in ("max_tokens", 1), ("logprobs", 0):
            value = getattr(self, name)
            if value is not None and not (is_integer(value) and value >= least):
                raise BankmlError(f"{name} must be an integer of at least {least}, or None; not {value!r}")


def settings_of(options: dict[str, Any]) -> Settings:
    own = [setting.name for setting in fields(Settings)[1:]]
    if unknown := [name for name in options if name not in own + _SAMPLING_OPTIONS]:
        raise BankmlError(
            f"unknown option {unknown[0]!r}; the options are {', '.join(own + _SAMPLING_OPTIONS)}"
        )
    sampling = Sampling(
        **{name: options[name] for name in _SAMPLING_OPTIONS if options.get(name) is not None}
    )
    return Settings(
        sampling, options.get("max_tokens"), checked_stops(options.get("stop")), options.get("logprobs")
    )


@dataclass(frozen=True)
class Reply:
    """`tokens` are all that were drawn, even an end-of-turn. `finish_reason` is "stop" or "length"."""

    text: str
    tokens: list[int]
    finish_reason: str
    usage: Usage
    seed: int
    logprobs: list[LogProbabilities] | None
    _provenance: Provenance = field(repr=False, compare=False)

    @cached_property
    def receipt(self) -> Receipt:
        """Made when first asked for, as it may have to hash the model."""
        return self._provenance.receipt(self.text, self.usage, self.seed)

    def __str__(self) -> str:
        return self.text


class Stream(Iterator[str]):
    """Pieces of text that join to the reply's. `reply` is None until the last has been taken."""

    def __init__(self, pieces: Generator[str, None, Reply]) -> None:
        self._pieces = pieces
        self.reply: Reply | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.reply = self.reply or end.value
            raise StopIteration from None

    def close(self) -> None:
        """Stops generating."""
        self._pieces.close()

    def finish(self) -> Reply:
        for _ in self:
            pass
        if self.reply is None:
            raise BankmlError("this stream was closed or interrupted before its reply was complete")
        return self.reply


class Listener(NamedTuple):
    """`on_step` hears of each batch of the prompt and each token, and stops the reply by raising."""

    on_step: Callable[[LogProbabilities | None], None] = lambda score: None
    shown: tuple[str, ...] = ()  # control tokens to spell out


def generate(
    cache: PromptCache,
    tokenizer: Tokenizer,
    prompt: list[int],
    settings: Settings,
    provenance: Provenance,
    listener: Listener,
) -> Stream:
    """Bad settings are refused now. The model runs only as pieces are asked for."""
    sampler = Sampler(settings.sampling, prompt, tokenizer.suppressed)
    text = TextStream(tokenizer, settings.stop, shown=listener.shown)

    def pieces() -> Generator[str, None, Reply]:
        tokens: list[int] = []
        said, scores, seconds = [], [], []
        with cache.borrow() as cached:
            room = cached.session.context - len(prompt)
            started = time.perf_counter()
            logits, reused = cached.start(prompt, partial(listener.on_step, None))
            prompt_seconds = time.perf_counter() - started
            for remaining in reversed(range(min(room, settings.max_tokens or room))):
                started = time.perf_counter()
                if tokens:
                    logits = cached.session.feed(tokens[-1:])
                tokens.append(sampler.sample(logits))
                if settings.logprobs is not None:
                    scores.append(log_probabilities(logits, tokens[-1], settings.logprobs))
                listener.on_step(scores[-1] if scores else None)
                said.append(text.push(tokens[-1]) + ("" if remaining else text.flush()))
                seconds.append(time.perf_counter() - started)
                if said[-1]:
                    yield said[-1]
                if text.stopped:
                    break
        return Reply(
            text="".join(said),
            tokens=tokens,
            finish_reason="stop" if text.stopped else "length",
            # The first token is drawn from the prompt's logits, so its time is the prompt's.
            usage=Usage(len(prompt), reused, len(tokens), prompt_seconds + seconds[0], sum(seconds[1:])),
            seed=sampler.seed,
            logprobs=None if settings.logprobs is None else scores,
            _provenance=provenance,
        )

    return Stream(pieces())

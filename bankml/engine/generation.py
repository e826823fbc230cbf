"""From a prompt's ids to a reply, whole or piece by piece."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from bankml.engine.prompt_cache import PromptCache
from bankml.engine.receipt import Provenance, Receipt, Usage
from bankml.engine.settings import Settings
from bankml.errors import BankmlError
from bankml.text import LogProbabilities, Sampler, TextStream, Tokenizer, log_probabilities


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
    prompt_logprobs: list[LogProbabilities] | None = None  # of every token of the prompt but the first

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
    on_prompt: Callable[[list[LogProbabilities]], None] = lambda scores: None  # once it has been read


def generate(
    cache: PromptCache,
    tokenizer: Tokenizer,
    prompt: list[int],
    settings: Settings,
    provenance: Provenance,
    listener: Listener,
) -> Stream:
    """Bad settings are refused now. The model runs only as pieces are asked for."""
    sampler = Sampler(settings.sampling, prompt, tokenizer.suppressed, tokenizer)
    text = TextStream(tokenizer, settings.stop, shown=listener.shown)
    bias = settings.bias(tokenizer)

    def pieces() -> Generator[str, None, Reply]:
        tokens: list[int] = []
        said, scores, seconds = [], [], []
        with cache.borrow() as cached:
            room = cached.session.context - len(prompt)
            started = time.perf_counter()
            before_batch = partial(listener.on_step, None)
            logits, reused, read = cached.start(prompt, before_batch, settings.prompt_logprobs)
            prompt_seconds = time.perf_counter() - started
            listener.on_prompt(read)
            most = room if settings.max_tokens is None else min(room, settings.max_tokens)
            for remaining in reversed(range(most)):
                started = time.perf_counter()
                if tokens:
                    logits = cached.session.feed(tokens[-1:])
                tokens.append(sampler.sample(logits if bias is None else logits + bias))
                if settings.logprobs is not None:
                    scores.append(log_probabilities(logits, tokens[-1], settings.logprobs))
                listener.on_step(scores[-1] if scores else None)
                said.append(text.push(tokens[-1]) + ("" if remaining else text.flush()))
                seconds.append(time.perf_counter() - started)
                if said[-1]:
                    yield said[-1]
                if text.stopped:
                    break
        # The first token is drawn from the prompt's logits, so its time is the prompt's.
        times = (None, None) if provenance.is_wrong else (prompt_seconds + sum(seconds[:1]), sum(seconds[1:]))
        return Reply(
            text="".join(said),
            tokens=tokens,
            finish_reason="stop" if text.stopped else "length",
            usage=Usage(len(prompt), reused, len(tokens), *times),
            seed=sampler.seed,
            logprobs=None if settings.logprobs is None else scores,
            _provenance=provenance,
            prompt_logprobs=None if settings.prompt_logprobs is None else read,
        )

    return Stream(pieces())

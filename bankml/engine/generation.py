"""From a prompt's ids to a reply, whole or piece by piece."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from bankml.engine.prompt_cache import PromptCache
from bankml.engine.receipt import Provenance, Receipt, Usage
from bankml.engine.settings import Settings
from bankml.errors import BankmlError
from bankml.text.messages import without_empty
from bankml.text.replies import reply_splitter
from bankml.text.sampling import LogProbabilities, Sampler, log_probabilities
from bankml.text.splitter import Part, Splitter
from bankml.text.stream import TextStream
from bankml.text.tokenizer import Tokenizer
from bankml.text.tool_calls import ToolCall


@dataclass(frozen=True)
class Reply:
    """`tokens` are all that were drawn, even an end-of-turn. `finish_reason` is "stop" or "length".

    `text` is as the model wrote it. In a chat, `thinking`, `content` and `tool_calls` are its parts.
    """

    text: str
    tokens: list[int]
    finish_reason: str
    usage: Usage
    seed: int
    logprobs: list[LogProbabilities] | None
    _provenance: Provenance = field(repr=False, compare=False)
    prompt_logprobs: list[LogProbabilities] | None = None  # of every token of the prompt but the first
    content: str = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to go in the next call's messages."""
        calls = [{"type": "function", "function": call._asdict()} for call in self.tool_calls]
        extras = {"reasoning_content": self.thinking, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | without_empty(extras)

    @cached_property
    def receipt(self) -> Receipt:
        """Made when first asked for, as it may have to hash the model."""
        return self._provenance.receipt(self.text, self.usage, self.seed)

    def __str__(self) -> str:
        return self.text


class Stream(Iterator[str]):
    """Pieces of text that join to the reply's. `reply` is None until the last has been taken."""

    def __init__(self, pieces: Generator[str, None, Reply], parts: deque[Part]) -> None:
        self._pieces, self._parts = pieces, parts
        self.reply: Reply | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.reply = self.reply or end.value
            raise StopIteration from None

    def parts(self) -> Iterator[Part]:
        """In place of the pieces: ("thinking" or "content", text), without the markers and the tool calls."""
        is_running = True
        while is_running:
            is_running = next(self, None) is not None
            while self._parts:
                yield self._parts.popleft()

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
    splitter: Splitter | None = None  # by default, the one that the template and the request call for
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
    splitter = listener.splitter or reply_splitter(
        provenance.file.metadata, tokenizer, prompt, provenance.request, provenance.settings["switches"]
    )
    text = TextStream(tokenizer, settings.stop, shown=splitter.markers)
    bias = settings.bias(tokenizer)
    unread, whole = deque[Part](), {"thinking": list[str](), "content": list[str]()}

    def keep(parts: Iterator[Part]) -> None:
        for channel, part in parts:
            unread.append((channel, part))
            whole[channel].append(part)

    def pieces() -> Generator[str, None, Reply]:
        tokens: list[int] = []
        said, scores, seconds = [], [], []
        with cache.borrow() as cached:
            room = cached.session.context - len(prompt)
            most = room if settings.max_tokens is None else min(room, settings.max_tokens)
            if most > 1:
                cached.session.pass_of(1)  # building it may compile, which is no part of a token's time
            started = time.perf_counter()
            before_batch = partial(listener.on_step, None)
            logits, reused, read = cached.start(prompt, before_batch, settings.prompt_logprobs)
            prompt_seconds = time.perf_counter() - started
            listener.on_prompt(read)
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
                    keep(splitter.push(said[-1]))
                    yield said[-1]
                if text.stopped:
                    break
        keep(splitter.finish())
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
            content="".join(whole["content"]),
            thinking="".join(whole["thinking"]),
            tool_calls=tuple(splitter.calls),
        )

    return Stream(pieces(), unread)

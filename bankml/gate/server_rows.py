"""Nine turns of three conversations through a real server on loopback."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import requests

from bankml.engine import Engine
from bankml.errors import BankmlError
from bankml.gate.checks import (
    DEFAULT_SOURCE,
    Check,
    Outcome,
    Setup,
    decoder_of,
    each_engine,
    llama_beside,
    needed,
    why_inexact,
)
from bankml.gate.records import Tally
from bankml.reference.llama_server import llama_server, require_llama_server
from bankml.server import serve
from bankml.server.running import require_libraries

_CONVERSATIONS = (
    ("What is the capital of France?", "And of Italy?", "Which of the two is larger?"),
    ("Name a colour.", "Name another, s'il vous plaît 🎨", "Which did you name first?"),
    ("What is 2 + 2?", "Add 3 to that.", "Write it in words."),
)
_TURNS, _REPLY_TOKENS = sum(map(len, _CONVERSATIONS)), 8
# Greedy whatever penalty or sampler the file asks for.
_GREEDY = {"temperature": 0, "repeat_penalty": 1, "mirostat": 0, "samplers": ["top_k", "temperature"]}
_OPENAI = "/v1/chat/completions", _GREEDY | {"max_tokens": _REPLY_TOKENS, "logprobs": True}
_OLLAMA = "/api/chat", {"options": _GREEDY | {"num_predict": _REPLY_TOKENS}}
Post = Callable[[str, dict[str, Any]], list[Any]]


@dataclass(frozen=True)
class _Turn:
    name: str
    messages: list[dict[str, str]]
    text: str
    body: dict[str, Any]


@contextmanager
def _served(engine: Engine) -> Iterator[Post]:
    with needed():
        require_libraries()
        engine.template.encode([{"role": "user", "content": "Hello"}])
    with serve(engine, port=0) as server, requests.Session() as client:
        client.trust_env = False  # a proxy has no way to loopback

        def post(route: str, body: dict[str, Any]) -> list[Any]:
            lines = [json.loads(line) for line in client.post(server.url + route, json=body).iter_lines()]
            if "error" in lines[-1]:
                raise BankmlError(f"{route} answered {lines[-1]}")
            return lines

        yield post


def _turns(post: Post, api: tuple[str, dict[str, Any]], unloading: bool = False) -> list[_Turn]:
    turns = []
    for number, questions in enumerate(_CONVERSATIONS):
        messages: list[dict[str, str]] = []
        if unloading:
            post("/api/chat", {"keep_alive": 0})
        for question in questions:
            messages = [*messages, {"role": "user", "content": question}]
            bodies = post(api[0], api[1] | {"messages": messages})
            text = "".join(body.get("choices", [body])[0]["message"]["content"] for body in bodies)
            turns.append(_Turn(f"conversation {number}, {question!r}", messages, text, bodies[-1]))
            messages = [*messages, {"role": "assistant", "content": text}]
    return turns


def _cached(body: dict[str, Any]) -> int:
    return int(body["usage"]["prompt_tokens_details"]["cached_tokens"])


def _both_apis(engine: Engine) -> Iterator[Outcome]:
    with _served(engine) as post:
        whole = _turns(post, _OPENAI)
    with _served(engine) as post:
        for one, other in zip(whole, _turns(post, _OLLAMA), strict=True):
            yield one.name, one.text == other.text


def _replay(engine: Engine) -> Iterator[Outcome]:
    with _served(engine) as post:
        for first, again in zip(_turns(post, _OPENAI), _turns(post, _OPENAI, unloading=True), strict=True):
            was_unloaded = len(again.messages) > 1 or _cached(again.body) == 0
            yield first.name, was_unloaded and first.text == again.text


def _tokens(engine: Engine) -> Iterator[Outcome]:
    """llama.cpp keeps as much of each prompt as the server says that it did, so their batches are alike."""
    with _served(engine) as post:
        turns = _turns(post, _OPENAI)
    with llama_beside(engine, 1024) as llama:
        for turn in turns:
            with needed():
                llama.rewind(kept := _cached(turn.body))
            ids, theirs = engine.template.encode(turn.messages)[kept:], list[list[int]]()
            while len(theirs) < _REPLY_TOKENS:
                ids = [int(llama.feed(ids).argmax())]
                if ids[0] in engine.tokenizer.end_of_generation:
                    break
                theirs.append(list(llama.token_bytes(ids[0])))
            yield (
                turn.name,
                theirs == [each["bytes"] for each in turn.body["choices"][0]["logprobs"]["content"]],
            )


def _counts(engine: Engine) -> Iterator[Outcome]:
    with _served(engine) as post:
        turns = _turns(post, _OPENAI)
    # Counts do not depend on threads, and on a busy machine a second one makes it several times slower.
    arguments = ["--cache-ram", "0", "--no-warmup", "--threads", "1"]
    with llama_server(engine.file.path, arguments=arguments) as server:
        slack = 0
        for turn in turns:
            theirs = server.request(_OPENAI[0], _OPENAI[1] | {"messages": turn.messages, "logprobs": False})
            same_prompt = theirs["usage"]["prompt_tokens"] == turn.body["usage"]["prompt_tokens"]
            yield turn.name, same_prompt and abs(theirs["timings"]["cache_n"] - _cached(turn.body)) <= slack
            # Another build may say something else, and then has less of our next prompt in its cache.
            slack = 0 if theirs["choices"][0]["message"]["content"] == turn.text else _REPLY_TOKENS


def _against_llama_server(setup: Setup) -> Iterator[Tally]:
    """Always on SmolLM2, which any build of llama-server can run."""
    with needed():
        require_llama_server()
        file = setup.open(DEFAULT_SOURCE)
    return each_engine(setup, [file], _counts)


def _on_any_model(compare: Callable[[Engine], Iterator[Outcome]], setup: Setup) -> Iterator[Tally]:
    """For rows that compare the server with itself, and so need no exact kernels."""
    return each_engine(
        setup, [setup.model], compare, "fast" if why_inexact(decoder_of(setup.model)) else "exact"
    )


CHECKS = (
    Check(
        "both APIs",
        "OpenAI's route and Ollama's give the same text",
        _TURNS,
        partial(_on_any_model, _both_apis),
        False,
    ),
    Check(
        "served tokens",
        "served turns have llama.cpp's greedy tokens",
        _TURNS,
        lambda setup: each_engine(setup, [setup.model], _tokens),
    ),
    Check(
        "served counts",
        "on SmolLM2, prompt tokens and cached tokens are counted as llama-server counts them",
        _TURNS,
        _against_llama_server,
        False,
    ),
    Check(
        "replay",
        "each conversation gives the same answers from its start, after an unload and a reload",
        _TURNS,
        partial(_on_any_model, _replay),
        False,
    ),
)

"""One request on the worker's thread, whichever API it came through."""

import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from bankml.engine import Engine, Reply
from bankml.engine.generation import Listener
from bankml.engine.receipt import answer_sha256
from bankml.server.asking import Ask, Prompt, prompts_of
from bankml.server.registry import Loaded, Registry, changed
from bankml.server.worker import Job
from bankml.text.sampling import LogProbabilities
from bankml.text.sampling_settings import ANY_SEED
from bankml.text.tool_calls import ToolCall

# Waking the server's thread for every token would take a core from a fast model's kernels.
_SECONDS_BETWEEN_PIECES = 0.04


@dataclass
class Piece:
    """`scores` has a token's text, bytes, log-probability and rivals, for each token since the last piece."""

    content: str = ""
    thinking: str = ""
    scores: list[dict[str, Any]] = field(default_factory=list)

    def add(self, other: "Piece") -> None:
        self.content += other.content
        self.thinking += other.thinking
        self.scores += other.scores


@dataclass(frozen=True)
class Ending:
    load_seconds: float
    reply: Reply | None = None
    calls: tuple[ToolCall, ...] = ()
    prompt: list[int] = field(default_factory=list)
    receipt: dict[str, Any] | None = None


def answer(registry: Registry, ask: Ask, job: Job) -> None:
    """For each reply in turn, it sends an empty Piece, more Pieces and an Ending. Refusals come first."""
    has_input = ask.messages is not None or bool(ask.prompts)
    if not has_input and not ask.keep_seconds:
        if registry.loaded and registry.loaded.served == ask.model:
            registry.unload()
        return job.send(Ending(0))
    started = time.perf_counter()
    registry.ready(ask.model)
    try:
        ending = Ending(time.perf_counter() - started)
        ending = _generate_all(registry, ask, job, ending) if has_input else ending
    finally:
        registry.keep_for(ask.keep_seconds)
    return job.send(ending)


def _generate_all(registry: Registry, ask: Ask, job: Job, loading: Ending) -> Ending:
    """The last Ending is returned unsent, as it must wait for an unload."""
    assert registry.loaded is not None
    prompts, seed, ending = [], ask.options.get("seed"), None
    for prompt in prompts_of(registry.loaded.engine, ask):
        job.raise_if_cancelled()
        prompts.append(prompt)
    for prompt in prompts:
        for copy in range(ask.copies):
            if ending:
                job.send(ending)
            own_seed = None if seed in ANY_SEED else (seed + copy) % 2**32  # as llama-server numbers them
            asked = replace(ask, options=ask.options | {"seed": own_seed})
            ending = _generate(registry.loaded, asked, prompt, job, loading)
    assert ending is not None
    return ending


def _generate(loaded: Loaded, ask: Ask, prompt: Prompt, job: Job, loading: Ending) -> Ending:
    engine = loaded.engine
    whole, pending, due = Piece(), Piece(*prompt.echoed), 0.0
    scores_prompt = ask.options.get("prompt_logprobs") is not None

    def on_step(score: LogProbabilities | None) -> None:
        job.raise_if_cancelled()
        if loaded.file.has_changed():
            raise changed(ask.model)
        # Whoever scores a prompt drops the last score, so that must be the reply's, even if it only ends it.
        if score and (scores_prompt or score.token not in engine.tokenizer.end_of_generation):
            pending.scores.append(_with_rivals(engine, score))

    def on_prompt(scores: list[LogProbabilities]) -> None:
        if scores_prompt:
            first = _scored(engine, prompt.ids[0], 0) | {"logprob": None, "top_logprobs": None}
            pending.scores += [first | {"added": prompt.added}, *(_with_rivals(engine, s) for s in scores)]

    def send() -> None:
        nonlocal pending, due
        if pending != Piece():
            whole.add(Piece(pending.content, pending.thinking))
            job.send(pending)
            pending, due = Piece(), time.monotonic() + _SECONDS_BETWEEN_PIECES

    if not ask.uses_cache:
        engine.reset()
    room = min(engine.context, ask.context or engine.context) - len(prompt.ids)
    asked = ask.options["max_tokens"]
    options = ask.options | {"max_tokens": room if asked is None else min(asked, room)}
    listener = Listener(on_step, prompt.new_splitter(), on_prompt)
    stream = engine.generate(prompt.ids, options, prompt.request, prompt.switches, listener)
    job.send(Piece())
    for channel, part in stream.parts():
        pending.add(Piece(**{channel: part}))  # type: ignore[arg-type]
        if time.monotonic() >= due:
            send()
    send()
    reply = stream.finish()
    calls = reply.tool_calls[: ask.most_calls]
    said = {"content": whole.content, "thinking": whole.thinking, "tool_calls": [c._asdict() for c in calls]}
    receipt = replace(reply.receipt, answer_sha256=answer_sha256(said))
    return replace(loading, reply=reply, calls=calls, prompt=prompt.ids, receipt=asdict(receipt))


def _with_rivals(engine: Engine, score: LogProbabilities) -> dict[str, Any]:
    rivals = [_scored(engine, *rival) for rival in score.top]
    return _scored(engine, score.token, score.log_probability) | {"top_logprobs": rivals}


def _scored(engine: Engine, token: int, log_probability: float) -> dict[str, Any]:
    spelling = engine.tokenizer.token_bytes(token)
    finite = max(log_probability, -9999.0)  # OpenAI's stand-in, as JSON has no infinity
    return {"token": spelling.decode(errors="replace"), "logprob": finite, "bytes": list(spelling)}

"""What serving costs: the same reply from the engine and through a streamed request, in paired rounds."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import requests

from bankml.bench.statistics import paired_ratio
from bankml.engine import Engine
from bankml.errors import BankmlError
from bankml.server.running import serve
from bankml.timing import Contender, Pace, interleave

ROUNDS, TOKENS = 25, 96
_MESSAGES = [{"role": "user", "content": "Tell a long story about a lighthouse keeper and her cat."}]


def overhead(engine: Engine, rounds: int = ROUNDS) -> str:
    """Whole replies are timed, on a cached prompt. The client is in this process, and is charged too."""
    engine.model.refuse_to_time_faults()
    options: dict[str, Any] = {"max_tokens": TOKENS, "seed": 1}
    expected = engine.chat(_MESSAGES, **options)
    with serve(engine, port=0) as server, requests.Session() as client:
        client.trust_env = False  # a proxy has no way to loopback

        def served() -> Iterable[str]:
            body = {"messages": _MESSAGES, "stream": True, **options}
            for line in client.post(f"{server.url}/v1/chat/completions", json=body, stream=True).iter_lines():
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])["choices"][0]["delta"].get("content", "")

        def contender(label: str, stream: Callable[[], Iterable[str]]) -> Contender:
            return Contender(label, lambda threads: "".join(stream()))

        sides = contender("served", served), contender("engine", lambda: engine.stream(_MESSAGES, **options))
        samples = interleave(sides, engine.threads, Pace(rounds=rounds))
    for side, taken in zip(sides, samples, strict=True):
        if any(sample.result != expected.text for sample in taken):
            raise BankmlError(f"the {side.label} reply changed, so the two sides did different work")
    served_ns, engine_ns = ([sample.ns for sample in taken] for taken in samples)
    ratio, tokens = paired_ratio(engine_ns, served_ns), len(expected.tokens)
    own, through = (1e9 * tokens / np.median(ns) for ns in (engine_ns, served_ns))
    return (
        f"{engine!r}\n{tokens} tokens, {rounds} paired rounds: {own:.1f} tokens a second from the engine, "
        f"and {through:.1f} served. Served over engine: {ratio.median:.3f} (95% interval {ratio.low:.3f} to "
        f"{ratio.high:.3f})."
    )

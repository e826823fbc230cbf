"""What serving costs: the same reply from the engine and through a streamed request, in paired rounds."""

import json
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import requests

from bankml.bench.statistics import paired_ratio
from bankml.engine import Engine
from bankml.errors import BankmlError
from bankml.server.running import serve

ROUNDS, TOKENS = 25, 96
_MESSAGES = [{"role": "user", "content": "Tell a long story about a lighthouse keeper and her cat."}]


def overhead(engine: Engine, rounds: int = ROUNDS) -> str:
    """Whole replies are timed, on a cached prompt. The client is in this process, and is charged too."""
    options: dict[str, Any] = {"max_tokens": TOKENS, "seed": 1}
    expected = engine.chat(_MESSAGES, **options)
    with serve(engine, port=0) as server, requests.Session() as client:
        client.trust_env = False  # a proxy has no way to loopback

        def served() -> Iterable[str]:
            body = {"messages": _MESSAGES, "stream": True, **options}
            for line in client.post(f"{server.url}/v1/chat/completions", json=body, stream=True).iter_lines():
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])["choices"][0]["delta"].get("content", "")

        sides = {"engine": lambda: engine.stream(_MESSAGES, **options), "served": served}
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for round_ in range(1 + rounds):
            for name in sorted(sides, reverse=round_ % 2 == 1):
                started, text = time.perf_counter(), "".join(sides[name]())
                seconds[name] += [time.perf_counter() - started] if round_ else []
                if text != expected.text:
                    raise BankmlError(f"the {name} reply changed, so the two sides did different work")
    ratio, tokens = paired_ratio(seconds["engine"], seconds["served"]), len(expected.tokens)
    own, through = (tokens / np.median(seconds[name]) for name in sides)
    return (
        f"{engine!r}\n{tokens} tokens, {rounds} paired rounds: {own:.1f} tokens a second from the engine, "
        f"and {through:.1f} served. Served over engine: {ratio.median:.3f} (95% interval {ratio.low:.3f} to "
        f"{ratio.high:.3f})."
    )

"""Ctrl-C at each line that a session or the prompt cache runs."""

import itertools
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import bankml
from bankml.engine import session as session_module
from support.engine import TINY, random_ids

FOLDER = Path(session_module.__file__).parent
FILES = {str(FOLDER / name) for name in ("session.py", "checkpoints.py", "prompt_cache.py")}
IDS = random_ids(12)


@pytest.fixture(scope="module", params=[TINY, "synthetic:tiny-lfm2:Q8_0"])
def engine(request):
    return bankml.load(request.param, threads=1, context=32)


def interrupted(call, line):
    """Whether `call` ran that many lines."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename in FILES and "<" not in frame.f_code.co_name else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            call()
            return False
        return True
    finally:
        sys.settrace(before)


def assert_close(logits, expected):
    assert np.linalg.norm(logits - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(("call", "argument", "length"), [("rewind", 6, 6), ("feed", IDS[8:], 12)])
def test_a_session_is_as_it_was_or_as_the_call_leaves_it(engine, call, argument, length):
    expected = {held: engine.session().feed([*IDS[:held], 5]) for held in (8, length)}
    session = engine.session()
    for line in itertools.count():
        session.reset()
        session.feed(IDS[:4])
        session.feed(IDS[4:8])
        was_interrupted = interrupted(lambda: getattr(session, call)(argument), line)
        interrupted(lambda: session.feed([9]), line % 12)  # a second Ctrl-C, while the first is put right
        assert session.tokens in (tuple(IDS[:8]), tuple(IDS[:length]))
        logits = expected[len(session.tokens)]
        assert_close(session.feed([5]), logits)
        if not was_interrupted:
            break
    assert line > 15


@pytest.mark.parametrize("prompt", [IDS[:4], [*IDS[:3], 7]], ids=["again", "edited"])
def test_a_retry_works_wherever_the_prompt_cache_was_interrupted(engine, prompt):
    def reply(ids):
        return engine.complete(ids, max_tokens=2, temperature=0).tokens

    engine.reset()
    expected = reply(IDS[:4]), reply(prompt)
    for line in itertools.count():
        assert reply(IDS[:4]) == expected[0]
        was_interrupted = interrupted(lambda: reply(prompt), line)
        assert reply(prompt) == expected[1]
        if not was_interrupted:
            break
    assert line > 40

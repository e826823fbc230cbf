"""Sessions under bad input, interrupts, threads and forks; and what a start costs."""

import itertools
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bankml
from support.engine import HELLO, TINY, python_swiglu, random_ids, relative_rms

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine():
    return bankml.load(TINY, threads=2, context=1200)


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def after(engine, *feeds):
    session = engine.session()
    return [session.feed(ids) for ids in feeds][-1]


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([], "no tokens"),
        ([5, 1024], "outside the vocabulary"),
        ([5, -1], "outside the vocabulary"),
        ([*random_ids(600), 2**70], "outside the vocabulary"),
        ([5, 1.0], "must be an integer"),
        ([True], "must be an integer"),
        (np.zeros((2, 2), int), "must be an integer"),
        ("Hello", "sequence of integers"),
        (7, "sequence of integers"),
        (random_ids(1198), "exceed the context of 1,200"),
    ],
)
def test_bad_ids_are_refused_before_anything_changes(engine, ids, cause):
    session = engine.session()
    session.feed([1, 2, 3])
    with pytest.raises(bankml.BankmlError, match=cause):
        session.feed(ids)
    assert session.tokens == (1, 2, 3)
    assert np.array_equal(session.feed([4]), after(engine, [1, 2, 3], [4]))


@pytest.mark.parametrize(
    "options", [{"context": 0}, {"context": 2**40}, {"context": 8.0}, {"threads": 0}, {"kernels": "quick"}]
)
def test_bad_options_are_refused_before_the_model_is_looked_for(options):
    with pytest.raises(bankml.BankmlError, match=f"{next(iter(options))} must be"):
        bankml.load("absent.gguf", **options)


def test_the_context_is_a_hard_limit_whatever_the_cache_is_padded_to():
    session = bankml.load(TINY, threads=1, context=5).session()
    session.feed(np.arange(5))
    with pytest.raises(bankml.BankmlError, match="context of 5"):
        session.feed([1])


def test_what_was_rewound_leaves_no_trace(engine):
    session, first = engine.session(), random_ids(70)
    kept = session.feed(first)
    copy = kept.copy()
    for ids in [9], random_ids(5, seed=1), random_ids(100, seed=2):
        session.feed(random_ids(200, seed=3))
        session.rewind(len(first))
        assert np.array_equal(session.feed(ids), after(engine, first, ids))
        session.rewind(len(first))
    assert np.array_equal(kept, copy)
    with pytest.raises(bankml.BankmlError, match="cannot rewind"):
        session.rewind(71)
    session.reset()
    assert np.array_equal(session.feed(first), kept)


@pytest.mark.parametrize("batch", [2, 3, 7, 16, 17, 65])
def test_any_split_of_a_prompt_gives_nearly_the_same_logits(batch):
    engine, ids = bankml.load("synthetic:tiny-llama:F16", threads=2), random_ids(140)
    session = engine.session()
    parts = [session.feed(ids[at : at + batch], every=True) for at in range(0, len(ids), batch)]
    assert relative_rms(np.concatenate(parts), engine.session().feed(ids, every=True)) < 0.005


@pytest.mark.parametrize(("tokens", "calls_before"), [(1, 1), (40, 1), (700, 4)])
def test_an_interrupt_in_any_batch_leaves_the_session_as_it_was(engine, tokens, calls_before):
    signals = []
    engine = engine.with_kernels(python_swiglu(lambda: signals and signals.pop()()))
    session, ids = engine.session(), random_ids(tokens)
    session.feed([1, 2, 3])
    signals += [lambda: signal.default_int_handler(signal.SIGINT, None), *[lambda: None] * calls_before]
    with pytest.raises(KeyboardInterrupt):
        session.feed(random_ids(tokens, seed=1))
    assert session.tokens == (1, 2, 3)
    assert np.array_equal(session.feed(ids), after(engine, [1, 2, 3], ids))


def test_an_interrupt_at_any_point_of_a_reply_leaves_the_engine_usable(engine):
    state = {"calls": itertools.count(), "stop_at": -1}

    def maybe_interrupt():
        if next(state["calls"]) == state["stop_at"]:
            raise KeyboardInterrupt

    engine = engine.with_kernels(python_swiglu(maybe_interrupt))
    expected = engine.chat(HELLO, max_tokens=4, seed=1)
    for stop_at in range(next(state["calls"])):
        engine.reset()
        state.update(calls=itertools.count(), stop_at=stop_at)
        stream = engine.stream(HELLO, max_tokens=4, seed=1)
        with pytest.raises(KeyboardInterrupt):
            list(stream)
        with pytest.raises(bankml.BankmlError, match="interrupted"):
            stream.finish()
        assert engine.chat(HELLO, max_tokens=4, seed=1).tokens == expected.tokens


def test_threads_with_a_session_each_get_their_own_answers(engine):
    def converse(seed):
        return after(engine, random_ids(30, seed), *([token] for token in random_ids(40, seed)))

    with ThreadPoolExecutor(3) as threads:
        assert np.array_equal(list(threads.map(converse, range(6))), [converse(seed) for seed in range(6)])


def test_threads_on_one_session_take_whole_turns(engine):
    session, turns = engine.session(), [[token] * 3 for token in range(40)]
    with ThreadPoolExecutor(3) as threads:
        logits = list(threads.map(session.feed, turns))
    fed = np.reshape(session.tokens, (-1, 3)).tolist()
    assert sorted(fed) == turns
    assert np.array_equal(logits[fed[-1][0]], after(engine, *fed))


def test_threads_chat_with_one_engine(engine):
    def reply(seed):
        return engine.chat(HELLO, max_tokens=20, seed=seed).tokens

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(reply, range(9))) == [reply(seed) for seed in range(9)]


def test_a_forked_child_goes_on_with_its_own_copy_of_a_session(engine):
    code = f"""
import os, bankml
session = bankml.load({TINY!r}, threads=2).session()
session.feed(range(40))
if not (child := os.fork()):
    print(session.feed([7]).tobytes().hex(), flush=True)
    session.reset()
    session.feed(range(100, 200))
    raise SystemExit
assert os.waitpid(child, 0)[1] == 0
print(session.feed([7]).tobytes().hex())
"""
    assert python(code) == [after(engine, range(40), [7]).tobytes().hex()] * 2


def test_a_long_prompts_workspace_is_released(engine):
    session = engine.session()
    after(engine, random_ids(1024))  # so that nothing is compiled or imported below
    tracemalloc.start()
    try:
        session.feed(random_ids(1024))
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak > 4 << 20
    assert held < peak / 20


def test_importing_bankml_loads_nothing_heavy():
    loaded = python("import sys, bankml; dir(bankml); print(*sys.modules)")
    heavy = {"numba", "numpy", "pandas", "matplotlib", "ipywidgets", "llama_cpp", "tokenizers", "sqlalchemy"}
    assert "bankml" in loaded
    assert not heavy.intersection(loaded)


def test_a_second_start_compiles_nothing_and_needs_no_plotting_or_ggml():
    code = f"""
import sys, numba, bankml
from numba.core.event import install_recorder
with install_recorder("numba:compile") as compiles:
    engine = bankml.load({TINY!r}, threads=2)
    for words in 1, 10, 600:
        engine.chat([dict(role="user", content="Hello" * words)], max_tokens=3, seed=1, logprobs=2)
    numba.njit(lambda: 0)()
print(*sorted({{event.data["dispatcher"].__name__ for _, event in compiles.buffer}}))
print(*{{"pandas", "matplotlib", "llama_cpp"}}.intersection(sys.modules))
"""
    python(code)
    assert python(code) == ["<lambda>"]

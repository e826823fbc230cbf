"""LFM2 in the engine: a state that cannot be rewound must never be silently wrong."""

import os
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import bankml
from bankml.engine.checkpoints import MOST_KEPT
from bankml.gguf import resolve_source
from bankml.reference.llama import LlamaCpp
from support.engine import HELLO, edited, python_swiglu, random_ids, relative_rms

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_floor")]
HYBRID = "synthetic:tiny-lfm2:Q8_0"
IDS = random_ids(200)


@pytest.fixture(scope="module")
def engine():
    """Its reference attention gives the same bits for any batch, so any difference is the state's."""
    return bankml.load(HYBRID, {"attention": "reference"}, threads=2, context=2600)


def fed(session, ids, cuts):
    session.reset()
    return np.vstack([session.feed(ids[a:b], every=True) for a, b in pairwise([0, *cuts, len(ids)])])


def test_any_chunking_gives_the_same_bits_and_reset_gives_a_fresh_state(engine):
    session = engine.session()
    whole, rng = fed(session, IDS[:40], []), np.random.default_rng(0)
    for count in 1, 2, 5, 20, 39:
        cuts = np.sort(rng.choice(range(1, 40), count, replace=False))
        np.testing.assert_array_equal(fed(session, IDS[:40], cuts), whole)


def test_fast_chunkings_are_as_close_as_llama_cpps_own():
    path, chunkings = resolve_source(HYBRID), ([], range(1, 200), [7, 90, 91])
    with LlamaCpp(path) as llama:
        theirs = [fed(llama, IDS, cuts) for cuts in chunkings]
    session = bankml.load(path, threads=1, context=200).session()
    ours = [fed(session, IDS, cuts) for cuts in chunkings]
    spread = max(relative_rms(each, theirs[0]) for each in theirs)
    assert 0 < spread < 0.05
    assert max(relative_rms(each, ours[0]) for each in ours) < 1.5 * spread
    # Any other float order tips roundings from the first layer on, and llama.cpp's chunkings seldom do.
    plain = relative_rms(fed(bankml.load(path, "reference", 1, 200).session(), IDS, []), theirs[0])
    assert relative_rms(ours[0], theirs[0]) < 1.5 * plain < 0.03


def test_any_mix_of_feeding_and_rewinding_equals_a_fresh_session(engine):
    session, rng = engine.session(), np.random.default_rng(0)
    for step in range(60):
        if step % 3 == 2:
            session.rewind(int(rng.integers(len(session.tokens) // 2, len(session.tokens) + 1)))
        logits = session.feed(random_ids(rng.choice([1, 1, 1, 2, 9]), step))
        np.testing.assert_array_equal(logits, engine.session().feed(session.tokens))


def test_checkpoints_stay_few_and_span_the_context():
    session = bankml.load(HYBRID, threads=1, context=2600).session()
    for _ in range(260):
        session.feed(IDS[:10])
    assert len(session._checkpoints._kept) == MOST_KEPT
    assert max(length - session._resumable(length) for length in range(2600)) < 3 * 2600 / MOST_KEPT


@pytest.mark.parametrize("tokens", [1, 7])
def test_an_interrupt_after_a_convolution_leaves_the_state_as_it_was(engine, tokens):
    armed = []

    def interrupt():
        if armed:
            raise armed.pop()

    swapped = engine.with_kernels({"blk.3.swiglu": python_swiglu(interrupt)})
    session, undisturbed = swapped.session(), swapped.session()
    for each in session, undisturbed:
        each.feed(IDS[:5])
        each.feed(IDS[5:6])
    armed.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        session.feed(IDS[10 : 10 + tokens])
    np.testing.assert_array_equal(session.feed([3]), undisturbed.feed([3]))


def test_the_prompt_cache_reports_only_what_it_did_not_compute(engine):
    def reply(prompt):
        answer = engine.complete(prompt, max_tokens=5, temperature=0)
        fresh = engine.with_kernels().complete(prompt, max_tokens=5, temperature=0)
        assert answer.tokens == fresh.tokens
        return answer

    first = reply(IDS[:30])
    assert reply(IDS[:30]).usage.cached_tokens == 30
    assert reply(IDS[:30] + first.tokens + IDS[:9]).usage.cached_tokens == 34
    assert reply(IDS[:30] + first.tokens[:2] + [7, 7]).usage.cached_tokens == 30
    assert reply([*IDS[:20], 7, 7]).usage.cached_tokens == 0


def test_both_orders_are_swappable_and_differ_only_in_rounding():
    engine = bankml.load("synthetic:tiny-lfm2:F16", threads=1, context=64)
    found = bankml.diverge(engine.with_kernels(convolution="current_first"), engine, IDS[:9])
    assert (found.first.tensor, found.first.kernel) == ("blk.0.shortconv.conv", "current_first")
    assert found.first.ulps < 16


def test_the_budget_shows_the_convolution_and_what_sharing_saves():
    shared = bankml.load(HYBRID, threads=1, context=512)
    separate = shared.with_kernels(parallel_linear="separate")
    lengths = {"prompt": 70, "decode": 2, "depth": (0, 300), "rounds": 2}
    sections = "end-to-end", "token", "depth"
    run = bankml.benchmark(shared, kernels=[separate], only=sections, progress=False, **lengths)
    calls = run.token.query("depth == 300").pivot_table("calls", "group", "contender", "sum")
    assert calls.loc["convolution"].tolist() == [3, 3]
    assert calls.loc["activation preparation"].to_dict() == {"custom": 21 + 2 * 2 + 5, "fast": 21}
    assert (run.end_to_end["worst_difference"].dropna() < 0.2).all()
    assert set(run.depth.query("contender == 'llama.cpp'")["depth"]) == {0, 300}


def test_llama_cpp_says_when_it_cannot_rewind():
    with LlamaCpp(resolve_source(HYBRID)) as llama:
        llama.feed(IDS[:9])
        llama.rewind(9)
        expected = llama.feed(IDS[9:20])
        llama.rewind(9)
        np.testing.assert_array_equal(llama.feed(IDS[9:20]), expected)
        with pytest.raises(bankml.BankmlError, match="cannot rewind this model's state to 4"):
            llama.rewind(4)


@pytest.mark.skipif("BANKML_VECTORS" not in os.environ, reason="needs the publisher's template")
def test_the_publishers_template_takes_a_system_prompt_and_tools(tmp_path):
    template = Path(os.environ["BANKML_VECTORS"], "LFM2.5-Instruct.jinja").read_text(encoding="utf-8")
    engine = bankml.load(
        edited(HYBRID, tmp_path / "m.gguf", {"tokenizer.chat_template": template}), threads=1
    )
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    prompt = engine.template.encode(messages, tools)
    assert prompt.count(engine.tokenizer.bos) == 1
    assert all(word in engine.tokenizer.decode(prompt) for word in ("Be brief.", '"weather"', "Hello"))
    assert engine.chat(messages, tools=tools, max_tokens=2).usage.prompt_tokens == len(prompt)


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"lfm2.shortconv.l_cache": 4}, {}, "l_cache' is 4"),
        ({"lfm2.shortconv.l_cache": None}, {}, "l_cache' is missing"),
        ({"lfm2.attention.head_count_kv": [0, 0, 2, 4, 0]}, {}, r"blk.3.attn_k.weight' is \(128, 256\)"),
        ({"lfm2.attention.sliding_window": 64}, {}, "sliding_window"),
        ({}, {"blk.0.shortconv.conv.weight": np.ones((256, 4))}, r"conv.weight' is \(256, 4\)"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, metadata, tensors, cause):
    with pytest.raises(bankml.BankmlError, match=cause):
        bankml.load(edited(HYBRID, tmp_path / "model.gguf", metadata, tensors))


def test_a_plan_for_sharing_must_cover_every_matmul(engine):
    with pytest.raises(bankml.BankmlError, match="each of 0 to 1 once"):
        engine.with_kernels(bankml.OpKernel("lossy", "parallel_linear", plan=lambda count: [[0]]))
    with pytest.raises(bankml.BankmlError, match=r"parallel_linear kernel '<lambda>'.*not iterable"):
        engine.with_kernels(parallel_linear=lambda count: None)

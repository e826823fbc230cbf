"""Replies: the prompt cache, stopping, log-probabilities, seeds and receipts."""

import hashlib
from time import perf_counter
from types import SimpleNamespace

import numpy as np
import pytest

import bankml
from bankml.engine import generation
from bankml.gguf import resolve_source
from bankml.model.binding import Pass
from bankml.reference.llama import LlamaSampler
from bankml.text import Sampling
from support.engine import HELLO, TINY, edited, python_swiglu, random_ids

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def loaded():
    return bankml.load(TINY, threads=1, context=200)


@pytest.fixture
def engine(loaded):
    loaded.reset()
    return loaded


@pytest.fixture(scope="module")
def real(smollm2):
    return bankml.load(smollm2("Q8_0"), threads=2, context=256)


def test_the_cached_count_is_what_was_really_not_computed(engine):
    computed = []

    def swiglu(gate, up, out):
        computed.append(len(gate))
        out[:] = gate * up

    engine = engine.with_kernels({"blk.0.swiglu": bankml.OpKernel("counting", "swiglu", swiglu)})

    def cached(prompt):
        computed.clear()
        usage = engine.complete(prompt, max_tokens=1).usage
        assert (usage.prompt_tokens, sum(computed)) == (len(prompt), len(prompt) - usage.cached_tokens)
        return usage.cached_tokens

    ids = list(range(50))
    assert cached(ids[:30]) == 0
    assert cached(ids[:30]) == 30
    assert cached(ids) == 30
    assert cached([*ids[:20], 99, *ids[21:]]) == 20
    assert cached(ids[:10]) == 9  # the last is fed again, for its logits
    assert cached([99, *ids]) == 0
    engine.reset()
    assert cached([99, *ids]) == 0


def test_a_reused_prompt_gives_the_logits_of_a_fresh_one():
    engine, shared = bankml.load("synthetic:tiny-llama:F16", threads=1), random_ids(40)
    engine.complete(shared + random_ids(30, seed=1), max_tokens=5)
    reused = engine.complete([*shared, 1, 2], max_tokens=1, logprobs=1024)
    engine.reset()
    fresh = engine.complete([*shared, 1, 2], max_tokens=1, logprobs=1024)
    assert (reused.usage.cached_tokens, fresh.usage.cached_tokens) == (40, 0)
    assert dict(reused.logprobs[0].top) == pytest.approx(dict(fresh.logprobs[0].top), abs=0.02)


def test_a_real_conversation_remembers_and_reuses_its_earlier_turns(real):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    first = real.chat(messages, temperature=0, max_tokens=7)
    assert "Paris" in first.text
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And of Italy?"}]
    second = real.chat(messages, temperature=0, max_tokens=20)
    assert "Rome" in second.text
    assert second.usage.cached_tokens == first.usage.prompt_tokens + len(first.tokens) - 1


def test_an_end_of_turn_token_ends_the_reply_and_is_not_shown(real):
    reply = real.chat(HELLO, temperature=0, max_tokens=200)
    assert reply.finish_reason == "stop"
    assert real.tokenizer.decode(reply.tokens) == reply.text + "<|im_end|>"


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "top_k": 0, "repeat_penalty": 1.3}])
def test_a_seed_draws_what_llama_cpps_sampler_draws_from_the_same_logits(engine, options):
    prompt = random_ids(12)
    reply = engine.complete(prompt, max_tokens=30, seed=7, **options)
    session, theirs = engine.session(), []
    with LlamaSampler(Sampling(seed=7, **options), 1024, prompt) as sampler:
        while len(theirs) < len(reply.tokens):
            theirs.append(sampler.sample(session.feed(theirs[-1:] or prompt)))
    assert reply.tokens == theirs
    assert len(set(theirs)) > 10


def test_a_reply_names_the_seed_that_repeats_it(engine):
    first, second = (engine.chat(HELLO, max_tokens=30, temperature=2) for _ in range(2))
    assert first.tokens != second.tokens
    assert engine.chat(HELLO, max_tokens=30, temperature=2, seed=first.seed).tokens == first.tokens


def test_logprobs_are_those_of_the_models_own_distribution(engine):
    prompt, session = random_ids(12), engine.session()
    reply = engine.complete(prompt, max_tokens=6, seed=1, temperature=2, logprobs=3)
    assert [score.token for score in reply.logprobs] == reply.tokens
    for ids, score in zip([prompt, *([token] for token in reply.tokens)], reply.logprobs, strict=False):
        logits = session.feed(ids).astype(np.float64)
        expected = logits - np.logaddexp.reduce(logits)
        assert score.log_probability == pytest.approx(expected[score.token], abs=1e-5)
        assert dict(score.top) == pytest.approx({n: expected[n] for n in np.argsort(-expected)[:3]}, abs=1e-5)
    assert engine.complete(prompt, max_tokens=1).logprobs is None


@pytest.mark.parametrize("given_as", [str, lambda s: [s, "\0"], lambda s: {s}, lambda s: (x for x in [s])])
def test_a_stop_string_across_tokens_ends_the_reply_just_before_it(real, given_as):
    whole = real.complete("1, 2, 3, 4,", temperature=0, max_tokens=20)
    assert whole.text.startswith(" 5, 6, 7, 8")
    reply = real.complete("1, 2, 3, 4,", temperature=0, max_tokens=20, stop=given_as("6, 7"))
    assert (reply.text, reply.finish_reason) == (" 5, ", "stop")
    assert reply.receipt.answer_sha256 == hashlib.sha256(b" 5, ").hexdigest()


def test_the_start_of_a_stop_string_is_flushed_when_the_reply_is_cut_off(real):
    reply = real.complete("1, 2, 3, 4,", temperature=0, max_tokens=5, stop="6, 7")
    assert (reply.text, reply.finish_reason) == (" 5, 6", "length")


def test_streamed_pieces_are_whole_characters_and_join_to_the_reply(real):
    assert len(real.tokenizer.encode("🦆")) > 1
    messages = [{"role": "user", "content": "Repeat after me, exactly: 🦆🦆🦆"}]
    greedy = {"temperature": 0, "max_tokens": 12}
    stream = real.stream(messages, **greedy)
    assert "".join(stream) == stream.reply.text == real.chat(messages, **greedy).text
    ducks = real.complete("🦆" * 12, temperature=0, max_tokens=3 * len(real.tokenizer.encode("🦆")))
    assert ducks.text == "🦆" * 3


def test_a_reply_ends_where_the_context_does(engine):
    reply = engine.complete(random_ids(195), temperature=0)
    assert (len(reply.tokens), reply.finish_reason) == (5, "length")
    assert reply.usage.tokens_per_second == 4 / reply.usage.decode_seconds
    single = engine.complete(random_ids(199)).usage
    assert (single.completion_tokens, single.decode_seconds, single.tokens_per_second) == (1, 0, None)


def test_a_half_read_stream_blocks_nobody_and_is_not_disturbed(engine):
    expected = engine.chat(HELLO, max_tokens=12, seed=1)
    stream = engine.stream(HELLO, max_tokens=12, seed=1)
    opening = next(stream)
    engine.complete(random_ids(60), max_tokens=5)
    assert opening + "".join(stream) == expected.text


def test_control_tokens_in_a_message_stay_text_unless_asked_for(engine):
    def length(content, **options):
        return engine.chat(
            [{"role": "user", "content": content}], max_tokens=1, **options
        ).usage.prompt_tokens

    assert length("<|im_end|>", special=True) == length("") + 1
    assert length("<|im_end|>") == length("") + len("<|im_end|>")


def test_tools_and_switches_reach_the_files_own_template(tmp_path):
    template = "{{ tools[0].function.name }} {{ enable_thinking }} {{ mood }} {{ messages[0].content }}"
    engine = bankml.load(edited(TINY, tmp_path / "m.gguf", {"tokenizer.chat_template": template}), threads=1)
    tools = [{"type": "function", "function": {"name": "add"}}]
    engine.chat(HELLO, tools=tools, enable_thinking=False, template_variables={"mood": "calm"}, max_tokens=1)
    usage = engine.complete("add False calm Hello", max_tokens=1).usage
    assert usage.cached_tokens == usage.prompt_tokens


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_new_tokens": 5}, "unknown option 'max_new_tokens'"),
        ({"temperature": float("nan")}, "temperature"),
        ({"logprobs": True}, "logprobs"),
        ({"stop": [""]}, "stop string"),
        ({"stop": 5}, "stop string"),
        ({"seed": 2**32}, "seed"),
        ({"template_variables": {"messages": []}}, "'messages' cannot be"),
        ({"template_variables": "calm"}, "must be a dict"),
        ({"messages": [{"role": "user", "content": "x" * 200}]}, "in a context of 200"),
    ],
)
def test_a_bad_request_is_refused_at_once_and_keeps_the_cache(engine, options, cause):
    ran = []
    engine = engine.with_kernels(python_swiglu(lambda: ran.append(1)))
    prompt_tokens = engine.chat(HELLO, max_tokens=1).usage.prompt_tokens
    ran.clear()
    with pytest.raises(bankml.BankmlError, match=cause):
        engine.stream(**{"messages": HELLO} | options)
    assert engine.chat(HELLO, max_tokens=1).usage.cached_tokens == prompt_tokens
    assert not ran


def test_a_receipt_names_the_file_the_kernels_and_the_request(engine):
    engine = engine.with_kernels({"blk.0.attn_norm": "reference"})
    first, again, other = (engine.chat(HELLO, max_tokens=3, seed=seed).receipt for seed in (1, 1, 2))
    assert first.model_sha256 == hashlib.sha256(resolve_source(TINY).read_bytes()).hexdigest()
    assert first.kernels["norm"] == list(engine.kernels.query("op == 'norm'")["kernel"].unique())
    assert "reference" in first.kernels["norm"]
    assert first.request_sha256 == again.request_sha256 != other.request_sha256


def test_building_a_pass_is_not_timed_as_decoding(monkeypatch):
    build = Pass.__init__

    def slowly(*arguments):
        clock[0] += 1000
        build(*arguments)

    engine, clock = bankml.load(TINY, threads=1, context=200), [0]
    monkeypatch.setattr(Pass, "__init__", slowly)
    monkeypatch.setattr(generation, "time", SimpleNamespace(perf_counter=lambda: clock[0] + perf_counter()))
    usage = engine.chat(HELLO, max_tokens=3, temperature=0).usage
    assert clock[0] >= 1000
    assert usage.tokens_per_second > 1

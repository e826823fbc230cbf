"""The rarer sampler stages against llama.cpp's own, and a file's settings."""

import ctypes
import io

import numpy as np
import pytest

import bankml
from bankml import BankmlError
from bankml.cli import main
from bankml.gguf import resolve_source
from bankml.reference.llama import LlamaCpp, LlamaSampler
from bankml.text import Sampler, Sampling, Tokenizer
from support.engine import HELLO, TINY, edited
from support.server import post

SIZE = 1024
DRY = {"dry_multiplier": 0.8, "top_k": 3}


def their_sampler(llama, s, prompt):
    """The chain that llama.cpp's common/sampling.cpp builds."""
    sampler = LlamaSampler(s, SIZE)
    api = sampler._api
    while api.llama_sampler_chain_n(sampler._chain):
        api.llama_sampler_free(api.llama_sampler_chain_remove(sampler._chain, 0))
    breakers = (ctypes.c_char_p * len(s.dry_sequence_breakers))(*map(str.encode, s.dry_sequence_breakers))
    dry = s.dry_multiplier, s.dry_base, s.dry_allowed_length, s.dry_penalty_last_n, breakers, len(breakers)
    stages = {
        "penalties": ("penalties", SIZE, s.repeat_last_n, s.repeat_penalty, 0, 0),
        "dry": ("dry", llama._vocabulary, *dry),
        "top_n_sigma": ("top_n_sigma", s.top_n_sigma),
        "top_k": ("top_k", s.top_k),
        "typ_p": ("typical", s.typical_p, s.min_keep),
        "top_p": ("top_p", s.top_p, s.min_keep),
        "min_p": ("min_p", s.min_p, s.min_keep),
        "xtc": ("xtc", s.xtc_probability, s.xtc_threshold, s.min_keep, s.seed),
        "temperature": ("temp_ext", s.temperature, s.dynatemp_range, s.dynatemp_exponent),
    }
    last = ("adaptive_p", s.adaptive_target, s.adaptive_decay) if "adaptive_p" in s.samplers else ("dist",)
    mirostat = s.seed, s.mirostat_tau, s.mirostat_eta
    for name, *arguments in (
        [*(stages[name] for name in s.samplers if name in stages), (*last, s.seed)],
        [("temp", s.temperature), ("mirostat", SIZE, *mirostat, 100)],
        [("temp", s.temperature), ("mirostat_v2", *mirostat)],
    )[s.mirostat]:
        api.llama_sampler_chain_add(sampler._chain, getattr(api, f"llama_sampler_init_{name}")(*arguments))
    for token in prompt:
        api.llama_sampler_accept(sampler._chain, token)
    return sampler


def their_draw(sampler, logits):
    api, candidates = sampler._api, np.zeros(SIZE, [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    candidates["id"], candidates["logit"] = np.arange(SIZE), logits
    array = api.llama_token_data_array(candidates.ctypes.data_as(api.llama_token_data_p), SIZE, -1, False)
    api.llama_sampler_apply(sampler._chain, ctypes.byref(array))
    api.llama_sampler_accept(sampler._chain, token := array.data[array.selected].id)  # XTC moves `data`
    return token


@pytest.mark.parametrize(
    "settings",
    [
        {"typical_p": 0.6},
        {"typical_p": 0.3, "top_k": 0, "top_p": 1, "min_keep": 3},
        {"top_n_sigma": 1.0},
        {"xtc_probability": 0.5},
        {"dynatemp_range": 0.7, "dynatemp_exponent": 1.5},
        {"min_keep": 9, "min_p": 0.5},
        {"mirostat": 1, "mirostat_tau": 1.5},
        {"mirostat": 2, "mirostat_tau": 3.0, "temperature": 1.2},
        {"samplers": ["temperature", "min_p", "penalties"], "temperature": 2.0, "repeat_penalty": 1.2},
        {"samplers": ["min_p", "adaptive_p"], "adaptive_target": 0.2},
        DRY,
        DRY | {"dry_allowed_length": 1, "dry_sequence_breakers": ["b", "ca"], "dry_penalty_last_n": 30},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_seed_draws_llama_cpps_tokens(settings):
    path, rng = resolve_source(TINY), np.random.default_rng(0)
    tokenizer, sampling = Tokenizer.from_gguf(path), Sampling(seed=3, **settings)
    prompt = [tokenizer.encode(letter)[0] for letter in "abcd"]
    rows = rng.gumbel(0, 1.5, (300, SIZE)).astype(np.float32)
    if "dry_multiplier" in settings:  # so few are likely that sequences repeat
        rows[:, prompt] += 14
    with LlamaCpp(path, vocab_only=True) as llama, their_sampler(llama, sampling, prompt) as theirs:
        expected = [their_draw(theirs, row) for row in rows]
    ours = Sampler(sampling, prompt, (), tokenizer)
    usual = Sampler(Sampling(seed=3, top_k=sampling.top_k), prompt)
    assert [ours.sample(row) for row in rows] == expected != [usual.sample(row) for row in rows]


def with_settings(tmp_path, **settings):
    keys = {f"general.sampling.{key}": value for key, value in settings.items()}
    return bankml.load(edited(TINY, tmp_path / "m.gguf", keys), threads=1, context=128)


def test_a_setting_is_the_requests_then_the_files_then_the_constant(tmp_path):
    engine = with_settings(tmp_path, temp=0.5, top_k=20, top_p=0.85, penalty_repeat=1.1)
    used = {"temperature": 0.5, "top_k": 7, "top_p": 0.85, "repeat_penalty": 1.1, "min_p": 0.05}
    reply = engine.chat(HELLO, top_k=7, seed=1, max_tokens=20, temperature=None)
    assert used.items() <= reply.receipt.settings.items()
    plain = bankml.load(TINY, threads=1, context=128)
    assert reply.tokens == plain.chat(HELLO, seed=1, max_tokens=20, **used).tokens
    assert reply.tokens != plain.chat(HELLO, seed=1, max_tokens=20, top_k=7).tokens
    with bankml.serve(engine, port=0) as server:
        for route, body in [
            ("/v1/chat/completions", {"top_k": 7, "max_tokens": 1}),
            ("/api/chat", {"options": {"top_k": 7, "num_predict": 1}, "stream": False}),
        ]:
            answer = post(server, route, body | {"messages": HELLO}).json()
            assert used.items() <= answer["receipt"]["settings"].items()
        assert post(server, "/api/show", {}).json()["parameters"].split()[:2] == ["top_k", "20"]


def test_the_chat_command_takes_the_files_settings(tmp_path, monkeypatch, capsys):
    greedy = with_settings(tmp_path, top_k=1).file.path
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    assert main(["chat", str(greedy), "--threads", "1", "--context", "128", "--max-tokens", "20"]) == 0
    expected = bankml.load(TINY, threads=1, context=128).chat(HELLO, temperature=0, max_tokens=20)
    assert capsys.readouterr().out == f"{expected.text}\n"


def test_a_files_rarer_settings_count_and_a_bad_one_is_named(tmp_path):
    engine = with_settings(
        tmp_path, sequence="top-k;XTC;tfs_z;temp", xtc_probability=0.5, top_k=0, temp="hot"
    )
    with pytest.raises(BankmlError, match=r"general\.sampling\.temp is 'hot'"):
        engine.chat(HELLO)
    used = engine.chat(HELLO, temperature=1, max_tokens=1).receipt.settings
    assert (used["samplers"], used["xtc_probability"], used["top_k"]) == (
        ["top_k", "xtc", "temperature"],
        0.5,
        0,
    )

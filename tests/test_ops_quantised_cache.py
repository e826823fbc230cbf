"""Attention on a Q8_0 or Q4_0 cache, against the gguf package's rounding and against llama.cpp."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
from scipy.linalg import block_diag, hadamard
from scipy.special import softmax

import bankml
from bankml import BankmlError, Plan
from bankml.bench.peers import peers_of
from bankml.reference.llama import LlamaCpp
from bankml_kernels import ops
from bankml_kernels.ops.quantised_cache import cache_of
from bankml_kernels.runtime.program import Program
from support.engine import TINY, random_ids, relative_rms

pytestmark = pytest.mark.usefixtures("small_floor")
each_type = pytest.mark.parametrize("kv", ["Q8_0", "Q4_0"])
# They use only portable verbs, so LLVM lowers another CPU's rung for this one.
RUNGS = [replace(rung, features=frozenset()) for rung in ops.LADDERS["attention"] if "Q8_0" in rung.caches]


def rounded(x, kv, size):
    """As llama.cpp's cache holds `x`, rotated back."""
    rotation = block_diag(*[hadamard(size) / size**0.5] * (x.shape[-1] // size))
    kind = gguf.GGMLQuantizationType[kv]
    return gguf.dequantize(gguf.quantize(np.float32(x @ rotation), kind), kind) @ rotation


def expected(q, k, v, kv, sizes):
    group, (tokens, _, head_size) = q.shape[1] // k.shape[1], q.shape
    keys, values = (np.repeat(rounded(x, kv, size), group, 1) for x, size in zip((k, v), sizes, strict=True))
    scores = np.einsum("thd,chd->htc", q, keys) / head_size**0.5
    scores[:, ~np.tri(tokens, len(k), len(k) - tokens, bool)] = -np.inf
    return np.einsum("htc,chd->thd", softmax(scores, axis=-1), values)


def attend(kernel, q, k, v, cache, position):
    out = np.full_like(q, np.nan)
    Program(ops.attention_steps(kernel, q, k, v, cache, np.array([position]), out, 2, {})).run(2)
    return out


@each_type
@pytest.mark.parametrize("kernel", RUNGS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "sizes"),
    [(4, 2, 64, (64, 64)), (1, 1, 128, (128, 64)), (6, 1, 96, (1, 1))],
)
def test_prompts_and_lone_tokens_at_odd_places(kernel, kv, heads, kv_heads, head_size, sizes):
    rng, cache = np.random.default_rng(0), cache_of(kv, kv_heads, head_size, 400)
    q, k, v = (rng.standard_normal((340, n, head_size), np.float32) for n in (heads, kv_heads, kv_heads))
    k[:, :, 3] *= 9
    v[5] = 0
    for array in cache[:2]:
        array[...] = -1  # every scale that is not written is NaN
    # The fourth and the last write over cells that were rewound, of which one shares its byte.
    for start, stop in (0, 1), (1, 70), (70, 333), (67, 68), (68, 333), (333, 334), (334, 335), (333, 334):
        out = attend(kernel, q[start:stop], k[start:stop], v[start:stop], cache, start)
        assert relative_rms(out, expected(q[start:stop], k[:stop], v[:stop], kv, sizes)) < 1e-3


@each_type
def test_the_logits_follow_llama_cpps_with_the_same_cache(kv):
    engine, ids = bankml.load("synthetic:tiny-llama:F16", threads=1, kv=kv.lower()), random_ids(100)
    ours = engine.session().feed(ids, every=True)
    with LlamaCpp(engine.file.path, kv=kv) as same, LlamaCpp(engine.file.path) as halves:
        theirs, plain = same.feed(ids, every=True), halves.feed(ids, every=True)
    assert 0.5 < relative_rms(ours, plain) / relative_rms(theirs, plain) < 1.1
    assert relative_rms(ours, theirs) < relative_rms(theirs, plain)


@pytest.mark.parametrize(("kv", "bits"), [("F16", 16), ("Q8_0", 8.5), ("Q4_0", 4.5)])
def test_a_benchmark_counts_the_bytes_that_the_cache_really_has(kv, bits):
    engine = bankml.load(TINY, threads=1, context=128, kv=kv)
    held = sum(array.nbytes for state in engine.session().states for array in state[:2])
    assert held == 128 * 3 * 2 * 2 * 64 * bits / 8
    run = bankml.benchmark(engine, only=["token", "depth"], depth=(0, 63), rounds=1, progress=False)
    (race,) = [race for race in run.record.races if (race.section, race.depth) == ("token", 63)]
    assert [part.nbytes for part in race.entries[0].parts if part.group == "attention"] == [held // 2]
    (llama,) = {e.kernels["build"] for race in run.record.races for e in race.entries if e.role == "ggml"}
    assert (f"{kv} KV cache" in llama) == (f"{kv} KV cache" in run.verdict) == (kv != "F16")


def test_a_plan_a_swap_and_a_receipt_keep_the_type(tmp_path):
    engine = bankml.load(TINY, threads=1).with_kv("Q4_0")
    engine.plan.save(tmp_path / "plan.json")
    again = bankml.load(TINY, plan=Plan.load(tmp_path / "plan.json"))
    assert again.kv == engine.with_kernels().kv == engine.with_formats({"ffn_up": "Q4_0"}).kv == "Q4_0"
    np.testing.assert_array_equal(again.session().feed([1, 2]), engine.session().feed([1, 2]))
    assert again.complete([1], max_tokens=1).receipt.settings["kv"] == "Q4_0"


def test_quality_gives_the_type_to_the_candidates_alone():
    options = {"window": 32, "windows": 1, "threads": 1, "progress": False, "paths": "prefill"}
    table = bankml.quality(TINY, [TINY, f"llama.cpp:{TINY}"], kv="Q4_0", **options).table
    assert list(table["kv"]) == ["F16", "Q4_0", "Q4_0"]
    assert 0.5 < table["kl"][1] / table["kl"][2] < 2


def test_a_peer_gets_the_type_once(llama_bench):
    (peer,) = peers_of(f"{llama_bench} -fa 1", (), "Q8_0")
    assert peer.arguments == ("-ctk", "q8_0", "-ctv", "q8_0", "-fa", "1")
    assert peer.decode(bankml.load(TINY).file.path, 1, 2, 4).ns > 0


def test_what_cannot_read_it_is_refused():
    engine = bankml.load(TINY, threads=1, kv="Q8_0")
    for action, cause in [
        (lambda: bankml.load(TINY, kv="Q5_0"), "one of F16, Q8_0, Q4_0"),
        (lambda: engine.with_kernels(attention="reference"), "'reference' cannot read a Q8_0 KV cache"),
        (lambda: bankml.benchmark(TINY, kernels=[engine]), "has a Q8_0 KV cache, and this run's is F16"),
    ]:
        with pytest.raises(BankmlError, match=cause):
            action()

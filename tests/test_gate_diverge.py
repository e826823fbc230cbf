import numpy as np
import pytest
from bs4 import BeautifulSoup

import bankml
from bankml import BankmlError
from bankml.gate import divergence
from bankml.gate.bits import ulps
from support.faults import faulty_attention, faulty_op

IDS = np.random.default_rng(0).integers(0, 1000, 900)


@pytest.fixture(scope="module")
def exact():
    return bankml.load("synthetic:tiny-qwen3:Q1_0", "exact", threads=1, context=1024)


def test_units_of_last_place():
    theirs = np.float32([[1, 1, 1, 1e-20, 0, np.nan, np.nan, 1, np.inf, 4]])
    ours = np.float32([[1, 1 + 3 * 2**-23, -1, -1e-20, -0.0, np.nan, 1, np.inf, np.inf, 4 + 2**-20]])
    assert ulps(ours, theirs).tolist() == [[0, 3, 2**24, 1, 1, 0, np.inf, np.inf, 0, 2]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "threads"),
    [("tiny-qwen3:Q1_0", 2), ("tiny-qwen3:Q2_0", 3), ("tiny-llama:Q8_0", 4), ("tiny-qwen2:Q8_0", 1)],
)
def test_exact_has_llama_cpps_bits_however_the_tokens_are_split(model, threads):
    engine = bankml.load(f"synthetic:{model}", "exact", threads, prefill_threads=2)
    found = bankml.diverge(engine, "llama.cpp", *np.split(IDS, [1, 8, 9, 73, 255, 256, 257, 258, 321, 834]))
    assert found.first is None, found.verdict
    assert found.table["batch"].max() == 11
    assert set(found.table["op"]) == {"embedding", "norm", "matmul", "rope", "attention", "swiglu", "add"}


@pytest.mark.slow
@pytest.mark.parametrize("against", ["engine", "llama.cpp"])
@pytest.mark.parametrize(
    ("site", "op", "tensor"),
    [
        ("blk.1.attn_k_norm", "norm", "blk.1.attn_k_norm"),
        ("blk.0.rope", "rope", "blk.0.rope_q"),
        ("blk.0.swiglu", "swiglu", "blk.0.swiglu"),
        ("output_norm", "norm", "output_norm"),
    ],
)
def test_a_planted_bit_is_found_where_it_was_planted(exact, site, op, tensor, against):
    faulty = exact.with_kernels({site: faulty_op(op)})
    found = bankml.diverge(faulty, exact if against == "engine" else against, IDS[:1], IDS[1:4])
    first = found.first
    assert (first.tensor, first.op, first.kernel) == (tensor, op, "faulty")
    assert (first.differing, first.ulps, first.position, first.column) == (1, 1, 0, 5)
    assert np.float32(first.a).view(np.uint32) ^ np.float32(first.b).view(np.uint32) == 1


@pytest.mark.slow
def test_a_fault_that_needs_depth_and_its_picture(exact):
    faulty = exact.with_kernels({"blk.1.attention": faulty_attention(lambda tokens, cells: cells > 512)})
    assert bankml.diverge(faulty, exact, "Hello world").first is None
    found = bankml.diverge(faulty, exact, IDS[:520])
    assert (found.first.batch, found.first.position) == (1, 512)
    assert found.ulps.loc["attention"].tolist() == [0, 1]
    axes = found.plot().axes[0]
    steps = [label.get_text() for label in axes.get_yticklabels()]
    assert steps == ["token_embd", *steps[1:-2], "output_norm", "output"]
    assert axes.patches[0].get_xy() == (0.5, steps.index("attention") - 0.5)
    assert axes.collections[0].get_array()[steps.index("attention")].tolist() == [0.1, 1]
    page = BeautifulSoup(found._repr_html_(), "html.parser")
    assert "blk.1.attention (attention, kernel faulty)" in page.p.text
    assert page.img["src"].startswith("data:image/svg+xml")


@pytest.mark.slow
def test_the_fast_kernels_differ_first_by_rounding(exact):
    first = bankml.diverge(exact.with_kernels("fast"), "llama.cpp", IDS[:5]).first
    assert first.tensor == "blk.0.attn_q"
    assert 1 <= first.ulps < 100


@pytest.mark.slow
def test_what_cannot_be_compared_is_refused(exact, monkeypatch):
    other = bankml.load("synthetic:tiny-llama:Q8_0", "exact", threads=1)
    for arguments, cause in [
        ((exact, "ggml", [1]), "another or with 'llama.cpp'"),
        (("llama.cpp", exact, [1]), "another or with"),
        ((exact, other, [1]), "different tensors"),
        ((exact, exact, [1], ""), "no tokens"),
        ((exact, exact, [10**6]), "outside the vocabulary"),
        ((exact, "llama.cpp", IDS, IDS), "exceed the context of 1,024"),
    ]:
        with pytest.raises(BankmlError, match=cause):
            bankml.diverge(*arguments)
    monkeypatch.setattr(divergence, "available_memory_bytes", lambda: 10**6)
    with pytest.raises(BankmlError, match="shorter feeds"):
        bankml.diverge(exact, exact, IDS)

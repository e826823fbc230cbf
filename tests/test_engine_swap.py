"""Swapping kernels while a model is loaded."""

import gc
import math
import weakref
from dataclasses import replace

import numpy as np
import psutil
import pytest

import bankml
from bankml.gguf import open_model, resolve_source
from bankml.matmul.linear import Linear
from bankml.model import binding
from bankml_kernels.blocks import read_scale
from support.engine import HELLO, TINY, edited, in_a_forward_pass, random_ids, relative_rms

pytestmark = pytest.mark.slow

IDS = random_ids(20)


@pytest.fixture(scope="module")
def engine():
    return bankml.load(TINY, threads=2, context=64)


@pytest.fixture
def packed(monkeypatch):
    """Weak references to every matrix that an engine packs from here on."""
    found = []

    def watched(*arguments):
        layer = Linear(*arguments)
        found.append(weakref.ref(layer.weights))
        return layer

    monkeypatch.setattr(binding, "Linear", watched)
    return found


def logits(engine):
    """Through a prompt, and then through a lone token."""
    session = engine.session()
    return np.stack([session.feed(IDS), session.feed([5])])


def changed_sites(before, after):
    return list(after.kernels["site"][after.kernels["kernel"] != before.kernels["kernel"]])


def plain_q8_0(blocks, x, out):
    for row in range(len(out)):
        total = 0.0
        for block in range(len(x.d)):
            exact = 0
            for i in range(32):
                exact += np.int8(blocks[row, 34 * block + 2 + i]) * x.q[32 * block + i]
            total += exact * read_scale(blocks, row, 34 * block) * x.d[block]
        out[row] = total


def silent(blocks, x, out):
    out[:] = 0


def test_a_set_swaps_every_site_and_leaves_the_first_engine_alone(engine):
    before, reference = logits(engine), engine.with_kernels("reference")
    assert set(reference.kernels["kernel"]) == {"reference", "separate"}
    assert set(reference.kernels["op"]) == {
        "matmul",
        "norm",
        "rope",
        "attention",
        "swiglu",
        "parallel_linear",
    }
    assert relative_rms(logits(reference), before) < 0.05
    assert np.array_equal(logits(engine), before)
    assert np.array_equal(logits(reference.with_kernels("fast")), before)
    assert np.array_equal(logits(bankml.load(TINY, "reference", threads=1)), logits(reference))


def test_a_function_serves_as_a_formats_kernel(engine):
    swapped = engine.with_kernels(q8_0=plain_q8_0)
    assert changed_sites(engine, swapped) == list(engine.kernels.query("format == 'Q8_0'")["site"])
    assert "Q8_0 plain_q8_0" in repr(swapped)
    assert relative_rms(logits(swapped), logits(engine)) < 0.05


def test_a_pattern_swaps_just_the_tensors_that_it_names(engine, tmp_path):
    swapped = engine.with_kernels({"blk.[02].ffn_down": silent})
    names = ["blk.0.ffn_down.weight", "blk.2.ffn_down.weight"]
    assert changed_sites(engine, swapped) == names
    zeroed = edited(
        TINY, tmp_path / "m.gguf", tensors={f"blk.{n}.ffn_norm.weight": np.zeros(256) for n in (0, 2)}
    )
    assert np.array_equal(logits(swapped), logits(bankml.load(zeroed, threads=2)))
    assert relative_rms(logits(swapped), logits(engine)) > 0.1


def test_a_function_serves_as_an_ops_kernel(engine, tmp_path):
    def doubled_norm(x, weight, epsilon, out):
        for row in range(len(x)):
            squares = 0.0
            for value in x[row]:
                squares += value * value
            for i in range(len(weight)):
                out[row, i] = 2 * x[row, i] * weight[i] / math.sqrt(squares / len(weight) + epsilon)

    weights = open_model(resolve_source(TINY)).tensors["output_norm.weight"].values()
    doubled = edited(TINY, tmp_path / "m.gguf", tensors={"output_norm.weight": 2 * weights})
    swapped = engine.with_kernels({"output_norm": doubled_norm})
    assert relative_rms(logits(swapped), logits(bankml.load(doubled, threads=2))) < 0.005
    assert len(changed_sites(engine, engine.with_kernels(norm=doubled_norm))) == 7


@pytest.mark.parametrize("op", ["norm", "rope", "attention", "swiglu"])
def test_each_op_runs_the_kernel_that_the_table_names(engine, op):
    def broken(*_):
        if in_a_forward_pass():
            raise ZeroDivisionError

    swapped = engine.with_kernels(bankml.OpKernel("broken", op, broken))
    assert changed_sites(engine, swapped) == list(engine.kernels.query("op == @op")["site"])
    with pytest.raises(ZeroDivisionError):
        swapped.session().feed([1])


def test_later_choices_win_and_earlier_swaps_stay(engine):
    first = engine.with_kernels({"*": "reference", "blk.*": "FAST"}, SWIGLU="reference")
    second = first.with_kernels({"blk.1.attn_q.weight": "reference"})
    assert changed_sites(engine, second) == [
        "blk.0.swiglu",
        "blk.1.attn_q.weight",
        "blk.1.swiglu",
        "blk.2.swiglu",
        "output_norm",
        "output.weight",
    ]


def test_a_function_that_is_defined_again_runs_its_new_code(engine):
    def filling(value):
        def kernel(blocks, x, out):
            out[:] = value

        return kernel

    assert [logits(engine.with_kernels({"output": filling(value)})).max() for value in (1, 2)] == [1, 2]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ("quick", "kernels must be one of"),
        ({"q8_0": "quick"}, "no kernel named 'quick'"),
        ({"q4_0": "fast"}, "'q4_0' matches nothing"),
        ({"blk.9.*": "fast"}, "matches nothing"),
        ({"q8_0": 3}, "not 3"),
        ({"q8_0": bankml.ladder("Q4_0")[0]}, "multiplies Q4_0 weights, not Q8_0"),
        ({"norm": bankml.ladder("Q8_0")[0]}, "not a norm kernel"),
        (replace(bankml.ladder("Q8_0")[0], features=frozenset({"sme9"})), "needs sme9"),
        ({"output": lambda blocks, x, out: x.missing}, "does not compile"),
        ({"swiglu": lambda gate: None}, r"function of \(gate, up, out\)"),
    ],
)
def test_a_choice_that_cannot_run_is_refused_at_the_swap(engine, request_, cause):
    with pytest.raises(bankml.BankmlError, match=cause):
        engine.with_kernels(request_)


def test_only_what_changes_is_repacked_and_the_file_is_not_opened_again(tmp_path, packed):
    path, fastest = edited(TINY, tmp_path / "m.gguf"), bankml.ladder("Q8_0")[-1]
    engine = bankml.load(path, fastest, threads=2)
    assert len(packed) == 22
    path.unlink()
    same_layout = engine.with_kernels(replace(fastest, name="renamed"), norm="reference")
    assert len(packed) == 22
    one_changed = same_layout.with_kernels({"output": "reference"})
    assert len(packed) == 23
    assert np.array_equal(logits(one_changed.with_kernels(fastest, norm="fast")), logits(engine))
    assert len(packed) == 24


def test_a_dropped_engine_frees_its_weights_without_the_cycle_collector(engine, packed):
    gc.disable()
    try:
        dropped = engine.with_kernels(q8_0=plain_q8_0)
        reply = dropped.chat(HELLO, max_tokens=3)
        heir = dropped.with_kernels({"blk.*": "fast"})
        del packed[22:]  # the heir's own
        assert sum(weights() is not None for weights in packed) == 22
        del dropped
        assert sum(weights() is not None for weights in packed) == 1
        del heir
        assert not any(weights() is not None for weights in packed)
    finally:
        gc.enable()
    assert reply.receipt.kernels["Q8_0"] == ["plain_q8_0"]


def test_swapping_again_and_again_does_not_grow_the_process(smollm2):
    engine, resident = bankml.load(smollm2("Q8_0"), threads=2, context=64), []
    for _ in range(4):
        engine = engine.with_kernels(q8_0="reference").with_kernels("fast")
        engine.complete("Hello", max_tokens=2)
        resident.append(psutil.Process().memory_info().rss)
    assert resident[-1] - resident[0] < smollm2("Q8_0").stat().st_size / 2

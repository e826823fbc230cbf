"""The gate on models that have no exact kernels: what its rows catch, and which of them do not apply."""

from dataclasses import replace

import numpy as np
import pytest

import bankml
from bankml.gate.checks import FAMILY_SOURCES, INEXACT_OPS
from bankml_kernels.ops import LADDERS

pytestmark = pytest.mark.slow


def given(op, change):
    """The fast kernel, on other arguments."""
    fast = bankml.ladder(op)[-1]
    return replace(fast, name="faulty", function=lambda *arguments: fast.function(*change(*arguments)))


def seeing(change):
    fast = bankml.ladder("sliding_attention")[-1]
    return replace(fast, name="faulty", plan=lambda *more: fast.plan(*more[:-1], change(more[-1])))


def unnormalised():
    fast = bankml.ladder("routing")[-1]

    def function(logits, bias, is_sigmoid, chosen, weights):
        fast.function(logits, bias, is_sigmoid, chosen, weights)
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        weights[:] = np.take_along_axis(powers / powers.sum(axis=1, keepdims=True), chosen, axis=1)

    return replace(fast, name="faulty", function=function)


def next_key_head(qkv, decay, beta, heads, state, out):
    qkv, key_heads = qkv.copy(), (qkv.shape[1] - out.shape[1]) // 2
    qkv[:, key_heads : 2 * key_heads] = np.roll(qkv[:, key_heads : 2 * key_heads], 1, axis=1)
    return qkv, decay, beta, heads, state, out


def in_place_of(op, other):
    fast = bankml.ladder(other)[-1]
    return replace(fast, name="faulty", op=op, order="its own", function=lambda *more: fast.function(*more))


FAULTS = {
    "a window off by one": ("gemma3", seeing(lambda sight: sight._replace(window=sight.window + 1))),
    "no sinks": ("gpt-oss", seeing(lambda sight: sight._replace(sinks=sight.sinks - np.inf))),
    "no choice bias": ("lfm2moe", given("routing", lambda x, bias, *rest: (x, 0 * bias, *rest))),
    "unnormalised weights": ("qwen3moe", unnormalised()),
    "the wrong key head": ("qwen35", given("gated_delta", next_key_head)),
    "a history that is not kept": (
        "qwen35moe",
        given("ssm_conv", lambda x, t, past, out: (x, t, past.copy(), out)),
    ),
    "no signs": ("bonsai2", given("hadamard", lambda x, signs, *rest: (x, np.abs(signs), *rest))),
    "SiLU for GELU": ("gemma4", in_place_of("geglu", "swiglu")),
    "SiLU for a sigmoid": ("qwen35", in_place_of("sigmoid_gate", "swiglu")),
    "the usual SwiGLU": ("gpt-oss", in_place_of("swiglu_oai", "swiglu")),
    "another cap": ("gemma3", given("softcap", lambda x, cap, out: (x, 2 * cap, out))),
}


def ship(kernel, monkeypatch):
    """As the fast rung. The guards would only take time."""
    monkeypatch.setitem(LADDERS, kernel.op, (*LADDERS[kernel.op], kernel))


def test_every_op_and_family_has_a_fault():
    assert {kernel.op for _, kernel in FAULTS.values()} == set(INEXACT_OPS)
    assert {family for family, _ in FAULTS.values()} == set(FAMILY_SOURCES)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_every_part_of_its_ops_row_and_of_its_familys(fault, monkeypatch):
    family, kernel = FAULTS[fault]
    ship(kernel, monkeypatch)
    result = bankml.run_gate(None, 1, [kernel.op, f"{family} logits"], progress=False)
    of_float64, of_ggml, *of_llama_cpp = (tally for row in result.record.rows for tally in row.tallies)
    assert len(of_llama_cpp) == len(FAMILY_SOURCES[family])
    for tally in of_float64, *of_llama_cpp:
        assert "faulty" in tally.subject
        assert tally.passed < tally.total, tally
    # Only the result is compared with ggml's, and not the state.
    assert (of_ggml.passed < of_ggml.total) == (fault != "a history that is not kept")


def test_a_router_that_leaves_experts_idle_is_named(monkeypatch):
    favouring = given("routing", lambda x, bias, *rest: (x, np.float32(np.arange(len(bias))), *rest))
    ship(favouring, monkeypatch)
    row = bankml.run_gate(None, 1, "qwen3moe logits", progress=False).rows["qwen3moe logits"]
    assert (row.passed, row.total) == (0, 35 + 2)  # the stretches, and each layer's spread


def test_on_a_file_of_such_a_family_rows_pass_or_do_not_apply():
    exact = "qkv", "whole model", "greedy", "seeded sampling", "served tokens"
    others = "dequantise", "embedding", "fast logits", "both APIs"
    source = "synthetic:tiny-gemma3:Q8_0"
    rows = bankml.run_gate(source, 1, [*exact, *others], progress=False).rows
    assert [rows[name].status for name in others] == ["passed"] * len(others)
    for name in exact:
        assert "does not apply" in rows[name].not_run
        assert "no exact kernel for its sliding_attention, geglu, softcap" in rows[name].not_run
    wrong = bankml.run_gate(source, 1, "fast logits", FAULTS["SiLU for GELU"][1], progress=False)
    assert wrong.rows["fast logits"].passed == 0


@pytest.mark.parametrize(
    ("family", "fault"), [("gemma4moe", "unnormalised weights"), ("bonsai2", "no signs")]
)
def test_diverge_names_the_op_beside_another_engine_and_refuses_llama_cpp(family, fault, monkeypatch):
    engine, kernel = bankml.load(f"synthetic:tiny-{family}:F32", threads=1, context=64), FAULTS[fault][1]
    ship(kernel, monkeypatch)
    found = bankml.diverge(engine.with_kernels(kernel), engine, [1, 2, 3], [4])
    assert (found.first.op, found.first.kernel, found.first.layer) == (kernel.op, "faulty", 0)
    assert found.ulps.max(axis=None) > 1e4
    with pytest.raises(bankml.BankmlError, match=f"cannot have llama.cpp's bits.*{kernel.op}"):
        bankml.diverge(engine, "llama.cpp", [1])


def test_a_model_is_allowed_as_far_as_rounding_moves_llama_cpps_own_logits(monkeypatch):
    monkeypatch.setattr("bankml.gate.family_rows._CLOSE_WHEN_QUANTISED", 1e-4)
    source = "synthetic:tiny-gemma3:Q4_0"
    assert bankml.run_gate(source, 1, "fast logits", progress=False).rows["fast logits"].passed == 2
    wrong = bankml.run_gate(source, 1, "fast logits", FAULTS["SiLU for GELU"][1], progress=False)
    assert wrong.rows["fast logits"].passed == 0

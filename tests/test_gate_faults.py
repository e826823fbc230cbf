"""The gate can fail: each row catches a one-bit fault in what it covers."""

import dataclasses
import re
from functools import partial

import numpy as np
import pytest

import bankml
from bankml.architectures.lfm2 import LFM2
from bankml.engine import engine, generation, session
from bankml.gate import gpu_rows, hybrid_rows, tensor_rows, type_rows
from bankml.gguf import dequantise, format_named, guard
from bankml.gpu.resident import ResidentRows
from bankml.model import embeddings, graph
from bankml.persona import audit, chain, imprint, ledger, publishing, script
from bankml.server import ollama_routes
from bankml.server.registry import Registry
from bankml.text import ChatTemplate, Sampler, Tokenizer
from bankml_kernels.activations import Q8
from support import postgres
from support.faults import faulty_attention, faulty_matmul, faulty_op, flip
from support.gpu import renderer
from support.persona import require_anvil

pytestmark = pytest.mark.slow

ATTENTION_FORMS = {
    "attention chunk": lambda tokens, cells: tokens < 64 and not (tokens == 1 and cells > 256),
    "attention tiled": lambda tokens, cells: tokens >= 64,
    "attention split": lambda tokens, cells: tokens == 1 and cells > 256,
}


@pytest.fixture(autouse=True)
def no_other_vocabularies(monkeypatch):
    monkeypatch.delenv("BANKML_VECTORS", raising=False)


def gate(*rows, kernels=None):
    return bankml.run_gate("synthetic:tiny-llama:Q8_0", 1, rows, kernels, progress=False)


def assert_caught(name, kernels=None):
    result = gate(name, kernels=kernels)
    row = result.rows[name]
    assert (row.status, result.passed) == ("FAILED", False)
    assert not {"stopped by an error", "too few cases"} & {tally.subject for tally in row.tallies}
    assert f"Failed: {name}." in result.verdict
    return row


@pytest.mark.parametrize(
    ("name", "op", "calls"),
    [("rms norm", "norm", 4), ("rope", "rope", 15), ("swiglu", "swiglu", 2), ("qkv", "rope", 40)],
)
def test_one_bit_of_an_op_is_one_miss(name, op, calls):
    row = assert_caught(name, faulty_op(op))
    assert row.total - row.passed == calls
    assert all("faulty" in tally.subject for tally in row.tallies)


@pytest.mark.parametrize("form", ATTENTION_FORMS)
def test_a_fault_in_one_form_of_attention_fails_that_row_alone(form):
    result = gate(*ATTENTION_FORMS, kernels=faulty_attention(ATTENTION_FORMS[form]))
    statuses = {name: row.status for name, row in result.rows.items()}
    assert statuses == dict.fromkeys(ATTENTION_FORMS, "passed") | {form: "FAILED"}


@pytest.mark.parametrize(
    ("name", "format"),
    [*(("dot product", format) for format in ("Q1_0", "Q2_0", "Q8_0")), ("greedy", "Q8_0")],
)
def test_one_bit_of_a_weight_fails_the_models_of_that_format(name, format):
    for tally in assert_caught(name, faulty_matmul(format)).tallies:
        assert (tally.passed < tally.total) == (format in tally.subject)


def test_the_whole_model_names_the_first_tensor_that_is_wrong():
    tallies = assert_caught("whole model", faulty_op("swiglu")).tallies
    assert [tally.first_miss for tally in tallies] == ["blk.0.swiglu at position 0"] * 4


@pytest.mark.parametrize(("name", "module"), [("dequantise", tensor_rows), ("embedding", embeddings)])
def test_one_bit_of_a_dequantised_value(name, module, monkeypatch):
    monkeypatch.setattr(module, "dequantise", lambda *arguments: flip(dequantise(*arguments)))
    assert_caught(name)


def test_a_type_fails_for_one_bit_of_a_value_or_for_other_activations_than_ggmls(monkeypatch):
    monkeypatch.setattr(type_rows, "_TYPES", [format_named("Q3_K"), format_named("IQ4_NL")])
    with monkeypatch.context() as patch:
        patch.setattr(type_rows, "dequantise", lambda *arguments: flip(dequantise(*arguments)))
        assert all(
            "dequantised" in tally.first_miss for tally in gate("every type").rows["every type"].tallies
        )
    monkeypatch.setattr(
        type_rows, "Linear", lambda blocks, name, *_: lambda x: x @ dequantise(blocks, name).T
    )
    assert [(t.passed, t.total) for t in gate("every type").rows["every type"].tallies] == [
        (pytest.approx(72, abs=9), 216)
    ] * 2


@pytest.mark.parametrize("error", [bankml.BankmlError, IndexError])
def test_a_type_whose_kernel_raises_is_named_and_the_others_still_run(error, monkeypatch):
    def linear(blocks, name, *more):
        if name == "Q4_0":
            raise error("broken")
        return bankml.Linear(blocks, name, *more)

    monkeypatch.setattr(type_rows, "_TYPES", [format_named("Q4_0"), format_named("Q8_0")])
    monkeypatch.setattr(type_rows, "Linear", linear)
    result = gate("every type")
    assert "Failed: every type." in result.verdict
    assert [(t.subject[:6], t.passed, t.total, t.first_miss) for t in result.rows["every type"].tallies] == [
        ("Q4_0 (", 0, 216, f"stopped by {error.__name__}: broken"),
        ("Q8_0 (", 216, 216, None),
    ]


@pytest.mark.parametrize("field", ["q", "d"])
def test_one_bit_of_an_activation(field, monkeypatch):
    def prepare(x, into):
        Q8.prepare(x, into)
        getattr(into, field).view("uint8")[0] ^= 1

    monkeypatch.setattr(tensor_rows, "Q8", dataclasses.replace(Q8, prepare=prepare))
    assert assert_caught("Q8_0 activations").passed == 0


def test_one_bit_of_the_convolution():
    tallies = assert_caught("convolution", faulty_op("convolution")).tallies
    assert [tally.passed < tally.total for tally in tallies] == [True, True, False, True]


def test_a_converter_that_mistakes_gate_for_up(monkeypatch):
    monkeypatch.setitem(LFM2.checkpoint_names, "ffn_gate", "feed_forward.w3")
    monkeypatch.setitem(LFM2.checkpoint_names, "ffn_up", "feed_forward.w1")
    of_llama_cpp, of_transformers = assert_caught("lfm2 checkpoint").tallies
    assert (of_llama_cpp.passed, of_transformers.passed) == (of_llama_cpp.total, 0)


def test_one_bit_of_a_weight_under_w4a32(monkeypatch):
    monkeypatch.setattr(hybrid_rows, "opt_in_rungs", lambda format: [faulty_matmul(format, "w4a32")])
    assert_caught("w4a32")


def test_a_preparation_that_is_skipped_when_shared(monkeypatch):
    steps = graph.projection_steps
    monkeypatch.setattr(
        graph, "projection_steps", lambda layers, *rest: steps(layers, *rest)[len(layers) > 2 :]
    )
    assert_caught("parallel linear")


def test_a_plan_whose_kernels_are_ignored(monkeypatch):
    monkeypatch.setattr(engine, "planned_kernels", lambda *arguments: None)
    assert_caught("plan")


@pytest.mark.parametrize("format", ["Q1_0", "Q2_0"])
def test_one_bit_from_a_gpu(format, monkeypatch):
    renderer()
    calls = ResidentRows.calls

    def faulty(self, x, out):
        launch, collect = calls(self, x, out)
        return launch, lambda: collect() or np.bitwise_xor.at(out.view(np.uint32), (0, 0), 1)

    monkeypatch.setattr(ResidentRows, "calls", faulty)
    monkeypatch.setattr(gpu_rows, "SHAPES", gpu_rows.SHAPES[:2])
    matrices, model, *_ = assert_caught(f"gpu_{format.lower()}").tallies
    assert (matrices.total - matrices.passed, model.passed) == (2, 0)


def test_a_merkle_tree_without_its_prefixes(monkeypatch):
    for module in audit, ledger:
        monkeypatch.setattr(module, "InmemoryTree", partial(module.InmemoryTree, disable_security=True))
    assert "the root of generation" in assert_caught("persona_history").tallies[0].first_miss


def test_a_publish_that_leaks_the_notes(monkeypatch):
    postgres.require()
    monkeypatch.setattr(publishing, "PUBLIC", (*publishing.PUBLIC, "notes.md"))
    assert assert_caught("persona_postgres").tallies[0].first_miss == "nothing private is stored"


def test_a_mint_that_sends_to_any_chain(monkeypatch):
    require_anvil()
    monkeypatch.setattr(chain.Node, "is_devnet", True)
    assert [tally.first_miss for tally in assert_caught("persona_token").tallies] == [None, "nothing is sent"]


def test_one_step_of_the_epochs_and_one_character_of_a_word(monkeypatch):
    monkeypatch.setitem(script._SCHEDULE, 32, (17, 1))
    monkeypatch.setattr(imprint, "_WORD", re.compile("[a-z0-9]+"))
    assert assert_caught("train_script").passed > 0
    assert assert_caught("train_imprint").passed > 0


def test_an_api_that_loses_an_option(monkeypatch):
    ask = ollama_routes._ask
    monkeypatch.setattr(
        ollama_routes, "_ask", lambda *a: dataclasses.replace(ask(*a), options={"max_tokens": 7})
    )
    assert_caught("both APIs")


def test_a_served_model_that_is_not_llama_cpps():
    def swiglu(gate, up, out):
        out[:] = gate * up

    assert_caught("served tokens", {"swiglu": swiglu})


def test_a_server_that_does_not_unload(monkeypatch):
    monkeypatch.setattr(Registry, "unload", lambda self: None)
    assert assert_caught("replay").passed == 6


@pytest.mark.usefixtures("llama_bench")
def test_a_prompt_cache_that_keeps_nothing(monkeypatch):
    monkeypatch.setattr(session.Session, "_resumable", lambda self, length: 0)
    assert_caught("served counts")


def test_one_bit_of_the_batch_size(monkeypatch):
    monkeypatch.setattr(session, "BATCH_TOKENS", session.BATCH_TOKENS ^ 1)
    assert_caught("batches")


def test_one_bit_of_the_seed(monkeypatch):
    def sampler(sampling, *rest):
        return Sampler(dataclasses.replace(sampling, seed=sampling.seed ^ 1), *rest)

    monkeypatch.setattr(generation, "Sampler", sampler)
    assert_caught("seeded sampling")


def test_one_bit_of_a_token(monkeypatch):
    encode = Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, special: [n ^ (n == 9) for n in encode(self, text, special)]
    )
    assert "\\t" in assert_caught("tokenizer").tallies[0].first_miss


def test_one_bit_of_a_prompt(monkeypatch):
    render = ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda self, **chat: render(self, **chat).replace("$", "%"))
    assert assert_caught("chat template").passed > 0


def test_a_guard_that_overlooks_a_defect(monkeypatch):
    monkeypatch.setattr(guard, "_repeats", lambda names: [])
    row = assert_caught("guard")
    assert (row.total - row.passed, row.tallies[0].first_miss) == (1, "repeated tensor")

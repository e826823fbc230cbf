"""An op's kernel from a cell has all that a matmul's has, and nothing reaches an engine unguarded."""

from dataclasses import replace

import numba
import numpy as np
import pytest
import requests

import bankml
from bankml import BankmlError, lab
from bankml.gguf import open_model, resolve_source
from bankml.lab.listing import can_count
from support.engine import TINY, random_ids, relative_rms
from support.lab import PLAIN, Notebook, edited
from support.op_cells import CELLS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_floor")]

SWAPPED = edited(CELLS["swiglu"], "out[token, i] =", "out[i, token] =")
SHALLOW = edited(CELLS["attention"], "in range(cells)", "in range(min(cells, 128))")


@pytest.fixture(scope="module")
def engine():
    return bankml.load(TINY, threads=2, context=256)


def logits(engine):
    return engine.session().feed(random_ids(20))


def test_an_op_is_checked_swapped_in_and_edited(engine, caplog):
    notebook = Notebook("ONE = 1", edited(CELLS["swiglu"], "np.float32(1)", "np.float32(ONE)"))
    mine = notebook["mine"]
    assert bankml.check(mine).passed
    right, digest = engine.with_kernels(mine), mine.sha256
    assert relative_rms(logits(right), logits(engine)) < 0.02
    assert not caplog.text

    notebook.run("ONE = 2")
    assert mine.sha256 != digest
    assert "outputs are wrong" in repr(bankml.check(mine))
    wrong = engine.with_kernels(mine)
    assert "'mine' gives wrong answers" in caplog.text
    assert relative_rms(logits(wrong), logits(engine)) > 0.05
    assert relative_rms(logits(right), logits(engine)) < 0.02
    assert (list(wrong.model.faults), right.model.faults) == (["mine"], {})


@pytest.mark.parametrize(
    "given",
    [
        lambda mine: mine,
        lambda mine: {"swiglu": mine.function},
        lambda mine: {"blk.1.swiglu": numba.njit(mine.function)},
        lambda mine: bankml.OpKernel("record", "swiglu", numba.njit(mine.function)),
        lambda mine: bankml.OpKernel("in python", "swiglu", mine.function),
    ],
    ids=["decorated", "bare", "jitted", "record", "python"],
)
def test_swapped_indices_are_a_message_that_names_the_line(engine, given):
    with pytest.raises(BankmlError, match=r"(?s)not safe to run.*on line 7: out\[i, token\] = g /"):
        engine.with_kernels(given(Notebook(SWAPPED)["mine"]))


def test_a_bare_matmul_function_is_guarded_too(engine):
    wild = Notebook("def wild(blocks, x, out):\n    out[10**9] = 0")["wild"]
    for given in {"q8_0": wild}, bankml.Kernel("wild", "Q8_0", numba.njit(wild)):
        with pytest.raises(BankmlError, match=r"on line 2: out\[10\*\*9\] = 0"):
            engine.with_kernels(given)


def test_a_checked_kernel_lends_no_pass_to_a_record_that_is_made_from_it(engine):
    checked = bankml.check(Notebook(CELLS["swiglu"])["mine"]).kernel
    with pytest.raises(BankmlError, match="not safe to run"):
        engine.with_kernels(replace(checked, function=numba.njit(Notebook(SWAPPED)["mine"].function)))


def test_a_false_claim_of_ggmls_order_fails():
    cell = edited(CELLS["swiglu"], 'op("swiglu")', 'op("swiglu", order="ggml")')
    assert "claims ggml's order" in repr(bankml.check(Notebook(cell)["mine"]))


@pytest.mark.parametrize(
    ("cell", "old", "new", "failure"),
    [
        (CELLS["norm"], "for i in range(width)", "for i in range(width - (width == 256))", "of 256"),
        (PLAIN, "out[row] = total", "out[row] = total * (len(out) < 900 or row != 899)", "1024 rows"),
    ],
    ids=["norm", "matmul"],
)
def test_a_fault_on_the_models_own_shapes_is_found_with_the_model(engine, cell, old, new, failure):
    mine = Notebook(edited(cell, old, new))["mine"]
    assert bankml.check(mine).passed
    assert failure in engine.with_kernels(mine).model.faults["mine"]
    assert failure in repr(bankml.check(mine))
    assert failure in repr(bankml.check(Notebook(edited(cell, old, new))["mine"], model=engine))


def test_an_engine_with_a_wrong_op_is_not_timed(engine):
    shallow = engine.with_kernels(Notebook(SHALLOW)["mine"])
    options = {"only": "depth", "depth": 200, "quick": True, "progress": False}
    with pytest.raises(BankmlError, match="mine for attention failed its check"):
        bankml.benchmark(shallow, **options)
    record = bankml.benchmark(engine, kernels=[shallow], **options).record
    assert {entry.label for race in record.races for entry in race.with_role("ours")} == {"fast"}
    assert [(check.format, check.kernel) for check in record.checks if not check.passed] == [
        ("attention", "mine")
    ]


def test_a_plan_of_shared_inputs_is_an_op_too(engine):
    @bankml.op("parallel_linear")
    def first_alone(count):
        return [[0], list(range(1, count))]

    assert bankml.check(first_alone).passed
    np.testing.assert_array_equal(logits(engine.with_kernels(first_alone)), logits(engine))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('("swiglu")', "", "name one of norm, rope"),
        ('"swiglu"', '"gelu"', "name one of norm, rope"),
        ('"swiglu"', '"swiglu", name="fast"', "one of bankml's kernels"),
        ('"swiglu"', '"swiglu", features="warp"', "needs warp"),
        ("(gate, up, out)", "(gate, out)", r"function of \(gate, up, out\)"),
        ("gate.shape", "gate.form", "(?s)does not compile.*form"),
    ],
)
def test_a_mistake_in_the_cell_is_named(old, new, message):
    with pytest.raises(BankmlError, match=message):
        bankml.check(Notebook(edited(CELLS["swiglu"], old, new))["mine"])


def test_attention_races_ggml_and_the_floor_and_a_wrong_one_gets_no_speed(tmp_path):
    mine, shallow = (
        Notebook(CELLS["attention"])["mine"],
        Notebook(SHALLOW.replace("mine", "shallow"))["shallow"],
    )
    result = bankml.race(mine, shallow, model=TINY, depth=4096, ladder=False, rounds=5, progress=False)
    fastest = bankml.ladder("attention")[-1].name
    rows = result.table.set_index(["section", "contender"])
    assert set(rows.index) == {(s, c) for s in ("decode", "prefill") for c in ("mine", fastest, "ggml")}
    assert (result.passed, result.best.name, set(rows["depth"])) == (False, "mine", {4096})
    decode = rows.loc["decode"]
    assert (
        decode.loc["mine", "speedup_low"]
        <= decode.loc["mine", "speedup"]
        <= decode.loc["mine", "speedup_high"]
    )
    assert decode.loc["mine", "rival"] == fastest
    page = result.export(tmp_path).read_text()
    assert "shallow fails its check, and gets no speed" in page
    assert f"(code {mine.sha256[:12]})" in page
    assert "at depth 4,096" in page
    assert "shallow" not in (tmp_path / "samples.csv").read_text()


@pytest.mark.parametrize("op", ["norm", "rope", "swiglu", "convolution"])
def test_each_small_op_races_its_ladder(op):
    result = bankml.race(Notebook(CELLS[op])["mine"], quick=True, progress=False)
    raced = set(result.table.query("section == 'decode'")["contender"])
    assert raced == {"mine", *(rung.name for rung in bankml.ladder(op))} | (
        {"ggml"} if op != "convolution" else set()
    )
    assert result.passed
    assert result.plot().png().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("norm", {"depth": 4}, "depth is for attention"),
        ("attention", {"depth": -1}, "depth must be a whole number from 0"),
        ("convolution", {"model": TINY}, "has no convolution"),
        ("parallel_linear", {}, "race it inside a model"),
    ],
)
def test_a_race_that_cannot_be_run_says_why(op, options, message):
    with pytest.raises(BankmlError, match=message):
        bankml.race(bankml.ladder(op)[0], progress=False, **options)


@pytest.mark.skipif(not can_count(), reason="instructions are counted on x86-64")
def test_an_ops_assembly_is_counted():
    plain, tuned = (
        lab.assembly(Notebook(CELLS["attention"])["mine"]),
        lab.assembly(bankml.ladder("attention")[-1]),
    )
    assert "each cell of a head" in plain.summary
    assert "vfmadd" in tuned.hot_loop
    # A head of 128 makes 256 products with each cell, and a vector holds 16 at most.
    assert 256 / 16 <= tuned.instructions_per_block < 256 < plain.instructions_per_block
    assert "vdivps" in lab.assembly(bankml.ladder("swiglu")[-1], tokens=2).hot_loop


def test_a_kernel_that_only_the_models_weights_show_to_be_wrong_fails_its_race():
    file = open_model(resolve_source(TINY))
    blocks = file.tensors["blk.0.attn_q.weight"].blocks
    signature = " and ".join(f"blocks[row, {at}] == {blocks[0, at]}" for at in range(6))
    mine = Notebook(edited(PLAIN, "out[row] = total", f"out[row] = 1e6 if {signature} else total"))["mine"]
    assert bankml.check(mine, model=TINY).passed
    result = bankml.race(mine, model=TINY, ladder=False, quick=True, progress=False)
    assert not result.passed
    assert result.table.empty
    assert "mine fails its check, and gets no speed" in result.verdict
    assert "far from ggml's" in repr(bankml.check(mine))


def test_the_very_call_that_is_raced_is_guarded_first():
    wild = "    out[10**9 * (x.shape == (64, 2048)), 0] = 0\n    for row in"
    mine = Notebook(edited(CELLS["norm"], "    for row in", wild))["mine"]
    assert bankml.check(mine).passed
    result = bankml.race(mine, quick=True, progress=False)
    assert "the race's prefill input: index 1000000000 is outside" in result.verdict
    assert not bankml.check(mine).passed


def test_a_kernel_in_plain_python_is_frozen_too_and_can_record(engine):
    notebook = Notebook(
        "ONE, seen = 1, []",
        "@numba.njit\ndef sigmoid(x):\n    return 1 / (ONE + np.exp(-x))",
        "def f(gate, up, out):\n    seen.append(1)\n    out[:] = gate * sigmoid(gate) * up",
    )
    mine = bankml.OpKernel("mine", "swiglu", notebook["f"])
    right = engine.with_kernels(mine)
    before = logits(right)
    notebook.run("ONE = 2; seen.clear()")
    np.testing.assert_array_equal(logits(right), before)
    assert notebook["seen"]
    assert not bankml.check(mine).passed


def test_a_wrong_engines_replies_have_no_times_in_python_or_served(engine):
    wrong = engine.with_kernels(Notebook(edited(CELLS["swiglu"], "* up[token, i]", "* 0"))["mine"])
    for each, timed in (engine, True), (wrong, False):
        usage = each.complete([1, 2], max_tokens=3, ignore_eos=True).usage
        assert [bool(usage.tokens_per_second), bool(usage.prompt_seconds)] == [timed, timed]
    with bankml.serve(wrong, port=0) as server:
        request = {"model": server.model, "prompt": "Hi", "stream": False, "options": {"num_predict": 2}}
        answer = requests.post(f"{server.url}/api/generate", json=request, timeout=60).json()
    assert answer["eval_count"] > 0
    assert not {"eval_duration", "prompt_eval_duration"} & set(answer)
    assert answer["receipt"]["usage"]["decode_seconds"] is None


def test_an_unsafe_op_fails_the_gate():
    result = bankml.run_gate(only="swiglu", kernels=Notebook(SWAPPED)["mine"], progress=False)
    (row,) = result.record.rows
    assert not row.not_run
    assert "not safe to run" in row.tallies[0].first_miss


@pytest.mark.skipif(not can_count(), reason="instructions are counted on x86-64")
def test_a_kernel_that_makes_arrays_is_counted_too():
    cell = '@bankml.op("swiglu")\ndef mine(gate, up, out):\n    out[:] = gate / (1 + np.exp(-gate)) * up'
    assert lab.assembly(Notebook(cell)["mine"]).instructions_per_block > 1


def test_a_model_takes_prompts_out_to_its_context():
    capped = "in range(min(cells, 5000) if places[row, 0] >= 32 else cells)"
    mine = Notebook(edited(CELLS["attention"], "in range(cells)", capped))["mine"]
    assert "64 tokens, 8192 cells" in repr(bankml.check(mine, TINY))

"""An op's kernel from a cell has all that a matmul's has, and nothing reaches an engine unguarded."""

from dataclasses import replace

import numba
import numpy as np
import pytest

import bankml
from bankml import BankmlError
from support.engine import TINY, random_ids, relative_rms
from support.lab import PLAIN, Notebook, edited
from support.op_cells import CELLS

pytestmark = pytest.mark.slow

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
    assert (list(wrong._model.faults), right._model.faults) == (["mine"], {})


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
        (PLAIN, "out[row] = total", "out[row] = total * (len(out) < 900 or row != 899)", "row 899"),
    ],
    ids=["norm", "matmul"],
)
def test_a_fault_on_the_models_own_shapes_is_found_with_the_model(engine, cell, old, new, failure):
    mine = Notebook(edited(cell, old, new))["mine"]
    assert bankml.check(mine).passed
    assert failure in engine.with_kernels(mine)._model.faults["mine"]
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

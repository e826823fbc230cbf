"""The ops of the newer families are written in a cell, swapped in, saved, raced and counted as any other."""

import re
from functools import cache

import numpy as np
import pytest

import bankml
from bankml import lab
from bankml.conformance.ops import SPECS
from bankml.lab.listing import can_count
from bankml.lab.op_racing import raced_shapes
from support.engine import random_ids, relative_rms
from support.inexact_op_cells import CELLS
from support.lab import Notebook

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_floor")]

MODELS = {"gated_delta": "bonsai2", "routing": "gpt-oss", "softcap": "gemma3"}


@cache
def engine_for(op):
    return bankml.load(f"synthetic:tiny-{MODELS[op]}:F32", threads=1, context=128)


def logits(engine):
    """Past the window, and then of a lone token."""
    session = engine.session()
    return np.stack([session.feed(random_ids(60)), session.feed([7])])


@pytest.mark.parametrize("op", ["gated_delta", "routing"])
def test_a_cells_kernel_is_saved_swapped_in_and_raced_against_ggml(op, tmp_path):
    engine, mine = engine_for(op), Notebook(CELLS[op])["mine"]
    swapped = engine.with_kernels(mine)
    assert (swapped.model.faults, list(swapped.kernel_names[op])) == ({}, ["mine"])
    assert relative_rms(logits(swapped), logits(engine)) < 1e-3
    assert f'@bankml.op("{op}")' in mine.save(tmp_path / "mine.py").read_text()

    result = bankml.race(mine, model=engine, ladder=False, rounds=2, progress=False)
    assert result.passed
    raced = result.table.groupby("section")["contender"].agg(set).to_dict()
    assert raced == {
        section: {"mine", bankml.ladder(op)[-1].name, "ggml"} for section in ("decode", "prefill")
    }
    assert engine.name in result._repr_html_()


def test_a_window_limits_what_a_race_reads_at_any_depth():
    fast, engine = bankml.ladder("sliding_attention")[-1], engine_for("softcap")
    calls = [SPECS[fast.op].call(raced_shapes(fast.op, engine.file)[0], 1, depth) for depth in (9, 5000)]
    assert [call.nbytes for call in calls] == [cells * 2 * 2 * 64 * 2 for cells in (10, 48)]


def test_every_reference_runs_in_a_model():
    for engine in map(engine_for, MODELS):
        plain = engine.with_kernels({op: "reference" for op in CELLS if op in engine.kernel_names})
        assert relative_rms(logits(plain), logits(engine)) < 1e-3


@pytest.mark.parametrize(
    ("choice", "failure", "error"),
    [
        ("-(10**9)", "chose expert -1000000000", "an expert that does not exist"),
        ("chosen[token, 0]", "chose expert . twice", "one expert twice"),
    ],
)
def test_an_impossible_choice_fails_the_check_and_stops_the_engine(choice, failure, error):
    spoilt = f"        chosen[token, -1] = {choice}\n"
    engine = engine_for("routing").with_kernels(Notebook(CELLS["routing"] + spoilt)["mine"])
    assert re.search(failure, engine.model.faults["mine"])
    for ids in [1], random_ids(20):
        with pytest.raises(ValueError, match=error):
            engine.session().feed(ids)


@pytest.mark.skipif(not can_count(), reason="instructions are counted on x86-64")
def test_instructions_are_counted_for_each_unit_of_the_ops_work():
    listing = lab.assembly(bankml.ladder("gated_delta")[-1])
    assert "each value of the state" in listing.summary
    assert (
        4 / 16 <= listing.instructions_per_block < 4
    )  # each takes four products, and a vector has 16 at most

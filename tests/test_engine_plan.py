"""A bound model's plan, saved and run again."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bankml
from bankml import BankmlError, Plan, cli
from support.engine import TINY, edited, random_ids

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_floor")]
SAMPLE = Path(__file__).parent / "samples" / "plan-v1.json"


@pytest.fixture(scope="module")
def engine():
    return bankml.load(TINY, {"blk.1.ffn_down": "reference"}, 1, 300, prefill_threads=2)


def logits(engine):
    return engine.session().feed(random_ids(9))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_saved_plan_gives_the_same_plan_and_logits(engine, tmp_path, encoding, newline):
    engine.plan.save(path := tmp_path / "plan.json")
    path.write_text(path.read_text(), encoding, newline=newline)
    again = bankml.load(TINY, plan=path)
    assert again.plan == engine.plan == Plan.load(path) != bankml.load(TINY, threads=1).plan
    assert (again.threads, again.prefill_threads, again.context) == (1, 2, 300)
    np.testing.assert_array_equal(logits(again), logits(engine))


def test_the_sample_runs():
    engine = bankml.load("synthetic:tiny-lfm2:Q8_0", plan=SAMPLE)
    assert engine.plan == Plan.load(SAMPLE)
    assert set(engine.kernels["kernel"]) == {"reference", "separate", "current_first"}


def test_a_custom_kernel_must_be_given_again_even_under_a_shipped_name(engine):
    def reference(gate, up, out):
        out[:] = gate * up

    mine = engine.with_kernels(swiglu=reference)
    with pytest.raises(BankmlError, match=r"custom kernel 'reference' at blk\.0\.swiglu"):
        bankml.load(TINY, plan=mine.plan)
    again = bankml.load(TINY, {"swiglu": reference}, plan=mine.plan)
    np.testing.assert_array_equal(logits(again), logits(mine))


def test_a_plan_of_another_model_or_cpu_is_refused(engine, tmp_path):
    with pytest.raises(BankmlError, match=r"'Q8_0', \(256, 256\)\) where this one has .*'F16'"):
        bankml.load("synthetic:tiny-llama:F16", plan=engine.plan)
    with pytest.raises(BankmlError, match=r"its rope\.base is 500000"):
        bankml.load(edited(TINY, tmp_path / "m.gguf", {"llama.rope.freq_base": 1e4}), plan=engine.plan)
    first, *rest = engine.plan.ops
    with pytest.raises(BankmlError, match="needs neon, which this CPU lacks"):
        bankml.load(TINY, plan=replace(engine.plan, ops=(replace(first, kernel="bracketed_neon"), *rest)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"version": 2}, "upgrade bankml"), ({"ops": [{}]}, "'ops.0.site'"), ({"threads": 0}, "threads")],
)
def test_a_damaged_or_newer_plan_is_refused(tmp_path, change, cause):
    (tmp_path / "plan.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(BankmlError, match=cause):
        Plan.load(tmp_path / "plan.json")


def test_a_report_carries_its_plan_and_can_be_run_again(engine, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    bankml.benchmark(engine, only="token", depth=0, rounds=1, progress=False).export(first)
    words = "--only", "token", "--depth", "0", "--rounds", "1", "--no-store", "--out", str(second)
    assert cli.main(["bench", TINY, "--plan", str(first / "plan.json"), *words]) == 0
    assert bankml.Run.load(first).plans == bankml.Run.load(second).plans == {"custom": engine.plan}
    bankml.benchmark(engine, only="matmuls", rounds=1, progress=False).export(first)
    assert not (first / "plan.json").exists()

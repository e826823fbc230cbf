"""`bankml ab` on real builds of the pinned ggml, some with a planted change. Nothing here rests on a time."""

import json
import shutil

import psutil
import pytest

import bankml
from bankml import BankmlError
from bankml.cli import main
from bankml.conformance.builds import check_builds, pool_of
from bankml.reference.foreign.build import Build

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_floor")]
MODEL = "synthetic:tiny-llama:Q4_0"


def ab(before, after, model=None, **options):
    brief = {"quick": True, "rounds": 1, "batches": 4, "threads": 1, "progress": False}
    return bankml.ab(before, after, model, **brief | options)


@pytest.fixture
def older(llama_bench):
    """conda-forge's, whose back ends are loaded at run time."""
    return llama_bench.parents[1]


def test_every_type_of_the_pinned_build_is_right_on_this_cpu(build):
    with Build("pinned", build("copy"), 1) as pinned:
        found = {
            kind.name: check_builds([pinned], kind.name, pool_of(pinned, kind), [])
            for kind in pinned.facts.types
        }
    assert {name: each.failures for name, each in found.items() if each.failures} == {}
    assert found["Q4_0"].paths["pinned"][0] == "plain"
    assert len(found["Q4_0"].paths["pinned"]) > 1
    assert len(found) > 25


def test_a_fault_only_in_a_repacked_path_is_caught_and_gets_no_speed(build, tmp_path, capsys):
    words = ["ab", str(build("copy")), str(build("repacked fault")), "--types", "q4_0,Q8_0", "--quick"]
    assert main([*words, "--json", "--fail-below", "0.5", "--out", str(tmp_path)]) == 3
    said = json.loads(capsys.readouterr().out)
    assert [said[name] for name in ("speedup", "low", "high", "same_bits", "rows")] == [
        *[None] * 3,
        False,
        [],
    ]
    assert list(said["wrong"]) == ["AFTER"]
    failures = {check.format: check.failures for check in bankml.AbRun.load(tmp_path).record.checks}
    assert failures["Q8_0"] == {}
    assert all(failure.startswith("repacked path") for failure in failures["Q4_0"]["AFTER"])
    assert "AFTER is wrong, and gets no speed" in (tmp_path / "ab.md").read_text()


def test_a_fault_in_a_few_outputs_of_a_raced_shape_is_caught(build):
    result = ab(build("copy"), build("fault in one shape"), types="Q4_0")
    assert "ffn_down, 2048 rows, 6144 columns, 4 tokens" in result.wrong["AFTER"]


def test_a_change_that_mends_a_fault_is_timed_alone(build):
    result = ab(build("repacked fault"), build("copy"), types="Q4_0")
    assert (list(result.wrong), result.speedup, result.faults) == (["BEFORE"], None, [])
    assert result.table["after_ms"].notna().all()
    assert result.table["before_ms"].isna().all()
    assert result.regressions(0.97) == []
    assert "where float64 gives" in result.wrong["BEFORE"]


def test_a_fault_that_both_share_costs_only_its_type(build):
    result = ab(build("repacked fault"), build("repacked fault"), types=["Q4_0", "Q5_K"])
    assert (result.wrong, set(result.table["format"])) == ({}, {"Q5_K"})
    assert "Both builds are wrong in Q4_0" in result.verdict
    assert [fault.partition(":")[0] for fault in result.faults] == ["both builds are wrong in Q4_0"]


def test_other_bits_are_not_a_fault(build):
    result = ab(build("copy"), build("last bit"), types="Q5_K")
    assert (result.wrong, result.same_bits) == ({}, False)
    assert result.speedup.median > 0


@pytest.mark.parametrize(("change", "reason"), [("crash", "Aborted"), ("hang", "did not answer in 3 s")])
def test_a_crash_or_a_hang_costs_its_rows_and_no_others(build, change, reason):
    children = set(psutil.Process().children())
    result = ab(build("copy"), build(change), types=["Q5_K", "Q6_K"], timeout=3)
    assert set(result.table.dropna(subset="speedup")["format"]) == {"Q6_K"}
    (fault,) = result.faults
    assert "AFTER failed in Q5_K" in fault
    assert reason in fault
    assert reason in result.verdict
    assert fault in result.regressions(0.01)
    assert set(psutil.Process().children()) == children


def test_a_copy_has_the_same_bits_on_a_whole_model(build, tmp_path):
    result = ab(build("copy").parent, shutil.copytree(build("copy"), tmp_path / "b"), MODEL)
    whole = result.table.query("format == 'whole model'")
    assert result.same_bits is True
    assert result.record.model_check.first_difference is None
    assert (whole[["before_tokens_per_s", "after_tokens_per_s"]] > 0).all(axis=None)
    assert len(whole) == 2
    assert {"attn_q", "ffn_down", "output"} < set(result.table["kind"])


def test_the_first_tensor_that_differs_is_named(build):
    result = ab(build("copy"), build("rounded swiglu"), MODEL)
    check = result.record.model_check
    assert (check.first_difference.name, check.first_difference.op) == ("ffn_swiglu-0", "SWIGLU")
    assert check.first_difference.relative == pytest.approx(1e-5, rel=0.05)
    assert 0 < max(check.divergences[0].kl) < 0.01
    assert min(check.own_kl) > 0  # or any difference would seem far beyond rounding
    assert (result.wrong, result.same_bits) == ({}, False)


@pytest.mark.parametrize(
    ("change", "tensor"), [("wrong swiglu", "ffn_swiglu-0"), ("wrong tiled attention", "kqv_out-0")]
)
def test_a_fault_outside_the_matmuls_shows_in_the_logits(build, change, tensor):
    result = ab(build("copy"), build(change), MODEL)
    assert list(result.wrong) == ["AFTER"]
    assert result.table.empty
    assert tensor in result.verdict


def test_without_libllama_a_models_matmuls_are_still_raced(build, tmp_path):
    bare = shutil.copytree(build("copy"), tmp_path / "b", True, shutil.ignore_patterns("libllama*"))
    result = ab(build("copy"), bare, MODEL)
    assert "no libllama.so" in result.verdict
    assert result.faults == []
    assert result.speedup.median > 0
    assert "whole model" not in set(result.table["format"])


def test_an_older_release_is_driven_and_its_flags_are_named(build, older):
    result = ab(older, build("copy"), MODEL)
    assert result.wrong == {}
    assert not result.record.losses
    assert "The builds' CPU flags differ" in result.verdict
    assert len(result.table.query("format == 'whole model'").dropna(subset="speedup")) == 2


def test_a_type_that_only_the_branch_knows_is_raced_on_its_own_quantiser(build, older):
    result = ab(older, build("copy"), types="F8_E4M3")
    assert "BEFORE has no rows for F8_E4M3" in result.verdict
    assert (result.table["after_share_of_floor"] > 0).all()
    assert result.table["speedup"].isna().all()
    assert result.regressions(0.95) == ["nothing was compared"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no libggml-base.so"),
        ({"libggml.so": b""}, "cannot be driven"),
        ({"libggml-base.so": b"not a library"}, "libggml-base.so does not load"),
    ],
)
def test_what_cannot_be_driven_is_refused_by_name(build, tmp_path, files, cause):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(BankmlError, match=f"AFTER.*{cause}"):
        ab(build("copy"), tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"types": "Q9_9"}, "no type 'Q9_9'"),
        ({"batches": 0}, "batches must be a whole number from 1"),
        ({"batches": range(1, 99)}, "the most is 16"),
        ({"timeout": -1}, "timeout must be"),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_options_name_their_cause(build, options, cause):
    with pytest.raises(BankmlError, match=cause):
        ab(build("copy"), build("copy"), **options)

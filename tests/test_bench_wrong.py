"""What is known to be wrong has no speed, and what only rounds otherwise is not called wrong."""

import json
from dataclasses import replace
from pathlib import Path

import gguf
import numba
import numpy as np
import pytest

import bankml
from bankml import Run
from bankml.bench import kernel_sets, machine, measure, validity
from bankml.bench.records import Agreement, KernelCheck, parse_record, to_json
from bankml.engine import Session
from bankml.matmul.catalogue import resolve_kernel
from bankml.reference.llama import LlamaCpp
from bankml.report import sections
from bankml.report.sections import TABLES
from support.bench import made_up_record, made_up_whole_record

pytestmark = pytest.mark.usefixtures("small_floor")
SAMPLES = Path(__file__).parent / "samples"
TINY = "synthetic:tiny-qwen3:Q8_0"
WITHOUT_SPEEDS = "bits", "checks"


def bench(source, only, **options):
    defaults = {
        "threads": 1,
        "quick": True,
        "rounds": 1,
        "progress": False,
        "prompt": 8,
        "decode": 2,
        "depth": [0, 4],
    }
    return bankml.benchmark(source, only=only, **defaults | options)


def rated(run):
    frames = (run.table(name) for name in TABLES if name not in WITHOUT_SPEEDS)
    return {label for frame in frames if "contender" in frame for label in frame["contender"]}


def stored(section, labels, sample="run-v1.json"):
    """A run of the last release, in which these contenders were far off in one section."""
    data = json.loads((SAMPLES / sample).read_text(encoding="utf-8"))
    for race in (race for race in data["races"] if race["section"] == section):
        for entry in (entry for entry in race["entries"] if entry["label"] in labels):
            entry["agreement"][0]["worst_difference"] = 4.0
    return parse_record(json.dumps(data), sample)


def ours(record):
    return {e.label for race in record.races if "ladder" not in race.section for e in race.with_role("ours")}


@pytest.mark.parametrize("section", ["end-to-end prefill", "decode", "prefill"])
def test_a_stored_run_gives_no_speed_anywhere_to_a_contender_that_was_far_off_once(section):
    right = Run(stored(section, []))
    run = Run(stored(section, ["fast"]))
    assert rated(run) == rated(right) - {"fast"} != rated(right)
    assert list(validity.wrong_contenders(run.record)) == ["fast"]
    assert validity.wrong_contenders(right.record) == {}
    assert "fast fails, and gets no speed" in run.verdict
    assert "\nfast " in right.verdict
    assert "\nfast " not in run.verdict
    assert parse_record(to_json(run.record).decode(), "again") == run.record


def test_a_wrong_contender_is_in_no_plot():
    record = stored("decode", ["fast"])
    for plot in filter(None, (sections.draw(record, name) for name in sections.PLOTS)):
        texts = [text.get_text() for text in plot.findobj(lambda artist: hasattr(artist, "get_text"))]
        assert not [text for text in texts if "fast" in text]


@pytest.mark.parametrize("sample", ["run-v1.json", "run-gpu-v1.json"])
def test_a_report_is_written_when_every_contender_is_wrong(tmp_path, sample):
    labels = ours(stored("decode", [], sample))
    run = Run(stored("decode", labels, sample))
    run.export(tmp_path)
    assert not labels & rated(run)
    assert run.table("gpu").empty
    assert "none has a speed" in run.verdict or "software renderer" in run.verdict


def test_logits_that_are_not_finite_leave_a_whole_model_run_with_no_speed(tmp_path):
    record = made_up_whole_record()
    first, *others = record.races
    entries = replace(first.entries[0], agreement=(Agreement(0, 9, None),)), *first.entries[1:]
    run = Run(replace(record, races=(replace(first, entries=entries), *others)))
    assert run.end_to_end.empty
    assert run.token.empty
    assert "are finite" in run.export(tmp_path).read_text(encoding="utf-8")
    assert "fast fails" in run._repr_html_()


def test_failed_checks_name_who_was_dropped(tmp_path):
    op = KernelCheck("swiglu", "zeros", False, ("it is 0",), 3, ("custom",))
    anonymous = [KernelCheck("Q8_0", name, False, ("no",), 3) for name in ("mine", "fast")]
    run = Run(replace(made_up_record(), checks=(op, *anonymous)))
    wrong = validity.wrong_contenders(run.record)
    assert list(wrong) == ["custom", "mine", "fast for Q8_0"]
    assert wrong["custom"] == "zeros for swiglu failed its check: it is 0"
    assert "fast" in rated(run)
    assert "uses it: custom" in run.export(tmp_path).read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def lazy():
    @numba.njit
    def matvec(weights, x, out):
        out[:] = 0

    return replace(resolve_kernel("Q8_0", "reference"), matvec=matvec, matmul=None)


@pytest.mark.slow
def test_a_kernel_that_slips_through_its_check_fails_on_the_model(lazy, monkeypatch):
    """It has the name of a rung that is right, which keeps its speed."""
    monkeypatch.setattr(kernel_sets, "check", lambda k, *_, **__: KernelCheck(k.format, k.name, True, (), 1))
    run = bench(TINY, ["token", "matmuls", "ladder"], kernels=[lazy, "fast"])
    assert "reference" not in rated(run)
    assert {"fast", "reference (2)"} <= rated(run)
    assert list(validity.wrong_contenders(run.record)) == ["reference"]
    assert [check.contenders for check in run.record.checks if not check.passed] == [("reference",)]


@pytest.mark.slow
def test_a_kernel_that_fails_its_check_is_among_the_wrong(lazy):
    run = bench(TINY, "token", kernels=[replace(lazy, name="fast"), "fast"])
    assert list(validity.wrong_contenders(run.record)) == ["fast"]
    assert set(run.token["contender"]) == {"fast (2)"}


def spoil(monkeypatch, kind, change):
    """`change` gets the logits of a call and its tokens."""
    feed, in_blocks = kind.feed, kind.feed_in_blocks
    monkeypatch.setattr(kind, "feed", lambda session, ids: change(feed(session, ids), ids))
    if kind is Session:  # llama.cpp's goes through feed
        monkeypatch.setattr(kind, "feed_in_blocks", lambda s, ids, call: change(in_blocks(s, ids, call), ids))


@pytest.mark.slow
@pytest.mark.parametrize("only", ["end-to-end", "depth"])
@pytest.mark.parametrize("source", [TINY, "synthetic:tiny-lfm2:Q8_0"])
def test_logits_that_are_wrong_only_in_decoding_are_caught(monkeypatch, source, only):
    right = bench(source, [only, "token"], kernels="fast")
    assert right.token["logits_compared"].all()
    assert "not compared" not in right.verdict
    spoil(monkeypatch, Session, lambda logits, ids: logits if len(ids) > 1 else logits[::-1].copy())
    run = bench(source, [only, "token"], kernels="fast")
    assert "fast" not in rated(run)
    assert "logits are far from llama.cpp's" in validity.wrong_contenders(run.record)["fast"]


@pytest.mark.slow
def test_unrelated_logits_are_caught_though_they_share_a_large_mean(monkeypatch):
    """As a trained model's do."""
    spoil(monkeypatch, Session, lambda logits, ids: logits[::-1] + 30)
    spoil(monkeypatch, LlamaCpp, lambda logits, ids: logits + 30)
    assert "fast" not in rated(bench(TINY, "end-to-end", kernels="fast"))


@pytest.mark.slow
def test_one_unlucky_prompt_does_not_make_a_contender_wrong(monkeypatch):
    timed = np.random.default_rng(0).integers(1003, size=8).tolist()
    spoil(monkeypatch, Session, lambda logits, ids: logits[::-1].copy() if ids == timed else logits)
    run = bench(TINY, "end-to-end", kernels="fast")
    assert run.end_to_end["worst_difference"].max() > 1.5
    assert not [reason for reason in run.invalid_reasons if "far from" in reason]
    assert "fast" in rated(Run(parse_record(to_json(run.record).decode(), "again")))


@pytest.mark.slow
def test_a_model_on_which_llama_cpp_disagrees_with_itself_accuses_nobody(monkeypatch):
    rng = np.random.default_rng(0)
    spoil(monkeypatch, LlamaCpp, lambda logits, ids: rng.permutation(logits))
    run = bench(TINY, "end-to-end", kernels="fast")
    assert "fast" in rated(run)
    assert "rounding alone moves llama.cpp's own logits" in run.verdict
    assert "The logits of fast were not compared" in run.verdict


@pytest.mark.slow
def test_w4a32_is_not_called_wrong_for_its_coarser_logits(monkeypatch):
    spoil(monkeypatch, Session, lambda logits, ids: logits + logits[::-1])
    run = bench("synthetic:tiny-qwen3:Q4_0", "depth", kernels=["w4a32", "fast"])
    assert set(run.depth["contender"]) == {"w4a32", "llama.cpp"}
    assert "The logits of w4a32 were not compared" in run.verdict


@pytest.mark.slow
def test_w4a32_is_not_called_wrong_on_a_matrix_with_one_huge_row(tmp_path):
    values = np.random.default_rng(0).standard_normal((8192, 256)).astype(np.float32)
    values[5] *= 1000
    writer, q4_0 = gguf.GGUFWriter(tmp_path / "outlier.gguf", "novel"), gguf.GGMLQuantizationType.Q4_0
    writer.add_tensor("blk.0.ffn_down.weight", gguf.quantize(values, q4_0), raw_dtype=q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    run = bench(tmp_path / "outlier.gguf", "matmuls", kernels="w4a32")
    assert not [reason for reason in run.invalid_reasons if "far from" in reason]
    assert run.ab.query("contender == 'w4a32'")["worst_difference"].max() > 0.25


@pytest.mark.slow
def test_a_speed_that_was_compared_with_nothing_says_so():
    run, note = bench(TINY, "token", kernels="fast"), "The logits of fast were not compared with llama.cpp's."
    assert any(note in line and "a whole token" in line for line in run.verdict.splitlines())
    assert not run.token["logits_compared"].any()
    assert any("logits not compared" in text.get_text() for text in run.plot().texts)


@pytest.mark.slow
@pytest.mark.parametrize("as_engine", [False, True])
def test_llama_cpps_own_thread_count_is_raced_too(monkeypatch, as_engine):
    host = replace(machine.describe_machine(), llama_cpp_threads=2)
    monkeypatch.setattr(machine, "describe_machine", lambda: host)
    monkeypatch.setattr(measure, "resolve_threads", lambda threads: threads or 3)
    source = bankml.load(TINY, threads=3) if as_engine else TINY
    only = ["end-to-end", "depth", "matmuls"]
    run = bench(source, only, threads=None, kernels=None if as_engine else "fast")
    for rows in run.end_to_end, run.depth, run.ab:
        assert all(
            {2, 3} <= set(own["threads"]) for _, own in rows.query("role == 'ggml'").groupby("section")
        )
    assert "more threads than its default" not in run.verdict
    assert "llama.cpp on 2" in [text.get_text() for text in run.plot("depth").legends[0].texts]


def test_the_verdict_gives_the_baseline_at_its_best():
    record = made_up_whole_record()
    decode = record.races[1]
    entries = [
        replace(e, pass_ns=tuple(ns // 4 for ns in e.pass_ns)) if e.role == "ggml" else e
        for e in decode.entries
    ]
    fewer = replace(decode, threads=1, entries=tuple(entries))
    record = replace(
        record, machine=replace(record.machine, llama_cpp_threads=1), races=(fewer, *record.races)
    )
    verdict = Run(record).verdict
    assert "llama.cpp's decode is at its best on 1 thread; fast against it there: 0.50x" in verdict
    assert "That count was not raced in: end-to-end prefill." in verdict

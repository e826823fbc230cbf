"""Whole benchmarks of small models. They assert structure and bits, never a speed."""

import getpass
import socket
from dataclasses import replace
from pathlib import Path

import numba
import numpy as np
import pytest

import bankml
from bankml import BankmlError, Run, cli, reference
from bankml.bench import kernel_sets, machine, matmuls, measure, options
from bankml.bench.refereeing import Between
from bankml.bench.workload import token_workload, total_bytes
from bankml.gguf import open_model, resolve_source
from bankml.gguf.writer import pending_values, write_gguf
from bankml.matmul.catalogue import ladder, resolve_kernel
from support.bench import write_model
from support.formats import define_bytes

pytestmark = pytest.mark.slow
TINY = "synthetic:tiny-qwen3:Q2_0"
SHORT = "--prompt", "8", "--decode", "2", "--depth", "0", "8"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench") / "out"
    assert cli.main(["bench", TINY, "--threads", "2", "1", "--quick", "--out", str(folder), *SHORT]) == 0
    return folder


def quick(source=TINY, **choices):
    return bankml.benchmark(source, 1, True, progress=False, only=["matmuls", "ladder"], rounds=2, **choices)


def test_the_command_writes_a_report_that_names_no_host_user_or_path(folder):
    assert {"report.html", "report.md", "run.json", "ab.csv", "token.csv"} <= {
        p.name for p in folder.iterdir()
    }
    stored = (folder / "run.json").read_text(encoding="utf-8")
    assert '"/' not in stored
    assert not any(f'"{word}"' in stored for word in (socket.gethostname(), getpass.getuser(), Path.home()))
    assert open_model(resolve_source(TINY)).sha256() in stored


def test_each_contender_meets_ggml_and_exact_gives_its_bits(folder):
    ab = Run.load(folder).ab
    decode = ab[ab["section"] == "decode"]
    assert list(zip(decode["threads"], decode["contender"], strict=True)) == [
        (threads, name) for threads in (1, 2) for name in ("fast", "exact", "ggml")
    ]
    assert set(ab.loc[ab["section"] == "prefill", "tokens"]) == {32}
    ours, exact = ab[ab["role"] == "ours"], decode[decode["contender"] == "exact"]
    assert ((ours["speedup_low"] <= ours["speedup"]) & (ours["speedup"] <= ours["speedup_high"])).all()
    assert (ours["worst_difference"] < 1e-4).all()
    rows = sum(matmul.rows for matmul in Run.load(folder).record.model.matmuls)
    assert set(exact["exact_rows"]) == set(exact["compared_rows"]) == {rows}


@pytest.mark.parametrize("table", ["budget", "layers", "matmuls"])
def test_the_remainder_hides_no_matmul_and_no_preparation(folder, table):
    run = Run.load(folder)
    rows, key = run.table(table), {"budget": "kind", "layers": "layer", "matmuls": "tensor"}[table]
    sums = rows[rows[key] != "(remainder)"].groupby(["threads", "contender"])[["ms", "bytes"]].sum()
    assert len(sums) == 6
    for race in run.record.section("decode"):
        for entry in race.with_role("ours", "ggml"):
            ns = sum(
                np.median(steps, axis=0).sum() for steps in (entry.matmul_ns, entry.preparation_ns) if steps
            )
            assert list(sums.loc[race.threads, entry.label]) == pytest.approx([ns / 1e6, race.nbytes])


def test_the_matmuls_account_for_a_pass_that_another_clock_timed():
    """Slow kernels make the launch a small part, and the best round is one that nothing interrupted."""
    run = bankml.benchmark(TINY, 1, True, "reference", False, only="matmuls", rounds=9)
    for entry in run.record.section("decode")[0].with_role("ours", "ggml"):
        steps = sum(np.sum(own, axis=1) for own in (entry.matmul_ns, entry.preparation_ns) if own)
        assert 0.8 < max(steps / entry.pass_ns) < 1


def test_no_step_is_counted_twice_and_preparation_is_charged(folder):
    for race in Run.load(folder).record.section("decode"):
        for entry in race.with_role("ours", "ggml"):
            preparation = np.sum(entry.preparation_ns, axis=1) if entry.role == "ours" else 0
            assert (np.sum(entry.matmul_ns, axis=1) + preparation < entry.pass_ns).all()
            assert np.min(entry.matmul_ns + entry.preparation_ns) > 0


def test_the_ladder_has_every_rung_and_ggml(folder):
    rows = Run.load(folder).ladder.set_index("contender")
    assert list(rows.index) == [rung.name for rung in ladder("Q2_0")] + ["ggml"]


def test_a_stored_run_keeps_its_historical_row(tmp_path):
    run = Run.load(Path(__file__).with_name("samples") / "run-v1.json")
    assert run.ladder.set_index("contender").loc["old ggml (historical)", "worst_difference"] < 1e-4
    assert "The historical row is" in run.export(tmp_path).read_text()


def test_a_tiny_synthetic_model_is_flagged_as_both(folder):
    run = Run.load(folder)
    assert "fits the cache" in run.verdict
    assert "Synthetic weights" in run.verdict
    assert (run.floor["bytes_read"] >= 4 * machine.last_level_bytes(run.record.machine)).all()


def test_without_ggml_the_rest_runs_and_says_how_to_add_it(monkeypatch, tmp_path):
    monkeypatch.setattr(reference, "available", lambda: False)
    run = quick()
    assert set(run.ab["contender"]) == {"fast", "exact"}
    assert run.ab["speedup"].isna().all()
    assert "pip install" in run.export(tmp_path).read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def broken():
    @numba.njit
    def matvec(weights, x, out):
        out[:] = 0

    return replace(resolve_kernel("Q2_0", "reference"), name="lazy", matvec=matvec, matmul=None)


def test_a_kernel_that_fails_its_check_gets_no_speed(broken):
    run = quick(kernels=[broken, "fast"])
    assert "lazy" not in set(run.table("samples")["contender"])
    assert "fast" in set(run.ab["contender"])
    assert "lazy for Q2_0 gets no speed" in run.verdict


def test_a_report_is_still_written_when_nothing_could_be_timed(broken, monkeypatch, tmp_path):
    monkeypatch.setattr(reference, "available", lambda: False)
    assert "none has a speed" in quick(kernels=broken).export(tmp_path).read_text(encoding="utf-8")


def test_an_unknown_architecture_with_a_format_that_has_only_the_generic_kernel(monkeypatch, tmp_path):
    monkeypatch.setattr(options, "QUICK", replace(options.QUICK, generic_weights=2048))
    kinds = {"attn_q": (256, "Q4_0"), "attn_k": (64, define_bytes().name), "attn_v": (13, "Q8_0")}
    values = np.random.default_rng(0).standard_normal((256, 64), np.float32)
    tensors = [
        pending_values(f"blk.0.{kind}.weight", values[:rows], name) for kind, (rows, name) in kinds.items()
    ]
    write_gguf(tmp_path / "mixed.gguf", {"general.architecture": "novel"}, tensors)
    run = quick(tmp_path / "mixed.gguf")
    ours = run.ab.query("section == 'decode' and role == 'ours'")
    assert list(ours["contender"]) == ["fast"]
    assert "VQ generic" in ours["kernels"].item()
    assert "estimates" in run.verdict
    run.export(tmp_path)


def test_an_unknown_architecture_with_mixed_types_is_compared_with_ggml(tmp_path):
    tensors = {
        "blk.0.attn_q.weight": ((256, 64), "Q4_0"),
        "blk.0.attn_k.weight": ((64, 64), "MXFP4"),
        "blk.0.attn_v.weight": ((13, 64), "Q8_0"),
    }
    run = quick(write_model(tmp_path / "mixed.gguf", tensors))
    ours = run.ab.query("section == 'decode' and role == 'ours'")
    assert ours["compared_rows"].item() == 256 + 64 + 13
    assert ours["worst_difference"].item() < 1e-4
    assert "MXFP4 interleaved" in ours["kernels"].item()
    assert "Q4_0 plain" not in run.ab.query("contender == 'ggml'")["kernels"].iloc[0]


def test_subsets_are_streamed_but_bounded():
    _, jobs = token_workload(open_model(resolve_source(TINY)))
    host = replace(machine.describe_machine(), last_level_bytes=1000)
    sides = kernel_sets.resolve_sets("fast", ["Q2_0"])
    sizes = {
        group.section: total_bytes(group.jobs)
        for group in matmuls.plan(jobs, sides, sides, [1], host, options.Options())
    }
    assert 4000 <= sizes["prefill"] == sizes["ladder"] < sizes["decode"] == total_bytes(jobs)


def test_a_model_larger_than_the_cache_is_streamed_and_the_cache_emptied_each_round(monkeypatch):
    host, evictions = replace(machine.describe_machine(), last_level_bytes=1000), []
    between_turns = matmuls.between_streamed_turns

    def counting(*arguments):
        between, reads = between_turns(*arguments), []
        assert between.evict != Between().evict
        evictions.append(reads)
        return replace(between, evict=lambda: reads.append(between.evict()))

    monkeypatch.setattr(machine, "describe_machine", lambda: host)
    monkeypatch.setattr(matmuls, "between_streamed_turns", counting)
    run = quick(kernels="fast")
    streamed = [race for race in run.record.races if not race.in_cache]
    assert [race.section for race in streamed] == ["decode", "prefill", "ladder"]
    for race, reads in zip(streamed, evictions, strict=True):
        assert len(reads) >= len(race.entries[0].pass_ns)
    assert "fits the cache" not in run.verdict


def test_default_thread_counts_are_sparse(monkeypatch):
    monkeypatch.setattr(measure, "resolve_threads", lambda threads: 64)
    assert measure.thread_counts(None) == [1, 32, 64]


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"threads": 0}, "threads"),
        ({"threads": []}, "threads"),
        ({"threads": "two"}, "threads"),
        ({"kernels": "warp"}, "warp"),
        ({"kernels": []}, "kernels"),
        ({"kernels": 3}, "kernels"),
    ],
)
def test_bad_options_are_refused(choices, message):
    with pytest.raises(BankmlError, match=message):
        bankml.benchmark(TINY, **choices)


def test_copies_that_do_not_fit_are_refused(monkeypatch):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 10**8)
    with pytest.raises(BankmlError, match=r"needs about .* 0\.1 GB is free"):
        quick()


def test_a_bad_folder_is_refused_before_the_model_is_even_opened(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert cli.main(["bench", "missing.gguf", "--out", str(tmp_path / "file/report")]) == 1
    assert "cannot write to" in capsys.readouterr().err


def test_a_bad_model_leaves_no_folder_behind(tmp_path, capsys):
    assert cli.main(["bench", "missing.gguf", "--out", str(tmp_path / "report")]) == 1
    assert "missing.gguf" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())

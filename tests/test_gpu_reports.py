"""GPU kernels in runs, races and panels. A software renderer under another label stands in for a GPU."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import bankml
from bankml import BankmlError, Run, gpu
from bankml.gpu import shaders
from bankml.lab import Workbench, assembly
from bankml.report import frames
from support.gpu import renderer, restarted

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_floor")]
TINY = "synthetic:tiny-qwen3:Q1_0"
QUICK = {"quick": True, "progress": False, "rounds": 5}


@pytest.fixture(scope="module")
def run():
    kernels = [gpu.kernel("Q1_0", share=share, device=renderer()) for share in (1, 0.5)]
    return bankml.benchmark(TINY, 1, kernels=[*kernels, "fast"], prompt=8, decode=2, depth=16, **QUICK)


def test_a_software_renderer_is_labelled_and_gets_no_ratio(run, tmp_path):
    assert "software renderer" in run.invalid_reasons[0]
    assert "no claim of speed" in run.verdict
    for table in run.ab, run.ladder, run.end_to_end, run.depth, run.budget:
        software = table["contender"].str.endswith("_software")
        assert software.any()
        assert table.loc[software, ["speedup", "share_of_floor"]].isna().all().all()
        assert table.loc[~software, "speedup"].notna().any()
    assert "It has no floor to meet" in run.export(tmp_path).read_text()
    assert Run.load(tmp_path).record == run.record


def test_rows_on_a_gpu_are_held_to_its_own_floor(run, tmp_path):
    device = replace(
        run.record.gpu, software=False, read_bytes=1000, read_ns={"slow": (2000,) * 5, "best": (1000,) * 5}
    )
    real = Run(replace(run.record, gpu=device))  # it reads a byte a nanosecond, far slower than the CPU
    weights_ms = sum(matmul.nbytes for matmul in run.record.model.matmuls) / 1e6
    for table in real.budget, real.token.query("group == 'matmuls'"):
        floors = table.groupby("contender")["floor_ms"].sum()
        assert floors["gpu_fast_software"] == pytest.approx(weights_ms)
        assert floors["split_fast_50_software"] == pytest.approx(weights_ms / 2, rel=0.1)
        assert floors["fast"] < weights_ms / 2
    decode = real.ab.query("section == 'decode'").set_index("contender").loc["gpu_fast_software"]
    assert decode["share_of_floor"] * decode["ms"] == pytest.approx(weights_ms)
    streams = real.table("gpu")
    assert np.allclose(streams["share_of_floor"], streams["gb_per_s"])
    assert set(streams["launches"]) == {1, len(run.record.model.matmuls)}
    streamed = tuple(replace(race, in_cache=False) for race in run.record.races)
    share = real.end_to_end.query("contender == 'gpu_fast_software'")["share_of_floor"].iloc[-1]
    lines = Run(replace(real.record, races=streamed)).verdict.splitlines()
    assert next(line for line in lines if line.startswith("gpu_fast_software")).endswith(frames.share(share))
    assert "Of its floor" in real.export(tmp_path).read_text()


def test_the_ladder_takes_a_real_gpu_unasked_and_no_software_renderer(monkeypatch):
    def contenders():
        return set(bankml.benchmark(TINY, only="ladder", **QUICK).ladder["contender"])

    device = renderer()
    monkeypatch.setenv("BANKML_GPU", str(device.index))
    plain = contenders()
    monkeypatch.setattr(device, "kind", "integrated")
    gpu.rungs._built.cache_clear()
    try:
        assert contenders() - plain == {"gpu_exact", "gpu_fast", "split_exact", "split_fast"}
    finally:
        gpu.rungs._built.cache_clear()


def test_a_driver_that_breaks_the_search_stops_only_what_names_a_gpu(tmp_path):
    (tmp_path / "wgpu.py").write_text("import os\nos.abort()")
    code = """
import bankml
print(bankml.ladder("Q1_0", gpu=True) == bankml.ladder("Q1_0"), flush=True)
bankml.gpu.kernel("Q1_0")
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr.count("No GPU kernels are offered")) == ("True\n", 1)
    assert "BankmlError: the search for GPUs was lost" in done.stderr


def test_a_device_that_fails_conformance_gets_no_speed(monkeypatch):
    source = shaders.matvec_source
    with restarted(renderer()) as device:
        monkeypatch.setattr(shaders, "matvec_source", lambda *a: source(*a).replace("even + odd", "odd"))
        kernels = ["fast", gpu.kernel("Q1_0", share=0.9, device=device)]
        failed = bankml.benchmark(TINY, 1, kernels=kernels, only="matmuls", **QUICK)
    assert "fails conformance" in failed.verdict
    assert set(failed.ab["contender"]) == {"fast", "ggml"}


def test_two_devices_are_not_mixed_in_a_run():
    kernels = [gpu.kernel("Q1_0", share=1, device=renderer(fused)) for fused in (True, False)]
    with pytest.raises(BankmlError, match="one GPU"):
        bankml.benchmark(TINY, kernels=kernels, **QUICK)


def test_a_race_claims_no_speed_for_a_software_renderer():
    kernel = gpu.kernel("Q1_0", "exact", share=1, device=renderer())
    standings = bankml.race(kernel, model=TINY, ladder=False, **QUICK)
    assert "no speed is claimed" in standings.verdict
    assert standings.table.query("contender == @kernel.name")[["speedup", "lead"]].isna().all().all()
    assert "llvmpipe" in standings.markdown
    with pytest.raises(BankmlError, match="runs on a GPU"):
        assembly(kernel)


def test_the_panel_offers_gpu_kernels_and_a_plan_names_them(monkeypatch):
    monkeypatch.setenv("BANKML_GPU", str(renderer().index))
    panel = Workbench(TINY, threads=1, depth=4, namespace={})
    panel._picker.menus["Q1_0"].value = "gpu_exact_software"
    panel.wait()
    assert "software renderer" in panel._result.value
    assert "has 100% of the Q1_0 weights" in panel.engine._repr_html_()
    again = bankml.load(TINY, plan=panel.engine.plan)
    assert again.session().feed([5]).tobytes() == panel.engine.session().feed([5]).tobytes()
    assert "gpu_exact_software" in set(again.kernels["kernel"])

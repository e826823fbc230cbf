"""Races and sweeps of users' kernels. Nothing here depends on how long anything took."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

import bankml
from bankml import lab
from bankml.bench.records import to_json
from bankml.conformance.kernel_files import KernelFile
from bankml.lab import matmul_racing
from support.lab import VECTORS, Notebook, edited
from support.page_figures import check_text
from support.raw_run import RawRun

pytestmark = pytest.mark.slow

TINY = {"model": "synthetic:tiny-llama:Q8_0", "rounds": 5, "progress": False}
FACTORY = """
from bankml_kernels.matmul.q8_0 import reference

def make(mistake):
    def wrong(blocks, x, out):
        reference(blocks, x, out)
        out[0] += 1
    def unsafe(blocks, x, out):
        out[len(out)] = 0
    def misspelt(blocks, x, out):
        out[0] = x.scale[0]
    def none(blocks, x, out):
        reference(blocks, x, out)
    return bankml.kernel("Q8_0", name="k")(locals()[mistake])
"""


@pytest.fixture(scope="module")
def result():
    """A kernel with an awkward name and a matmul of its own."""
    cell = (
        edited(VECTORS, '"Q8_0"', '"Q8_0", name="<b>mine</b> | @all", matmul=batch') + "matvec = mine.matvec"
    )
    batch = """
from bankml_kernels.simd.records import row_of
def batch(blocks, x, out):
    for token in range(len(out)):
        matvec(blocks, row_of(x, token), row_of(out, token))
"""
    return bankml.race(Notebook(batch, cell)["mine"], **TINY)


def test_a_race_has_the_ladder_ggml_and_the_floor_in_the_same_rounds(result):
    rows = result.table.set_index(["section", "contender"])
    mine = result.best.name
    assert set(rows.loc["decode"].index) == {mine, "ggml", *(rung.name for rung in bankml.ladder("Q8_0"))}
    assert set(rows.loc["prefill"].index) == {mine, "ggml", bankml.ladder("Q8_0")[-1].name}
    assert rows.loc[("decode", mine), "worst_difference"] < 1e-4
    assert result.record.section("ladder")[0].with_role("floor")


def test_the_lead_is_over_the_fastest_shipped_kernel(result):
    """With made-up samples: ours takes 4 ms, ggml 8, the reference 2 and every other rung 3."""
    mine = result.best.name
    ms = {mine: 4, "ggml": 8, "reference": 2}
    races = tuple(
        replace(
            race, entries=tuple(replace(e, pass_ns=(ms.get(e.label, 3) * 10**6,) * 5) for e in race.entries)
        )
        for race in result.record.races
    )
    known = replace(result, record=replace(result.record, races=races, invalid_reasons=()))
    assert f"{mine} is slower than reference, the best shipped kernel" in known.verdict
    decode, prefill = (line.split("  ") for line in known.verdict.splitlines() if line.startswith(mine))
    assert {"0.50x (0.50 to 0.50)", "2.00x (2.00 to 2.00)"} <= set(map(str.strip, decode))
    assert {"4.00", "0.75x (0.75 to 0.75)"} <= set(map(str.strip, prefill))
    assert [known.ratio(mine, "reference").median, known.ratio("reference", "ggml").low] == [0.5, 4]
    assert (
        known.ratio(known.best, "ggml") == known.ratio(known.best.draft, "ggml") == known.ratio(mine, "ggml")
    )
    assert known.ratio(mine, "fast") == known.ratio(mine, bankml.ladder("Q8_0")[-1].name)
    assert known.ratio(bankml.ladder("Q8_0")[-1].name, mine, "prefill").high == pytest.approx(4 / 3)
    invalid = replace(known, record=replace(known.record, invalid_reasons=("it was hot",)))
    assert not [word for word in ("slower", "0.50x", "-bound") if word in invalid.markdown]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("ggml", "absent"), "no contender 'absent'; the contenders are .*'reference'"),
        (("ggml", "reference", "prefill"), "'reference' has no speed in prefill"),
        (("ggml", "reference", "depth"), "timed 'decode' and 'prefill'"),
    ],
)
def test_a_ratio_that_was_not_measured_is_refused(result, names, message):
    with pytest.raises(bankml.BankmlError, match=message):
        result.ratio(*names)


def test_every_number_in_the_page_is_the_records(result):
    valid = replace(result, record=replace(result.record, invalid_reasons=()))
    data = json.loads(to_json(valid.record))
    data["checks"].append({"sha256": result.best.sha256, "cases": result.candidates[0].check.cases})
    assert check_text(valid._repr_html_(), RawRun(data)) > 50


def test_the_report_names_the_code_and_keeps_names_as_text(result, tmp_path):
    markdown = result.export(tmp_path).read_text()
    assert markdown == result.markdown
    assert result.best.sha256[:12] in markdown
    for page in MarkdownIt().enable("table").render(markdown), result._repr_html_():
        soup = BeautifulSoup(page, "html.parser")
        assert not soup.find("b")
        assert any(cell.text.replace("\u2060", "") == "<b>mine</b> | @all" for cell in soup.find_all("td"))
    assert pd.read_csv(tmp_path / "samples.csv").groupby(["race", "contender"]).size().eq(5).all()


def test_the_export_has_the_source_in_the_page_and_as_a_module(result, tmp_path):
    result.export(tmp_path)
    (module,) = tmp_path.glob("*.py")
    assert KernelFile.named(f"{module}:{result.best.name}").load().sha256 == result.best.sha256
    page = BeautifulSoup((tmp_path / "race.html").read_text(), "html.parser")
    assert (page.find("pre").text, page.find("b")) == (module.read_text(), None)
    module.write_text(module.read_text() + "# a note\n")
    with pytest.raises(bankml.BankmlError, match=f"{module.name}: it is not a"):
        result.export(tmp_path)


def test_a_sweep_checks_every_variant_and_times_only_the_right_ones():
    swept = lab.sweep(Notebook(FACTORY)["make"], {"mistake": ["wrong", "unsafe", "misspelt", "none"]}, **TINY)
    assert not swept.passed
    assert swept.table["mistake"].dropna().tolist() == ["none"]
    assert swept.best.name == "k(mistake=none)"
    for reason in "outputs are wrong", "is outside axis 0", "does not compile":
        assert reason in swept.markdown


def test_a_hand_made_kernel_is_guarded_and_gets_no_speed_if_it_fails():
    wild = Notebook("@numba.njit\ndef wild(blocks, x, out): out[10**9] = 0")["wild"]
    result = bankml.race(bankml.Kernel("wild", "Q8_0", wild), progress=False)
    assert result.table.empty
    assert "wild fails its check" in result._repr_html_()
    with pytest.raises(bankml.BankmlError, match="none is best"):
        _ = result.best


@pytest.mark.parametrize("format", ["Q1_0", "Q6_K", "F16"])
def test_synthetic_weights_outgrow_the_cache_and_are_finite(format):
    model, jobs = matmul_racing._synthetic(format, 2**27)
    assert model.synthetic
    assert sum(job.blocks.nbytes for job in jobs) >= 2**27
    assert np.isfinite(bankml.gguf.dequantise(jobs[-1].blocks[-8:], format)).all()


def fast(format):
    return bankml.ladder(format)[-1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bankml.race(), "from 1 to 64 kernels"),
        (lambda: bankml.race(print), "expected a kernel"),
        (lambda: bankml.race(fast("Q8_0"), fast("Q4_0")), "one format"),
        (lambda: bankml.race(fast("Q4_0"), **TINY), "has no Q4_0 weights"),
        (lambda: lab.sweep(fast, {"format": "Q8_0"}), "must be a list"),
        (lambda: lab.sweep(fast, {"a": range(10**9), "b": range(10**9)}), "the most in one sweep"),
        (lambda: lab.sweep(lambda rows: None, {"rows": [1]}), "with rows=1, the factory must return"),
    ],
)
def test_bad_requests_name_their_cause(call, message):
    with pytest.raises(bankml.BankmlError, match=message):
        call()

"""Predicted cycles, from the real llvm-mca. Nothing here asserts a measured time."""

from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

import bankml
from bankml import BankmlError, lab
from bankml.conformance.child import in_child
from bankml.lab import clocking
from bankml.lab.clocking import Clocked
from bankml.lab.counted_calls import CountedCall
from bankml.lab.counting import Line, counted_lines
from bankml.lab.cycles import Cycles, predict
from bankml.lab.mca import VARIABLE, find_mca
from bankml_kernels.ops.cache import append
from bankml_kernels.runtime.clock import clock_step
from bankml_kernels.runtime.peak import runnable_products
from bankml_kernels.runtime.program import Step

# Intel's manual gives Skylake's imul a latency of 3 on port 1, and its shuffles port 5 alone.
CHAIN = ["imulq %rax, %rax"] * 4
SHUFFLES = [f"vpshufb %ymm14, %ymm15, %ymm{i}" for i in range(8)]


@pytest.fixture
def mca():
    return mca_for("skylake")


def mca_for(cpu):
    try:
        return find_mca(cpu)
    except BankmlError as error:
        pytest.skip(f"{error}; see .ci/run")


def test_the_binding_resource_is_named(mca):
    chain, shuffles = mca.simulate([CHAIN, [*SHUFFLES, "vpaddd (%rax), %ymm9, %ymm10"]])
    assert (chain.cycles, chain.bound) == (pytest.approx(12, 0.01), ("dependencies",))
    assert (shuffles.cycles, shuffles.bound) == (pytest.approx(8, 0.02), ("SKLPort5",))
    assert (chain.ports[0].name, chain.ports[0].cycles) == ("SKLPort1", 4)
    assert shuffles.ports[0].users[0] == "vpshufb"
    (zeros,) = mca.simulate([["xorl %eax, %eax"] * 24])  # these need no port
    assert zeros.bound == ("dispatch",)


def test_ports_that_come_in_sets_have_printable_names(mca):
    (loads,) = replace(mca, cpu="znver3").simulate([["movq (%rax), %rbx"]])
    assert {"Zn3Load.0", "Zn3Load.2"} <= {port.name for port in loads.ports}


def test_each_part_of_a_kernel_counts_as_often_as_it_ran(mca):
    lines = [
        *(Line(text, 10, "outer") for text in CHAIN),
        Line(".LBB0_2:", 0, "inner"),
        *(Line(text, 1000, "inner") for text in SHUFFLES),
        *(Line(text, 100, "inner") for text in CHAIN),  # a rare branch
        Line("divq %rcx", 0, "inner"),
    ]
    prediction = predict(lines, "skylake")
    assert prediction.loop.cycles == pytest.approx(8, 0.01)
    assert prediction.cycles == pytest.approx(8 * 1000 + 12 * 110, 0.01)
    assert not prediction.leaves_out_calls
    calling = predict([*lines, Line("callq *%rax", 1000, "inner")], "skylake")
    assert (calling.cycles, calling.leaves_out_calls) == (prediction.cycles, True)


def test_the_clock_is_a_chain_of_as_many_cycles_as_it_claims(mca):
    (step := clock_step(5000)).call()
    assert step.args[0] == 5000
    lines = in_child("the clock", lambda _: counted_lines(step))
    for cpu in "skylake", "znver3":
        assert predict(lines, cpu).loop.cycles * max(line.runs for line in lines) == pytest.approx(5000, 0.01)


def test_seconds_become_cycles_without_the_cost_of_a_step_or_of_filling_the_cache(monkeypatch):
    product = runnable_products()["vpmaddubsw, 256-bit"]
    empty, hertz = 1e-7, 2e9
    calls = np.array([[9000, 300, 500], [9000, 400, 800], [9000, 400, 1600]]) / hertz + empty
    after = np.array([[200_000, *[0] * 20, 0.5 * 3000 * 4 * product.sums]] * 3) / hertz + empty
    monkeypatch.setattr(clocking, "in_child", lambda *_: (calls, after))
    monkeypatch.setattr(clocking, "Program", list)
    steps = [Step(append, ()), clock_step(0), clock_step(0)]
    found = clocking.clocked(CountedCall(bankml.ladder("norm")[0], steps, (), 1, 1), product)
    assert list(vars(found).values()) == pytest.approx([800, 1200, hertz, 0.5])


@pytest.mark.parametrize(("measured", "warning"), [(400, "do not rely"), (800, None), (1600, "2.0 times")])
def test_a_prediction_that_is_far_from_the_measurement_says_so(mca, measured, warning):
    prediction = predict([Line(text, 100, "loop") for text in SHUFFLES], "skylake")
    cycles = Cycles(
        "block", 50, 100, 1024, 2**20, Clocked(measured, measured, 3e9, None), None, prediction, None
    )
    assert f"{mca.name} predicts 16.0 on its model of skylake" in cycles.summary
    assert "bound by port SKLPort5 (100% busy, most of all with vpshufb)" in cycles.summary
    assert [w for w in ("do not rely", "2.0 times") if w in cycles.summary] == [warning] * bool(warning)
    assert list(cycles.table["per_iteration"]) == pytest.approx([measured / 100, 8, 8], 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "tokens"), [("Q4_0", 1), ("Q4_0", 32), ("attention", 1), ("swiglu", 256)])
def test_matmuls_and_ops_are_predicted_for_the_work_that_was_measured(kind, tokens):
    mca = mca_for(cpu := llvm.get_host_cpu_name())
    assembly = lab.assembly(bankml.ladder(kind)[-1], tokens)
    cycles = assembly.cycles
    assert cycles.unpredicted is None
    assert cycles.predicted == pytest.approx(predict(assembly.lines, cpu).cycles / assembly.blocks, 0.15)
    assert cycles.nbytes < cycles.level_2_bytes
    assert cycles.ports["busy"].max() <= 1.01
    page = assembly._repr_html_()
    assert all(text in page for text in (mca.name, cpu, cycles.ports["port"][0], "Measured, whole kernel"))
    if kind == "Q4_0":
        product, runs = cycles.products
        assert runs * product.bits // 8 == 32 * cycles.blocks


@pytest.mark.slow
def test_without_llvm_mca_the_cycles_are_still_measured(monkeypatch, tmp_path):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assembly = lab.assembly(bankml.ladder("swiglu")[-1])
    assert (assembly.cycles.predicted, assembly.cycles.bound, len(assembly.cycles.ports)) == (None, (), 0)
    assert list(assembly.cycles.table["per_block"]) == [assembly.cycles.measured]
    for shown in repr(assembly), assembly._repr_html_():
        assert "Nothing is predicted: llvm-mca is not on PATH" in shown


def test_the_newest_on_the_path_is_taken_and_one_that_will_not_do_is_named(mca, monkeypatch, tmp_path):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "llvm-mca").write_text("#!/bin/sh\necho 'LLVM version 9.0.1'\n")
    (tmp_path / "llvm-mca").chmod(0o755)
    with pytest.raises(BankmlError, match=r"llvm-mca 9\.0\.1 is too old"):
        find_mca("skylake")
    (tmp_path / "llvm-mca-99").symlink_to(mca.path)
    assert find_mca("skylake").version == mca.version
    with pytest.raises(BankmlError, match="does not know this CPU, znver99"):
        find_mca("znver99")
    with pytest.raises(BankmlError, match="LLVM does not know this CPU"):
        find_mca("generic")
    with pytest.raises(BankmlError, match="llvm-mca"):
        mca.simulate([["nop", "vpnothing %ymm0, %ymm1"]])
    monkeypatch.setenv(VARIABLE, str(tmp_path / "missing"))
    with pytest.raises(BankmlError, match=r"BANKML_LLVM_MCA is .*not a program"):
        find_mca("skylake")

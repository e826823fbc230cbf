"""The roof's kernels really make the products that they are credited with."""

import platform
import re
from collections import Counter

import numba
import numpy as np
import pytest

from bankml.bench import peak
from bankml.timing.contender import Sample, Turn
from bankml_kernels.runtime.peak import PRODUCTS, PRODUCTS_PER_SUM, peak_arrays, peak_step, runnable_products
from bankml_kernels.runtime.program import Program
from support.peak import expected_totals

# ARM's verbs are spelled out elsewhere. test_kernels_arm.py runs the real instructions.
TESTED = {p.name: p for p in PRODUCTS if p.bits == 128} | runnable_products()


@pytest.mark.parametrize("product", TESTED.values(), ids=TESTED)
def test_every_sum_gains_every_product(product):
    totals, operands = peak_arrays(product, 5)
    expected, products = expected_totals(product, totals, operands, 1001)
    Program([peak_step(product, totals, operands, 1001)]).run(2)
    np.testing.assert_array_equal(totals, expected)
    assert products == 5 * 1001 * product.products_per_turn


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize("product", runnable_products().values(), ids=runnable_products())
def test_the_loop_holds_each_product_and_touches_no_memory(product):
    step = peak_step(product, *peak_arrays(product, 1), 1)
    Program([step])
    library = next(iter(step.function.overloads.values())).library
    machine = numba.core.registry.cpu_target.target_context.codegen()._tm
    text = machine.emit_assembly(library._get_module_for_linking().clone())
    loops = re.findall(r"(?s)(\.LBB\w+):((?:(?!\.LBB).)*)\tj\w+\t\1\n", text)
    (loop,) = [body for _, body in loops if product.instruction in body]
    lines = re.findall(r"(?m)^\t(?:\{vex\}\s+)?([a-z]\w+)\t([^#\n]*)", loop)
    on_vectors = [(name, operands) for name, operands in lines if "mm" in operands]
    names = [product.instruction] + ["vpaddw"] * (product.instruction == "vpmaddubsw")
    assert Counter(name for name, _ in on_vectors) == dict.fromkeys(names, product.sums * PRODUCTS_PER_SUM)
    assert len({operands.split()[-1] for name, operands in on_vectors if name == names[-1]}) >= product.sums
    assert all({256: "%ymm", 512: "%zmm"}[product.bits] in operands for _, operands in on_vectors)
    assert len(lines) - len(on_vectors) <= 2
    assert not any("(" in operands for _, operands in lines)


def test_the_record_counts_the_products_of_a_pass_on_all_threads():
    contender = peak.peak_contender(3)
    (step,) = contender.run.__self__.steps
    totals, operands, turns = step.args
    expected, products = expected_totals(runnable_products()[contender.label], totals.array, operands, turns)
    assert contender.native_seconds(contender.run(3)) > 0
    np.testing.assert_array_equal(totals.array, expected)
    record = peak.peak_of(contender, [Sample(((Turn(ns, None),),)) for ns in (7, 9)], 3)
    assert (record.instruction, record.products, record.pass_ns) == (contender.label, products, (7, 9))


def test_a_cpu_with_no_such_instruction_has_no_roof(monkeypatch):
    monkeypatch.setattr("bankml_kernels.runtime.peak.target_features", lambda: frozenset({"sse2"}))
    assert peak.peak_contender(1) is None

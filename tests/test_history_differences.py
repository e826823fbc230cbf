"""A comparison names whatever else could have moved a time, in every form that it takes."""

import json
import re
from dataclasses import fields, replace

import pytest
from bs4 import BeautifulSoup

import bankml
from bankml import Run
from bankml.bench.machine import describe_machine, describe_software
from bankml.bench.records import Machine, Software, read_record, to_json
from support.history import SAMPLES, command, noisy_run

VERSIONS = {"bankml": "0.1.0", "numba": "0.68.1", "llvmlite": "0.50.0", "ggml": "1.0.0"}


def warned(a, b):
    return " ".join(bankml.compare(a, b).warnings)


def with_software(run, **changes):
    return Run(replace(run.record, software=replace(run.record.software, **changes)))


def test_zen_3_against_zen_4_though_both_call_themselves_amd_epyc():
    zen_3 = read_record(SAMPLES / "run-gpu-v1.json")
    features = (*zen_3.software.target_features, "avx512f", "avx512vnni")
    zen_4 = Run(replace(zen_3, machine=replace(zen_3.machine, level_2_bytes=2**20)))
    text = warned(Run(zen_3), with_software(zen_4, target_features=features))
    assert "the level 2 cache is 0.5 MiB in A, and 1 MiB in B" in text
    assert "avx512vnni" in text.partition("Numba's target is")[2]
    assert "sse2" not in text


@pytest.mark.parametrize("form", ["text", "markdown", "json", "csv", "html"])
def test_each_difference_of_software_is_named_in_every_form(form, capsys, tmp_path):
    a = with_software(noisy_run(0), versions=VERSIONS)
    b = with_software(
        noisy_run(1), versions=dict.fromkeys(VERSIONS, "9.9"), kernel_source_sha256="2" * 64, ggml_flags=None
    )
    if form == "html":
        text = BeautifulSoup(bankml.compare(a, b)._repr_html_(), "html.parser").get_text()
    else:
        for name, run in ("a", a), ("b", b):
            (tmp_path / name).write_bytes(to_json(run.record))
        text = command(capsys, "compare", tmp_path / "a", tmp_path / "b", "--format", form)
        text = " ".join(json.loads(text)["warnings"]) if form == "json" else text
    for name in ("bankml is 0.1.0", "Numba is 0.68.1", "llvmlite is 0.50.0", "ggml is 1.0.0"):
        assert f"{name} in A, and 9.9 in B" in text
    assert "the kernels' source hash is 111111111111 in A, and 222222222222 in B" in text
    assert "ggml's build is present in A, and not recorded in B" in text


def test_a_new_run_records_what_tells_cpus_compilers_and_code_apart():
    a = replace(noisy_run(0).record, machine=describe_machine(), software=describe_software(None))
    a = replace(a, checks=(replace(a.checks[0], sha256="a" * 64),))
    b = replace(
        a,
        machine=replace(a.machine, cpu_family="X", cpu_model="Y"),
        software=replace(a.software, source_sha256="f" * 64, versions=a.software.versions | {"llvm": "1"}),
        checks=(replace(a.checks[0], sha256="b" * 64),),
    )
    text = warned(Run(a), Run(b))
    for name in ("CPU's family", "CPU's model", "LLVM", "bankml's source hash", "code of tuned for Q8_0"):
        assert re.search(rf"{name} is [\da-fx.]+ in A", text)


def test_the_plot_warns_too():
    plot = bankml.compare(noisy_run(0), with_software(noisy_run(1), kernel_source_sha256="2" * 64)).plot()
    assert "Software differs" in plot.texts[-1].get_text()


def another(value):
    match value:
        case bool():
            return not value
        case int() | float():
            return 2 * value
        case tuple():
            return value[1:]
        case dict():
            return {**value, "libggml-cpu": "f" * 64}
    return "other"


@pytest.mark.parametrize(
    ("part", "name"),
    [
        (part, field.name)
        for part, kind in (("machine", Machine), ("software", Software))
        for field in fields(kind)
    ],
)
def test_no_field_of_the_machine_or_the_software_is_passed_over(part, name):
    a = noisy_run(0).record
    value = getattr(getattr(a, part), name)
    unset = {"cpu_quota": 1.5, "llama_cpp_threads": 1}
    changed = replace(getattr(a, part), **{name: unset.get(name) or another(value)})
    (warning,) = bankml.compare(Run(a), Run(replace(a, **{part: changed}))).warnings
    assert warning.startswith("Machines differ" if part == "machine" else "Software differs")


def test_another_library_is_named_by_its_hash_and_an_unrecorded_one_is_not_taken_for_the_same():
    a, b = (with_software(noisy_run(0), libraries={"libggml-cpu": digit * 64}) for digit in "ab")
    assert "the hash of libggml-cpu is aaaaaaaaaaaa in A, and bbbbbbbbbbbb in B" in warned(a, b)
    assert "the hash of libggml-cpu is not recorded in A" in warned(noisy_run(0), b)


def test_the_gpu_the_plan_and_the_clock_are_named():
    a = read_record(SAMPLES / "run-gpu-v1.json")
    text = warned(Run(a), Run(replace(a, gpu=replace(a.gpu, driver="newer", shader_sha256="f" * 64))))
    assert "(newer) in B" in text
    assert "the shaders' hash" in text

    plan = bankml.Plan.load(SAMPLES / "plan-v1.json")
    moved = replace(plan, ops=(replace(plan.ops[0], kernel="other"), *plan.ops[1:]))
    assert "the plan of fast" in warned(*(noisy_run(0, plans={"fast": each}) for each in (plan, moved)))

    def at(mhz):
        record = noisy_run(0).record
        races = (replace(r, conditions=replace(r.conditions, frequency_mhz=mhz)) for r in record.races)
        return Run(replace(record, races=tuple(races)))

    assert warned(at(3000.0), at(2000.0)) == "The CPU ran at 3,000 MHz in A, and at 2,000 MHz in B."
    assert warned(at(3000.0), at(2950.0)) == ""


def test_a_kernel_that_changed_among_the_repeats_is_shown():
    record = noisy_run(2).record
    ours, *others = record.races[0].entries
    race = replace(record.races[0], entries=(replace(ours, kernels={"Q8_0": "mine"}), *others))
    table = bankml.compare(noisy_run(0), [noisy_run(1), Run(replace(record, races=(race,)))]).table
    assert table["changed"][0] == "tuned to mine or tuned"

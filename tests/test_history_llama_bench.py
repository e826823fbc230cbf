"""llama-bench's JSON as ik_llama.cpp prints it. The figures are made up; the fields are from its source."""

import json

import pytest

import bankml
from bankml import BankmlError
from bankml.history.documents import read_documents, stored_document
from bankml.history.series import series_of
from support.history import command


def ik(label, prompt, decoded, timed, seconds=3.2, **more):
    return {
        "build_commit": "8337e4c",
        "build_number": 4000,
        "cuda": False,
        "cpu_info": "AMD EPYC",
        "gpu_info": "",
        "model_filename": "m.gguf",
        "model_type": "llama 1B Q4_0",
        "model_size": 10**9,
        "model_n_params": 10**9,
        "n_threads": 2,
        "flash_attn": True,
        "ser": "-1,0",
        "repack": True,
        "n_prompt": prompt,
        "n_gen": decoded,
        "test_time": "2026-01-01T00:00:00Z",
        "avg_ns": round(seconds * 1e9),
        "avg_ts": timed / seconds,
        "test": label,
        "samples_ns": [round(seconds * 1e9)] * 5,
        "samples_ts": [float(f"{timed / seconds:g}")] * 5,
    } | more


def four(**more):
    kinds = (
        ("pp512", 512, 0, 512),
        ("tg32", 0, 32, 32),
        ("pp512+tg32", 512, 32, 544),
        ("tg32@pp512", 512, 32, 32),
    )
    return [ik(*kind, **{name: value(n) for name, value in more.items()}) for n, kind in enumerate(kinds)]


@pytest.fixture
def saved(tmp_path):
    def save(tests, name="a.json"):
        (tmp_path / name).write_text(tests if isinstance(tests, str) else json.dumps(tests, indent=2))
        return tmp_path / name

    return save


@pytest.mark.parametrize("labelled", [True, False])
def test_each_kind_of_test_has_its_own_tokens_and_depth_and_agrees_with_samples_ts(saved, labelled):
    tests = [{k: v for k, v in test.items() if labelled or k != "test"} for test in four()]
    (run,) = read_documents(saved(tests))
    every = series_of(stored_document(run.summary, run.text))
    assert [tuple(series.case) for series in every] == [
        ("end-to-end prefill", 2, 512, 0),
        ("end-to-end decode", 2, 32, 0),
        ("prefill 512, then decode", 2, 544, 0),
        ("end-to-end decode", 2, 32, 512),
    ]
    assert every[-1].seconds == pytest.approx([0.1] * 5)
    for series, test in zip(every, tests, strict=True):
        assert 1 / series.seconds == pytest.approx(test["samples_ts"], rel=1e-5)


def test_decoding_after_a_prompt_meets_llama_cpps_decoding_at_that_depth(saved):
    theirs = ik(None, 0, 32, 32, seconds=6.4, n_depth=512, flash_attn=1)
    comparison = bankml.compare(saved([theirs]), saved(four()[-1:], "b.json"))
    (row,) = comparison.table[["depth", "ms_a", "ms_b"]].to_numpy().tolist()
    assert row == pytest.approx([512, 200, 100])
    assert comparison.warnings == ()  # flash_attn is 1 in one, and true in the other


@pytest.mark.parametrize("kind", [float, int, str])
def test_a_result_is_no_setting(saved, kind):
    a, b = (four(rss_hwm_mib=lambda n, base=base: kind(base + n)) for base in (900, 950))
    comparison = bankml.compare(saved(a), saved(b, "b.json"))
    assert (list(comparison.table["contender"]), comparison.warnings) == (["llama-bench"] * 4, ())
    assert len(read_documents(saved(a + b))) == 2


def test_only_what_tells_tests_apart_is_in_a_name_and_other_settings_still_warn(saved):
    on, off = four(page_faults=lambda n: n), four(page_faults=lambda n: n, flash_attn=lambda n: False)
    (run,) = read_documents(saved(on + off))
    assert {s.contender for s in series_of(run)} == {"llama-bench flash_attn=0", "llama-bench flash_attn=1"}
    assert (
        "flash_attn is 0 then 1 in A, and 1 in B"
        in bankml.compare(saved(on + off), saved(on, "b")).warnings[0]
    )


def test_lines_printed_while_a_model_loads_are_passed_over(saved, capsys, tmp_path):
    text = json.dumps(four(), indent=2)
    noisy = text.replace("[\n", "[\nimpl: using THP with page size 2 MiB ..... done\n", 1)
    noisy = noisy.replace("  },\n", "  }============ Repacked 7 tensors\n,\n", 1)
    assert read_documents(saved(noisy))[0].summary.id == read_documents(saved(text))[0].summary.id
    assert " 100 " in command(capsys, "runs", "show", saved(noisy), "--store", tmp_path / "store")
    with pytest.raises(BankmlError, match="cut short"):
        read_documents(saved(noisy[:-2]))


@pytest.mark.parametrize("rates", [[170.0] * 5, [10.0], ["ten"] * 5, [10**400] * 5, 10])
def test_a_test_whose_rates_contradict_its_label_is_refused(saved, rates):
    with pytest.raises(BankmlError, match="not those of 32 tokens"):
        read_documents(saved([ik("tg32@pp512", 512, 32, 32, samples_ts=rates)]))

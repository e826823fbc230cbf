"""`bankml bench --jsonl`"""

import json
from pathlib import Path

import pytest

import bankml
from bankml.bench import device, machine
from bankml.gguf import open_model, resolve_source
from bankml.reference.llama import LlamaCpp
from support.engine import TINY
from support.history import command

pytestmark = pytest.mark.slow
FROZEN = Path(__file__).parents[1] / "data" / "frozen-smollm2-135m-f16.json"
SHORT = "--prompt", 8, "--decode", 3, "--threads", 1


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, source=TINY, status=0):
        printed = command(capsys, "bench", source, "--jsonl", "out.jsonl", *SHORT, *words, status=status)
        return printed if status == 1 else [*map(json.loads, Path("out.jsonl").read_text().splitlines())]

    return run


def test_one_warm_up_and_five_samples_each_have_a_record(bench):
    records = bench()
    assert [record["warm_up"] for record in records] == [True] + [False] * 5
    engine = bankml.load(TINY, threads=1)
    expected = engine.complete(device.prompt_ids(engine, 8), max_tokens=4, temperature=0).tokens
    for record in records:
        assert (record["generated_ids"], record["matches_frozen"]) == (expected, None)
        assert record["model_sha256"] == open_model(resolve_source(TINY)).sha256()
        assert record["time_to_first_token_s"] > 8 / record["prefill_tokens_per_s"] > 0
        assert record["before"].keys() == {"affinity", "governor", "frequency_mhz", "temperature_c"}
        assert (record["fast_path"], record["kernels"]["Q8_0"]) == (True, [bankml.ladder("Q8_0")[-1].name])


def test_the_sample_has_no_field_that_a_new_record_lacks(bench):
    sample = json.loads((Path(__file__).parent / "samples" / "requests-v1.jsonl").read_text())
    (record,) = bench("--warm-ups", 0, "--samples", 1)
    assert {name: type(value) for name, value in sample.items()} == {
        name: type(record[name]) for name in sample
    }


def test_a_fallback_is_not_called_the_fast_path(bench):
    (record,) = bench("--kernels", "reference", "--warm-ups", 0, "--samples", 1)
    assert not record["fast_path"]
    assert "Q8_0 ran on 'reference', which is not a tuned kernel" in record["invalid_reasons"]


def test_a_change_of_governor_spoils_the_request(bench, monkeypatch):
    governors = iter(["performance", "performance", "powersave"])
    monkeypatch.setattr(machine, "_governor", lambda: next(governors))
    assert "the governor changed" in bench("--warm-ups", 0, "--samples", 1)[0]["invalid_reasons"]


def test_ids_that_differ_from_the_frozen_record_fail(bench):
    bench("--freeze", "frozen.json")
    assert all(record["matches_frozen"] for record in bench("--frozen", "frozen.json"))
    assert "another prompt" in bench("--frozen", "frozen.json", "--prompt", 9, status=1)
    assert "covers 3 decoded" in bench("--frozen", "frozen.json", "--decode", 4, status=1)
    assert "another model" in bench("--frozen", FROZEN, status=1)
    frozen = json.loads(Path("frozen.json").read_text())
    frozen["generated_ids"][2] ^= 1
    Path("frozen.json").write_text(json.dumps(frozen), "utf-8-sig")
    for record in bench("--frozen", "frozen.json", status=4):
        assert "the generated ids differ from the frozen record's, from token 2" in record["invalid_reasons"]


def test_the_shipped_record_is_llama_cpps_and_ours(bench, smollm2):
    frozen, path = device.read_frozen(FROZEN), smollm2("F16")
    with LlamaCpp(path) as llama:
        ids = device.prompt_ids(bankml.load(path, context=128), 64)
        for token in frozen.generated_ids:
            assert llama.feed(ids).argmax() == token
            ids = [token]
    words = "--prompt", 64, "--decode", 16, "--samples", 1, "--frozen", FROZEN
    assert all(record["matches_frozen"] for record in bench(*words, source=path))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--samples", 0), "samples must be"),
        (("--rounds", 3), "--rounds does not go with --jsonl"),
        (("--threads", 1, 2), "one thread count"),
        (("--prompt", 9000), "exceed the context"),
        (("--jsonl", "model.gguf"), "is a model or a folder"),
    ],
)
def test_a_bad_request_names_its_cause(bench, words, cause):
    assert cause in bench(*words, status=1)

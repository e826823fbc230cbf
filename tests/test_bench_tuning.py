"""`bankml bench --tune`, and what its winners change."""

from dataclasses import replace
from pathlib import Path

import numba
import pytest

import bankml
from bankml.bench import tuning
from bankml.bench.statistics import Ratio
from bankml.cli import main
from bankml.matmul.catalogue import resolve_kernel
from bankml.matmul.tuned import Winner, save_winners, winners

SAMPLE = Path(__file__).parent / "samples/tuning-v1.json"
MODEL = "synthetic:tiny-llama:Q8_0"
SAME, FASTER, MUCH_FASTER = Ratio(1.02, 0.9, 1.1), Ratio(1.1, 1.05, 1.2), Ratio(1.5, 1.4, 1.6)
SLOWER = Ratio(0.9, 0.8, 0.95)


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("BANKML_TUNING", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


@pytest.mark.parametrize(
    ("decode", "prefill", "expected"),
    [
        ([SAME, SAME], [SAME, SAME], 0),
        ([SAME, FASTER], [SAME, SAME], 1),
        ([SAME, MUCH_FASTER], [SAME, SLOWER], 0),
        ([SAME, FASTER, SAME], [SAME, SAME, MUCH_FASTER], 2),
    ],
)
def test_only_a_clear_gain_with_no_loss_unseats_the_default(decode, prefill, expected):
    assert tuning.best(decode, prefill) == expected


@pytest.mark.slow
@pytest.mark.parametrize("saving", [bytes, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")])
def test_a_version_1_tuning_decides_what_fast_and_no_thread_count_mean(saved, saving):
    saved.write_bytes(saving(SAMPLE.read_bytes()))
    engine = bankml.load(MODEL)
    assert set(engine.kernels.query("op == 'matmul'").kernel) == {"interleaved_avx2_4x2048"}
    assert (engine.threads, engine.prefill_threads) == (1, 2)
    assert bankml.load(MODEL, threads=3).prefill_threads == 3
    assert resolve_kernel("Q8_0", "exact").name.startswith("ordered")
    assert resolve_kernel("Q4_0", "fast") == bankml.ladder("Q4_0")[-1]


def test_a_tuning_that_cannot_be_used_is_named(saved):
    save_winners({"Q8_0": Winner("gone", 1, 1)})
    with pytest.raises(bankml.BankmlError, match=r"tuning\.json.*gone"):
        resolve_kernel("Q8_0", "fast")
    saved.write_text(SAMPLE.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(bankml.BankmlError, match=r"(?s)tuning\.json.*version"):
        resolve_kernel("Q8_0", "fast")


@numba.njit
def does_nothing(weights, x, out):
    pass


@pytest.mark.slow
def test_tuning_checks_every_variant_and_keeps_other_formats(monkeypatch, tmp_path, capsys):
    save_winners({"Q4_0": (other := Winner("interleaved_avx2", 1, 1))})
    broken = replace(bankml.ladder("Q8_0")[-1], name="quick_and_wrong", matvec=does_nothing)
    real = tuning.variants("Q8_0")
    monkeypatch.setattr(tuning, "variants", lambda format: (*real, broken))
    monkeypatch.setattr(tuning, "invalid_reasons", lambda *_: ())  # the test machine may be busy
    assert main(["bench", MODEL, "--tune", "--quick", "--only", "ladder", "--out", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    assert f"Q8_0: {resolve_kernel('Q8_0', 'fast').name} is the best" in said
    assert "quick_and_wrong failed the check" in said
    assert set(winners()) == {"Q4_0", "Q8_0"}
    assert winners()["Q4_0"] == other


@pytest.mark.slow
def test_a_disturbed_tuning_saves_nothing(monkeypatch, saved):
    monkeypatch.setattr(tuning, "invalid_reasons", lambda *_: ("another process took a core",))
    with pytest.raises(bankml.BankmlError, match="another process took a core"):
        tuning.tune(MODEL, quick=True, progress=False)
    assert not saved.exists()

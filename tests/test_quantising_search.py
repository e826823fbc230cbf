"""Swapping formats, sensitivity, the mix and a new type's evidence, on synthetic weights."""

import gc
import hashlib
import itertools
import re

import numpy as np
import pandas as pd
import pytest
import torch

import bankml
from bankml import BankmlError
from bankml.cli import main
from bankml.gguf import open_model, resolve_source
from bankml.quantising import speeds, trials
from bankml.quantising.allocation import Budget, allocate, total
from bankml.quantising.budgets import checked_size
from bankml.quantising.search import steady_means
from bankml.report.mix_plot import trade_offs
from bankml.scoring.texts import CALIBRATION, SAMPLE, split_text, windows_of
from bankml.timing import Pace
from support.engine import edited, random_ids
from support.history import SAMPLES

TEXT = SAMPLE.read_text(encoding="utf-8")
SMALL = {"window": 32, "windows": 2, "progress": False}
FEW = {"formats": ["Q4_0", "Q5_0", "Q8_0"], "text": TEXT[:5000], "check_windows": 2, "progress": False}
DOWN = "blk.1.ffn_down.weight"


@pytest.fixture(scope="module")
def source():
    return resolve_source("synthetic:tiny-llama:F16", progress=False)


@pytest.fixture(scope="module")
def engine(source):
    return bankml.load(source, threads=1, context=512)


@pytest.fixture(autouse=True)
def quick_and_afresh(monkeypatch, tmp_path):
    monkeypatch.setattr(speeds, "_PACE", Pace(rounds=5))
    monkeypatch.setattr("bankml.quantising.journal.cache_folder", lambda: tmp_path)


def logits(engine):
    return engine.session().feed(random_ids(20))


def test_a_swap_is_the_file_that_convert_writes_and_shares_the_rest(engine, source, tmp_path):
    imatrix, recipe = bankml.imatrix(engine, TEXT, **SMALL), {"ffn_down": "Q4_0", "token_embd": "Q8_0"}
    before, swapped = logits(engine), engine.with_formats(recipe, imatrix=imatrix)
    bankml.convert(source, tmp_path / "out.gguf", "F16", imatrix=imatrix, recipe=recipe)
    np.testing.assert_array_equal(logits(swapped), logits(bankml.load(tmp_path / "out.gguf", threads=1)))
    np.testing.assert_array_equal(logits(engine), before)
    kept = set(swapped.model.layers) & set(engine.model.layers)
    assert len(kept) == len(engine.model.layers) - 3
    assert all(swapped.model.layers[site].weights is engine.model.layers[site].weights for site in kept)


def test_a_second_swap_starts_from_the_files_weights_and_keeps_the_first(engine):
    coarse = engine.with_formats({"ffn_down": "Q4_0", "attn_q": "Q4_0"})
    direct = engine.with_formats({"ffn_down": "Q8_0", "attn_q": "Q4_0"})
    np.testing.assert_array_equal(logits(coarse.with_formats({"ffn_down": "Q8_0"})), logits(direct))


def test_llama_cpp_and_receipts_get_the_swapped_weights_and_not_the_files(engine):
    swapped = engine.with_formats("Q4_0")
    path = swapped.file.path
    assert open_model(path).tensors[DOWN].format.name == "Q4_0"
    receipt = swapped.complete([1, 2], max_tokens=1).receipt
    assert receipt.model_sha256 == hashlib.sha256(path.read_bytes()).hexdigest() != engine.file.sha256()
    assert swapped.file.nbytes == path.stat().st_size
    assert path.stat().st_nlink == 0  # or a killed process would leave it
    del swapped, receipt
    gc.collect()
    assert not path.exists()


def test_a_redefined_format_is_quantised_again(engine):
    def swapped(levels):
        return engine.with_formats({DOWN: bankml.define_format("SWAP", block=32, bits=2, levels=levels)})

    first, second = swapped([-127, -40, 40, 127]), swapped([-127, -10, 10, 127])
    assert not np.array_equal(first.file.tensors[DOWN].values(), second.file.tensors[DOWN].values())


@pytest.mark.parametrize(
    ("formats", "cause"),
    [({}, "is empty"), ({"attn_norm": "Q8_0"}, "matches no matrix"), ({"ffn_up": "Q9"}, "'Q9'"), (3, "3")],
)
def test_a_bad_swap_is_refused(engine, formats, cause):
    with pytest.raises(BankmlError, match=cause):
        engine.with_formats(formats)


@pytest.mark.parametrize("model", ["tiny-llama", "tiny-lfm2"])  # the second is tied, and has convolutions
def test_each_trial_equals_a_whole_run_of_the_swapped_model(model):
    engine = bankml.load(f"synthetic:{model}:F16", threads=1, context=512)
    table = bankml.sensitivity(engine, "Q4_0", TEXT, **SMALL).table
    assert len(table) == sum(len(t.shape) == 2 and t.cols > 3 for t in engine.file.tensors.values())

    def predictions(engine):
        rows = [
            engine.session().feed(ids, every=True)[16:] for ids in windows_of(TEXT, engine.tokenizer, 32, 2)
        ]
        return torch.tensor(np.concatenate(rows)).double().log_softmax(-1)

    expected = predictions(engine)
    for row in table.iloc[[0, 1, 9, -2, -1]].itertuples():
        found = predictions(engine.with_formats({row.tensor: "Q4_0"}))
        kl = torch.nn.functional.kl_div(found, expected, reduction="batchmean", log_target=True)
        assert row.kl == pytest.approx(kl.item(), rel=5e-3)


def test_an_interrupted_sensitivity_goes_on_where_it_stopped(engine, monkeypatch):
    ran, run = [], trials.Trials._run

    def counted(self, tensor):
        ran.append(tensor.name)
        if len(ran) == 3:
            raise KeyboardInterrupt
        return run(self, tensor)

    monkeypatch.setattr(trials.Trials, "_run", counted)
    options = {"tensors": "ffn_down", **SMALL}
    with pytest.raises(KeyboardInterrupt):
        bankml.sensitivity(engine, ["Q4_0", "Q8_0"], TEXT, **options)
    result = bankml.sensitivity(engine, ["Q4_0", "Q8_0"], TEXT, **options)
    assert len(ran) == 6 + 1
    other = bankml.sensitivity(engine, ["Q4_0", "Q8_0"], TEXT[100:], **options)
    assert len(ran) == 7 + 6
    assert not result.table["kl"].equals(other.table["kl"])
    assert [axes.get_title("left") for axes in result.plot().axes[:2]] == ["Q4_0", "Q8_0"]


def test_a_stand_in_is_named():
    result = bankml.sensitivity("synthetic:tiny-qwen3:F16", "Q4_K", TEXT, tensors="blk.1.ffn_*", **SMALL)
    assert list(result.table["stored_as"]) == ["Q4_K", "Q4_K", "Q5_0"]
    assert "as Q5_0" in str(result)


@pytest.mark.parametrize("seed", range(8))
def test_the_allocation_is_the_best_of_all_that_fit(seed):
    rng = np.random.default_rng(seed)
    losses, sizes, seconds = rng.lognormal(-8, 2, (5, 3)), rng.integers(1, 99, (5, 3)), rng.random((5, 3))
    losses[0, 0], budgets = np.inf, [Budget(sizes, 230.5), Budget(seconds, 2.6)]
    choices = map(np.array, itertools.product(range(3), repeat=5))
    fitting = [total(losses, c) for c in choices if all(each.spent(c) <= each.most for each in budgets)]
    found, best = allocate(losses, budgets), min(fitting, default=np.inf)
    assert (np.inf if found is None else total(losses, found)) == pytest.approx(best, rel=1e-3)


def test_a_few_fragile_tokens_do_not_decide_which_matrix_matters():
    kl = np.outer([3.0, 1.0], np.random.default_rng(0).lognormal(0, 1, 256))
    kl[1, :4] = 1000
    first, second = steady_means(kl)
    assert kl[1].mean() > 3 * kl[0].mean()
    assert 2.5 < first / second < 3
    assert first + second == pytest.approx(kl.sum(axis=0).mean())


@pytest.mark.parametrize(
    ("given", "size"),
    [("270MB", 27e7), (" 1.5 GiB", 3 << 29), ("270,000,000", 27e7), ("2.7e8", 27e7), ("q4_k_m", "Q4_K_M")],
)
def test_a_size_as_people_type_it(given, size):
    assert checked_size(given) == size


@pytest.mark.parametrize("given", ["1,5GB", "1.4", "270", "big", -1, 0, True, float("nan"), "Q4_0"])
def test_a_size_that_is_none_is_refused(given):
    with pytest.raises(BankmlError, match="size is a number of bytes"):
        checked_size(given)


@pytest.mark.slow
def test_a_mix_spends_its_bits_where_they_matter_and_llama_quantize_makes_it_again(
    source, llama_program, tmp_path
):
    tensors = open_model(source).tensors
    scales = {DOWN: 8, "blk.2.ffn_down.weight": 1 / 64}
    path = edited(
        source, tmp_path / "m.gguf", {}, {n: np.float16(s * tensors[n].values()) for n, s in scales.items()}
    )
    mix = bankml.mix(path, size="Q5_0_MIX", threads=1, **FEW)
    loud, quiet = (mix.recipe[name].bits_per_weight for name in scales)
    assert loud > quiet == 4.5
    table = mix.table.set_index("name")
    assert table.loc["Q5_0_MIX", "kl_ratio_high"] < 0.9
    mix.convert(ours := tmp_path / "mix.gguf")
    assert 0.99 < ours.stat().st_size / table.loc["Q5_0_MIX", "file_bytes"] <= 1
    assert ours.stat().st_size == table.loc["mix", "file_bytes"]
    mix.imatrix.save(tmp_path / "i.gguf")
    mix.save_recipe(tmp_path / "r.txt")
    llama_program(
        "quantize", "--imatrix", tmp_path / "i.gguf", *mix.arguments, path, tmp_path / "a.gguf", "Q8_0", 1
    )
    bankml.convert(path, tmp_path / "b.gguf", imatrix=tmp_path / "i.gguf", recipe=tmp_path / "r.txt")
    for again in "a.gguf", "b.gguf":
        for name, tensor in open_model(tmp_path / again).tensors.items():
            np.testing.assert_array_equal(tensor.blocks, open_model(ours).tensors[name].blocks, name)
    assert mix.plot().png() != mix.plot_recipe().png()


@pytest.mark.parametrize("predicted", [0.01, 0.1, 1])
def test_the_plot_shows_a_lone_mixs_interval_and_the_predicted_curve_wherever_it_lies(predicted):
    row = {"name": "mix", "file_bytes": 2e6, "kl": 0.1, "kl_ratio_low": np.nan, "kl_ratio_high": np.nan}
    row |= {
        "kl_low": 0.09,
        "kl_high": 0.12,
        "tokens_per_s": 9,
        "tokens_per_s_low": 8,
        "tokens_per_s_high": 10,
    }
    curve = np.array([[1e6, 4 * predicted], [2e6, predicted], [3e6, predicted / 4]])
    axes = trade_offs(pd.DataFrame([row]), curve, None, (2e6, None), "").axes[0]
    low, high = axes.get_ylim()
    assert low < min(0.1, predicted) <= max(0.1, predicted) < high
    _, _, (_, bar) = axes.containers[0]
    assert bar.get_segments()[0][:, 1] == pytest.approx([0.09, 0.12])


def test_the_command_leaves_the_importance_that_its_recipe_needs(engine, source, tmp_path, capsys):
    (given := bankml.imatrix(engine, TEXT, **SMALL)).save(tmp_path / "given.gguf")
    bankml.imatrix(engine, TEXT[500:], **SMALL).save(tmp_path / "m.imatrix.gguf")
    for imatrix in "given.gguf", "m.imatrix.gguf":
        words = "--size", "2MB", "--formats", "q4_0", "--against", "--windows", 1, "--check-windows", 1
        assert (
            main(
                list(map(str, ["mix", source, tmp_path / "m.gguf", *words, "--imatrix", tmp_path / imatrix]))
            )
            == 0
        )
        assert bankml.Imatrix.load(tmp_path / "m.imatrix.gguf") == given
    assert "results from an earlier one" in capsys.readouterr().out
    again = engine.with_formats(tmp_path / "m.recipe.txt", imatrix=given)
    np.testing.assert_array_equal(logits(again), logits(bankml.load(tmp_path / "m.gguf", threads=1)))


def test_a_swap_says_what_the_importance_matrix_lacks(engine, caplog):
    engine.with_formats({"ffn_up": "Q4_0"}, imatrix=SAMPLES / "imatrix-v1.gguf")
    assert "the importance matrix lacks 3 matrices" in caplog.text


def test_a_budget_is_refused_before_any_trial_with_the_nearest_that_can_be_met(engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trials.Trials, "kl", None)
        with pytest.raises(BankmlError, match=r"the nearest is [\d,.]+ tokens/s"):
            bankml.mix(engine, tokens_per_s=1e9, **FEW)
        with pytest.raises(BankmlError, match="the nearest is") as refusal:
            bankml.mix(engine, size=1000, **FEW)
        least = int(re.search(r"nearest is ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
        with pytest.raises(BankmlError, match="the nearest is"):
            bankml.mix(engine, size=least - 1, **FEW)
    mix = bankml.mix(engine, size=least, tokens_per_s=1, against=[], **FEW)
    assert {str(format) for format in mix.recipe.values()} == {"Q4_0"}
    assert mix.table["file_bytes"][0] <= least
    assert mix.predicted_tokens_per_s > 1


def test_a_mix_for_speed_takes_the_formats_that_were_timed_as_fast(engine, monkeypatch):
    def timed(engine, formats, progress):
        real = speeds.time_kernels(engine, formats, progress)
        seconds = {key: 1e-3 if str(key[1]) == "Q5_0" else 1.0 for key in real.matmuls}
        return speeds.KernelTimes(seconds, 0.0, real.control, real.control_seconds, ())

    monkeypatch.setattr("bankml.quantising.search.time_kernels", timed)
    mix = bankml.mix(engine, tokens_per_s=10, against=[], **FEW)
    assert set(mix.tensors.query("tensor != 'token_embd.weight'")["format"]) == {"Q5_0"}
    assert mix.predicted_tokens_per_s == pytest.approx(1000 / 22)
    assert str(mix.recipe["token_embd.weight"]) == "F16"  # looking a row up costs no time


@pytest.mark.parametrize(
    ("disturbances", "ending"), [((), "tokens/s"), (("others took a CPU",), "CPU, .* idle")]
)
def test_a_refused_speed_says_if_the_machine_was_busy(engine, monkeypatch, disturbances, ending):
    times = speeds.KernelTimes({}, 1.0, None, 1.0, disturbances)
    monkeypatch.setattr("bankml.quantising.search.time_kernels", lambda *_: times)
    with pytest.raises(BankmlError, match=f"the nearest is 1 .*{ending}$"):
        bankml.mix(engine, tokens_per_s=2, **FEW)


def test_the_check_is_on_text_that_the_search_did_not_see(engine):
    text = CALIBRATION.read_text(encoding="utf-8")
    seen, unseen = split_text(text)
    assert seen + unseen == text
    assert not {line for line in unseen.splitlines() if len(line) > 120} & set(seen.splitlines())
    for options, cause in [
        ({"text": TEXT, "held_out": TEXT[2000:6000]}, "also in the text"),
        ({"text": "n.txt"}, "give a file as a pathlib.Path"),
    ]:
        with pytest.raises(BankmlError, match=cause):
            bankml.mix(engine, size="2MB", **options)


@pytest.mark.slow
def test_evidence_has_the_reference_similar_types_and_llama_cpps_speeds(engine):
    own = bankml.define_format("EV4", block=32, bits=4, levels=list(range(-120, 121, 16)))
    result = bankml.evidence(
        engine, own, TEXT, against=["Q4_0", "Q8_0"], windows=1, prompt=16, progress=False
    )
    table = result.table.set_index("side")
    alone = bankml.quality(engine, engine.with_formats(own), TEXT, windows=1, paths="prefill", progress=False)
    assert table.loc["EV4", "kl"] == alone.table["kl"][1] > 10 * table.loc["Q8_0", "kl"]
    assert list(table["decode_llama_cpp"].isna()) == [False, True, False, False]
    assert (table[["prefill", "decode"]] > 0).all(axis=None)
    assert re.search(r"\| EV4 \| 4\.5\d \|", result.markdown())
    with pytest.raises(BankmlError, match="against F16 or BF16"):
        bankml.evidence("synthetic:tiny-llama:Q8_0", own)


def test_percentiles_and_the_change_in_probability_are_llama_perplexitys(source, llama_program, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT[:3000].strip())
    # Back in F16, so that the two programs' roundings of activations play no part.
    bankml.convert(source, tmp_path / "q.gguf", "Q4_0")
    bankml.convert(tmp_path / "q.gguf", coarse := tmp_path / "coarse.gguf", "F16")
    common = "-c", 128, "-b", 128, "-t", 1, "--kl-divergence-base", tmp_path / "base"
    llama_program("perplexity", "-m", source, "-f", text, *common)
    # It exits without waiting for its logging thread, so on a busy machine its last lines are often lost.
    outputs = (llama_program("perplexity", "-m", coarse, *common, "--kl-divergence") for _ in range(30))
    said = next(output for output in outputs if "Same top p:" in output)
    result = bankml.quality(source, coarse, text, window=128, paths="prefill", threads=1, progress=False)

    def theirs(name, measure):
        return float(re.search(rf"\b{re.escape(name)} +{measure} *: +(\S+?)[%\s]", said)[1])

    ours, row = result.percentiles.set_index("percentile"), result.table.iloc[1]
    for name, percentile in {"Median": 50, "90.0%": 90, "99.0%": 99, "10.0%": 10}.items():
        assert ours.loc[percentile, "kl"] == pytest.approx(theirs(name, "KLD"), rel=0.03)
        assert 100 * ours.loc[percentile, "delta_p"] == pytest.approx(theirs(name, "Δp"), rel=0.03, abs=2e-3)
    assert row["kl"] == pytest.approx(theirs("Mean", "KLD"), rel=0.01)
    assert 100 * row["delta_p_rms"] == pytest.approx(theirs("RMS", "Δp"), rel=0.02, abs=2e-3)

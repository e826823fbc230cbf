"""Perplexity, KL divergence and their intervals."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup

import bankml
from bankml.bench.statistics import mean_of, rate_of, skewed_mean_of
from bankml.cli import main
from bankml.gguf import resolve_source
from bankml.reference.llama import LlamaCpp
from bankml.scoring.texts import SAMPLE, windows_of
from support.engine import TINY, edited, python_swiglu
from support.gguf_files import llama_logits

pytestmark = pytest.mark.slow

TEXT = SAMPLE.read_text(encoding="utf-8")
SMALL = {"window": 32, "threads": 1, "progress": False}


@pytest.fixture(scope="module")
def engine():
    return bankml.load(TINY, threads=1, context=512)


@pytest.fixture(scope="module")
def coarse(tmp_path_factory):
    path = tmp_path_factory.mktemp("quality") / "coarse.gguf"
    assert main(["convert", TINY, str(path), "--format", "Q4_0"]) == 0
    return path


@pytest.mark.parametrize(("sigma", "tokens"), [(1, 60), (1.5, 255), (2, 255), (2, 1020)])
def test_the_interval_of_a_kl_divergence_covers_a_mean_that_few_tokens_make(sigma, tokens):
    texts, mean = np.random.default_rng(0).lognormal(0, sigma, (1500, tokens)), np.exp(sigma**2 / 2)
    assert 0.945 < np.mean([low < mean < high for _, low, high in map(skewed_mean_of, texts)]) < 0.99


def test_intervals_cover_the_mean_of_correlated_scores_where_naive_ones_do_not():
    noise = np.random.default_rng(0).exponential(size=(600, 2040))
    series = [np.convolve(row, np.ones(40) / 40, "valid") for row in noise]
    covered = np.mean([low < 1 < high for _, low, high in map(mean_of, series)])
    naive = np.mean([abs(row.mean() - 1) < 1.96 * row.std() / len(row) ** 0.5 for row in series])
    assert naive < 0.5
    assert 0.91 < covered < 0.98


def test_a_rate_without_a_miss_still_has_an_interval():
    assert rate_of(np.ones(100, bool)) == pytest.approx((1, 0.963, 1), abs=5e-4)  # Wilson's, from tables


def test_every_figure_equals_torchs_from_the_same_logits(engine, coarse):
    # A second half of 75 tokens takes a whole batch and a ragged one.
    result = bankml.quality(engine, coarse, TEXT[:500], window=150, threads=1, progress=False)
    ids = engine.tokenizer.with_bos(engine.tokenizer.encode(TEXT[:500]))
    windows = [[ids[0], *ids[at + 1 : at + 150]] for at in range(0, len(ids) - 149, 150)]
    assert len(windows) > 1

    def decoded(engine, window):
        session = engine.session()
        session.feed(window[:75])
        return [session.feed([token]) for token in window[75:-1]]

    p, q = (
        torch.tensor(np.concatenate([decoded(side, window) for window in windows])).double().log_softmax(1)
        for side in (engine, bankml.load(coarse, threads=1))
    )
    targets = torch.tensor([token for window in windows for token in window[76:]])
    perplexities = [torch.nn.functional.nll_loss(side, targets).exp().item() for side in (p, q)]
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item()
    rows = result.table.set_index(["path", "side"])
    assert list(rows.loc["decode", "perplexity"]) == pytest.approx(perplexities, rel=1e-9)
    row = rows.loc["decode", "Q4_0 bankml"]
    assert row["perplexity_ratio"] == pytest.approx(perplexities[1] / perplexities[0], rel=1e-9)
    assert row["kl_low"] < row["kl"] == pytest.approx(kl, rel=1e-9)
    assert row["same_top"] == (p.argmax(1) == q.argmax(1)).double().mean().item() < 1
    assert rows.loc["prefill", "Q4_0 bankml"]["kl"] == pytest.approx(kl, rel=0.1)
    tokens = result.tokens.query("side == 'Q4_0 bankml' and path == 'decode'")
    assert "".join(tokens["token"]) == engine.tokenizer.decode(targets.tolist())


def test_a_fault_in_decoding_alone_shows_in_decode_alone(engine):
    def swiglu(gate, up, out, fault=0.0):
        out[:] = gate / (1 + np.exp(-gate)) * up * (1 + fault * (len(gate) == 1))

    def with_fault(fault):
        kernel = bankml.OpKernel("mine", "swiglu", lambda *arrays: swiglu(*arrays, fault))
        return engine.with_kernels({"blk.0.swiglu": kernel})

    sides = {"same": with_fault(0), "faulty": with_fault(0.3)}
    result = bankml.quality(with_fault(0), sides, windows=4, **SMALL)
    kl = result.table.set_index(["side", "path"])["kl"]
    assert kl["same", "prefill"] == kl["same", "decode"] == kl["faulty", "prefill"] == 0
    assert result.difference("faulty", "same").low > 0
    assert "mine" in result.table["kernels"][0]
    assert result.plot().png().startswith(b"\x89PNG")


def test_smollm2s_perplexity_is_that_of_llama_cpps_logits(smollm2):
    path, text = smollm2("F16"), TEXT[:1300]
    with LlamaCpp(path, vocab_only=True) as vocabulary:
        windows = np.reshape(vocabulary.tokenize(text)[:256], (2, 128))
    logits = torch.tensor(np.concatenate([rows[64:-1] for rows in llama_logits(path, *windows.tolist())]))
    theirs = torch.nn.functional.cross_entropy(logits, torch.tensor(windows[:, 65:].ravel())).exp().item()
    table = bankml.quality(path, f"llama.cpp:{path}", text, window=128, paths="prefill", threads=1).table
    assert list(table["perplexity"]) == pytest.approx([theirs] * 2, rel=0.005)
    assert 5 < theirs < 50


def test_fast_is_no_further_from_f16_than_llama_cpp_on_the_same_file(smollm2):
    """The reference is llama.cpp's own F16, so that nothing that bankml's sides share can favour them."""
    formats = "Q8_0", "Q4_0"
    sides = [f"{runner}:{smollm2(format)}" for format in formats for runner in ("fast", "llama.cpp")]
    result = bankml.quality(f"llama.cpp:{smollm2('F16')}", sides, window=128, windows=4, threads=1)
    kl = result.table.set_index(["side", "path"])["kl"]
    for path in "prefill", "decode":
        assert result.difference("Q4_0 bankml", "Q8_0 bankml", path).low > 0
        for format in formats:
            gap = result.difference(f"{format} bankml", f"{format} llama.cpp", path)
            # Each CPU rounds its own way, and a 95% interval would fail one in ten for nothing.
            noise = 2 * (gap.high - gap.value)
            assert gap.value < noise < 0.6 * kl[f"{format} llama.cpp", path]


def test_memory_does_not_hold_the_logits_of_a_long_text(engine):
    def peak(windows):
        tracemalloc.start()
        try:
            bankml.quality(engine, engine, window=256, windows=windows, paths="prefill", progress=False)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    one_windows_logits = 128 * 1024 * 4
    assert peak(20) < peak(2) + one_windows_logits


def test_a_few_windows_are_spread_over_the_whole_text(engine):
    every, few = (windows_of(TEXT, engine.tokenizer, 512, most) for most in (None, 4))
    places = [every.tolist().index(window) for window in few.tolist()]
    assert places == pytest.approx(np.arange(4) * len(every) / 4, abs=1)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-8", "\r")])
def test_a_file_as_users_save_it_scores_as_its_text_does(engine, tmp_path, encoding, newline):
    text = "Café crème\n\nsecond line\n" * 6
    (tmp_path / "text.txt").write_text(text, encoding, newline=newline)
    saved, clean = (bankml.quality(engine, engine, each, **SMALL) for each in (tmp_path / "text.txt", text))
    assert saved.tokens.equals(clean.tokens)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Café".encode("cp1252") * 99, "not UTF-8"),
        ("Cafe".encode("utf-16") * 99, "not UTF-8"),
        ("Cafe".encode("utf-16-le") * 99, "not UTF-8"),
        (b"", "fewer than one window"),
        (b"a" * 8_000_001, "limit of 8,000,000"),
    ],
    ids=["cp1252", "utf-16", "utf-16-le", "empty", "long"],
)
def test_a_file_that_cannot_be_scored_is_refused_with_its_cause(engine, tmp_path, content, cause):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(bankml.BankmlError, match=cause):
        bankml.quality(engine, engine, tmp_path / "text.txt", **SMALL)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"text": "notes.txt"}, "as a pathlib.Path"),
        ({"text": Path("absent.txt")}, "cannot read absent.txt"),
        ({"text": b"bytes"}, "must be a str"),
        ({"window": 8}, "window must be"),
        ({"window": 1024}, "context of 512"),
        ({"windows": 0}, "windows must be"),
        ({"paths": "both"}, "paths must be"),
        ({"candidates": []}, "from 1 to 15 sides"),
        ({"candidates": [3]}, "not int"),
        ({"candidates": "synthetic:tiny-qwen3:Q8_0"}, "different vocabularies"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(engine, options, cause):
    watched = engine.with_kernels(python_swiglu(lambda: pytest.fail("a kernel ran")))
    with pytest.raises(bankml.BankmlError, match=cause):
        bankml.quality(watched, **{"candidates": engine} | SMALL | options)


def test_a_side_whose_kernel_failed_its_check_has_a_divergence_and_no_speed(engine):
    def zeros(gate, up, out):
        out[:] = 0

    wrong = engine.with_kernels(swiglu=zeros)
    result = bankml.quality(engine, {"mine": wrong}, windows=1, paths="decode", **SMALL)
    assert list(result.table["tokens_per_s"].notna()) == [True, False]
    assert result.table["kl"][1] > 0
    assert "mine gets no speed" in str(result)
    assert not [text for text in result.plot().axes[0].texts if text.get_text() == "mine"]


def test_a_side_that_gives_nan_is_named_and_not_averaged(engine):
    def broken(x, weight, epsilon, out):
        out[:] = np.nan

    dense = bankml.load("synthetic:tiny-llama:F16", threads=1)
    sides = {"mine": dense.with_kernels({"output_norm": bankml.OpKernel("broken", "norm", broken)})}
    with pytest.raises(bankml.BankmlError, match="'mine' gave logits that are NaN"):
        bankml.quality(engine, sides, **SMALL)


def test_displays_keep_names_as_text(engine, tmp_path):
    name = "<script>$\\x$\x1b[2J"
    path = edited(TINY, tmp_path / "m.gguf", {"general.name": name})
    result = bankml.quality(path, {name: engine, "Q8_0 bankml": engine}, windows=1, **SMALL)
    assert result.table["side"].nunique() == 3
    page = BeautifulSoup(result._repr_html_(), "html.parser")
    assert not page.find("script")
    assert "<script>" in page.find("table").text
    assert "Synthetic" in page.text
    assert "\x1b" not in str(result) + repr(result)
    assert result.plot().png().startswith(b"\x89PNG")


def test_the_command_prints_what_the_function_finds_and_draws_it(coarse, tmp_path, capsys):
    sides = [str(resolve_source(TINY)), f"reference:{coarse}", f"LLAMA.CPP:{coarse}"]
    options = ["--window", "32", "--windows", "3", "--threads", "1", "--plot", str(tmp_path / "q.png")]
    assert main(["quality", *sides, "--text", str(SAMPLE), *options]) == 0
    printed = capsys.readouterr().out
    table = bankml.quality(sides[0], sides[1:], windows=3, **SMALL).table
    assert all(f"{kl:.3g} [" in printed for kl in table["kl"].dropna())
    assert "KL of Q4_0 bankml minus Q4_0 llama.cpp in decode" in printed
    assert "Q4_0 reference" in printed
    assert (tmp_path / "q.png").read_bytes().startswith(b"\x89PNG")
    assert main(["quality", *sides, "--plot", str(coarse)]) == 1
    assert "ends in .png" in capsys.readouterr().err

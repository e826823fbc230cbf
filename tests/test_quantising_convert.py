"""Mixtures, recipes and importance matrices, against llama.cpp's own programs."""

import re
import struct
from pathlib import Path

import numpy as np
import pytest

import bankml
from bankml import BankmlError, Imatrix
from bankml.cli import main
from bankml.gguf import open_model, quantise, resolve_source
from bankml.gguf.mixtures import name_of
from bankml.gguf.writer import pending_values, write_gguf
from bankml.scoring.texts import SAMPLE
from support.history import SAMPLES

TEXT = SAMPLE.read_text(encoding="utf-8")[:1500]


def path_of(name):
    return resolve_source(f"synthetic:{name}:F16", progress=False)


@pytest.fixture(scope="module")
def source():
    return path_of("tiny-llama")


@pytest.fixture(scope="module")
def imatrix(source, tmp_path_factory):
    path = tmp_path_factory.mktemp("imatrix") / "own.gguf"
    bankml.imatrix(source, TEXT, window=64, threads=1, progress=False).save(path)
    return path


def formats_in(path):
    return {name: str(t.format) for name, t in open_model(path).tensors.items() if len(t.shape) > 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mixture", "weighted"),
    [
        ("tiny-llama", "Q4_K_M", False),
        ("tiny-llama", "Q4_K_M", True),
        ("tiny-llama", "Q2_K_MIX", True),
        ("tiny-llama", "IQ4_XS_MIX", True),
        ("tiny-llama", "IQ3_XXS_MIX", True),
        ("tiny-qwen2", "Q3_K_M", False),  # tied, and too narrow for K types
        ("tiny-lfm2", "Q5_K_M", False),
    ],
)
def test_a_named_mixture_is_llama_quantizes_whole_file(
    model, mixture, weighted, imatrix, llama_program, tmp_path
):
    ours, theirs, options = (
        tmp_path / "ours.gguf",
        tmp_path / "theirs.gguf",
        ["--imatrix", imatrix] * weighted,
    )
    name = mixture.removesuffix("_MIX")
    # From its folder, as older versions record the whole of the path that they are given.
    llama_program(
        "quantize",
        *["--imatrix", imatrix.name] * weighted,
        path_of(model),
        theirs,
        name,
        1,
        cwd=imatrix.parent,
    )
    assert main(list(map(str, ["convert", path_of(model), ours, "--format", mixture.lower(), *options]))) == 0
    assert ours.read_bytes() == theirs.read_bytes()
    assert name_of(open_model(ours)) == name


def test_its_own_mixture_is_replaced_and_llama_quantizes_is_not(source, llama_program, tmp_path, monkeypatch):
    monkeypatch.setenv("BANKML_CACHE", str(tmp_path / "cache"))
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    bankml.convert(source, ours, "Q4_K_S")
    bankml.convert(source, ours, "Q5_K_S")
    assert name_of(open_model(ours)) == "Q5_K_S"
    llama_program("quantize", source, theirs, "Q3_K_S", 1)
    with pytest.raises(BankmlError, match="not a converted model that bankml wrote"):
        bankml.convert(source, theirs, "Q4_K_M")


@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_importance_agrees_with_llama_imatrix(source, imatrix, llama_program, tmp_path, form):
    (text := tmp_path / "text.txt").write_text(TEXT)
    words = "-m", source, "-f", text, "-c", 64, "-t", 1, "-o", tmp_path / f"i.{form}", "--output-format", form
    llama_program("imatrix", *words)
    ours, theirs = Imatrix.load(imatrix), Imatrix.load(tmp_path / f"i.{form}")
    assert (sorted(ours), ours.chunk_count) == (sorted(theirs), theirs.chunk_count)
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=5e-3)


def test_importance_is_the_mean_square_of_what_capture_gives(source):
    engine = bankml.load(source, threads=1)
    ids = engine.tokenizer.with_bos(engine.tokenizer.encode(TEXT))[:600]  # two batches
    found = bankml.imatrix(engine, TEXT, window=600, windows=1, output=True, progress=False)
    inputs = bankml.capture(engine, ids, ["ffn_down", "output"])
    assert list(inputs) == ["blk.0.ffn_down", "blk.1.ffn_down", "blk.2.ffn_down", "output"]
    for name, x in inputs.items():
        np.testing.assert_allclose(found[f"{name}.weight"], np.square(x).mean(axis=0), rtol=1e-4)
    logits = bankml.capture(engine, ids, "output", of="output")["output"]
    np.testing.assert_array_equal(logits, engine.session().feed(ids, every=True))
    with pytest.raises(BankmlError, match=r"'ffn_dwon' matches no site.*ffn_down"):
        bankml.capture(engine, ids, "ffn_dwon")


def test_importance_of_a_wide_range_reaches_ggml_as_it_is(source, imatrix, llama_program, tmp_path):
    own, rng = Imatrix.load(imatrix), np.random.default_rng(0)
    sums = {name: np.float32(rng.lognormal(0, 6, array.shape)) for name, array in own.sums.items()}
    Imatrix(sums, own.counts, ("wide",), 1, 64).save(wide := tmp_path / "wide.gguf")
    llama_program("quantize", "--imatrix", wide.name, source, "theirs.gguf", "Q4_K_M", 1, cwd=tmp_path)
    bankml.convert(source, tmp_path / "ours.gguf", "Q4_K_M", imatrix=wide)
    assert (tmp_path / "ours.gguf").read_bytes() == (tmp_path / "theirs.gguf").read_bytes()


def test_each_expert_has_its_own_importance(tmp_path):
    rng, name = np.random.default_rng(0), "blk.0.ffn_up_exps.weight"
    values, sums = rng.standard_normal((3, 5, 256), np.float32), np.float32(rng.lognormal(0, 2, (3, 256)))
    write_gguf(tmp_path / "moe.gguf", {"general.architecture": "x"}, [pending_values(name, values)])
    imatrix = Imatrix({name: sums}, {name: np.ones((3, 1), np.float32)}, (), 1, 1)
    bankml.convert(tmp_path / "moe.gguf", tmp_path / "out.gguf", "Q4_K", imatrix=imatrix)
    expected = np.concatenate([quantise(own, "Q4_K", row) for own, row in zip(values, sums, strict=True)])
    np.testing.assert_array_equal(open_model(tmp_path / "out.gguf").tensors[name].blocks, expected)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.txt", "blk\\.0\\.ffn_down=q8_0\nffn_down=q3_k\n"),
        ("r.txt", "\ufeff\r\nBLK\\.0\\.FFN_DOWN = Q8_0\r\n\r\n  ffn_down=Q3_K"),
        ("r.JSON", '\ufeff{"ffn_down": "q3_k",\r\n "blk.0.ffn_down": "Q8_0"}'),
    ],
)
def test_a_recipe_changes_only_what_it_names(source, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    bankml.convert(source, tmp_path / "plain.gguf", "Q4_K_M")
    bankml.convert(source, tmp_path / "out.gguf", "Q4_K_M", recipe=tmp_path / name)
    changes = {f"blk.{n}.ffn_down.weight": "Q3_K" if n else "Q8_0" for n in range(3)}
    assert formats_in(tmp_path / "out.gguf") == formats_in(tmp_path / "plain.gguf") | changes
    assert name_of(open_model(tmp_path / "out.gguf")) == "Q4_K_M mix"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no rule"),
        ("ffn_down", "where REGEX=TYPE belongs"),
        ("ffn_(=q4_0", "no regular expression"),
        ("ffn_dwon=q4_0", r"'ffn_dwon' matches no matrix.*blk\.\*\.ffn_down"),
        ("ffn_down=q4_k_m", "a mixture for a whole model"),
        ("ffn_down=iq2_xs", "only with an importance matrix"),
    ],
)
def test_a_bad_recipe_is_refused_and_nothing_is_written(source, tmp_path, text, cause):
    (tmp_path / "r.txt").write_text(text)
    with pytest.raises(BankmlError, match=cause):
        bankml.convert(source, tmp_path / "out.gguf", recipe=tmp_path / "r.txt")
    assert [path.name for path in tmp_path.iterdir()] == ["r.txt"]


def test_a_wrong_importance_matrix_is_refused(source, imatrix, tmp_path):
    (tmp_path / "cut.dat").write_bytes(struct.pack("<ii", 3, 2**31 - 1))
    (tmp_path / "text.dat").write_text("Some notes\n")
    for model, given, cause in [
        (source, source, "not an importance matrix"),
        (source, tmp_path / "cut.dat", "cut short"),
        (source, tmp_path / "text.dat", "not an importance matrix"),
        (source, tmp_path / "absent", "cannot read"),
        (path_of("tiny-qwen2"), imatrix, "of another model"),
    ]:
        with pytest.raises(BankmlError, match=cause):
            bankml.convert(model, tmp_path / "out.gguf", "Q4_0", imatrix=given)
    with pytest.raises(BankmlError, match="IQ3_XXS_MIX only with an importance matrix"):
        bankml.convert(source, tmp_path / "out.gguf", "IQ3_XXS_MIX")


def test_a_type_that_needs_importance_is_written_with_one(source, imatrix, tmp_path):
    out = tmp_path / "out.gguf"
    assert main(["convert", str(source), str(out), "--format", "IQ2_XXS", "--imatrix", str(imatrix)]) == 0
    assert set(formats_in(out).values()) == {"IQ2_XXS"}


def test_one_type_with_stand_ins_is_not_called_a_mixture_of_llama_cpps(tmp_path):
    bankml.convert(path_of("tiny-qwen3"), tmp_path / "out.gguf", "Q4_K")
    assert set(formats_in(tmp_path / "out.gguf").values()) == {"Q4_K", "Q5_0"}
    assert name_of(open_model(tmp_path / "out.gguf")) == "Q4_K"


@pytest.mark.slow
def test_a_report_names_the_mixture_and_its_bits(source, llama_program, tmp_path):
    said = llama_program("quantize", source, tmp_path / "m.gguf", "Q3_K_L", 1)
    bits = re.search(r"quant size .*\(([\d.]+) BPW", said)[1]
    options = {"only": "token", "depth": 1, "rounds": 1, "progress": False}
    assert f"Q3_K_L, {bits} bits a weight" in bankml.benchmark(tmp_path / "m.gguf", 1, **options).verdict


def test_the_samples_open(source, tmp_path):
    stored = Imatrix.load(SAMPLES / "imatrix-v1.gguf")
    np.testing.assert_array_equal(stored["blk.0.attn_q.weight"], np.arange(1, 257) / 4)
    bankml.convert(source, tmp_path / "out.gguf", imatrix=stored, recipe=Path(SAMPLES / "recipe-v1.txt"))
    assert formats_in(tmp_path / "out.gguf")["blk.0.attn_q.weight"] == "Q4_0"

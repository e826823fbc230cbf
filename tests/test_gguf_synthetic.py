from dataclasses import replace
from math import prod

import llama_cpp
import numpy as np
import pytest

from bankml import BankmlError
from bankml.architectures.config import weight_shapes
from bankml.gguf import inspect, open_model, resolve_source
from bankml.gguf.formats import FILE_TYPES
from bankml.hub.convert import convert
from bankml.hub.synthetic import CONFIGS, GENERATOR_VERSION, write_synthetic
from bankml_kernels.formats.registry import RECORDS
from support.gguf_files import llama, llama_logits

TINY = ["tiny-qwen3", "tiny-qwen2", "tiny-llama"]


def synthetic(text):
    return resolve_source(f"synthetic:{text}", progress=False)


@pytest.mark.parametrize("format", [*FILE_TYPES, "Q4_K_M"])
@pytest.mark.parametrize("name", TINY)
def test_llama_cpp_runs_it_and_an_early_token_matters(name, format):
    ids = np.random.default_rng(0).integers(0, 990, 100)
    logits, altered = llama_logits(synthetic(f"{name}:{format}"), ids, [ids[0], 5, *ids[2:]])
    assert 1 < logits.std() < 4
    assert (logits[-1] - altered[-1]).std() > 0.02 * logits.std()
    assert len(set(logits.argmax(axis=1))) > 30
    assert (logits.argmax(axis=1) == ids).mean() < 0.1


@pytest.mark.parametrize("name", TINY)
def test_it_can_chat(name):
    model = llama(synthetic(f"{name}:Q8_0"))
    text = "Hello the world, 1984 \N{SNOWMAN}\n\x00\xad".encode()
    assert model.detokenize(model.tokenize(text, add_bos=False)) == text
    assert len(model.tokenize(b"<|im_start|>assistant the<|im_end|>", add_bos=False, special=True)) == 4
    reply = model.create_chat_completion([{"role": "user", "content": "Hello"}], max_tokens=8, temperature=0)
    assert reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize("format", RECORDS)
def test_weights_are_centred_and_keep_their_inputs_size(format):
    tensor = open_model(synthetic(f"tiny-llama:{format}")).tensors["blk.1.ffn_down.weight"]
    assert tensor.format.name == format
    values = tensor.values() * tensor.cols**0.5
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.05)


@pytest.mark.parametrize(("format", "stand_in"), [("Q3_K", "Q4_0"), ("IQ2_S", "IQ4_NL"), ("Q5_K", "Q5_1")])
def test_a_width_that_the_block_does_not_divide_gets_llama_quantizes_stand_in(format, stand_in):
    path = synthetic(f"tiny-qwen3:{format}")
    tensors = open_model(path).tensors
    assert [tensors[f"blk.0.ffn_{kind}.weight"].format.name for kind in ("up", "down")] == [format, stand_in]
    assert 1 < llama_logits(path, [1, 2, 3])[0].std() < 4


@pytest.mark.parametrize("name", TINY)
def test_q4_k_m_is_the_mix_that_llama_cpp_makes(name, tmp_path, monkeypatch):
    # Enough layers for the first and last eighths, and for every third between them.
    monkeypatch.setitem(CONFIGS, name, replace(CONFIGS[name], layers=12 if name == "tiny-qwen3" else 3))
    for format in "F16", "Q4_K_M":
        write_synthetic(tmp_path / format, name, format)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    assert llama_cpp.llama_model_quantize(bytes(tmp_path / "F16"), bytes(tmp_path / "theirs"), options) == 0
    ours, theirs = open_model(tmp_path / "Q4_K_M"), open_model(tmp_path / "theirs")
    assert ours.metadata["general.file_type"] == theirs.metadata["general.file_type"]
    for key, tensor in theirs.tensors.items():
        assert ours.tensors[key].format == tensor.format, key
        drawn, quantised = ours.tensors[key].values(), tensor.values()
        assert drawn.std() == pytest.approx(quantised.std(), rel=0.05), key
        assert abs(drawn.mean() - quantised.mean()) < 0.05 * drawn.std(), key


def test_a_generator_version_and_a_seed_fix_the_bytes(tmp_path):
    digests = []
    for seed in (0, 1):
        write_synthetic(tmp_path / "model.gguf", "tiny-qwen2", "Q4_0", seed)
        model = open_model(tmp_path / "model.gguf")
        digests.append((model.sha256()[:16], model.tensors["blk.0.attn_q.weight"].blocks.tobytes()))
    assert (GENERATOR_VERSION, digests[0][0]) == (1, "303da30c66adb167")
    assert digests[0][1] != digests[1][1]


def test_bonsai_8b_has_the_published_matmuls():
    shapes = weight_shapes(CONFIGS["bonsai-8b"])
    matmuls = [shape for name, shape in shapes.items() if len(shape) == 2 and name != "token_embd.weight"]
    assert (len(matmuls), sum(map(prod, matmuls))) == (253, 7_567_003_648)


@pytest.mark.slow
def test_full_size_bonsai_is_ternary_and_runs():
    path = synthetic("bonsai-1.7b:Q2_0")
    assert inspect(path).kv_bytes_per_token == 28 * 8 * 128 * 2 * 2
    codes = open_model(path).tensors["blk.27.attn_k.weight"].blocks.reshape(-1, 18)[:, 2:, None]
    assert np.unique(codes >> np.arange(0, 8, 2, np.uint8) & 3).tolist() == [0, 1, 2]
    (logits,) = llama_logits(path, [1, 2, 3])
    assert logits.shape[1] == 151669
    assert 1 < logits.std() < 4


def test_the_label_survives_conversion(tmp_path):
    notes = convert(synthetic("tiny-llama:Q8_0"), tmp_path / "renamed.gguf", "Q4_0")
    model = open_model(tmp_path / "renamed.gguf")
    assert (model.synthetic, model.name) == (True, "synthetic tiny-llama")
    assert notes == ["the source is already quantised (Q8_0), and that loss stays"]


def test_the_cache_is_reused_in_any_letter_case_and_mended(tmp_path, monkeypatch):
    monkeypatch.setenv("BANKML_CACHE", str(tmp_path))
    path = synthetic("tiny-qwen3:Q1_0")
    content, inode = path.read_bytes(), path.stat().st_ino
    assert resolve_source("Synthetic:Tiny-Qwen3:q1_0:0").stat().st_ino == inode
    assert synthetic("tiny-qwen3:Q1_0:7") != path
    path.write_bytes(content[:-100])
    assert synthetic("tiny-qwen3:Q1_0").read_bytes() == content


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("synthetic:bonsai-8b", "synthetic:NAME:FORMAT"),
        ("synthetic:bonsai-8b:Q1_0:-1", "whole seed"),
        ("synthetic:bonsai-9b:Q1_0", "'bonsai-9b'; choose one of bonsai-1.7b"),
        ("synthetic:tiny-llama:Q8_K", "choose one of Q1_0"),
        ("synthetic:tiny-qwen2:Q3_K", "no matrix of this model can be Q3_K"),
        ("models/absent.gguf", "no such file or folder"),
        ("./absent:Q4_0", "no such file or folder: './absent'"),
        ("", "no such file or folder"),
        ("x" * 5000, "no such file or folder"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_sources_are_named(source, message):
    with pytest.raises(BankmlError, match=message):
        resolve_source(source)

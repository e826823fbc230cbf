"""An LFM2 checkpoint that transformers wrote, checked before and after converting."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import bankml
from bankml import BankmlError, cli
from bankml.gguf import open_model
from bankml.hub.convert import convert
from bankml.hub.verify import quantisation_errors
from bankml.reference import transformers_model
from bankml.reference.llama import LlamaCpp
from support.gguf_files import edit_json

pytestmark = pytest.mark.slow
TAPS = "model.layers.0.conv.conv.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lfm2")
    transformers_model.write_random_lfm2(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


def test_the_command_lists_each_tensors_error(original, tmp_path, capsys):
    out = tmp_path / "model.gguf"
    assert cli.main(["convert", str(original), str(out), "--format", "q4_0", "--errors"]) == 0
    *rows, _, summary = capsys.readouterr().out.splitlines()
    tensors, source = open_model(out).tensors, load_file(original / "model.safetensors")
    assert (len(rows), f"checked {len(source)} tensors" in summary) == (len(source), True)
    for error in quantisation_errors(original, out):
        values = source[error.source_tensor]
        difference = tensors[error.tensor].values().ravel() - values.ravel()
        assert error.relative_rms == pytest.approx(np.linalg.norm(difference) / np.linalg.norm(values), 1e-4)
        assert (error.format == "F32") == (values.ndim != 2) == (error.largest == 0)


def test_one_wrong_bit_in_the_file_is_found(original, tmp_path):
    convert(original, out := tmp_path / "model.gguf", "Q8_0")
    content = bytearray(out.read_bytes())
    content[content.index(open_model(out).tensors["blk.2.ffn_up.weight"].blocks[9].tobytes()) + 5] ^= 1
    (tmp_path / "spoilt.gguf").write_bytes(content)
    with pytest.raises(BankmlError, match=r"blk\.2\.ffn_up\.weight.* does not match"):
        quantisation_errors(original, tmp_path / "spoilt.gguf")


def test_its_tokenizer_ignores_merges_as_llama_cpps_does(original, tmp_path):
    convert(original, out := tmp_path / "model.gguf", "Q8_0")
    assert open_model(out).metadata["tokenizer.ggml.pre"] == "lfm2"
    with LlamaCpp(out, vocab_only=True) as llama:
        for text, count in ("abc", 1), ("abd", 2), ("abc 12345 é", 10):
            assert bankml.Tokenizer.from_gguf(out).encode(text) == llama.tokenize(text)
            assert len(llama.tokenize(text)) == count


def test_the_older_keys_give_the_same_file(original, folder, tmp_path):
    config = json.loads((folder / "config.json").read_text())
    older = {"block_ff_dim": 700, "full_attn_idxs": [1], "rope_theta": 1e6}
    gone = "intermediate_size", "layer_types", "rope_parameters", "tie_word_embeddings"
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - gone} | older))
    for source, name in (original, "a.gguf"), (folder, "b.gguf"):
        convert(source, tmp_path / name, "Q8_0", "model")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_attention_heads": 0}, "num_attention_heads must be"),
        ({"num_attention_heads": 6}, "does not divide hidden_size"),
        ({"num_key_value_heads": 3}, "does not divide the 4 heads"),
        ({"layer_types": ["conv", "full_attention"]}, "layer_types has 2 entries"),
        ({"layer_types": ["conv", "mamba", "conv", "conv"]}, "layer_types must be"),
        ({"layer_types": ["conv"] * 4}, "no full_attention"),
        ({"layer_types": None, "full_attn_idxs": [4]}, "full_attn_idxs must"),
        ({"conv_L_cache": 4}, "conv_L_cache is 4"),
        ({"conv_bias": True}, "conv_bias is True"),
        ({"rope_parameters": None}, "rope_theta is missing"),
        ({"block_auto_adjust_ff_dim": False}, r"implies \(700, 256\)"),
        *(
            ({key: None}, f"{key} is missing")
            for key in (
                *("hidden_size", "num_key_value_heads", "layer_types", "conv_L_cache", "norm_eps"),
                *("block_auto_adjust_ff_dim", "block_multiple_of", "max_position_embeddings", "vocab_size"),
            )
        ),
    ],
)
def test_a_bad_config_is_refused_by_name(folder, tmp_path, change, cause):
    edit_json(folder / "config.json", **change)
    with pytest.raises(BankmlError, match=cause):
        convert(folder, tmp_path / "model.gguf", "Q8_0")
    assert not (tmp_path / "model.gguf").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({TAPS: None}, f"lacks tensor '{TAPS}'"),
        ({TAPS: np.zeros((256, 3), np.float32)}, r"implies \(256, 1, 3\)"),
        ({TAPS: np.zeros((256, 1, 3), np.int8)}, "is I8"),
        ({"model.layers.1.conv.conv.weight": np.zeros(1, np.float32)}, "has the unexpected tensor"),
    ],
)
def test_a_checkpoint_that_differs_from_its_config_is_refused(folder, tmp_path, change, cause):
    tensors = load_file(folder / "model.safetensors") | change
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / "model.safetensors")
    with pytest.raises(BankmlError, match=cause):
        convert(folder, tmp_path / "model.gguf", "Q8_0")

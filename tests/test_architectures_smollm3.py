"""SmolLM3 from a small random checkpoint, held to transformers and llama.cpp."""

import json
import shutil
from dataclasses import replace

import pytest

import bankml
from bankml.architectures import ARCHITECTURES
from bankml.architectures.smollm3 import SMOLLM3
from bankml.gguf import open_model
from bankml.hub.convert import convert
from bankml.hub.synthetic import CONFIGS, write_synthetic
from bankml.reference import transformers_model
from bankml.reference.llama import LlamaCpp
from support.engine import random_ids, relative_rms
from support.gguf_files import VOCABULARY, edit_json, write_checkpoint

pytestmark = pytest.mark.slow  # importing transformers takes several seconds

IDS = [token % VOCABULARY for token in random_ids(96)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    return write_checkpoint(tmp_path_factory.mktemp("smollm3"), "smollm3", num_hidden_layers=5, **tokens)


@pytest.fixture(scope="module")
def path(checkpoint, tmp_path_factory):
    convert(checkpoint, path := tmp_path_factory.mktemp("converted") / "smollm3.gguf", "F16")
    return path


def load(path, kernels="fast"):
    return bankml.load(path, kernels, threads=1, context=256)


def our_logits(path):
    return load(path).session().feed(IDS, every=True)


def llama_logits(path):
    with LlamaCpp(path, context=256) as llama:
        return llama.feed(IDS, every=True)


def test_bankml_and_llama_cpp_give_transformers_logits(checkpoint, path, monkeypatch):
    theirs = transformers_model.logits(checkpoint, IDS)
    assert relative_rms(llama_logits(path), theirs) < 0.01
    assert relative_rms(our_logits(path), theirs) < 0.01
    monkeypatch.setitem(ARCHITECTURES, "smollm3", replace(SMOLLM3, has_rope=lambda layer: True))
    assert relative_rms(our_logits(path), theirs) > 0.05


def test_a_divergence_can_be_traced_through_the_layer_without_rope(path):
    traced = {*bankml.diverge(load(path), "llama.cpp", IDS[:24]).table.tensor}
    assert {"blk.2.rope_q", "blk.3.attn_q", "blk.3.attention", "blk.3.out", "blk.4.rope_k"} <= traced
    assert "blk.3.rope_q" not in traced


def test_a_synthetic_model_needs_only_its_sizes(tmp_path, monkeypatch):
    llama = CONFIGS["tiny-llama"]
    rope = replace(llama.rope, frequency_factors=None)
    monkeypatch.setitem(CONFIGS, "tiny", replace(llama, architecture=SMOLLM3, layers=4, rope=rope))
    write_synthetic(path := tmp_path / "tiny.gguf", "tiny", "F16")
    assert relative_rms(our_logits(path), llama_logits(path)) < 0.01


def test_settings_that_are_left_out_take_transformers_defaults(checkpoint, path, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / checkpoint.name)
    settings = json.loads((folder / "config.json").read_text())
    for key in "no_rope_layers", "no_rope_layer_interval", "layer_types", "tie_word_embeddings":
        del settings[key]
    (folder / "config.json").write_text(json.dumps(settings))
    convert(folder, tmp_path / "out.gguf", "F16")
    assert open_model(tmp_path / "out.gguf").sha256() == open_model(path).sha256()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"no_rope_layers": [1, 1, 0, 1, 1]}, "no_rope_layers must be"),
        ({"no_rope_layers": [1, 1, 1, 0]}, "no_rope_layers must be"),
        ({"no_rope_layers": 4}, "no_rope_layers must be"),
        ({"no_rope_layers": None, "no_rope_layer_interval": 3}, "no_rope_layer_interval is 3"),
        ({"layer_types": ["sliding_attention"] * 5}, "layer_types must be"),
        ({"attention_bias": True}, "smollm3 has no such biases"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(checkpoint, tmp_path, changes, cause):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(bankml.BankmlError, match=cause):
        convert(folder, tmp_path / "out.gguf", "F16")

"""The decoder's logits against transformers' and llama.cpp's, and the files that it refuses."""

import re

import numpy as np
import pytest

import bankml
from bankml.gguf import open_model, resolve_source
from bankml.hub.sources import locate_source
from bankml.reference import transformers_model
from bankml.reference.llama import LlamaCpp
from support.engine import TINY, edited, random_ids, relative_rms

pytestmark = pytest.mark.slow

# Past 256, where llama.cpp's attention changes its plan, and far enough for slow RoPE pairs to turn.
IDS = random_ids(300)
QWEN2_BIASES = [f"blk.{layer}.attn_{kind}.bias" for layer in range(2) for kind in "qkv"]


def batched_and_stepwise(session, ids):
    batched = session.feed(ids, every=True)
    session.reset()
    return batched, np.stack([session.feed([token]) for token in ids])


def test_smollm2_at_f16_agrees_with_transformers(smollm2):
    engine = bankml.load(smollm2("F16"), threads=2, context=128)
    text = "<|im_start|>user\nThe miller's 12 geese walked to the mill. How many legs is that?<|im_end|>\n"
    ids = engine.tokenizer.encode(text * 3, special=True)
    theirs = transformers_model.logits(locate_source("HuggingFaceTB/SmolLM2-135M-Instruct", False)[0], ids)
    for ours in batched_and_stepwise(engine.session(), ids):
        assert relative_rms(ours, theirs) < 0.001  # transformers keeps keys and values in float32
        assert (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean() > 0.97


@pytest.mark.parametrize("format", ["F16", "Q8_0"])
@pytest.mark.parametrize(
    ("name", "dropped"),
    [("tiny-qwen2", None), ("tiny-qwen3", None), ("tiny-llama", None), ("tiny-llama", "output.weight")],
    ids=["qwen2", "qwen3", "llama", "llama-tied"],
)
def test_logits_are_about_as_close_to_llama_cpps_as_its_own_two_paths(tmp_path, name, dropped, format):
    path = edited(f"synthetic:{name}:{format}", tmp_path / "model.gguf", tensors={dropped: None})
    with LlamaCpp(path) as llama:
        theirs = batched_and_stepwise(llama, IDS)
    ours = batched_and_stepwise(bankml.load(path, threads=1, context=512).session(), IDS)
    own_spread = relative_rms(*theirs)
    assert 0 < own_spread < 0.05
    for pair in zip(ours, theirs, strict=True):
        assert relative_rms(*pair) < 3 * own_spread


@pytest.mark.parametrize(
    ("name", "metadata", "tensors"),
    [
        ("tiny-qwen2", {}, dict.fromkeys(QWEN2_BIASES)),
        ("tiny-qwen3", {"qwen3.rope.scaling.type": "linear"}, {}),
        ("tiny-qwen3", {"qwen3.rope.scaling.type": "none"}, {}),
        ("tiny-qwen3", {"qwen3.rope.scaling.attn_factor": 1.2}, {}),
        ("tiny-qwen3", {"qwen3.rope.scaling.original_context_length": 256}, {}),
        ("tiny-llama", {}, {"rope_freqs.weight": None}),
    ],
    ids=["no biases", "linear", "no scaling", "YaRN gain", "YaRN context", "no frequency factors"],
)
def test_a_feature_moves_the_logits_far_and_moves_them_as_in_llama_cpp(tmp_path, name, metadata, tensors):
    source = f"synthetic:{name}:F16"
    path = edited(source, tmp_path / "model.gguf", metadata, tensors)
    original, ours = (bankml.load(each, threads=1).session().feed(IDS, every=True) for each in (source, path))
    with LlamaCpp(path) as llama:
        theirs = llama.feed(IDS, every=True)
    assert relative_rms(ours, theirs) < 0.01 < 0.1 < relative_rms(original, theirs)


def test_a_prompt_of_several_batches_agrees_with_llama_cpp():
    path, ids = resolve_source("synthetic:tiny-llama:F16", progress=False), random_ids(1100)
    session = bankml.load(path, threads=2).session()
    every = session.feed(ids, every=True)
    session.reset()
    with LlamaCpp(path, context=2048) as llama:
        theirs = llama.feed(ids, every=True)
    assert relative_rms(every, theirs) < 0.01
    assert relative_rms(session.feed(ids), theirs[-1]) < 0.01


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.causal", False),
        ("llama.expert_count", 8),
        ("llama.nextn_predict_layers", 3),
        ("llama.rope.scaling.type", "dynamic"),
        ("llama.rope.scaling.factor", 1e-40),
        ("llama.rope.scaling.original_context_length", "long"),
        ("llama.rope.dimension_count", 32),
        ("llama.rope.freq_base", 0.0),
        ("llama.attention.value_length", 32),
        ("llama.attention.layer_norm_rms_epsilon", float("nan")),
        ("llama.attention.layer_norm_rms_epsilon", None),
        ("llama.attention.head_count_kv", [2, 0, 2]),
    ],
)
def test_a_header_key_that_would_change_the_arithmetic_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(bankml.BankmlError, match=re.escape(key)):
        bankml.load(edited(TINY, tmp_path / "model.gguf", {key: value}))


@pytest.mark.parametrize("size", [2, 63, 2048])
def test_a_head_size_that_no_kernel_takes_is_refused(tmp_path, size):
    names = "attention.key_length", "attention.value_length", "rope.dimension_count"
    with pytest.raises(bankml.BankmlError, match="key_length' must be even"):
        bankml.load(edited(TINY, tmp_path / "model.gguf", {f"llama.{name}": size for name in names}))


def test_exact_is_refused_for_heads_whose_rounding_in_ggml_is_the_compilers(tmp_path):
    sizes = {"attention.head_count": 64, "attention.head_count_kv": 32}
    sizes |= dict.fromkeys(["attention.key_length", "attention.value_length", "rope.dimension_count"], 4)
    metadata = {f"llama.{name}": size for name, size in sizes.items()}
    with pytest.raises(bankml.BankmlError, match="rope has no exact kernel for heads of 4"):
        bankml.load(edited(TINY, tmp_path / "model.gguf", metadata, {"rope_freqs.weight": None}), "exact")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("blk.1.ffn_up.weight", None),
        ("token_embd.weight", None),
        ("blk.0.attn_norm.weight", np.ones(128)),
        ("blk.0.attn_q.bias", np.ones(3)),
        ("blk.0.attn_sinks.weight", np.ones(4)),
        ("rope_freqs.weight", np.zeros(32)),
    ],
)
def test_a_missing_misshapen_or_unknown_tensor_is_refused_by_name(tmp_path, name, values):
    with pytest.raises(bankml.BankmlError, match=re.escape(name)):
        bankml.load(edited(TINY, tmp_path / "model.gguf", tensors={name: values}))


def test_an_unknown_architecture_is_refused_by_name(tmp_path):
    with pytest.raises(bankml.BankmlError, match="architecture 'mamba'"):
        bankml.load(edited(TINY, tmp_path / "model.gguf", {"general.architecture": "mamba"}))


def test_a_feature_that_is_turned_off_changes_nothing(tmp_path):
    off = {"llama.attention.sliding_window": 0, "llama.expert_count": 0, "llama.attention.causal": True}
    paths = TINY, edited(TINY, tmp_path / "model.gguf", off)
    assert np.array_equal(*(bankml.load(path, threads=1).session().feed([1, 2, 3]) for path in paths))


def test_a_model_whose_vocabulary_is_refused_still_takes_ids(tmp_path):
    engine = bankml.load(edited(TINY, tmp_path / "model.gguf", {"tokenizer.ggml.pre": "novel"}), threads=1)
    rows = open_model(tmp_path / "model.gguf").tensors["token_embd.weight"].rows
    assert engine.session().feed([1]).shape == (rows,)
    with pytest.raises(bankml.BankmlError, match="novel"):
        engine.complete("Hello")

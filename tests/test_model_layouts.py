"""Keys and tensors as llama.cpp's and Ollama's converters write them, held to llama.cpp's logits."""

import numpy as np
import pytest

import bankml
from bankml.gguf import open_model, read_metadata, resolve_source
from bankml.hub.convert import convert
from bankml.reference.llama import LlamaCpp
from support.engine import edited, random_ids, relative_rms
from support.text import vocabulary_metadata, write_vocabulary

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_floor")]

IDS = random_ids(24)
LLAMA, QWEN2, QWEN3, LFM2 = (f"synthetic:tiny-{name}:F16" for name in ("llama", "qwen2", "qwen3", "lfm2"))


def logits(source, **options):
    """Of a batch, and then of a lone token."""
    session = bankml.load(source, threads=1, **{"context": 256} | options).session()
    return np.vstack([session.feed(IDS[:-1], every=True), session.feed(IDS[-1:])])


def llama_logits(path, context=256):
    with LlamaCpp(path, context=context) as llama:
        return np.vstack([llama.feed(IDS[:-1], every=True), llama.feed(IDS[-1:])])


def tensors_of(source):
    return {
        name: t.values() for name, t in open_model(resolve_source(source, progress=False)).tensors.items()
    }


def written(source, path, metadata=None, tensors=None):
    """In F16 throughout, whose kernels other tests compile too. mixed.gguf is the file before that."""
    edited(source, mixed := path.with_name("mixed.gguf"), metadata, tensors)
    convert(mixed, path, "F16")
    return path


@pytest.mark.parametrize(
    ("source", "metadata", "tensors"),
    [
        (LLAMA, {"attention.head_dim": 64, "attention.layer_norm_epsilon": 0.5}, {}),
        (LLAMA, {"attention.sliding_window": 4, "attention.clamp_kqv": 0.1, "attention.scale": 9.0}, {}),
        (LLAMA, {"logit_scale": 0.5, "embedding_scale": 3.0, "attention.max_alibi_bias": 8.0}, {}),
        (LLAMA, {"feed_forward_length": [512, 512, 256], "attention.head_count": [4] * 3}, {}),
        (LLAMA, {"block_count": 4, "nextn_predict_layers": 1}, {}),
        (LLAMA, {}, {"blk.0.attn_q.input_scale": [3], "blk.1.ffn_up.input_scale": [3]}),
        (LLAMA, {}, {"blk.0.attn_k.k_scale": [3], "blk.0.attn_v.v_scale": [3]}),
        (QWEN2, {"rope.mrope_section": [8, 12, 12], "attention.sliding_window": 4}, {}),
        (QWEN3, {"rope.scaling.yarn_attn_factor": 0.5, "rope.scaling.yarn_ext_factor": 0.5}, {}),
        (QWEN3, {"rope.scaling.yarn_beta_fast": 4.0, "rope.scaling.yarn_beta_slow": 2.0}, {}),
        (QWEN3, {}, {"cls.output.weight": np.ones((1, 256)), "dense_2.weight": np.ones((256, 256))}),
        (
            LFM2,
            {"embedding_length_out": 8},
            {"dense_2.weight": np.ones((8, 256)), "dense_2.bias": np.ones(8)},
        ),
    ],
)
def test_what_llama_cpp_ignores_is_ignored(tmp_path, source, metadata, tensors):
    original = resolve_source(source, progress=False)
    keys = {f"{open_model(original).architecture}.{name}": value for name, value in metadata.items()}
    path = edited(source, tmp_path / "model.gguf", keys, tensors)
    assert np.array_equal(llama_logits(path), llama_logits(original))
    assert np.array_equal(logits(path), logits(original))


def fused(source, kinds):
    own, changes = tensors_of(source), {}
    for name in [name for name in own if ".attn_q." in name and name.endswith(kinds)]:
        parts = [name.replace("attn_q", f"attn_{kind}") for kind in "qkv"]
        changes |= dict.fromkeys(parts)
        changes[name.replace("attn_q", "attn_qkv")] = np.concatenate([own[part] for part in parts])
    return changes


@pytest.mark.parametrize(
    ("source", "kinds"),
    [(LLAMA, "weight"), (QWEN2, "weight"), (QWEN2, ("weight", "bias")), (QWEN3, "weight"), (LFM2, "weight")],
)
def test_fused_q_k_and_v(tmp_path, source, kinds):
    path = written(source, tmp_path / "model.gguf", tensors=fused(source, kinds))
    assert relative_rms(logits(path), llama_logits(path)) < 0.01


def scales():
    kinds = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    own = {f"blk.1.{kind}.scale": [0.5 + n / 5] for n, kind in enumerate(kinds)}
    return own | {"blk.1.attn_v.bias": np.ones(128), "output.scale": [1.5]}


def fewer_kv_heads():
    return {
        name: values[:64]
        for name, values in tensors_of(LFM2).items()
        if name.startswith(("blk.3.attn_k.", "blk.3.attn_v."))
    }


@pytest.mark.parametrize(
    ("source", "metadata", "tensors"),
    [
        (LLAMA, {}, scales),
        (QWEN3, {}, lambda: fused(QWEN3, "weight") | {"blk.0.attn_qkv.scale": [4]}),
        (QWEN2, {}, lambda: {"output.bias": 5 * np.sin(np.arange(1024))}),
        (LFM2, {"lfm2.rope.dimension_count": 16}, dict),
        (LFM2, {"lfm2.attention.head_count_kv": [0, 0, 2, 1, 0]}, fewer_kv_heads),
    ],
    ids=["scales", "fused scale", "output bias", "partial RoPE", "KV heads by layer"],
)
def test_a_layout_moves_the_logits_as_in_llama_cpp(tmp_path, source, metadata, tensors):
    path = written(source, tmp_path / "model.gguf", metadata, tensors())
    theirs = llama_logits(path)
    assert relative_rms(logits(path), theirs) < 0.01 < 0.05 < relative_rms(logits(source), theirs)


@pytest.mark.parametrize("source", [LLAMA, QWEN2])
def test_a_divergence_can_be_traced_through_fused_and_scaled_matrices(tmp_path, source):
    extra = {"blk.0.attn_qkv.scale": [2], "blk.0.ffn_down.scale": [2], "blk.0.attn_output.scale": [2]}
    path = written(source, tmp_path / "model.gguf", tensors=fused(source, "weight") | extra)
    table = bankml.diverge(bankml.load(path, threads=1, context=256), "llama.cpp", IDS).table
    assert {"blk.0.attn_qkv", *extra} <= {*table.tensor}


def test_the_context_chooses_longropes_factors(tmp_path):
    keys = {"type": "longrope", "original_context_length": 256, "attn_factor": 1.1}
    factors = {"rope_factors_short.weight": [1.5] * 32, "rope_factors_long.weight": [6] * 32}
    metadata = {f"llama.rope.scaling.{name}": value for name, value in keys.items()}
    path = edited(LLAMA, tmp_path / "model.gguf", metadata, factors | {"rope_freqs.weight": None})
    short, long = llama_logits(path, 256), llama_logits(path, 257)
    assert relative_rms(short, long) > 0.05
    assert relative_rms(logits(path, context=257), long) < 0.01
    assert relative_rms(logits(path, context=None), long) < 0.01
    assert relative_rms(logits(path, context=256), short) < 0.01
    run = bankml.benchmark(
        path, only="end-to-end", kernels="fast", prompt=16, decode=1, rounds=1, progress=False
    )
    assert run.end_to_end["worst_difference"].max() < 0.05


def test_ollamas_lfm2_runs_and_converts_to_llama_cpps_layout(tmp_path):
    norm = {"token_embd_norm.weight": None, "output_norm.weight": tensors_of(LFM2)["token_embd_norm.weight"]}
    keys = {"lfm2.feed_forward_length": 768, "tokenizer.ggml.pre": "default"}
    path = written(LFM2, tmp_path / "model.gguf", keys, norm)
    assert np.array_equal(logits(tmp_path / "mixed.gguf"), logits(LFM2))
    assert read_metadata(tmp_path / "mixed.gguf")["tokenizer.ggml.pre"] == "lfm2"
    assert np.array_equal(llama_logits(path), llama_logits(resolve_source(LFM2)))


@pytest.mark.parametrize(("last", "pre"), [("<|eot_id|>", "llama-bpe"), ("other", "default")])
def test_ollamas_llama_3_gets_its_own_pre_tokenizer(tmp_path, last, pre):
    tokens = [*map(str, range(128006)), "<|start_header_id|>", "a", "b", last]
    metadata = vocabulary_metadata(model="gpt2", pre="default", tokens=tokens)
    assert read_metadata(write_vocabulary(tmp_path / "v.gguf", metadata))["tokenizer.ggml.pre"] == pre

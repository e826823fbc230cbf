import json
import shutil
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from bankml import BankmlError
from bankml.cli import main
from bankml.gguf import open_model, resolve_source, writer
from bankml.gguf.formats import FILE_TYPES
from bankml.gguf.writer import pending_values, write_gguf
from bankml.hub.convert import convert
from bankml.reference import transformers_model
from support.gguf_files import (
    VOCABULARY,
    edit_json,
    ggml_quantise,
    llama,
    llama_logits,
    write_checkpoint,
)

pytestmark = pytest.mark.slow  # importing transformers takes several seconds

IDS = np.random.default_rng(0).integers(0, VOCABULARY, 96).tolist()
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("checkpoints") / "little-llama")


@pytest.fixture
def checkpoint(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / pristine.name)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_logits_agree(folder, out):
    assert convert(folder, out, "F16") == []
    (ours,), theirs = llama_logits(out, IDS), transformers_model.logits(folder, IDS)
    assert (ours - theirs).std() < 0.01 * theirs.std()


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True, "dtype": "bfloat16", "shard_size": "100KB"},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 64, "dtype": "float16"},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e4, **LLAMA3}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
        {"family": "qwen2", "tie_word_embeddings": True},
        {"family": "qwen3", "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, **YARN}},
        {"family": "qwen3", "rope_parameters": {"rope_type": "yarn", "attention_factor": 0.9, **YARN}},
    ],
    ids=["tied shards", "biases", "llama3", "linear", "qwen2", "yarn", "yarn gain"],
)
def test_llama_cpp_gives_transformers_logits(tmp_path, out, monkeypatch, settings):
    monkeypatch.setattr(writer, "_PIECE_WEIGHTS", 5000)  # many pieces a tensor, as in a real model
    assert_logits_agree(write_checkpoint(tmp_path / "model", **settings), out)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": None, "rope_theta": 500, "rope_scaling": None},
        {"rope_parameters": None, "rope_theta": 500, "rope_scaling": {"type": "yarn", **YARN}},
        {"rope_parameters": None, "rope_theta": 500, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_scaling": {"rope_type": "yarn", **YARN}},
    ],
)
def test_the_older_rope_spelling(checkpoint, out, rope):
    edit_json(checkpoint / "config.json", **rope)
    assert_logits_agree(checkpoint, out)


@pytest.mark.parametrize("format", FILE_TYPES)
def test_every_format_has_ggmls_blocks_and_runs(checkpoint, out, format):
    notes = convert(checkpoint, out, format)
    tensors = open_model(out).tensors
    up, down = tensors["blk.1.ffn_up.weight"], tensors["blk.1.ffn_down.weight"]
    np.testing.assert_array_equal(
        up.blocks, ggml_quantise(load_file(checkpoint / "model.safetensors")[UP], up.format)
    )
    assert (up.format.name, down.format.name) == (format, "Q2_0" if format == "Q1_0" else format)
    assert bool(notes) == (format == "Q1_0")
    assert llama_logits(out, IDS[:8])[0].std() > 0.1


def test_awkward_widths_widen_and_other_tensors_stay(tmp_path, out):
    shapes = {
        "attn_q": 128,
        "attn_k": 192,
        "attn_v": 96,
        "attn_output": 100,
        "ffn_gate_inp": 128,
        "ssm_conv1d": 128,
    }
    tensors = [
        pending_values(f"blk.0.{kind}.weight", np.ones((2, cols), np.float32))
        for kind, cols in shapes.items()
    ]
    write_gguf(tmp_path / "in.gguf", {}, tensors)
    notes = convert(tmp_path / "in.gguf", out, "Q1_0")
    formats = [tensor.format.name for tensor in open_model(out).tensors.values()]
    assert formats == ["Q1_0", "Q2_0", "Q4_0", "F16", "F32", "F32"]
    assert [note.split()[2] for note in notes] == ["192", "96", "100"]


def test_a_tensor_already_in_the_format_is_copied(out):
    source = open_model(resolve_source("synthetic:tiny-qwen3:Q2_0", progress=False))
    assert convert(source.path, out, "Q2_0") == []
    assert open_model(out).sha256() == source.sha256()


def test_memory_does_not_grow_with_the_tensor(checkpoint, out, monkeypatch):
    monkeypatch.setattr(writer, "_PIECE_WEIGHTS", 1 << 16)
    edit_json(checkpoint / "config.json", intermediate_size=32768)

    def widen(tensors):
        for name in [name for name in tensors if ".mlp." in name]:
            tensors[name] = np.ones((128, 32768) if "down" in name else (32768, 128), np.float16)

    edit_tensors(checkpoint, widen)
    tracemalloc.start()
    convert(checkpoint, out, "Q8_0")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 32768 * 128


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"model_type": ["llama"]}, "model_type is"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "128"}, "hidden_size must be a whole number"),
        ({"num_attention_heads": 0}, "num_attention_heads must be"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be a whole number from 1 to 512"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"head_dim": 31}, "even"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"use_sliding_window": True}, "sliding"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "beta_fast": 16, **YARN}}, "beta_fast is 16"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": "yarn"}, "a JSON object"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"num_hidden_layers": 3}, "lacks tensor 'model.layers.2.input_layernorm.weight' and 8 more"),
        ({"num_hidden_layers": 1}, "unexpected tensor 'model.layers.1."),
        ({"intermediate_size": 256}, r"gate_proj.weight' has shape \(192, 128\)"),
        ({"tie_word_embeddings": True}, "'lm_head.weight' differs"),
    ],
)
def test_a_bad_config_is_refused_by_name(checkpoint, out, changes, message):
    edit_json(checkpoint / "config.json", **changes)
    with pytest.raises(BankmlError, match=message):
        convert(checkpoint, out, "Q8_0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors[UP].put(77, np.nan), f"'{UP}' holds NaN"),
        (
            lambda tensors: tensors["model.norm.weight"].put(1, np.inf),
            "'model.norm.weight' holds NaN or infinity",
        ),
        (lambda tensors: tensors[UP].put(77, -1e8), f"'{UP}' reaches 1e.08, too large for Q8_0"),
        (lambda tensors: tensors.update({UP: tensors[UP].astype(np.int8)}), f"'{UP}' is I8"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks tensor 'lm_head.weight'"),
    ],
)
def test_bad_weights_are_refused_by_name_and_nothing_is_lost(checkpoint, out, change, message):
    edit_tensors(checkpoint, change)
    out.write_bytes(b"old")
    with pytest.raises(BankmlError, match=message):
        convert(checkpoint, out, "Q8_0")
    assert [path.read_bytes() for path in out.parent.iterdir() if path.is_file()] == [b"old"]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("content", [None, b"", b"[1]", b"\xff{", b"[" * 100_000], ids=range(5))
def test_a_missing_or_broken_file_is_named(checkpoint, out, name, content):
    (checkpoint / name).unlink()
    if content is not None:
        (checkpoint / name).write_bytes(content)
    with pytest.raises(BankmlError, match=name):
        convert(checkpoint, out, "Q8_0")


def test_a_missing_shard_is_named(tmp_path, out):
    shard = sorted(write_checkpoint(tmp_path / "model", shard_size="500KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(BankmlError, match=shard.name):
        convert(shard.parent, out, "Q8_0")


def test_harmless_variants_give_the_same_bytes(checkpoint, out):
    edit_json(checkpoint / "config.json", tie_word_embeddings=True)
    embedding = "model.embed_tokens.weight"
    variants = [
        lambda tensors: tensors.update({"lm_head.weight": tensors[embedding].copy()}),
        lambda tensors: tensors.pop(embedding),
        lambda tensors: tensors.update({embedding: tensors.pop("lm_head.weight")}),
        lambda tensors: tensors.update(
            {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)}
        ),
    ]
    digests = set()
    for variant in variants:
        edit_tensors(checkpoint, variant)
        convert(checkpoint, out, "Q8_0")
        digests.add(open_model(out).sha256())
        for path in checkpoint.glob("*.json"):  # as Notepad saves them
            path.write_text(json.dumps(json.loads(path.read_bytes()), indent=1), "utf-8-sig", newline="\r\n")
    assert len(digests) == 1


def test_the_source_is_never_overwritten(checkpoint, out, tmp_path):
    convert(checkpoint, out, "F16")
    (tmp_path / "link.gguf").symlink_to(out)
    for source, target in [
        (out, out),
        (tmp_path / "link.gguf", out),
        (checkpoint, checkpoint / "config.json"),
    ]:
        with pytest.raises(BankmlError, match="part of the source"):
            convert(source, target, "Q4_0")
    with pytest.raises(BankmlError, match="folder"):
        convert(out, tmp_path, "Q4_0")


def test_the_command_tells_of_widened_tensors_and_errors(checkpoint, out, capsys):
    assert main(["convert", str(checkpoint), str(out), "--format", "q1_0"]) == 0
    printed = capsys.readouterr()
    assert "2 of 16 matrices are Q2_0" in printed.err
    assert "14 Q1_0, 5 F32, 2 Q2_0" in printed.out
    assert main(["convert", str(checkpoint), str(out), "--format", "Q6_K"]) == 1
    assert "no matrix of this model can be Q6_K" in capsys.readouterr().err


def test_a_folder_is_converted_once_and_again_when_it_changes(checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("BANKML_CACHE", str(tmp_path / "cache"))
    first = resolve_source(f"{checkpoint}:q1_0", progress=False)
    inode, model = first.stat().st_ino, open_model(first)
    assert "matrices are Q2_0" in caplog.text
    assert model.name == "little-llama"
    assert resolve_source(f"{checkpoint}/:Q1_0").stat().st_ino == inode
    edit_tensors(checkpoint, lambda tensors: tensors[UP].put(0, 9))
    second = resolve_source(f"{checkpoint}:Q1_0", progress=False)
    assert open_model(second).sha256() != model.sha256()
    assert list(second.parent.iterdir()) == [second]
    assert resolve_source(second) == second
    for source, format in [(checkpoint, "Q8_0"), (f"{second}:F16", "F16")]:
        assert (
            open_model(resolve_source(source, progress=False)).tensors["output.weight"].format.name == format
        )


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
def test_the_real_model_answers(smollm2, format):
    assert open_model(smollm2(format)).name == "SmolLM2-135M-Instruct"
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = llama(smollm2(format)).create_chat_completion(question, max_tokens=16, temperature=0)
    assert "Paris" in reply["choices"][0]["message"]["content"]

"""Checkpoints with experts, windows or delta layers, against transformers and llama.cpp's own converter."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import bankml
from bankml import BankmlError, cli
from bankml.gguf import open_model, resolve_source, writer
from bankml.hub.convert import convert
from bankml.hub.hf_config import checkpoint_config
from bankml.hub.hf_files import checkpoint_paths
from bankml.model.config import read_config
from bankml.reference.llama import LlamaCpp
from support.checkpoints import FAMILIES, FULL, IDS, SLIDING, write_family
from support.gguf_files import edit_json
from support.llama_converter import llama_convert

pytestmark = pytest.mark.slow  # importing transformers takes several seconds

PACKED = "gpt-oss-mxfp4"
FLOATS = [family for family in FAMILIES if family != PACKED]
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return cache(lambda family: write_family(tmp_path_factory.mktemp("checkpoints") / family, family))


@pytest.fixture
def copy_of(checkpoints, tmp_path):
    return lambda family: shutil.copytree(checkpoints(family).folder, tmp_path / family)


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_PIECE_WEIGHTS", 10_000)  # pieces that cut through heads and experts
    monkeypatch.setenv("BANKML_CACHE", str(tmp_path / "cache"))
    return tmp_path / "out.gguf"


def logits(source):
    """The reference kernels take the least time to compile."""
    return bankml.load(source, "reference", threads=1, context=128).session().feed(IDS, every=True)


def assert_agree(ours, theirs):
    assert ((ours - theirs).std(axis=1) < 0.003 * theirs.std()).all()


def edit_settings(folder, **changes):
    config = json.loads((path := folder / "config.json").read_text())
    edit_json(
        path, **{"text_config": config["text_config"] | changes} if "text_config" in config else changes
    )


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def converted_bytes(folder, out):
    convert(folder, out, "F16", "model")
    return out.read_bytes()


def layouts(path):
    return {name: (each.format, each.blocks.tobytes()) for name, each in open_model(path).tensors.items()}


def unfused(path):
    """(format, values) by name."""
    tensors = {
        name: (each.format, each.values().reshape(each.shape))
        for name, each in open_model(path).tensors.items()
    }
    config = read_config(open_model(path))
    for layer, block in enumerate(config.blocks):
        for whole, parts in FUSED.items():
            if found := tensors.pop(f"blk.{layer}.{whole}.weight", None):
                rows = block.tensors(config.width)[f"{parts[0]}.weight"][-2]
                for part, values in zip(parts, np.split(found[1], [rows], axis=-2), strict=True):
                    tensors[f"blk.{layer}.{part}.weight"] = found[0], values
    return tensors


@pytest.mark.parametrize("family", FLOATS)
def test_bankml_and_llama_cpp_give_transformers_logits(checkpoints, out, family):
    checkpoint = checkpoints(family)
    assert (checkpoint.expert_shares > 0.05).all()
    assert_agree(logits(f"{checkpoint.folder}:F16"), checkpoint.logits)
    with LlamaCpp(resolve_source(f"{checkpoint.folder}:F16")) as llama:
        assert_agree(llama.feed(IDS, every=True), checkpoint.logits)


@pytest.mark.parametrize("family", FLOATS)
def test_llama_cpps_files_give_transformers_logits(checkpoints, tmp_path, family):
    checkpoint = checkpoints(family)
    fusing = ["--fuse-qkv", *["--fuse-gate-up-exps"] * (family == "qwen35moe")]  # it fails on the others
    for name, options in ("plain", []), ("fused", fusing):
        path = llama_convert(checkpoint.folder, tmp_path / f"{name}.gguf", *options)
        assert read_config(open_model(path)).draft_layers == family.startswith("qwen35")
        assert_agree(logits(path), checkpoint.logits)
    assert len(open_model(path).tensors) < len(open_model(tmp_path / "plain.gguf").tensors)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_has_the_tensors_and_arithmetic_of_llama_cpps_file(checkpoints, out, family):
    folder, options = checkpoints(family).folder, ["--no-mtp"] * family.startswith("qwen35")
    convert(folder, out, "F16")
    path = llama_convert(folder, out.with_name("theirs.gguf"), *options)
    config, wanted = read_config(open_model(out)), read_config(open_model(path))
    # Where every block has experts, nothing reads this width.
    assert config == (replace(wanted, feed_forward=0) if family == "qwen35moe" else wanted)
    ours, theirs = unfused(out), unfused(path)
    assert ours.keys() == theirs.keys() - {*config.architecture.unused_tensors(config)}
    for name, (format, values) in ours.items():
        assert (format, values.shape) == (theirs[name][0], theirs[name][1].squeeze().shape or (1,)), name
        exp_rounding = 1e-6 * name.endswith("ssm_a")
        np.testing.assert_allclose(values.ravel(), theirs[name][1].ravel(), rtol=exp_rounding, err_msg=name)


def test_mxfp4_is_kept_unless_another_type_is_asked_for(checkpoints, out, capsys):
    checkpoint = checkpoints(PACKED)
    assert cli.main(["convert", str(checkpoint.folder), str(out)]) == 0
    assert "MXFP4 blocks are kept" in capsys.readouterr().err
    assert layouts(out) == layouts(llama_convert(checkpoint.folder, out.with_name("q8.gguf"), format="q8_0"))
    convert(checkpoint.folder, out, "Q4_0")
    assert open_model(out).tensors["blk.1.ffn_up_exps.weight"].format.name == "Q4_0"
    bankml.convert(checkpoint.folder, out, "F16", recipe={"ffn_*_exps": "F16"})
    assert_agree(logits(out), checkpoint.logits)


@pytest.mark.parametrize(("family", "mixture"), [("qwen35moe", "Q4_K_M"), (PACKED, "MXFP4_MOE")])
def test_a_mixture_is_llama_quantizes(checkpoints, out, llama_program, family, mixture):
    folder, wide, theirs = checkpoints(family).folder, out.with_name("f32.gguf"), out.with_name("theirs.gguf")
    llama_convert(folder, wide, *["--no-mtp"] * (family == "qwen35moe"), format="f32")
    llama_program("quantize", "--allow-requantize", wide, theirs, mixture, 1)
    assert cli.main(["convert", str(wide), str(out), "--format", mixture]) == 0
    assert out.read_bytes() == theirs.read_bytes()
    assert cli.main(["convert", str(folder), str(out), "--format", mixture]) == 0
    ours, wanted = (
        {k: v for k, v in layouts(path).items() if not k.endswith("ssm_a")} for path in (out, theirs)
    )
    assert ours == wanted


@pytest.mark.parametrize("family", ["qwen3moe", "lfm2moe", "qwen35moe"])
def test_stacked_experts_give_the_same_file(copy_of, out, family):
    folder = copy_of(family)
    expected, kinds = converted_bytes(folder, out), ("gate_proj", "up_proj", "down_proj")

    def stack(tensors):
        modules = {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts.0." in name}
        assert modules
        for module in modules:
            gate, up, down = (
                np.stack([tensors.pop(f"{module}.{expert}.{kind}.weight") for expert in range(6)])
                for kind in (("w1", "w3", "w2") if family == "lfm2moe" else kinds)
            )
            tensors |= {f"{module}.gate_up_proj": np.hstack([gate, up]), f"{module}.down_proj": down}
        return tensors

    edit_tensors(folder, stack)
    assert converted_bytes(folder, out) == expected


@pytest.mark.parametrize("family", ["qwen35", "gemma3", "gemma4"])
def test_the_language_model_alone_gives_the_same_file(copy_of, out, family):
    folder = copy_of(family)
    expected, path = converted_bytes(folder, out), folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text())["text_config"]))
    edit_tensors(
        folder, lambda old: {k.replace("language_model.", ""): old[k] for k in old if "language" in k}
    )
    assert converted_bytes(folder, out) == expected


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
PUBLISHED_SPELLINGS = {
    "qwen3moe": {"num_local_experts": None, "num_experts": 6, "head_dim": None},
    "lfm2moe": {"tie_word_embeddings": None, "rope_parameters": None, "rope_theta": 1e6},
    "qwen35": {"layer_types": None, "full_attention_interval": 2, "partial_rotary_factor": None},
    "gemma3": {
        **dict.fromkeys(["layer_types", "rope_parameters", "rms_norm_eps", "hidden_activation"]),
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_local_base_freq": 500,
    },
    "gemma4": {"per_layer_config": None, "global_head_dim": 128, "num_global_key_value_heads": None},
    "gemma4moe": {"per_layer_config": None, "global_head_dim": 128, "num_global_key_value_heads": 1},
    "gpt-oss": {"rope_parameters": None, "rope_theta": 150000, "rope_scaling": YARN | {"truncate": False}},
}


@pytest.mark.parametrize("family", PUBLISHED_SPELLINGS)
def test_the_published_spelling_gives_the_same_file(copy_of, out, family):
    expected = converted_bytes(folder := copy_of(family), out)
    edit_settings(folder, **PUBLISHED_SPELLINGS[family])
    assert converted_bytes(folder, out) == expected


def test_gemma3s_missing_settings_are_transformers_defaults(tmp_path):
    import transformers

    sparse = {"model_type": "gemma3", "text_config": {"hidden_size": 2560}}
    (tmp_path / "sparse.json").write_text(json.dumps(sparse))
    transformers.Gemma3TextConfig(hidden_size=2560).to_json_file(tmp_path / "whole.json", use_diff=False)
    assert checkpoint_config(tmp_path / "sparse.json") == checkpoint_config(tmp_path / "whole.json")


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3moe", {"norm_topk_prob": None}, "norm_topk_prob is missing"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("qwen3moe", {"num_experts_per_tok": 7}, "num_experts_per_tok must be a whole number from 1 to 6"),
        (
            "qwen3moe",
            {"num_local_experts": 7},
            "lacks tensor 'model.layers.0.mlp.experts.6.gate_proj.weight'",
        ),
        ("qwen3moe", {"num_local_experts": 5}, "unexpected tensor 'model.layers.0.mlp.experts.5."),
        ("lfm2moe", {"routed_scaling_factor": 2.5}, "routed_scaling_factor is 2.5"),
        ("lfm2moe", {"use_expert_bias": False}, "use_expert_bias"),
        ("lfm2moe", {"num_dense_layers": 4}, "num_dense_layers must be a whole number from 0 to 3"),
        ("qwen35", {"linear_value_head_dim": 32}, "linear_value_head_dim must equal"),
        ("qwen35", {"linear_num_key_heads": 4}, "linear_num_key_heads must divide"),
        ("qwen35", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen35", {"layer_types": [SLIDING] * 3}, "layer_types must be a list of linear_attention"),
        ("qwen35", {"rope_parameters": {"partial_rotary_factor": 0.05}}, "partial_rotary_factor leaves 3"),
        ("qwen35", {"attention_bias": True}, "attention_bias"),
        ("gemma3", {"query_pre_attn_scalar": 48}, "query_pre_attn_scalar is 48"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3", {"rope_parameters": {SLIDING: YARN}}, "sliding_attention must be plain"),
        ("gemma3", {"rope_parameters": YARN}, "by layer type"),
        ("gemma3", {"rope_scaling": YARN}, "rope_type 'yarn'"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers must leave"),
        ("gemma4", {"num_kv_shared_layers": 9}, "num_kv_shared_layers must leave"),
        ("gemma4", {"layer_types": [FULL, SLIDING] * 2}, "must end with full_attention"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("gemma4", {"per_layer_config": {"3": {"head_dim": 128}}}, "per_layer_config may only"),
        ("gemma4", {"per_layer_config": [1]}, "per_layer_config must be a JSON object"),
        ("gemma4", {"per_layer_config": None}, "global_head_dim is missing"),
        ("gemma4moe", {"moe_intermediate_size": 64}, r"gate_up_proj' has shape \(6, 192, 256\)"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit is 5.0"),
        ("gpt-oss", {"rope_parameters": None}, "rope_parameters is missing"),
        ("gpt-oss", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        (PACKED, {"intermediate_size": 64}, "gate_up_proj_blocks' has shape"),
    ],
)
def test_what_gguf_cannot_express_is_refused_by_name(copy_of, out, family, changes, cause):
    edit_settings(folder := copy_of(family), **changes)
    with pytest.raises(BankmlError, match=cause):
        convert(folder, out, "F16")


def test_a_quantised_wrapper_and_rotated_weights_are_refused(copy_of, out):
    (folder := copy_of("qwen35")).joinpath("hadamard_packing.json").write_text("{}")
    with pytest.raises(BankmlError, match=r"has hadamard_packing\.json"):
        convert(folder, out, "F16")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(BankmlError, match="quantization_config"):
        convert(folder, out, "F16")


def test_broken_mxfp4_is_refused_by_name(copy_of, out):
    folder, name = copy_of(PACKED), "model.layers.1.mlp.experts.down_proj_scales"
    edit_tensors(folder, lambda tensors: tensors | {name: np.full_like(tensors[name], 255)})
    with pytest.raises(BankmlError, match="down_proj_blocks' holds NaN or infinity"):
        convert(folder, out, "F16")
    edit_tensors(folder, lambda tensors: {key: tensors[key] for key in tensors.keys() - {name}})
    with pytest.raises(BankmlError, match=f"lacks tensor '{name}'"):
        convert(folder, out, "F16")


def test_gemma4s_suppressed_tokens_are_carried_over(copy_of, out):
    edit_json((folder := copy_of("gemma4unified")) / "generation_config.json", suppress_tokens=[7, 9])
    convert(folder, out, "F16")
    assert open_model(out).metadata["tokenizer.ggml.suppress_tokens"] == [7, 9]
    edit_json(folder / "generation_config.json", suppress_tokens=[383])
    with pytest.raises(BankmlError, match="suppress_tokens must list ids below 383"):
        convert(folder, out, "F16")


def test_memory_does_not_grow_with_an_expert(copy_of, out, monkeypatch):
    monkeypatch.setattr(writer, "_PIECE_WEIGHTS", 1 << 16)
    hidden, name = 4096, "model.layers.0.mlp.experts."
    edit_settings(
        folder := copy_of("gpt-oss"), intermediate_size=hidden, num_hidden_layers=1, layer_types=[FULL]
    )
    shapes = {
        "gate_up_proj": (256, 2 * hidden),
        "gate_up_proj_bias": (2 * hidden,),
        "down_proj": (hidden, 256),
    }
    wide = {name + kind: np.ones((6, *shape), np.float16) for kind, shape in shapes.items()}
    edit_tensors(folder, lambda old: {key: old[key] for key in old if ".1." not in key} | wide)
    tracemalloc.start()
    convert(folder, out, "F16")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * hidden * 256


def test_the_processors_template_is_downloaded():
    paths = ["config.json", "chat_template.json", "model.safetensors"]
    assert checkpoint_paths([*paths, "preprocessor_config.json"]) == paths

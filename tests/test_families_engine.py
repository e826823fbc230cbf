"""Experts, gated delta layers, windows and rotations in a running engine, on synthetic weights."""

import numpy as np
import pytest

import bankml
from bankml.engine import checkpoints
from bankml.errors import BankmlError
from bankml.gguf import dequantise, open_model, resolve_source
from bankml.matmul.experts import ExpertLinear, expert_steps
from bankml.matmul.linear import compile_steps
from bankml.model.states import Ring
from bankml.reference.llama import LlamaCpp
from bankml.report.wording import size
from bankml_kernels.activations import FLOAT32
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops.dispatch import empty_routes, grouping_step
from support.engine import edited, python_swiglu, random_ids, relative_rms
from support.lab import PLAIN, Notebook

FAMILIES = "qwen3moe", "lfm2moe", "qwen35", "qwen35moe", "bonsai2", "gemma3", "gemma4", "gemma4moe", "gpt-oss"
IDS = random_ids(1500)


def source(family, format="F32"):
    return f"synthetic:tiny-{family}:{format}"


def load(family, format="F32", **options):
    return bankml.load(source(family, format), **{"threads": 1, "context": 2048} | options)


def tensors_of(family):
    return {
        name: tensor.values() for name, tensor in open_model(resolve_source(source(family))).tensors.items()
    }


def typical_error(ours, theirs):
    """The median, since rounding now and then gives a token another expert."""
    return np.median([relative_rms(*pair) for pair in zip(ours, theirs, strict=True)])


def prompt_then_steps(session, prompt=700, steps=12):
    rows = session.feed(IDS[:prompt], every=True)[-40:]
    return [*rows, *(session.feed([token]) for token in IDS[prompt : prompt + steps])]


@pytest.mark.parametrize("family", FAMILIES)
def test_quantised_logits_are_about_as_close_to_llama_cpps_as_its_own_are(family):
    engine = load(family, "Q4_K_M")
    with LlamaCpp(engine.file.path, 1, 1024) as llama:
        batched = llama.feed(IDS[:200], every=True)[100:]
        llama.reset()
        stepwise = [llama.feed([token]) for token in IDS[:200]][100:]
    own = max(typical_error(stepwise, batched), 0.02)  # its two runs may have the same bits
    assert typical_error(engine.session().feed(IDS[:200], every=True)[100:], batched) < 2 * own


@pytest.mark.parametrize("family", ["qwen35moe", "gemma4"])
def test_threads_and_unasked_logits_change_nothing(family):
    one, two = (load(family, threads=threads) for threads in (1, 2))
    rows = prompt_then_steps(one.session())
    np.testing.assert_array_equal(prompt_then_steps(two.session()), rows)
    assert relative_rms(one.session().feed(IDS[:700]), rows[39]) < 1e-4


def test_a_windows_cache_does_not_grow_with_the_context():
    sizes = [
        [
            state.cache.keys.nbytes
            for state in load("gemma3", context=n).session().states
            if isinstance(state, Ring)
        ]
        for n in (2048, 30_000)
    ]
    assert (
        sizes[0] == sizes[1] == [640 * 2 * 64 * 2] * 2
    )  # the window and a batch, in whole tiles, and one more


@pytest.mark.parametrize(("family", "kv"), [("qwen35", "F16"), ("gemma4", "F16"), ("gpt-oss", "Q8_0")])
def test_a_rewound_session_is_as_one_that_went_no_further(family, kv):
    engine = load(family, kv=kv)
    session, expected = engine.session(), engine.session().feed(IDS, every=True)
    session.feed(IDS)
    for length in 1490, 1100, 1024, 700, 30, 0:
        session.rewind(length)
        assert relative_rms(session.feed(IDS[length : length + 1]), expected[length]) < 0.01
        session.feed(random_ids(600 if length == 700 else 3, seed=1))


@pytest.mark.parametrize("family", ["qwen35", "gemma3"])
def test_the_prompt_cache_reuses_a_prompt_that_a_long_reply_followed(family):
    engine, options = load(family), {"temperature": 0, "ignore_eos": True}
    expected = engine.complete(IDS[:720], max_tokens=8, **options).tokens
    engine.reset()
    engine.complete(IDS[:700], max_tokens=700, **options)
    reply = engine.complete(IDS[:720], max_tokens=8, **options)
    assert (reply.tokens, reply.usage.cached_tokens) == (expected, 700)


def test_checkpoints_keep_to_their_memory_limit(monkeypatch):
    session = load("qwen35").session()
    one = sum(state.nbytes for state in session.states if isinstance(state, np.ndarray))
    monkeypatch.setattr(checkpoints, "MOST_BYTES", int(3.5 * one))
    for start in range(0, 1000, 100):
        session.feed(IDS[start : start + 100])
    assert session._checkpoints.nbytes == 3 * one
    assert session._resumable(1000) == 1000 > session._resumable(999) > 500


def test_a_feed_that_fails_half_way_changes_no_bit_of_what_follows():
    failures = []

    def fail_when_told():
        if failures and failures.pop():
            raise RuntimeError("on purpose")

    engine = load("qwen35", kernels=python_swiglu(fail_when_told))
    spoilt, clean = engine.session(), engine.session()
    for session in spoilt, clean:
        prompt_then_steps(session, 20, 5)
    failures += [True, False, False]
    with pytest.raises(RuntimeError, match="on purpose"):
        spoilt.feed(IDS[:9])
    np.testing.assert_array_equal(spoilt.feed([7]), clean.feed([7]))


def _matvec(weights, x, out):
    out[:] = weights.view(np.float32) @ x.values


def _matmul(weights, x, out):
    out[:] = x.values @ weights.view(np.float32).T


@pytest.mark.parametrize(
    "kernel", ["fast", "reference", Kernel("numpy", "F32", _matvec, _matmul, activations=FLOAT32)]
)
@pytest.mark.parametrize(
    ("tokens", "used", "fans_out"), [(1, 3, True), (1, 1, False), (9, 2, True), (9, 3, False)]
)
def test_each_slot_is_multiplied_by_its_own_expert(kernel, tokens, used, fans_out):
    rng = np.random.default_rng(tokens + used)
    weights = rng.standard_normal((7, 21, 32), np.float32)  # no whole number of tiles
    layer = ExpertLinear(weights.reshape(-1, 32).view(np.uint8), "F32", kernel, 2, 7, used)
    routes, out = empty_routes(tokens, 7, used), np.empty((tokens * used, 21), np.float32)
    x = rng.standard_normal((tokens if fans_out else tokens * used, 32), np.float32)
    program = compile_steps(
        [grouping_step(routes, 7), *expert_steps([layer], x, [out], routes, fans_out, {})]
    )
    for _ in range(3):
        routes.chosen[:] = [rng.permutation(7)[:used] for _ in range(tokens)]
        program.run(2)
        inputs = np.repeat(x[:, None], used, 1) if fans_out else x[routes.slots]
        expected = np.einsum("turc,tuc->tur", weights[routes.chosen], inputs)
        np.testing.assert_allclose(out[routes.slots], expected, atol=1e-4)


def test_a_users_kernel_multiplies_the_experts():
    engine = load("qwen3moe", "Q8_0")
    swapped = engine.with_kernels({"blk.*_exps": Notebook(PLAIN)["mine"]})
    assert set(swapped.kernels.query("kernel == 'mine'").site.str.split(".").str[2]) == {
        f"ffn_{kind}_exps" for kind in ("gate", "up", "down")
    }
    assert typical_error(*(prompt_then_steps(each.session(), 40, 4) for each in (swapped, engine))) < 0.02


def test_fused_matrices_and_draft_layers_give_the_same_logits(tmp_path):
    tensors, changes = tensors_of("qwen35moe"), {"blk.4.nextn.enorm.weight": np.ones(256)}
    for whole, *parts in (
        ("blk.0.attn_qkv_gate", "blk.0.attn_qkv", "blk.0.attn_gate"),
        ("blk.1.ssm_beta_alpha", "blk.1.ssm_beta", "blk.1.ssm_alpha"),
        ("blk.2.ffn_gate_up_exps", "blk.2.ffn_gate_exps", "blk.2.ffn_up_exps"),
        ("blk.3.attn_qkv", "blk.3.attn_q", "blk.3.attn_k", "blk.3.attn_v"),
    ):
        changes[f"{whole}.weight"] = np.concatenate([tensors[f"{part}.weight"] for part in parts], axis=-2)
        changes |= dict.fromkeys(f"{part}.weight" for part in parts)
    keys = {"qwen35moe.block_count": 5, "qwen35moe.nextn_predict_layers": 1}
    fused = bankml.load(
        edited(source("qwen35moe"), tmp_path / "m.gguf", keys, changes), threads=1, context=99
    )
    np.testing.assert_array_equal(
        *(prompt_then_steps(each.session(), 40, 3) for each in (fused, load("qwen35moe")))
    )


@pytest.mark.parametrize(
    ("family", "key", "value", "reason"),
    [
        ("qwen3moe", "qwen3moe.expert_used_count", 13, "only 12 experts"),
        ("qwen3moe", "qwen3moe.expert_count", 13, "the header implies"),
        ("qwen3moe", "qwen3moe.expert_group_count", 2, "groups of experts"),
        ("lfm2moe", "lfm2moe.expert_gating_func", 4, "softmax"),
        ("qwen35", "qwen35.ssm.group_count", 3, "must divide"),
        ("qwen35", "qwen35.rope.dimension_sections", [1, 1, 1, 5], "no position"),
        ("gemma4", "gemma4.attention.shared_kv_layers", 1, "to be shared"),
        ("gemma4", "gemma4.attention.sliding_window_pattern", [True], "each of the 4 layers"),
        ("gpt-oss", "gpt-oss.attention.sliding_window", None, "is missing"),
        ("bonsai2", "prism.hadamard.block_size", 96, "power of two"),
        ("bonsai2", "prism.hadamard.block_size", 512, "must divide"),
        ("bonsai2", "prism.hadamard.sign_values", [1, 0], "each 1 or -1"),
        (
            "bonsai2",
            "prism.hadamard.weight_names",
            ["blk.0.ssm_beta.weight"],
            "no matrix that can be rotated",
        ),
        ("bonsai2", "prism.hadamard.version", 3, "is 3"),
    ],
)
def test_a_header_that_does_not_fit_is_refused_by_name(tmp_path, family, key, value, reason):
    with pytest.raises(BankmlError, match=reason):
        bankml.load(edited(source(family, "Q4_0"), tmp_path / "m.gguf", {key: value}), threads=1)


def test_tokens_that_the_file_suppresses_are_never_drawn(tmp_path):
    (likeliest,) = load("gemma4").complete(IDS[:5], max_tokens=1, temperature=0).tokens
    path = edited(source("gemma4"), tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": [likeliest]})
    assert likeliest not in bankml.load(path, threads=1).complete(IDS[:5], max_tokens=3, temperature=0).tokens


@pytest.mark.parametrize("family", ["qwen35moe", "gemma4"])
def test_converting_an_f32_file_leaves_only_what_llama_cpp_keeps_as_floats(tmp_path, family):
    bankml.convert(source(family), tmp_path / "m.gguf", "Q8_0", progress=False)
    ours, usual = (
        open_model(path).tensors for path in (tmp_path / "m.gguf", resolve_source(source(family, "Q8_0")))
    )
    assert {name: each.format for name, each in ours.items()} == {
        name: each.format for name, each in usual.items()
    }


def test_a_plan_runs_again_and_knows_its_window(tmp_path):
    engine = load("gpt-oss")
    engine.plan.save(tmp_path / "plan.json")
    assert bankml.load(source("gpt-oss"), plan=tmp_path / "plan.json").plan == engine.plan
    other = edited(source("gpt-oss"), tmp_path / "m.gguf", {"gpt-oss.rope.freq_base_swa": 5000.0})
    with pytest.raises(BankmlError, match="freq_base_swa"):
        bankml.load(other, plan=tmp_path / "plan.json")


def test_captured_experts_follow_each_tokens_choice():
    engine, sites = load("qwen3moe"), ["blk.1.ffn_gate_inp", "blk.1.ffn_up_exps"]
    x = bankml.capture(engine, IDS[:30], sites)["blk.1.ffn_up_exps"]
    logits, ups = bankml.capture(engine, IDS[:30], sites, of="output").values()
    chosen = np.argsort(-logits)[:, :3]
    assert len(np.unique(chosen)) >= 10
    expected = np.einsum("turc,tc->tur", tensors_of("qwen3moe")["blk.1.ffn_up_exps.weight"][chosen], x)
    np.testing.assert_allclose(ups, expected.reshape(30, -1), atol=1e-4)


def test_every_site_of_a_block_is_captured_by_token():
    captured = bankml.capture(load("qwen35moe"), IDS[:9], ["blk.0.*", "blk.3.*"])
    assert {len(values) for values in captured.values()} == {9}
    assert captured["blk.3.attn_q_norm"].shape == captured["blk.0.ssm_norm"].shape == (9, 256)


def test_an_engines_display_counts_every_expert():
    engine = load("qwen3moe")
    packed = sum(layer.weights.nbytes for layer in engine.model.layers.values())  # wide tiles pad the routers
    assert packed >= sum(each.nbytes for each in engine.model.decoder.matrices.values())
    assert size(packed) in engine._repr_html_()


def test_inspect_counts_a_shared_cache_once_and_each_at_its_own_width():
    path = resolve_source(source("gemma4"))
    assert bankml.gguf.inspect(path).kv_bytes_per_token == 2 * 2 * 2 * (64 + 128)


def test_each_experts_importance_is_llama_imatrixs(tmp_path, llama_program):
    engine, text = load("qwen3moe"), tmp_path / "text.txt"
    text.write_text(" ".join(f"word {number * number}" for number in range(150)))
    llama_program("imatrix", "-m", engine.file.path, "-f", text, "-c", 128, "-o", tmp_path / "i.gguf")
    ours, theirs = (
        bankml.imatrix(engine, text, window=128, progress=False),
        bankml.Imatrix.load(tmp_path / "i.gguf"),
    )
    for name in "blk.0.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight":
        np.testing.assert_allclose(ours.counts[name], theirs.counts[name], atol=3)
        assert relative_rms(ours.sums[name], theirs.sums[name]) < 0.02


def test_experts_are_requantised_in_memory():
    engine = load("gemma4moe")
    swapped = engine.with_formats({"blk.*.ffn_down_exps": "Q8_0"})
    ours = swapped.file.tensors["blk.1.ffn_down_exps.weight"]
    original = engine.file.tensors[ours.name].values()
    assert 0 < relative_rms(dequantise(ours.blocks, "Q8_0").reshape(ours.shape), original) < 0.01
    assert 0 < typical_error(*(prompt_then_steps(each.session(), 40, 2) for each in (swapped, engine))) < 0.02


def test_llama_cpp_goes_back_past_its_window_only_to_a_checkpoint():
    with LlamaCpp(load("gemma3").file.path, 1, 2048) as llama:
        llama.feed(IDS[:100])
        llama.rewind(100)
        expected = llama.feed([5])
        llama.feed(IDS)
        with pytest.raises(BankmlError, match="cannot rewind"):
            llama.rewind(200)
        llama.rewind(100)
        assert relative_rms(llama.feed([5]), expected) < 1e-3

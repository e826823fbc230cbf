"""Benchmarks and mixes of models with experts, delta layers and windows, on synthetic weights."""

import pytest

import bankml
from bankml.gguf import open_model

pytestmark = pytest.mark.usefixtures("small_floor")
OPTIONS = {"threads": 1, "rounds": 2, "prompt": 70, "decode": 2, "quick": True, "progress": False}


def test_a_mixtures_run_counts_the_experts_in_use_and_agrees_with_mul_mat_id():
    run = bankml.benchmark("synthetic:tiny-qwen35moe:Q8_0", only=["token", "matmuls"], depth=[600], **OPTIONS)
    parts = run.token.set_index("part")
    assert set(parts["contender"]) == {"fast"}  # there is no exact set for it
    assert parts.loc["ffn_up_exps", "bytes"] == 4 * 3 * 256 * 272  # layers, experts used, rows, bytes
    assert parts.loc["gated_delta", "bytes"] == 3 * 4 * 64 * 64 * 4
    assert parts.loc["routing", "ms"] > 0
    for section in "decode", "prefill":
        (race,) = run.record.section(section)
        (ours,) = race.with_role("ours")
        assert max(each.worst_difference for each in ours.agreement) < 1e-3


@pytest.mark.parametrize("family", ["gemma4", "bonsai2"])
def test_both_sides_are_filled_to_a_depth_past_the_window(family):
    source = f"synthetic:tiny-{family}:Q8_0"
    run = bankml.benchmark(source, kernels="exact", only=["token", "depth"], depth=[60, 900], **OPTIONS)
    race = run.record.section("depth")[-1]
    assert {"exact matmuls", "llama.cpp"} <= {entry.label for entry in race.entries}
    read = run.token.query("depth == 900").set_index("part")["bytes"]
    if family == "gemma4":
        assert (read["sliding_attention"], read["attention"]) == (2 * 48 * 512, 2 * 901 * 1024)
    else:
        assert read["hadamard"] == 0


def test_a_mix_of_a_mixture_leaves_its_routers_alone(tmp_path):
    text, engine = " ".join(map(str, range(400))), bankml.load("synthetic:tiny-qwen3moe:F16", threads=1)
    few = {"windows": 1, "check_windows": 1, "against": [], "progress": False}
    mixed = bankml.mix(engine, size="Q5_K_M", text=text, held_out=text[::-1], formats=["Q4_0", "Q8_0"], **few)
    mixed.convert(tmp_path / "m.gguf")
    formats = {name: each.format.name for name, each in open_model(tmp_path / "m.gguf").tensors.items()}
    assert formats["blk.0.ffn_gate_inp.weight"] == "F32"
    assert formats["blk.0.ffn_up_exps.weight"] in ("Q4_0", "Q8_0")

import os

import numpy as np
import pytest

from bankml import BankmlError
from bankml.bench.workload import first_layers, sharing_an_input, token_workload
from bankml.gguf import open_model
from support.bench import write_model

MATRIX = ((16, 64), "Q8_0")
KINDS = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]


def workload(tmp_path, tensors, **options):
    return token_workload(open_model(write_model(tmp_path / "model.gguf", tensors, **options)))


def alphabetical_layers(count):
    return dict.fromkeys(
        sorted(f"blk.{layer}.{kind}.weight" for layer in range(count) for kind in KINDS), MATRIX
    )


def test_matmuls_run_in_graph_order_and_share_their_inputs(tmp_path):
    tensors = {"output.weight": MATRIX, "token_embd.weight": MATRIX} | alphabetical_layers(11)
    model, jobs = workload(tmp_path, tensors)
    expected = [(layer, kind) for layer in range(11) for kind in KINDS] + [(None, "output")]
    assert [(matmul.layer, matmul.kind) for matmul in model.matmuls] == expected
    assert [len(group) for group in sharing_an_input(jobs)] == [3, 1, 2, 1] * 11 + [1]
    assert [(tensor.name, "looked up" in tensor.reason) for tensor in model.left_out] == [
        ("token_embd.weight", True)
    ]


def test_a_tied_embedding_is_counted_once_as_the_output(tmp_path):
    model, _ = workload(tmp_path, {"token_embd.weight": ((100, 64), "Q4_0"), "blk.0.ffn_up.weight": MATRIX})
    output = model.matmuls[-1]
    assert (output.kind, output.rows, output.nbytes, output.blocks) == ("output", 100, 3600, 200)
    assert (model.main_format, model.left_out) == ("Q4_0", ())
    assert "tied" in model.notes[0]


def test_only_the_experts_that_a_token_uses_are_counted(tmp_path):
    tensors = {
        "blk.0.ffn_up_exps.weight": ((8, 16, 64), "Q8_0"),
        "blk.0.ffn_gate_inp.weight": ((8, 64), "F32"),
    }
    model, jobs = workload(tmp_path, tensors, header={"expert_used_count": 2, "expert_count": 8})
    assert [(m.kind, m.rows) for m in model.matmuls] == [("ffn_gate_inp", 8), ("ffn_up_exps", 32)]
    assert jobs[1].blocks.nbytes == model.matmuls[1].nbytes == 2 * 16 * 68
    assert jobs[1].stack == (2, True)
    assert "2 experts" in model.notes[0]


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("blk.0.attn_norm.weight", ((64,), "F32"), "vector"),
        ("blk.0.attn_q_norm.weight", ((4, 64), "F32"), "element by element"),
        ("blk.0.ffn_up_exps.bias", ((8, 64), "F32"), "element by element"),
        ("blk.0.ssm_a", ((64, 16), "F32"), "element by element"),
        ("blk.0.shortconv.conv.weight", ((64, 3), "F32"), "convolution"),
        ("blk.0.ssm_conv1d.weight", ((64, 4), "F32"), "convolution"),
        ("position_embd.weight", MATRIX, "looked up"),
        ("per_layer_token_embd.weight", MATRIX, "looked up"),
        ("v.blk.0.attn_q.weight", MATRIX, "encoder"),
        ("blk.0.ffn_up_exps.weight", ((8, 16, 64), "Q8_0"), "no count"),
        ("blk.0.mystery.weight", ((8, 16, 64), "Q8_0"), "not known"),
        ("blk.0.routes.weight", ((8, 64), "I32"), "I32"),
        ("blk.1.ffn_up.weight", MATRIX, "drafts"),
    ],
)
def test_what_is_no_matmul_is_listed_with_its_reason(tmp_path, name, tensor, reason):
    tensors = {name: tensor, "blk.0.shortconv.in_proj.weight": MATRIX}
    model, _ = workload(tmp_path, tensors, header={"block_count": 2, "nextn_predict_layers": 1})
    assert [matmul.kind for matmul in model.matmuls] == ["shortconv.in_proj"]
    assert [(left.name, reason in left.reason) for left in model.left_out] == [(name, True)]


def test_a_file_name_that_is_not_utf_8_can_still_be_stored(tmp_path):
    path = write_model(tmp_path / "a.gguf", {"output.weight": MATRIX}, name="")
    model, _ = token_workload(open_model(path.rename(tmp_path / os.fsdecode(b"caf\xe9.gguf"))))
    assert model.name.encode().startswith(b"caf")


def test_a_file_without_matmuls_is_refused(tmp_path):
    with pytest.raises(BankmlError, match="no weight matrix"):
        workload(tmp_path, {"output_norm.weight": ((64,), "F32")})


def test_a_subset_is_the_fewest_whole_layers(tmp_path):
    _, jobs = workload(tmp_path, alphabetical_layers(4))
    layer_bytes = 7 * 16 * 68
    assert [len(first_layers(jobs, n, 10**9)) for n in (1, layer_bytes, layer_bytes + 1, 10**9)] == [
        7,
        7,
        14,
        28,
    ]
    assert len(first_layers(jobs, 10**9, weights=7 * 16 * 64 + 1)) == 14
    np.testing.assert_array_equal(jobs[0].first_rows(3).blocks, jobs[0].blocks[:3])

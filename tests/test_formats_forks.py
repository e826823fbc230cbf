"""The ternary types of PrismML's fork. Their layouts are written out here, apart from the records."""

import numpy as np
import pytest

import bankml
from bankml import BankmlError
from bankml.gate.raw_gguf import Q2_0, TENSORS, key, raw_gguf
from bankml.gguf import dequantise, inspect, open_model, quantise, resolve_source
from bankml.gguf.header import parse_header

EARLY = {Q2_0: (128, 34)}


def pq2_0(block):
    d = block[:2].view("<f2")[0]
    return [(((int(block[2 + i // 4]) >> 2 * (i % 4)) & 3) - 1) * float(d) for i in range(128)]


def ptq1_0(block):
    qs, qh, d = block[:24], block[24:26], block[26:].view("<f2")[0]
    runs = (qs[:16], 5), (qs[16:], 5), (qh, 4)
    trits = [int(byte) * 3**n % 256 * 3 >> 8 for run, count in runs for n in range(count) for byte in run]
    return [(trit - 1) * float(d) for trit in trits]


LAYOUTS = {"PQ2_0": (pq2_0, 34, 0, 142), "PTQ1_0": (ptq1_0, 28, 26, 143)}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_bytes_decode_as_the_layout_says(name):
    decode, size, d_at, _ = LAYOUTS[name]
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (100, size), np.uint8)
    blocks[:, d_at : d_at + 2] = rng.standard_normal((100, 1)).astype("<f2").view(np.uint8)
    np.testing.assert_array_equal(dequantise(blocks, name), [decode(block) for block in blocks])


@pytest.mark.parametrize("name", LAYOUTS)
def test_ternary_weights_are_kept_exactly(name):
    values = np.random.default_rng(0).integers(-1, 2, (50, 128)).astype(np.float32) / 8
    np.testing.assert_array_equal([LAYOUTS[name][0](block) for block in quantise(values, name)], values)


def test_zero_blocks_have_the_forks_bytes():
    zeros = np.zeros((1, 128), np.float32)
    assert quantise(zeros, "PQ2_0").tobytes() == bytes(2) + b"\x55" * 32
    assert quantise(zeros, "PTQ1_0").tobytes() == b"\x80" * 24 + b"\x7f" * 2 + bytes(2)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_model_runs_as_its_q8_0_conversion_does_but_llama_cpp_is_not_given_it(name):
    path = resolve_source(f"synthetic:tiny-llama:{name}", progress=False)
    assert {tensor.type_id for tensor in inspect(path).tensors} == {0, LAYOUTS[name][3]}
    ours, wide = (bankml.load(source).session().feed([1, 2, 3]) for source in (path, f"{path}:Q8_0"))
    assert (ours - wide).std() < 0.1 * wide.std()
    with pytest.raises(BankmlError, match=f"the pinned ggml has no type {name}"):
        bankml.quality(path, f"llama.cpp:{path}", progress=False)
    (row,) = bankml.run_gate(path, only="dequantise", progress=False).record.rows
    assert row.not_run == f"the pinned ggml has no type {name}"


def test_an_early_file_of_type_42_is_read_as_pq2_0(tmp_path):
    path = resolve_source("synthetic:tiny-llama:PQ2_0", progress=False)
    content = path.read_bytes()
    start = parse_header(content).data_start
    early = content[:start]
    for rows in 128, 256, 512, 1024:  # a tensor's last extent, and then its type
        extent = rows.to_bytes(8, "little")
        early = early.replace(extent + b"\x8e\0\0\0", extent + b"\x2a\0\0\0")
    (tmp_path / "early.gguf").write_bytes(early + content[start:])
    assert {tensor.type_id for tensor in inspect(tmp_path / "early.gguf").tensors} == {0, 42}
    logits = [bankml.load(source).session().feed([1, 2, 3]) for source in (path, tmp_path / "early.gguf")]
    np.testing.assert_array_equal(*logits)


def test_an_early_file_is_recognised_when_cut_or_last(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(raw_gguf(blocks=EARLY)[:-300])
    assert (inspect(path).verdict, inspect(path).tensors[0].type_name) == ("need_more", "PQ2_0")
    for blocks, name in (EARLY, "PQ2_0"), (None, "Q2_0"):
        path.write_bytes(raw_gguf(tensors=TENSORS[::-1], blocks=blocks))
        assert open_model(path).tensors["a.weight"].format.name == name


def test_a_file_with_half_of_a_rotations_keys_is_refused_by_name(tmp_path):
    keys, tensors = [key("prism.hadamard.version", 1)], [("a.weight", (2, 128), 142)]
    (tmp_path / "model.gguf").write_bytes(raw_gguf(keys, tensors, blocks={142: (128, 34)}))
    with pytest.raises(BankmlError, match=r"prism\.hadamard\.block_size.*is missing"):
        bankml.load(tmp_path / "model.gguf")

import gc
import importlib.util

import gguf
import numpy as np
import psutil
import pytest

from bankml import BankmlError
from bankml.reference import ggml, library
from bankml.reference.ggml_graph import Graph, Weights

rng = np.random.default_rng(0)


def quantised(format, rows, cols):
    values = rng.standard_normal((rows, cols)).astype(np.float32)
    return gguf.quantize(values, gguf.GGMLQuantizationType[format]).view(np.uint8)


def low_bit_blocks(rows, count):
    blocks = rng.integers(0, 256, (rows, count, 18), np.uint8)
    blocks[..., :2] = rng.uniform(0.01, 0.05, (rows, count, 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def blocks_of(format, rows, cols):
    if format in ("Q1_0", "Q2_0"):
        return low_bit_blocks(rows, cols // {"Q1_0": 128, "Q2_0": 64}[format])
    return quantised(format, rows, cols)


@pytest.mark.parametrize("format", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_1", "TQ2_0"])
def test_dequantise_agrees_with_the_gguf_package(format):
    blocks = quantised(format, 5, 256)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[format])
    np.testing.assert_array_equal(ggml.dequantise(blocks, format.lower()), expected)


def test_activations_keep_their_shape_and_come_back_within_half_a_step():
    x = rng.standard_normal((3, 64)).astype(np.float32)
    blocks = ggml.quantise_activations(x)
    assert blocks.shape == (3, 68)
    np.testing.assert_array_equal(ggml.quantise_activations(x[1]), blocks[1])
    assert np.abs(ggml.dequantise(blocks, "Q8_0") - x).max() < 0.6 * np.abs(x).max() / 127


@pytest.mark.parametrize("format", ["Q1_0", "Q2_0", "Q4_0", "Q8_0"])
@pytest.mark.parametrize(("rows", "tokens", "threads"), [(1, 1, 1), (13, 5, 2), (64, 1, 2), (64, 32, 1)])
def test_products_match_float64(format, rows, tokens, threads):
    blocks, x = blocks_of(format, rows, 256), rng.standard_normal((tokens, 256)).astype(np.float32)
    activations = ggml.dequantise(ggml.quantise_activations(x), "Q8_0").astype(np.float64)
    expected = activations @ ggml.dequantise(blocks, format).T
    np.testing.assert_allclose(ggml.mul_mat(blocks, format, x, threads), expected, atol=1e-4)
    np.testing.assert_allclose(ggml.generic_dot(blocks, format, x), expected, atol=1e-4)


def test_q4_0_is_repacked_when_its_rows_allow_and_quietly(capfd):
    weights = Weights([(quantised(f, rows, 64), f) for f, rows in [("Q4_0", 32), ("Q4_0", 13), ("F32", 32)]])
    assert weights.placements[0] != "plain"
    assert weights.placements[1:] == ["plain", "plain"]
    assert capfd.readouterr().err == ""


def test_a_graph_of_many_gives_each_product_and_times_each_node():
    small, large = (low_bit_blocks(8, 16), "Q2_0"), (low_bit_blocks(16384, 16), "Q2_0")
    x = rng.standard_normal((1, 1024)).astype(np.float32)
    graph = Graph(Weights([small, large]), [x, x, x], [0, 1, 0])
    seconds = np.median([graph.run_timed(1).node_seconds for _ in range(5)], axis=0)
    assert seconds[1] > 5 * seconds[2] > 0
    for node, matrix in enumerate([small, large, small]):
        np.testing.assert_array_equal(graph.output(node), ggml.mul_mat(*matrix, x))


def test_a_graph_may_have_more_nodes_than_ggml_allows_by_default():
    x = np.ones((1, 128), np.float32)
    graph = Graph(Weights([(low_bit_blocks(2, 1), "Q1_0")]), [x] * 3000, [0] * 3000)
    timing = graph.run_timed(1)
    assert len(timing.node_seconds) == 3000
    assert 0 < timing.node_seconds.sum() < timing.seconds


def test_dropped_weights_free_their_memory():
    blocks, process = np.zeros((40_000, 34 * 32), np.uint8), psutil.Process()
    before = process.memory_info().rss
    for _ in range(6):
        Weights([(blocks, "Q8_0")])
    gc.collect()
    assert process.memory_info().rss - before < 2.5 * blocks.nbytes


@pytest.mark.parametrize(
    ("blocks", "format", "x", "threads", "message"),
    [
        (np.zeros((2, 34), np.uint8), "Q9_9", np.ones(32), 1, "no tensor type"),
        (np.zeros((2, 35), np.uint8), "Q8_0", np.ones(32), 1, "not whole Q8_0 blocks"),
        (np.zeros((0, 34), np.uint8), "Q8_0", np.ones(32), 1, "non-empty"),
        (np.zeros((2, 34), np.int8), "Q8_0", np.ones(32), 1, "uint8"),
        (np.zeros((2, 34), np.uint8), "Q8_0", np.ones(64), 1, r"\(tokens, 32\)"),
        (np.zeros((2, 34), np.uint8), "Q8_0", np.ones((0, 32)), 1, r"\(tokens, 32\)"),
        (np.zeros((2, 34), np.uint8), "Q8_0", np.ones(32), 0, "threads"),
        (np.zeros((2, 32), np.uint8), "I8", np.ones(32), 1, "cannot multiply"),
    ],
)
def test_bad_input_is_an_error_and_not_an_abort(blocks, format, x, threads, message):
    with pytest.raises(BankmlError, match=message):
        ggml.mul_mat(blocks, format, x, threads)


def test_the_installed_build_is_a_fair_baseline():
    info = library.build_info()
    assert (info.version, info.invalid_reasons) == (library.PINNED_VERSION, ())


def test_another_version_or_a_narrow_build_is_unfair():
    assert library.unfairness("0.3.38", {"AVX2", "REPACK"}, {"avx2", "sha"}) == ()
    reasons = library.unfairness("0.3.36", {"AVX2"}, {"avx2", "avx512vnni"})
    assert ["0.3.36" in reasons[0], "AVX512_VNNI" in reasons[1], "repacked" in reasons[2]] == [True] * 3


def test_a_missing_ggml_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert not library.available()
    with pytest.raises(BankmlError, match=r"pip install .llama-cpp-python==0\.3\.38"):
        library.function("ggml_version", None)

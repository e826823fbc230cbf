"""Every tensor of a real model and of full-size synthetic ones, bit for bit against ggml."""

import numpy as np
import pytest

import bankml
from bankml.gguf import dequantise, open_model, resolve_source
from bankml.reference import ggml
from bankml_kernels.activations import Q8

SOURCES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0": 211,
    "synthetic:bonsai-1.7b:Q1_0": 197,
    "synthetic:bonsai-1.7b:Q2_0": 197,
}


@pytest.mark.slow
@pytest.mark.parametrize(("source", "count"), SOURCES.items())
def test_dequantisation_activations_and_exact_products_have_ggmls_bits(source, count):
    matrices = [t for t in open_model(resolve_source(source, progress=False)).tensors.values() if t.rows > 1]
    assert len(matrices) == count
    rng = np.random.default_rng(0)
    for tensor in matrices:
        format, blocks = tensor.format.name, tensor.blocks
        # In pieces, as touching gigabytes of fresh memory would be most of the time.
        for piece in np.array_split(blocks, 1 + tensor.rows * tensor.cols // 2**20):
            ours, theirs = dequantise(piece, format), ggml.dequantise(piece, format)
            assert np.array_equal(ours.view(np.uint32), theirs.view(np.uint32)), tensor.name

        values = dequantise(blocks[:3], format)
        x = np.stack([rng.standard_normal(tensor.cols, np.float32), values[0], values[1] * values[2]])
        prepared, theirs = Q8.allocate(*x.shape), ggml.quantise_activations(x).reshape(-1, 34)
        Q8.step(x, prepared).call()
        assert prepared.q.tobytes() == theirs[:, 2:].tobytes(), tensor.name
        assert prepared.d.astype(np.float16).tobytes() == theirs[:, :2].tobytes(), tensor.name

        layer = bankml.Linear(blocks, format, "exact")
        for batch in x[:1], x:
            assert layer(batch).tobytes() == ggml.mul_mat(blocks, format, batch, 2).tobytes(), tensor.name

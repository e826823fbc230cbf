"""W4A32: KleidiAI's activations on Q4_0 weights."""

import numpy as np
import pytest

import bankml
from bankml.conformance.check import check_on_any_cpu
from bankml.gguf import dequantise, quantise
from bankml_kernels.matmul import w4a32


def prepared(x):
    x = np.atleast_2d(np.float32(x))
    record = w4a32.ASYMMETRIC.allocate(*x.shape)
    w4a32.ASYMMETRIC.step(x, record).call()
    return record


@pytest.mark.parametrize(
    ("values", "codes", "offset", "scale"),
    [
        ([-55, 200, 0, 0.5, -0.5, 2.5, 0.49999997], [-128, 127, -73, -72, -74, -70, -73], 73, 1),
        ([510, 2, 3], [127, -127, -126], 128, 2),  # the range is widened to hold zero
        ([-510, -3], [-128, 125], -127, 2),
        ([0], [127], -127, 1),
    ],
)
def test_a_token_is_quantised_as_kleidiai_specifies(values, codes, offset, scale):
    record = prepared(np.pad(values, (0, 64 - len(values))))
    assert (record.q[0, : len(codes)].tolist(), record.offset.item(), record.d.item()) == (
        codes,
        offset,
        scale,
    )


def test_any_token_comes_back_within_a_step():
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((200, 96)) + rng.normal(0, 3, (200, 1))) * 10.0 ** rng.uniform(-20, 20, (200, 1))
    q, _, d, offset = prepared(x)
    assert (np.abs((q + offset) * d - x) <= d).all()


@pytest.mark.slow
@pytest.mark.parametrize("kernel", w4a32.LADDER, ids=lambda kernel: kernel.name)
def test_every_rung_conforms_on_any_cpu(kernel):
    assert check_on_any_cpu(kernel).failures == ()


@pytest.mark.slow
def test_it_runs_only_when_named_and_an_outlier_costs_it_more_than_q8_0():
    rng = np.random.default_rng(0)
    blocks, x = quantise(rng.standard_normal((64, 1024), np.float32), "Q4_0"), rng.standard_normal(1024)
    x[5] = 100
    usual, coarse = (bankml.Linear(blocks, "Q4_0", name) for name in ("fast", "W4A32"))
    assert coarse.kernel.name.startswith("w4a32_avx")
    assert not any("w4a32" in kernel.name for kernel in bankml.ladder("Q4_0"))
    errors = [np.linalg.norm(layer(x) - dequantise(blocks, "Q4_0") @ x) for layer in (usual, coarse)]
    assert 2 * errors[0] < errors[1] < 0.05 * np.linalg.norm(usual(x))
    with pytest.raises(bankml.BankmlError, match="Q8_0 has no kernel named 'w4a32'"):
        bankml.Linear(np.zeros((1, 34), np.uint8), "Q8_0", "w4a32")

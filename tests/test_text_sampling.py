import random

import numpy as np
import pytest

from bankml import BankmlError
from bankml.reference.llama import LlamaSampler
from bankml.text import Sampler, Sampling, log_probabilities

KINDS = {
    "smooth": lambda rng, size: rng.normal(0, 3, size),
    "peaked": lambda rng, size: rng.gumbel(0, 4, size),
    "flat": lambda rng, size: rng.normal(0, 0.05, size),
    "tied": lambda rng, size: np.round(rng.normal(0, 3, size) * 2) / 2,
    "tied within a bucket": lambda rng, size: np.round(rng.normal(0, 0.2, size) * 64) / 64,
    "tied beyond the buckets": lambda rng, size: np.round(rng.normal(14, 2, size)),
    "equal": lambda rng, size: np.zeros(size),
    "neighbouring floats": lambda rng, size: 8 + rng.integers(0, 6, size) * 2.0**-20,
    "masked": lambda rng, size: np.append(
        np.where(rng.random(size - 1) < 0.9, -np.inf, rng.random(size - 1)), 0
    ),
}


def assert_same_draws(sampling, rows, prompt=()):
    ours = Sampler(sampling, prompt)
    with LlamaSampler(sampling, len(rows[0]), prompt) as theirs:
        for logits in rows:
            assert ours.sample(logits) == theirs.sample(logits), sampling


def random_sampling(rng):
    return Sampling(
        temperature=rng.choice([0, 0.1, 0.8, 1, 1, 1.7]),
        top_k=rng.choice([0, 0, 0, 1, 2, 40, 40, 128, 129, 700, 10**6]),
        top_p=rng.choice([0, 0.3, 0.95, 0.9999999, 1, 1]),
        min_p=rng.choice([0, 0, 0.001, 0.05, 1]),
        repeat_penalty=rng.choice([1, 1, 0.7, 1.3]),
        repeat_last_n=rng.choice([0, 3, 64]),
        frequency_penalty=rng.choice([0, 0, 0.37, -0.2]),
        presence_penalty=rng.choice([0, 0, 0.61]),
        seed=rng.choice([0, 2**32 - 2, rng.randrange(2**31)]),
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_gives_llama_cpps_tokens(kind):
    choices, rng = random.Random(kind), np.random.default_rng(0)
    for _ in range(120):
        size = choices.choice([1, 7, 300, 1024, 1025, 2500])
        rows = [KINDS[kind](rng, size).astype(np.float32) for _ in range(2)] * 5
        assert_same_draws(random_sampling(choices), rows, rng.integers(0, size, 20))


@pytest.mark.parametrize("kind", ["smooth", "peaked", "tied"])
def test_a_full_size_vocabulary_gives_llama_cpps_tokens(kind):
    choices, rng = random.Random(kind), np.random.default_rng(0)
    rows = [KINDS[kind](rng, 151_669).astype(np.float32) for _ in range(4)]
    for sampling in Sampling(seed=1), *(random_sampling(choices) for _ in range(15)):
        assert_same_draws(sampling, rows)


def test_cut_offs_that_fall_on_a_float32_boundary():
    rng = np.random.default_rng(0)
    for seed in range(300):
        logits = -np.sort(rng.random(4).astype(np.float32))
        weights = np.exp(logits - logits[0])
        on_edge = (
            {"top_p": float(np.cumsum(weights / np.cumsum(weights)[-1])[1])},
            {"min_p": float(weights[2])},
        )
        for edge in on_edge:
            assert_same_draws(Sampling(**{"top_p": 1, "min_p": 0, "seed": seed} | edge), [logits] * 6)


def test_top_k_zero_is_off_and_temperature_zero_is_the_argmax():
    logits = np.log(np.array([0.2, 0.5, 0.3], np.float32))
    free = Sampler(Sampling(temperature=1, top_k=0, top_p=1, min_p=0, seed=0))
    counts = np.bincount([free.sample(logits) for _ in range(3000)])
    np.testing.assert_allclose(counts / 3000, [0.2, 0.5, 0.3], atol=0.03)
    for temperature in 0, 1e-40:
        assert {Sampler(Sampling(temperature=temperature, top_k=0)).sample(logits) for _ in range(9)} == {1}


def test_a_random_seed_is_reported_and_repeats():
    logits = np.linspace(0, 1, 30)
    first = Sampler(Sampling())
    again = Sampler(Sampling(seed=first.seed))
    assert [first.sample(logits) for _ in range(20)] == [again.sample(logits) for _ in range(20)]
    assert len({Sampler(Sampling(seed=-1)).seed for _ in range(4)}) > 1


def test_penalties_and_suppression_leave_the_callers_logits_alone():
    logits = np.array([5, 4, 3], np.float32)
    logits.flags.writeable = False
    assert Sampler(Sampling(temperature=0, repeat_penalty=2), [0], suppressed=[1]).sample(logits) == 2
    assert Sampler(Sampling(top_k=0, top_p=0.1)).sample(logits) == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, float("nan"), float("inf"), "1", None, True)],
        *[("top_k", -1), ("top_k", 1.5), ("top_p", 1.1), ("min_p", -0.1), ("repeat_penalty", 0)],
        *[("repeat_last_n", -1), ("frequency_penalty", 1e39), ("seed", 2**32), ("seed", 0.5)],
    ],
)
def test_bad_settings_are_refused_by_name(name, value):
    with pytest.raises(BankmlError, match=name):
        Sampling(**{name: value})


@pytest.mark.parametrize("logits", [[], [[1.0]], [0, np.nan], [0, np.inf], [-np.inf], ["a"]])
def test_bad_logits_are_refused(logits):
    with pytest.raises(BankmlError, match="logits"):
        Sampler(Sampling()).sample(logits)


def test_a_penalised_token_outside_the_logits_is_refused():
    with pytest.raises(BankmlError, match="token id 9"):
        Sampler(Sampling(repeat_penalty=1.1), [9]).sample(np.zeros(4))


def test_log_probabilities_are_the_log_softmax():
    logits = np.random.default_rng(0).normal(100, 5, 20_000).astype(np.float32)
    expected = logits - np.logaddexp.reduce(logits.astype(np.float64))
    result = log_probabilities(logits, 17, top=5)
    assert result.log_probability == pytest.approx(expected[17], abs=1e-6)
    assert [token for token, _ in result.top] == np.argsort(-logits)[:5].tolist()
    assert dict(result.top) == pytest.approx({token: expected[token] for token, _ in result.top}, abs=1e-6)
    assert log_probabilities(logits, 17).top == ()
    assert [token for token, _ in log_probabilities(np.zeros(3), 0, top=9).top] == [0, 1, 2]
    with pytest.raises(BankmlError, match="token id"):
        log_probabilities(logits, -1)


@pytest.mark.parametrize("position", [0, 2500, 4999])
@pytest.mark.parametrize("top_k", [0, 40])
def test_a_nan_anywhere_in_a_large_vocabulary_is_refused(position, top_k):
    logits = np.random.default_rng(0).normal(size=5000)
    logits[position] = np.nan
    with pytest.raises(BankmlError, match="nan"):
        Sampler(Sampling(top_k=top_k)).sample(logits)

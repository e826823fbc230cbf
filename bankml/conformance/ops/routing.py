"""The choice of experts. A shape is (experts, how many a token uses)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from bankml.conformance.ops.calls import (
    NEGLIGIBLE,
    ROUNDING,
    TOLERANCE,
    BoundCall,
    Expected,
    OpCall,
    Place,
    Verdict,
    shares_of,
    sigmoid,
    unwritten,
)
from bankml.conformance.ops.spec import NamedCall, OpSpec, batches, normal
from bankml.conformance.result import wrong_outputs
from bankml.reference.ggml_ops import OpGraph, routing_graph
from bankml_kernels.ops import OpKernel
from bankml_kernels.ops.routing import LEAST_TOTAL, MAX_EXPERTS, routing_steps


@dataclass(frozen=True)
class Routing(OpCall):
    """Its outputs are the weights and then the choices. Experts that tie to within rounding may swap."""

    logits: np.ndarray
    bias: np.ndarray
    is_sigmoid: bool
    used: int
    axes = "token", "rank"

    def bind(self, kernel: OpKernel, place: Place, threads: int) -> BoundCall:
        unchosen = np.full((len(self.logits), self.used), -1)
        logits, bias, chosen, weights = map(place, (self.logits, self.bias, unchosen, unwritten(unchosen)))
        steps = routing_steps(kernel, logits, bias, self.is_sigmoid, chosen, weights)
        return BoundCall(steps, (weights, chosen), {"bias": bias})

    def expected(self) -> Expected:
        return [self._weights(np.argsort(-(self.scores() + self.bias), kind="stable")[:, : self.used])]

    def judge(self, outputs: Sequence[np.ndarray]) -> Verdict:
        weights, chosen = outputs
        if problem := self._impossible(chosen) or self._not_the_best(chosen):
            return Verdict(np.inf, [problem])
        shares = shares_of(weights, *self._weights(chosen))
        return Verdict(
            shares.max(), [f"in the weights, {w}" for w in wrong_outputs(weights, shares, self.axes)]
        )

    def scores(self) -> np.ndarray:
        logits = self.logits.astype(np.float64)
        if self.is_sigmoid:
            return sigmoid(logits)
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))

    def _weights(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = np.take_along_axis(self.scores(), chosen, axis=1)
        total = scores.sum(axis=1, keepdims=True).clip(min=LEAST_TOTAL)
        return scores / total, (TOLERANCE * scores + NEGLIGIBLE) / total

    def _impossible(self, chosen: np.ndarray) -> str | None:
        for token, row in enumerate(chosen.tolist()):
            for rank, expert in enumerate(row):
                if not 0 <= expert < len(self.bias):
                    return f"token {token} chose expert {expert} of {len(self.bias)}, or none, at rank {rank}"
                if expert in row[:rank]:
                    return f"token {token} chose expert {expert} twice"
        return None

    def _not_the_best(self, chosen: np.ndarray) -> str | None:
        scores, tokens = self.scores(), np.arange(len(chosen))
        keys, slack = scores + self.bias, TOLERANCE * scores + 2 * ROUNDING * np.abs(self.bias) + NEGLIGIBLE
        least, most = keys - slack, keys + slack
        for rank, experts in enumerate(chosen.T):
            for token in np.flatnonzero(most[tokens, experts] < least.max(axis=1)):
                better = least[token].argmax()
                return f"token {token} chose expert {experts[token]} at rank {rank}, and {better} is better"
            least[tokens, experts] = -np.inf
        return None

    def ggml_graph(self) -> OpGraph:
        return routing_graph(self.logits, self.bias, self.is_sigmoid, self.used)

    @property
    def products(self) -> int:
        return self.nbytes * self.used

    @property
    def units(self) -> int:
        return self.logits.size


def _routing(rng: np.random.Generator, tokens: int, experts: int, used: int) -> Routing:
    return Routing(normal(rng, tokens, experts, scale=2), np.zeros(experts, np.float32), False, used)


def _hard_logits(rng: np.random.Generator, experts: int) -> Iterator[tuple[str, np.ndarray]]:
    noise, rising = normal(rng, 4, experts), np.linspace(-3, 3, experts)
    yield "ties", np.vstack([noise.round(), np.zeros(experts)])
    # The first are too close to tell apart, and the last are not.
    yield "near ties", 1 + noise * np.array([[1e-7], [1e-5], [1e-3], [1e-2]])
    yield "sorted logits", np.stack([rising, -rising])
    yield (
        "logits that overflow exp",
        noise * np.array([[30], [300], [1], [1]]) + np.array([[0], [0], [200], [9]]),
    )
    yield "scores that add up to nearly nothing", noise - np.array([[10], [15], [40], [200]])


def _cases(rng: np.random.Generator, experts: int, used: int) -> Iterator[NamedCall]:
    for is_sigmoid, spread in product((False, True), (0, 0.3)):
        bias = normal(rng, experts, scale=spread if is_sigmoid else spread / experts)
        bias -= np.float32(4 * spread * is_sigmoid)  # so that most keys are negative
        kind = (
            f"{used} of {experts} by {'sigmoid' if is_sigmoid else 'softmax'}{' and a bias' * bool(spread)}"
        )
        ordinary = ((f"{n} tokens", normal(rng, n, experts, scale=2)) for n in batches(experts * used))
        for name, logits in (*ordinary, *_hard_logits(rng, experts)):
            yield f"{name}, {kind}", Routing(logits.astype(np.float32), bias, is_sigmoid, used)


SPEC = OpSpec(
    usual_shapes=((1, 1), (5, 5), (32, 1), (77, 4), (MAX_EXPERTS, 10)),
    cases=_cases,
    ordinary=_routing,
    raced=("Qwen3-30B-A3B", (128, 8)),
    words="{1} experts of {0}",
    unit="expert",
)

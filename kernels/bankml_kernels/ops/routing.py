"""Chooses each token's experts, and the weights with which their results are added."""

import math

import numpy as np

from bankml_kernels.ops.exponential import sigmoid, softmax_exp
from bankml_kernels.ops.record import FLOATS, LANES, OpKernel, grain_of, require_floats
from bankml_kernels.runtime.jit import inline, jit
from bankml_kernels.runtime.program import Split, Step
from bankml_kernels.simd import Vec, load, max_lanes, maximum, scratch, splat, store, sum_lanes

MAX_EXPERTS = 1024
LEAST_TOTAL = 2.0**-14  # llama.cpp divides the chosen experts' scores by no less
_ROW = Vec("f32", MAX_EXPERTS)
_exp, _sigmoid = softmax_exp(LANES), sigmoid(LANES)


def routing_steps(
    kernel: OpKernel,
    logits: np.ndarray,
    bias: np.ndarray,
    is_sigmoid: bool,
    chosen: np.ndarray,
    weights: np.ndarray,
) -> list[Step]:
    """`logits` is (tokens, experts). `chosen`, of int64, and `weights` are (tokens, experts used).

    Scores are the logits' softmax or sigmoid. The largest of score + `bias` are chosen, best first, and their
    weights are their scores over the sum of those.
    """
    kernel.require("routing")
    require_floats("logits", logits, "tokens", "experts")
    tokens, experts = logits.shape
    require_floats("bias", bias, experts)
    require_floats("weights", weights, tokens, "used", written=True)
    if chosen.shape != weights.shape or chosen.dtype != np.int64 or not chosen.flags.carray:
        raise ValueError(f"chosen must be contiguous int64 of shape {weights.shape}")
    if not chosen.shape[1] <= experts <= MAX_EXPERTS:
        raise ValueError(f"cannot choose {chosen.shape[1]} of {experts} experts; the limit is {MAX_EXPERTS}")
    arguments = Split(logits), bias, bool(is_sigmoid), Split(chosen), Split(weights)
    return [kernel.step(*arguments, grain=grain_of(4 * experts))]


@jit
def reference(
    logits: np.ndarray, bias: np.ndarray, is_sigmoid: bool, chosen: np.ndarray, weights: np.ndarray
) -> None:
    for token in range(len(logits)):
        row, top, everyone, total = logits[token], -math.inf, 0.0, 0.0
        for logit in row:
            top = max(top, logit)
        for logit in row:
            everyone += math.exp(logit - top)
        for rank in range(chosen.shape[1]):
            best, best_score = -1, 0.0
            for expert in range(len(row)):
                logit = np.float64(row[expert])
                score = 1 / (1 + math.exp(-logit)) if is_sigmoid else math.exp(logit - top) / everyone
                is_better = best < 0 or score + bias[expert] > best_score + bias[best]
                for taken in chosen[token, :rank]:
                    is_better &= expert != taken
                if is_better:
                    best, best_score = expert, score
            chosen[token, rank], weights[token, rank] = best, best_score
            total += best_score
        for rank in range(chosen.shape[1]):
            weights[token, rank] /= max(total, LEAST_TOTAL)


@inline
def _score(logits: np.ndarray, is_sigmoid: bool, scores: np.ndarray) -> np.float32:
    """Returns what the scores are still to be multiplied by."""
    padded, tops, sums = len(logits) + -len(logits) % LANES, splat(FLOATS, -np.inf), splat(FLOATS, 0)
    for i in range(padded):
        scores[i] = logits[i] if i < len(logits) else -np.inf
    for i in range(0, padded, LANES):
        tops = maximum(load(FLOATS, scores, i), tops)
    top = max_lanes(tops)
    for i in range(0, padded, LANES):
        x = load(FLOATS, scores, i)
        x = _sigmoid(x) if is_sigmoid else _exp(x - top)
        store(scores, i, x)
        sums += x
    return np.float32(1) if is_sigmoid else np.float32(1) / sum_lanes(sums)


@jit
def insertion(
    logits: np.ndarray, bias: np.ndarray, is_sigmoid: bool, chosen: np.ndarray, weights: np.ndarray
) -> None:
    """One pass keeps the best so far in order. Most experts fail its first comparison."""
    scores, used = scratch(_ROW, 1)[0], chosen.shape[1]
    for token in range(len(logits)):
        factor, best, keys = _score(logits[token], is_sigmoid, scores), chosen[token], weights[token]
        for expert in range(logits.shape[1]):
            key, rank = scores[expert] * factor + bias[expert], min(expert, used - 1)
            if expert < used or key > keys[rank]:
                while rank and key > keys[rank - 1]:
                    best[rank], keys[rank] = best[rank - 1], keys[rank - 1]
                    rank -= 1
                best[rank], keys[rank] = expert, key
        total = np.float32(0)
        for rank in range(used):
            total += scores[best[rank]] * factor
        for rank in range(used):
            weights[token, rank] = scores[best[rank]] * factor / max(total, np.float32(LEAST_TOTAL))


LADDER = (
    OpKernel("reference", "routing", reference, order="float64"),
    OpKernel("insertion", "routing", insertion),
)

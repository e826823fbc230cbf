"""LFM2's convolution and conversion, and what came with them: W4A32, shared preparation and plans."""

import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from bankml.conformance import draft as conformance
from bankml.conformance.ops.convolution import Convolution
from bankml.conformance.ops.spec import normal
from bankml.engine import Engine, load
from bankml.gate.bits import relative_errors, same_bits, same_rows
from bankml.gate.checks import Check, NotRunError, Outcome, Setup, each_engine, tally, tally_of_check
from bankml.gate.op_calls import result_of
from bankml.gate.records import Tally
from bankml.hub.convert import convert
from bankml.matmul.catalogue import opt_in_rungs
from bankml.model.plan import Plan
from bankml.reference import ggml_ops, transformers_model
from bankml.reference.llama import LlamaCpp
from bankml_kernels.ops import LADDERS
from bankml_kernels.ops.convolution import TAPS

_TOKENS, _CHANNELS = 100, (7, 100, 2048)
_CUTS = range(1, _TOKENS), (1, 3), (2, 4, 5, 64), (99,)
_IDS = np.random.default_rng(0).integers(0, 256, _TOKENS).tolist()
# Of the logits' RMS. F16 weights and an f16 cache move them by about a thousandth, and a wrong tensor by one.
_CLOSE = 0.01


def _calls() -> Iterator[tuple[str, Convolution]]:
    for channels in _CHANNELS:
        bcx, taps = normal(0, _TOKENS, 3 * channels), normal(1, TAPS, channels)
        bcx[5:9] = 0  # for the sign of zero
        for start, size in ("no history", 0), ("a history", 1):
            history = size * normal(2, TAPS - 1, channels)
            yield f"{channels} channels from {start}", Convolution(bcx, taps, history)


def _convolution(setup: Setup) -> Iterator[Tally]:
    kernel: Any = setup.kernel("convolution")
    rungs = {rung.name: rung for rung in LADDERS["convolution"]}

    def against_ggml() -> Iterator[Outcome]:
        for name, call in _calls():
            b, c, x = np.split(call.bcx, 3, axis=1)
            theirs = c * ggml_ops.convolution_graph(np.vstack([call.history, b * x]), call.taps).evaluate()
            yield name, same_rows(result_of(call, kernel, setup.threads), theirs)

    def against(tuned: Any, scalar: str) -> Iterator[Outcome]:
        for name, call in _calls():
            yield name, same_rows(*(result_of(call, k, setup.threads) for k in (tuned, rungs[scalar])))

    def in_chunks() -> Iterator[Outcome]:
        for name, call in _calls():
            whole = result_of(call, kernel, setup.threads)
            for cuts in _CUTS:
                carried = call.history.copy()  # each chunk moves it on, as none runs on a copy
                chunks = (Convolution(part, call.taps, carried) for part in np.split(call.bcx, cuts))
                parts = [result_of(chunk, kernel, place=np.asarray) for chunk in chunks]
                yield f"{name}, in {len(parts)} chunks", same_rows(np.vstack(parts), whole)

    yield tally(f"{kernel.name} against ggml", against_ggml())
    yield tally(f"{kernel.name} against its reference", against(kernel, "reference"))
    other = rungs["current_first"]
    yield tally(f"{other.name} against its reference", against(other, "reference_current_first"))
    yield tally(f"{kernel.name} in chunks", in_chunks())


def _checkpoint(setup: Setup) -> Iterator[Tally]:
    if not (find_spec("transformers") and find_spec("torch")):
        raise NotRunError("transformers and torch are not installed; add them with pip")

    with tempfile.TemporaryDirectory() as folder:
        checkpoint, path = Path(folder, "random-lfm2"), Path(folder, "model.gguf")
        transformers_model.write_random_lfm2(checkpoint)
        convert(checkpoint, path, "F16")
        with LlamaCpp(path, setup.threads) as llama:
            references = {"llama.cpp": llama.feed(_IDS, every=True)}
        references["transformers"] = transformers_model.logits(checkpoint, _IDS)
        swaps = {"convolution": setup.kernel("convolution")}
        session, chunkings = load(path, swaps, setup.threads, _TOKENS).session(), []
        for cuts in (), *_CUTS:
            session.reset()
            parts = [session.feed(part, every=True) for part in np.split(np.array(_IDS), cuts)]
            chunkings.append((f"in {len(parts)} chunks", np.vstack(parts)))
    for name, theirs in references.items():
        yield tally(
            f"F16 against {name}", ((how, relative_errors(ours, theirs) < _CLOSE) for how, ours in chunkings)
        )


def _w4a32(setup: Setup) -> Iterator[Tally]:
    for kernel in opt_in_rungs("Q4_0"):
        yield tally_of_check(kernel.name, conformance.check(kernel))


def _logits(engine: Engine) -> np.ndarray:
    """Of a prompt, and then of a lone token."""
    session = engine.session()
    return np.stack([session.feed(_IDS[:-1]), session.feed(_IDS[-1:])])


def _parallel_linear(engine: Engine) -> Iterator[Outcome]:
    yield "logits", same_rows(_logits(engine), _logits(engine.with_kernels(parallel_linear="separate")))


def _plan(engine: Engine) -> Iterator[Outcome]:
    swapped = engine.with_kernels({"blk.1.ffn_down": "fast", "blk.0.ffn_norm": "reference"})
    with tempfile.TemporaryDirectory() as folder:
        swapped.plan.save(Path(folder, "plan.json"))
        again = load(engine.file.path, plan=Plan.load(Path(folder, "plan.json")))
    yield "the plan", again.plan == swapped.plan
    yield "logits", same_bits(_logits(again), _logits(swapped)).all()


CHECKS = (
    Check(
        "convolution",
        "both orders have their scalar reference's bits and one has ggml's, with and without a history, and "
        "however the tokens are cut",
        _TOKENS,
        _convolution,
    ),
    Check(
        "lfm2 checkpoint",
        "a random LFM2 that transformers wrote converts, and each token's logits are within 1% of "
        "transformers' and of llama.cpp's, however the prompt is cut",
        _TOKENS,
        _checkpoint,
    ),
    Check("w4a32", "each kernel passes the conformance check on KleidiAI's activations", 20, _w4a32, False),
    Check(
        "parallel linear",
        "sharing a preparation changes no bit of the logits, in prefill or decode",
        8,
        lambda setup: each_engine(setup, setup.small_models, _parallel_linear),
        False,
    ),
    Check(
        "plan",
        "a saved plan loads back to the same plan and the same logits",
        8,
        lambda setup: each_engine(setup, setup.small_models, _plan),
        False,
    ),
)

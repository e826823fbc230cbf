"""Times whole models side by side, and each shape of matrix in each format."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bankml.bench import machine
from bankml.bench.progress import following
from bankml.bench.records import DECODE
from bankml.bench.refereeing import Between, run_refereed
from bankml.bench.validity import request_disturbances
from bankml.bench.whole_contenders import ModelContender, llama_model, our_model
from bankml.engine import Engine, Session
from bankml.gguf import Format, Tensor, quantise
from bankml.gguf.requantised import requantised
from bankml.hub.mixes import fitting
from bankml.matmul.linear import Linear
from bankml.matmul.threads import Threads
from bankml.model.binding import BoundModel, kernels_like, packed_layer
from bankml.model.decoder import read_decoder
from bankml.model.graph import MATMUL
from bankml.progress import Bar
from bankml.reference.llama import LlamaCpp
from bankml.timing import Contender, Pace, Sample

DEPTH = 64  # the middle of llama-bench's 128 tokens
_PACE = Pace(seconds=12, precision=0.005)
_MOST_STREAMED_BYTES = 256 << 20  # for each format. The others run in between, and push it out of the cache.
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Timings:
    seconds: dict[str, np.ndarray]  # for a token, by label and then by round
    disturbances: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class KernelTimes:
    """Seconds in one decoded token."""

    matmuls: dict[tuple[Shape, Format], float]
    rest: float  # all but the matmuls whose format can change
    control: ModelContender  # one of the models that were timed, to tell later how the machine has drifted
    control_seconds: float
    disturbances: tuple[str, ...]


def side_of(label: str, runner: Engine | LlamaCpp, like: Engine, cells: int = DEPTH + 2) -> ModelContender:
    threads = Threads(like.threads, like.prefill_threads)
    if isinstance(runner, LlamaCpp):
        return llama_model(runner, threads)
    runner.model.refuse_to_time_faults()
    return our_model(label, runner.model, cells, threads, ())


def time_decoding(sides: Mapping[str, ModelContender], threads: int, progress: bool) -> Timings:
    samples, disturbances = _race([_decoding(side) for side in sides.values()], threads, progress)
    return Timings(dict(zip(sides, map(_seconds, samples), strict=True)), disturbances)


def time_prompts(
    sides: Mapping[str, ModelContender], ids: list[int], threads: int, progress: bool
) -> Timings:
    def run(side: ModelContender, _: int) -> None:
        side.session.reset()
        side.session.feed(ids)

    contenders = [replace(side, run=partial(run, side)) for side in sides.values()]
    samples, disturbances = _race(contenders, threads, progress)
    return Timings({n: _seconds(own) / len(ids) for n, own in zip(sides, samples, strict=True)}, disturbances)


def time_kernels(engine: Engine, formats: Sequence[Format], progress: bool) -> KernelTimes:
    """In whole tokens of a model of each format, so that each matmul runs as it would in use."""
    threads = Threads(engine.threads, engine.prefill_threads)
    models = [_model_of(engine, format) for format in Bar(formats, "packing", disable=not progress)]
    sides = [
        our_model(str(f), model, DEPTH + 2, threads, ()) for f, model in zip(formats, models, strict=True)
    ]
    samples, disturbances = _race([_decoding(side, by_node=True) for side in sides], engine.threads, progress)
    seconds, rests = defaultdict(list), []
    for side, model, own in zip(sides, models, samples, strict=True):
        assert isinstance(side.session, Session)
        typical = np.median([sample.mean() for sample in own], axis=0)
        typical *= np.median(_seconds(own)) / typical.sum()  # medians leave out each node's slow turns
        tensors, quantised = model.decoder.matrices_by_node, model.decoder.weights
        for place, node in enumerate(side.session.pass_of(1).nodes):
            if node.op == MATMUL and tensors[node.name].name in quantised:
                seconds[tensors[node.name].shape, tensors[node.name].format].append(typical[place])
                typical[place] = 0
        rests.append(typical.sum())
    matmuls, middle = {key: float(np.mean(each)) for key, each in seconds.items()}, len(sides) // 2
    control = sides[middle], float(np.median(_seconds(samples[middle])))
    return KernelTimes(matmuls, float(np.median(rests)), *control, disturbances)


def _model_of(engine: Engine, format: Format) -> BoundModel:
    """With random weights, and only as many copies of each shape as are needed to stream from memory."""
    rng, file, fakes = np.random.default_rng(0), engine.file, dict[Shape, bytes]()
    tensors = {}
    for name, tensor in engine.model.decoder.weights.items():
        own = fitting(format, tensor.cols)
        if tensor.shape not in fakes:
            values = rng.standard_normal((16, tensor.cols), np.float32)
            rows = quantise(values, own, np.ones_like(values[0]))
            fakes[tensor.shape] = np.resize(rows, (tensor.rows, rows.shape[1])).tobytes()
        tensors[name] = Tensor(name, own, tensor.shape, fakes[tensor.shape], 0)
    decoder = read_decoder(
        requantised(file, tensors, file.metadata, file.value_types), engine.context, engine.kv
    )
    kernels = kernels_like(engine.model, decoder, ())
    packed = defaultdict[tuple[Shape, Format], list[Linear]](list)
    layers, streamed = {}, 0
    for site, tensor in decoder.matrices.items():
        copies = packed[tensor.shape, tensor.format]
        if streamed < _MOST_STREAMED_BYTES or not copies:
            copies.append(packed_layer(decoder, site, kernels[site], engine.threads))
            streamed += decoder.read_bytes(tensor)
        else:
            copies.append(copies.pop(0))
        layers[site] = copies[-1]
    return BoundModel(decoder, kernels, layers)


def _decoding(side: ModelContender, by_node: bool = False) -> Contender:
    side.fill(DEPTH)

    def run(_: int) -> np.ndarray:
        side.session.rewind(DEPTH)
        side.session.feed([1])  # leaves in the cache what the token before would
        start = time.perf_counter()
        side.session.feed([2])
        seconds = time.perf_counter() - start
        if not (by_node and isinstance(side.session, Session)):
            return np.array([seconds])
        nodes = side.session.pass_of(1).node_seconds()
        return np.append(nodes, max(0.0, seconds - nodes.sum()))

    return replace(side, run=run, native_seconds=np.sum)


def _race(
    contenders: Sequence[Contender], threads: int, progress: bool
) -> tuple[list[list[Sample]], tuple[str, ...]]:
    with following(progress) as told:
        told.expect([DECODE])
        samples, conditions = run_refereed(contenders, threads, _PACE, Between(told.race("timing", DECODE)))
    cpus = len(machine.describe_machine().affinity or ()) or threads
    return samples, tuple(request_disturbances(conditions, threads, cpus))


def _seconds(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([sample.ns for sample in samples]) / 1e9

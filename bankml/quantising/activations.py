"""Watches a running model: any site's activations, and the importance matrix that they add up to."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from bankml.engine import Engine, load
from bankml.errors import BankmlError
from bankml.gguf.importance import Imatrix
from bankml.hub.recipes import matcher
from bankml.hub.sources import resolve_with_default
from bankml.matmul.linear import PREPARE
from bankml.model.binding import Pass
from bankml.model.graph import MATMUL, Node
from bankml.model.states import BATCH_TOKENS
from bankml.progress import Bar, quiet_unless
from bankml.scoring.measure import DEFAULT_WINDOW, MAX_WINDOW, MIN_WINDOW
from bankml.scoring.texts import CALIBRATION, Text, calibration_text, text_of, windows_of
from bankml.text.checks import checked_count, checked_ids

MAX_CAPTURED_BYTES = 8 << 30
DEFAULT_WINDOWS = 32  # of the built-in text. Of the user's own, all are used.
OUTPUT = "output"
Model = Engine | str | os.PathLike[str]


def engine_of(model: Model, threads: int | None, progress: bool) -> Engine:
    if isinstance(model, Engine):
        return model
    if not isinstance(model, str | os.PathLike):
        raise BankmlError(f"give an engine or a model's source, not {type(model).__name__}")
    with quiet_unless(progress):
        return load(resolve_with_default(model, "F16", progress), threads=threads)


def checked_window(engine: Engine, window: int, most: int = MAX_WINDOW) -> int:
    if (window := checked_count("window", window, MIN_WINDOW, most)) > engine.context:
        raise BankmlError(f"a window of {window:,} tokens exceeds the engine's context of {engine.context:,}")
    return window


def watched(engine: Engine, ids: list[int], of: str = "input") -> Iterator[tuple[int, Node]]:
    """A batch's first position, and each of its nodes while `of` can be read. No node skips any token."""
    states = engine.model.decoder.new_states(len(ids))
    for at in range(0, len(ids), BATCH_TOKENS):
        batch = ids[at : at + BATCH_TOKENS]
        forward = Pass(engine.model, states, len(batch), len(batch), engine.prefill_threads)
        for node, run in forward.node_by_node(batch, at):
            if of == "output":
                run()
            yield at, node
            if of == "input" and node.name != OUTPUT:
                run()


def capture(
    engine: Engine,
    text: str | os.PathLike[str] | Iterable[int],
    sites: str | Iterable[str],
    *,
    of: str = "input",
) -> dict[str, np.ndarray]:
    """Float32 (tokens, values) by site: what enters each of `sites`, or with `of="output"` what leaves it.

    Among experts, a token's values are those of each that it chose, best first.
    `sites` are patterns such as "blk.*.ffn_down". `text`, or token ids, is one sequence from an empty cache.
    """
    if not isinstance(engine, Engine) or of not in ("input", "output"):
        raise BankmlError("capture takes an engine, and of='input' or of='output'")
    if isinstance(text, str | os.PathLike):
        ids = engine.tokenizer.with_bos(engine.tokenizer.encode(text_of(text)))
    else:
        ids = checked_ids(text, engine.model.decoder.vocabulary_size)
    if not 0 < len(ids) <= engine.context:
        raise BankmlError(f"the text has {len(ids):,} tokens, and needs from 1 to {engine.context:,}")
    widths = _widths(engine, [sites] if isinstance(sites, str) else list(sites), of)
    if (nbytes := 4 * len(ids) * sum(widths.values())) > MAX_CAPTURED_BYTES:
        raise BankmlError(
            f"that would be {nbytes / 2**30:.1f} GiB, and the limit is {MAX_CAPTURED_BYTES >> 30}; "
            "give fewer sites or less text"
        )
    captured = {name: np.empty((len(ids), width), np.float32) for name, width in widths.items()}
    for at, node in watched(engine, ids, of):
        if node.name in captured:
            captured[node.name][at : at + BATCH_TOKENS] = node.by_token(of).reshape(-1, widths[node.name])
    return captured


def _widths(engine: Engine, patterns: list[str], of: str) -> dict[str, int]:
    nodes = engine.session().pass_of(1).nodes
    arrays = {node.name: getattr(node, of) for node in nodes if node.op != PREPARE}
    known = {name: array.size for name, array in arrays.items() if array is not None}
    chosen: set[str] = set()
    for pattern in patterns or [""]:
        matches = matcher(pattern)
        if not (names := [name for name in known if matches(name) or matches(f"{name}.weight")]):
            kinds = dict.fromkeys(name.split(".", 2)[-1] for name in known)
            raise BankmlError(f"{pattern!r} matches no site that has an {of}; there are {', '.join(kinds)}")
        chosen.update(names)
    return {name: width for name, width in known.items() if name in chosen}


def imatrix(
    engine: Model,
    text: Text = None,
    *,
    window: int = DEFAULT_WINDOW,
    windows: int | None = None,
    output: bool = False,
    threads: int | None = None,
    progress: bool = True,
) -> Imatrix:
    """The mean square of every input of every matrix, as llama-imatrix collects it.

    `text` is a string, a pathlib.Path, or by default 32 windows of a built-in text. At most `windows` of
    `window` tokens are used. `output` takes in the output matrix too, as --process-output does.
    """
    content = calibration_text(text)
    windows = (
        checked_count("windows", windows, 1) if windows is not None else DEFAULT_WINDOWS * (text is None)
    )
    model = engine_of(engine, threads, progress)
    ids = windows_of(content, model.tokenizer, checked_window(model, window), windows)
    return collect(model, ids, dataset_name(text), output, progress)


def dataset_name(text: Text) -> str:
    return "text" if isinstance(text, str) else Path(text or CALIBRATION).name


def placeholder(engine: Engine, ids: np.ndarray, dataset: str, output: bool = False) -> Imatrix:
    """What `collect` would return, but with ones for its sums."""
    matrices = engine.model.decoder.matrices_by_node
    tensors = [tensor for node, tensor in matrices.items() if output or node != OUTPUT]
    sums = {tensor.name: np.ones((prod(tensor.shape[:-2]), tensor.cols), np.float32) for tensor in tensors}
    counts = {name: np.full((len(own), 1), ids.size, np.float32) for name, own in sums.items()}
    return Imatrix(sums, counts, (dataset,), *ids.shape)


def collect(engine: Engine, ids: np.ndarray, dataset: str, output: bool, progress: bool) -> Imatrix:
    """`ids` is (windows, tokens)."""
    empty = placeholder(engine, ids, dataset, output)
    sums = {name: np.zeros(own.shape) for name, own in empty.sums.items()}
    counts = {name: np.zeros_like(own) for name, own in empty.counts.items()}
    matrices = engine.model.decoder.matrices_by_node
    for one in Bar(ids, "collecting importance", unit="window", disable=not progress):
        for _, node in watched(engine, one.tolist()):
            if node.op == MATMUL and (name := matrices[node.name].name) in sums:
                for expert, x in _inputs_by_expert(node):
                    sums[name][expert] += np.einsum("ij,ij->j", x, x)
                    counts[name][expert] += len(x)
    for name, own in sums.items():
        if not np.isfinite(own.astype(np.float32)).all():
            raise BankmlError(f"the activations that enter {name} are NaN or too large")
    return replace(empty, sums={name: own.astype(np.float32) for name, own in sums.items()}, counts=counts)


def _inputs_by_expert(node: Node) -> Iterator[tuple[int, np.ndarray]]:
    """A plain matrix is one expert that every token uses."""
    assert node.input is not None
    if not (routes := node.output_routes):
        yield 0, node.input
        return
    for expert, first, count in routes.groups.tolist():
        slots = slice(first, first + count)
        yield expert, node.input[slots if node.input_routes else routes.tokens[slots]]

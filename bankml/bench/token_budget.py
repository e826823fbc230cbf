"""Times one whole token of the engine, from an id to the next, and says where the time went."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bankml.bench.races import nanoseconds
from bankml.bench.records import TOKEN, Group, Part, Race
from bankml.bench.timeline import MAX_SLICES, timeline_of
from bankml.bench.whole import WholeRaces
from bankml.bench.whole_contenders import ModelContender
from bankml.engine import Session
from bankml.matmul.linear import PREPARE
from bankml.model.graph import GROUP, MATMUL, MIX, SHARED, Node
from bankml.text.sampling import Sampler
from bankml.text.sampling_settings import Sampling
from bankml_kernels.ops.record import ATTENTIONS

_DISPATCH = GROUP, MIX, SHARED
_GROUPS: dict[str, Group] = {
    MATMUL: "matmuls",
    PREPARE: "activation preparation",
    **dict.fromkeys(ATTENTIONS, "attention"),
    "convolution": "convolution",
    **dict.fromkeys(["gated_delta", "ssm_conv", "delta_gates"], "gated delta"),
    **dict.fromkeys(["routing", *_DISPATCH], "routing"),
    "hadamard": "Hadamard rotation",
}
_ORDER = [*_GROUPS.values(), "other ops"]


def measure(whole: WholeRaces, ours: Sequence[ModelContender], threads: int) -> list[Race]:
    races, sampler = list[Race](), Sampler(Sampling(seed=0))
    for depth in whole.descending(ours, whole.config.lengths.token_depths):
        (token,), contenders = whole.config.ids(depth, 1), []
        for side in ours:
            assert isinstance(side.session, Session)
            contender = whole.decoding(side, depth, [token], partial(_timed_token, side.session, sampler))
            contenders.append(replace(contender, native_seconds=np.sum))
        race, samples = whole.race(TOKEN, contenders, threads, 1, depth)
        entries = list(race.entries)
        for place, side in enumerate(ours):
            assert isinstance(side.session, Session)
            rounds = [sample.mean() for sample in samples[place]]
            entries[place] = replace(entries[place], parts=_parts_of(side.session, rounds, depth + 1))
            if not races and threads == max(count.decode for count in whole.config.thread_counts):
                timeline = timeline_of(side.session, sampler.sample, token, depth, MAX_SLICES // len(ours))
                entries[place] = replace(entries[place], timeline=timeline)
        races.insert(0, replace(race, entries=tuple(entries)))
    return races


def _timed_token(session: Session, sampler: Sampler, token: int) -> np.ndarray:
    """Seconds for each node, then for the sampler, then for the Python around the nodes. They add up."""
    start = time.perf_counter()
    logits = session.feed([token])
    fed = time.perf_counter()
    sampler.sample(logits)
    sampled = time.perf_counter()
    nodes = session.pass_of(1).node_seconds()
    return np.append(nodes, [sampled - fed, max(0.0, fed - start - nodes.sum())])


def _parts_of(session: Session, rounds: Sequence[np.ndarray], cells: int) -> tuple[Part, ...]:
    """`rounds` holds what `_timed_token` gave each time for the last of `cells` tokens."""
    nodes, seconds = session.pass_of(1).nodes, np.array(rounds)
    decoder, calls = session.model.decoder, Counter(node.op for node in nodes)
    tensors, state_bytes = decoder.matrices_by_node, decoder.state_bytes(cells)
    places: defaultdict[tuple[Group, str], list[int]] = defaultdict(list)
    for place, node in enumerate(nodes):
        group = _GROUPS.get(node.op, "other ops")
        name = node.name.rpartition(".")[2] if node.op == MATMUL else node.op
        places[group, group if group in ("activation preparation", "routing") else name].append(place)

    def kernel(node: Node) -> str:
        return f"{tensors[node.name].format.name} {node.kernel}" if node.op == MATMUL else node.kernel

    def nbytes(node: Node) -> int:
        if node.op == MATMUL:
            return decoder.read_bytes(tensors[node.name])
        return state_bytes[node.op] // calls[node.op]

    parts = [
        Part(
            group=group,
            name=name,
            kernel=" and ".join(
                dict.fromkeys(kernel(nodes[at]) for at in own if nodes[at].op not in _DISPATCH)
            ),
            calls=len(own),
            nbytes=sum(nbytes(nodes[place]) for place in own),
            ns=nanoseconds(seconds[:, own].sum(axis=1)),
        )
        for (group, name), own in places.items()
    ]
    return (
        *sorted(parts, key=lambda part: _ORDER.index(part.group)),
        Part("sampler", "sampler", "default chain", 1, 0, nanoseconds(seconds[:, -2])),
        Part("Python", "Python overhead", "interpreter", 1, 0, nanoseconds(seconds[:, -1])),
    )

"""Gives each peer a turn between a race's rounds, so that it is paired with them too."""

import time
from collections.abc import Callable, Iterator, Sequence

from bankml.bench.peers import Peer, PeerSample
from bankml.bench.records import PEER, Entry
from bankml.errors import BankmlError


class PeerTurns:
    """Each turn is a launch that loads the model. That is slow, so a peer may stop before the race does."""

    def __init__(
        self, peers: Sequence[Peer], launch: Callable[[Peer], PeerSample], turns_for: Callable[[float], int]
    ) -> None:
        """`turns_for` says how many turns a peer gets, from the seconds that its first one took."""
        self._launch, self._turns_for = launch, turns_for
        self._samples: dict[Peer, list[PeerSample]] = {peer: [] for peer in peers}
        self._turns = dict.fromkeys(peers, 1)
        self.failures: dict[Peer, str] = {}

    def take(self) -> None:
        for peer, samples in self._samples.items():
            if peer in self.failures or len(samples) >= self._turns[peer]:
                continue
            start = time.perf_counter()
            try:
                samples.append(self._launch(peer))
            except BankmlError as failure:
                self.failures[peer] = str(failure)
            if len(samples) == 1:
                self._turns[peer] = self._turns_for(time.perf_counter() - start)

    def entries(self, nbytes: int, depth: int) -> Iterator[Entry]:
        for peer, samples in self._samples.items():
            if peer not in self.failures:
                first, pass_ns = samples[0], tuple(sample.ns for sample in samples)
                own_depth = None if first.depth == depth else first.depth
                yield Entry(peer.label, PEER, {"build": first.build}, nbytes, pass_ns, depth=own_depth)

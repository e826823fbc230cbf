"""What the sections that run the whole model share."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bankml.bench import machine
from bankml.bench.kernel_sets import KernelSet
from bankml.bench.logits import Work, judged
from bankml.bench.options import END_TO_END, Lengths, Options
from bankml.bench.peer_turns import PeerTurns
from bankml.bench.peers import Peer, PeerSample
from bankml.bench.progress import Progress, on_threads
from bankml.bench.races import entry_of
from bankml.bench.records import (
    DEPTH,
    END_TO_END_DECODE,
    END_TO_END_PREFILL,
    GGML,
    TOKEN,
    Agreement,
    Race,
    Section,
    Skipped,
)
from bankml.bench.whole_contenders import LLAMA_CPP, ModelContender
from bankml.bench.workload import Job, total_bytes
from bankml.gguf import ModelFile
from bankml.gguf.hyperparameters import kv_bytes_per_token
from bankml.matmul.threads import Threads
from bankml.model.decoder import Decoder
from bankml.reference.threadpools import pause_threadpools
from bankml.timing import PAUSE_SECONDS, Contender, Sample, interleave, round_count

WARM_UP_PROMPT = 16  # reads every weight, on the kernels for prompts
# Up to this many times the last-level cache, what one token leaves there still helps the next.
_CACHE_MATTERS = 16


@dataclass(frozen=True)
class Config:
    """What all whole-model races of a run share."""

    file: ModelFile
    decoder: Decoder
    jobs: Sequence[Job]
    lengths: Lengths
    thread_counts: Sequence[Threads]
    options: Options
    cache_bytes: int
    context: int  # the most that the model or engine allows
    sweep_counts: Sequence[Threads]  # those of `thread_counts` that the sweep over depth runs on

    @property
    def cells(self) -> int:
        """In each side's KV cache: enough for the races, and for an untimed comparison of logits."""
        return max(self.lengths.context, min(WARM_UP_PROMPT + 1, self.context))

    @property
    def sections(self) -> list[Section]:
        """One for each race."""
        end_to_end: list[Section] = [END_TO_END_PREFILL, END_TO_END_DECODE]
        each = end_to_end * (END_TO_END in self.options.sections) + [TOKEN for _ in self.lengths.token_depths]
        sweep: list[Section] = [DEPTH for _ in self.lengths.sweep_depths]
        return [s for threads in self.thread_counts for s in each + sweep * (threads in self.sweep_counts)]

    @property
    def has_a_baseline(self) -> bool:
        return set(self.sections) != {TOKEN}

    def kv_bytes(self, tokens: int) -> int:
        return (kv_bytes_per_token(self.file.metadata) or 0) * tokens

    def ids(self, first: int, count: int) -> list[int]:
        """Seeded random tokens, as llama-bench feeds. Every side gets the same ones."""
        return np.random.default_rng(first).integers(self.decoder.vocabulary_size, size=count).tolist()


def copies_bytes(config: Config, kernel_sets: Sequence[KernelSet], with_llama: bool) -> int:
    """Mapped pages count for llama.cpp, as it would be slowed if they were dropped."""
    packings = {
        (job.index, side.kernel_for(job.matmul).pack, side.kernel_for(job.matmul).tile_rows): job
        for side in kernel_sets
        for job in config.jobs
        if side.bound is None
    }
    llama = with_llama and config.has_a_baseline
    caches = len(kernel_sets) + 2 * llama  # llama.cpp's is filled from a copy
    weights = total_bytes(list(packings.values())) + llama * total_bytes(config.jobs)
    return weights + caches * config.kv_bytes(config.cells)


class WholeRaces:
    """Times what a section gives it against the floor and any peers. `skipped` says who dropped out."""

    def __init__(
        self, config: Config, floor: Sequence[Contender], peers: Sequence[Peer], progress: Progress
    ) -> None:
        self.config, self._floor, self._peers, self.progress = config, floor, list(peers), progress
        self.skipped: list[Skipped] = []

    def drop_peers_that_do_not_fit(self) -> None:
        # One copy is the peer's own. The other is the mapped file, which the system counts as available.
        if self._peers and 2.2 * total_bytes(self.config.jobs) > machine.available_memory_bytes():
            reason = f"its copy of the model would push {LLAMA_CPP}'s out of memory"
            self.skipped += [Skipped(peer.label, reason) for peer in self._peers]
            self._peers = []

    def compared(
        self, race: Race, work: Work, sides: Sequence[ModelContender], logits: Sequence[np.ndarray]
    ) -> Race:
        if sides[-1].role != GGML:
            return race
        self.progress.stage(f"Comparing logits with {LLAMA_CPP}'s")
        results, entries = judged(work, sides, logits), list(race.entries)
        for place, result in enumerate(results.values()):
            if isinstance(result, Agreement):
                entries[place] = replace(entries[place], agreement=(result,))
            elif (note := Skipped(f"whether {sides[place].label} is right", result)) not in self.skipped:
                self.skipped.append(note)
        return replace(race, entries=tuple(entries))

    def descending(self, sides: Sequence[ModelContender], depths: Sequence[int]) -> Iterator[int]:
        """Yields each depth once the caches hold that many tokens. A hybrid cannot be rewound to it."""
        for depth in sorted(depths, reverse=True):
            for side in sides if depth else ():
                self.progress.stage("Filling the KV cache")
                side.fill(depth)
            yield depth

    def decode(
        self,
        section: Section,
        sides: Sequence[ModelContender],
        threads: int,
        tokens: int,
        depth: int,
        launch: Callable[[Peer], PeerSample] | None = None,
    ) -> tuple[Race, list[list[Sample]]]:
        feeds = [[token] for token in self.config.ids(depth, tokens)]
        contenders = [self.contender(side, depth, feeds) for side in sides]
        for side in sides:  # each builds its graph for a lone token on first use
            side.session.rewind(depth)
            side.run(threads)
        return self.race(section, contenders, threads, tokens, depth, launch)

    def contender(
        self,
        side: ModelContender,
        depth: int,
        feeds: list[list[int]],
        run: Callable[[], object] | None = None,
    ) -> Contender:
        """A pass makes these calls to `feed`, unless `run` stands in for them."""
        decoding, weights = len(feeds[0]) == 1, total_bytes(self.config.jobs)

        def one_pass(threads: int) -> object:
            if run:
                return run()
            for ids in feeds:
                logits = side.session.feed(ids)
            return logits

        def warm_up(threads: int) -> None:
            side.session.rewind(depth)
            if decoding and weights < _CACHE_MATTERS * self.config.cache_bytes:
                run() if run else side.session.feed(feeds[0])
                side.session.rewind(depth)
            if side.warm_up:
                side.warm_up(threads)

        nbytes = self._pass_bytes(len(feeds), depth, decoding) + len(feeds) * side.repacking_bytes
        return replace(side, run=one_pass, warm_up=warm_up, bytes_read=nbytes)

    def _pass_bytes(self, feeds: int, depth: int, decoding: bool) -> int:
        cells = sum(range(depth + 1, depth + 1 + feeds)) * decoding
        return feeds * total_bytes(self.config.jobs) + self.config.kv_bytes(cells)

    def race(
        self,
        section: Section,
        sides: Sequence[Contender],
        threads: int,
        tokens: int,
        depth: int = 0,
        launch: Callable[[Peer], PeerSample] | None = None,
    ) -> tuple[Race, list[list[Sample]]]:
        config, options, decoding = self.config, self.config.options, section != END_TO_END_PREFILL
        where = f" at depth {depth:,}" * decoding
        advance = self.progress.race(f"Timing {section}{where} {on_threads(threads)}", section)
        budget = options.effort.budget_seconds[section]
        counts = options.round_counts()
        limit = math.inf if options.rounds else options.effort.limit_seconds
        turns_for = partial(round_count, budget_seconds=budget, counts=counts, limit_seconds=limit)
        turns = PeerTurns(self._peers, launch, turns_for) if launch else None

        def before_round(share_done: float) -> None:
            advance(share_done)
            if turns:
                turns.take()

        contenders = [*sides, *(self._floor if decoding else ())]
        pause = PAUSE_SECONDS if threads > 1 and any(side.role == GGML for side in sides) else 0
        pause_threadpools()
        watched = machine.watch(with_children=bool(turns and self._peers))
        samples = interleave(
            contenders,
            threads,
            budget,
            pause,
            before_round,
            counts=counts,
            limit_seconds=math.inf if decoding else limit,
            warmed=bool(launch),
        )
        conditions, nbytes = watched(), self._pass_bytes(tokens if decoding else 1, depth, decoding)
        for peer, reason in turns.failures.items() if turns else ():
            self._peers.remove(peer)
            self.skipped.append(Skipped(peer.label, f"in {section}, {reason}"))
        race = Race(
            section=section,
            threads=threads,
            tokens=tokens,
            matmuls=tuple(job.index for job in config.jobs),
            nbytes=nbytes,
            blocks=sum(job.matmul.blocks for job in config.jobs),
            in_cache=self._pass_bytes(1, depth, decoding) <= config.cache_bytes,
            entries=(*map(entry_of, contenders, samples), *(turns.entries(nbytes, depth) if turns else ())),
            conditions=conditions,
            depth=depth,
            synthetic_cache=section in (TOKEN, DEPTH) and depth > 0,
        )
        return race, samples

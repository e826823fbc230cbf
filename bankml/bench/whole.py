"""What the sections that run the whole model share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from bankml.bench import machine
from bankml.bench.kernel_sets import KernelSet
from bankml.bench.logits import Work, judged
from bankml.bench.options import END_TO_END, Lengths, Options
from bankml.bench.peak import peak_contender, peak_of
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
from bankml.bench.refereeing import Between, run_refereed
from bankml.bench.whole_contenders import LLAMA_CPP, ModelContender
from bankml.bench.whole_slices import decoding_in_slices, prompt_in_slices
from bankml.bench.workload import Job, total_bytes, total_weights
from bankml.gguf import ModelFile
from bankml.matmul.threads import Threads
from bankml.model.decoder import Decoder
from bankml.model.states import BATCH_TOKENS
from bankml.timing import Contender, Sample

WARM_UP_PROMPT = 16  # reads every weight, on the kernels for prompts
# Up to this many times the last-level cache, what one token leaves there still helps the next.
_CACHE_MATTERS = 16
# Each is some tens of milliseconds: of decoding, and of a prompt on each thread.
_SLICE_BYTES, _SLICE_PRODUCTS = 512 << 20, 1 << 31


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

    def kv_bytes(self, cells: int) -> int:
        """Of caches and other states, that the last of so many tokens reads."""
        return self.decoder.state_bytes(cells).total()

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
        self, section: Section, sides: Sequence[ModelContender], threads: int, tokens: int, depth: int
    ) -> tuple[Race, list[list[Sample]]]:
        ids = self.config.ids(depth, tokens)
        contenders = [self.decoding(side, depth, ids) for side in sides]
        for side in sides:  # each builds its graph for a lone token on first use
            side.session.rewind(depth)
            side.run(threads)
        return self.race(section, contenders, threads, tokens, depth)

    def decoding(
        self, side: ModelContender, depth: int, ids: list[int], step: Callable[[int], object] | None = None
    ) -> Contender:
        """A pass feeds these tokens one by one, unless `step` stands in for that."""
        weights = total_bytes(self.config.jobs)
        rehearse = weights < _CACHE_MATTERS * self.config.cache_bytes
        slices = max(1, min(len(ids), len(ids) * weights // _SLICE_BYTES))
        if rehearse and not self.config.decoder.config.rewinds_freely:
            slices = 1  # llama.cpp keeps one state to go back to, which a rehearsal would take
        feed = step or (lambda token: side.session.feed([token]))
        nbytes = self._pass_bytes(len(ids), depth, True) + len(ids) * side.repacking_bytes
        return replace(decoding_in_slices(side, depth, ids, slices, rehearse, feed), bytes_read=nbytes)

    def prefill(
        self, sides: Sequence[ModelContender], threads: int, ids: list[int]
    ) -> tuple[Race, list[list[Sample]]]:
        config = self.config
        blocks = config.decoder.config.layers * max(1, len(ids) // BATCH_TOKENS)
        products = len(ids) * total_weights(config.jobs)
        slices = max(1, min(blocks, products // (threads * _SLICE_PRODUCTS)))
        nbytes = self._pass_bytes(1, 0, False)
        with ExitStack() as stack:
            contenders = [
                replace(
                    stack.enter_context(prompt_in_slices(side, ids, blocks, slices)),
                    bytes_read=nbytes + side.repacking_bytes,
                )
                for side in sides
            ]
            return self.race(END_TO_END_PREFILL, contenders, threads, len(ids))

    def _pass_bytes(self, feeds: int, depth: int, decoding: bool) -> int:
        states = sum(map(self.config.kv_bytes, range(depth + 1, depth + 1 + feeds))) * decoding
        return feeds * total_bytes(self.config.jobs) + states

    def race(
        self, section: Section, sides: Sequence[Contender], threads: int, tokens: int, depth: int = 0
    ) -> tuple[Race, list[list[Sample]]]:
        config, options, decoding = self.config, self.config.options, section != END_TO_END_PREFILL
        end_to_end, path = section in (END_TO_END_PREFILL, END_TO_END_DECODE), config.file.path

        def launch(peer: Peer) -> PeerSample:
            if decoding:
                return peer.decode(path, threads, tokens, depth)
            return peer.prefill(path, threads, tokens)

        where = f" at depth {depth:,}" * decoding
        advance = self.progress.race(f"Timing {section}{where} {on_threads(threads)}", section)
        pace = options.pace(section)
        peer_pace = pace if pace.rounds else replace(pace, cutoff_seconds=options.effort.limit_seconds)
        turns = PeerTurns(self._peers, launch, peer_pace.fewest) if end_to_end and self._peers else None
        contenders = [*sides, *(self._floor if decoding else ())]
        between = Between(advance, turns.take if turns else None)
        peak = None if decoding else peak_contender(threads)
        everyone = contenders + ([peak] if peak else [])
        samples, conditions = run_refereed(everyone, threads, pace, between, warmed=end_to_end)
        nbytes = self._pass_bytes(tokens if decoding else 1, depth, decoding)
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
            synthetic_cache=not end_to_end and depth > 0,
            precision=pace.precision,
            peak=peak_of(peak, samples[-1], threads) if peak else None,
        )
        return race, samples

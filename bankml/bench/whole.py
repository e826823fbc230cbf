"""The races that run the whole model: end to end, one token's budget, and the sweep over depth."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bankml.bench import machine
from bankml.bench.contenders import Contender
from bankml.bench.lineup import Lineup
from bankml.bench.logits import Work, judged
from bankml.bench.options import END_TO_END, Lengths, Options
from bankml.bench.peer_turns import PeerTurns
from bankml.bench.peers import Peer, Sample
from bankml.bench.progress import Progress, on_threads
from bankml.bench.races import pass_ns, runner_of
from bankml.bench.records import (
    DEPTH,
    END_TO_END_DECODE,
    END_TO_END_PREFILL,
    GGML,
    TOKEN,
    Agreement,
    Entry,
    Race,
    Section,
    Skipped,
)
from bankml.bench.sides import LLAMA_CPP, Side, bound_models, llama_side, our_side
from bankml.bench.statistics import ROUND_COUNTS
from bankml.bench.timing import PAUSE_SECONDS, Lap, interleave, round_count
from bankml.bench.token_parts import parts_of, timed_token
from bankml.bench.workload import Job, total_bytes
from bankml.engine import Session
from bankml.errors import BankmlError
from bankml.gguf import ModelFile
from bankml.gguf.hyperparameters import kv_bytes_per_token
from bankml.matmul.threads import Threads
from bankml.model.decoder import Decoder
from bankml.model.plan import Plan
from bankml.model.planning import plan_of
from bankml.reference.llama import LlamaCpp
from bankml.reference.threadpools import pause_threadpools
from bankml.text import Sampler, Sampling

_WARM_UP_PROMPT = 16  # reads every weight, on the kernels for prompts
# Up to this many times the last-level cache, what one token leaves there still helps the next.
_CACHE_MATTERS = 16


@dataclass(frozen=True)
class Course:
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
        return max(self.lengths.context, min(_WARM_UP_PROMPT + 1, self.context))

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


def copies_bytes(course: Course, lineups: Sequence[Lineup], with_llama: bool) -> int:
    """Mapped pages count for llama.cpp, as it would be slowed if they were dropped."""
    packings = {
        (job.index, side.kernel_for(job.matmul).pack, side.kernel_for(job.matmul).tile_rows): job
        for side in lineups
        for job in course.jobs
        if side.bound is None
    }
    llama = with_llama and course.has_a_baseline
    caches = len(lineups) + 2 * llama  # llama.cpp's is filled from a copy
    weights = total_bytes(list(packings.values())) + llama * total_bytes(course.jobs)
    return weights + caches * course.kv_bytes(course.cells)


class WholeRaces:
    """`run` loads every side, and frees them when it ends. `skipped` then says who could not take part."""

    def __init__(
        self, course: Course, floor: Sequence[Contender], peers: Sequence[Peer], progress: Progress
    ) -> None:
        self._course, self._floor, self._peers, self._progress = course, floor, list(peers), progress
        self.skipped: list[Skipped] = []
        self.plans: dict[str, Plan] = {}

    def run(self, lineups: Sequence[Lineup], with_llama: bool) -> list[Race]:
        course, races = self._course, list[Race]()
        self._progress.stage("Loading the model")
        models = bound_models(course.decoder, lineups, course.thread_counts[-1].prefill)
        for lineup, model in zip(lineups, models, strict=True):
            self.plans[lineup.label] = plan_of(model, course.thread_counts[-1], course.context)
        with ExitStack() as stack:
            llama = self._open_llama(stack) if with_llama and course.has_a_baseline else None
            self._drop_peers_that_do_not_fit()
            for threads in course.thread_counts:
                ours = [
                    our_side(lineup.label, model, course.cells, threads, course.jobs)
                    for lineup, model in zip(lineups, models, strict=True)
                ]
                sides = ours + ([llama_side(llama, threads)] if llama else [])
                if END_TO_END in course.options.sections:
                    races += self._end_to_end(sides, threads)
                races += self._token_budgets(ours, threads.decode)
                if threads in course.sweep_counts:
                    races += self._sweep(sides, threads.decode)
            return races

    def _open_llama(self, stack: ExitStack) -> LlamaCpp | None:
        self._progress.stage(f"Loading {LLAMA_CPP}")
        context = self._course.decoder.config.same_rope_context(self._course.cells)
        try:
            return stack.enter_context(LlamaCpp(self._course.file.path, 1, context))
        except BankmlError:  # its message names the file's path
            self.skipped.append(Skipped(LLAMA_CPP, "it could not load this file"))
            return None

    def _drop_peers_that_do_not_fit(self) -> None:
        # One copy is the peer's own. The other is the mapped file, which the system counts as available.
        if self._peers and 2.2 * total_bytes(self._course.jobs) > machine.available_memory_bytes():
            reason = f"its copy of the model would push {LLAMA_CPP}'s out of memory"
            self.skipped += [Skipped(peer.label, reason) for peer in self._peers]
            self._peers = []

    def _end_to_end(self, sides: Sequence[Side], threads: Threads) -> Iterator[Race]:
        course, path = self._course, self._course.file.path
        prompt, tokens = course.ids(0, course.lengths.prompt), course.lengths.decode
        self._progress.stage("Warming up")
        for side in sides:
            side.session.feed(prompt[:_WARM_UP_PROMPT])
        prefill, prefill_laps = self._race(
            END_TO_END_PREFILL,
            [self._contender(side, 0, [prompt]) for side in sides],
            threads.prefill,
            len(prompt),
            launch=lambda peer: peer.prefill(path, threads.prefill, len(prompt)),
        )
        decode, decode_laps = self._decode(
            END_TO_END_DECODE,
            sides,
            threads.decode,
            tokens,
            len(prompt),
            lambda peer: peer.decode(path, threads.decode, tokens, len(prompt)),
        )
        for race, laps, decoded in (prefill, prefill_laps, 0), (decode, decode_laps, tokens):
            logits = [own[-1].result for own in laps[: len(sides)]]
            yield self._compared(race, Work(race.section, len(prompt), decoded, course.ids), sides, logits)

    def _compared(self, race: Race, work: Work, sides: Sequence[Side], logits: Sequence[np.ndarray]) -> Race:
        if sides[-1].role != GGML:
            return race
        self._progress.stage(f"Comparing logits with {LLAMA_CPP}'s")
        results, entries = judged(work, sides, logits), list(race.entries)
        for place, result in enumerate(results.values()):
            if isinstance(result, Agreement):
                entries[place] = replace(entries[place], agreement=(result,))
            elif (note := Skipped(f"whether {sides[place].label} is right", result)) not in self.skipped:
                self.skipped.append(note)
        return replace(race, entries=tuple(entries))

    def _token_budgets(self, ours: Sequence[Side], threads: int) -> list[Race]:
        races, sampler = list[Race](), Sampler(Sampling(seed=0))
        for depth in self._descending(ours, self._course.lengths.token_depths):
            (token,), contenders = self._course.ids(depth, 1), []
            for side in ours:
                assert isinstance(side.session, Session)
                run = partial(timed_token, side.session, sampler, token)
                contender = self._contender(side, depth, [[token]], run)
                contenders.append(replace(contender, native_seconds=np.sum))
            race, laps = self._race(TOKEN, contenders, threads, 1, depth)
            entries = list(race.entries)
            for place, side in enumerate(ours):
                assert isinstance(side.session, Session)
                rounds, kv_bytes = [lap.result for lap in laps[place]], self._course.kv_bytes(depth + 1)
                entries[place] = replace(entries[place], parts=parts_of(side.session, rounds, kv_bytes))
            races.insert(0, replace(race, entries=tuple(entries)))
        return races

    def _sweep(self, sides: Sequence[Side], threads: int) -> list[Race]:
        course, tokens = self._course, self._course.lengths.sweep_tokens
        depths = self._descending(sides, course.lengths.sweep_depths)
        races = [self._decode(DEPTH, sides, threads, tokens, depth)[0] for depth in depths][::-1]
        if races and sides[-1].role == GGML and END_TO_END not in course.options.sections:
            # The sides' random caches differ, so the timed logits cannot be compared.
            prompt = min(_WARM_UP_PROMPT, max(1, course.cells - 1))
            work = Work(DEPTH, prompt, min(1, course.cells - prompt), course.ids)
            races[0] = self._compared(races[0], work, sides, [work.logits(s.session, 0) for s in sides])
        return races

    def _descending(self, sides: Sequence[Side], depths: Sequence[int]) -> Iterator[int]:
        """Yields each depth once the caches hold that many tokens. A hybrid cannot be rewound to it."""
        for depth in sorted(depths, reverse=True):
            for side in sides if depth else ():
                self._progress.stage("Filling the KV cache")
                side.fill(depth)
            yield depth

    def _decode(
        self,
        section: Section,
        sides: Sequence[Side],
        threads: int,
        tokens: int,
        depth: int,
        launch: Callable[[Peer], Sample] | None = None,
    ) -> tuple[Race, list[list[Lap]]]:
        feeds = [[token] for token in self._course.ids(depth, tokens)]
        contenders = [self._contender(side, depth, feeds) for side in sides]
        for side in sides:  # each builds its graph for a lone token on first use
            side.session.rewind(depth)
            side.session.feed(feeds[0])
        return self._race(section, contenders, threads, tokens, depth, launch)

    def _contender(
        self, side: Side, depth: int, feeds: list[list[int]], run: Callable[[], object] | None = None
    ) -> Contender:
        """A pass makes these calls to `feed`, unless `run` stands in for them."""
        decoding, weights = len(feeds[0]) == 1, total_bytes(self._course.jobs)

        def one_pass(threads: int) -> object:
            if run:
                return run()
            for ids in feeds:
                logits = side.session.feed(ids)
            return logits

        def warm_up(threads: int) -> None:
            side.session.rewind(depth)
            if decoding and weights < _CACHE_MATTERS * self._course.cache_bytes:
                run() if run else side.session.feed(feeds[0])
                side.session.rewind(depth)
            side.wake(threads)

        nbytes = self._pass_bytes(len(feeds), depth, decoding) + len(feeds) * side.repacking_bytes
        return Contender(
            side.label, side.role, side.kernels, nbytes, one_pass, warm_up, gpu_shares=side.gpu_shares
        )

    def _pass_bytes(self, feeds: int, depth: int, decoding: bool) -> int:
        cells = sum(range(depth + 1, depth + 1 + feeds)) * decoding
        return feeds * total_bytes(self._course.jobs) + self._course.kv_bytes(cells)

    def _race(
        self,
        section: Section,
        sides: Sequence[Contender],
        threads: int,
        tokens: int,
        depth: int = 0,
        launch: Callable[[Peer], Sample] | None = None,
    ) -> tuple[Race, list[list[Lap]]]:
        course, options, decoding = self._course, self._course.options, section != END_TO_END_PREFILL
        where = f" at depth {depth:,}" * decoding
        advance = self._progress.race(f"Timing {section}{where} {on_threads(threads)}", section)
        budget = options.effort.budget_seconds[section]
        counts = (options.rounds,) if options.rounds else ROUND_COUNTS
        limit = math.inf if options.rounds else options.effort.limit_seconds
        turns_for = partial(round_count, budget_seconds=budget, counts=counts, limit_seconds=limit)
        turns = PeerTurns(self._peers, launch, turns_for) if launch else None

        def before_round(share_done: float) -> None:
            advance(share_done)
            if turns:
                turns.take()

        contenders = [*sides, *(self._floor if decoding else ())]
        runners = [runner_of(each, threads, partial(each.wake, threads)) for each in contenders]
        pause = PAUSE_SECONDS if threads > 1 and any(side.role == GGML for side in sides) else 0
        pause_threadpools()
        watched = machine.watch(with_children=bool(turns and self._peers))
        laps = interleave(
            runners,
            budget,
            pause,
            before_round,
            counts=counts,
            limit_seconds=math.inf if decoding else limit,
            warmed=bool(launch),
        )
        conditions, nbytes = watched(), self._pass_bytes(tokens if decoding else 1, depth, decoding)
        entries = [
            Entry(
                each.label,
                each.role,
                each.kernels,
                each.bytes_read,
                tuple(pass_ns(each, lap) for lap in own),
                gpu_shares=each.gpu_shares,
            )
            for each, own in zip(contenders, laps, strict=True)
        ]
        for peer, reason in turns.failures.items() if turns else ():
            self._peers.remove(peer)
            self.skipped.append(Skipped(peer.label, f"in {section}, {reason}"))
        race = Race(
            section=section,
            threads=threads,
            tokens=tokens,
            matmuls=tuple(job.index for job in course.jobs),
            nbytes=nbytes,
            blocks=sum(job.matmul.blocks for job in course.jobs),
            in_cache=self._pass_bytes(1, depth, decoding) <= course.cache_bytes,
            entries=(*entries, *(turns.entries(nbytes, depth) if turns else ())),
            conditions=conditions,
            depth=depth,
            synthetic_cache=section in (TOKEN, DEPTH) and depth > 0,
        )
        return race, laps

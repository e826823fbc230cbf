"""Where two races of one run give a token's speed, and their intervals do not meet."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from bankml.bench.machine import streamed_bytes
from bankml.bench.records import DECODE, DEPTH, END_TO_END_DECODE, GGML, OURS, TOKEN, Entry, Race, RunRecord
from bankml.bench.statistics import Ratio, median_interval
from bankml.report import rates, ratios
from bankml.report.document import Notice
from bankml.report.frames import figures
from bankml.report.wording import counted

# Sections differ this much by design: one has a timer in every step, and one a cache from a real prompt.
_ALLOWED = 1.03
_PLACES: dict[str, str] = {
    END_TO_END_DECODE: "end to end",
    TOKEN: "in the token budget",
    DEPTH: "in the depth sweep",
}


@dataclass(frozen=True)
class _Token:
    race: Race
    label: str
    ms: float  # as its own section gives it
    unsampled: Ratio  # seconds without the sampler, which only one section runs
    speedup: Ratio | None

    @property
    def mean_depth(self) -> float:
        return self.race.depth + (self.race.tokens + 1) / 2

    @property
    def place(self) -> str:
        section = self.race.section
        return (
            f"{_PLACES[section]} at depth {self.race.depth:,}"
            if section in _PLACES
            else "for its matmuls alone"
        )


def disagreements(record: RunRecord) -> Iterator[Notice]:
    """The worst among times, and the worst among ratios. One that puts the headline in doubt comes first."""
    pairs = [
        (a, b)
        for a, b in permutations(_tokens(record), 2)
        if (a.label, a.race.threads) == (b.label, b.race.threads) and b.race.section != DECODE
    ]
    texts = []
    if apart := [pair for pair in pairs if _excess_time(*pair) > _ALLOWED]:
        a, b = max(apart, key=lambda pair: (_has_headline(*pair), _excess_time(*pair)))
        texts.append(
            f"On {counted(a.race.threads, 'thread')}, a token of {a.label} takes {figures(a.ms)} ms "
            f"{a.place}, but {figures(b.ms)} ms {b.place}."
        )
    if apart := [pair for pair in pairs if _excess_ratio(*pair) > _ALLOWED and not record.invalid_reasons]:
        a, b = max(apart, key=lambda pair: (_has_headline(*pair), _excess_ratio(*pair)))
        more, less = ratios.in_words(a.speedup), ratios.in_words(b.speedup)
        texts.append(f"Against llama.cpp, {a.label} has {more} {a.place}, but {less} {b.place}.")
    if texts:
        cause = "The intervals do not cover that; most likely the machine's speed changed between them."
        yield Notice("Sections disagree.", " ".join([*texts, cause]))


def _tokens(record: RunRecord) -> Iterator[_Token]:
    for race in record.section(*_PLACES, DECODE):
        # Only matmuls alone start from an emptied cache, so on a small model they may rightly be slower.
        if race.section != DECODE or race.nbytes >= streamed_bytes(record.machine):
            yield from (_token(record, race, e) for e in race.with_role(OURS, GGML) if not e.timed_rows)


def _token(record: RunRecord, race: Race, entry: Entry) -> _Token:
    seconds = rates.pass_seconds(record, race, entry) / race.tokens
    sampler = sum(1e-9 * np.array(part.ns) for part in entry.parts if part.group == "sampler")
    speedup = ratios.between(record, race, entry, ratios.rivals(record, race, entry)["speedup"])
    unsampled = median_interval(np.maximum(seconds - sampler, 1e-9))
    return _Token(race, entry.label, 1e3 * float(np.median(seconds)), unsampled, speedup)


def _has_headline(*tokens: _Token) -> bool:
    return any(token.race.section == END_TO_END_DECODE for token in tokens)


def _excess_time(a: _Token, b: _Token) -> float:
    """A token's time never falls with depth, and never grows faster than in proportion to it."""
    return a.unsampled.low / b.unsampled.high / max(1, a.mean_depth / b.mean_depth)


def _excess_ratio(a: _Token, b: _Token) -> float:
    if not (a.speedup and b.speedup) or a.race.section == DECODE or a.race.depth != b.race.depth:
        return np.nan
    return a.speedup.low / b.speedup.high / max(a.mean_depth / b.mean_depth, b.mean_depth / a.mean_depth)

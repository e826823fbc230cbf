"""A whole model in two builds: how far apart their logits are, where they part, and their tokens/s."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal

import numpy as np

from bankml.bench.ab.records import WHOLE, Difference, Divergence, ModelCheck, Race
from bankml.bench.ab.trials import Track, confirmed, trial_of
from bankml.bench.logits import MAX_ERROR, SHIFT, SPREAD_FACTOR, error
from bankml.bench.refereeing import Between
from bankml.bench.whole_slices import bounds
from bankml.reference.foreign.build import Build, BuildFailedError
from bankml.scoring.measure import score
from bankml.scoring.texts import SAMPLE
from bankml.timing import Pace

# Whole tiles of tokens, and some left over. ggml's attention takes its tiled path from 64.
FEWEST_TOKENS = 67
# Of a tensor's RMS, from the same inputs. Rounding activations in another way gives about 0.01.
_MOST_RELATIVE = 0.1
_SLICES = 8
_PATIENCE = 10  # a request may be a whole prompt
_Path = Literal["prefill", "decode"]
PATHS: tuple[_Path, _Path] = "prefill", "decode"


@dataclass(frozen=True)
class Lengths:
    """In tokens."""

    prompt: int
    decode: int
    scored: int  # after the prompt, so that what is timed is checked


class WholeModel:
    def __init__(self, path: Path, lengths: Lengths, in_cache: bool) -> None:
        self._path, self._lengths, self._in_cache = path, lengths, in_cache
        self._ids: list[int] = []

    def check(self, before: Build, after: Build) -> ModelCheck:
        builds, prompt = (before, after), self._lengths.prompt
        self._open(builds)
        ids = self._ids[: prompt + self._lengths.scored]
        logits = {
            path: [_ask(build, "logits", ids, prompt, path == "decode") for build in builds] for path in PATHS
        }
        if not all(np.isfinite(pair[0]).all() for pair in logits.values()):
            raise BuildFailedError(before, "its logits are not finite on this model")
        divergences = tuple(_divergence(path, *pair) for path, pair in logits.items())
        # Either alone can show no rounding: two paths may share their bits, and BLAS rounds no activations.
        others = logits["decode"][0], _ask(before, "logits", ids, prompt, False, SHIFT)
        own = max(((logits["prefill"][0], other) for other in others), key=lambda pair: _error(*pair))
        first, is_one_graph = None, False
        if not all(each.same_bits for each in divergences):
            first, is_one_graph = next(self._differences(before, after), (None, False))
        worst, spread = max(_error(*pair) for pair in logits.values()), _error(*own)
        # Between two graphs, one name may stand for two things.
        is_culprit = first and is_one_graph and (first.relative is None or first.relative > _MOST_RELATIVE)
        disagreement = None
        if worst == np.inf:
            disagreement = "its logits are not finite"
        elif worst > SPREAD_FACTOR * spread and (worst > MAX_ERROR or is_culprit):
            disagreement = (
                f"its logits differ from {before.name}'s by {worst:.2g} of their RMS, and rounding alone "
                f"gives {spread:.2g}, so one of the two is wrong"
            )
        return ModelCheck(divergences, _divergence("prefill", *own).kl, first, disagreement)

    def race(
        self, path: _Path, builds: Sequence[Build], track: Track, advance: Callable[[float], None]
    ) -> Race:
        """Each path starts from an empty cache, as llama-bench's do."""
        tokens = self._lengths.prompt if path == "prefill" else self._lengths.decode
        batch = tokens if path == "prefill" else 1

        def run(pace: Pace) -> Race:
            blocks = self._open(builds)
            steps = blocks if path == "prefill" else tokens
            slices = bounds(steps, min(steps, _SLICES))

            def turn(build: Build, place: int) -> Any:
                if path == "prefill":
                    stops = [end for _, end in slices[:-1]]
                    return _ask(build, "time_prompt", self._ids[:tokens], stops, place == 0)
                return _ask(
                    build, "time_tokens", self._ids[slice(*slices[place])], place == 0, self._in_cache
                )

            rounds = count()

            def before_round(share: float) -> None:
                """A process keeps its luck in decode, a few percent, so each round needs its own."""
                advance(share)
                if path == "decode" and next(rounds):
                    self._open(builds)
                    for build in builds:
                        turn(build, 0)  # touches every page

            sides = [build.contender(partial(turn, build), len(slices)) for build in builds]
            trial = trial_of(sides, track, pace, batch, Between(before_round), whole=True)
            return Race(
                WHOLE, batch, tokens, (), {build.name: () for build in builds}, (trial,), self._in_cache
            )

        return confirmed(builds, track, run)

    def _open(self, builds: Sequence[Build]) -> int:
        """In fresh processes. Returns the number of the model's blocks."""
        lengths = self._lengths
        needed = max(lengths.prompt + lengths.scored, 2 * lengths.decode)
        for build in builds:
            build.close()
            blocks: int = _ask(build, "open_model", self._path, needed)
        if not self._ids:
            if not (ids := builds[0].ask("tokenize", SAMPLE.read_bytes())):
                raise BuildFailedError(builds[0], "its tokenizer gave no tokens for this model")
            self._ids = np.resize(ids, needed).tolist()
        return blocks

    def _differences(self, before: Build, after: Build) -> Iterator[tuple[Difference, bool]]:
        """Each with whether both builds computed the same named tensors."""
        for path in PATHS:
            ids, first = (self._ids[:FEWEST_TOKENS], 0) if path == "prefill" else (self._ids[:3], 2)
            old, new = (_ask(build, "digests", ids, first) for build in (before, after))
            for key in (key for key in old if new.get(key, old[key]) != old[key]):
                a, b = (
                    _ask(build, "tensor", ids, first, key).astype(np.float64) for build in (before, after)
                )
                yield Difference(path, key[0], key[1], _relative(a, b)), list(old) == list(new)


def _ask(build: Build, request: str, *arguments: object) -> Any:
    return build.ask(request, *arguments, patience=_PATIENCE)


def _relative(a: np.ndarray, b: np.ndarray) -> float | None:
    """A mask holds the same infinities on both sides."""
    if a.shape != b.shape or (np.isfinite(a) != np.isfinite(b)).any():
        return None
    kept = np.isfinite(a)
    return float(np.linalg.norm(a[kept] - b[kept]) / (np.linalg.norm(a[kept]) or 1))


def _error(before: np.ndarray, after: np.ndarray) -> float:
    """Of the typical token, as rounding alone can throw one far."""
    errors = list(map(error, after, before))
    return float(np.median(errors)) if np.isfinite(errors).all() else np.inf


def _divergence(path: _Path, before: np.ndarray, after: np.ndarray) -> Divergence:
    scores = [score(*rows, 0) for rows in zip(before, after, strict=True)] if np.isfinite(after).all() else []
    kl, same_top = (float(f"{s[1]:.4g}") for s in scores), (bool(s[2]) for s in scores)
    return Divergence(path, before.tobytes() == after.tobytes(), tuple(kl), tuple(same_top))

"""One type in two builds: its check, and a race for each batch size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import lcm

import numpy as np

from bankml.bench.ab import weights
from bankml.bench.ab.records import Part, Race, TypeCheck
from bankml.bench.ab.trials import Track, confirmed, trial_of
from bankml.bench.ab.weights import Group, Workload
from bankml.bench.guests import KEPT_FAILURES, refresh
from bankml.bench.matmuls import between_streamed_turns
from bankml.bench.refereeing import Between
from bankml.conformance.builds import Findings, check_builds, is_loose, pool_of
from bankml.matmul.conformance_cases import Case
from bankml.reference.foreign.build import Build
from bankml.reference.foreign.matmuls import Product
from bankml.timing import Pace


class TypeRaces:
    """Builds that lay the type out alike multiply the same weights. Otherwise each quantises its own."""

    def __init__(
        self, format: str, builds: Sequence[Build], workload: Workload, pools: dict[str, np.ndarray]
    ) -> None:
        """`pools` keeps, by build, the blocks that were checked, so that the same ones are timed."""
        self._format, self._builds, self._workload, self._pools = format, builds, workload, pools
        self._kinds = {b.name: kind for b in builds if (kind := b.facts.type_named(format))}
        self._are_alike = len({kind.layout for kind in self._kinds.values()}) == 1

    def check(self) -> TypeCheck:
        teams = [self._builds] if self._are_alike else [[build] for build in self._builds]
        found: list[Findings] = []
        for team in teams:
            pool = pool_of(team[-1], self._kinds[team[-1].name])
            self._pools.update({build.name: pool for build in team})
        for team in teams:
            name = team[-1].name
            found.append(check_builds(team, self._format, self._pools[name], self._raced_cases(name)))
        return TypeCheck(
            self._format,
            found[-1].products,
            found[0].same_products if len(teams[0]) > 1 else None,
            {name: paths for each in found for name, paths in each.paths.items()},
            {name: own[:KEPT_FAILURES] for each in found for name, own in each.failures.items()},
            any(is_loose(build, self._kinds[build.name]) for build in self._builds),
        )

    def race(self, batch: int, track: Track, advance: Callable[[float], None]) -> Race | None:
        """None if a prompt has no matmul of this type."""
        parts = self._parts(batch)
        if not parts:
            return None
        in_cache = self._workload.in_cache
        slices = {name: self._slices(name, batch) for name in self._kinds}

        before_round = partial(refresh, self._builds, advance)

        def run(pace: Pace) -> Race:
            paths, sides = {}, []
            for build in self._builds:
                side, own = build.stage(slices[build.name], in_cache)
                paths[build.name] = tuple(each[0] for each in own)
                sides.append(side)
            between = Between() if in_cache else between_streamed_turns(sides, track.floor, track.threads)
            trial = trial_of(sides, track, pace, batch, replace(between, advance=before_round), whole=False)
            return Race(self._format, batch, batch, tuple(parts), paths, (trial,), in_cache)

        return confirmed(self._builds, track, run)

    @cached_property
    def _groups(self) -> Mapping[str, list[Group]]:
        if jobs := self._workload.jobs:
            return dict.fromkeys(self._kinds, weights.model_groups(jobs, self._format))
        block = lcm(*(kind.block_weights for kind in self._kinds.values()))
        return {
            name: weights.common_groups(kind, self._pools[name], block) for name, kind in self._kinds.items()
        }

    def _parts(self, batch: int) -> list[Part]:
        groups = weights.for_batch(self._groups[self._builds[-1].name], batch)
        return list(weights.parts_of(groups, batch, self._workload)) if groups else []

    def _slices(self, build: str, batch: int) -> list[list[Product]]:
        pairs = zip(weights.for_batch(self._groups[build], batch), self._parts(batch), strict=True)
        return [weights.products_of(group, part, batch) for group, part in pairs]

    def _raced_cases(self, build: str) -> Iterator[Case]:
        """A build may choose its kernel by the shape, so each one that is timed is checked."""
        for batch in self._workload.batches:
            seen = set()
            for part, (first, *_) in zip(self._parts(batch), self._slices(build, batch), strict=True):
                if (shape := (part.timed_rows, part.cols)) not in seen:
                    seen.add(shape)
                    name = f"{part.kind}, {shape[0]} rows, {shape[1]} columns, {batch} tokens"
                    yield Case(name, first.blocks, first.x)

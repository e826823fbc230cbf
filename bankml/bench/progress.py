"""Tells a bar or a caller how far a benchmark has come. It speaks only between timed passes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from bankml.bench.options import FULL
from bankml.bench.records import Section
from bankml.progress import Bar

Listener = Callable[[str, float], object]  # hears the stage and the share done; what it raises ends the run


class Progress:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._total, self._planned, self._share = 1.0, 0.0, 0.0

    def expect(self, races: Iterable[Section]) -> None:
        self._total = sum(FULL.budget_seconds[section] for section in races) or 1

    def stage(self, name: str) -> None:
        self._listener(name, self._share)

    def race(self, name: str, section: Section) -> Callable[[float], None]:
        """Starts the next race. The result takes the share of that race which is done."""
        start, span = self._planned, FULL.budget_seconds[section]
        self._planned += span

        def advance(share: float) -> None:
            self._share = min(1.0, (start + share * span) / self._total)
            self.stage(name)

        advance(0)
        return advance


@contextmanager
def following(progress: bool | Listener) -> Iterator[Progress]:
    shown = bool(progress) and not callable(progress)
    with Bar(total=1, disable=not shown, bar_format="{l_bar}{bar}| {elapsed}") as bar:

        def draw(stage: str, share: float) -> None:
            bar.n = share
            bar.set_description(stage)

        listener: Listener = progress if callable(progress) else draw
        yield Progress(listener)
        listener("Done", 1.0)


def on_threads(threads: int) -> str:
    return f"on {threads} thread{'s' * (threads > 1)}"

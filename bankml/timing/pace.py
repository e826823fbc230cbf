"""How many rounds a race gets, and when it may stop."""

import math
from dataclasses import dataclass

# From six rounds on, an interval assumes nothing of the shape of the noise.
FEWEST_ROUNDS = 6
# A race stops only at these counts. The sign test's intervals there hold the median all at once 95.5% of the
# time, so whatever decides among them, the one that is reported covers what it says.
LOOKS = (8, 14, 22, 34)


@dataclass(frozen=True)
class Pace:
    seconds: float = 0  # the time limit, which the fewest rounds may overrun
    precision: float | None = None  # the half-width at which it stops sooner, as a share
    rounds: int | None = None  # or exactly so many, however long they take
    cutoff_seconds: float = math.inf  # it takes too few rounds for an interval rather than pass this

    def fewest(self, round_seconds: float) -> int:
        """How many rounds it takes if they are at least this long, before it first thinks of stopping."""
        if self.rounds:
            return self.rounds
        if LOOKS[0] * round_seconds <= self.seconds:
            return LOOKS[0]
        return max(1, int(min(FEWEST_ROUNDS, max(self.cutoff_seconds, self.seconds) / round_seconds)))


def last_look(done: int, seconds_left: float, round_seconds: float) -> int:
    """The last of `LOOKS` that there is time to reach, or else `done`."""
    return max((n for n in LOOKS if 0 < (n - done) * round_seconds <= seconds_left), default=done)

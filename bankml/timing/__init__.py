"""The one runner. Contenders alternate in slices of milliseconds, so that drift falls on all alike."""

from bankml.timing.contender import Contender, Role, Sample
from bankml.timing.pace import Pace
from bankml.timing.rounds import Referee, interleave
from bankml.timing.turns import take_turn, workers_apart

__all__ = ["Contender", "Pace", "Referee", "Role", "Sample", "interleave", "take_turn", "workers_apart"]

"""Synthetic runs with seeded noise, for tests of what is done with runs."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from bankml import Run, cli
from support.bench import made_up_record

SAMPLES = Path(__file__).parents[1] / "samples"


def noisy_run(seed, slowdown=1.0, machine_slowdown=1.0, rounds=15, **changes):
    """`slowdown` falls on our kernels alone. Without one, ours takes 40 ms and ggml 80 ms."""
    rng, record = np.random.default_rng(seed), made_up_record()

    def retimed(entry):
        scale = machine_slowdown * (slowdown if entry.role == "ours" else 1)
        return replace(
            entry,
            pass_ns=tuple(
                round(entry.pass_ns[0] * scale * noise) for noise in rng.lognormal(0, 0.02, rounds)
            ),
            matmul_ns=entry.matmul_ns[:1] * rounds,
            preparation_ns=entry.preparation_ns[:1] * rounds,
        )

    races = tuple(replace(race, entries=tuple(map(retimed, race.entries))) for race in record.races)
    return Run(replace(record, **{"races": races, **changes}))


def command(capsys, *words, status=0):
    """Runs `bankml`, and returns what it printed on both streams."""
    returned = cli.main([str(word) for word in words])
    printed = "".join(capsys.readouterr())
    assert returned == status, printed
    return printed

"""A timeline small enough to work out by hand."""

from dataclasses import replace

from bankml.bench.records import Slice, Timeline, TimelineStep
from support.bench import made_up_whole_record

# Thread 1 takes no part in the norm, ends the first matmul early, and ends the second late.
TIMELINE = Timeline(
    median_of=3,
    steps=(
        TimelineStep("blk.0.ffn_norm", "norm", "fused"),
        TimelineStep("blk.0.ffn_gate", "matmul", "tuned"),
        TimelineStep("blk.0.ffn_up", "matmul", "tuned"),
        TimelineStep("sampler", "sampler", "default chain"),
    ),
    tracks=(
        (
            Slice(0, 0, 1000, 1, 0),
            Slice(1, 1000, 5000, 4, 0),
            Slice(2, 6000, 2000, 5, 1),
            Slice(3, 9500, 500, 0, 0),
        ),
        (Slice(1, 1250, 2750, 4, 0), Slice(2, 6100, 3400, 3, 0)),
    ),
)


def with_a_timeline(record, timeline=TIMELINE):
    token = made_up_whole_record().races[-1]
    entries = replace(token.entries[0], timeline=timeline), *token.entries[1:]
    return replace(record, races=(*record.races, replace(token, threads=2, entries=entries)))

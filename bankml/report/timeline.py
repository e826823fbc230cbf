"""A run's timelines as trace.json, in the Chrome trace format, which Perfetto opens."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bankml.bench.records import NOT_KEPT, TOKEN, RunRecord, Slice, Timeline
from bankml.outputs import Kind, json_in
from bankml.report.wording import counted

TRACE_FILE = "trace.json"
WAIT, IDLE = "wait", "idle"
_GENERATOR = "bankml"

Event = dict[str, Any]


def _is_ours(path: Path) -> bool:
    """Many profilers write a trace.json."""
    other = trace.get("otherData") if isinstance(trace := json_in(path), dict) else None
    return isinstance(other, dict) and other.get("generator") == _GENERATOR


TRACE = Kind("timeline", _is_ours)


def trace_json(record: RunRecord) -> bytes | None:
    """A process for each contender, and in it a track for each thread. None if the run has no timeline."""
    events: list[Event] = []
    traced = [(race, e, e.timeline) for race in record.section(TOKEN) for e in race.entries if e.timeline]
    notes = ", synthetic weights" * record.model.synthetic + ", INVALID RUN" * bool(record.invalid_reasons)
    for pid, (race, entry, timeline) in enumerate(traced, 1):
        name = f"{entry.label}: one token at depth {race.depth:,} on {counted(race.threads, 'thread')}{notes}"
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        events += _events(timeline, pid)
    about = {
        "generator": _GENERATOR,
        "model": record.model.name,
        "cpu": record.machine.cpu,
        "created": record.created,
        "invalid_reasons": record.invalid_reasons,
    }
    trace = {"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}
    return json.dumps(trace, separators=(",", ":")).encode() + b"\n" if traced else None


def _events(timeline: Timeline, pid: int) -> Iterator[Event]:
    ends, items = dict[int, tuple[int, int]](), Counter[int]()
    for thread, track in enumerate(timeline.tracks):
        for each in track:
            ends[each.step] = max(ends.get(each.step, (0, 0)), (each.start_ns + each.ns, thread))
            items[each.step] += each.items
    for thread, track in enumerate(timeline.tracks):
        place = {"pid": pid, "tid": 1000 * pid + thread}  # unique across processes, as a system's are
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": f"thread {thread}"}}
        for name, category, start, end, args in _spans(timeline, track, ends, items):
            if end > start or category not in (WAIT, IDLE):
                times = {"ts": start / 1000, "dur": (end - start) / 1000}  # the format counts microseconds
                yield {"ph": "X", "name": name, "cat": category, **place, **times, "args": args}


def _spans(
    timeline: Timeline, track: tuple[Slice, ...], ends: dict[int, tuple[int, int]], items: Counter[int]
) -> Iterator[tuple[str, str, int, int, dict[str, Any]]]:
    """End to end, over the whole token. `ends` has when each step ended, and on which thread."""
    now, token_ns = 0, max(ends.values(), default=(0, 0))[0]
    for each, following in zip(track, [*track[1:], None], strict=False):
        step, end = timeline.steps[each.step], each.start_ns + each.ns
        yield IDLE, IDLE, now, each.start_ns, {}
        share = {"items": each.items, "stolen": each.stolen, "of": items[each.step]} if each.items else {}
        args = {} if step.op == NOT_KEPT else {"kernel": step.kernel, **share}
        yield step.node, step.op, each.start_ns, end, args
        step_end, last = ends[each.step]
        now = following.start_ns if following and following.step == each.step + 1 else step_end
        now = min(now, following.start_ns) if following else now  # a later step may run beside this one
        yield WAIT, WAIT, end, now, {"after": step.node, "last_to_finish": f"thread {last}"}
    yield IDLE, IDLE, now, token_ns, {}

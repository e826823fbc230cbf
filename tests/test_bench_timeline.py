"""A token's timeline: what the pool records, what a run keeps, and trace.json."""

import json
import threading
import time
from dataclasses import replace
from itertools import pairwise

import numba
import numpy as np
import pytest

import bankml
from bankml import BankmlError, Run
from bankml.bench.records import NOT_KEPT, KernelCheck, Slice, parse_record, to_json
from bankml.bench.timeline import timeline_of
from bankml.model.graph import Node
from bankml.report.timeline import trace_json
from bankml_kernels.runtime.program import Program, Split, Step, tracing
from bankml_kernels.runtime.sharing import END, START, STOLEN, TAKEN
from bankml_kernels.simd.threads import nanoseconds
from support.bench import made_up_record
from support.timeline import TIMELINE, with_a_timeline

pytestmark = pytest.mark.usefixtures("small_floor")
TINY = "synthetic:tiny-qwen3:Q8_0"
_thread_id = numba.types.ExternalFunction("pthread_self", numba.int64())


@numba.njit
def sign(witness):
    """Each item says which thread ran it, and when."""
    for item in range(len(witness)):
        witness[item, 0], witness[item, 1] = _thread_id(), nanoseconds()
        while nanoseconds() < witness[item, 1] + 20_000:
            pass


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_pools_trace_agrees_with_what_the_items_saw(threads):
    witnesses = [np.zeros((items, 2), np.int64) for items in (300, 1, 77, 2, 150)]
    program = Program([Step(sign, (Split(witness),)) for witness in witnesses])
    with tracing() as traces:
        program.run(threads)
    ((marks, steps),) = [(trace.marks, trace.steps) for trace in traces]
    assert (len(marks), steps) == (threads, program.steps)
    for step, witness in enumerate(witnesses):
        mine = witness[:, 0] == threading.get_ident()
        start, end, taken, stolen = marks[0, step, [START, END, TAKEN, STOLEN]]
        dealt = -(-len(witness) // threads)  # the first shares get the odd items
        assert (taken, stolen) == (mine.sum(), mine[dealt:].sum())
        assert ((start <= witness[mine, 1]) & (witness[mine, 1] + 20_000 <= end)).all()
        counts = np.unique(witness[:, 0], return_counts=True)[1]
        assert sorted(filter(None, marks[:, step, TAKEN])) == sorted(counts)


def test_only_this_threads_programs_are_traced_and_only_meanwhile():
    program = Program([Step(sign, (Split(np.zeros((4, 2), np.int64)),)), Step(lambda: None, ())])
    with tracing() as traces:
        (other := threading.Thread(target=program.run, args=(2,))).start()
        other.join()
        before = time.monotonic_ns()
        program.run(2)
    native, python = (trace.marks.copy() for trace in traces)
    program.run(2)
    assert [trace.marks.tolist() for trace in traces] == [native.tolist(), python.tolist()]
    assert before < native[..., END].max() <= python[0, 0, START] <= python[0, 0, END]


def slices_in(trace):
    """For each thread's name: (name, start, end, args), in nanoseconds."""
    events = json.loads(trace)["traceEvents"]
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = {(pid, name): [] for (pid, _), name in names.items()}
    for e in (e for e in events if e["ph"] == "X"):
        span = round(1000 * e["ts"]), round(1000 * (e["ts"] + e["dur"]))
        tracks[e["pid"], names[e["pid"], e["tid"]]].append((e["name"], *span, e["args"]))
    return tracks


def test_a_trace_shows_who_waited_for_whom():
    tracks = slices_in(trace_json(with_a_timeline(made_up_record())))
    assert tracks[1, "thread 1"] == [
        ("idle", 0, 1250, {}),
        ("blk.0.ffn_gate", 1250, 4000, {"kernel": "tuned", "items": 4, "stolen": 0, "of": 8}),
        ("wait", 4000, 6100, {"after": "blk.0.ffn_gate", "last_to_finish": "thread 0"}),
        ("blk.0.ffn_up", 6100, 9500, {"kernel": "tuned", "items": 3, "stolen": 0, "of": 8}),
        ("idle", 9500, 10000, {}),
    ]
    assert tracks[1, "thread 0"][2:] == [
        ("blk.0.ffn_up", 6000, 8000, {"kernel": "tuned", "items": 5, "stolen": 1, "of": 8}),
        ("wait", 8000, 9500, {"after": "blk.0.ffn_up", "last_to_finish": "thread 1"}),
        ("sampler", 9500, 10000, {"kernel": "default chain"}),
    ]


def assert_end_to_end(tracks):
    """Perfetto moves a slice that overlaps another off its thread's track."""
    for track in tracks:
        assert track[0][1] == 0
        assert all(a[1] <= a[2] == b[1] for a, b in pairwise(track))
    assert len({track[-1][2] for track in tracks}) == 1


@pytest.mark.slow
def test_a_run_exports_every_node_of_each_contender_and_a_stored_run_does_again(tmp_path):
    run = bankml.benchmark(TINY, [1, 2], True, progress=False, only="token", depth=[0, 40], rounds=1)
    traced = [(r.threads, r.depth, e.label) for r in run.record.races for e in r.entries if e.timeline]
    assert traced == [(2, 40, "fast"), (2, 40, "exact")]
    run.export(tmp_path)
    trace = (tmp_path / "trace.json").read_bytes()
    assert trace_json(Run.load(tmp_path).record) == trace
    assert b"fast: one token at depth 40 on 2 threads, synthetic weights" in trace
    tracks = slices_in(trace)
    for pid, kernels in (1, "fast"), (2, "exact"):
        assert_end_to_end(own := [tracks[pid, "thread 0"], tracks[pid, "thread 1"]])
        nodes = bankml.load(TINY, kernels=kernels, threads=2).session().pass_of(1).nodes
        work = sorted((s for track in own for s in track if "items" in s[3]), key=lambda s: s[1])
        assert list(dict.fromkeys((s[0], s[3]["kernel"]) for s in work)) == [
            (n.name, n.kernel) for n in nodes
        ]


@pytest.mark.slow
def test_the_middle_of_a_long_timeline_is_left_out_and_marked():
    session = bankml.load(TINY, threads=2).session()
    whole, cut = (timeline_of(session, np.argmax, 5, 0, most) for most in (10**6, 24))
    assert sum(map(len, cut.tracks)) <= 24 < sum(map(len, whole.tracks))
    (gap,) = (place for place, step in enumerate(cut.steps) if step.op == NOT_KEPT)
    tail = len(cut.steps) - gap - 1
    assert min(gap, tail) >= 5
    assert (cut.steps[:gap], cut.steps[-tail:]) == (whole.steps[:gap], whole.steps[-tail:])
    assert cut.steps[gap].node == f"{len(whole.steps) - gap - tail} steps not kept"
    assert_end_to_end(slices_in(trace_json(with_a_timeline(made_up_record(), cut))).values())


@pytest.mark.slow
def test_a_program_that_a_python_kernel_runs_is_part_of_its_slice():
    inner = Program([Step(sign, (Split(np.zeros((3, 2), np.int64)),))])
    session = bankml.load(TINY, threads=2).session()
    plain, forward = timeline_of(session, np.argmax, 5, 0, 10**6), session.pass_of(1)
    step = Step(lambda: inner.run(2), ())
    forward.nodes.append(Node("mine", "norm", "in Python", (step,), None))
    forward._programs.append((Program([step]), False))
    timeline = timeline_of(session, np.argmax, 5, 0, 10**6)
    assert timeline.steps == (*plain.steps[:-2], ("mine", "norm", "in Python"), *plain.steps[-2:])
    assert [timeline.steps[each.step].node for each in timeline.tracks[0][-3:]] == [
        "mine",
        "Python",
        "sampler",
    ]
    assert timeline.tracks[0][-3].ns >= 40_000  # the three items wait 20,000 each


def test_a_wrong_contender_has_no_trace_and_an_invalid_run_says_so():
    record = with_a_timeline(made_up_record())
    failed = KernelCheck("Q8_0", "tuned", False, ("It is wrong",), 1, ("fast",))
    assert trace_json(replace(record, checks=(failed,))) is None
    assert b"INVALID" not in trace_json(record)
    assert b"INVALID" in trace_json(replace(record, invalid_reasons=("It was disturbed",)))


def test_an_earlier_runs_trace_is_removed_and_another_profilers_is_not(tmp_path):
    path = tmp_path / "trace.json"
    path.write_bytes(trace_json(with_a_timeline(made_up_record())))
    Run(made_up_record()).export(tmp_path)
    assert not path.exists()
    path.write_text('{"traceEvents": [], "displayTimeUnit": "ns", "otherData": {"version": "mine"}}')
    with pytest.raises(BankmlError, match="not a timeline that bankml wrote"):
        Run(made_up_record()).export(tmp_path)


def test_a_damaged_timeline_is_refused():
    damaged = replace(TIMELINE, tracks=((Slice(4, 0, 1, 1, 0),),))
    with pytest.raises(BankmlError, match="names a step that it lacks"):
        parse_record(to_json(with_a_timeline(made_up_record(), damaged)).decode(), "run.json")

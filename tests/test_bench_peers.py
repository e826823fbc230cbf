"""Peers: the real llama-bench, and scripts that act as forks with other options and faults."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

import bankml
from bankml import BankmlError, cli
from bankml.bench import machine, peers
from bankml.bench.peer_turns import PeerTurns
from bankml.bench.peers import PeerSample, peers_of
from bankml.bench.records import to_json

pytestmark = pytest.mark.usefixtures("small_floor")
TINY = "synthetic:tiny-qwen3:Q8_0"
FORK = """\
import json, os, sys
words = sys.argv[1:]
if words == ["--help"]:
    sys.exit(print({options!r}))
with open(__file__ + ".log", "a") as log:
    print(json.dumps([words, len(os.sched_getaffinity(0))]), file=log)
given = dict(zip(words, words[1:]))
decoded = int(given.get("-gp", given["-n"]).split(",")[-1])
result = {{"build_commit": "abc", "n_threads": int(given["-t"]), "n_gen": decoded}}
result["samples_ns"] = [9_000_000, 2_000_000][-int(given["-r"]):]
{fault}
print("[\\n==== repacked {{2}} tensors", json.dumps(result, indent=2), "]")
"""


def fork(folder, options="-gp <pp,tg>", fault="", name="llama-bench"):
    path = folder / name
    path.write_text(f"#!{sys.executable} -S\n{FORK.format(options=options, fault=fault)}")
    path.chmod(0o755)
    return path


def launches(program):
    return [json.loads(line) for line in Path(f"{program}.log").read_text().splitlines()]


def race(*specs, threads=1):
    lengths = {"prompt": 8, "decode": 4, "rounds": 2}
    return bankml.benchmark(TINY, threads, True, "fast", False, only="end-to-end", peers=specs, **lengths)


@pytest.mark.slow
def test_the_real_llama_bench_races_at_our_depth(llama_bench, tmp_path):
    words = ["--threads", "1", "--only", "end-to-end", "--kernels", "fast", "--prompt", "8", "--decode", "4"]
    words += ["--peer", f"real={shlex.quote(str(llama_bench))} -fa 1", "--rounds", "2"]
    assert cli.main(["bench", TINY, *words, "--out", str(tmp_path)]) == 0
    run = bankml.Run.load(tmp_path)
    rows = run.end_to_end.query("contender == 'real'")
    assert list(rows[["depth", "tokens", "rounds"]].itertuples(index=False)) == [(0, 8, 2), (8, 4, 2)]
    assert rows["kernels"].str.endswith(" -fa 1").all()
    assert "fast against it" in run.verdict
    assert "/" not in json.dumps([e.kernels for race in run.record.races for e in race.entries])


def test_the_real_llama_bench_says_when_it_cannot_load_a_file(llama_bench, tmp_path):
    (model := tmp_path / "a, b" / "new.gguf").parent.mkdir()
    model.write_bytes(b"GGUF")
    with pytest.raises(BankmlError, match=r"status 1 and said: .*failed to load model 'new.gguf'"):
        peers_of(llama_bench, ())[0].prefill(model, 1, 8)


@pytest.mark.slow
def test_forks_match_our_depth_or_are_marked_and_a_failure_is_not_fatal(tmp_path):
    (folder := tmp_path / "my forks").mkdir()
    deep, shallow = fork(folder, name="deep"), fork(folder, "-pg <pp,tg>", name="shallow")
    broken = fork(folder, fault="sys.exit(f'error: {__file__} lacks /opt/x/y.so')", name="broken")
    run = race(f"ik={shlex.quote(str(deep))} -rtr 1 --log '{folder}/log'", shallow, broken, threads=2)
    rows = run.end_to_end.query("role == 'peer'")
    assert list(rows[["contender", "depth", "ms", "kernels"]].itertuples(index=False)) == [
        ("ik", 0, 2, "abc -rtr 1 --log log"),
        ("peer", 0, 2, "abc"),
        ("ik", 8, 2, "abc -rtr 1 --log log"),
        ("peer", 0, 2, "abc"),
    ]
    assert "peer, from an empty cache 2,000" in " ".join(run.verdict.split())
    assert "peer (2): in end-to-end prefill, it exited with status 1 and said: error: broken lacks y.so." in (
        run.verdict
    )
    assert len(launches(broken)) == 1
    assert "8,4" in launches(deep)[-1][0]
    assert {cpus for _, cpus in launches(deep)} == {len(os.sched_getaffinity(0))}
    assert b"forks" not in to_json(run.record)
    assert bankml.Run.load(run.export(tmp_path / "report").parent) == run


@pytest.mark.slow
def test_a_peer_that_would_push_llama_cpp_out_of_memory_is_left_out(tmp_path, monkeypatch):
    free = iter([10**11, 10**6])  # before anything is loaded, and after
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: next(free))
    assert "peer: its copy of the model would push" in race(fork(tmp_path)).verdict


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("sys.exit()", "printed 0 results"),
        ("print(json.dumps(result))", "printed 2 results"),
        ("result['samples_ns'] = []", "not in llama-bench's JSON form"),
        ("sys.exit(print(json.dumps(result)[:-9]))", "not in llama-bench's JSON form"),
        ("result['n_threads'] = 9", "changed the number of threads"),
        ("result['n_depth'] = 512", "changed the prompt or the depth"),
        ("result['n_prompt'] = 9", "changed the prompt or the depth"),
        ("result['samples_ts'] = [(8 + 4) / 0.002]", "did not time the 4 tokens"),
        ("os.kill(os.getpid(), 9)", "status -9"),
    ],
)
def test_a_peer_that_misbehaves_gets_no_speed(tmp_path, fault, message):
    with pytest.raises(BankmlError, match=message):
        peers_of(fork(tmp_path, fault=fault), ())[0].decode(tmp_path / "m.gguf", 1, 4, 8)


def test_a_peer_with_ik_llama_cpps_fields_is_read_and_its_gpu_build_is_named(tmp_path):
    fields = "result |= dict(n_prompt=8, samples_ts=[2000], test='tg4@pp8', cuda=True, blas=False)"
    (peer,) = peers_of(fork(tmp_path, fault=fields), ())
    assert peer.decode(tmp_path / "m.gguf", 1, 4, 8) == PeerSample(2_000_000, 8, "abc (CUDA)")


def test_a_peer_that_hangs_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "MAX_LAUNCH_SECONDS", 0.2)
    with pytest.raises(BankmlError, match="still running"):
        peers_of(fork(tmp_path, fault="import time; time.sleep(600)"), ())[0].prefill(tmp_path / "m", 1, 8)


def test_a_slow_peer_stops_before_the_race_does(tmp_path):
    turns = PeerTurns(peers_of(fork(tmp_path), ()), lambda peer: PeerSample(5, 8, "abc"), lambda seconds: 3)
    for _ in range(9):
        turns.take()
    assert [entry.pass_ns for entry in turns.entries(1, 8)] == [(5, 5, 5)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peers": "no/such/llama-bench -rtr 1"}, "'no/such/llama-bench' is not a program"),
        ({"peers": [""]}, "not a program"),
        ({"peers": "a 'b"}, "cannot read the peer"),
        ({"peers": [3]}, "peers must be"),
        ({"peers": sys.executable, "only": "token"}, "end-to-end section"),
    ],
)
def test_a_bad_peer_is_refused_before_the_model_is_opened(options, message):
    with pytest.raises(BankmlError, match=message):
        bankml.benchmark("missing.gguf", **options)

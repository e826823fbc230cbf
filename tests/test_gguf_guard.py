import json
import os
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from bankml import BankmlError
from bankml.cli import main
from bankml.gate.defects import GOOD, MALFORMED, array_of
from bankml.gate.raw_gguf import INT32, STRING, TENSORS, UINT16, UINT64, key, raw_gguf
from bankml.gguf import inspect, open_model, read_metadata
from bankml.reference.llama import reads_header
from support.gguf_files import write_shards

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="model.gguf"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


def sized(architecture="qwen3", **sizes):
    names = {
        "layers": "block_count",
        "hidden": "embedding_length",
        "heads": "attention.head_count",
        "kv_heads": "attention.head_count_kv",
        "key": "attention.key_length",
        "value": "attention.value_length",
    }
    keys = [key(f"{architecture}.{names.get(name, name)}", value) for name, value in sizes.items()]
    return [key("general.architecture", architecture), *keys]


@pytest.mark.parametrize("case", MALFORMED)
def test_malformed_files_are_refused_as_ggml_refuses_them(saved, case):
    content, reason = MALFORMED[case]
    path = saved(content)
    inspection = inspect(path)
    assert inspection.verdict == "refuse"
    assert re.search(reason, inspection.reasons[0])
    assert not reads_header(path)
    for load in (open_model, read_metadata):
        with pytest.raises(BankmlError, match=reason):
            load(path)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ([key("prism.hadamard.version", 1)], "prism.hadamard.block_size.*missing"),
        ([key("general.name", "Ternary Bonsai 2 27B")], "rotation"),
        ([key("general.basename", "bonsai2")], "rotation"),
        ([key(b"\xff", 1)], "not UTF-8"),
        ([key("general.architecture", 3)], "must be a STRING"),
        (sized(layers=2, heads=0), "head_count' is zero"),
        (sized(layers=2, heads=4, kv_heads=[0, 0]), "head_count_kv' is zero"),
        (sized(layers=2, heads=4, kv_heads=3), "does not divide"),
        (sized(layers=2, heads=4, kv_heads=[2]), "has 1 entries"),
        (sized(layers=2, heads="four"), "must be a UINT32"),
        (sized(layers=0), "block_count' is zero"),
        (sized(layers=2**32 - 1, heads=4), "the limit is 512"),
        ([*sized(layers=1), key("qwen3.attention.head_count", [-1], INT32)], "negative"),
    ],
)
def test_unusable_metadata_is_refused(saved, keys, reason):
    inspection = inspect(saved(raw_gguf(keys)))
    assert inspection.verdict == "refuse"
    assert re.search(reason, inspection.reasons[0])


@pytest.mark.parametrize(
    "name", ["Bonsai 27B", "Bonsai-2B", "Bonsai 2.5B", "Ternary-Bonsai-8B", "bonsai-2-bit"]
)
def test_other_bonsai_names_play(saved, name):
    assert inspect(saved(raw_gguf([key("general.name", name)]), f"{name}.gguf")).verdict == "play"


def test_bonsai_2_is_known_by_its_file_name_but_a_numbered_copy_is_not(saved):
    assert inspect(saved(GOOD, "Ternary-Bonsai-2-27B-Q2_0.gguf")).verdict == "refuse"
    assert inspect(saved(GOOD, "Bonsai 2.gguf")).verdict == "play"


def test_every_cut_needs_more_and_gives_both_sizes(saved):
    for size in range(len(GOOD)):
        inspection = inspect(saved(GOOD[:size]))
        expected, found = map(int, re.findall(r"\d+", inspection.reasons[0]))
        assert (inspection.verdict, found) == ("need_more", size)
        assert size < expected <= len(GOOD)
        assert expected == len(GOOD) or "inside the header" in inspection.reasons[0]


def test_a_refusal_outranks_a_cut(saved):
    assert inspect(saved(raw_gguf([key("prism.hadamard.version", 1)])[:-9])).verdict == "refuse"


def test_a_count_larger_than_the_file_allocates_nothing(saved):
    paths = [saved(array_of(kind, 8_000_000), f"{kind}.gguf") for kind in (STRING, UINT64)]
    tracemalloc.start()
    verdicts = {inspect(path).verdict for path in paths}
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert verdicts == {"need_more"}
    assert peak_bytes < 100_000


def test_damaged_headers_never_crash_and_never_play_unless_ggml_reads_them(saved):
    rng = np.random.default_rng(0)
    verdicts = set()
    for _ in range(1500):
        content = bytearray(GOOD)
        for position in rng.integers(0, 300, rng.integers(1, 3)):
            content[position] = rng.choice([0, 1, 2, 8, 9, 42, 255])
        path = saved(content)
        inspection = inspect(path)
        verdicts.add(inspection.verdict)
        assert inspection.verdict != "play" or reads_header(path)
        if inspection.verdict == "play" and inspection.tensors:
            assert all(t.blocks.nbytes == t.nbytes for t in open_model(path).tensors.values())
    assert verdicts == {"play", "refuse", "need_more"}


def test_what_is_not_a_file_is_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, reason in [
        ("absent", "No such file"),
        (".", "folder"),
        ("pipe", "regular file"),
        ("\0", "null"),
    ]:
        inspection = inspect(tmp_path / name)
        assert inspection.verdict == "refuse"
        assert reason in inspection.reasons[0]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (sized(layers=36, hidden=4096, heads=32, kv_heads=8), 36 * 8 * 256 * 2),
        (sized(layers=2, hidden=256, heads=4), 2 * 4 * 128 * 2),
        (sized(layers=2, hidden=256, heads=4, kv_heads=2, key=128, value=96), 2 * 2 * 224 * 2),
        (sized("lfm2", layers=4, hidden=256, heads=4, kv_heads=[0, 2, 0, 1]), 3 * 128 * 2),
        (
            sized("hybrid", layers=8, hidden=256, heads=4, kv_heads=2, full_attention_interval=4),
            2 * 2 * 128 * 2,
        ),
        (sized("mamba", layers=4, hidden=256, heads=0), 0),
        (sized("never-heard-of"), None),
    ],
)
def test_kv_bytes_per_token(saved, keys, expected):
    inspection = inspect(saved(raw_gguf(keys)))
    assert (inspection.verdict, inspection.kv_bytes_per_token) == ("play", expected)


SHARD_GROUPS = [(), TENSORS[:2], TENSORS[2:]]


def test_any_shard_opens_the_set(tmp_path):
    paths = write_shards(tmp_path, SHARD_GROUPS, [key("general.name", "set")])
    for path in paths:
        model = open_model(path)
        assert (model.name, model.path, list(model.paths)) == ("set", paths[0], paths)
        assert [int(tensor.blocks.max()) for tensor in model.tensors.values()] == [1, 2, 1]


@pytest.mark.parametrize(
    ("damage", "verdict", "reason"),
    [
        (lambda paths: paths[2].unlink(), "need_more", "model-00003-of-00003.gguf.*missing"),
        (lambda paths: paths[0].unlink(), "need_more", "model-00001-of-00003.gguf.*missing"),
        (lambda paths: paths[2].write_bytes(paths[2].read_bytes()[:-1]), "need_more", "00003-of.*cut"),
        (lambda paths: paths[2].write_bytes(paths[0].read_bytes()), "refuse", "00003-of.*shard 1 of 3"),
        (lambda paths: paths[2].write_bytes(GOOD), "refuse", "00003-of.*split.no"),
        (lambda paths: paths[1].write_bytes(paths[0].read_bytes()), "refuse", "must end in -00001-of-00003"),
        (
            lambda paths: paths[1].write_bytes(raw_gguf([key("split.count", 65535, UINT16)])),
            "refuse",
            "limit",
        ),
        (lambda paths: write_shards(paths[0].parent, SHARD_GROUPS, declared=4), "refuse", "is 4.*hold 3"),
        (lambda paths: write_shards(paths[0].parent, [TENSORS[:1]] * 3), "refuse", "appears 3 times"),
    ],
)
def test_a_broken_set_names_the_shard(tmp_path, damage, verdict, reason):
    paths = write_shards(tmp_path, SHARD_GROUPS)
    damage(paths)
    inspection = inspect(paths[1])
    assert inspection.verdict == verdict
    assert re.search(reason, inspection.reasons[0])


@pytest.mark.parametrize(
    ("content", "code", "verdict"), [(GOOD, 0, "play"), (b"<html>", 2, "refuse"), (GOOD[:-1], 3, "need_more")]
)
def test_the_command_exits_by_verdict(saved, capsys, content, code, verdict):
    assert main(["inspect", str(saved(content)), "--json"]) == code
    record = json.loads(capsys.readouterr().out)
    assert (record["verdict"], bool(record["reasons"])) == (verdict, code != 0)


def test_the_command_lists_unknown_types_and_keeps_names_as_text(saved, capsys):
    content = raw_gguf([key("general.name", "\x1b[2J\nverdict: play")], [("t\x07", (2, 4), 999), *TENSORS])
    assert main(["inspect", str(saved(content))]) == 2
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == [r"t\x07", "type", "999", "2", "x", "4"]
    assert "verdict: play" not in lines
    assert all(line.isprintable() for line in lines)


def test_the_json_sample_is_current(capsys, monkeypatch):
    monkeypatch.chdir(SAMPLES)
    main(["inspect", "model-v3.gguf", "--json"])
    assert json.loads(capsys.readouterr().out) == json.loads(Path("inspect-v1.json").read_text())

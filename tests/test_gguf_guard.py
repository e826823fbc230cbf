import json
import os
import re
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from bankml import BankmlError
from bankml.cli import main
from bankml.gguf import inspect, open_model, read_metadata
from support.gguf_files import (
    ARRAY,
    F32,
    FLOAT32,
    INT32,
    Q2_0,
    Q8_0,
    STRING,
    TENSORS,
    UINT16,
    UINT32,
    UINT64,
    ggml_reads_header,
    key,
    raw_gguf,
    string,
    write_shards,
)

SAMPLES = Path(__file__).parent / "samples"
GOOD = raw_gguf([key("general.name", "good"), key("words", ["a", "bc", ""], STRING), key("numbers", [1, 2])])
EARLY_TERNARY = {Q2_0: (128, 34)}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="model.gguf"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


def counts(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + bytes(64)


def array_of(kind, count):
    return raw_gguf([string("k") + struct.pack("<IIQ", ARRAY, kind, count)])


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


MALFORMED = {
    "html": (b"\xef\xbb\xbf\r\n<!DOCTYPE HTML><title>Not found</title>", "HTML page"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "safetensors": (struct.pack("<Q", 9) + b'{"a": {}}', "safetensors"),
    "short": (b"no", "not a GGUF file"),
    "big-endian": (b"GGUF" + struct.pack(">I", 3) + GOOD[8:], "big-endian"),
    **{f"version {n}": (raw_gguf(version=n), f"version {n} is not") for n in (0, 1, 4)},
    "alignment 0": (raw_gguf([key("general.alignment", 0)]), "power of two, not 0"),
    "alignment 3": (raw_gguf([key("general.alignment", 3)]), "power of two, not 3"),
    "alignment 24": (raw_gguf([key("general.alignment", 24)], alignment=24), "power of two"),
    "alignment text": (raw_gguf([key("general.alignment", "32")]), "integer, not STRING"),
    "alignment float": (raw_gguf([key("general.alignment", 32.0, FLOAT32)]), "integer, not FLOAT32"),
    "alignment wide": (raw_gguf([key("general.alignment", 32, UINT64)]), "integer, not UINT64"),
    "2^60 tensors": (counts(2**60, 0), f"tensor count is {2**60}"),
    "2^60 keys": (counts(0, 2**60), f"key count is {2**60}"),
    "2^60 strings": (array_of(STRING, 2**60), f"'k' is {2**60}"),
    "2^60 numbers": (array_of(UINT32, 2**60), f"'k' is {2**60}"),
    "2^60 bytes": (raw_gguf([string("k") + struct.pack("<IQ", STRING, 2**60)]), f"'k' is {2**60}"),
    "2^60 bytes in a token": (
        raw_gguf([key("k", ["a"], STRING)[:-9] + struct.pack("<Q", 2**60)]),
        "the limit",
    ),
    "nested array": (array_of(ARRAY, 1), "array of arrays"),
    "value type": (raw_gguf([string("k") + struct.pack("<I", 99)]), "unknown value type 99"),
    "empty key": (raw_gguf([key("", 1)]), "key is empty"),
    "repeated key": (raw_gguf([key("k", 1), key("k", 2)]), "'k' appears twice"),
    "repeated tensor": (raw_gguf(tensors=TENSORS[:1] * 2), "'a.weight' appears 2 times"),
    "long name": (raw_gguf(tensors=[("n" * 64, (1,), F32)]), "tensor name is 64"),
    "five dimensions": (raw_gguf(tensors=[("t", (1,) * 5, F32)]), "dimensions of tensor 't' is 5"),
    "vast shape": (raw_gguf(tensors=[("t", (2**40, 2**40), F32)]), "'t' has the impossible shape"),
    "negative extent": (raw_gguf(tensors=[("t", (0, 2**64 - 1), F32)]), "'t' has the impossible shape"),
    "ragged row": (raw_gguf(tensors=[("t", (2, 48), Q8_0)]), "'t' has rows of 48"),
    "overlap": (raw_gguf(offsets=[0, 32, 800]), "'b.weight' overlaps 'a.weight'"),
    "misaligned": (raw_gguf(offsets=[0, 576, 780]), "'c.weight' is not aligned"),
    "gap": (raw_gguf(offsets=[0, 576, 832]) + bytes(64), "'c.weight' is out of order or follows a gap"),
    "early ternary": (raw_gguf(blocks=EARLY_TERNARY), "34 bytes per 128 weights.*g64"),
    **{
        f"type {n}": (raw_gguf(tensors=[("t", (4,), n)]), f"tensor 't' has type {n}, which {advice}")
        for n, advice in [
            (142, "belongs to a fork"),
            (143, "belongs to a fork"),
            (31, "ggml has"),
            (999, "is unk"),
        ]
    },
}


@pytest.mark.parametrize("case", MALFORMED)
def test_malformed_files_are_refused_as_ggml_refuses_them(saved, case):
    content, reason = MALFORMED[case]
    path = saved(content)
    inspection = inspect(path)
    assert inspection.verdict == "refuse"
    assert re.search(reason, inspection.reasons[0])
    assert not ggml_reads_header(path)
    for load in (open_model, read_metadata):
        with pytest.raises(BankmlError, match=reason):
            load(path)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ([key("prism.hadamard.version", 1)], "prism.hadamard.version.*rotation"),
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


def test_early_ternary_is_recognised_when_cut_or_last(saved):
    for content in (
        raw_gguf(blocks=EARLY_TERNARY)[:-300],
        raw_gguf(tensors=TENSORS[::-1], blocks=EARLY_TERNARY),
    ):
        assert "g64" in inspect(saved(content)).reasons[0]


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
        assert inspection.verdict != "play" or ggml_reads_header(path)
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
    content = raw_gguf([key("general.name", "\x1b[2J\nverdict: play")], [("t\x07", (2, 4), 142), *TENSORS])
    assert main(["inspect", str(saved(content))]) == 2
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == [r"t\x07", "type", "142", "2", "x", "4"]
    assert "verdict: play" not in lines
    assert all(line.isprintable() for line in lines)


def test_the_json_sample_is_current(capsys, monkeypatch):
    monkeypatch.chdir(SAMPLES)
    main(["inspect", "model-v3.gguf", "--json"])
    assert json.loads(capsys.readouterr().out) == json.loads(Path("inspect-v1.json").read_text())

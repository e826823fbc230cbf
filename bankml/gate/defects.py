"""Small GGUF files, each with one known defect."""

import struct

from bankml.gate.raw_gguf import (
    ARRAY,
    F32,
    FLOAT32,
    Q8_0,
    STRING,
    TENSORS,
    UINT32,
    UINT64,
    key,
    raw_gguf,
    string,
)

GOOD = raw_gguf([key("general.name", "good"), key("words", ["a", "bc", ""], STRING), key("numbers", [1, 2])])


def _counts(tensors: int, keys: int) -> bytes:
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + bytes(64)


def array_of(kind: int, count: int) -> bytes:
    return raw_gguf([string("k") + struct.pack("<IIQ", ARRAY, kind, count)])


# Each file, and a pattern for the reason that it is refused. ggml refuses all of these too.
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
    "2^60 tensors": (_counts(2**60, 0), f"tensor count is {2**60}"),
    "2^60 keys": (_counts(0, 2**60), f"key count is {2**60}"),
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
    **{
        f"type {n}": (raw_gguf(tensors=[("t", (4,), n)]), f"tensor 't' has type {n}, which {advice}")
        for n, advice in [
            (31, "ggml has"),
            (999, "is unk"),
        ]
    },
}

# ggml reads these headers. One lacks some keys of its rotation, and the other all of them.
ROTATED = {
    "hadamard": (raw_gguf([key("prism.hadamard.version", 1)]), "prism.hadamard.block_size"),
    "bonsai 2": (raw_gguf([key("general.name", "Ternary Bonsai 2 27B")]), "rotation"),
}

SOUND = {
    "plain": GOOD,
    "version 2": raw_gguf(version=2),
    "alignment 64": raw_gguf([key("general.alignment", 64)], alignment=64),
    "no tensors": raw_gguf([key("general.name", "empty")], ()),
    "bonsai 27B": raw_gguf([key("general.name", "Bonsai 27B")]),
}

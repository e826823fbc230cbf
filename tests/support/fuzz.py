"""`python fuzz.py SOURCE FIRST_SEED COUNT FOLDER`: damaged headers, from the guard to a reply, under caps."""

import faulthandler
import json
import resource
import struct
import sys
from collections import Counter
from pathlib import Path
from random import Random

import psutil

import bankml
from bankml.bench.workload import token_workload
from bankml.gguf import guard, open_model, resolve_source
from bankml.gguf.header import parse_header

SPARE_BYTES, CASE_SECONDS = 1 << 30, 120  # a new head size is compiled
EDGES = [0, 1, 2, 3, 7, 8, 31, 32, 33, 63, 64, 96, 255, 256, 1000, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1]
FLOATS = [0.0, -1.0, 1e-45, 1e38, float("inf"), float("nan")]


def damaged(content, header, rng):
    """Mostly just after a key or a tensor's name, where the types, sizes and offsets are."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        name = rng.choice(
            rng.choice([[*header.metadata], [*header.metadata], [t.name for t in header.tensors]])
        )
        end = max(0, content.find(struct.pack("<Q", len(name)) + name.encode())) + 8 + len(name)
        at = rng.choice(
            [end + 4] * 4 + [end, end - 1, end + 4 * rng.randrange(9), rng.randrange(header.data_start)]
        )
        word = rng.choice(
            [struct.pack("<I", rng.choice(EDGES))] * 3
            + [struct.pack("<f", rng.choice(FLOATS)), rng.randbytes(1)]
        )
        content[at : at + len(word)] = word
    return content[: rng.randrange(len(content))] if rng.random() < 0.05 else content


def use(path):
    if (verdict := guard.inspect(path).verdict) != "play":
        return verdict
    try:
        token_workload(open_model(path))
        bankml.load(path, threads=1).chat([{"role": "user", "content": "Hello"}], max_tokens=2, seed=0)
    except bankml.BankmlError:
        return "refused later"
    return "ran"


if __name__ == "__main__":
    source, first, count, folder = sys.argv[1:]
    use(original := resolve_source(source, progress=False))
    limit = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    content, outcomes = original.read_bytes(), Counter()
    header = parse_header(content)
    for seed in range(int(first), int(first) + int(count)):
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
        print(f"seed {seed}", file=sys.stderr)
        (path := Path(folder, f"{seed}.gguf")).write_bytes(damaged(content, header, Random(seed)))
        outcomes[use(path)] += 1
        path.unlink()
    print(json.dumps(outcomes))

"""Small models written by the gguf package, and a run of made-up samples whose answers are known."""

from dataclasses import replace

import gguf
import numpy as np

from bankml.bench import records as r

MS = 10**6


def write_model(path, tensors, architecture="novel", name="test", header=()):
    """`tensors` maps a name to (shape, format); `header` holds whole numbers under the architecture."""
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, architecture)
    writer.add_name(name)
    for key, value in dict(header).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    for tensor, (shape, format) in tensors.items():
        type_ = gguf.GGMLQuantizationType[format]
        values = rng.standard_normal(shape).astype(np.float32)
        data = values.astype(np.int32) if format == "I32" else gguf.quantize(values, type_)
        writer.add_tensor(tensor, data, raw_dtype=type_)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _steady(label, role, kernel, matmul_ms, preparation_ms=None, extra_ms=1):
    """Five rounds, in which the whole machine runs at different speeds."""
    speeds = (1.0, 1.5, 0.9, 1.1, 0.8)

    def steps(each_ms):
        return tuple(tuple(round(ms * MS * speed) for ms in each_ms) for speed in speeds)

    total_ms = sum(matmul_ms) + sum(preparation_ms or ()) + extra_ms
    return r.Entry(
        label,
        role,
        {"Q8_0": kernel},
        bytes_read=400 * MS,
        pass_ns=tuple(round(total_ms * MS * speed) for speed in speeds),
        matmul_ns=steps(matmul_ms),
        preparation_ns=steps(preparation_ms) if preparation_ms else (),
        agreement=(r.Agreement(7, 10, 1e-6),) * 3 if role == "ours" else (),
    )


def made_up_record(name="made up", kind="ffn_up", fast_ms=(9, 9, 18), floor_ms=10, in_cache_gb_per_s=15):
    """400 MB a token. By default ours takes 40 ms, ggml 80 ms and the floor 20 ms."""
    matmuls = tuple(
        r.Matmul(f"{kind}{layer}", kind, layer, "Q8_0", 10, 32, mb * MS, mb * MS // 25, number)
        for number, (kind, layer, mb) in enumerate([(kind, 0, 100), (kind, 1, 100), ("output", None, 200)])
    )
    calm = r.Conditions(10.0, 0.0, 0.0, 0.5, None, None)
    entries = (
        _steady("fast", "ours", "tuned", fast_ms, (1, 1, 1)),
        _steady("ggml", "ggml", "plain", (20, 20, 39)),
        r.Entry("slow read", "floor", {}, 200 * MS, (4 * floor_ms * MS,) * 5),
        r.Entry("good read", "floor", {}, 200 * MS, (floor_ms * MS,) * 5),
    )
    decode = r.Race("decode", 2, 1, (0, 1, 2), 400 * MS, 16 * MS, False, entries, calm)
    cached = tuple(
        r.Entry(e.label, e.role, e.kernels, 4 * MS, (round(4 * MS / rate),) * 5, repeats=4)
        for e, rate in zip(entries, (in_cache_gb_per_s, 6), strict=False)
    )
    ceiling = replace(decode, section="ceiling", matmuls=(0,), nbytes=MS, in_cache=True, entries=cached)
    return r.RunRecord(
        version=1,
        created="2026-01-01T00:00:00+00:00",
        quick=False,
        seconds=20.0,
        invalid_reasons=(),
        model=r.Model(name, name, False, "0" * 64, "Q8_0", matmuls, (r.LeftOut(name, 4, "a vector"),), ()),
        machine=r.Machine("A CPU", "Linux x86_64", 2, 2, (0, 1), 2**33, 2**19, 2**25, None, "madvise"),
        software=r.Software({"bankml": "0"}, "1" * 64, ("avx2",), ("AVX2",), {}),
        checks=(r.KernelCheck("Q8_0", "tuned", True, (), 9),),
        races=(decode, ceiling),
    )


def made_up_whole_record():
    """A token takes us 50 ms, llama.cpp 100 ms, a peer 62.5 ms and the floor 20 ms. The prompt ran once."""
    record, speeds = made_up_record(), (1.0, 1.5, 0.9, 1.1, 0.8)
    floor = record.races[0].with_role("floor")

    def samples(ms, rounds=5):
        return tuple(round(ms * MS * speed) for speed in speeds[:rounds])

    def side(label, role, ms, rounds=5, **more):
        return r.Entry(label, role, {"Q8_0": "tuned"}, 400 * MS, samples(ms, rounds), **more)

    def race(section, tokens, passes, depth, *entries):
        shape = {"section": section, "tokens": tokens, "nbytes": passes * 400 * MS, "depth": depth}
        return replace(record.races[0], **shape, entries=entries)

    parts = (
        r.Part("matmuls", "ffn_up", "tuned", 2, 300 * MS, samples(30)),
        r.Part("attention", "attention", "tiled", 2, 100 * MS, samples(10)),
        r.Part("sampler", "sampler", "default chain", 1, 0, samples(8)),
    )
    decoding = side("fast", "ours", 200), side("llama.cpp", "ggml", 400), *floor, side("fork", "peer", 250, 2)
    races = (
        race(
            "end-to-end prefill", 100, 1, 0, side("fast", "ours", 1e3, 1), side("llama.cpp", "ggml", 5e3, 1)
        ),
        race("end-to-end decode", 4, 4, 100, *decoding),
        race("token", 1, 1, 100, side("fast", "ours", 50, parts=parts), *floor),
    )
    return replace(record, races=races)

"""`bankml.define_format`: declaring, quantising, running, and the files that result."""

import json
import runpy
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import gguf.quants
import numpy as np
import pytest

import bankml
from bankml import BankmlError, define_format
from bankml.cli import main
from bankml.gate.raw_gguf import key, raw_gguf
from bankml.gguf import dequantise, format_named, formats, inspect, open_model, quantise, resolve_source
from bankml.gguf.writer import pending_values, write_gguf
from bankml.matmul.anatomy import extreme_blocks
from bankml_kernels.blocks import read_scale
from support.formats import define_bytes
from support.gguf_files import ggml_quantise

pytestmark = pytest.mark.usefixtures("small_floor")
SAMPLE = Path(__file__).parent / "samples" / "declared-v1.gguf"
LEVELS = [-127, -80, -45, -14, 14, 45, 80, 127]
NF3 = {"block": 64, "bits": 3, "levels": LEVELS}
K2 = {"block": 256, "bits": 2, "group": 32, "scale_bits": 6, "mins": True}
VALUES = np.random.default_rng(0).normal(0, 0.03, (64, 1536)).astype(np.float32)
TINY = "synthetic:tiny-llama:F16"


@pytest.fixture(autouse=True)
def forget(monkeypatch, tmp_path):
    """Each test starts as a new process would, and may start again."""

    def forget():
        monkeypatch.setattr(formats, "_DEFINED", defaultdict(list))
        monkeypatch.setattr(formats, "_OPENED", defaultdict(set))

    forget()
    return forget


def error(format, values=VALUES, importance=None, blocks=None):
    blocks = quantise(values, format) if blocks is None else blocks
    weights = 1 if importance is None else importance
    return np.sqrt((weights * (dequantise(blocks, format) - values) ** 2).sum() / (weights * values**2).sum())


def written(path, format, values=VALUES[:2, :256]):
    write_gguf(path, {}, [pending_values("w", values, format)])
    return path


def test_a_block_is_its_codes_scales_mins_and_floats_with_no_padding():
    assert (define_format("nf3", **NF3).block_bytes, define_format("K2", **K2).block_bytes) == (26, 80)
    block = quantise(VALUES[:1, :256], "K2")[0]
    number = int.from_bytes(block.tobytes(), "little")
    codes = np.array([number >> 2 * i & 3 for i in range(256)])
    scales, mins = (np.repeat([number >> at + 6 * i & 63 for i in range(8)], 32) for at in (512, 560))
    d, dmin = block[76:].view("<f2").astype(float)
    np.testing.assert_allclose(dequantise(block[None], "k2")[0], d * scales * codes - dmin * mins, atol=1e-8)


LIKE = {
    "IQ4_NL": {"block": 32, "bits": 4, "levels": gguf.quants.IQ4_NL.kvalues},
    "Q4_K": {"block": 256, "bits": 4, "group": 32, "scale_bits": 6, "mins": True},
    "Q2_K": {"block": 256, "bits": 2, "group": 16, "scale_bits": 4, "mins": True},
    "Q3_K": {"block": 256, "bits": 3, "group": 16, "scale_bits": 6},
    "Q6_K": {"block": 256, "bits": 6, "group": 16, "scale_bits": 8},
    "Q5_1": {"block": 32, "bits": 5, "mins": True},
    "Q8_0": {"block": 32, "bits": 8},
}


@pytest.mark.parametrize("name", LIKE)
def test_the_search_is_as_good_as_ggmls_quantiser_for_the_like_type(name):
    mine, theirs = define_format("MINE", **LIKE[name]), format_named(name)
    assert mine.block_bytes == theirs.block_bytes
    heavy_tailed = np.random.default_rng(1).standard_t(4, VALUES.shape).astype(np.float32) / 50
    for values in VALUES, heavy_tailed:
        assert error(mine, values) <= 1.01 * error(theirs, values, blocks=ggml_quantise(values, theirs))


@pytest.mark.parametrize("name", ["IQ4_NL", "Q4_K"])
def test_importance_lowers_the_weighted_error_as_far_as_it_does_in_ggml(name):
    mine, importance = define_format("MINE", **LIKE[name]), np.random.default_rng(2).lognormal(0, 2, 1536)
    ours, theirs = (error(f, VALUES, importance, quantise(VALUES, f, importance)) for f in (mine, name))
    assert ours < 0.9 * error(mine, VALUES, importance)
    assert ours <= 1.01 * theirs


@pytest.mark.parametrize("layout", [NF3, K2, LIKE["Q5_1"], LIKE["Q3_K"]], ids=str)
def test_zero_constant_and_extreme_values(layout):
    mine = define_format("MINE", **layout)
    assert not dequantise(quantise(np.zeros((1, 256)), mine), mine).any()
    for constant in -3, 0.25:
        assert error(mine, np.full((1, 256), constant, np.float32)) < 0.01
    assert np.abs(dequantise(quantise(VALUES * 1e-30, mine), mine)).max() < 1e-20
    for value, message in (np.nan, "must be finite"), (1e11, "become NaN or infinity"):
        with pytest.raises(BankmlError, match=message):
            quantise(np.full((1, 256), value) * np.sign(VALUES[:1, :256]), mine)


def test_one_bit_is_a_sign():
    mine = define_format("MINE", block=128, bits=1)
    np.testing.assert_array_equal(np.sign(dequantise(quantise(VALUES, mine), mine)), np.sign(VALUES))


def test_float_levels_are_scaled_to_int8_and_that_is_said(caplog):
    mine = define_format("NF2", block=32, bits=2, levels=[-1, -0.3, 0.3, 1])
    assert mine.declaration.levels == (-127, -38, 38, 127)
    assert "scaled to int8, as [-127, -38, 38, 127]" in caplog.text


def test_extreme_blocks_reach_the_ends_of_a_table_in_any_order():
    mine = define_format("MINE", block=32, bits=3, levels=[3, -90, 7, 120, 1])
    assert {-90, 120} <= set(64 * dequantise(extreme_blocks(mine), mine).mean(axis=1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "q4_0"}, "one of ggml's types"),
        ({"name": "Q4_K_M"}, "types or mixtures"),
        ({"name": "Q3_K_XL"}, "types or mixtures"),
        ({"name": "PQ2_0"}, "types or mixtures"),
        ({"name": "rope"}, "name of an op"),
        ({"name": "a:b"}, "a name is a letter"),
        ({"name": 3}, "must be text"),
        ({"block": 48}, "multiple of 32 up to 512"),
        ({"block": 1024}, "multiple of 32 up to 512"),
        ({"block": 64.0}, "block must be a whole number"),
        ({"bits": 10**9, "levels": None}, "bits must be from 1 to 8"),
        ({"bits": 2}, "from 2 to 4 different levels"),
        ({"levels": [5]}, "there are 1"),
        ({"levels": [-9, 5, 0, 5]}, r"levels\[1\] and levels\[3\] are both 5"),
        ({"levels": [-1, -0.0, 0.0, 0.5]}, r"levels\[1\] and levels\[2\] are both 0"),
        ({"levels": []}, "there are 0"),
        ({"levels": [-1, 200]}, "not -1 to 200"),
        ({"levels": [0, np.nan]}, "finite numbers"),
        ({"levels": [0.5, 0.501, 1]}, "too close"),
        ({"group": 24, "scale_bits": 4}, "power of two from 8"),
        ({"group": 0}, "power of two from 8"),
        ({"group": 32}, "need scale_bits"),
        ({"group": 32, "scale_bits": 6}, r"whole bytes.* 64 / 32 \* 6 = 12 bits.*scale_bits=4 or 8$"),
        ({"scale_bits": 4}, r"whole bytes.* 64 / 64 \* 4 = 4 bits.*scale_bits=0 or 8$"),
        ({"scale_bits": 16}, "from 0 to 8"),
        ({"mins": "no"}, "True or False"),
        ({"block_bytes": 20}, "do not go with block_bytes"),
        ({"bits": None, "levels": None}, "give bits, or else all of"),
        ({"quantise": 3}, "must be a function"),
        ({"quantise": lambda x: x}, r"must return uint8 \(128, 26\), or a dict of codes, d"),
        ({"quantise": lambda x: 1 / 0}, "raised ZeroDivisionError"),
        ({"quantise": lambda x: {"codes": x}}, "must return codes, d; not codes"),
        ({"quantise": lambda x: {"codes": x * 0 + 8, "d": x[:, 0]}}, "whole numbers from 0 to 7"),
        ({"quantise": lambda x: {"codes": x * 0, "d": x}}, r"d of shape \(128, 1\)"),
        ({"quantise": lambda x: {"codes": x * 0, "d": x[:, 0] / 0}}, "NaN or infinity"),
        ({"quantise": lambda x: {"codes": x * 0, "d": x[:, 0] * 0}}, "anything like the weights"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused_and_changes_nothing(change, message):
    before = define_format("NF3", **NF3)
    with pytest.raises(BankmlError, match=f"cannot define.*{message}"):
        define_format(**{"name": "NF3"} | NF3 | change)
    assert format_named("NF3") is before


def rounding(shrink):
    def quantise(x, importance=None):
        d = shrink * np.abs(x).max(axis=1, keepdims=True) / 127
        codes = np.abs(x[..., None] - d[..., None] * np.array(LEVELS)).argmin(axis=2)
        return {"codes": codes, "d": d if importance is None else d * (importance[:, :1] > 0.1)}

    return quantise


def test_a_users_quantiser_returns_fields_and_gets_the_importance_of_each_weight():
    searched, own = error(define_format("NF3", **NF3)), define_format("NF3", **NF3, quantise=rounding(1))
    assert searched < error(own) < 1.3 * searched
    weights = dequantise(quantise(VALUES, own, np.arange(1536) >= 64), own)
    assert not weights[:, :64].any()
    assert weights[:, 64:].all()


def test_a_redefinition_takes_effect_and_what_was_made_before_keeps_the_old_one():
    source, ids = f"{resolve_source(TINY, progress=False)}:NF3", [1, 2, 3]
    define_format("NF3", **NF3)
    engine, rung, synthetic = (
        bankml.load(source),
        bankml.ladder("NF3")[0],
        resolve_source("synthetic:tiny-llama:NF3"),
    )
    before = engine.session().feed(ids)
    define_format("NF3", **NF3 | {"levels": LEVELS[::-1]})  # the same size, and other bytes
    np.testing.assert_array_equal(engine.session().feed(ids), before)
    assert (engine.with_kernels("reference").session().feed(ids) - before).std() < 0.1 * before.std()
    again = bankml.load(source)
    assert again.file.sha256() != engine.file.sha256()
    assert resolve_source("synthetic:tiny-llama:NF3") != synthetic
    for use in (
        lambda: again.with_kernels(rung),
        lambda: bankml.Linear(quantise(VALUES, "NF3"), "NF3", rung),
        lambda: bankml.check(rung, source),
    ):
        with pytest.raises(BankmlError, match=r"another definition of NF3.*call `bankml.ladder` again"):
            use()
    assert again.with_kernels(bankml.ladder("NF3")[0]).kernel_names["NF3"] == [rung.name]


def test_a_conversion_is_reused_only_while_the_quantiser_is_the_same():
    source, seen = f"{resolve_source(TINY, progress=False)}:NF3", []
    for shrink in 1, 1, 0.8:
        define_format("NF3", **NF3, quantise=rounding(shrink))
        model = open_model(resolve_source(source, progress=False))
        seen.append((model.stamps, model.sha256()))
    assert seen[0] == seen[1]
    assert seen[1][1] != seen[2][1]


def test_a_converted_file_runs_in_another_process_with_no_set_up(tmp_path):
    define_format("NF3", **NF3)
    assert main(["convert", TINY, str(tmp_path / "a.gguf"), "--format", "nf3"]) == 0
    program = "import sys, bankml; print(bankml.load(sys.argv[1]).session().feed([1, 2, 3]).tolist())"
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.gguf"])
    assert json.loads(printed) == bankml.load(tmp_path / "a.gguf").session().feed([1, 2, 3]).tolist()
    assert main(["convert", str(tmp_path / "a.gguf"), str(tmp_path / "b.gguf"), "--format", "Q8_0"]) == 0
    assert "bankml.formats" not in open_model(tmp_path / "b.gguf").metadata


def test_files_neither_change_a_name_nor_are_confused_by_it(tmp_path, forget):
    tables = LEVELS, LEVELS[::-1]
    paths = [written(tmp_path / str(t[0]), define_format("NF3", **NF3 | {"levels": t})) for t in tables]
    forget()
    first = open_model(paths[0]).tensors["w"]
    assert format_named("NF3") == first.format
    second = open_model(paths[1]).tensors["w"]
    with pytest.raises(BankmlError, match="declare NF3 in different ways"):
        format_named("NF3")
    mine = define_format("NF3", block=32, bits=3)
    for tensor in first, second, open_model(paths[0]).tensors["w"]:
        assert error(tensor.format.name, VALUES[:2, :256], blocks=tensor.blocks) < 0.2
    assert format_named("NF3") is mine


def test_the_stored_sample_opens():
    tensors = open_model(SAMPLE).tensors
    assert {name: tensor.nbytes for name, tensor in tensors.items()} == {"nf3": 4 * 26, "k2": 80}
    for tensor in tensors.values():
        np.testing.assert_allclose(tensor.values()[0], np.linspace(-1, 1, 256), atol=0.2)


GOOD = {"name": "NF3", **NF3, "group": 64, "scale_bits": 0, "mins": False, "kind": "levels"}


@pytest.mark.parametrize(
    ("carried", "message"),
    [
        ({"version": 2}, "upgrade bankml"),
        ({"version": 1, "formats": [GOOD | {"bits": 2**62}]}, "bits must be from 1 to 8"),
        ({"version": 1, "formats": [GOOD | {"name": "Q4_0"}]}, "one of ggml's types"),
        ({"version": 1, "formats": [GOOD | {"name": "../x"}]}, "a name is a letter"),
        ({"version": 1, "formats": [GOOD | {"levels": "print(1)"}]}, "is damaged"),
        ({"version": 1, "formats": [GOOD, GOOD]}, "one name twice"),
        ({"version": 1, "formats": [GOOD] * 17}, "at most 16"),
        ({"version": 1, "formats": []}, "type 4096, which is unknown"),
        (
            {"version": 1, "formats": [{"kind": "functions", "name": "A", "block": 64, "block_bytes": 26}]},
            "its sample",
        ),
    ],
)
def test_the_guard_refuses_a_bad_declaration(carried, message, tmp_path):
    keys, tensors = [key("bankml.formats", json.dumps(carried))], [("w", (1, 64), 4096)]
    (tmp_path / "a.gguf").write_bytes(raw_gguf(keys, tensors, blocks={4096: (64, 26)}))
    found = inspect(tmp_path / "a.gguf")
    assert found.verdict == "refuse"
    assert message in found.reasons[0]


def test_a_file_of_a_two_function_format_needs_the_same_functions_again(tmp_path, forget):
    path = written(tmp_path / "a.gguf", define_bytes())
    forget()
    with pytest.raises(BankmlError, match=r'First call bankml.define_format\("VQ", block=32, block_bytes=34'):
        open_model(path)
    define_bytes(sign=-1)
    with pytest.raises(BankmlError, match="reads its bytes differently"):
        open_model(path)
    define_bytes()
    np.testing.assert_allclose(open_model(path).tensors["w"].values(), VALUES[:2, :256], atol=1e-3)


def test_functions_keep_the_arrays_that_they_had():
    step = np.array([1 / 512], np.float32)

    def encode(x):
        return (x / step).round().clip(-127, 127).astype(np.int8).view(np.uint8)

    mine = define_format(
        "FIXED", block=8, block_bytes=8, quantise=encode, dequantise=lambda b: b.view("i1") * step
    )
    blocks = quantise(VALUES, mine)
    step *= 2
    assert error(mine, blocks=blocks) < 0.05


def bytes_kernel(most=127):
    @bankml.kernel("VQ")
    def mine(weights, x, out):
        for row in range(len(out)):
            total = np.float32(0)
            for block in range(len(x.d)):
                exact = 0
                for i in range(32):
                    exact += min(most, np.int8(weights[row, 34 * block + 2 + i])) * x.q[32 * block + i]
                total += read_scale(weights, row, 34 * block) * x.d[block] * np.float32(exact)
            out[row] = total

    return mine


@pytest.mark.slow
def test_a_two_function_format_runs_on_generic_or_on_the_users_checked_kernel():
    vq = define_bytes()
    assert [rung.name for rung in bankml.ladder(vq)] == ["generic"]
    right = bytes_kernel()
    assert bankml.check(right).failures == ()
    assert not bankml.check(bytes_kernel(most=126)).passed
    engine = bankml.load("synthetic:tiny-llama:VQ")
    generic, own = (each.session().feed([1, 2, 3]) for each in (engine, engine.with_kernels(right)))
    assert 0 < (generic - own).std() < 0.1 * generic.std() < 0.4
    define_bytes(sign=-1)
    with pytest.raises(BankmlError, match="another definition of VQ"):
        bankml.Linear(quantise(VALUES, "VQ"), "VQ", right)


def test_a_saved_kernel_takes_its_format_from_the_process_that_loads_it(tmp_path):
    define_bytes()
    kernel = bytes_kernel()
    saved = runpy.run_path(str(kernel.save(tmp_path / "mine.py")))["mine"]
    assert (saved.format, saved.sha256) == (kernel.format, kernel.sha256)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [NF3, K2, {"block": 96, "bits": 5, "mins": True}], ids=str)
def test_its_kernels_pass_the_check_and_its_synthetic_weights_are_centred(layout):
    mine = define_format("MINE", **layout)
    result = bankml.check(bankml.ladder(mine)[-1])
    assert (result.failures, result.compared_rows) == ((), 0)
    tensor = open_model(resolve_source("synthetic:tiny-qwen3:MINE")).tensors[
        "blk.0.ffn_down.weight" if mine.fits(384) else "blk.0.ffn_up.weight"
    ]
    values = tensor.values() * tensor.cols**0.5
    assert (tensor.format, values.mean(), values.std()) == (
        mine,
        pytest.approx(0, abs=0.05),
        pytest.approx(1, abs=0.05),
    )


@pytest.mark.slow
def test_a_benchmark_and_a_race_have_its_true_size_and_say_that_ggml_is_missing(tmp_path):
    nf3 = define_format("NF3", **NF3)
    brief = {"threads": 1, "quick": True, "progress": False}
    run = bankml.benchmark("synthetic:tiny-llama:NF3", **brief)
    race = bankml.race(bankml.ladder(nf3)[-1], model="synthetic:tiny-llama:NF3", **brief)
    for result in run, race:
        record = result.record
        assert {m.nbytes / (m.rows * m.cols) for m in record.model.matmuls} == {26 / 64}
        assert not [entry for race in record.races for entry in race.entries if entry.role == "ggml"]
        assert "the pinned ggml has no type NF3" in result._repr_html_()

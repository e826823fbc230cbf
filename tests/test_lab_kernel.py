"""`bankml.kernel`: what it accepts, and that the code which runs is the code as it now stands."""

import importlib
import sys
from dataclasses import replace

import numpy as np
import pytest

import bankml
from bankml.reference import ggml
from support.lab import PLAIN, VECTORS, Notebook, edited, some_blocks

TILED = """
f16x4, f32x4, i8x4, i32x4 = Vec("f16", 4), Vec("f32", 4), Vec("i8", 4), Vec("i32", 4)

def by_column(blocks):
    parts = blocks.reshape(len(blocks) // 4, 4, -1, 34)
    scales = parts[..., :2].transpose(0, 2, 1, 3).reshape(len(parts), -1, 8)
    return np.concatenate([scales, parts[..., 2:].transpose(0, 2, 3, 1).reshape(len(parts), -1, 128)], 2)

@bankml.kernel("q8_0", pack=by_column, tile_rows=4)
def mine(tiles, x, out):
    for tile in range(len(tiles)):
        total = splat(f32x4, 0)
        for block in range(len(x.d)):
            exact = splat(i32x4, 0)
            for i in range(32):
                exact += convert(i32x4, load(i8x4, tiles, (tile, block, 8 + 4 * i))) * x.q[32 * block + i]
            total += convert(f32x4, exact) * convert(f32x4, load(f16x4, tiles, (tile, block, 0))) * x.d[block]
        store(out, 4 * tile, total)
"""
ALLOCATING = """
@bankml.kernel("F32")
def mine(blocks, x, out):
    for row in range(len(out)):
        out[row] = (blocks[row].view(np.float32).astype(np.float64) * x.values).sum()
"""
SCALED = edited(VECTORS, "out[row] = total", "out[row] = total * gain()")


def product(kernel):
    blocks, x = some_blocks()
    return bankml.Linear(blocks, "Q8_0", kernel, threads=2)(x)


@pytest.mark.slow
@pytest.mark.parametrize("cell", [PLAIN, TILED], ids=["plain", "tiled"])
def test_a_kernel_from_a_cell_agrees_with_ggml(cell):
    mine, (blocks, x) = Notebook(cell)["mine"], some_blocks()
    assert isinstance(mine, bankml.Kernel)
    assert bankml.check(mine).passed
    np.testing.assert_allclose(product(mine), ggml.mul_mat(blocks, "Q8_0", x[None])[0], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_kernel_may_make_arrays():
    assert bankml.check(Notebook(ALLOCATING)["mine"]).passed


@pytest.mark.slow
def test_an_edited_helper_runs_in_new_engines_and_old_ones_keep_their_code(caplog):
    notebook = Notebook("GAIN = np.ones(1, np.float32)\ndef gain(): return GAIN[0]", SCALED)
    mine, shipped = notebook["mine"], bankml.load("synthetic:tiny-llama:Q8_0", "reference", threads=1)
    before = shipped.with_kernels({"output": mine})
    logits = before.session().feed([5])
    np.testing.assert_allclose(logits, shipped.session().feed([5]), atol=1e-4)
    assert "edited since" not in before._repr_html_()
    assert not caplog.records

    notebook.run("GAIN[0] = 2")
    after = shipped.with_kernels({"output": mine})
    assert np.array_equal(after.session().feed([5]), 2 * logits)
    assert np.array_equal(before.with_kernels(norm="reference").session().feed([5]), logits)
    assert "edited since" in before._repr_html_()
    assert "'mine' gives wrong answers" in caplog.text
    assert not bankml.check(mine).passed


@pytest.mark.slow
def test_a_jitted_helper_in_a_reloaded_module_takes_effect(tmp_path, monkeypatch):
    source = "import numba\ndef inner(): return {}\n@numba.njit(cache=True)\ndef gain(): return inner()\n"
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_helpers.py").write_text(source.format("1"))
    notebook = Notebook("import my_helpers", edited(SCALED, "gain()", "np.float32(my_helpers.gain())"))
    first = product(notebook["mine"])
    (tmp_path / "my_helpers.py").write_text(source.format("4.0"))
    importlib.reload(sys.modules["my_helpers"])
    del sys.modules["my_helpers"]
    assert np.array_equal(product(notebook["mine"]), 4 * first)


@pytest.mark.parametrize(
    ("edit", "changes"),
    [
        ("def inner(scale=1): return TABLE[0] * scale + 1", True),
        ("def inner(scale=2): return TABLE[0] * scale", True),
        ("gain = numba.njit(fastmath=True)(gain.py_func)", True),
        ("TABLE[1] = 5", True),
        ("i8x32 = Vec('u8', 32)", True),
        ("# a comment\n\ndef inner(scale=1):\n    return TABLE[0] * scale", False),
        ("d = q = unrelated = 7", False),
    ],
)
def test_the_digest_follows_what_the_kernel_uses(edit, changes):
    helpers = "TABLE = np.ones(2)\ndef inner(scale=1): return TABLE[0] * scale\n"
    notebook = Notebook(helpers + "@numba.njit\ndef gain(): return inner()", SCALED)
    before = notebook["mine"].sha256
    notebook.run(edit)
    assert (notebook["mine"].sha256 != before) == changes


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('("Q8_0")', "", "name the format"),
        ("Q8_0", "Q9", "unknown tensor format"),
        ('"Q8_0"', '"Q8_0", tile_rows=0', "tile_rows must be"),
        ('"Q8_0"', '"Q8_0", pack="rows"', "pack must be a function"),
        ('"Q8_0"', '"Q8_0", name="reference"', "one of bankml's kernels"),
        ('"Q8_0"', '"Q8_0", features=["warp"]', "needs warp"),
        ('"Q8_0"', '"Q8_0", pack=list', "pack must return a NumPy array"),
        ("mine(blocks, x, out)", "mine(blocks, x)", r"function of \(weights, x, out\)"),
        ("x.q[", "x.codes[", "(?s)does not compile.*codes"),
    ],
)
def test_bad_declarations_name_their_cause(old, new, message):
    with pytest.raises(bankml.BankmlError, match=message):
        bankml.check(Notebook(edited(PLAIN, old, new))["mine"])


def test_a_copy_with_another_function_is_guarded_too():
    notebook = Notebook(PLAIN, "def wild(blocks, x, out): out[10**9] = 0")
    assert "is outside" in bankml.check(replace(notebook["mine"], matvec=notebook["wild"])).failures[0]


def test_a_kernel_gets_ggmls_activations_for_its_format():
    def matvec(blocks, x, out):
        out[:] = x.d[0]

    given = {name: bankml.kernel(name)(matvec).activations for name in ("IQ4_NL", "Q3_K", "F16")}
    assert [activations.span for activations in given.values()] == [32, 256, 1]
    fields = {name: activations.record._fields[:2] for name, activations in given.items()}
    assert fields == {"IQ4_NL": ("q", "d"), "Q3_K": ("q", "d"), "F16": ("values",)}

"""`kernel.save`: the module is the kernel, or there is no module."""

import runpy
import subprocess
import sys
from dataclasses import replace

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbclient import NotebookClient

import bankml
from bankml import BankmlError
from bankml.conformance import module_writer
from bankml.conformance.bytecode import code_digest
from bankml.conformance.draft import as_draft
from bankml.conformance.kernel_files import KernelFile
from bankml.conformance.saving import source_of
from support.lab import IMPORTS, PLAIN, VECTORS, Notebook, edited
from support.op_cells import CELLS

pytestmark = pytest.mark.usefixtures("small_floor")
MORE_IMPORTS = """
import ctypes, dataclasses, enum, functools, math, operator, types, typing
from collections import namedtuple
from numba.extending import intrinsic, overload, overload_method, register_jitable
"""
ENTRY = '@bankml.op("swiglu")\ndef mine(gate, up, out):\n    return {}'
FACTORY = """
from bankml_kernels.activations import biased

def make(rows):
    # A comment of the factory's.
    GAINS, halves = np.ones(rows, np.float32), Vec("f16", 1)

    def pack(blocks):
        return blocks.reshape(-1, rows, blocks.shape[1])

    def dot(tile, row, q, d):
        total = np.float32(0)
        for block in range(len(d)):
            codes = convert(i32x32, load(i8x32, tile, (row, 34 * block + 2)))  # widened
            exact = sum_lanes(codes * convert(i32x32, load(i8x32, q, 32 * block)))
            total += np.float32(exact) * read_scale(tile, row, 34 * block) * d[block]
        return total * GAINS[row]

    def prompt(tiles, x, out):
        for token in range(len(out)):
            for at in range(out.shape[1]):
                out[token, at] = dot(tiles[at // rows], at % rows, x.q[token], x.d[token])

    @bankml.kernel("Q8_0", pack=pack, tile_rows=rows, matmul=prompt, activations=biased(8, group=32))
    def mine(tiles, x, out):
        for at in range(len(out)):
            out[at] = dot(tiles[at // rows], at % rows, x.q, x.d)

    return mine

mine = make(4)
"""
BITS = """
from support.lab import some_blocks
blocks, x = some_blocks()
print(mine.sha256, bankml.Linear(blocks, "Q8_0", mine)(np.stack([x, -x])).tobytes().hex())
"""
GUFUNC = "def scale(x, out): out[0] = x[0] * K"
# Each is a cell, and an expression whose value must be the same in the module.
WRITTEN = {
    "njit": ("@numba.njit(fastmath={'contract'}, inline='always')\ndef f(x): return x * K", "f(2.0)"),
    "signatures": ("@numba.njit(['u1(i8)', 'f8(f4[::1])'])\ndef f(x): return 300", "f(2)"),
    "recursion": ("@numba.njit('i8(i8)')\ndef f(x): return x if x > 9 else f(x + K)", "f(2)"),
    "locals": (
        "def g(x):\n    y = x\n    return y\nf = numba.njit(locals={'y': numba.int8})(g)",
        "f(2.5), g(2.5)",
    ),
    "vectorize": ("@numba.vectorize\ndef f(x): return x * K", "f(2.0)"),
    "typed vectorize": ("@numba.vectorize(['u1(i8)'])\ndef f(x): return x * K", "f(200)"),
    "guvectorize": (f"@numba.guvectorize('(n)->(n)')\n{GUFUNC}", "scale(np.ones(1), np.ones(1))"),
    "typed guvectorize": (f"@numba.guvectorize(['f8[:], f8[:]'], '(n)->(n)')\n{GUFUNC}", "scale(np.ones(1))"),
    "cfunc": ("@numba.cfunc('f8(f8)')\ndef f(x): return x * K", "f(2.0)"),
    "jitable": ("@register_jitable(fastmath=True, inline='always')\ndef f(x): return x * K", "f(2)"),
    "bankml's inline": (
        "from bankml_kernels.runtime.jit import inline\n@inline\ndef f(x): return x * K",
        "f(2)",
    ),
    "overload": (
        "def f(x): ...\n@overload(f, jit_options={'fastmath': True})\n"
        "def choose(x):\n    return lambda x: x * K\n@numba.njit\ndef g(x): return f(x)",
        "g(2)",
    ),
    "intrinsic": (
        "from llvmlite import ir\n@intrinsic\ndef f(context, x):\n"
        "    return x(x), lambda context, builder, _, args: builder.mul(args[0], ir.IntType(64)(K))\n"
        "@numba.njit\ndef g(x): return f(x)",
        "g(2)",
    ),
    "numbers": (
        "A = 0.1, -0.0, -math.inf, math.nan, 1j, np.float32(0.1), np.uint8(200), np.bool_(1), 2**70",
        "A",
    ),
    "text": (
        "A = 'é \"\\n', b'\\xff', None, (1,), {'a': [1, {2}]}, frozenset('ab') == {1}, slice(1, 2)",
        "A",
    ),
    "arrays": (
        "A = np.float32([[0.1, np.inf], [-0.0, 1e-45]]).T, np.arange(300, dtype='u8') << 50, np.ones((0, 2))",
        "[(a.dtype, a.shape, a.strides, a.tobytes()) for a in A[:2]], A[2].shape",
    ),
    "long array": ("A = np.random.default_rng().random(5000).astype('f2')", "A.tobytes()"),
    "NaN's bits": ("A = np.uint32([0x7FC00001]).view('f4')", "A.tobytes()"),
    "record": (
        "R = np.array([(2.0, 1)], [('gain', 'f8'), ('n', '>i2')])[0]; T = np.dtype('i2')",
        "R['n'], T",
    ),
    "types": ("A = Vec('f32', 8), numba.float32, np.int8, numba.types.Array(numba.int8, 2, 'C')", "A"),
    "namedtuple": ("P = namedtuple('P', 'a b', defaults=[1]); p = P(np.int8(2))", "p, P(3)"),
    "NamedTuple": ("class P(typing.NamedTuple):\n    '''A point.'''\n    a: int\n    b: float = 2.0", "P(1)"),
    "enum": ("class Of(enum.IntEnum):\n    gain = 2\nA = Of.gain", "A, Of.gain"),
    "namespace": ("c = types.SimpleNamespace(gain=[2]); d = c.gain", "c.gain is d"),
    "user's module": (
        "m = types.ModuleType('m'); m.gain = 2; m.f = lambda: K; m.unused = object()",
        "m.gain, m.f()",
    ),
    "submodule": ("import xml.sax.saxutils\nfrom math import exp as e", "xml.sax.saxutils.escape('<'), e(1)"),
    "partial": ("@functools.cache\ndef g(a, b): return a * b * K\nf = functools.partial(g, b=2)", "f(1)"),
    "defaults": ("def f(a=K, *, b=np.int8(K), c=lambda: K): return a, b, c()\nK = 4", "f()"),
    "annotations": (
        "def make(T):\n    def f(x: np.ndarray, y: T) -> Vector: return K\n    return f\nf = make(int)",
        "f(1, 2)",
    ),
    "postponed": (
        "from __future__ import annotations\ndef f():\n    def g(x: Gone): ...\n    return K",
        "f()",
    ),
    "two closures": (
        "def make(n):\n    return lambda: [n * k for k in (1, K)]\nf, g = make(1), make(2)",
        "f(), g()",
    ),
    "recursive closures": (
        "def make(n):\n    def f(x): return n if x == 0 else f(x - 1)\n    return f\na, b = make(1), make(2)",
        "a(2), b(2)",
    ),
    "lambdas on a line": ("f, g = lambda: 1, lambda: (2 if K else\n  3)", "f(), g()"),
    "one name twice": ("def f(): return 1\ng = f\ndef f(): return 2\nh = f", "f(), g(), h()"),
    "a builtin's name": ("def make(max):\n    return lambda: max\nf = make(5)", "f(), max(1, 2)"),
    "long string": (
        "if K:\n    def f():\n        '''Says\n        so.'''\n        return '''a\n      b'''",
        "f()",
    ),
    "handlers": (
        "def f():\n    try:\n        return math.log(-K)\n    except ValueError:\n        return K",
        "f()",
    ),
}
REFUSED = {
    "class": ("class helper:\n    gain = 2", "mine uses helper: the class helper"),
    "instance": ("class C: pass\nhelper = [C()]", "mine uses helper: an instance of C"),
    "methods": (
        "class helper(typing.NamedTuple):\n    a: int\n    def f(self): ...",
        "mine uses helper: the class helper, which has methods",
    ),
    "library's object": ("helper = np.random.default_rng(0)", "mine uses helper: a Generator"),
    "C function": ("helper = ctypes.CDLL('libm.so.6').ceil", "mine uses helper: a _FuncPtr"),
    "stencil": ("@numba.stencil\ndef helper(x): return x[0]", "mine uses helper: a stencil"),
    "exec": ("exec('def helper(): ...')", "mine uses helper: a function whose text Python has not kept"),
    "cycle": ("helper = []; helper.append(helper)", "helper"),
    "objects": ("helper = np.array([None])", "mine uses helper: an array of Python objects"),
    "huge": ("helper = np.zeros(9 << 20, 'u1')", "mine uses helper: an array of 9,437,184 bytes"),
    "undefined": ("def helper(): return GONE", "helper uses GONE, which is not defined"),
    "nonlocal": (
        "def make(n):\n    def f():\n        nonlocal n\n        n += 1\n    return f\nhelper = make(1)",
        "mine uses helper: a function that assigns",
    ),
}


def loaded(path, name="mine"):
    return KernelFile.named(f"{path}:{name}").load()


def python(*words, cwd):
    done = subprocess.run([sys.executable, *words], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("cell", "expression"), WRITTEN.values(), ids=WRITTEN)
def test_a_helper_or_constant_is_the_same_in_the_module(cell, expression, tmp_path):
    mine = Notebook(MORE_IMPORTS, "K = 3", cell, ENTRY.format(expression))["mine"]
    again = loaded(mine.save(tmp_path / "mine.py"))
    assert again.sha256 == mine.sha256
    assert repr(again.function(0, 0, 0)) == repr(mine.function(0, 0, 0))


@pytest.mark.parametrize(("cell", "message"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_written_is_refused_by_name(cell, message, tmp_path):
    mine = Notebook(MORE_IMPORTS, cell, ENTRY.format("helper"))["mine"]
    with pytest.raises(BankmlError, match=f"cannot save kernel 'mine': .*{message}"):
        mine.save(tmp_path / "mine.py")
    assert not [*tmp_path.iterdir()]


def test_a_module_that_came_out_differently_is_not_kept(tmp_path, monkeypatch):
    mine = Notebook("A, B = 1, 2.5\ndef f(): return A, B", ENTRY.format("f()"))["mine"]
    monkeypatch.setattr(module_writer, "plain", lambda value: repr(value).replace("2.5", "2.4"))
    with pytest.raises(BankmlError, match="B would not be the same"):
        mine.save(tmp_path / "mine.py")
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    "pair",
    [
        ("f(a=1)", "f(b=1)"),
        ("0.0", "-0.0"),
        ("1", "1.0"),
        ("a < b", "a <= b"),
        ("a.f(b)", "b.f(a)"),
        ("(a and b) or x", "a and (b or x)"),
        ("lambda: x", "lambda: a"),
        ("lambda x: x", "lambda *x: x"),
    ],
)
def test_code_that_differs_has_another_digest(pair):
    assert len({code_digest(eval(f"lambda x: {each}").__code__) for each in pair}) == 2


@pytest.mark.parametrize("op", [*CELLS, "parallel_linear"])
def test_every_op_is_saved(op, tmp_path):
    mine = Notebook(CELLS.get(op, f'@bankml.op("{op}")\ndef mine(count): return [[*range(count)]]'))["mine"]
    again = loaded(mine.save(tmp_path / "mine.py"))
    assert (again.op, again.sha256) == (op, mine.sha256)


def test_the_module_reads_as_the_cell_did(tmp_path):
    text = Notebook(FACTORY)["mine"].save(tmp_path / "mine.py").read_text()
    for part in (
        "import numpy as np\n",
        "from bankml_kernels.simd import Vec, convert, load, sum_lanes\n",
        'i8x32 = Vec("i8", 32)\n',
        "rows = 4\n",
        "GAINS = np.array([1.0, 1.0, 1.0, 1.0], np.float32)\n",
        "\n        codes = convert(i32x32, load(i8x32, tile, (row, 34 * block + 2)))  # widened\n",
        "activations=biased(8, group=32)",
        ")\ndef mine(tiles, x, out):\n",
    ):
        assert part in text
    assert loaded(tmp_path / "mine.py").save(tmp_path / "again.py").read_text() == text


def test_names_options_and_borrowed_parts_are_kept(tmp_path):
    options = '"Q4_0", name="my own: 2", order="mine", features="sse2", pack=rung.pack, '
    options += "activations=rung.activations, matmul=rung.matmul, tile_rows=rung.tile_rows"
    notebook = Notebook('rung = bankml.ladder("Q4_0")[-1]', edited(VECTORS, '"Q8_0"', options))
    again = loaded(notebook["mine"].save(tmp_path / "mine.py"), "my_own_2")
    assert replace(again, matvec=notebook["mine"].matvec) == notebook["mine"]


def test_activations_of_ones_own_and_a_hand_made_record(tmp_path):
    cell = (
        "from bankml_kernels.activations import Activations\nR = namedtuple('R', 'values')\n"
        "def prepare(x, into): into.values[:] = x\ndef f(weights, x, out): out[:] = 0\n"
        "own = Activations('own', R, ((np.float32, 1),), prepare, 1)\n"
        "mine = bankml.Kernel('mine', 'F32', f, f, activations=own)"
    )
    mine = as_draft(Notebook(MORE_IMPORTS, cell)["mine"])
    again = loaded(mine.save(tmp_path / "mine.py"))
    assert (again.sha256, again.in_python) == (mine.sha256, True)


def test_only_an_unedited_save_is_replaced(tmp_path):
    path, first, second = tmp_path / "mine.py", Notebook(PLAIN)["mine"], Notebook(VECTORS)["mine"]
    path.write_bytes(b"\xef\xbb\xbf" + first.save(path).read_bytes().replace(b"\n", b"\r\n"))  # as git may
    assert loaded(second.save(path)).sha256 == second.sha256
    for text in path.read_text().replace("4096", "2048"), path.read_text() + "# mine\n", IMPORTS + PLAIN:
        path.write_text(text)
        with pytest.raises(BankmlError, match=r"cannot write .*mine\.py: it is not a"):
            first.save(path)
        assert path.read_text() == text


def test_a_script_that_was_edited_as_it_ran_is_not_believed(tmp_path):
    script, values = tmp_path / "script.py", {"__name__": "script"}
    script.write_text(IMPORTS + edited(PLAIN, "+ 2 + i", "+ 3 + i"))
    exec(compile(IMPORTS + PLAIN, str(script), "exec"), values)
    assert "mine uses weight: a function whose text in" in source_of(values["mine"]).refusal


def test_a_module_that_was_edited_and_reloaded_is_saved_as_it_now_is(tmp_path):
    for gain in 2, 30:
        (tmp_path / "own.py").write_text(f"{IMPORTS}def f(): return {gain}\n{ENTRY.format('f()')}")
        mine = runpy.run_path(str(tmp_path / "own.py"))["mine"]
        assert loaded(mine.save(tmp_path / "mine.py")).function(0, 0, 0) == gain


@pytest.mark.slow
def test_a_kernel_from_jupyter_or_a_script_has_the_same_bits_in_a_fresh_process(tmp_path, request):
    (tmp_path / "support").symlink_to(request.path.with_name("support"))
    cells = [IMPORTS, f"%time None\n{FACTORY}", "mine.save('from_cell.py');", BITS]
    book = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    NotebookClient(book, resources={"metadata": {"path": tmp_path}}).execute()
    expected = "".join(output.text for output in book.cells[-1].outputs if output.name == "stdout")
    (tmp_path / "script.py").write_text(f"{IMPORTS}{FACTORY}mine.save('from_script.py')")
    python("script.py", cwd=tmp_path)
    assert (tmp_path / "from_script.py").read_text() == (tmp_path / "from_cell.py").read_text()
    assert len(expected) > 300
    assert python("-c", f"from from_cell import *{BITS}", cwd=tmp_path) == expected


@pytest.mark.slow
def test_a_race_exports_the_code_that_it_timed_and_says_what_it_cannot(tmp_path):
    cell = "GAIN = 1\n" + edited(CELLS["swiglu"], "* up[token, i]", "* up[token, i] * np.float32(GAIN)")
    notebook = Notebook(cell)
    hidden = Notebook(f"exec({CELLS['swiglu'].replace('mine', 'hidden')!r})")["hidden"]
    result = bankml.race(notebook["mine"], hidden, ladder=False, quick=True, rounds=1, progress=False)
    raced, before = result.candidates[0].kernel, notebook["mine"].sha256
    notebook.run("GAIN = 2")
    result.export(tmp_path)
    assert [path.name for path in tmp_path.glob("*.py")] == ["race_mine.py"]
    assert loaded(tmp_path / "race_mine.py").sha256 == loaded(raced.save(tmp_path / "v.py")).sha256 == before
    page = BeautifulSoup((tmp_path / "race.html").read_text(), "html.parser")
    assert "GAIN = 1\n" in page.find("pre").text
    assert "cannot save kernel 'hidden'" in page.text

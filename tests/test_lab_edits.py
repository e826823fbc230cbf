"""Whatever a kernel refers to is followed through an edit, or refused by name."""

import subprocess
import sys

import numba
import numpy as np
import pytest

import bankml
from bankml.conformance.child import in_child
from bankml.conformance.references import digest
from bankml.conformance.snapshot import Copier
from support.lab import VECTORS, Notebook, edited, some_blocks

IMPORTS = """
import ctypes, dataclasses, enum, functools, math, operator, types, typing
from collections import namedtuple
from numba.experimental import jitclass
from numba.extending import intrinsic, overload, overload_method, register_jitable
"""
INTRINSIC = """
@intrinsic
def helper(context, x):
    gain = K
    return x(x), lambda context, builder, _, args: builder.fmul(args[0], args[0].type(gain))
"""
INTERNAL = """
@intrinsic
def helper(context, x):
    return x(x), lambda context, builder, *call: context.compile_internal(builder, lambda x: x * K, *call)
"""
OVERLOAD = "@overload(helper)\ndef choose(x):\n    return lambda x: x * K\n"
GUFUNC = "def scale(x, out): out[0] = x[0] * K\n"
THROUGH_ARRAYS = "def helper(x):\n    out = np.zeros(1)\n    scale(np.full(1, x), out)\n    return out[0]"
# Each defines a `helper` that multiplies by K.
COMPILED = {
    "njit": "@numba.njit\ndef helper(x): return x * K",
    "signature": "@numba.njit('f8(f8)')\ndef helper(x): return x * K",
    "vectorize": "@numba.vectorize\ndef helper(x): return x * K",
    "typed vectorize": "@numba.vectorize(['f8(f8)'])\ndef helper(x): return x * K",
    "guvectorize": f"@numba.guvectorize('(n)->(n)')\n{GUFUNC}{THROUGH_ARRAYS}",
    "typed guvectorize": f"@numba.guvectorize(['f8[:], f8[:]'], '(n)->(n)')\n{GUFUNC}{THROUGH_ARRAYS}",
    "cfunc": "@numba.cfunc('f8(f8)')\ndef helper(x): return x * K",
    "overload": f"def helper(x): ...\n{OVERLOAD}",
    "intrinsic": INTRINSIC,
    "compile_internal": INTERNAL,
}
# Each is a cell, then what gives 2 after it, then an edit after which that gives 3.
MEASURE = "class Of(enum.IntEnum):\n    gain = {}"
POINT = "class Point(typing.NamedTuple):\n    x: float\n    gain: float = {}"
CONSTANTS = {
    "IntEnum": (MEASURE.format(2), "1 * Of.gain", MEASURE.format(3)),
    "Enum": ("Of = enum.Enum('Of', {'gain': 2.0})", "Of.gain.value", "Of = enum.Enum('Of', {'gain': 3.0})"),
    "namedtuple": ("P = namedtuple('P', 'gain x')", "P(2, 3).gain", "P = namedtuple('P', 'x gain')"),
    "record": ("R = np.array([(2.0,)], [('gain', 'f8')])[0]", "R.gain", "R['gain'] = 3"),
    "dtype": ("T = np.dtype('i8')", "T.type(2.9999999999)", "T = np.dtype('f4')"),
    "module": ("m = types.ModuleType('m'); m.gain = 2", "m.gain", "m.gain = 3"),
    "module as an argument": (
        "m = types.ModuleType('m'); m.gain = 2\ndef of(module): return module.gain",
        "of(m)",
        "m.gain = 3",
    ),
    "argument names": ("def first(a, b): return a", "first(a=2, b=3)", "def first(b, a): return b"),
    "overload alone": (
        f"def helper(x): ...\n{OVERLOAD.replace('K', '2')}",
        "helper(1)",
        OVERLOAD.replace("K", "3"),
    ),
    "signature alone": (
        "@numba.njit('f8(i8)')\ndef cast(x): return x",
        "np.ceil(cast(2.5))",
        "@numba.njit('f8(f8)')\ndef cast(x): return x",
    ),
    "locals": (
        "def cast(x):\n    y = x\n    return y\nhelper = numba.njit(locals={'y': numba.int8})(cast)",
        "np.ceil(helper(2.5))",
        "helper = numba.njit(locals={'y': numba.float32})(cast)",
    ),
    "ctypes": (
        "libm = ctypes.CDLL('libm.so.6')\n"
        "for f in libm.ceil, libm.floor: f.argtypes, f.restype = [ctypes.c_double], ctypes.c_double",
        "f(2.5)",
        "f = libm.ceil",
    ),
}
# The same, for what only Python can read: a `pack`, an op's plan, or the body of an overload.
OBJECTS = {
    "class attribute": ("class C: gain = 2", "C.gain", "C.gain = 3"),
    "namedtuple default": (POINT.format(2.0), "Point(x).gain", POINT.format(3.0)),
    "inherited": ("class B: gain = 2\nclass C(B): pass", "C().gain", "B.gain = 3"),
    "instance": ("class C: pass\nc = C(); c.gain = 2", "c.gain", "c.gain = 3"),
    "namespace": ("c = types.SimpleNamespace(gain=2)", "c.gain", "c.gain = 3"),
    "method": ("K = 2\nclass C:\n    def gain(self): return K\ngain = C().gain", "gain()", "K = 3"),
    "property": (
        "K = 1\n@dataclasses.dataclass(frozen=True)\nclass C:\n    x: int = 1\n"
        "    @property\n    def gain(self): return self.x + K",
        "C().gain",
        "K = 2",
    ),
    "cached": ("K = 2\n@functools.cache\ndef gain(): return K\ngain()", "gain()", "K = 3"),
    "getattr": ("m = types.ModuleType('m'); m.gain = 2", "getattr(m, 'gain')", "m.gain = 3"),
    "cycle": ("table = [2]; table.append(table)", "table[1][0]", "table[0] = 3"),
}


def assert_followed(cell, expression, edit, copy):
    notebook = Notebook(IMPORTS, cell, f"def entry(x): return {expression}")
    entry = notebook["entry"]
    before, used, unused = digest(entry), copy(entry), copy(entry)
    assert (used(1.0), digest(entry)) == (2, before)
    notebook.run(edit)
    assert digest(entry) != before
    assert (copy(entry)(1.0), used(1.0), unused(1.0)) == (3, 2, 2)


def compiled(function):
    return Copier(allocates=True).compiled(function)


@pytest.mark.parametrize("cell", COMPILED.values(), ids=COMPILED)
def test_a_constant_is_followed_through_each_kind_of_helper(cell):
    assert_followed(f"K = 2.0\n{cell}", "helper(x)", "K = 3.0", compiled)


@pytest.mark.parametrize("cell", COMPILED.values(), ids=COMPILED)
def test_the_digest_of_each_kind_of_helper_is_that_of_its_code(cell):
    notebook, digests = Notebook(IMPORTS, "def entry(x): return helper(x)"), []
    for gain in "2.0", "3.0", "2.0":
        notebook.run(cell.replace("K", gain))
        digests.append(digest(notebook["entry"]))
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.parametrize(("cell", "expression", "edit"), CONSTANTS.values(), ids=CONSTANTS)
def test_an_edit_to_what_compiled_code_reads_is_followed(cell, expression, edit):
    assert_followed(cell, expression, edit, compiled)


@pytest.mark.parametrize(("cell", "expression", "edit"), OBJECTS.values(), ids=OBJECTS)
def test_an_edit_to_what_python_code_reads_is_followed(cell, expression, edit):
    assert_followed(cell, expression, edit, lambda function: Copier().copy(function))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("@numba.njit('i8(i1)')\ndef helper(x): return x", -56),
        ("@numba.njit('u1(i8)')\ndef helper(x): return x + 100", 44),
        ("@numba.njit(['f8(f4)', 'f8(i8)'])\ndef helper(x): return x // 3 + 0.5", 66.5),
        ("@numba.njit('i8(i8)')\ndef helper(x): return x if x > 300 else helper(x + 60)", 320),
        ("@numba.vectorize(['u1(i8)'])\ndef helper(x): return x + 100", 44),
        ("@numba.cfunc('u1(i8)')\ndef helper(x): return x + 100", 44),
        ("@numba.njit\ndef helper(x, by=np.uint8(2)): return x * by", 400),
    ],
)
def test_a_helper_means_what_it_does_in_plain_numba(cell, expected):
    entry = Notebook(cell, "def entry(x): return helper(x)")["entry"]
    checked = Copier(checked=True).copy(compiled(entry))  # as the guard copies a copy
    assert numba.njit(entry)(200) == checked(200) == expected


def test_the_options_of_a_jitable_helper_count():
    notebook, cell = Notebook(IMPORTS, "def entry(x): return helper(x)"), "def helper(x): return x"
    notebook.run(f"@register_jitable(fastmath=False)\n{cell}")
    before = digest(notebook["entry"])
    notebook.run(f"@register_jitable(fastmath=True)\n{cell}")
    assert digest(notebook["entry"]) != before


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("@jitclass([])\nclass helper:\n    def __init__(self, x): pass", "a jitclass"),
        ("@jitclass([])\nclass C:\n    def __init__(self): pass\nhelper = C()", "a jitclass"),
        ("@numba.stencil\ndef helper(x): return x[0]", "a stencil"),
        ("helper = np.frompyfunc(lambda x: x, 1, 1)", "a ufunc"),
        ("helper = numba.cfunc('f8(f8)')(lambda x: x).ctypes", "a pointer"),
        ("helper = (1, ctypes.CFUNCTYPE(ctypes.c_double)(lambda: 1.0))", "a pointer"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(cell, message):
    notebook = Notebook(IMPORTS, cell, edited(VECTORS, "= total", "= helper(total)"))
    with pytest.raises(bankml.BankmlError, match=f"mine uses helper: {message}"):
        bankml.check(notebook["mine"])


def test_an_import_of_the_users_module_inside_a_function_is_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_tables.py").write_text("GAIN = 2")
    notebook = Notebook("def pack(): import my_tables", "def plain():\n    import math, numpy\n    return 1")
    assert Copier().copy(notebook["plain"])() == 1
    with pytest.raises(bankml.BankmlError, match="pack imports my_tables"):
        Copier().copy(notebook["pack"])


def test_a_module_in_a_folder_with_no_init_file_is_followed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_folder").mkdir()
    (tmp_path / "my_folder/tables.py").write_text("GAIN = 2")
    try:
        edit = "my_folder.tables.GAIN = 3"
        assert_followed("import my_folder.tables", "my_folder.tables.GAIN", edit, compiled)
    finally:
        del sys.modules["my_folder"], sys.modules["my_folder.tables"]


@pytest.mark.parametrize("edit", ["constant", "cell"])
@pytest.mark.parametrize(
    ("cell", "expression"),
    [
        (
            "@overload_method(numba.types.Float, 'scaled')\ndef scaled(x): return lambda x: x * K",
            "x.scaled()",
        ),
        ("@overload(math.cbrt)\ndef scaled(x): return lambda x: x * K", "math.cbrt(x)"),
        ("@overload(operator.matmul)\ndef scaled(x, y): return lambda x, y: x * K", "x @ x"),
    ],
    ids=["method", "library function", "operator"],
)
def test_what_extends_numba_itself_runs_until_it_is_edited(cell, expression, edit):
    def work(_):  # in a child, as Numba never forgets these
        notebook = Notebook(IMPORTS, "K = 2", cell, cell, f"def entry(x): return {expression}")
        before = digest(notebook["entry"])
        assert compiled(notebook["entry"])(1.0) == 2
        notebook.run("K = 3" if edit == "constant" else cell.replace("K", "3"))
        assert digest(notebook["entry"]) != before
        compiled(notebook["entry"])

    with pytest.raises(bankml.BankmlError, match=r"^scaled, which gives Numba its .* has been edited"):
        in_child("the test", work)


def test_a_c_library_that_was_built_again_is_refused(tmp_path):
    def build(gain):
        source = f"double scale(double x) {{ return {gain} * x; }}"
        subprocess.run(
            ["cc", "-shared", "-xc", "-", "-o", tmp_path / "mine.so"], input=source.encode(), check=True
        )
        notebook.run(f"scale = ctypes.CDLL({str(tmp_path / 'mine.so')!r}).scale")
        notebook.run("scale.argtypes, scale.restype = [ctypes.c_double], ctypes.c_double")
        return digest(notebook["entry"])

    notebook = Notebook(IMPORTS, "def entry(x): return scale(x)")
    before = build(2)
    assert compiled(notebook["entry"])(1.0) == 2
    assert build(3) != before
    with pytest.raises(bankml.BankmlError, match=r"entry uses scale: .*mine\.so.* built again"):
        compiled(notebook["entry"])


@pytest.mark.slow
def test_a_kernel_runs_and_fails_with_its_edited_enum_and_ufunc():
    helper = "@numba.vectorize(['f4(f4)'])\ndef helper(x): return x * {} * Of.gain.value"
    kernel = edited(VECTORS, "= total", "= helper(total)")
    notebook, (blocks, x) = Notebook(IMPORTS, MEASURE.format(1), helper.format(1), kernel), some_blocks()
    assert bankml.check(notebook["mine"]).passed
    right = bankml.Linear(blocks, "Q8_0", notebook["mine"])(x)
    notebook.run(f"{MEASURE.format(2)}\n{helper.format(4)}")
    assert np.array_equal(bankml.Linear(blocks, "Q8_0", notebook["mine"])(x), 8 * right)
    assert not bankml.check(notebook["mine"]).passed


@pytest.mark.slow
def test_the_guard_names_the_line_inside_an_overload():
    helper = "def helper(a): ...\n@overload(helper)\ndef choose(a):\n    return lambda a: a[len(a)]"
    notebook = Notebook(IMPORTS, helper, edited(VECTORS, "= total", "= helper(x.d)"))
    assert "on line 4: return lambda a: a[len(a)]" in bankml.check(notebook["mine"]).failures[0]

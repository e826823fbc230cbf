"""A digest of a function's code alone, which is the same in a cell, in a factory and in a file.

Python compiles one text differently in each: a variable from outside is a global or a cell, and a call of
`np.exp` is a method call unless the same file imports `np`.
"""

import dis
import hashlib
import inspect
from bisect import bisect_left
from functools import lru_cache
from types import CodeType
from typing import Any

_WITHOUT_MEANING = {"COPY_FREE_VARS", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL", "RESUME"}
_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_HAS_CLOSURE = 8  # a flag of the instructions that make a function
_CALLING_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


@lru_cache(maxsize=1024)
def code_digest(code: CodeType) -> str:
    """Comments, docstrings, line numbers and the function's name do not count."""
    return hashlib.sha256(repr(_described(code, set(code.co_freevars))).encode()).hexdigest()


def _described(code: CodeType, outer: set[str]) -> Any:
    steps = _steps(code)
    offsets = [step.offset for step in steps]

    def meaning(step: dis.Instruction) -> tuple[str, Any]:
        if step.opcode in dis.hasjrel:
            return step.opname, bisect_left(offsets, step.argval)
        if step.opcode in dis.hasconst:
            return step.opname, _constant(code.co_consts[step.arg or 0], outer)
        if step.opname == "LOAD_DEREF" and step.argval in outer:
            return "LOAD_GLOBAL", step.argval
        if step.opname == "MAKE_FUNCTION":
            return step.opname, (step.arg or 0) & ~_HAS_CLOSURE
        name = "LOAD_ATTR" if step.opname == "LOAD_METHOD" else step.opname
        return name, step.argval if step.opcode in _NAMING else step.arg

    handlers = [
        ([bisect_left(offsets, at) for at in (each.start, each.end, each.target)], each.depth, each.lasti)
        for each in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & _CALLING_FLAGS
    # Keyword arguments and Numba's `locals` go by the variables' names.
    return [*map(meaning, steps)], handlers, code.co_varnames, counts


def _steps(code: CodeType) -> list[dis.Instruction]:
    """Without those that gather an inner function's cells, as its names already say which they are."""
    steps: list[dis.Instruction] = []
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType) and step.argval.co_freevars:
            del steps[-len(step.argval.co_freevars) - 1 :]
        sets_closure = (step.opname, step.arg) == ("SET_FUNCTION_ATTRIBUTE", _HAS_CLOSURE)
        if step.opname not in _WITHOUT_MEANING and not sets_closure:
            steps.append(step)
    return steps


def _constant(value: Any, outer: set[str]) -> Any:
    if isinstance(value, CodeType):
        return _described(value, outer & set(value.co_freevars))
    return ("frozenset", sorted(map(repr, value))) if isinstance(value, frozenset) else repr(value)

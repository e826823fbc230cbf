"""The Numba decorators that would make a helper again, with only the options that were given."""

from functools import partial
from types import FunctionType
from typing import Any

import numba
from numba.core.compiler import Compiler
from numba.core.extending import _overload_default_jit_options  # type: ignore[attr-defined]
from numba.extending import intrinsic, overload, register_jitable

from bankml.conformance.definitions import Overload, definition_of, overloads_of
from bankml.conformance.refusals import RefusedError

_DEFAULTS = {
    "boundscheck": None,
    "identity": None,
    "inline": "never",
    "jit_options": {},
    "locals": {},
    "pipeline_class": Compiler,
    "prefer_literal": False,
    "strict": True,
    "writable_args": (),
}


def decorators_of(value: Any) -> list[partial[Any]]:
    if not (definition := definition_of(value)):
        jitable = [each for each in _overloads(value) if not each.chooser]
        return [partial(register_jitable, **_jit_options(each) | _given(each.options)) for each in jitable]
    options, signatures = _given(definition.options), [*definition.signatures]
    arguments: list[Any] = [signatures] if signatures else []
    if definition.decorator == "guvectorize":
        options.pop("is_dynamic")
        arguments.append(options.pop("signature"))
    elif definition.decorator == "cfunc":
        arguments = signatures
    function = intrinsic if definition.decorator == "intrinsic" else getattr(numba, definition.decorator)
    return [partial(function, *arguments, **options)]


def choosers_of(function: FunctionType) -> list[tuple[Any, partial[Any]]]:
    """Each function that is under `@overload(function)`, with that decorator."""
    return [
        (
            each.chooser,
            partial(overload, function, **_given({"jit_options": _jit_options(each)} | each.options)),
        )
        for each in _overloads(function)
        if each.chooser
    ]


def _overloads(function: FunctionType) -> list[Overload]:
    if (overloads := overloads_of(function)) is None:
        raise RefusedError("a function that is typed by hand. Use numba.extending.overload or intrinsic")
    return overloads


def _jit_options(each: Overload) -> dict[str, Any]:
    return _given(each.jit_options, _overload_default_jit_options)


def _given(options: dict[str, Any], defaults: dict[str, Any] = _DEFAULTS) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in defaults or value != defaults[name]}

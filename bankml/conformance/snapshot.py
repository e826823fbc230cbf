"""Copies of a user's functions, with their helpers and constants as they are now.

Numba freezes a global when it first compiles a function, and may compile it again much later for other
types. A copy has globals of its own, so it is one version of the code for as long as it lives.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import njit
from numba.core.registry import cpu_target
from numba.extending import is_jitted, register_jitable

from bankml.conformance.references import attribute_values, global_values, is_followed, is_shipped
from bankml.errors import BankmlError
from bankml_kernels.jit import _OPTIONS as SHIPPED_OPTIONS


@dataclass
class Copier:
    """Plain functions are compiled as shipped kernels are, unless `allocates`. Others keep their options.

    `checked` adds bounds checks, and `shipped_too` copies bankml's helpers so that they get them as well.
    Use it under Numba's compiler lock.
    """

    allocates: bool = False
    checked: bool = False
    shipped_too: bool = False
    _copies: dict[Any, Any] = field(default_factory=dict)

    def compiled(self, function: Any) -> Any:
        """As a function that a Program can run."""
        if is_jitted(function):
            return self.copy(function)
        options = self._options(self._registered_options(function) or {})
        options.pop("forceinline", None)
        return self._function(function, njit(nogil=True, no_cfunc_wrapper=True, **options), "entry")

    def copy(self, value: Any, referrer: FunctionType | None = None) -> Any:
        if isinstance(value, FunctionType | ModuleType) and referrer and not is_followed(value, referrer):
            return value
        if isinstance(value, FunctionType) or is_jitted(value):
            if is_shipped(value) and not self.shipped_too:
                return value
            return self._dispatcher(value) if is_jitted(value) else self._helper(value)
        if isinstance(value, ModuleType) and referrer:
            return self._module(value, referrer)
        if isinstance(value, partial):
            return partial(*self.copy((value.func, *value.args), referrer), **self.copy(value.keywords))
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(self.copy(member, referrer) for member in value)
        if type(value) is list:
            return [self.copy(member, referrer) for member in value]
        if type(value) is dict:
            return {key: self.copy(member, referrer) for key, member in value.items()}
        return value.copy("K") if isinstance(value, np.ndarray) else value

    def _options(self, own: dict[str, Any]) -> dict[str, Any]:
        options = dict(own or SHIPPED_OPTIONS | {"_nrt": self.allocates, "forceinline": True})
        if self.checked:
            options["boundscheck"] = True
            # Unrolled and inlined checks take long to compile, and find nothing more.
            options.pop("pipeline_class", None)
        return options

    def _dispatcher(self, dispatcher: Any) -> Any:
        if dispatcher.targetoptions.get("parallel"):
            raise BankmlError(
                f"{dispatcher.__name__} is compiled with parallel=True. Leave that out: bankml divides the "
                "rows among its own threads, and Numba's may abort the process when two of them enter"
            )
        own = dispatcher.targetoptions | {"pipeline_class": dispatcher._compiler.pipeline_class}
        own.pop("nopython", None)
        decorate = njit(locals=dispatcher.locals, **self._options(own) | {"nogil": True})
        return self._function(dispatcher.py_func, decorate, dispatcher)

    def _helper(self, function: FunctionType) -> Any:
        """The result is still a Python function too, for a `pack` to call."""
        own = self._registered_options(function)
        if own is None:
            return function
        return self._function(function, register_jitable(**self._options(own)), "helper")

    @staticmethod
    def _registered_options(function: FunctionType) -> dict[str, Any] | None:
        """Those given to `register_jitable`. None for an `overload`, whose Python body is not its code."""
        cpu_target.typing_context.refresh()
        known = cpu_target.typing_context._get_global_type(function)
        if known is None:
            return {}
        template = known.templates[0]
        implementation = getattr(template, "_overload_func", template)
        return template._jit_options if implementation.__qualname__.startswith("register_jitable") else None

    def _function(self, function: FunctionType, decorate: Callable[..., Any], role: Any) -> Any:
        if (key := (function, role)) not in self._copies:
            scope = {"__name__": function.__module__, "__builtins__": __builtins__}
            cells = tuple(CellType() for _ in function.__closure__ or ())
            twin = FunctionType(function.__code__, scope, function.__name__, closure=cells)
            twin.__defaults__ = self.copy(function.__defaults__, function)
            twin.__kwdefaults__ = self.copy(function.__kwdefaults__, function)
            # Entered before its references are followed, as they may lead back to it.
            self._copies[key] = decorate(twin)
            scope.update(self.copy(global_values(function), function))
            for cell, original in zip(cells, function.__closure__ or (), strict=True):
                cell.cell_contents = self.copy(original.cell_contents, function)
        return self._copies[key]

    def _module(self, module: ModuleType, referrer: FunctionType) -> ModuleType:
        if (key := (module, referrer)) not in self._copies:
            twin = self._copies[key] = ModuleType(module.__name__)
            vars(twin).update(vars(module) | self.copy(attribute_values(module, referrer), referrer))
        return self._copies[key]

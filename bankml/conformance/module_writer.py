"""Writes a user's functions, and every value that they use, as the text of one module.

Values are written as they are now, and not as the lines that once computed them. A factory's variables
become the module's. Only where two functions mean different things by one name does the second get a factory.
"""

import ast
import builtins
import dataclasses
import keyword
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core import types

from bankml.conformance.data_text import data_text, is_data
from bankml.conformance.definitions import definition_of
from bankml.conformance.function_text import POSTPONED_ANNOTATIONS, header_of, indented, replaced, text_of
from bankml.conformance.library_names import call_that_made, home_of, rung_with
from bankml.conformance.literals import PLAIN, enclosed, plain
from bankml.conformance.numba_decorators import choosers_of, decorators_of
from bankml.conformance.origins import is_users
from bankml.conformance.references import Reach, cell_values, global_values, names_in
from bankml.conformance.refusals import RefusedError, refusal_of, refuse_imports, using
from bankml.errors import BankmlError
from bankml.gguf.formats import DeclaredName
from bankml.matmul.catalogue import resolve_kernel
from bankml_kernels.activations import Activations


class ModuleWriter:
    """`format` is that of the shipped kernels whose parts may have been borrowed."""

    def __init__(self, reach: Reach, format: str | None) -> None:
        self.values: dict[str, Any] = {}  # by the name that each has in the module
        self._reach, self._format = reach, format
        self._names: dict[int, str] = {}  # by id, of what must stay one object
        self._unfinished: dict[str, list[str]] = {}  # with the aliases that wait for each
        self._open: set[int] = set()
        self._imports: set[str] = set()
        self._from: dict[str, set[str]] = defaultdict(set)
        self._blocks: list[str] = []

    def text(self) -> str:
        lines = {line: line.split()[1] for line in sorted(self._imports)}
        for module, names in sorted(self._from.items()):
            line = enclosed(f"from {module} import (", sorted(names), ")")
            lines[line if "\n" in line else re.sub("[()]", "", line)] = module
        groups = [[line for line, module in lines.items() if _import_group(module) == n] for n in range(4)]
        text, after_def = "\n\n".join("\n".join(group) for group in groups if group) + "\n", False
        for block in self._blocks:
            is_def = block.startswith(("def ", "@"))
            text = f"{text.rstrip()}\n\n\n{block}" if is_def or after_def else f"{text}\n{block}"
            after_def = is_def
        return text + "\n"

    def unused(self, wish: str) -> str:
        stem = identifier(wish)
        names = (stem if number == 1 else f"{stem}_{number}" for number in range(1, sys.maxsize))
        return next(name for name in names if name not in self.values and not hasattr(builtins, name))

    def assign(self, name: str, text: str) -> None:
        self._blocks.append(f"{name} = {text}")

    def call(self, function: Any, /, *arguments: Any, **options: Any) -> str:
        """`function` may be its own text."""
        words = [*map(self.expression, arguments)]
        for name, value in options.items():
            with using(name):
                words.append(f"{name}={self.expression(value, name)}")
        return enclosed(
            f"{function if isinstance(function, str) else self.expression(function)}(", words, ")"
        )

    def expression(self, value: Any, wish: str = "helper") -> str:
        if isinstance(value, DeclaredName):  # the model that it runs on carries the declaration
            return self.expression(str(value))
        if id(value) in self._names:
            return self._names[id(value)]
        if type(value) in PLAIN:
            return plain(value)
        if _is_defined_by_user(value) or isinstance(value, ModuleType) or id(value) in self._reach.shared:
            if isinstance(value, ModuleType) or _is_defined_by_user(value):
                own = "np" if value is np else value.__name__
                wish = wish if own == "<lambda>" else own
            self._bind(name := self.unused(wish), value)
            return name
        return self._spelled(value)

    def decorated(self, name: str, function: Any, decorator: str) -> None:
        """Gives `name` to what the decorator makes of the function, which is the user's as a rule."""
        if self.will_define(function):
            with using(function.__name__):
                self._def(name, function, function, [decorator])
        else:
            with using(getattr(function, "__name__", "its function")):
                self.assign(name, f"{decorator}({self.expression(function, 'matvec')})")

    def will_define(self, function: Any) -> bool:
        """Whether `decorated` puts the decorator over its `def`, as nothing else needs the function."""
        is_own = isinstance(function, FunctionType) and is_users(function)
        return is_own and id(function) not in self._reach.shared and not choosers_of(function)

    def _bind(self, name: str, value: Any) -> bool:
        """False if the name means something else here."""
        if name in self.values:
            held = self.values[name]
            return held is value or (type(held) is type(value) in PLAIN and repr(held) == repr(value))
        if hasattr(builtins, name):
            return False
        self.values[name] = value
        if known := self._names.get(id(value)):
            self._unfinished.get(known, self._blocks).append(f"{name} = {known}")
        elif type(value) in PLAIN:
            self.assign(name, plain(value))
        else:
            self._define(name, value)
        return True

    def _define(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType):
            self._names[id(value)] = name
            self._module(name, value)
        elif _is_defined_by_user(value) and not isinstance(value, type):
            self._names[id(value)], self._unfinished[name] = name, []
            self._function(name, value)
            self._blocks += self._unfinished.pop(name)
        else:
            if not is_data(value) and (home := home_of(value)):
                self._from[home[0]].add(home[1] if home[1] == name else f"{home[1]} as {name}")
            else:
                self.assign(name, self._spelled(value))
            if not isinstance(value, tuple | types.Type | np.generic):
                self._names[id(value)] = name

    def _module(self, name: str, module: ModuleType) -> None:
        if not is_users(module):
            self._imports.add(f"import {module.__name__}" + f" as {name}" * (name != module.__name__))
            return
        self.assign(name, self.call(ModuleType, module.__name__))
        for attribute in self._reach.attributes.get(module, ()):
            with using(f"{name}.{attribute}"):
                self.assign(f"{name}.{attribute}", self.expression(vars(module)[attribute], attribute))

    def _import_submodules(self, package: ModuleType, attributes: Sequence[str]) -> None:
        """They are attributes here only because something has imported them."""
        root = package.__name__.partition(".")[0]
        for module in filter(None, (sys.modules.get(f"{package.__name__}.{name}") for name in attributes)):
            if not self._bind(root, sys.modules[root]):
                raise RefusedError(f"{module.__name__}, though {root} is the name of something else")
            self._imports.add(f"import {module.__name__}")
            self._import_submodules(module, attributes)

    def _function(self, name: str, value: Any) -> None:
        function = definition.function if (definition := definition_of(value)) else value
        if function is not value and (id(function) in self._reach.shared or not is_users(function)):
            (decorator,) = decorators_of(value)
            self.assign(name, f"{self._decorator(decorator)}({self.expression(function)})")
            return
        self._def(name, function, value, [])
        for chooser, decorator in choosers_of(function):
            self.values[own := self.unused(chooser.__name__)] = chooser
            self._def(own, chooser, chooser, [self._decorator(decorator)])

    def _decorator(self, decorator: partial[Any]) -> str:
        if decorator.args or decorator.keywords:
            return self.call(decorator.func, *decorator.args, **decorator.keywords)
        return self.expression(decorator.func)

    def _def(self, name: str, function: FunctionType, value: Any, decorators: list[str]) -> None:
        """`value` is the function as other code sees it, inside any Numba decorator."""
        code, used = function.__code__, global_values(function) | cell_values(function)
        refuse_imports(function)
        for missing in names_in(code, "LOAD_GLOBAL"):
            if missing not in used and not hasattr(builtins, missing):
                raise BankmlError(f"{function.__name__} uses {missing}, which is not defined")
        if code.co_flags & POSTPONED_ANNOTATIONS:
            self._from["__future__"].add("annotations")
        text, clashing = text_of(function, name), {}
        for each, held in used.items():
            with using(each, function.__name__):
                if not self._bind(each, held):
                    clashing[each] = self.expression(held, each)
                if isinstance(held, ModuleType) and not is_users(held):
                    self._import_submodules(held, names_in(code, "LOAD_ATTR", "LOAD_METHOD"))
        # Inside its factory, a recursive function goes by the name that it calls.
        inner = next((each for each in clashing if used[each] is value), name)
        clashing.pop(inner, None)
        text = self._with_header(text if inner == name else text_of(function, inner), function)
        with using("a decorator", function.__name__):
            decorators = [*decorators, *map(self._decorator, decorators_of(value))]
        text = "".join(f"@{decorator}\n" for decorator in decorators) + text
        if not clashing and inner == name:
            self._blocks.append(text)
            return
        self.values[factory := self.unused(f"make_{name}")] = None
        self._blocks.append(f"def {factory}({', '.join(clashing)}):\n{indented(text)}\n\n    return {inner}")
        self.assign(name, enclosed(f"{factory}(", (f"{k}={v}" for k, v in clashing.items()), ")"))

    def _with_header(self, text: str, function: FunctionType) -> str:
        """Defaults and annotations were worked out when it was defined, from names that may be gone."""
        header, changes = header_of(text), dict[ast.expr, str]()
        given, named = header.args, function.__kwdefaults__ or {}
        defaults = [*zip(given.defaults, function.__defaults__ or (), strict=False)]
        defaults += [
            (n, named.get(a.arg)) for a, n in zip(given.kwonlyargs, given.kw_defaults, strict=True) if n
        ]
        for node, default in defaults:
            with using("a default", function.__name__):
                changes[node] = self.expression(default)
        annotations = (each.annotation for each in ast.walk(given) if isinstance(each, ast.arg))
        for annotation in filter(None, [*annotations, header.returns]):
            names = {node.id for node in ast.walk(annotation) if isinstance(node, ast.Name)}
            if not all(self._imports_for_annotation(name, function) for name in sorted(names)):
                changes[annotation] = plain(ast.unparse(annotation))
        return replaced(text, changes)

    def _imports_for_annotation(self, name: str, function: FunctionType) -> bool:
        if name not in function.__globals__:
            return hasattr(builtins, name)
        value = function.__globals__[name]
        if self.values.get(name) is value:
            return name not in self._unfinished and not (isinstance(value, ModuleType) and is_users(value))
        is_library = (
            not is_users(value) if isinstance(value, ModuleType) else not is_data(value) and home_of(value)
        )
        return bool(is_library) and not _is_defined_by_user(value) and self._bind(name, value)

    def _spelled(self, value: Any) -> str:
        if id(value) in self._open:
            raise RefusedError(f"a {type(value).__name__} that holds itself")
        self._open.add(id(value))
        borrowed = self._borrowed(value) if type(value) is partial else None
        text = borrowed or (data_text(self, value) if is_data(value) else self._from_library(value))
        self._open.remove(id(value))
        return text

    def _from_library(self, value: Any) -> str:
        if home := home_of(value):
            module, name = home
            if module == "builtins":
                return name
            if module in ("numpy", "numba", "bankml"):
                return f"{self.expression(sys.modules[module])}.{name}"
            self._bind(name := name if self.values.get(name) is value else self.unused(name), value)
            return name
        made, borrowed = call_that_made(value), self._borrowed(value)
        # Of bankml's factories, only those for activations are public.
        if made and (isinstance(value, Activations) or not borrowed):
            return self.call(made.func, *made.args, **made.keywords)
        if borrowed:
            return borrowed
        if dataclasses.is_dataclass(value) and not hasattr(value, "sha256"):
            fields = {field: getattr(value, field.name) for field in dataclasses.fields(value)}
            return self.call(
                type(value), **{f.name: held for f, held in fields.items() if held is not f.default}
            )
        what = f"a {type(value).__name__} that no import gives"
        raise RefusedError(refusal_of(value) or f"{what}, and that cannot be written as text")

    def _borrowed(self, value: Any) -> str | None:
        found = rung_with(value, self._format) if self._format else None
        return found and f"{self.call(resolve_kernel, self._format, found[0])}.{found[1]}"


def identifier(wish: str) -> str:
    name = re.sub(r"\W+", "_", wish, flags=re.ASCII).rstrip("_") if not wish.isidentifier() else wish
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"kernel_{name}".rstrip("_")


def _is_defined_by_user(value: Any) -> bool:
    if definition := definition_of(value):
        return is_users(definition.function)
    return isinstance(value, FunctionType | type) and is_users(value)


def _import_group(module: str) -> int:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return int(package != "__future__")
    return 3 if package.startswith("bankml") else 2

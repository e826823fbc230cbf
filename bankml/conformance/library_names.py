"""Where another process can get a library's value, or one of bankml's, from."""

import gc
import sys
from collections.abc import Iterator
from functools import _lru_cache_wrapper, partial
from types import ModuleType
from typing import Any

from bankml.conformance.origins import KERNELS, is_users
from bankml.matmul.catalogue import ladder, opt_in_rungs

_PARTS = "activations", "pack", "matvec", "matmul"


def home_of(value: Any) -> tuple[str, str] | None:
    """A module and a name in it: the shortest way in, as the library's own manual would give."""
    origin = getattr(value, "__module__", None) or type(value).__module__
    parts, own = str(origin).lstrip("_").split("."), getattr(value, "__name__", None)
    packages = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
    packages[1:1] = ["numba.extending"] * (parts[0] == "numba")
    for modules in (
        packages,
        sorted(sys.modules, key=lambda name: ("._" in f".{name}", name.count("."), name)),
    ):
        for module in modules:
            values = vars(sys.modules[module]) if isinstance(sys.modules.get(module), ModuleType) else {}
            if isinstance(own, str) and values.get(own) is value:
                names = [own]
            else:
                is_near = module.partition(".")[0] == ("types" if parts[0] == "builtins" else parts[0])
                names = [name for name, held in values.items() if held is value] if is_near else []
            if names and not is_users(sys.modules[module]):
                return module, names[0]
    return None


def call_that_made(value: Any) -> partial[Any] | None:
    """For what a cached factory of bankml's returned, as `biased(8, 32)`: the factory and its arguments."""
    for factory in _cached_factories():
        # A cache has no other way to show its keys.
        for table in (each for each in gc.get_referents(factory) if type(each) is dict):
            for key in (
                key for key, result in table.items() if result is value and table is not vars(factory)
            ):
                words = key if isinstance(key, tuple) else (key,)
                mark = next((at for at, word in enumerate(words) if type(word) is object), len(words))
                options = dict(zip(words[mark + 1 :: 2], words[mark + 2 :: 2], strict=True))
                return partial(factory, *words[:mark], **options)
    return None


def rung_with(value: Any, format: str) -> tuple[str, str] | None:
    """For a part that is borrowed from a shipped kernel: that kernel's name, and the part's."""
    rungs = *ladder(format), *opt_in_rungs(format)
    return next(
        ((rung.name, part) for rung in rungs for part in _PARTS if getattr(rung, part) is value), None
    )


def _cached_factories() -> Iterator[Any]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == KERNELS:
            for value in vars(module).values():
                if isinstance(value, _lru_cache_wrapper) and value.__module__ == name:
                    yield value

"""What lower layers can ask of higher ones. The package's root says who answers."""

from pkgutil import resolve_name
from typing import Any


class Hook:
    def register(self, home: str) -> None:
        """`home` is "module:function", and is imported at the first call, as it may need an extra."""
        self._home = home

    def __call__(self, *arguments: Any) -> Any:
        return resolve_name(self._home)(*arguments)


engine_html, kernel_html = Hook(), Hook()  # how a notebook shows one
gpu_rungs, gpu_rung_named = Hook(), Hook()  # from a format, and from a format and a name
ggml_quantise = Hook()  # from values, the name of one of ggml's types, and an importance or None
llama_miniature = Hook()  # what llama-quantize makes of a model with two rows in each matrix
persona_row = Hook()  # the function of the gate's row with this name

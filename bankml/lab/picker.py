"""A menu of kernels for each of a model's formats and ops, with the notebook's own among them."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

from bankml.conformance.draft import Draft, Version, as_draft
from bankml.conformance.references import digest
from bankml.engine import Engine
from bankml.errors import BankmlError
from bankml.lab.background import Background
from bankml.matmul.catalogue import ladder, opt_in_rungs
from bankml.model.binding import users_kernels
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import OpKernel

AS_LOADED, YOURS = "as loaded", "yours: "
CONTROL = {"style": {"description_width": "9.5em"}, "layout": {"width": "22.5em"}}


class Picker(widgets.Box):
    """A user's kernel is remembered by its variable, so running its cell again takes effect here too."""

    def __init__(
        self,
        namespace: Mapping[str, Any] | None,
        on_change: Callable[[], None] = lambda: None,
        after_cell: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(layout={"flex_flow": "row wrap"})
        self._shell = get_ipython()
        self._namespace = getattr(self._shell, "user_ns", {}) if namespace is None else namespace
        self._on_change, self._after_cell, self._refreshing = on_change, after_cell, False
        self.menus: dict[str, widgets.Dropdown] = {}
        self._applied: tuple[object, Engine] | None = None
        self._codes: dict[tuple[str, str], object] = {}  # of the user's kernels in it, by kind and variable
        if self._shell:
            self._shell.events.register("post_run_cell", self._cell_ran)

    def show(self, engine: Engine) -> None:
        """Choices for formats and ops that the last model had too are kept."""
        sites = sorted(engine.model.kernels, key=lambda site: not site.is_matmul)
        self.menus = {site.kind: self.menus.get(site.kind) for site in sites}
        for kind, menu in self.menus.items():
            if menu is None:
                self.menus[kind] = widgets.Dropdown(description=kind, options=[AS_LOADED], **CONTROL)
                self.menus[kind].observe(lambda _: self._refreshing or self._on_change(), "value")
        self.refresh()
        self.children = tuple(self.menus.values())

    def refresh(self) -> None:
        self._refreshing = True
        try:
            for kind, menu in self.menus.items():
                rungs = *ladder(kind, gpu=True), *opt_in_rungs(kind)
                chosen, yours = menu.value, (YOURS + name for name in self._variables(kind))
                options = tuple(dict.fromkeys([AS_LOADED, *(rung.name for rung in rungs), *yours, chosen]))
                if options != menu.options:
                    menu.options, menu.value = options, chosen
        finally:
            self._refreshing = False

    def applied_to(self, loaded: Engine) -> Engine:
        """The same engine as last time, with its packed weights and cached prompt, if nothing has changed."""
        chosen = {kind: menu.value for kind, menu in self.menus.items() if menu.value != AS_LOADED}
        yours = [(kind, name.removeprefix(YOURS)) for kind, name in chosen.items() if name.startswith(YOURS)]
        self._codes = {choice: self._code(*choice) for choice in yours}
        choices = chosen | {kind: self._kernel(kind, name) for kind, name in yours}
        wanted = loaded, chosen, self._codes
        if self._applied is None or self._applied[0] != wanted:
            self._applied = None  # frees its weights before the next are packed
            self._applied = wanted, loaded.with_kernels(choices) if choices else loaded
        return self._applied[1]

    def edited(self) -> list[str]:
        """The variables whose kernels are not what they were when the menus were last applied."""
        return [name for (kind, name), code in self._codes.items() if self._code(kind, name) != code]

    def left_behind(self) -> list[str]:
        """The kernels of the last engine whose code the notebook no longer has."""
        names = []
        for version, sites in users_kernels(self._applied[1].model.kernels if self._applied else {}).items():
            namesakes = [k for k in self._variables(sites[0].kind).values() if k.name == version.name]
            codes = [getattr(as_draft(kernel), "sha256", None) for kernel in namesakes]
            if version.is_outdated or (codes and version.sha256 not in codes):
                names.append(version.name)
        return names

    def close(self) -> None:
        shell, self._shell = getattr(self, "_shell", None), None
        if shell:
            shell.events.unregister("post_run_cell", self._cell_ran)
        super().close()

    def _cell_ran(self, _: object) -> None:
        self.refresh()
        self._after_cell()

    def _variables(self, kind: str) -> dict[str, Kernel | OpKernel]:
        return {
            name: value
            for name, value in list(self._namespace.items())
            if not name.startswith("_")
            and isinstance(value, Kernel | OpKernel)
            and (value.format.upper() if isinstance(value, Kernel) else value.op) == kind
        }

    def _code(self, kind: str, name: str) -> object:
        kernel = self._variables(kind).get(name)
        return (kernel.name, kernel.sha256) if isinstance(kernel, Draft | Version) else digest(kernel)

    def _kernel(self, kind: str, name: str) -> Kernel | OpKernel:
        if (kernel := self._variables(kind).get(name)) is None:
            raise BankmlError(f"{name} is no longer a {kind} kernel in this notebook; choose another")
        return kernel


class Panel(widgets.VBox):
    """Menus of kernels, and work that runs in the background."""

    _background: Background
    _picker: Picker

    def wait(self) -> None:
        self._background.wait()

    def close(self) -> None:
        if hasattr(self, "_picker"):
            self._background.cancel()
            self._picker.close()
        super().close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} panel: run this cell in JupyterLab to use it>"

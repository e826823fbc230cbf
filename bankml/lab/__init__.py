"""Tools for a notebook: your own kernels, their races and assembly, and the panels."""

from bankml.lazy import exports

# Imported on first use, so that writing a kernel loads no widgets and `bankml lab` no compiler.
_HOMES = {
    "assembly": "bankml.lab.listing",
    "sweep": "bankml.lab.variants",
    "Workbench": "bankml.lab.workbench",
    "Chat": "bankml.lab.chat",
}

__all__, __getattr__, __dir__ = exports(__name__, _HOMES)

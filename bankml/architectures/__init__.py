"""One record for each architecture. Loading, converting and synthesising read it, and never test a name."""

import pkgutil
from importlib import import_module

from bankml.architectures.record import Architecture

# A record is found by being in this folder.
_MODULES = [import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
_RECORDS = [each for module in _MODULES for each in vars(module).values() if isinstance(each, Architecture)]
ARCHITECTURES = {architecture.name: architecture for architecture in _RECORDS}
MODEL_TYPES = {name: each for each in _RECORDS for name in each.model_types or (each.name,)}

__all__ = ["ARCHITECTURES", "MODEL_TYPES", "Architecture"]

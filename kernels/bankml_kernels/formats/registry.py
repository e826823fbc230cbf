"""Every format that has a record, by name. A module in this folder is all that it takes to be listed."""

import pkgutil
from importlib import import_module

from bankml_kernels import formats
from bankml_kernels.formats.checks import records_in

RECORDS = records_in(
    import_module(f"{formats.__name__}.{found.name}") for found in pkgutil.iter_modules(formats.__path__)
)

"""Every format that has a record, by name. A module in this folder is all that it takes to be listed."""

import pkgutil
from importlib import import_module

from bankml_kernels import formats
from bankml_kernels.formats.record import Record

_MODULES = [
    import_module(f"{formats.__name__}.{found.name}") for found in pkgutil.iter_modules(formats.__path__)
]
_FOUND = {value for module in _MODULES for value in vars(module).values() if isinstance(value, Record)}
RECORDS = {record.name: record for record in sorted(_FOUND, key=lambda record: (record.type_id, record.name))}

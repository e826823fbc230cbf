"""One record for each architecture. Loading, converting and synthesising read it, and never test a name."""

import pkgutil
from importlib import import_module

from bankml.architectures.record import Architecture


def found_records() -> tuple[dict[str, Architecture], dict[str, Architecture]]:
    """Those in this folder, by name and by model type. A stray copy must not take another's place."""
    by_name, by_type, homes = dict[str, Architecture](), dict[str, Architecture](), dict[Architecture, str]()
    for _, file, _ in pkgutil.iter_modules(__path__):
        values = vars(import_module(f"{__name__}.{file}")).values()
        for record in (each for each in values if isinstance(each, Architecture)):
            homes.setdefault(record, f"{file}.py")
            types = (("model type", by_type, name) for name in record.model_types or [record.name])
            for kind, known, name in ("name", by_name, record.name), *types:
                if (other := known.setdefault(name, record)) is not record:
                    raise ValueError(
                        f"architectures in {homes[other]} and {file}.py share the {kind} {name!r}"
                    )
    return by_name, by_type


ARCHITECTURES, MODEL_TYPES = found_records()

__all__ = ["ARCHITECTURES", "MODEL_TYPES", "Architecture"]

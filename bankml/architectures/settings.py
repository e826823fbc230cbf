"""Checked reads of a checkpoint's config.json. Each refusal names the setting."""

from typing import Any

from bankml.errors import BankmlError

Settings = dict[str, Any]
_MAX_SIZE = (1 << 31) - 1


def require(settings: Settings, fixed: Settings) -> None:
    for key, only in fixed.items():
        if settings.get(key, only) != only:
            raise BankmlError(f"{key} is {settings[key]!r:.60}; only {only!r} is supported")


def present(settings: Settings, key: str, default: Any = None) -> Any:
    if (value := settings.get(key, default)) is None:
        raise BankmlError(f"{key} is missing")
    return value


def size(
    settings: Settings, key: str, default: int | None = None, limit: int = _MAX_SIZE, least: int = 1
) -> int:
    value = present(settings, key, default)
    if type(value) not in (int, float) or not least <= value <= limit or value % 1:
        raise BankmlError(f"{key} must be a whole number from {least} to {limit}, not {value!r:.60}")
    return int(value)


def positive(settings: Settings, key: str, default: float | None = None) -> float:
    value = present(settings, key, default)
    if type(value) not in (int, float) or not 1e-38 < value < 1e38:
        raise BankmlError(f"{key} must be a positive number within float32's range, not {value!r:.60}")
    return float(value)


def without_nulls(settings: Settings) -> Settings:
    """transformers treats a null as absent."""
    return {key: value for key, value in settings.items() if value is not None}


def section(settings: Settings, key: str) -> Settings:
    if not isinstance(value := settings.get(key, {}), dict):
        raise BankmlError(f"{key} must be a JSON object, not {value!r:.60}")
    return without_nulls(value)


def layers_of_type(settings: Settings, kind: str, layers: int) -> frozenset[int]:
    """Those that `layer_types` calls `kind`. The others must have full attention."""
    types = present(settings, "layer_types")
    if not isinstance(types, list) or any(each not in (kind, "full_attention") for each in types):
        raise BankmlError(f"layer_types must be a list of {kind} and full_attention, not {types!r:.60}")
    if len(types) != layers:
        raise BankmlError(f"layer_types has {len(types)} entries, but num_hidden_layers is {layers}")
    return frozenset(layer for layer, each in enumerate(types) if each == kind)


def flag(settings: Settings, key: str) -> bool:
    value = settings.get(key, False)
    if not isinstance(value, bool):
        raise BankmlError(f"{key} must be true or false, not {value!r:.60}")
    return value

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


def size(settings: Settings, key: str, default: int | None = None, limit: int = _MAX_SIZE) -> int:
    value = present(settings, key, default)
    if type(value) not in (int, float) or not 1 <= value <= limit or value % 1:
        raise BankmlError(f"{key} must be a whole number from 1 to {limit}, not {value!r:.60}")
    return int(value)


def positive(settings: Settings, key: str, default: float | None = None) -> float:
    value = present(settings, key, default)
    if type(value) not in (int, float) or not 1e-38 < value < 1e38:
        raise BankmlError(f"{key} must be a positive number within float32's range, not {value!r:.60}")
    return float(value)


def flag(settings: Settings, key: str) -> bool:
    value = settings.get(key, False)
    if not isinstance(value, bool):
        raise BankmlError(f"{key} must be true or false, not {value!r:.60}")
    return value

"""Sampler settings as llama.cpp reads them, from a GGUF's `general.sampling.*` keys or from a request."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from bankml.errors import BankmlError
from bankml.text.sampling_settings import INT32_MAX, RANGES, STAGES, Sampling

NUMERIC_SETTINGS = {name: type(low) for name, (low, _) in RANGES.items()}
_SAME_KEYS = "top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold"
_KEYS = {name: name for name in (*_SAME_KEYS, "mirostat", "mirostat_tau", "mirostat_eta")}
_KEYS |= {"temperature": "temp", "repeat_last_n": "penalty_last_n", "repeat_penalty": "penalty_repeat"}
_KEYS |= {"samplers": "sequence"}
_KNOWN = (*STAGES, "infill")  # `Sampling` refuses the last by name
_LETTERS = dict(zip("edskypmxtai", _KNOWN, strict=True))
_SPELLINGS = {name.replace("_", joint): name for name in _KNOWN for joint in ("_", "-", "")}
_SPELLINGS |= {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p"}


def file_sampling(metadata: Mapping[str, Any], but: Collection[str] = ()) -> dict[str, Any]:
    """The fields of `Sampling` that the header sets, except those in `but`."""
    found = {}
    for name, key in _KEYS.items():
        if name not in but and (value := metadata.get(f"general.sampling.{key}")) is not None:
            try:
                found[name] = _read(name, value)
                Sampling(**{name: found[name]})
            except (BankmlError, ValueError, TypeError, OverflowError):
                message = f"the file's general.sampling.{key} is {value!r:.100}, which cannot be used"
                raise BankmlError(f"{message}; give {name} yourself") from None
    return found


def _read(name: str, value: Any) -> Any:
    if name == "samplers":
        return stages_named(str(value).split(";")) if value else Sampling.samplers
    if not math.isfinite(number := float(value)):
        raise ValueError(value)
    # llama.cpp prints the float32 to six places, and reads that. So 0.95 stays 0.95.
    return within_range(name, NUMERIC_SETTINGS[name](round(number, 6)))


def within_range(name: str, value: float) -> float:
    """What a value past a setting's range comes to. A window of -1 is the whole context."""
    if name in ("repeat_last_n", "dry_penalty_last_n") and value == -1:
        return INT32_MAX
    if name == "dry_base" and value < 1:
        return Sampling.dry_base
    low, high = RANGES[name]
    return value if name == "repeat_penalty" else min(max(value, low), high)


def stages_named(names: str | list[Any]) -> list[str]:
    """From names, or a letter for each. Like llama.cpp, it passes over those that are no stage at all."""
    known = _LETTERS if isinstance(names, str) else _SPELLINGS
    return [known[spelling] for name in names if (spelling := str(name).lower()) in known]

"""The sampler's settings, and what each may be."""

from dataclasses import dataclass, fields

import numpy as np

from bankml.errors import BankmlError
from bankml.text.checks import checked_count, checked_text

INT32_MAX = 2**31 - 1
ANY_SEED = (None, -1, 2**32 - 1)  # the numbers are llama.cpp's way of asking for a random one
MAX_BREAKERS = 256
FLOAT32_MAX, _TINY = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)
_NUMBER = (int, float, np.integer, np.floating)
_ANY, _SHARE, _COUNT = (-FLOAT32_MAX, FLOAT32_MAX), (0.0, 1.0), (0, INT32_MAX)
RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0.0, FLOAT32_MAX),
    "repeat_penalty": (_TINY, FLOAT32_MAX),
    "dry_base": (1.0, FLOAT32_MAX),
    "adaptive_target": (-FLOAT32_MAX, 1.0),
    "adaptive_decay": (0.0, 0.99),
    "mirostat": (0, 2),
    **dict.fromkeys(["top_p", "min_p", "typical_p", "xtc_probability", "xtc_threshold"], _SHARE),
    **dict.fromkeys(
        ["top_k", "repeat_last_n", "min_keep", "dry_allowed_length", "dry_penalty_last_n"], _COUNT
    ),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "top_n_sigma", "dry_multiplier"], _ANY),
    **dict.fromkeys(["dynatemp_range", "dynatemp_exponent", "mirostat_tau", "mirostat_eta"], _ANY),
}
_USUAL_ORDER = "penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"
STAGES = (*_USUAL_ORDER, "adaptive_p")


@dataclass(frozen=True)
class Sampling:
    """Sampler settings, with llama.cpp's names and defaults."""

    temperature: float = 0.8  # 0 takes the most likely token
    top_k: int = 40  # 0 is off
    top_p: float = 0.95  # 1 is off
    min_p: float = 0.05  # 0 is off
    repeat_penalty: float = 1.0  # 1 is off
    repeat_last_n: int = 64  # how many tokens the three penalties look back over
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None  # None picks one
    # The rest are off by default.
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    mirostat: int = 0  # 1 or 2 replaces every stage but the temperature
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    adaptive_target: float = -1.0
    adaptive_decay: float = 0.9
    min_keep: int = 0
    samplers: tuple[str, ...] = _USUAL_ORDER

    def __post_init__(self) -> None:
        for name, (low, high) in RANGES.items():
            value = getattr(self, name)
            if isinstance(low, int):
                checked_count(name, value, low, int(high))
            elif isinstance(value, bool) or not isinstance(value, _NUMBER) or not low <= value <= high:
                raise BankmlError(f"{name} must be a number from {low:.3g} to {high:.3g}, not {value!r}")
        if self.seed is not None:
            checked_count("seed", self.seed, -1, 2**32 - 1)
        for name, most in ("dry_sequence_breakers", MAX_BREAKERS), ("samplers", 2 * len(STAGES)):
            if not isinstance(texts := getattr(self, name), list | tuple) or len(texts) > most:
                raise BankmlError(f"{name} must be a list of at most {most} strings")
            object.__setattr__(self, name, tuple(checked_text(text, f"each of {name}") for text in texts))
        if unknown := [name for name in self.samplers if name not in STAGES]:
            raise BankmlError(f"samplers has {unknown[0]!r:.100}; the stages are {', '.join(STAGES)}")


SETTING_NAMES = [setting.name for setting in fields(Sampling)]
RARE_SETTINGS = frozenset(SETTING_NAMES[SETTING_NAMES.index("seed") + 1 :])


def is_usual(sampling: Sampling) -> bool:
    """Whether only the penalties, top-k, top-p, min-p and a fixed temperature act, in that order."""
    switches = sampling.top_n_sigma, sampling.xtc_probability, sampling.dynatemp_range, sampling.mirostat
    is_off = max(switches) <= 0 and sampling.typical_p == 1 and not sampling.dry_multiplier
    return is_off and sampling.min_keep <= 1 and sampling.samplers == _USUAL_ORDER

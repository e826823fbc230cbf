"""A recipe gives some matrices a format of their own: by shell patterns, or by llama-quantize's file."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from bankml.errors import BankmlError, errors_as
from bankml.files import read_text
from bankml.gguf.formats import Format, model_format_named
from bankml.gguf.mixtures import is_mixture
from bankml.hub.mixes import require_a_fit
from bankml.outputs import text_kind
from bankml.parsing import json_object

MAX_RECIPE_BYTES, MAX_RULES = 1 << 20, 8192
TENSOR_TYPES = text_kind("recipe", r"(\^[\w\\.]+\$=\w+\n)+\Z", MAX_RECIPE_BYTES)
RecipeChoice = Mapping[str, str | Format] | str | os.PathLike[str] | None
# What the user wrote, whether it takes a tensor's name, and the format. The last that matches wins.
Rule = tuple[str, Callable[[str], object], Format]


def rules_of(recipe: RecipeChoice) -> list[Rule]:
    if isinstance(recipe, str | os.PathLike):
        return _read(Path(recipe).expanduser())
    if not isinstance(recipe, Mapping | None):
        raise BankmlError(f"a recipe is a dict from patterns to formats, or a file; not {recipe!r:.80}")
    return [(str(pattern), matcher(pattern), matrix_format(name)) for pattern, name in (recipe or {}).items()]


def matcher(pattern: str) -> Callable[[str], bool]:
    """As for kernels, ".weight" may be left out. So may the layer: "ffn_down" is that of every block."""
    whole = str(pattern).strip().lower()
    forms = [f"{start}{whole}{end}" for start in ("", "blk.*.") for end in ("", ".weight")]
    return lambda name: any(fnmatchcase(name, form) for form in forms)


def asked_formats(rules: list[Rule], widths: Mapping[str, int]) -> dict[str, Format]:
    """By name, for those of a model's matrices that a rule takes. A format may yet need a stand-in."""
    if len(rules) > MAX_RULES:
        raise BankmlError(f"the recipe has {len(rules):,} rules, and the limit is {MAX_RULES:,}")
    asked: dict[str, Format] = {}
    for pattern, matches, format in rules:
        names = matching(pattern, matches, widths)
        require_a_fit(format, (widths[name] for name in names), f"that {pattern!r} names")
        asked |= dict.fromkeys(names, format)
    return asked


def matching(pattern: str, matches: Callable[[str], object], names: Collection[str]) -> list[str]:
    if found := list(filter(matches, names)):
        return found
    kinds = dict.fromkeys(re.sub(r"^blk\.\d+", "blk.*", name).removesuffix(".weight") for name in names)
    raise BankmlError(f"{pattern!r} matches no matrix of this model; it has {', '.join(kinds)}")


def tensor_types(formats: Mapping[str, Format]) -> list[str]:
    """The values of llama-quantize's --tensor-type, and the lines of its --tensor-type-file."""
    return [f"^{re.escape(name)}$={format.name.lower()}" for name, format in formats.items()]


def matrix_format(name: str | Format) -> Format:
    if is_mixture(name):
        raise BankmlError(f"{name} is a mixture for a whole model; a matrix takes one type, such as Q4_K")
    return model_format_named(name.strip() if type(name) is str else name)


def _read(path: Path) -> list[Rule]:
    text = read_text(path, MAX_RECIPE_BYTES)
    if path.suffix.lower() == ".json":
        rules = rules_of(json_object(text, str(path)))
    else:  # there, the first that matches wins
        lines = enumerate(re.sub(r"[ \t]*=[ \t]*", "=", text).splitlines(), 1)
        rules = [_rule(word, f"line {n} of {path}") for n, line in lines for word in line.split()][::-1]
    if not rules:
        raise BankmlError(f"{path} holds no rule")
    return rules


def _rule(word: str, place: str) -> Rule:
    pattern, _, name = word.partition("=")
    if not (pattern and name):
        raise BankmlError(f"{place} has {word!r:.80} where REGEX=TYPE belongs, such as ffn_down=Q5_K")
    with errors_as(f"{place} has {pattern!r:.80}, which is no regular expression", re.error):
        return pattern, re.compile(pattern, re.IGNORECASE).search, matrix_format(name)

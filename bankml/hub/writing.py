"""`bankml.convert`: a conversion to a place that the user chose."""

import os
from pathlib import Path

from bankml import outputs
from bankml.gguf import Format, inspect
from bankml.gguf.importance import ImatrixChoice, imatrix_of
from bankml.gguf.mixtures import target_named
from bankml.hub import convert as conversion
from bankml.hub.imported import find_imported
from bankml.hub.recipes import RecipeChoice, rules_of
from bankml.hub.replacing import converted_kind
from bankml.hub.sources import DEFAULT_FORMAT, locate_source
from bankml.outputs import Output


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: str | Format = DEFAULT_FORMAT,
    *,
    imatrix: ImatrixChoice = None,
    recipe: RecipeChoice = None,
    progress: bool = True,
) -> list[str]:
    """Writes a GGUF file, and returns notes on what it could not do as asked.

    `format` is a type for every matrix, or one of llama-quantize's mixtures. `recipe` gives some matrices
    another type: it is a dict from patterns to formats, or a file.
    """
    source, path = os.fspath(source), Path(out).expanduser()
    check_place(source, path, imatrix, recipe)
    target_named(format)
    importance, rules = imatrix_of(imatrix), rules_of(recipe)
    found, name = locate_source(source, progress)
    return conversion.convert(found, path, format, name, progress, importance, rules)


def check_place(source: str, out: Path, *inputs: object) -> None:
    """Before anything is downloaded, so it looks only at what is here."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if not os.path.lexists(path) and (imported := find_imported(source)):
        path = imported.path
    files = [each for each in inputs if isinstance(each, str | os.PathLike)]
    outputs.check([Output(out, converted_kind(path))], [*inspect(path).paths, *files])

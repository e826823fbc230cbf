"""`bankml models list|verify|remove|catalogue`"""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial

from bankml.cli.common import add_action
from bankml.errors import BankmlError
from bankml.hub import importing
from bankml.hub.catalogue import CATALOGUE
from bankml.hub.imported import ImportedModel, find_imported, imported_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_list, json=False)
    action = partial(add_action, parser.add_subparsers(metavar="ACTION"))
    action("list", _list, "list the imported models").add_argument("--json", action="store_true")
    verifier = action("verify", _verify, "hash models again; by default, all of them")
    verifier.add_argument("names", nargs="*", metavar="NAME")
    remover = action("remove", _remove, "delete models; your own files, and Ollama's, stay")
    remover.add_argument("names", nargs="*", metavar="NAME")
    remover.add_argument("--unfinished", action="store_true", help="delete partial downloads")
    action("catalogue", _catalogue, "list the short names that `bankml pull` takes")


def _each(names: Iterable[str], act: Callable[[str], object]) -> int:
    """One damaged model must not hide the rest."""
    status = 0
    for name in names:
        try:
            act(name)
        except BankmlError as error:
            print(f"bankml: {error}", file=sys.stderr)
            status = 1
    return status


def _list(arguments: argparse.Namespace) -> int:
    models: list[ImportedModel] = []
    status = _each(imported_names(), lambda name: models.extend(filter(None, [find_imported(name)])))
    if arguments.json:
        print(json.dumps({"version": 1, "models": [asdict(model) for model in models]}, indent=2))
        return status
    for model in models:
        size = f"{model.nbytes / 1e6:,.0f} MB"
        print(f"{model.name:32} {size:>10}  {model.sha256[:12]}  {model.source!r}, licence {model.licence!r}")
    if not models:
        print("No models are imported. `bankml models catalogue` suggests some.")
    return status


def _verify(arguments: argparse.Namespace) -> int:
    return _each(
        arguments.names or imported_names(), lambda name: print(f"{importing.verify(name).name}: intact")
    )


def _remove(arguments: argparse.Namespace) -> int:
    if arguments.unfinished:
        importing.remove_unfinished()
    elif not arguments.names:
        raise BankmlError("name a model to remove, or give --unfinished")
    return _each(arguments.names, _remove_one)


def _remove_one(name: str) -> None:
    for path in importing.remove(name):
        print(f"Kept {str(path)!r}, which the model's record does not name.")


def _catalogue(_: argparse.Namespace) -> None:
    for name, listed in CATALOGUE.items():
        print(f"{name:22} {listed.source:44} {'run' if listed.has_been_run else 'not run'} by this project")

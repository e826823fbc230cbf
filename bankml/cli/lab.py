import argparse
import os
import sys
from itertools import islice
from pathlib import Path

from bankml.errors import BankmlError
from bankml.lab.notebooks import KEPT, copy_course

_OWN_OPTIONS = "--copy-only", "--port", "--no-browser", "--help", "-h"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any other option, such as --allow-root or --ip, is passed on to JupyterLab."
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path("bankml-lab"),
        metavar="FOLDER",
        help="default: %(default)s",
    )
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.add_argument("--port", type=int, help="JupyterLab's; by default the first free one from 8888")
    parser.add_argument("--no-browser", action="store_true", help="print the address, and open nothing")


def split_arguments(words: list[str]) -> tuple[list[str], list[str]]:
    """Ours, and JupyterLab's. argparse would take the value in `--ip 0.0.0.0` for the folder."""
    ours, theirs, rest = list[str](), list[str](), iter(words)
    for word in rest:
        name, joined, _ = word.partition("=")
        if word == "--":
            ours += word, *rest
        elif not word.startswith("-") or any(option.startswith(name) for option in _OWN_OPTIONS):
            ours.append(word)
        else:
            theirs += word, *islice(rest, not joined and _takes_value(name))
    return ours, theirs


def _takes_value(option: str) -> bool:
    from jupyter_server.serverapp import flags as server_flags
    from jupyterlab.labapp import LabApp

    return option.lstrip("-") not in {*LabApp.flags, *server_flags, "help-all", "version"}


def run(arguments: argparse.Namespace) -> None:
    if arguments.copy_only and arguments.passed_on:
        raise BankmlError(
            f"{arguments.passed_on[0]} would be for JupyterLab, which --copy-only does not start"
        )
    folder = arguments.folder.expanduser()
    outcomes = copy_course(folder)
    for name, outcome in outcomes.items():
        print(f"{folder / name}: {outcome}")
    if KEPT in outcomes.values():
        print("For a fresh copy of a notebook, move yours away and run this again.")
    if not arguments.copy_only:
        options = ["--no-browser"] * arguments.no_browser
        options += [f"--port={arguments.port}"] * (arguments.port is not None)
        options += arguments.passed_on
        sys.stdout.flush()
        # This Python's JupyterLab, so that its notebooks find this bankml.
        os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", str(folder.absolute()), *options])

import argparse
import os
import sys
from pathlib import Path

from bankml.lab.notebooks import KEPT, copy_course


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.folder.expanduser()
    outcomes = copy_course(folder)
    for name, outcome in outcomes.items():
        print(f"{folder / name}: {outcome}")
    if KEPT in outcomes.values():
        print("For a fresh copy of a notebook, move yours away and run this again.")
    if not arguments.copy_only:
        options = ["--no-browser"] * arguments.no_browser
        options += [f"--port={arguments.port}"] * (arguments.port is not None)
        sys.stdout.flush()
        # This Python's JupyterLab, so that its notebooks find this bankml.
        os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *options, str(folder.absolute())])
    return 0

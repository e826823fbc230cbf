import argparse
from pathlib import Path

from bankml.lab.notebooks import export_html


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("notebook", type=Path, metavar="NOTEBOOK")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: the notebook's name, with .html")
    parser.add_argument("--execute", action="store_true", help="run it first, and show the new outputs")


def run(arguments: argparse.Namespace) -> None:
    notebook = arguments.notebook.expanduser()
    out = arguments.out.expanduser() if arguments.out else notebook.parent / f"{notebook.stem}.html"
    export_html(notebook, out, arguments.execute)
    print(f"Wrote {out}")

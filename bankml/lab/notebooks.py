"""The course's notebooks as a user's own copy, and any notebook as a page."""

import os
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bankml import outputs
from bankml.errors import BankmlError
from bankml.files import read_text
from bankml.outputs import NEW, Kind, Output, text_in

MAX_NOTEBOOK_BYTES = 256 * 2**20
COPIED, UNCHANGED, KEPT = "copied", "up to date", "kept, as it differs from the shipped one"
_WIDGET = "application/vnd.jupyter.widget-view+json"
# nbconvert's own page fetches these scripts from other hosts.
_OFFLINE_TEMPLATE = """
{% extends "lab/index.html.j2" %}
{% block html_head_js %}{% endblock %}
{% block html_head_js_mathjax %}{% endblock %}
{% block html_head_js_mermaidjs %}{% endblock %}
{% block jupyter_widgets %}{% endblock %}
"""


def copy_course(folder: Path) -> dict[str, str]:
    """What became of each notebook. Nothing that is already there is ever replaced."""
    course = files("bankml") / "notebooks"  # in a checkout, a link to the top-level folder
    shipped = (
        [entry for entry in course.iterdir() if entry.name.endswith(".ipynb")] if course.is_dir() else []
    )
    if not shipped:
        raise BankmlError(
            "this installation holds no notebooks; install from a wheel, or a clone with its links"
        )
    outcomes = {}
    for notebook in sorted(shipped, key=lambda entry: entry.name):
        target, content = folder / notebook.name, notebook.read_bytes()
        if os.path.lexists(target):
            same = target.is_file() and os.access(target, os.R_OK) and target.read_bytes() == content
            outcomes[notebook.name] = UNCHANGED if same else KEPT
            continue
        outputs.write({Output(target, NEW): content})
        outcomes[notebook.name] = COPIED
    return outcomes


def export_html(path: Path, out: Path, execute: bool = False) -> None:
    """One file that needs no network. The notebook itself is left as it is."""
    from nbconvert import HTMLExporter

    if out.suffix.lower() not in (".html", ".htm"):
        raise BankmlError(f"the page's name must end in .html, and {out} does not")
    written = Output(out, Kind("notebook's page", _is_page))
    outputs.check([written], [path])
    notebook = _read(path)
    if execute:
        _execute(notebook, path)
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            output.get("data", {}).pop(_WIDGET, None)  # it needs a running kernel, so its text is shown
    exporter = HTMLExporter(raw_template=_OFFLINE_TEMPLATE, embed_images=True)
    page, _ = exporter.from_notebook_node(
        notebook, {"metadata": {"name": path.stem, "path": str(path.parent)}}
    )
    outputs.write({written: page.encode()}, [path])


def _is_page(path: Path) -> bool:
    """nbconvert's own page has scripts in its head."""
    head, body, _ = text_in(path).partition('<body class="jp-Notebook"')
    return bool(body) and "<script" not in head


def _read(path: Path) -> Any:
    import nbformat

    text = read_text(path, MAX_NOTEBOOK_BYTES)
    try:
        notebook = nbformat.convert(nbformat.reader.reads(text), 4)
        nbformat.validate(notebook)
    except (ValueError, TypeError, AttributeError, RecursionError, nbformat.ValidationError) as error:
        raise BankmlError(f"{path} is not a notebook: {str(error).splitlines()[0]:.200}") from error
    return notebook


def _execute(notebook: Any, path: Path) -> None:
    from jupyter_client.kernelspec import NoSuchKernel
    from nbclient import execute
    from nbclient.exceptions import CellExecutionError, DeadKernelError
    from traitlets.config import Config

    try:
        with TemporaryDirectory() as private:  # unlike a port, a socket in here is closed to other users
            sockets = Config(KernelManager={"transport": "ipc", "ip": f"{private}/kernel"})
            execute(notebook, cwd=str(path.parent), config=sockets)
    except CellExecutionError as error:
        raise BankmlError(f"a cell of {path} raised {error.ename}: {error.evalue}") from error
    except (DeadKernelError, NoSuchKernel) as error:
        raise BankmlError(f"cannot run {path}: {error}") from error

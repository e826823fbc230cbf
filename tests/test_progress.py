"""Progress bars, which must leave nothing behind in a notebook."""

import re
from pathlib import Path

import nbclient
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from traitlets.config import Config

import bankml
from bankml.progress import Bar, bars_shown_by

CELL = """
from bankml.progress import Bar
for _ in Bar(range(3), "counting", leave=False): pass
for _ in Bar(range(3), leave=False, delay=60): pass
for _ in Bar(range(3), disable=True): pass
unfinished = Bar(range(3), "waiting", leave=False)
"""


@pytest.mark.slow
def test_in_a_notebook_a_bar_is_text_that_is_erased(tmp_path_factory):
    sockets = Config(KernelManager={"transport": "ipc", "ip": f"{tmp_path_factory.mktemp('k')}/k"})
    notebook = nbclient.execute(new_notebook(cells=[new_code_cell(CELL)]), config=sockets)
    erased, waiting = (output["data"] for output in notebook.cells[0].outputs)
    assert erased == {"text/plain": ""}
    assert list(waiting) == ["text/plain"]
    assert waiting["text/plain"].startswith("waiting:   0%")


def test_a_panel_can_take_the_bars_of_its_thread(capsys):
    shown = []
    with bars_shown_by(shown.append):
        list(Bar(range(2), "packing", leave=False, mininterval=0))
    assert ("2/2" in shown[-2], shown[-1], capsys.readouterr().err) == (True, "", "")
    list(Bar(range(2), "packing"))
    assert "packing" in capsys.readouterr().err


def test_no_module_makes_a_widget_bar():
    sources = Path(bankml.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if re.search(r"tqdm\.(auto|notebook)", path.read_text())] == []

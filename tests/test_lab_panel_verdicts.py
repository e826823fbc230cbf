"""What the panels say of a kernel that is wrong, unsafe or edited, and that Stop is heard."""

from types import SimpleNamespace

import pytest
from IPython.core.events import EventManager, available_events

import bankml
from bankml import lab
from bankml.engine.session import Session
from bankml.lab import picker
from bankml.model.states import BATCH_TOKENS
from support.lab import VECTORS, Notebook, edited
from support.panels import change, control, page

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_floor")]

GREEDY = {"temperature": 0, "max_tokens": 4}
SWIGLU = """
def swiglu(gate, up, out):
    for token in range(gate.shape[0]):
        for i in range(gate.shape[1]):
            x = np.float64(gate[token, i])
            out[token, i] = x / (1 + np.exp(-x)) * up[token, i] * GAIN
"""
AS_RECORD = 'mine = bankml.OpKernel("mine", "swiglu", numba.njit(nogil=True)(swiglu))'
WRONG = {
    "Q8_0": [edited(VECTORS, "= total", "= total * 1.1")],
    "swiglu": ["GAIN = 1.1", SWIGLU, AS_RECORD],
}


@pytest.fixture(scope="module")
def engine():
    return bankml.load("synthetic:tiny-llama:Q8_0", threads=1, context=4096)


@pytest.fixture(scope="module", params=WRONG)
def wrong(request):
    return request.param, Notebook(*WRONG[request.param])


def use(panel, choices):
    for kind, choice in choices.items():
        control(panel, kind).value = choice
    panel.send("Hello") if isinstance(panel, lab.Chat) else panel.measure()
    panel.wait()
    return page(panel)


@pytest.mark.parametrize("picked", [True, False], ids=["picked", "in the engine"])
def test_a_wrong_kernel_gets_a_warning_and_no_speed_in_either_panel(engine, wrong, picked):
    kind, notebook = wrong
    given = engine if picked else engine.with_kernels(notebook["mine"])
    chat, bench = lab.Chat(given, namespace=notebook, **GREEDY), lab.Workbench(given, namespace=notebook)
    for panel in chat, bench:
        shown = use(panel, {kind: "yours: mine"} if picked else {})
        assert "mine gives wrong answers" in shown.text
        assert "times the bound" in shown.text
        assert not any(speed in shown.text for speed in ("a second", " s;", " ms"))
        assert not shown.find("img")
    assert (len(chat.replies), bench.run) == (1, None)


def test_mending_an_engine_in_the_menu_gives_only_the_mended_one_a_speed(engine):
    given = engine.with_kernels(Notebook(*WRONG["swiglu"])["mine"])
    assert "mine gives wrong answers" in given._repr_html_()
    bench = lab.Workbench(given, depth=0, namespace={})
    assert "mine gives wrong answers" in change(bench, "swiglu", "reference").text
    assert bench.run.depth["contender"].tolist() == ["swiglu reference", "llama.cpp"]
    said = use(lab.Chat(given, namespace={}, **GREEDY), {"swiglu": "reference"}).text
    assert "tokens a second" in said
    assert "wrong" not in said


@pytest.mark.parametrize("panel", ["Chat", "Workbench"])
def test_a_swiglu_with_its_indices_swapped_gets_a_message_with_its_line(engine, panel):
    notebook = Notebook("GAIN = 1", edited(SWIGLU, "out[token, i]", "out[i, token]"), AS_RECORD)
    shown = use(getattr(lab, panel)(engine, namespace=notebook), {"swiglu": "yours: mine"})
    assert "on line 6: out[i, token] = x /" in shown.text


@pytest.mark.parametrize("picked", [True, False], ids=["picked", "in the engine"])
def test_figures_are_named_and_marked_stale_while_their_kernel_differs(engine, monkeypatch, picked):
    notebook = Notebook("GAIN = 1", SWIGLU, AS_RECORD)
    shell = SimpleNamespace(user_ns=notebook, events=EventManager(None, available_events))
    monkeypatch.setattr(picker, "get_ipython", lambda: shell)
    bench = lab.Workbench(engine if picked else engine.with_kernels(notebook["mine"]), depth=0)

    def after(cell):
        notebook.run(cell)
        shell.events.trigger("post_run_cell", None)
        return page(bench).text

    assert use(bench, {"swiglu": "yours: mine"} if picked else {}).text.startswith("Done")
    assert bench.run.depth["contender"].tolist() == ["swiglu mine", *["fast"] * picked, "llama.cpp"]
    assert "swiglu mine" in bench.run.plans
    assert after("unrelated = 1").startswith("Done")
    cell = SWIGLU + AS_RECORD
    for edit, undo in ("GAIN = 2", "GAIN = 1"), (edited(cell, "GAIN", "3"), cell):
        shown = after(edit)
        assert "before the edit to mine" in shown
        assert "Done" not in shown
        assert "Stale" not in after(undo)


def test_the_model_box_shows_the_source_as_typed_and_no_cached_path(engine):
    for own in engine, engine.with_kernels("exact"):
        assert control(lab.Workbench(own, namespace={}), "model").value == "synthetic:tiny-llama:Q8_0"


def test_stop_is_heard_between_the_batches_of_a_prompt(engine, monkeypatch):
    engine.reset()
    chat, fed, feed = lab.Chat(engine, namespace={}, **GREEDY), [], Session.feed

    def stopped_meanwhile(session, ids):
        fed.append(len(ids))
        control(chat, "Stop").click()
        return feed(session, ids)

    monkeypatch.setattr(Session, "feed", stopped_meanwhile)
    chat.send("1 " * BATCH_TOKENS)
    chat.wait()
    assert (fed, chat.messages) == ([BATCH_TOKENS], [])
    assert "Unfinished" in page(chat).text


def test_an_op_kernel_is_shown_as_a_matmul_kernel_is(engine):
    mine = Notebook("GAIN = 1", SWIGLU, 'mine = bankml.op("swiglu", name="<i>")(swiglu)')["mine"]
    named = f"&lt;i&gt; (code {mine.sha256[:12]})"
    assert f"swiglu kernel {named}" in mine._repr_html_()
    assert named in engine.with_kernels(mine)._repr_html_()

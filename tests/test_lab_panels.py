"""The panels, driven through their widgets. nbval would not see an error in a callback."""

import threading

import ipywidgets as widgets
import pytest
from bs4 import BeautifulSoup

import bankml
from bankml import lab
from bankml.bench.measure import measure
from bankml.lab import workbench
from support.lab import VECTORS, Notebook, edited
from support.panels import change, control, descendants, page

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_floor")]

MODEL = "synthetic:tiny-llama:Q8_0"
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def engine():
    return bankml.load(MODEL, threads=1, context=512)


def test_the_workbench_measures_what_its_controls_say(engine):
    panel = lab.Workbench(engine, depth=0, namespace={})
    shown = change(panel, "attention", "reference")
    assert "With attention on reference instead of" in shown.text
    assert len(shown.find_all("img")) == 2
    assert panel.run.depth["contender"].tolist() == ["attention reference", "fast", "llama.cpp"]

    change(panel, "depth", 4096)  # more than the context holds
    assert set(panel.run.token["depth"]) == {0, 508}

    change(panel, "model", "synthetic:tiny-qwen3:Q4_0")
    assert control(panel, "depth").max == 8188
    assert "Q4_0" in panel.run.depth["kernels"].iloc[0]
    assert "attention reference" in panel.run.depth["kernels"].iloc[0]

    shown = change(panel, "model", "<b>nowhere</b>.gguf")
    assert "no such file or folder: '<b>nowhere</b>.gguf'" in shown.text
    assert not shown.find("img")
    assert panel.run is None


def test_cancel_stops_a_measurement(engine, monkeypatch):
    panel, stages = lab.Workbench(engine, namespace={}), []

    def cancelled_as_it_starts(engine, threads, kernels, options, peers, progress, labels):
        def follow(stage, share):
            stages.append(stage)
            control(panel, "Cancel").click()
            progress(stage, share)

        return measure(engine, threads, kernels, options, peers, follow, labels)

    monkeypatch.setattr(workbench, "measure", cancelled_as_it_starts)
    control(panel, "Measure").click()
    panel.wait()
    assert (len(stages), panel.run, page(panel).text) == (1, None, "Stopped.")
    assert control(panel, "Cancel").disabled


def test_the_chat_swaps_kernels_between_turns_and_follows_their_cells(engine):
    notebook = Notebook(VECTORS)
    chat = lab.Chat(engine, namespace=notebook, **GREEDY)

    def say(text):
        next(each for each in descendants(chat) if isinstance(each, widgets.Text)).value = text
        control(chat, "Send").click()
        chat.wait()
        return page(chat).text

    assert "tokens a second" in say("one")
    assert chat.replies[0].text == engine.chat([{"role": "user", "content": "one"}], **GREEDY).text
    control(chat, "Q8_0").value = "yours: mine"
    assert f"Q8_0 mine (code {notebook['mine'].sha256[:12]})" in say("two")
    say("three")
    assert chat.replies[-1].receipt.kernels["Q8_0"] == ["mine"]
    assert chat.replies[-1].usage.cached_tokens > 0

    notebook.run(edited(VECTORS, "out[row] =", "out[row + 1] ="))
    assert "is not safe to run" in say("four")
    assert [message["content"] for message in chat.messages[::2]] == ["one", "two", "three"]
    control(chat, "Clear").click()
    chat.wait()
    assert (chat.messages, page(chat).text) == ([], "")


def test_stop_keeps_the_turn_out_of_the_conversation(engine):
    chat, first_piece, stopped = lab.Chat(engine, namespace={}, seed=1), threading.Event(), threading.Event()

    def hold(change):
        if "Writing" in change.new:
            first_piece.set()
            stopped.wait()

    chat.children[-1].observe(hold, "value")
    chat.send("go on")
    first_piece.wait()
    control(chat, "Stop").click()
    stopped.set()
    chat.wait()
    assert "Unfinished" in page(chat).text
    assert not chat.messages


def test_engines_and_kernels_show_what_runs(engine):
    cells = [cell.text for cell in BeautifulSoup(engine._repr_html_(), "html.parser").find_all("td")]
    assert set(engine.kernels["kernel"]) <= set(cells)
    assert "Q1_0 kernel reference" in bankml.ladder("Q1_0")[0]._repr_html_()
    named = Notebook(edited(VECTORS, '"Q8_0"', '"Q8_0", name="<i>"'))["mine"]
    assert "&lt;i&gt; (code" in named._repr_html_()

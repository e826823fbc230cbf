"""The panels in a real JupyterLab, in Chromium."""

import pytest
from playwright.sync_api import expect

from support.jupyterlab import running_notebook
from support.lab import IMPORTS, VECTORS

CELLS = [
    IMPORTS + 'from bankml import lab\nengine = bankml.load("synthetic:tiny-llama:Q8_0", threads=1)',
    "lab.Workbench(engine, depth=0)",
    "lab.Chat(engine, max_tokens=8, seed=1)",
    "bankml.benchmark(engine, quick=True, only='token', rounds=1);",  # shows a progress bar
    VECTORS,  # defined after the panels, which must notice it
]
RUN_AGAIN_EDITED = """() => {
    const notebook = jupyterapp.shell.currentWidget.content, cell = notebook.widgets[4].model.sharedModel;
    cell.setSource(cell.getSource().replace("out[row] = total", "out[row] = 2 * total"));
    notebook.activeCellIndex = 4;
    return jupyterapp.commands.execute("notebook:run-cell");
}"""
MARKUP = r"<img src=x onerror=alert(1)> **bold** $a^2$ \(b\)"


@pytest.mark.slow
def test_changing_a_kernel_in_the_panel_changes_the_plot(tmp_path):
    with running_notebook(tmp_path, "panels.ipynb", CELLS, viewport={"width": 1300, "height": 2600}) as page:
        bench, chat = (page.locator(".jp-CodeCell").nth(place).locator(".jp-OutputArea") for place in (1, 2))
        plot = bench.locator("img").first
        expect(bench.get_by_label("Q8_0", exact=True)).to_contain_text("yours: mine")  # every cell has run
        bench.get_by_role("button", name="Measure").click()
        expect(plot).to_be_visible()
        before = plot.screenshot()
        expect(bench).not_to_contain_text("instead of")

        bench.get_by_label("Q8_0", exact=True).select_option(label="yours: mine")
        expect(bench).to_contain_text("With Q8_0 on mine (code")
        assert plot.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
        assert plot.screenshot() != before

        chat.get_by_label("Q8_0", exact=True).select_option(label="reference")
        chat.get_by_placeholder("Your message").fill(MARKUP)
        chat.get_by_role("button", name="Send").click()
        expect(chat).to_contain_text("Q8_0 reference,")
        expect(chat).to_contain_text("tokens a second")
        expect(chat).to_contain_text(MARKUP)
        assert chat.locator("img, strong, mjx-container").count() == 0

        page.evaluate(RUN_AGAIN_EDITED)
        expect(bench).to_contain_text("before the edit to mine")
        page.evaluate("jupyterapp.commands.execute('docmanager:save')")
        page.reload()
        expect(bench).to_contain_text("before the edit to mine")
        expect(chat).to_contain_text("tokens a second")
        expect(page.locator(".jp-Notebook")).not_to_contain_text("model not found", timeout=1000)
        assert (
            page.locator('[data-mime-type="application/vnd.jupyter.stderr"]:has-text("Error")').count() == 0
        )

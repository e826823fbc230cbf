"""Pages in Chromium, on a laptop and on a phone."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

import bankml
from support.stored_reports import unpack

pytestmark = pytest.mark.slow
KEYS_STAY = """tables => tables.filter(table => table.scrollWidth > table.clientWidth).map(table => {
    const key = table.querySelector("td"), left = key.getBoundingClientRect().left;
    table.scrollLeft = table.scrollWidth;
    return Math.abs(key.getBoundingClientRect().left - left) < 1;
})"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    run = bankml.Run.load(unpack(folder) / "full")
    elsewhere = replace(run.record, machine=replace(run.record.machine, cpu="Another CPU"))
    return {
        "run": run.export(folder).read_text(),
        "gate": bankml.GateResult.load(folder / "gate").export(folder).read_text(),
        "comparison": bankml.compare(bankml.Run(elsewhere), run)._repr_html_(),
    }


def opened(browser, html, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.set_content(html)
    return page


@pytest.mark.parametrize("kind", ["run", "gate", "comparison"])
def test_on_a_phone_only_tables_scroll_and_their_keys_stay_in_view(browser, pages, kind):
    page = opened(browser, pages[kind], 390)
    page.eval_on_selector_all("details", "all => all.forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert set(page.eval_on_selector_all(".wide", KEYS_STAY)) == {True}


@pytest.mark.parametrize("width", [390, 1280])
def test_the_first_screen_needs_no_scrolling_and_the_plots_are_drawn(browser, pages, width):
    page = opened(browser, pages["run"], width)
    lead = page.locator("p.lead").bounding_box()
    assert lead["y"] + lead["height"] < 800
    assert page.eval_on_selector_all(".columns .wide", KEYS_STAY) == []
    assert set(page.eval_on_selector_all("img", "all => all.map(each => each.naturalWidth > 0)")) == {True}

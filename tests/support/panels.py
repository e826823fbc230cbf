"""A panel as its user sees it."""

import ipywidgets as widgets
from bs4 import BeautifulSoup


def descendants(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from descendants(child)


def control(panel, description):
    return next(each for each in descendants(panel) if getattr(each, "description", None) == description)


def page(panel):
    html = "".join(each.value for each in descendants(panel) if isinstance(each, widgets.HTML))
    return BeautifulSoup(html, "html.parser")


def change(panel, description, value):
    control(panel, description).value = value
    panel.wait()
    return page(panel)

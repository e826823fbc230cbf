"""The manual's links, reference tables and examples are held to the code."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import bankml
from bankml_kernels import simd
from support.lab import Notebook

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return (DOCS / page).read_text(encoding="utf-8")


def table_rows(page):
    lines = (line for line in text_of(page).splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_to_a_page_leads_to_it_and_its_heading():
    broken = []
    for source in *ROOT.glob("*.md"), *DOCS.glob("*.md"), *ROOT.glob("notebooks/*.ipynb"):
        text = text_of(source)
        if source.suffix == ".ipynb":  # without its outputs
            cells = json.loads(text)["cells"]
            text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
        for file, anchor in re.findall(r"\]\(([\w./-]+\.(?:md|ipynb)|(?=#))#?([\w-]*)\)", text):
            page = source.parent / file if file else source
            if not page.exists() or (anchor and anchor not in anchors(page)):
                broken.append(f"{source.name}: {file}#{anchor}")
    assert broken == []


def test_the_index_has_every_page():
    listed = set(re.findall(r"\]\((\w+\.md)", text_of("README.md")))
    assert listed == {page.name for page in DOCS.glob("*.md")} - {"README.md"}


def test_every_simd_verb_has_a_row():
    named = {name for row in table_rows("simd.md") for name in re.findall(r"`(\w+)", row[0])}
    assert named == set(simd.__all__)


def test_each_formats_default_activations_are_as_listed():
    listed = {
        name: row[1] for row in table_rows("activations.md") if len(row) == 2 for name in row[0].split(", ")
    }
    fields, kind = {}, None
    for row in (row for row in table_rows("activations.md") if len(row) == 5):
        fields.setdefault(kind := row[0] or kind, []).append(row[1:4])
    for name in "F32", "F16", "BF16", *(row[0] for row in table_rows("formats.md") if row[1].isdigit()):
        usual = bankml.kernel(name, name="mine")(lambda weights, x, out: None).activations
        assert listed[name] == (usual.scheme if usual.quantised else "float32")
        x = usual.allocate(1, 512)
        for field, dtype, length in (row for row in fields[listed[name]] if row[1]):
            array = getattr(x, field.strip("`"))
            assert (array.dtype, array.shape[1]) == (np.dtype(dtype), eval(length.strip("`"), {"cols": 512}))


@pytest.mark.slow
@pytest.mark.parametrize("page", ["lab.md", "simd.md", "activations.md", "kernels.md", "ops.md"])
def test_a_kernel_authors_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A race's length and rivals are not what an example can get wrong.
    brief = partial(bankml.race, model="synthetic:tiny-llama:Q8_0", ladder=False, rounds=1, progress=False)
    monkeypatch.setattr(bankml, "race", brief)
    notebook = Notebook()
    notebook.clear()  # so that a page must import what it uses
    notebook["__name__"] = "__main__"
    examples = [code for language, code in FENCE.findall(text_of(page)) if language == "python"]
    assert examples
    for example in examples:
        notebook.run(example)

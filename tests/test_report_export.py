import csv
import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from bankml import BankmlError, Run
from bankml.bench.records import WHOLE_MODEL, to_json
from bankml.report.document import Document, Paragraph, Table
from bankml.report.frames import figures, to_csv
from bankml.report.markdown import to_markdown
from bankml.report.sections import PLOTS, TABLES
from support.bench import made_up_record

SAMPLE = Path(__file__).parent / "samples/run-v1.json"
AWKWARD = "=1+1 <script>alert(1)</script> | **b** _i_ [l](http://x.example) $\\frac{$ `c` &lt; 模型"


def rendered(markdown):
    return BeautifulSoup(MarkdownIt().enable(["table", "strikethrough"]).render(markdown), "html.parser")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return Run.load(SAMPLE).export(tmp_path_factory.mktemp("report") / "new folder").parent


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return Run(made_up_record(name=AWKWARD, kind=AWKWARD)).export(tmp_path_factory.mktemp("awkward")).parent


def test_the_page_is_self_contained_and_opens_with_the_first_screen(exported):
    page = BeautifulSoup((exported / "report.html").read_text(encoding="utf-8"), "html.parser")
    assert not page.select("script, link, iframe")
    assert [link["href"] for link in page.select("a")] == [f"#{h2['id']}" for h2 in page.select("h2")]
    assert [image["src"][:26] for image in page.select("img")] == ["data:image/svg+xml;base64,"] * len(PLOTS)
    order = [tag.name for tag in page.select("dl, table, p.lead, img, nav, h2")]
    assert list(dict.fromkeys(order)) == ["dl", "table", "p", "img", "nav", "h2"]
    assert "exact gives llama.cpp's bits" in page.nav.find_next("p").text
    assert page.select_one("p.lead").text in Run.load(SAMPLE).verdict
    assert "synthetic" in page.title.text


def test_the_markdown_holds_the_pages_open_tables_and_fits_a_pull_request(exported):
    page = BeautifulSoup((exported / "report.html").read_text(encoding="utf-8"), "html.parser")
    markdown = (exported / "report.md").read_text(encoding="utf-8")
    cells = [cell.text for cell in page.select(".bankml > .wide td, .bankml > .columns td")]
    assert [cell.text.replace("\u2060", "") for cell in rendered(markdown).select("td")] == cells
    assert len(cells) > 200
    assert len(markdown) < 65_536


def test_a_whole_model_run_has_no_empty_section_and_counts_failed_checks(tmp_path):
    record = Run.load(SAMPLE).record
    good = record.checks[0]
    checks = good, replace(good, kernel="broken", passed=False, failures=("wrong rows",))
    Run(replace(record, races=tuple(record.section(*WHOLE_MODEL)), checks=checks)).export(tmp_path)
    page = rendered((tmp_path / "report.md").read_text(encoding="utf-8"))
    assert not page.select("h2 + h2")
    assert "passed the conformance check: 1 of 2." in page.text


def test_every_table_comes_back_from_the_stored_run(exported, tmp_path):
    assert json.loads((exported / "run.json").read_bytes()) == json.loads(SAMPLE.read_bytes())
    with_gpu = Run.load(SAMPLE.with_name("run-gpu-v1.json")).export(tmp_path).parent
    for name in TABLES:
        folder = with_gpu if name.startswith("gpu") else exported
        stored, derived = pd.read_csv(folder / f"{name}.csv"), Run.load(folder).table(name)
        assert len(stored) == len(derived) > 0
        assert stored["synthetic"].all()
        numbers = list(derived.select_dtypes("number"))
        pd.testing.assert_frame_equal(stored[numbers].astype(float), derived[numbers].astype(float))


def test_every_plot_is_labelled_synthetic():
    run = Run.load(SAMPLE)
    for name in PLOTS:
        assert any("synthetic weights" in text.get_text() for text in run.plot(name).texts)


def test_names_stay_text_in_the_page_and_the_notebook(awkward):
    for html in (awkward / "report.html").read_text(encoding="utf-8"), Run.load(awkward)._repr_html_():
        page = BeautifulSoup(html, "html.parser")
        assert not page.select("script")
        assert AWKWARD in page.h1.text


def test_names_stay_text_in_markdown(awkward):
    page = rendered((awkward / "report.md").read_text(encoding="utf-8"))
    assert not page.select('script, a:not([href^="#"]), em, code')
    assert "b" not in [tag.text for tag in page.select("strong")]
    assert AWKWARD in page.h1.text
    assert AWKWARD in [cell.text for cell in page.select("td")]


def test_names_stay_text_in_a_plot():
    svg = ElementTree.fromstring(Run(made_up_record(name="<script>&lt;</script>")).plot().svg())
    assert not [node for node in svg.iter() if node.tag.endswith("script")]
    assert "<script>&lt;</script>" in "".join(svg.itertext())


@pytest.mark.parametrize(
    ("tables", "rows", "cell"), [(1, 20_000, "a"), (3, 40, "模|" * 3000), (3000, 3, "a")]
)
def test_markdown_of_any_size_fits_a_comment_and_keeps_its_ends_and_its_failures(tables, rows, cell):
    table = Table(["row", "text"], [(f"r{n}", cell) for n in range(rows)], [False] * 2, failed={rows - 1})
    blocks = [Paragraph("The outcome."), *[table] * tables, Table(["Item"], [["provenance"]], [False])]
    markdown = to_markdown(Document("t", blocks))
    assert len(markdown.encode()) <= 65_536
    assert markdown.startswith("# t\n\nThe outcome.")
    assert markdown.endswith("| provenance |\n")
    assert f"| **r{rows - 1}** |" in markdown
    assert "left out" in markdown or "…" in markdown


@pytest.mark.parametrize(
    "text",
    [
        "# a",
        "- a",
        "+ a",
        "1. a",
        "12) a",
        "> a",
        "    a",
        "---",
        "~~a~~",
        "a\\|b",
        "![a](b)",
        "__a__",
        "a\\",
    ],
)
def test_markdown_syntax_stays_text_wherever_it_stands(text):
    page = rendered(to_markdown(Document("t", [Paragraph(text), Table(["h"], [[text]], [False])])))
    assert {tag.name for tag in page.find_all()} == {"h1", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert page.p.text == page.td.text == text.strip()


def test_markdown_mentions_nobody_and_links_nowhere():
    markdown = to_markdown(Document("@someone #12 www.x.example :tada:", []))
    assert not any(live in markdown for live in ("@someone", "#12", "www.x", ":tada:"))


def test_control_characters_are_spelled_out():
    run = Run(made_up_record(name="a\x1b[2J\nb\u202e", kind="a\x1b[2J\nb\u202e"))
    assert r"a\x1b[2J\nb\u202e" in repr(run)
    assert r"a\x1b[2J\nb\u202e" in run.verdict


@pytest.mark.parametrize("kind", ["$x^2$", r"$\nonsense{$", r"\$a$ b$"])
def test_dollars_in_a_plot_are_not_mathtext(kind):
    plot = Run(made_up_record(name=kind, kind=kind)).plot("kinds")
    assert plot.png().startswith(b"\x89PNG")
    tick = plot.axes[0].get_yticklabels()[0]
    assert tick._preprocess_math(tick.get_text()) == (kind, False)


def test_no_cell_of_a_csv_file_is_a_formula(awkward):
    for path in awkward.glob("*.csv"):
        assert not any(
            cell.startswith("=") for row in csv.reader(path.read_text("utf-8").splitlines()) for cell in row
        )
    frame = pd.DataFrame({"name": ["=a", "+a", "-a", "@a", " =a", "\t=a", "a;=b", "a-b"], "number": -1.5})
    assert to_csv(frame).decode().split(",-1.5\n")[:-1] == [
        "name,number\n'=a", "'+a", "'-a", "'@a", "' =a", r"\t=a", "a;'=b", "a-b",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0.00"), (0.012345, "0.0123"), (9.996, "10.0"), (12345.6, "12,346")]
)
def test_figures(value, text):
    assert figures(value) == text


def test_a_run_saved_by_an_editor_still_loads(tmp_path):
    text = json.dumps(json.loads(SAMPLE.read_bytes()), indent=2).replace("\n", "\r\n")
    (tmp_path / "run.json").write_bytes(text.encode("utf-8-sig"))
    assert Run.load(tmp_path) == Run.load(SAMPLE)


def entry(run):
    return run["races"][0]["entries"][0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: run.update(version=2, races="new"), "version 2 run.*upgrade"),
        (lambda run: run.pop("version"), "version"),
        (lambda run: run.pop("machine"), "machine"),
        (lambda run: run.update(races=[]), "races"),
        (lambda run: run["races"][0].update(matmuls=[0, 1, 9]), "matmul that the model lacks"),
        (lambda run: run["races"][0].update(entries=[entry(run)]), "no floor"),
        (lambda run: entry(run)["pass_ns"].pop(), "wrong lengths"),
        (lambda run: entry(run)["matmul_ns"][2].pop(), "wrong lengths"),
        (lambda run: entry(run).update(pass_ns=[0] * 5), "pass_ns"),
        (lambda run: entry(run).update(pass_ns=["1"] * 5), "pass_ns"),
        (lambda run: entry(run).update(kernels={}), "kernel for each format"),
    ],
)
def test_a_damaged_or_newer_run_is_refused(tmp_path, damage, message):
    run = json.loads(to_json(made_up_record()))
    damage(run)
    (tmp_path / "run.json").write_text(json.dumps(run))
    with pytest.raises(BankmlError, match=message):
        Run.load(tmp_path / "run.json")


@pytest.mark.parametrize(
    ("section", "damage"),
    [
        ("token", lambda entries: entries[0].pop("parts")),
        ("token", lambda entries: entries[0]["parts"][0]["ns"].pop()),
        ("end-to-end decode", lambda entries: entries[-1]["pass_ns"].append(1)),
    ],
)
def test_damaged_samples_of_a_whole_model_are_refused(tmp_path, section, damage):
    run = json.loads(SAMPLE.read_bytes())
    damage(next(race for race in run["races"] if race["section"] == section)["entries"])
    (tmp_path / "run.json").write_text(json.dumps(run))
    with pytest.raises(BankmlError, match="wrong lengths"):
        Run.load(tmp_path)


@pytest.mark.parametrize(
    "content", [None, b"", b'{"version": 1, "mod', b"[]", b"\xff\xfe\x00", b"[" * 2000], ids=range(6)
)
def test_a_file_that_is_no_run_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "run.json").write_bytes(content)
    with pytest.raises(BankmlError, match=r"run\.json"):
        Run.load(tmp_path)

"""`bankml lab` and `bankml export`."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from bankml.cli import main

ROOT = Path(__file__).parent.parent
COURSE = sorted((ROOT / "notebooks").glob("*.ipynb"))


def contents(paths):
    return {path.name: path.read_bytes() for path in paths}


def test_a_second_copy_keeps_edits_and_restores_what_is_missing(tmp_path, capsys):
    folder = tmp_path / "my lab"
    assert main(["lab", str(folder), "--copy-only"]) == 0
    assert contents(folder.iterdir()) == contents(COURSE)
    (folder / COURSE[0].name).write_text("my edit")
    assert main(["lab", str(folder), "--copy-only"]) == 0
    assert (folder / COURSE[0].name).read_text() == "my edit"
    assert f"{COURSE[0].name}: kept" in capsys.readouterr().out
    (folder / COURSE[0].name).unlink()
    main(["lab", str(folder), "--copy-only"])
    assert contents(folder.iterdir()) == contents(COURSE)


def test_a_file_in_the_folders_place_is_refused(tmp_path, capsys):
    (tmp_path / "taken").write_text("mine")
    assert main(["lab", str(tmp_path / "taken"), "--copy-only"]) == 1
    assert "cannot write" in capsys.readouterr().err


@pytest.mark.slow
def test_a_wheel_built_from_the_source_package_gives_the_course(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for name in "bankml", "kernels", "notebooks", "LICENSES":
        litter = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=litter)
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, cwd=tmp_path)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(installed)
    assert {path.name for path in installed.glob("*[!o]")} == {"bankml", "bankml_kernels"}
    script = "import bankml.cli; bankml.cli.main(['lab', '--copy-only']); print(bankml.__file__)"
    environment = os.environ | {"PYTHONPATH": str(installed)}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    )
    assert printed.splitlines()[-1].startswith(str(installed))
    assert contents((tmp_path / "bankml-lab").iterdir()) == contents(COURSE)


def exported(path, *options):
    assert main(["export", str(path), *options]) == 0
    return BeautifulSoup(path.with_suffix(".html").read_text(encoding="utf-8"), "html.parser")


def test_a_page_holds_its_plots_and_loads_nothing(tmp_path):
    page = exported(Path(shutil.copy(ROOT / "notebooks/05-your-own-kernel.ipynb", tmp_path)))
    sources = [tag["src"] for tag in page.find_all(src=True)]
    assert sources
    assert all(source.startswith(("data:image/png", "data:image/svg+xml")) for source in sources)
    assert not page.find(["script", "link"])
    assert "<Workbench panel" in page.text


@pytest.mark.slow
def test_execute_shows_new_outputs_and_leaves_the_notebook_alone(tmp_path, capfd):
    path = tmp_path / "Résumé.ipynb"
    text = nbformat.writes(new_notebook(cells=[new_markdown_cell("# Größe"), new_code_cell("111 * 111")]))
    path.write_bytes(saved := text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert "12321" not in exported(path).text
    assert {"Größe¶", "12321"} <= set(exported(path, "--execute").text.split())
    assert (path.read_bytes(), capfd.readouterr().err) == (saved, "")
    path.write_text(text.replace("111 * 111", "1 / 0"), encoding="utf-8")
    assert main(["export", str(path), "--execute"]) == 1
    assert "raised ZeroDivisionError" in capfd.readouterr().err


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"{}", b"\xff\xfe", b'{"nbformat": 9}', b'{"nbformat": 4, "cells": 1}', b"[" * 10**5],
    ids=lambda content: repr(content[:30]),
)
def test_what_is_not_a_notebook_is_refused(tmp_path, capsys, content):
    (path := tmp_path / "bad.ipynb").write_bytes(content)
    assert main(["export", str(path)]) == 1
    assert ("not UTF-8" if b"\xff" in content else "is not a notebook") in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [path]


def test_a_page_never_replaces_its_notebook(tmp_path, capsys):
    path = shutil.copy(COURSE[0], tmp_path)
    assert main(["export", path, "--out", path]) == 1
    assert "must end in .html" in capsys.readouterr().err


def test_no_saved_output_or_panel_holds_a_path_of_its_authors():
    assert [path.name for path in COURSE if "/.cache/" in path.read_text(encoding="utf-8")] == []
